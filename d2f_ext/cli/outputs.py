"""Output files, which are checked before the work and replaced only when asked."""

import os
from pathlib import Path
from typing import IO


def check_output(path: Path, overwrite: bool) -> None:
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; name a file")
    if path.is_file() and not overwrite:
        raise FileExistsError(f"{path} exists; name another file, or pass --overwrite")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: no such folder")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise PermissionError(f"cannot write {path}: permission denied")


def open_output(path: Path, overwrite: bool) -> IO[bytes]:
    """Exclusive creation also protects a file that appeared while the model was loading."""
    return path.open("wb" if overwrite or path.is_char_device() or path.is_fifo() else "xb")
