"""A task's `until` strings as a stopping criterion."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass
class Until:
    """Reads the answer alone, while `stop_strings` also match text that begins in the prompt."""

    strings: list[str]
    tokenizer: Any
    prompt_width: int
    mask_token_id: int

    def __call__(self, ids: Tensor, scores: object) -> Tensor:
        # A token holds at least a byte.
        reach = max(len(string.encode()) for string in self.strings)
        tails = ids[:, self.prompt_width :][:, -reach:]
        done = torch.zeros(len(ids), dtype=torch.bool)
        for row in (tails[:, -1] != self.mask_token_id).nonzero()[:, 0].tolist():
            text = self.tokenizer.decode(tails[row].tolist())
            done[row] = any(string in text for string in self.strings)
        return done
