"""The `d2f` command."""

import argparse
import sys
from collections.abc import Sequence

import torch

from d2f_ext.cli import doctor, generate


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="d2f", description="Fast diffusion language models.")
    commands = parser.add_subparsers(title="commands", required=True, dest="command")
    for name, command in (("generate", generate), ("doctor", doctor)):
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    arguments = parser.parse_args(argv)
    try:
        return arguments.run(arguments)
    except (OSError, ValueError, torch.OutOfMemoryError) as error:
        print(f"d2f: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
