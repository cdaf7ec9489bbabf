import argparse

import torch


def usable_device(name: str) -> torch.device:
    """An argparse type."""
    try:
        return torch.empty(0, device=name).device
    except (AssertionError, RuntimeError, ImportError) as error:
        reason = str(error).partition("\n")[0]
        raise argparse.ArgumentTypeError(f"cannot use {name!r}: {reason}") from error
