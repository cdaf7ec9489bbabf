import re
import subprocess

import pytest

from tests.support.shim import ROOT
from tests.support.toolkit import nvcc, nvdisasm


@pytest.mark.parametrize("architecture", ["80", "90", "90a"])
@pytest.mark.parametrize("source", sorted(ROOT.glob("csrc/*/*.cu")), ids=lambda path: path.name)
def test_compiles_without_spills_or_local_memory(source, architecture, tmp_path):
    target = f"-gencode=arch=compute_{architecture},code=sm_{architecture}"
    options = ["-std=c++17", "-O3", "-lineinfo", target, "-Werror=all-warnings"]
    report = subprocess.check_output(
        [nvcc(), *options, f"-I{ROOT / 'csrc'}", "-Xptxas=-v", "-cubin", source],
        cwd=tmp_path,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert set(re.findall(r"(\d+) bytes (?:spill|stack frame)", report)) == {"0"}, report
    assert "Performance Loss" not in report
    if architecture == "90a":
        # An odd register here is the illegal instruction that ptx::stream_async warns of.
        code = subprocess.check_output([nvdisasm(), "-c", *tmp_path.glob("*.cubin")], text=True)
        assert not re.search(r"LDGSTS.*desc\[UR\d*[13579]\]", code)
