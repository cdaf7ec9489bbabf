import re
import subprocess

import pytest

from tests.support.shim import ROOT
from tests.support.toolkit import nvcc


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
@pytest.mark.parametrize("source", sorted(ROOT.glob("csrc/*/*.cu")), ids=lambda path: path.name)
def test_compiles_without_spills_or_local_memory(source, architecture, tmp_path):
    options = ["-std=c++17", "-O3", "-lineinfo", f"-arch={architecture}", "-Werror=all-warnings"]
    report = subprocess.check_output(
        [nvcc(), *options, f"-I{ROOT / 'csrc'}", "-Xptxas=-v", "-cubin", source],
        cwd=tmp_path,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert set(re.findall(r"(\d+) bytes (?:spill|stack frame)", report)) == {"0"}, report
