import pytest

from tests.support.tiny_vl import save_tiny_vl

pytest.importorskip("lm_eval", reason="needs the eval extra")
datasets = pytest.importorskip("datasets")


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")


@pytest.fixture(scope="session")
def vl_folder(tmp_path_factory):
    return save_tiny_vl(tmp_path_factory.mktemp("vl"))
