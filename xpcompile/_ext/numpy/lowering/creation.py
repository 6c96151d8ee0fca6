"""Lowers the functions that make or convert arrays, and those that choose among elements."""

import functools
import math
import operator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xpcompile._core.util.aliases import Function
from xpcompile._ext.numpy import methods
from xpcompile._ext.numpy.lowering import dtypes
from xpcompile._ext.numpy.lowering.operands import (
    call,
    integer,
    is_traced,
    moved,
    need,
    promoted,
    sizes,
    tensor,
)
from xpcompile._ext.numpy.lowering.rules import decomposition, primitive, with_out
from xpcompile._ext.numpy.symbolic import dtype_of, ndim_of, real

_FLOAT64 = np.dtype(np.float64)
_SCALAR_TYPES = {np.dtype(code).type for code in "?bhilqBHILQefdFD"}

# Conversions. NumPy's own result says whether there is a copy, and in which order.


@primitive(np.array, np.asarray, np.asanyarray, methods.astype, np.astype)
def _array(x: Any, dtype: Any = None, *others: Any, ndmin: int = 0, **options: Any) -> Tensor:
    result = moved(x) if dtype is None or np.dtype(dtype) == dtype_of(x) else tensor(x, dtype)
    return result[(None,) * (ndmin - result.ndim)] if ndmin > result.ndim else result


@primitive(np.ascontiguousarray, np.asfortranarray)
def _dense(x: Any, dtype: Any = None) -> Tensor:
    return _array(x, dtype, ndmin=1)


@primitive(np.copy, np.from_dlpack, methods.copy, methods.to_device)
def _copy(x: Any, *others: Any, **options: Any) -> Tensor:
    return moved(x)


for _kind in _SCALAR_TYPES:
    primitive(_kind)(functools.partial(lambda kind, x: tensor(x, kind), _kind))

# New arrays. Uninitialised ones are zeros, which a compiler drops if they are overwritten.


def _filled(blank: Function, fill: Any, dtype: Any) -> Tensor:
    """Return ``blank(value, dtype=...)``, filled with an array or a number."""
    dtype = np.dtype(dtype)
    if type(fill) in (bool, int, float) or type(real(fill)) is type(fill) is np.float64:
        value = dtypes.stored(np.full((), fill, dtype)).item()
        return blank(value, dtype=dtypes.to_torch(dtype))  # type: ignore[no-any-return]
    return blank(0, dtype=dtypes.to_torch(dtype)).copy_(tensor(fill, dtype))  # type: ignore[no-any-return]


@primitive(np.full)
def _full(
    shape: Any, fill_value: Any, dtype: Any = None, order: Any = "C", *, device: Any = None
) -> Tensor:
    dtype = dtype_of(fill_value) if dtype is None else dtype
    return _filled(functools.partial(torch.full, sizes(shape)), fill_value, dtype)


@primitive(np.full_like)
def _full_like(
    a: Any,
    fill_value: Any,
    dtype: Any = None,
    order: Any = "K",
    subok: Any = True,
    shape: Any = None,
    *,
    device: Any = None,
) -> Tensor:
    dtype = dtype_of(a) if dtype is None else dtype
    if shape is not None:
        return _full(shape, fill_value, dtype)
    return _filled(functools.partial(torch.full_like, moved(a)), fill_value, dtype)


def _new(
    fill: int, shape: Any, dtype: Any = None, *, order: Any = "C", device: Any = None
) -> Tensor:
    return _full(shape, fill, np.dtype(dtype))


def _new_like(fill: int, a: Any, *args: Any, **options: Any) -> Tensor:
    return _full_like(a, fill, *args, **options)


primitive(np.zeros, np.empty, np.ndarray)(functools.partial(_new, 0))
primitive(np.ones)(functools.partial(_new, 1))
primitive(np.zeros_like, np.empty_like)(functools.partial(_new_like, 0))
primitive(np.ones_like)(functools.partial(_new_like, 1))


@primitive(np.eye)
def _eye(
    N: Any, M: Any = None, k: Any = 0, dtype: Any = float, order: Any = "C", *, device: Any = None
) -> Tensor:
    rows, columns = torch.arange(integer(N)), torch.arange(integer(N if M is None else M))
    return torch.eq(rows[:, None] + integer(k), columns)


# Evenly spaced floats follow NumPy's formulas, since the last bit decides at the edge of a bin.


