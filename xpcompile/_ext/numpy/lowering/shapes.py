"""Lowers the functions that view, join or rearrange arrays."""

import functools
import math
import operator
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from xpcompile._core.util.aliases import Function
from xpcompile._core.util.arrays import has_type
from xpcompile._core.util.errors import Failure
from xpcompile._ext.dynamic.arithmetic import MAX_INTEGER
from xpcompile._ext.dynamic.integers import broadcast_shapes, has_proxies
from xpcompile._ext.numpy import methods
from xpcompile._ext.numpy.lowering.operands import (
    axes_in,
    axis_in,
    call,
    current,
    integer,
    is_traced,
    moved,
    need,
    sizes,
    tensor,
)
from xpcompile._ext.numpy.lowering.rules import decomposition, primitive
from xpcompile._ext.numpy.symbolic import array_of, dtype_of, leaves, ndim_of, real


@decomposition(np.shape)
def shape_of(a: Any) -> Any:
    return (a if hasattr(a, "shape") else call(np.asarray, a)).shape


@decomposition(np.size)
def _size(a: Any, axis: Any = None) -> Any:
    shape = shape_of(a)
    return math.prod(shape[i] for i in axes_in(axis, len(shape)))


def _reversed(x: Tensor) -> Tensor:
    return x.permute(*range(x.ndim)[::-1]) if x.ndim > 1 else x


@primitive(np.reshape)
def _reshape(a: Any, /, shape: Any, order: Any = "C", *, copy: Any = None) -> Tensor:
    x, wanted = moved(a), sizes(shape)
    if order in ("A", "K") and x.ndim > 1:
        if array := array_of(a):
            current().require_true_layout(array)
        flags = real(a).flags
        need(flags.forc)
        order = "C" if flags.c_contiguous else "F"
    need(order in ("C", "F", None) or len(wanted) == 1)
    return _reversed(_reversed(x).reshape(wanted[::-1])) if order == "F" else x.reshape(wanted)


@primitive(methods.reshape)
def _reshape_method(a: Any, /, *shape: Any, **options: Any) -> Tensor:
    return _reshape(a, shape[0] if len(shape) == 1 else shape, **options)


@primitive(np.ravel, methods.flatten)
def _ravel(a: Any, order: Any = "C") -> Tensor:
    x = moved(a)
    return x if x.ndim == 1 else _reshape(a, -1, order)


@primitive(np.transpose)
def _transpose(a: Any, axes: Any = None) -> Tensor:
    x = moved(a)
    return _reversed(x) if axes is None else x.permute([axis_in(i, x.ndim) for i in axes])


@primitive(methods.transpose)
def _transpose_method(a: Any, /, *axes: Any) -> Tensor:
    is_one = len(axes) == 1 and (axes[0] is None or ndim_of(axes[0]))
    return _transpose(a, axes[0] if is_one else axes or None)


@primitive(np.swapaxes)
def _swapaxes(a: Any, axis1: Any, axis2: Any) -> Tensor:
    x = moved(a)
    return x.transpose(axis_in(axis1, x.ndim), axis_in(axis2, x.ndim))


@primitive(np.squeeze)
def _squeeze(a: Any, axis: Any = None) -> Tensor:
    x = moved(a)
    axes = [i for i in axes_in(axis, x.ndim) if x.shape[i] == 1]
    return x.squeeze(axes) if axes else x


@primitive(np.expand_dims)
def _expand_dims(a: Any, axis: Any) -> Tensor:
    x = moved(a)
    for i in sorted(axes_in(axis, x.ndim + (len(axis) if has_type(axis, (tuple, list)) else 1))):
        x = x.unsqueeze(i)
    return x


@primitive(np.broadcast_to)
def _broadcast_to(array: Any, shape: Any, subok: bool = False) -> Tensor:
    x, wanted = moved(array), sizes(shape)
    need(broadcast_shapes(tuple(x.shape), wanted) == tuple(wanted))
    return x.expand(wanted)


@decomposition(np.broadcast_arrays)
def _broadcast_arrays(*args: Any, subok: bool = False) -> Any:
    arrays = [call(np.asarray, x) for x in args]
    shape = broadcast_shapes(*(x.shape for x in arrays))
    return tuple(x if x.shape == shape else call(np.broadcast_to, x, shape) for x in arrays)


decomposition(np.broadcast_shapes)(broadcast_shapes)


@decomposition(np.broadcast)
def _broadcast(*args: Any) -> Any:
    """Return only what ``np.broadcast`` tells of the shape. To iterate over that raises."""
    shape: Any = broadcast_shapes(*map(shape_of, args))
    return SimpleNamespace(shape=shape, size=math.prod(shape), ndim=len(shape), nd=len(shape))


@primitive(np.diagonal)
def _diagonal(a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1) -> Tensor:
    x = moved(a)
    return x.diagonal(operator.index(offset), axis_in(axis1, x.ndim), axis_in(axis2, x.ndim))


@primitive(sliding_window_view)
def _windows(x: Any, window_shape: Any, axis: Any = None) -> Tensor:
    result = moved(x)
    for i, size in zip(axes_in(axis, result.ndim), sizes(window_shape), strict=True):
        result = result.unfold(i, size, 1)
    return result


