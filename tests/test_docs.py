"""The docs' examples that need no large weights run as they are written."""

import re

import pytest

from tests.support.shim import ROOT


@pytest.mark.parametrize("page", ["decoding", "ops"])
def test_python_examples_run(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / f"{page}.md").read_text(), re.S)
    assert examples
    for example in examples:
        exec(example, {})
