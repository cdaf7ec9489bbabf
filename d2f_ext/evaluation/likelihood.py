"""Estimates the evidence lower bound of continuations, as LLaDA's evaluation does."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from d2f_ext.decoding.generation import Generate
from d2f_ext.decoding.packing import to_device
from d2f_ext.decoding.request import Request
from d2f_ext.decoding.scheduler import STEP_TOKENS
from d2f_ext.evaluation.encoding import Pair
from d2f_ext.evaluation.masking import Copies, masked_copies
from d2f_ext.models import guards, vision
from d2f_ext.models.stack import KVCache, Stack, Tokens
from d2f_ext.ops import sdpa
from d2f_ext.ops.logits import INVALID_LOGITS

# The head runs on this many masked tokens at once: 0.3 GB in float32 for Dream.
LOGIT_ROWS = 512


class Part(NamedTuple):
    request: Request
    copies: Copies


def log_likelihoods(generate: Generate, pairs: Sequence[Pair], samples: int) -> list[float]:
    """A pair's masks depend on its own tokens and on torch's seed, and on nothing else."""
    engine, guidance = generate.engine, generate.decoder.guidance_weight()
    guards.check_model(engine.model, engine.architecture)
    totals = [0.0] * len(pairs)
    with engine.session() as stack:
        for parts in _batches(_parts(generate, pairs, samples)):
            hidden = _predicting_states(stack, parts, unguided=False)
            if guidance > 0:
                plain = _predicting_states(stack, parts, unguided=True)
                hidden = torch.lerp(plain, hidden, guidance + 1)
            scores = _scores(stack, hidden, np.concatenate([x.copies.targets for x in parts]))
            ends = np.cumsum([len(x.copies.rows) for x in parts])
            for part, own in zip(parts, np.split(scores, ends[:-1]), strict=True):
                totals[part.request.index] += float(own @ part.copies.weights)
    return totals


def _parts(generate: Generate, pairs: Sequence[Pair], samples: int) -> Iterator[Part]:
    for index, (context, continuation) in enumerate(pairs):
        if not continuation:
            continue
        media = None
        if context.pixel_values is not None:
            [media] = vision.read_media(generate.engine.model, [context.ids], context._asdict())
        request = Request(index, context.ids, len(continuation), generate.layout, (), media)
        request.start(0, generate.decoder.visible_ends(request))
        seed = torch.initial_seed()
        for copies in masked_copies(request, continuation, samples, seed, STEP_TOKENS):
            yield Part(request, copies)


def _batches(parts: Iterator[Part]) -> Iterator[list[Part]]:
    batch: list[Part] = []
    for part in parts:
        if batch and sum(len(x.copies.ids) for x in (*batch, part)) > STEP_TOKENS:
            yield batch
            batch = []
        batch.append(part)
    if batch:
        yield batch


def _predicting_states(stack: Stack, parts: list[Part], unguided: bool) -> Tensor:
    """The hidden states that predict the masked tokens. `unguided` masks the prompts as well."""
    ids, positions, spans, rows, visual_rows, embeddings = [], [], [], [], [], []
    count = 0
    for request, copies in parts:
        hide = unguided & (copies.origins < request.prompt_len)
        ids.append(np.where(hide, request.layout.mask_token_id, copies.ids))
        own_positions = request.positions[:, copies.origins]
        positions.append(np.broadcast_to(own_positions, (stack.position_axes, len(copies.ids))))
        spans.append(copies.spans + count)
        rows.append(copies.rows + count)
        if request.media is not None and not unguided:
            own = np.flatnonzero(np.isin(copies.origins, request.media.places))
            visual_rows.append(own + count)
            which = np.searchsorted(request.media.places, copies.origins[own])
            embeddings.append(request.media.embeddings[which])
        count += len(copies.ids)

    device, limits = stack.device, np.concatenate(spans).astype(np.int32)
    arrays = np.concatenate(ids), np.hstack(positions), np.arange(count), limits
    tokens = Tokens(*(to_device(x, device) for x in arrays))
    visuals = None
    if embeddings:
        visuals = to_device(np.concatenate(visual_rows), device), torch.cat(embeddings)
    pieces = sdpa.plan_pieces(limits[None], count)
    hidden = stack.forward(tokens, KVCache(count, per_layer=False), lambda: pieces, visuals)
    return hidden[to_device(np.concatenate(rows), hidden.device)]


def _scores(stack: Stack, hidden: Tensor, targets: np.ndarray) -> np.ndarray:
    parts = []
    wanted = torch.from_numpy(targets).split(LOGIT_ROWS)
    for states, own in zip(hidden.split(LOGIT_ROWS), wanted, strict=True):
        logits = stack.logits(states).float()
        parts.append(logits.gather(1, own.to(logits.device)[:, None])[:, 0] - logits.logsumexp(1))
    scores = torch.cat(parts).cpu()
    if scores.isnan().any():
        raise ValueError(f"the model's {INVALID_LOGITS}")
    return scores.double().numpy()
