"""Rewrites that change no result, but let Inductor write quicker loops for the CPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ._ir import tensors_in

aten = torch.ops.aten
Tensor = torch.Tensor


def roll(x: Tensor, shifts: list[Any], dims: Any = ()) -> Any:
    """As two slices, which are copied in vectors. Inductor's own takes a remainder per element."""
    if len(shifts) != 1 or not isinstance(shifts[0], int) or (x.ndim != 1 and len(dims) != 1):
        return NotImplemented
    axis, shift = dims[0] if dims else 0, shifts[0]
    if not shift or not x.ndim or not statically_known_true(abs(shift) < x.shape[axis]):
        return NotImplemented
    return torch.cat([aten.slice(x, axis, -shift), aten.slice(x, axis, 0, -shift)], axis)


def store_broadcast_operands(
    op: Any, args: list[Any], is_computed: Callable[[Tensor], bool]
) -> None:
    """Have a value per row computed once, not again for each element of the row.

    Inductor would inline it, square roots and all. It has to store what `as_strided` is called on.
    """
    if torch.Tag.pointwise not in op.tags or all(map(_is_column, tensors_in(args))):
        return
    for i, x in enumerate(args):
        is_column = isinstance(x, Tensor) and _is_column(x) and not all(map(_is_one, x.shape))
        if is_column and x.is_floating_point() and is_computed(x):
            x = x * 1  # Unlike a clone, this is not optimised away, so it owns its memory.
            args[i] = x.as_strided(x.shape, x.stride())


def _is_column(x: Tensor) -> bool:
    return all(map(_is_one, x.shape[-1:]))


def _is_one(size: Any) -> bool:
    return isinstance(size, int) and size == 1
