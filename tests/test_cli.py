import json
import subprocess
import sys

import pytest

from d2f_ext import ops
from d2f_ext.cli import main
from tests.support.backends import on_each_device
from tests.support.golden import DATA

DREAM = ["--model", str(DATA / "dream-tiny"), "--adapter", str(DATA / "dream-tiny-d2f-lora")]


def test_generate_prints_the_answer_and_its_speed():
    command = [sys.executable, "-m", "d2f_ext", "generate", "$CDE", *DREAM, "--decoder", "d2f"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert result.stdout.startswith("FGHIJK")
    assert result.stdout.count("\n") == 1
    for expected in ("decoder: D2F(block_size=32", "tokens per second", "tokens per forward"):
        assert expected in result.stderr


def test_json_and_the_models_own_sampler(capsys):
    assert main(["generate", "ab", *DREAM, "--json", "--max-new-tokens=4", "--steps=2"]) == 0
    out, err = capsys.readouterr()
    result = json.loads(out)
    assert result.pop("seconds") > 0
    assert result == {"text": "cdef", "tokens": 4, "forwards": 2}
    assert "Dream(steps=2" in err


def test_a_seed_repeats_a_sample(capsys):
    for seed in "112":
        main(
            [
                "generate",
                "a",
                *DREAM,
                "--no-chat",
                "--temperature=3",
                "--max-new-tokens=9",
                "--seed",
                seed,
                "--json",
            ]
        )
    first, second, third = (json.loads(x)["text"] for x in capsys.readouterr().out.splitlines())
    assert first == second != third


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["", *DREAM], "the prompt is empty"),
        (["a", *DREAM, "--decoder=d2f", "--add-threshold=2"], "add_threshold"),
        (["a", *DREAM, "--block-size=4"], "--block-size does not apply to the Dream decoder"),
        (["a", *DREAM, "--shifted"], "--mask-token-id"),
        (["a", *DREAM, "--max-new-tokens=999999"], "context length"),
        (["a", "--model", str(DATA)], "config.json"),
    ],
)
def test_errors_are_one_line(arguments, message, capsys):
    assert main(["generate", *arguments]) == 1
    assert message in capsys.readouterr().err.splitlines()[-1]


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
