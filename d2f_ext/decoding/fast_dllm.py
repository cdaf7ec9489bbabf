from collections.abc import Iterator
from dataclasses import dataclass
from itertools import repeat

from d2f_ext.checks import check_choice, check_integer
from d2f_ext.decoding.decoder import Decoder
from d2f_ext.decoding.llada import blocks_with_quotas
from d2f_ext.decoding.request import Block, Plan, Request
from d2f_ext.decoding.selection import with_selection
from d2f_ext.ops.rule import CommitRule, check_selection


@dataclass(frozen=True)
class FastDLLM(Decoder):
    """Fast-dLLM: LLaDA's blocks, each ending as soon as it is full.

    Each forward commits the most confident token, and all whose confidence reaches `threshold` or,
    given a `factor`, that pass the factor rule. With neither, `steps` sets LLaDA's quota.

    A `cache` is an approximation, refreshed by each block's first forward. Its other forwards run
    from the block on ("prefix"), or the block alone ("dual").
    """

    block_size: int = 32
    threshold: float | None = 0.9
    factor: float | None = None
    steps: int | None = None
    cache: str = "none"

    def __post_init__(self) -> None:
        check_integer("block_size", self.block_size, 1)
        check_selection(self.threshold, self.factor)
        if self.steps is not None:
            check_integer("steps", self.steps, 1)
        check_choice("cache", self.cache, ("none", "prefix", "dual"))

    @property
    def caches(self) -> bool:
        return self.cache != "none"

    def rule(self, sampling: CommitRule) -> CommitRule:
        plain = sampling._replace(tempered_confidence=False)
        return with_selection(plain, self.threshold, self.factor)

    def plans(self, request: Request, seed: int) -> Iterator[Plan]:
        by_quota = self.threshold is None and self.factor is None
        steps = self.steps if by_quota else None
        for begin, end, quotas in blocks_with_quotas(request, self.block_size, steps):
            window, later = (
                (0, request.length),
                begin - request.layout.shifted if self.caches else 0,
            )
            for quota in quotas if by_quota else repeat(1):
                if not (masks := request.masks_between(begin, end)):
                    break
                yield Plan(*window, [Block(masks, quota)])
                window = later, end if self.cache == "dual" else request.length
