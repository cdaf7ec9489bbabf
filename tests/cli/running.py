"""Runs `d2f generate` in this process."""

import json

from d2f_ext.cli import main
from tests.support.golden import DATA

DREAM = ["--model", str(DATA / "dream-tiny"), "--adapter", str(DATA / "dream-tiny-d2f-lora")]


def results_of(capsys, *arguments):
    status = main(["generate", "--json", *map(str, arguments)])
    out, err = capsys.readouterr()
    assert status == 0, err
    return [json.loads(line) for line in out.splitlines()]


def error_of(capsys, *arguments):
    assert main(["generate", *map(str, arguments)]) == 1
    out, err = capsys.readouterr()
    assert not out
    assert err.splitlines()[-1].startswith("d2f: error: ")
    return err.splitlines()[-1]