@primitive(methods.view)
def _view(x: Any, dtype: Any = None) -> Tensor:
    need(dtype is None or dtype is np.ndarray or np.dtype(dtype) == dtype_of(x))
    return moved(x)


@primitive(np.real)
def _real(val: Any) -> Tensor:
    return tensor(val).real


@primitive(np.imag)
def _imag(val: Any) -> Tensor:
    x = tensor(val)
    return x.imag if x.is_complex() else torch.zeros_like(x)


@primitive(methods.conjugate)
def _conjugate(x: Any) -> Tensor:
    return tensor(x).conj_physical()


def _parts(arrays: Any, dtype: Any) -> list[Tensor]:
    arrays = list(arrays)
    dtype = np.result_type(*map(dtype_of, arrays)) if dtype is None else dtype
    return [tensor(x, dtype) for x in arrays]


@primitive(np.concatenate)
def _concatenate(
    arrays: Any, /, axis: Any = 0, *, dtype: Any = None, casting: Any = None
) -> Tensor:
    parts = _parts(arrays, dtype)
    if axis is None:
        return torch.cat([x.reshape(-1) for x in parts])
    need(len({x.ndim for x in parts}) == 1)
    return torch.cat(parts, axis_in(axis, parts[0].ndim))


@primitive(np.stack)
def _stack(arrays: Any, axis: Any = 0, *, dtype: Any = None, casting: Any = None) -> Tensor:
    parts = _parts(arrays, dtype)
    return torch.stack(parts, axis_in(axis, parts[0].ndim + 1))


@primitive(np.roll)
def _roll(a: Any, shift: Any, axis: Any = None) -> Tensor:
    x, shifts = moved(a), sizes(shift)
    if axis is None:
        return x.roll(sum(shifts))
    axes = [axis_in(i, x.ndim) for i in sizes(axis)]
    count = max(len(shifts), len(axes))
    return x.roll(shifts * (count // len(shifts)), axes * (count // len(axes)))


@primitive(np.repeat)
def _repeat(a: Any, repeats: Any, axis: Any = None) -> Tensor:
    x = moved(a)
    x, axis = (x.reshape(-1), 0) if axis is None or not x.ndim else (x, axis_in(axis, x.ndim))
    if not ndim_of(repeats):
        count, shape = integer(repeats), list(x.shape)
        return (
            x.unsqueeze(axis + 1)
            .expand([*shape[: axis + 1], count, *shape[axis + 1 :]])
            .flatten(axis, axis + 1)
        )
    need(
        np.shape(real(repeats))
        == np.shape(real(a) if x.ndim > 1 else np.ravel(real(a)))[axis : axis + 1]
    )
    if is_traced(repeats):
        counts = tensor(repeats, np.int64)
        current().require((counts >= 0).all())
        need(counts.shape[0] == x.shape[axis])
        positions = torch.arange(integer(call(np.sum, repeats)))
        return x.index_select(axis, torch.searchsorted(counts.cumsum(0), positions, right=True))
    need(x.shape[axis] == len(repeats))
    return x.index_select(axis, tensor(np.repeat(np.arange(len(repeats)), real(repeats))))


@primitive(np.nonzero)
def _nonzero(a: Any) -> Any:
    need(ndim_of(a))
    return tensor(a, bool).nonzero().unbind(1)


def _overlap(fn: Function, a: Any, b: Any, /, *args: Any, **kwargs: Any) -> bool:
    """Trace a question about shared memory, if the guards decide its answer."""
    if any(isinstance(z, np.generic) or (isinstance(z, np.ndarray) and not z.size) for z in (a, b)):
        return False
    x, y = array_of(a), array_of(b)
    if x and y and x.memory is y.memory and (x is y or not (x.is_detached or y.is_detached)):
        tuple(map(operator.index, (*a.shape, *b.shape)))
        return bool(fn(x.value, y.value))
    # Two inputs may overlap in another call. So may a merged array and what it has come from.
    is_apart = (
        x and y and x.memory is not y.memory and not (x.memory.is_input and y.memory.is_input)
    )
    if not is_apart or (x and y and (x.memory.is_merged or y.memory.is_merged)):
        current().escape(Failure(f"it calls np.{fn.__name__}, whose answer cannot be guarded"))
    return False


for _fn in (np.may_share_memory, np.shares_memory):
    decomposition(_fn)(functools.partial(_overlap, _fn))


@primitive(np.pad)
def _pad(array: Any, pad_width: Any, mode: Any = "constant", *, constant_values: Any = 0) -> Tensor:
    """Lower padding with one number. NumPy's own code for the other modes is traced through."""
    need(mode == "constant" and type(constant_values) in (int, float))
    need(abs(constant_values) < MAX_INTEGER)
    need(not (has_proxies(pad_width) or any(map(is_traced, leaves(pad_width)))))
    widths = np.broadcast_to(real(pad_width), (ndim_of(array), 2))
    need(widths.dtype.kind == "i" and widths.min() >= 0 and dtype_of(array).kind in "if")
    fill = np.full((), constant_values, dtype_of(array)).item()
    return torch.nn.functional.pad(tensor(array), widths[::-1].ravel().tolist(), value=fill)
