import numpy as np
import pytest
from PIL import Image

import d2f_ext
from tests.support.golden import MASK
from tests.support.tiny_vl import save_tiny_vl


class LoadingBegan(Exception):
    pass


@pytest.fixture
def no_loading(monkeypatch):
    """Makes `load` raise the class that this returns, with its options."""

    def load(*arguments, **options):
        raise LoadingBegan(options)

    monkeypatch.setitem(vars(d2f_ext), "load", load)
    return LoadingBegan


@pytest.fixture(scope="session")
def vl_folder(tmp_path_factory):
    return save_tiny_vl(tmp_path_factory.mktemp("vl"))


@pytest.fixture(params=["diffusion", "autoregressive"])
def vl(request, vl_folder):
    """The options for a tiny Qwen2.5-VL."""
    layout = [f"--mask-token-id={MASK}", "--prompt-attention=causal", "--decoder=block-diffusion"]
    options = ["--model", str(vl_folder), "--max-new-tokens=16"]
    return options + layout if request.param == "diffusion" else options


@pytest.fixture
def pictures(tmp_path):
    """Two images of different sizes."""
    random, paths = np.random.default_rng(0), [tmp_path / "a.png", tmp_path / "b.png"]
    for path, shape in zip(paths, [(56, 84, 3), (112, 56, 3)], strict=True):
        Image.fromarray(random.integers(0, 256, shape, dtype=np.uint8)).save(path)
    return paths
