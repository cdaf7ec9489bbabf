import torch


def worst_error(result, exact):
    return (result.cpu().double() - exact.cpu()).abs().max().item()


def assert_within_twice_pytorch(ours, plain, exact):
    """Our error against float64 is at most twice that of plain PyTorch in the same precision."""
    assert ours.shape == exact.shape
    # PyTorch can be exact by luck, so its error counts as no less than one rounding.
    rounding = torch.finfo(ours.dtype).eps / 2 * exact.abs().max().item()
    assert worst_error(ours, exact) <= 2 * max(worst_error(plain, exact), rounding)
