"""Lays parameters side by side in memory, so that one matrix product serves them all."""

import weakref
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

# By address. A block lives as long as some parameter lies in it, so `.to()` frees it.
_BLOCKS: weakref.WeakValueDictionary[int, torch.UntypedStorage] = weakref.WeakValueDictionary()


def joined(parameters: Sequence[Tensor]) -> Tensor:
    """The parameters' concatenation, sharing their memory. Moves them if they lie elsewhere."""
    first = parameters[0]
    if len(parameters) == 1:
        return first
    offsets = [0, *accumulate(parameter.nbytes for parameter in parameters)]
    block = _BLOCKS.get(first.data_ptr())
    if (
        block is None
        or block.nbytes() != offsets[-1]
        or any(
            parameter.data_ptr() != block.data_ptr() + offset or not parameter.is_contiguous()
            for parameter, offset in zip(parameters, offsets, strict=False)
        )
    ):
        block = _move_together(parameters, offsets)
    return first.new_empty(0).set_(block).view(-1, *first.shape[1:])


def _move_together(parameters: Sequence[Tensor], offsets: list[int]) -> torch.UntypedStorage:
    # A parameter must stay what it was: trainable, unless it was made in inference mode.
    with torch.inference_mode(parameters[0].is_inference()), torch.no_grad():
        block = torch.cat(list(parameters)).untyped_storage()
        for parameter, begin, end in zip(parameters, offsets, offsets[1:], strict=False):
            # A storage of its own over the block's memory, so that nothing that saves or copies
            # the parameter sees it as shared.
            parameter.data = parameter.new_empty(0).set_(block[begin:end]).view(parameter.shape)
    _BLOCKS[block.data_ptr()] = block
    return block
