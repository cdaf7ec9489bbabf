from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from d2f_ext.checks import check_choice, check_integer, check_number
from d2f_ext.decoding.decoder import Decoder
from d2f_ext.decoding.request import Block, Plan, Request
from d2f_ext.ops.rule import SCORES, CommitRule


@dataclass(frozen=True)
class D2F(Decoder):
    """Discrete Diffusion Forcing: a pipeline of block-causal blocks over an exact KV cache.

    A block opens once the last one's committed share reaches `add_threshold`. Every open block
    commits the tokens whose confidence is above `commit_threshold`. Once the block before it
    reaches `activate_threshold`, a block that has no such token commits its best one by `score`.
    """

    block_size: int = 32
    add_threshold: float = 0.1
    activate_threshold: float = 0.95
    commit_threshold: float = 0.9
    score: str = "confidence"

    caches: ClassVar[bool] = True

    def __post_init__(self) -> None:
        check_integer("block_size", self.block_size, 1)
        for name in ("add_threshold", "activate_threshold", "commit_threshold"):
            check_number(name, getattr(self, name), 0, 1)
        check_choice("score", self.score, SCORES)

    def rule(self, sampling: CommitRule) -> CommitRule:
        return sampling._replace(threshold=self.commit_threshold, score=SCORES.index(self.score))

    def block_ends(self, request: Request, positions: np.ndarray) -> np.ndarray:
        origin, size = self._origin(request), min(self.block_size, request.length)
        blocks = np.maximum((positions - origin) // size + 1, 0)
        return np.minimum(origin + blocks * size, request.length)

    def plans(self, request: Request, seed: int) -> Iterator[Plan]:
        size, prompt_len = self.block_size, request.prompt_len
        origin = self._origin(request)
        cached, end = 0, prompt_len - (prompt_len - origin) % size
        while True:
            # Blocks before this one are full: they run once more, and are cached from then on.
            first_open = request.first_mask - (request.first_mask - origin) % size
            if request.first_stop < request.length:
                end = min(end, int(request.visible_ends[request.first_stop]))

            blocks, progress, begin = [], 1.0, first_open
            may_add = request.first_stop == request.length
            while begin < end or (
                may_add and begin < request.length and progress >= self.add_threshold
            ):
                may_add = may_add and begin < end
                block_end = min(begin + size, request.length)
                masks = request.masks_between(begin, block_end)
                if masks:
                    blocks.append(Block(masks, quota=int(progress >= self.activate_threshold)))
                length = block_end - max(begin, prompt_len)
                progress, begin = (length - len(masks)) / length, block_end
            end = begin
            yield Plan(cached, end, blocks, next_begin=first_open)
            cached = first_open

    def _origin(self, request: Request) -> int:
        return 0 if request.layout.prompt == "blocked" else request.prompt_len
