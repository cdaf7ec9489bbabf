"""One step for any decoder: pack the plans, run the layers, predict the masks, commit."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from d2f_ext.decoding.graphs import Graphs, window_for
from d2f_ext.decoding.request import Plan, Request
from d2f_ext.models.stack import KVCache, Stack, Tokens
from d2f_ext.ops import sdpa
from d2f_ext.ops.commits import commit_blocks
from d2f_ext.ops.logits import INVALID_LOGITS, INVALID_TOKEN
from d2f_ext.ops.rule import CommitRule

Work = Sequence[tuple[Request, Plan]]
# An id, a position and a slot, and two words that hold four 32-bit span limits.
WORDS_PER_TOKEN = 5
NO_SLOT = -1


def staged(words: np.ndarray, device: torch.device) -> Tensor:
    """Host memory from which a copy to `device` need not wait for the work queued there."""
    tensor = torch.from_numpy(words)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def to_device(words: np.ndarray, device: torch.device) -> Tensor:
    return staged(words, device).to(device, non_blocking=device.type == "cuda")


@dataclass
class StepRunner:
    stack: Stack
    cache: KVCache
    graphs: Graphs | None
    rule: CommitRule
    guidance: float
    seed: int
    min_new_tokens: int

    def step(self, work: Work) -> None:
        hidden, first_rows = self._forward(work)
        # On a GPU, all that follows is queued while the layers still run.
        positions = [[i for block in plan.blocks for i in block.positions] for _, plan in work]
        outcomes: list[int] = []
        if any(positions):
            outcomes = self._commit(work, positions, hidden, first_rows).tolist()
            if INVALID_TOKEN in outcomes:
                raise ValueError(f"the model's {INVALID_LOGITS}")
        remaining = iter(outcomes)
        for (request, plan), own, first_row in zip(work, positions, first_rows, strict=True):
            request.commit(zip(own, islice(remaining, len(own)), strict=True))
            if request.layout.shifted and plan.next_begin > plan.begin:
                row = first_row + plan.next_begin - 1 - plan.begin
                request.edge = hidden[row : row + 1].clone()

    def _forward(self, work: Work) -> tuple[Tensor, list[int]]:
        """The hidden states, and each request's first row. Guidance's copy follows its request."""
        copies = 2 if self.guidance > 0 else 1
        count = copies * sum(plan.end - plan.begin for _, plan in work)
        window = window_for(count) if self.graphs is not None else None
        size = window or count
        words = np.zeros(WORDS_PER_TOKEN * size, dtype=np.int64)
        ids, positions, slots = words[: 3 * size].reshape(3, size)
        spans = words[3 * size :].view(np.int32).reshape(size, 4)
        slots[count:] = NO_SLOT

        first_rows, row = [], 0
        for request, (begin, end, *_) in work:
            first_rows.append(row)
            for copy in range(copies):
                rows = slice(row, row := row + end - begin)
                first_slot = request.first_slot + copy * request.length
                ids[rows] = request.tokens[begin:end]
                positions[rows] = np.arange(begin, end)
                slots[rows] = positions[rows] + first_slot
                spans[rows, 0] = first_slot
                spans[rows, 1] = request.visible_ends[begin:end] + first_slot
                if copy:
                    ids[rows][positions[rows] < request.prompt_len] = self.rule.mask_token_id

        planned: list[sdpa.Piece] = []

        def pieces() -> list[sdpa.Piece]:
            if not planned:
                planned.extend(sdpa.plan_pieces(spans[None], self.cache.capacity))
            return planned

        def run(packed: Tensor) -> Tensor:
            head, tail = packed.split([3 * size, 2 * size])
            ids, positions, slots = head.view(3, size)
            tokens = Tokens(ids, positions, slots, tail.view(torch.int32).view(size, 4))
            return self.stack.forward(tokens, self.cache, pieces)

        if self.graphs is not None and window is not None:
            return self.graphs.run(run, staged(words, self.stack.device)), first_rows
        return run(to_device(words, self.stack.device)), first_rows

    def _commit(
        self, work: Work, positions: list[list[int]], hidden: Tensor, first_rows: list[int]
    ) -> Tensor:
        logits = self.stack.logits(self._predicting_rows(work, positions, hidden, first_rows))
        self._forbid_early_stops(work, positions, logits)

        count, block_ends, quotas = 0, [], []
        for _, plan in work:
            for block in plan.blocks:
                count += len(block.positions)
                block_ends.append(count)
                quotas.append(block.quota)
        limits = to_device(np.array([block_ends, quotas], dtype=np.int32), logits.device)
        masks = torch.full((count,), self.rule.mask_token_id, device=logits.device)
        seed = counters = None
        if self.rule.is_random:
            # Keyed by request, step and position, so that batching does not change the draws.
            keys = [self.seed]
            for (request, _), own in zip(work, positions, strict=True):
                for position in own:
                    keys += request.index, len(request.commits) << 32 | position
            keyed = to_device(np.array(keys, dtype=np.int64), logits.device)
            seed, counters = keyed[:1], keyed[1:].view(-1, 2)
        return commit_blocks(logits, masks, self.rule, limits[0], limits[1], seed, counters)[0]

    def _predicting_rows(
        self, work: Work, positions: list[list[int]], hidden: Tensor, first_rows: list[int]
    ) -> Tensor:
        rows: list[int] = []
        unguided: list[int] = []
        edges: list[Tensor] = []
        for (request, plan), own, first_row in zip(work, positions, first_rows, strict=True):
            offset = first_row - plan.begin - request.layout.shifted
            own_rows = [offset + position for position in own]
            if own_rows and own_rows[0] < first_row:
                assert request.edge is not None
                own_rows[0] = len(hidden) + len(edges)
                edges.append(request.edge)
            rows += own_rows
            if self.guidance > 0:
                unguided += [row + plan.end - plan.begin for row in own_rows]
        if edges:
            hidden = torch.cat([hidden, *edges])
        chosen = hidden.index_select(
            0, to_device(np.array(rows + unguided, dtype=np.int64), hidden.device)
        )
        if unguided:
            # The head is linear, so guiding its input guides the logits at half the cost.
            guided, plain = chosen.chunk(2)
            return torch.lerp(plain, guided, self.guidance + 1)
        return chosen

    def _forbid_early_stops(self, work: Work, positions: list[list[int]], logits: Tensor) -> None:
        if self.min_new_tokens == 0:
            return
        cells, row = [], 0
        for (request, _), own in zip(work, positions, strict=True):
            for position in own:
                if position < request.prompt_len + self.min_new_tokens:
                    cells += [(row, token) for token in request.stop_ids]
                row += 1
        if cells:
            rows, tokens = to_device(np.array(cells, dtype=np.int64), logits.device).unbind(1)
            logits[rows, tokens] = -torch.inf
