import os

# Spinning threads make small forwards many times slower on shared cores.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import pytest
import torch

from d2f_ext.ops import native
from tests.support.backends import use_backend


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        (pytest.fail if os.environ.get("D2F_REQUIRE_GPU") else pytest.skip)("needs a CUDA device")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def device(backend, monkeypatch):
    """The device for a test's tensors, with the ops routed to its `backend` parameter."""
    return use_backend(backend, lambda kernels: monkeypatch.setattr(native, "kernels_for", kernels))