@primitive(np.arange)
def _arange(
    start: Any, stop: Any = None, step: Any = None, dtype: Any = None, *, device: Any = None
) -> Tensor:
    start, stop = (0, start) if stop is None else (start, stop)
    bounds = start, stop, 1 if step is None else step
    if all(dtype_of(x).kind in "iu" for x in bounds):
        start, stop, step = map(integer, bounds)
        need(
            dtype is None
            or np.dtype(dtype) in (np.int64, np.float64)
            or max(abs(start), abs(stop)) < _exact(dtype)
        )
        return torch.arange(start, stop if (stop - start) * step > 0 else start, step)
    need(dtype in (None, np.float64) and promoted(*bounds, 1.0) == np.float64)
    need(not any(map(is_traced, bounds)))
    count = max(math.ceil((bounds[1] - bounds[0]) / bounds[2]), 0)
    first, spacing = (tensor(x, _FLOAT64) for x in (start, (start + bounds[2]) - start))
    return torch.arange(count, dtype=torch.float64) * spacing + first


def _exact(dtype: Any) -> int:
    """Return a bound below which the dtype holds every positive integer."""
    dtype = np.dtype(dtype)
    return int(np.iinfo(dtype).max if dtype.kind in "iu" else 2 ** np.finfo(dtype).nmant)


@primitive(np.linspace)
def _linspace(
    start: Any,
    stop: Any,
    num: Any = 50,
    endpoint: bool = True,
    *,
    dtype: Any = None,
    device: Any = None,
) -> Tensor:
    need(promoted(start, stop, 1.0) == np.float64 and not ndim_of(start) and not ndim_of(stop))
    need(dtype is None or np.dtype(dtype).kind == "f")
    first, last, count = tensor(start, _FLOAT64), tensor(stop, _FLOAT64), integer(num)
    need(count > 1)
    positions = torch.arange(count, dtype=torch.float64)
    steps = positions[-1] + (not endpoint)
    return torch.where(positions == steps, last, positions * ((last - first) / steps) + first)


# Choices


@decomposition(np.where)
def _where(condition: Any, /, *options: Any) -> Any:
    return (
        with_out(np.where, _chosen, condition, *options) if options else call(np.nonzero, condition)
    )


def _chosen(condition: Any, a: Any, b: Any) -> Tensor:
    dtype = promoted(a, b)
    return torch.where(tensor(condition, bool), tensor(a, dtype), tensor(b, dtype))


@primitive(np.clip, methods.clip)
def _clip(
    a: Any,
    a_min: Any = None,
    a_max: Any = None,
    *,
    min: Any = None,
    max: Any = None,
    casting: Any = None,
) -> Tensor:
    low, high = (x if y is None else y for x, y in ((a_min, min), (a_max, max)))
    dtype = promoted(np.empty(0, dtype_of(a)), *(x for x in (low, high) if x is not None))
    need(dtype.kind != "c" and not dtypes.is_stored_signed(dtype))
    x = tensor(a, dtype)
    x = x if low is None else torch.maximum(x, tensor(low, dtype))
    return x if high is None else torch.minimum(x, tensor(high, dtype))


@primitive(np.round, np.around)
def _round(a: Any, decimals: Any = 0) -> Tensor:
    x, decimals = tensor(a), operator.index(decimals)
    if dtype_of(a).kind in "iu" and decimals >= 0:
        return x
    need(dtype_of(a) in (np.float32, np.float64) and abs(decimals) <= 22)
    scale = tensor(10.0 ** abs(decimals), dtype_of(a))
    if decimals < 0:
        return (x / scale).round() * scale
    return (x * scale).round() / scale if decimals else x.round()


@decomposition(methods.array_wrap)
def _array_wrap(x: Any, y: Any) -> Any:
    need(x.__class__ is np.ndarray)
    return call(np.asarray, y)


@primitive(np.nan_to_num)
def _nan_to_num(
    x: Any, copy: Any = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Tensor:
    need(copy is True and dtype_of(x).kind == "f")
    values, dtype = tensor(x), dtype_of(x)
    high, low = (
        getattr(np.finfo(dtype), end) if y is None else y
        for y, end in ((posinf, "max"), (neginf, "min"))
    )
    replaced = torch.where(values == torch.inf, tensor(high, dtype), values)
    replaced = torch.where(values == -torch.inf, tensor(low, dtype), replaced)
    return torch.where(values != values, tensor(nan, dtype), replaced)
