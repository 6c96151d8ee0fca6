"""Lowers the functions that view, join or rearrange arrays."""

import operator
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from xpcompile._core.util.arrays import has_type
from xpcompile._ext.numpy import methods
from xpcompile._ext.numpy.lowering.operands import EXPECTED, dtype_of, ndim_of, sizes, tensor
from xpcompile._ext.numpy.lowering.rules import primitive
from xpcompile._ext.numpy.operands import axes_in, axis_in, need


def _reversed(x: Tensor) -> Tensor:
    return x.permute(*range(x.ndim)[::-1]) if x.ndim > 1 else x


@primitive(np.reshape)
def _reshape(a: Any, /, shape: Any, order: Any = "C", *, copy: Any = None) -> Tensor:
    expected, x, wanted = EXPECTED.get(), tensor(a), sizes(shape)
    reshape = Tensor.view if expected.is_view and expected.is_written else Tensor.reshape
    return _reversed(reshape(_reversed(x), wanted[::-1])) if order == "F" else reshape(x, wanted)


@primitive(methods.reshape)
def _reshape_method(a: Any, /, *shape: Any, **options: Any) -> Tensor:
    return _reshape(a, shape[0] if len(shape) == 1 else shape, **options)


@primitive(np.ravel, methods.flatten)
def _ravel(a: Any, order: Any = "C") -> Tensor:
    x = tensor(a)
    return x if x.ndim == 1 else _reshape(a, -1, order)


@primitive(np.transpose)
def _transpose(a: Any, axes: Any = None) -> Tensor:
    x = tensor(a)
    return _reversed(x) if axes is None else x.permute([axis_in(i, x.ndim) for i in axes])


@primitive(methods.transpose)
def _transpose_method(a: Any, /, *axes: Any) -> Tensor:
    is_one = len(axes) == 1 and (axes[0] is None or ndim_of(axes[0]))
    return _transpose(a, axes[0] if is_one else axes or None)


@primitive(np.swapaxes)
def _swapaxes(a: Any, axis1: Any, axis2: Any) -> Tensor:
    x = tensor(a)
    return x.transpose(axis_in(axis1, x.ndim), axis_in(axis2, x.ndim))


@primitive(np.squeeze)
def _squeeze(a: Any, axis: tuple[int, ...]) -> Tensor:
    return tensor(a).squeeze(axis) if axis else tensor(a)


@primitive(np.expand_dims)
def _expand_dims(a: Any, axis: Any) -> Tensor:
    x = tensor(a)
    for i in sorted(axes_in(axis, x.ndim + (len(axis) if has_type(axis, (tuple, list)) else 1))):
        x = x.unsqueeze(i)
    return x


@primitive(np.broadcast_to)
def _broadcast_to(array: Any, shape: Any, subok: bool = False) -> Tensor:
    x, wanted = tensor(array), sizes(shape)
    need(all(size >= 0 for size in wanted))
    return x.expand(wanted)


@primitive(np.diagonal)
def _diagonal(a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1) -> Tensor:
    x = tensor(a)
    return x.diagonal(operator.index(offset), axis_in(axis1, x.ndim), axis_in(axis2, x.ndim))


@primitive(sliding_window_view)
def _windows(x: Any, window_shape: Any, axis: Any = None) -> Tensor:
    result = tensor(x)
    for i, size in zip(axes_in(axis, result.ndim), sizes(window_shape), strict=True):
        result = result.unfold(i, size, 1)
    return result


primitive(methods.view)(tensor)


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


def _parts(arrays: Any) -> list[Tensor]:
    dtype = EXPECTED.get().dtype
    return [tensor(x, dtype) for x in arrays] if type(arrays) is list else [*tensor(arrays, dtype)]


@primitive(np.concatenate)
def _concatenate(
    arrays: Any, /, axis: Any = 0, *, dtype: Any = None, casting: Any = None
) -> Tensor:
    parts = _parts(arrays)
    if axis is None:
        return torch.cat([x.reshape(-1) for x in parts])
    need(len({x.ndim for x in parts}) == 1)
    return torch.cat(parts, axis_in(axis, parts[0].ndim))


@primitive(np.stack)
def _stack(arrays: Any, axis: Any = 0, *, dtype: Any = None, casting: Any = None) -> Tensor:
    parts = _parts(arrays)
    return torch.stack(parts, axis_in(axis, parts[0].ndim + 1))


@primitive(np.roll)
def _roll(a: Any, shift: Any, axis: Any = None) -> Tensor:
    x, shifts = tensor(a), sizes(shift)
    if axis is None:
        return x.roll(sum(shifts))
    axes = [axis_in(i, x.ndim) for i in np.ravel(axis)]
    count = max(len(shifts), len(axes))
    return x.roll(shifts * (count // len(shifts)), axes * (count // len(axes)))


@primitive(np.repeat)
def _repeat(a: Any, repeats: Any, axis: Any = None) -> Tensor:
    x = tensor(a)
    x, axis = (x.reshape(-1), 0) if axis is None or not x.ndim else (x, axis_in(axis, x.ndim))
    need(repeats >= 0)
    shape = [*x.shape[: axis + 1], repeats, *x.shape[axis + 1 :]]
    return x.unsqueeze(axis + 1).expand(shape).flatten(axis, axis + 1)


@primitive(np.pad)
def _pad(array: Any, pad_width: Any, *, constant_values: Any) -> Tensor:
    widths = np.broadcast_to(pad_width, (ndim_of(array), 2))
    fill = np.full((), constant_values, dtype_of(array)).item()
    return torch.nn.functional.pad(tensor(array), widths[::-1].ravel().tolist(), value=fill)
