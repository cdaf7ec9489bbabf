"""Errors that the user can mend, reported in one line."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from d2f_ext.cli.printable import printable

USER_ERRORS = (OSError, ValueError, torch.OutOfMemoryError)


def report(error: BaseException) -> None:
    print("d2f: error:", printable(" ".join(str(error).splitlines())), file=sys.stderr)


@contextmanager
def located(place: str) -> Iterator[None]:
    """Names where the bad input is."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from error
