import pytest

from d2f_ext import ops
from d2f_ext.cli import main
from tests.support.backends import on_each_device


def test_an_unusable_device_is_named(capsys):
    with pytest.raises(SystemExit):
        main(["doctor", "--device=cuda:99"])
    assert "cannot use 'cuda:99'" in capsys.readouterr().err


@on_each_device
def test_doctor_checks_every_kernel(backend, device, capsys):
    assert main(["doctor", f"--device={device}"]) == 0
    report = capsys.readouterr().out
    assert report.count("ok (compiled kernel)") == (2 if backend == "cpu" else 4)
    assert "build:" in report


def test_doctor_fails_on_a_wrong_kernel(monkeypatch, capsys):
    monkeypatch.setattr(ops, "block_causal_attention", lambda q, k, v, **settings: q)
    assert main(["doctor", "--device=cpu"]) == 1
    assert "attention  FAILED" in capsys.readouterr().out
