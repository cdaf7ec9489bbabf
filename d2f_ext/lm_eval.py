"""`python -m d2f_ext.lm_eval`: the `lm_eval` command, with the model `d2f` and `--recipe`.

The harness has no plugin mechanism, so the model is registered by importing it first.
"""

import argparse
import importlib
import importlib.util
import sys
import tempfile
from pathlib import Path

import torch

from d2f_ext.evaluation.recipes import RECIPES


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m d2f_ext.lm_eval", add_help=False, allow_abbrev=False
    )
    parser.add_argument("--recipe", choices=RECIPES)
    own, rest = parser.parse_known_args()
    if importlib.util.find_spec("lm_eval") is None:
        parser.error("lm-evaluation-harness is not installed; install d2f_ext's `eval` extra")
    from lm_eval.__main__ import cli_evaluate

    importlib.import_module("d2f_ext.evaluation.model")
    with tempfile.TemporaryDirectory() as folder:
        if own.recipe is not None:
            # The harness lets later arguments win, and merges repeated --model_args.
            given = rest[1:] if rest[:1] == ["run"] else rest
            rest = [*RECIPES[own.recipe].arguments(Path(folder)), *given]
        sys.argv[1:] = rest
        cli_evaluate()
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
