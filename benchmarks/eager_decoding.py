"""Decoding as the papers' code does it: eager transformers and PEFT, with commits in Python.

Each function yields after every step, with the number of tokens that the step ran.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from benchmarks.schedule import BLOCK, STEPS_PER_BLOCK, TOKENS_PER_FORWARD, windows


def commit_block(tokens: Tensor, logits: Tensor, mask_id: int, quota: int) -> None:
    masked = (tokens == mask_id).nonzero()[:, 0]
    if len(masked) == 0:
        return
    confidence, proposals = logits[masked].softmax(-1).max(-1)
    chosen = (confidence > 1.0).nonzero()[:, 0]
    if len(chosen) == 0:
        chosen = confidence.topk(quota).indices
    for index in chosen:
        tokens[masked[index].item()] = min(proposals[index].item(), mask_id - 1)  # type: ignore[index]


def published_d2f(model: Any, prompt: Tensor, new_tokens: int) -> Iterator[int]:
    mask_id, prompt_len = model.config.mask_token_id, len(prompt)
    tokens = torch.nn.functional.pad(prompt, (0, new_tokens), value=mask_id)
    positions = torch.arange(len(tokens), device=prompt.device)
    blocks = ((positions - prompt_len) // BLOCK).clamp(min=-1)
    hidden = blocks[:, None] < blocks
    dense_mask = torch.zeros_like(hidden, dtype=model.dtype).masked_fill(hidden, -torch.inf)
    cache, cached = DynamicCache(), 0
    for _, end, active in windows(new_tokens):
        end, active = end + prompt_len, active + prompt_len
        logits = model(
            input_ids=tokens[None, cached:end],
            attention_mask=dense_mask[None, None, cached:end, :end],
            position_ids=positions[None, cached:end],
            past_key_values=cache,
        ).logits[0]
        if model.config.model_type == "Dream":
            logits = torch.cat([logits[:1], logits[:-1]])
        cache.crop(active - end)
        for begin in range(active, end, BLOCK):
            own = logits[begin - cached : begin - cached + BLOCK]
            quota = TOKENS_PER_FORWARD if begin == active else 0
            commit_block(tokens[begin : begin + BLOCK], own, mask_id, quota)
        yield end - cached
        cached = active


def own_sampler(model: Any, prompt: Tensor, new_tokens: int) -> Iterator[int]:
    """LLaDA's and Dream's samplers run the whole sequence at every step."""
    mask_id = model.config.mask_token_id
    tokens = torch.nn.functional.pad(prompt, (0, new_tokens), value=mask_id)
    for _ in range(new_tokens // TOKENS_PER_FORWARD):
        logits = model(input_ids=tokens[None]).logits[0]
        masked = (tokens == mask_id).nonzero()[:, 0]
        confidence, proposals = logits[masked].softmax(-1).max(-1)
        chosen = confidence.topk(TOKENS_PER_FORWARD).indices
        tokens[masked[chosen]] = proposals[chosen].clamp(max=mask_id - 1)
        yield len(tokens)


class DualCache(DynamicCache):
    """Keeps a whole pass's keys and values, and then replaces those of one block in place."""

    block: slice | None = None

    def update(
        self, keys: Tensor, values: Tensor, layer: int, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        if self.block is None:
            return super().update(keys, values, layer)
        stored = self.layers[layer]
        stored.keys[:, :, self.block], stored.values[:, :, self.block] = keys, values
        return stored.keys, stored.values


def dual_cache(model: Any, prompt: Tensor, new_tokens: int) -> Iterator[int]:
    """Fast-dLLM: each block's first step runs the whole sequence, and its others just the block."""
    mask_id = model.config.mask_token_id
    tokens = torch.nn.functional.pad(prompt, (0, new_tokens), value=mask_id)
    positions = torch.arange(len(tokens), device=prompt.device)
    for begin in range(len(prompt), len(tokens), BLOCK):
        cache, block = DualCache(), slice(begin, begin + BLOCK)
        for step in range(STEPS_PER_BLOCK):
            run = block if step else slice(None)
            logits = model(
                input_ids=tokens[None, run],
                position_ids=positions[None, run],
                past_key_values=cache,
            ).logits[0]
            cache.block = block
            commit_block(
                tokens[block], logits if step else logits[block], mask_id, TOKENS_PER_FORWARD
            )
            yield len(logits)
