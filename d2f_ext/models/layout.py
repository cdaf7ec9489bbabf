from dataclasses import dataclass

from d2f_ext.checks import check_choice, check_integer


@dataclass(frozen=True)
class Layout:
    """How a checkpoint was trained to read and predict. Inferred for LLaDA and Dream.

    mask_token_id: the token that stands for a position still to be decoded.
    shifted: whether output row i - 1 predicts token i, as in Dream, rather than row i.
    prompt: what prompt tokens see. "bidirectional": the whole prompt. "causal": earlier tokens.
        "blocked": blocks are counted from position 0, so the prompt's tail shares a block with
        the answer.
    end_of_turn_id: the token that ends a chat turn, if it is a stop token beside EOS.
    """

    mask_token_id: int
    shifted: bool = False
    prompt: str = "bidirectional"
    end_of_turn_id: int | None = None

    def __post_init__(self) -> None:
        check_integer("mask_token_id", self.mask_token_id, 0)
        if not isinstance(self.shifted, bool):
            raise TypeError(f"shifted must be True or False, got {self.shifted!r}")
        check_choice("prompt", self.prompt, ("bidirectional", "causal", "blocked"))
        if self.end_of_turn_id is not None:
            check_integer("end_of_turn_id", self.end_of_turn_id, 0)
