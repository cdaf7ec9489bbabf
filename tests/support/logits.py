"""Seeded logits with what trips kernels up: odd widths, ties, -inf and unaligned rows."""

import torch

from d2f_ext.ops.logits import LOGIT_DTYPES


def random_logits(rng, shape, device):
    vocabulary = rng.choice([2, 17, 128, 257, 1001, 4097, 9999, 50258])
    skipped = rng.choice([0, 0, 1, 2, 4])
    logits = torch.randn(*shape[:-1], shape[-1] + 1, vocabulary + skipped, dtype=torch.float64)
    logits *= rng.choice([1e-6, 1, 4, 30])
    if rng.random() < 0.3:
        logits = logits.round()
    logits += rng.choice([0, 0, 20, -900])
    if rng.random() < 0.3:
        logits[..., skipped + 2 :: 3] = -torch.inf
    return logits.to(device, rng.choice(LOGIT_DTYPES))[..., 1:, skipped:]


def random_filters(rng):
    return {
        "top_k": rng.choice([None, None, 1, 5, 300]),
        "top_p": rng.choice([None, None, 0.3137, 0.9473]),
    }
