import os
import shutil
import sysconfig

import pytest


def _find(name):
    from_pip = f"{sysconfig.get_path('purelib')}/nvidia/cu13/bin"
    path = shutil.which(name) or shutil.which(name, path=f"/usr/local/cuda/bin:{from_pip}")
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {name}")
    return path


def nvcc():
    return _find("nvcc")


def nvdisasm():
    return _find("nvdisasm")
