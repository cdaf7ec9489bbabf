"""One row's state while it is decoded."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from d2f_ext.models.layout import Layout


class Block(NamedTuple):
    """Masked positions that commit together: those that pass the rule's test, else `quota`."""

    positions: list[int]
    quota: int


class Plan(NamedTuple):
    """What one request wants from a forward."""

    begin: int  # run the tokens from here; those before are cached
    end: int
    blocks: list[Block]
    next_begin: int = 0  # the next plan will begin here


class Request:
    def __init__(
        self,
        index: int,
        prompt: Sequence[int],
        new_tokens: int,
        layout: Layout,
        stop_ids: Collection[int],
    ) -> None:
        self.index, self.layout, self.stop_ids = index, layout, stop_ids
        self.prompt_len, self.length = len(prompt), len(prompt) + new_tokens
        self.tokens = [*prompt, *[layout.mask_token_id] * new_tokens]
        # Per forward: (position in the answer, token).
        self.commits: list[list[tuple[int, int]]] = []
        self.first_mask = self.prompt_len
        self.first_stop = self.length

        self.first_slot = 0
        self.visible_ends = np.empty(0, dtype=np.int64)
        # With shifted logits, the last cached token's output predicts the first uncached one.
        self.edge: Tensor | None = None

    @property
    def finished(self) -> bool:
        return self.first_mask >= self.first_stop

    @property
    def answer(self) -> list[int]:
        return self.tokens[self.prompt_len : self.first_stop + 1]

    def masks_between(self, begin: int, end: int) -> list[int]:
        tokens, mask = self.tokens, self.layout.mask_token_id
        return [i for i in range(max(begin, self.first_mask), end) if tokens[i] == mask]

    def commit(self, outcomes: Iterable[tuple[int, int]]) -> None:
        """Takes one forward's (position, token) pairs; the mask token means no commit."""
        mask, made = self.layout.mask_token_id, []
        for position, token in outcomes:
            if token != mask:
                self.tokens[position] = token
                made.append((position - self.prompt_len, token))
                if token in self.stop_ids:
                    self.first_stop = min(self.first_stop, position)
        self.commits.append(made)
        while self.first_mask < self.length and self.tokens[self.first_mask] != mask:
            self.first_mask += 1
