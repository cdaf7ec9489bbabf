from collections.abc import Iterator
from dataclasses import dataclass

from d2f_ext.checks import check_integer, check_number
from d2f_ext.decoding.decoder import Decoder
from d2f_ext.decoding.request import Block, Plan, Request
from d2f_ext.ops.rule import CommitRule


@dataclass(frozen=True)
class LLaDA(Decoder):
    """LLaDA's own sampler: blocks from left to right, each in an equal share of the steps.

    Each step commits a fixed number of the block's most confident tokens. `steps` and `block_size`
    default to the answer's length. `guidance` is the weight of classifier-free guidance.
    """

    steps: int | None = None
    block_size: int | None = None
    guidance: float = 0.0

    def __post_init__(self) -> None:
        for name in ("steps", "block_size"):
            if getattr(self, name) is not None:
                check_integer(name, getattr(self, name), 1)
        check_number("guidance", self.guidance, 0)

    def rule(self, sampling: CommitRule) -> CommitRule:
        return sampling._replace(tempered_confidence=False)

    def guidance_weight(self) -> float:
        return self.guidance

    def plans(self, request: Request, seed: int) -> Iterator[Plan]:
        size = self.block_size or request.length
        begins = range(request.prompt_len, request.length, size)
        if self.steps is not None and self.steps % len(begins) != 0:
            raise ValueError(
                f"steps={self.steps} cannot be shared evenly among the {len(begins)} blocks of "
                f"block_size={size} in max_new_tokens={request.length - request.prompt_len}"
            )
        for begin in begins:
            end = min(begin + size, request.length)
            steps = min(end - begin, (self.steps or request.length * len(begins)) // len(begins))
            each, extra = divmod(end - begin, steps)
            for step in range(steps):
                block = Block(request.masks_between(begin, end), quota=each + (step < extra))
                yield Plan(0, request.length, [block])
