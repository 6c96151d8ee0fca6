"""Lowers indexing and assignment."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xpcompile._core.ir import torch_ops
from xpcompile._core.ir.operators import pick_positions
from xpcompile._core.trace.tensors import masks
from xpcompile._ext.numpy import nodes
from xpcompile._ext.numpy.lowering.operands import (
    EXPECTED,
    Operand,
    dtype_of,
    in_builder,
    kind_of,
    ndim_of,
    tensor,
)
from xpcompile._ext.numpy.lowering.rules import primitive
from xpcompile._ext.numpy.operands import need


def _selected(x: Tensor, given: tuple[Any, ...], *, is_view: bool) -> tuple[Tensor, Any]:
    """Return what is left of `x` and of an index, without the parts that torch cannot take.

    Those are negative steps, and positions that the graph computes. If NumPy would make a view,
    what is left of `x` is kept equal to `x`.
    """
    items = [tensor(y, np.int64) if _is_array(y) else y for y in nodes.as_index(given)]
    _put_advanced_first(items)
    widths, flipped = [y is not None and y is not ... and type(y) is not bool for y in items], []
    for i, item in enumerate(items):
        if type(item) is slice and item.step is not None and item.step < 0:
            is_from_end = any(before is Ellipsis for before in items[:i])
            flipped.append(x.ndim - sum(widths[i:]) if is_from_end else sum(widths[:i]))
            start, stop = (None if end is None else -1 - end for end in (item.start, item.stop))
            items[i] = slice(start, stop, -item.step)
    if flipped:
        x = in_builder(torch_ops.mirror, x, flipped) if is_view else x.flip(flipped)
    x, index = pick_positions(x, tuple(items), functools.partial(in_builder, torch_ops.pick))
    # Torch would ask for the value of a symbolic position.
    return pick_positions(x, index, _narrow, lambda y: isinstance(y, torch.SymInt))


def _is_array(item: object) -> bool:
    return isinstance(item, (Operand, np.ndarray, np.generic))


def _narrow(x: Tensor, axis: int, position: int) -> Tensor:
    need(-x.shape[axis] <= position < x.shape[axis])
    return x.narrow(axis, position, 1)


def _put_advanced_first(items: list[Any]) -> None:
    """Beside an array, NumPy takes an integer for one. If they stand apart, they go first."""
    advanced = [i for i, x in enumerate(items) if isinstance(x, Tensor) or kind_of(x) is int]
    has_array = any(isinstance(x, Tensor) and x.ndim for x in items)
    need(not (has_array and bool in map(type, items)))
    if has_array and advanced[-1] - advanced[0] >= len(advanced):
        for i in advanced:
            items[i] = torch.atleast_1d(
                items[i] if isinstance(items[i], Tensor) else tensor(items[i])
            )


@primitive(nodes.get_item)
def _get_item(x: Any, *items: Any) -> Tensor:
    is_view = EXPECTED.get().is_view
    source, index = _selected(tensor(x), items, is_view=is_view)
    is_picked = any(_is_array(y) and not ndim_of(y) for y in items)
    return source[index].clone() if is_picked and not is_view else source[index]


@primitive(nodes.window)
def _window(x: Any, start: Any, axis: int, length: int) -> Tensor:
    source, first = tensor(x), tensor(start, np.int64)
    torch_ops.expect((first >= 0) & (first + length <= source.shape[axis]))
    picked: Tensor = in_builder(torch_ops.pick, source, axis, first, length)
    return picked


@primitive(nodes.positions)
def _positions(mask: Any, count: int) -> Tensor:
    return masks.positions(tensor(mask), count).mT


@primitive(nodes.all_positions)
def _all_positions(mask: Any) -> Tensor:
    return masks.all_positions(tensor(mask)).mT


# Assignment


def _source(value: Any, target: Operand) -> Tensor:
    """Return the tensor for a value that is assigned. NumPy reads all of it before it writes."""
    x, dtype = tensor(value, target.dtype), target.dtype
    is_narrowed = dtype.kind in "iu" and not np.can_cast(dtype_of(value), dtype)
    if is_narrowed and type(value) is Operand and issubclass(value.kind, np.integer):
        info, wide = np.iinfo(dtype), tensor(value, np.float64)  # NumPy raises, or wraps.
        torch_ops.expect((wide >= float(info.min)) & (wide <= float(info.max)))
    return x.clone() if type(value) is Operand and value.is_overwritten else x


@primitive(nodes.set_item)
def _set_item(x: Operand, value: Any, *items: Any) -> None:
    source = _source(value, x)
    target, index = _selected(x.tensor, items, is_view=True)
    target[index] = source


@primitive(np.copyto)
def _copyto(dst: Operand, src: Any, casting: Any, where: Any) -> None:
    target, source = dst.tensor, _source(src, dst)
    while source.ndim > target.ndim:
        need(source.shape[0] == 1)
        source = source.squeeze(0)
    target.copy_(source if where is True else torch.where(tensor(where, bool), source, target))


@primitive(np.fill_diagonal)
def _fill_diagonal(a: Operand, val: Any) -> None:
    a.tensor.diagonal().copy_(_source(val, a))


@primitive(nodes.add_at)
def _add_at(x: Operand, value: Any, *items: Any) -> None:
    x.tensor.index_put_(tuple(map(tensor, items)), _source(value, x), accumulate=True)
