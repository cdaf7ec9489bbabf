import os
import shutil

import pytest


def nvcc():
    path = shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs nvcc")
    return path
