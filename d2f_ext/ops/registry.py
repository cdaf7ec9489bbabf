"""Registers functions as `torch.ops.d2f.*`, so that autograd and torch.compile know them."""

from collections.abc import Callable
from typing import Any

import torch

# torch's dispatcher forgets the ops once this object is gone.
_LIBRARY = torch.library.Library("d2f", "DEF")

Function = Callable[..., Any]


def register(
    schema: str,
    implementation: Function,
    *,
    fake: Function,
    backward: Function | None = None,
    setup_context: Function | None = None,
) -> Function:
    """Without `backward`, the outputs carry no gradient."""
    name = _LIBRARY.define(schema)
    _LIBRARY.impl(name, implementation, "CompositeExplicitAutograd")
    op = getattr(torch.ops.d2f, name).default
    torch.library.register_fake(op, fake, lib=_LIBRARY)
    if backward is None:
        _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    else:
        torch.library.register_autograd(op, backward, setup_context=setup_context, lib=_LIBRARY)
    return op
