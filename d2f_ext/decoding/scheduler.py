"""Continuous batching: rows advance independently, and a finished row's place goes to the next."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from d2f_ext.decoding.decoder import Decoder
from d2f_ext.decoding.request import Plan, Request
from d2f_ext.decoding.step import StepRunner

# A step takes on no further row beyond this many tokens, which bounds activations and logits.
STEP_TOKENS = 8192


def slots_needed(request: Request, decoder: Decoder) -> int:
    return request.length * (2 if decoder.guidance_weight() > 0 else 1)


@dataclass
class Running:
    request: Request
    plans: Iterator[Plan]
    plan: Plan


class Scheduler:
    def __init__(self, runner: StepRunner, decoder: Decoder, max_batch_size: int) -> None:
        self.runner, self.decoder, self.max_batch_size = runner, decoder, max_batch_size
        self.running: list[Running] = []

    def steps(self, requests: Sequence[Request]) -> Iterator[list[tuple[Request, int]]]:
        """Decodes all requests. After each forward it yields those that took part, each with where
        its final text ended before; the caller may end one by setting its `first_stop`."""
        waiting = deque(requests)
        while waiting or self.running:
            while waiting and self._admit(waiting[0]):
                waiting.popleft()
            advanced = [(row.request, row.request.answer_end) for row in self.running]
            self.runner.step([(row.request, row.plan) for row in self.running])
            for row in self.running:
                self.decoder.review(row.request, row.plan)
            yield advanced
            for row in self.running:
                if row.request.finished:
                    row.request.release()
                else:
                    row.plan = next(row.plans)
            self.running = [row for row in self.running if not row.request.finished]

    def _admit(self, request: Request) -> bool:
        if len(self.running) >= self.max_batch_size:
            return False
        slots = slots_needed(request, self.decoder)
        tokens = sum(row.plan.end - row.plan.begin for row in self.running)
        first_tokens = request.prompt_len if self.decoder.caches else slots
        if self.running and tokens + first_tokens > STEP_TOKENS:
            return False
        first_slot = self._find_room(slots)
        if first_slot is None:
            return False
        request.start(first_slot, self.decoder.visible_ends(request))
        plans = self.decoder.plans(request, self.runner.seed)
        self.running.append(Running(request, plans, next(plans)))
        return True

    def _find_room(self, slots: int) -> int | None:
        free = 0
        for request in sorted((row.request for row in self.running), key=lambda r: r.first_slot):
            if request.first_slot - free >= slots:
                break
            free = request.first_slot + slots_needed(request, self.decoder)
        return free if free + slots <= self.runner.cache.capacity else None
