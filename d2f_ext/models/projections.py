"""Projections of one input as one matrix product, with their LoRA adapters as two small ones."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from d2f_ext.models.joining import joined


def runs_as_written(module: nn.Module) -> bool:
    """False if a hook or a replaced `forward`, such as accelerate's, would be bypassed."""
    return not (module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


class LowRank(NamedTuple):
    down: Tensor
    up: Tensor
    scaling: float


class Linear(NamedTuple):
    base: nn.Linear
    adapters: list[LowRank]


def read_linear(module: Any) -> Linear | None:
    """What a module computes, if that is a plain linear map plus plain LoRA updates."""
    if not runs_as_written(module):
        return None
    if type(module) is nn.Linear:
        return Linear(module, []) if type(module.weight) is nn.Parameter else None
    lora = sys.modules.get("peft.tuners.lora")
    if (
        lora is None
        or type(module) is not lora.Linear
        or (module.merged and module.disable_adapters)
    ):
        return None
    if (
        (plain := read_linear(module.base_layer)) is None
        or module.merged
        or module.disable_adapters
    ):
        return plain
    for name in filter(module.lora_A.__contains__, module.active_adapters):
        down, up, dropout = module.lora_A[name], module.lora_B[name], module.lora_dropout[name]
        if (
            module.use_dora.get(name)
            or name in getattr(module, "lora_variant", ())
            or up.bias is not None
            or (dropout.training and isinstance(dropout, nn.Dropout))
            or not (runs_as_written(down) and runs_as_written(up))
        ):
            return None
        plain.adapters.append(LowRank(down.weight, up.weight, module.scaling[name]))
    return plain


@dataclass
class FusedProjection:
    """Adapters stay separate: merging into 16-bit weights rounds off much of their update."""

    weight: Tensor
    bias: Tensor | None
    down: Tensor | None = None  # [width in, ranks]
    up: Tensor | None = None  # [ranks, width out], block-diagonal and scaled

    def __call__(self, x: Tensor) -> Tensor:
        out = linear(x, self.weight, self.bias)
        if self.down is not None and self.up is not None:
            out.addmm_(x @ self.down, self.up)
        return out


@dataclass
class ModuleProjection:
    """Quantised, hooked or otherwise special modules are called as they are."""

    modules: Sequence[nn.Module]

    def __call__(self, x: Tensor) -> Tensor:
        outputs = [module(x[None])[0] for module in self.modules]
        return outputs[0].contiguous() if len(outputs) == 1 else torch.cat(outputs, dim=-1)


Projection = FusedProjection | ModuleProjection


class Projections:
    """Builds a model's projections, and records every tensor that they read.

    Adapters are copied afresh into `buffers`, whose addresses last from one build to the next, so
    a CUDA graph sees updated or switched adapters without a new capture.
    """

    def __init__(self, old_buffers: dict[Any, Tensor], dtype: torch.dtype | None) -> None:
        self._old_buffers, self._dtype = old_buffers, dtype
        self.buffers: dict[Any, Tensor] = {}
        self.tensors: list[Tensor | None] = []
        self.all_fused = True

    def build(self, modules: Sequence[nn.Module]) -> Projection:
        linears = [found for found in map(read_linear, modules) if found is not None]
        kinds = {(x.base.weight.dtype, x.base.weight.device, x.base.bias is None) for x in linears}
        if len(linears) < len(modules) or len(kinds) > 1 or kinds.pop()[0] != self._dtype:
            self.all_fused = False
            return ModuleProjection(modules)
        biases = [x.base.bias for x in linears if x.base.bias is not None]
        fused = FusedProjection(
            joined([x.base.weight for x in linears]), joined(biases) if biases else None
        )
        if any(x.adapters for x in linears):
            fused.down, fused.up = self._pack(linears, fused.weight)
        self.tensors += vars(fused).values()
        return fused

    def _pack(self, linears: list[Linear], weight: Tensor) -> tuple[Tensor, Tensor]:
        ranks = tuple(tuple(len(adapter.down) for adapter in x.adapters) for x in linears)
        total = -(-sum(map(sum, ranks)) // 8) * 8  # tensor cores want aligned rows
        key = len(self.buffers), ranks, weight.shape, weight.dtype, weight.device
        if (buffer := self._old_buffers.get(key)) is None:
            buffer = weight.new_zeros(total * sum(weight.shape))
        self.buffers[key] = buffer
        down, up = buffer.split([total * weight.shape[1], total * weight.shape[0]])
        down, up = down.view(total, -1), up.view(-1, total)
        row = rank = 0
        for x in linears:
            end_row = row + x.base.out_features
            for adapter in x.adapters:
                end_rank = rank + len(adapter.down)
                down[rank:end_rank] = adapter.down
                up[row:end_row, rank:end_rank] = adapter.up * adapter.scaling
                rank = end_rank
            row = end_row
        return down.T, up.T
