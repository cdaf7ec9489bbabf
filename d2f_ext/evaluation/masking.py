"""The masked copies behind the Monte Carlo likelihood estimate, laid out for one forward."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from d2f_ext.decoding.request import Request


class Copies(NamedTuple):
    """A request's clean tokens, then masked copies of its end. Spans count from the first."""

    ids: np.ndarray
    origins: np.ndarray  # where in the request each token comes from
    spans: np.ndarray
    # For each masked token: the row that predicts it, the token, and its weight in the estimate.
    rows: np.ndarray
    targets: np.ndarray
    weights: np.ndarray


def draw_weights(block_sizes: Sequence[int], samples: int, random: Any) -> np.ndarray:
    """[patterns, tokens]: zero where a token shows, else the weight of its log-probability.

    As in LLaDA's estimate, a sample masks k of a block's n tokens and weighs them by n / k, and k
    is spread evenly over 1 to n. Equal patterns are merged, so a single token runs only once.
    """
    blocks = []
    for size in block_sizes:
        counts = (np.arange(samples) * size + random.integers(size))[:, None] // samples + 1
        ranks = random.random((samples, size)).argsort(axis=1)
        blocks.append((ranks < counts) * (size / counts))
    patterns, repeats = np.unique(np.hstack(blocks), axis=0, return_counts=True)
    return patterns * (repeats[:, None] / samples)


def masked_copies(
    request: Request, continuation: list[int], samples: int, seed: int, budget: int
) -> Iterator[Copies]:
    """In parts of at most `budget` tokens, or of one copy where that is longer.

    A masked block sees itself and the clean blocks before it, as it does when it is decoded. So
    whatever cannot see the continuation is run once for all copies; in a bidirectional model,
    where the whole text is one block, that is nothing.
    """
    layout, prompt_len, ends = request.layout, request.prompt_len, request.visible_ends
    tokens = np.array(request.tokens[:prompt_len] + continuation)
    begins = np.searchsorted(ends, ends)
    first, clean = int(begins[prompt_len]), int(begins[-1])
    copied, width = np.arange(first, len(tokens)), len(tokens) - first

    random = np.random.default_rng([seed, prompt_len, *tokens.tolist()])
    sizes = np.unique(ends[prompt_len:], return_counts=True)[1].tolist()
    all_weights = np.pad(draw_weights(sizes, samples, random), ((0, 0), (prompt_len - first, 0)))

    clean_spans = np.zeros((clean, 4), dtype=np.int64)
    clean_spans[:, 1] = np.arange(clean) + 1 if layout.causal_reencoding else ends[:clean]
    step = max((budget - clean) // width, 1)
    for weights in np.split(all_weights, range(step, len(all_weights), step)):
        origins = np.tile(copied, len(weights))
        # Adding this to a position gives its row in the same copy.
        offsets = np.repeat(clean - first + width * np.arange(len(weights)), width)
        own = np.stack([begins[origins] + offsets, ends[origins] + offsets], axis=1)
        earlier = np.stack([np.zeros_like(origins), begins[origins]], axis=1)
        # Attention needs no mask where the first span is the only one.
        spans = np.where(earlier[:, 1:] > 0, np.hstack([earlier, own]), np.hstack([own, earlier]))

        masked = np.flatnonzero(weights)
        ids, positions = tokens[origins], origins[masked]
        ids[masked] = layout.mask_token_id
        rows = clean + masked
        if layout.shifted:
            rows = np.where(positions == begins[positions], positions, rows) - 1
        yield Copies(
            np.concatenate([tokens[:clean], ids]),
            np.concatenate([np.arange(clean), origins]),
            np.concatenate([clean_spans, spans]),
            rows,
            tokens[positions],
            weights.ravel()[masked],
        )
