"""Exact categorical sampling."""

import torch
from torch import Tensor

from d2f_ext.ops import native, reference
from d2f_ext.ops.logits import as_rows, check_logits, draw_seed, raise_if_invalid, sampling_settings
from d2f_ext.ops.registry import register


def sample_categorical(
    logits: Tensor,
    *,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    generator: torch.Generator | None = None,
) -> Tensor:
    """Draws an int64 token from each row of `logits`, with float64 probabilities.

    Top-p applies before top-k. Temperature 0 takes the most likely token. A row that holds NaN
    raises ValueError; inside a CUDA graph, which cannot raise, its token is -1.
    """
    check_logits(logits)
    settings = sampling_settings(temperature, top_k, top_p)
    return _op(logits, draw_seed(logits.device, generator), *settings)


def _new_tokens(logits: Tensor, *_: object) -> Tensor:
    return logits.new_empty(logits.shape[:-1], dtype=torch.int64)


def _sample(logits: Tensor, seed: Tensor, temperature: float, top_k: int, top_p: float) -> Tensor:
    tokens, rows = _new_tokens(logits), as_rows(logits)
    if (kernels := native.kernels_for(logits.device)) is not None:
        kernels.call("sample", rows, tokens.view(-1), temperature, top_k, top_p, seed)
    else:
        drawn = reference.sample(
            rows.detach().flatten(0, 1).cpu(), seed.cpu(), temperature, top_k, top_p
        )
        tokens.view(-1).copy_(drawn)
    raise_if_invalid(tokens)
    return tokens


_op = register(
    "sample_categorical(Tensor logits, Tensor seed, float temperature, int top_k, float top_p) "
    "-> Tensor",
    _sample,
    fake=_new_tokens,
)
