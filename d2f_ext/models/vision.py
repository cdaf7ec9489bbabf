"""Qwen2.5-VL's images and videos: whose they are, where they go, and their M-RoPE positions."""

import functools
import inspect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from d2f_ext.checks import check_integer_tensor, check_tensor


class Kind(NamedTuple):
    """The names under which transformers takes one kind of visual."""

    name: str
    pixels: str
    grids: str


KINDS = (
    Kind("image", "pixel_values", "image_grid_thw"),
    Kind("video", "pixel_values_videos", "video_grid_thw"),
)
# Token types follow from the token ids, so the processor's are not needed.
INPUTS = (*(x for kind in KINDS for x in kind[1:]), "second_per_grid_ts", "mm_token_type_ids")


class Visual(NamedTuple):
    kind: Kind
    pixels: Tensor
    grid: Tensor
    seconds: Any


@dataclass(eq=False)
class Media:
    """One prompt's visuals."""

    tower: Any
    visuals: list[Visual]
    places: np.ndarray  # which of the prompt's tokens they stand in for
    positions: np.ndarray  # [3, prompt length]

    @functools.cached_property
    def embeddings(self) -> Tensor:
        """[places, width]. The vision tower runs once, when the prompt's turn comes."""
        device = self.tower.device if self.tower.device.type != "meta" else "cpu"
        pixels = torch.cat([x.pixels.to(device, self.tower.dtype) for x in self.visuals])
        grids = torch.stack([x.grid for x in self.visuals]).to(device)
        return self.tower(pixels, grid_thw=grids).pooler_output


def read_media(
    model: Any, prompts: Sequence[list[int]], inputs: dict[str, Any]
) -> list[Media | None]:
    """Hands the batch's visuals out to its prompts, in order, and checks that they fit."""
    config, body = model.config, model.model
    if "mm_token_type_ids" not in inspect.signature(body.get_rope_index).parameters:
        raise RuntimeError("decoding Qwen2.5-VL by diffusion needs transformers 5.3 or newer")
    waiting = {
        getattr(config, f"{kind.name}_token_id"): _visuals(kind, inputs, config) for kind in KINDS
    }
    kind_of = dict(zip(waiting, KINDS, strict=True))
    merged = config.vision_config.spatial_merge_size**2
    media: list[Media | None] = []
    for row, prompt in enumerate(prompts):
        visuals = []
        for token, run in groupby(prompt):
            if token not in waiting:
                continue
            count, name, visual = len(list(run)), kind_of[token].name, next(waiting[token], None)
            if visual is None:
                raise ValueError(f"row {row} has {name} tokens, but no {name} is left for them")
            if count != len(visual.pixels) // merged:
                raise ValueError(
                    f"row {row} has {count} {name} tokens where its {name} needs "
                    f"{len(visual.pixels) // merged}"
                )
            visuals.append(visual)
        media.append(_place(body, prompt, visuals, list(waiting)) if visuals else None)
    for token, rest in waiting.items():
        if next(rest, None) is not None:
            name = kind_of[token].name
            raise ValueError(f"more {name}s were given than the prompts have {name} tokens for")
    return media


def _visuals(kind: Kind, inputs: dict[str, Any], config: Any) -> Iterator[Visual]:
    pixels: Any = inputs.get(kind.pixels)
    grids: Any = inputs.get(kind.grids)
    if pixels is None and grids is None:
        return iter(())
    check_tensor(kind.pixels, pixels)
    check_integer_tensor(kind.grids, grids, None)
    vision, grids = config.vision_config, grids.cpu().long()
    if (
        grids.shape[1:] != (3,)
        or (grids < 1).any()
        or (grids[:, 1:] % vision.spatial_merge_size).any()
    ):
        raise ValueError(
            f"{kind.grids} must hold each {kind.name}'s time, height and width in patches"
        )
    sizes = grids.prod(-1).tolist()
    shape = [sum(sizes), vision.in_channels * vision.temporal_patch_size * vision.patch_size**2]
    if list(pixels.shape) != shape:
        raise ValueError(
            f"{kind.pixels} must have shape {shape} to match {kind.grids}, got {list(pixels.shape)}"
        )
    seconds = inputs.get("second_per_grid_ts") if kind.name == "video" else None
    if seconds is None:
        seconds = [1.0] * len(grids)
    if len(seconds) != len(grids):
        raise ValueError(f"second_per_grid_ts must have an entry for each of {len(grids)} videos")
    return map(Visual, [kind] * len(grids), pixels.split(sizes), grids, map(float, seconds))


def _place(body: Any, prompt: list[int], visuals: list[Visual], tokens: list[int]) -> Media:
    ids = torch.tensor([prompt], device="cpu")
    types = (ids == tokens[0]).int() + 2 * (ids == tokens[1]).int()
    described: dict[str, Any] = {}
    for kind in KINDS:
        if own := [visual for visual in visuals if visual.kind is kind]:
            described[kind.grids] = torch.stack([visual.grid for visual in own])
            if kind.name == "video":
                described["second_per_grid_ts"] = torch.tensor([visual.seconds for visual in own])
    positions = body.get_rope_index(ids, mm_token_type_ids=types, **described)[0][:, 0]
    return Media(body.visual, visuals, np.flatnonzero(types[0].numpy()), positions.numpy())
