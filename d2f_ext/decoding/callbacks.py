"""transformers' streamers, stopping criteria and logits processors, which expect text in order.

Streamers and criteria get a row's text as it becomes final, a token at a time.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from d2f_ext.decoding.request import Request


def with_prompt(inputs: Tensor, request: Request, end: int) -> Tensor:
    """[1, length]: the row as the caller gave it, and its answer up to position `end`."""
    answer = inputs.new_tensor(request.tokens[request.prompt_len : end])
    return torch.cat([inputs[request.index], answer])[None]


@dataclass
class LogitsProcessors:
    """Each position is a batch of one, whose `input_ids` are the tokens and masks before it."""

    processors: Sequence[Callable[[Tensor, Tensor], Tensor]]
    inputs: Tensor

    def __call__(self, request: Request, positions: list[int], logits: Tensor) -> None:
        ids = with_prompt(self.inputs, request, positions[-1]).to(logits.device)
        offset = self.inputs.shape[1] - request.prompt_len
        for position, row in zip(positions, logits.split(1), strict=True):
            scores = row
            for processor in self.processors:
                scores = processor(ids[:, : offset + position], scores)
            row.copy_(scores)


class StoppingCriteria:
    """Ends a row at the first final token for which a criterion holds.

    The caller's criteria may keep state by row, so they always see the whole batch, in which the
    other rows' answers are masks.
    """

    def __init__(
        self, criteria: Sequence[Any], stop_strings: Any, inputs: Tensor, blank: Tensor
    ) -> None:
        self.criteria, self.stop_strings, self.inputs = criteria, stop_strings, inputs
        self.blank, self.batch = blank, torch.cat([inputs, blank.expand(len(inputs), -1)], dim=1)

    def check(self, request: Request, begin: int) -> None:
        """Looks at the tokens that have become final from `begin` on."""
        row, width, end = request.index, self.inputs.shape[1], request.answer_end
        offset = width - request.prompt_len
        self.batch[row, : offset + end] = with_prompt(self.inputs, request, end)[0]
        for position in range(begin, end):
            ids = self.batch[:, : offset + position + 1]
            verdicts = [
                torch.as_tensor(test(ids, None)).expand(len(ids))[row] for test in self.criteria
            ]
            if any(verdicts) or (self.stop_strings and self.stop_strings(ids[row : row + 1], None)):
                request.first_stop = position
                break
        self.batch[row, width:] = self.blank


class Stream:
    """Gives a streamer the prompts, and then a column of the batch at a time."""

    def __init__(
        self, streamer: Any, inputs: Tensor, requests: list[Request], pad: int | None
    ) -> None:
        self.streamer, self.requests, self.pad, self.sent = streamer, requests, pad, 0
        streamer.put(inputs.cpu())

    def flush(self) -> None:
        ready = [x.answer_end - x.prompt_len for x in self.requests]
        unfinished = [n for n, x in zip(ready, self.requests, strict=True) if not x.finished]
        for column in range(self.sent, end := min(unfinished, default=max(ready))):
            self.streamer.put(
                torch.tensor([x.padded_token(column, self.pad) for x in self.requests])
            )
        self.sent = end
