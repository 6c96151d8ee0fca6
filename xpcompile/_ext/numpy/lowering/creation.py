"""Lowers the functions that make or convert arrays, and those that choose among elements."""

import functools
import operator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xpcompile._core.util.aliases import Function
from xpcompile._ext.numpy import dtypes, methods, nodes
from xpcompile._ext.numpy.lowering.operands import (
    EXPECTED,
    Operand,
    dtype_of,
    is_literal,
    ndim_of,
    promoted,
    sizes,
    tensor,
    to_torch,
)
from xpcompile._ext.numpy.lowering.rules import primitive
from xpcompile._ext.numpy.operands import need
from xpcompile._ext.numpy.primitives import CONVERSIONS, SCALAR_TYPES

_FLOAT64 = np.dtype(np.float64)

# Conversions. NumPy's own result says whether there is a copy, and in which order.


@primitive(*CONVERSIONS, *SCALAR_TYPES)
def _array(x: Any, /, *others: Any, ndmin: int = 0, **options: Any) -> Tensor:
    result = tensor(x, EXPECTED.get().dtype)
    return result[(None,) * (ndmin - result.ndim)] if ndmin > result.ndim else result


primitive(np.ascontiguousarray, np.asfortranarray)(functools.partial(_array, ndmin=1))


@primitive(nodes.number)
def _number(kind: type, *parts: Operand) -> Tensor:
    tensors = [x.tensor for x in parts]
    return torch.complex(*tensors) if len(parts) > 1 else tensors[0]


# New arrays. Uninitialised ones are zeros, which a compiler drops if they are overwritten.


def _filled(blank: Function, fill: Any, dtype: Any) -> Tensor:
    """Return ``blank(value, dtype=...)``, filled with an array or a number."""
    dtype = np.dtype(dtype)
    if is_literal(fill) and not ndim_of(fill):
        value = dtypes.stored(np.full((), fill, dtype)).item()
        return blank(value, dtype=to_torch(dtype))  # type: ignore[no-any-return]
    return blank(0, dtype=to_torch(dtype)).copy_(tensor(fill, dtype))  # type: ignore[no-any-return]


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
    return _filled(functools.partial(torch.full_like, tensor(a)), fill_value, dtype)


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
    rows, columns = torch.arange(N), torch.arange(N if M is None else M)
    return torch.eq(rows[:, None] + k, columns)


# Evenly spaced floats follow NumPy's formulas, since the last bit decides at the edge of a bin.


@primitive(np.arange)
def _arange(start: Any, stop: Any, step: Any, dtype: Any) -> Tensor:
    if dtype is not None and np.dtype(dtype) not in (np.int64, np.float64):
        dtype = np.dtype(dtype)
        exact = np.iinfo(dtype).max if dtype.kind in "iu" else 2 ** np.finfo(dtype).nmant
        need(max(abs(start), abs(stop)) < min(exact, 2**62))
    return torch.arange(start, stop if (stop - start) * step > 0 else start, step)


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
    first, last, count = tensor(start, _FLOAT64), tensor(stop, _FLOAT64), num
    need(count > 1)
    positions = torch.arange(count, dtype=torch.float64)
    steps = positions[-1] + (not endpoint)
    return torch.where(positions == steps, last, positions * ((last - first) / steps) + first)


# Choices


@primitive(np.where)
def _where(condition: Any, a: Any, b: Any) -> Tensor:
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


@primitive(np.nan_to_num)
def _nan_to_num(
    x: Any, copy: Any = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Tensor:
    values, dtype = tensor(x), dtype_of(x)
    high, low = (
        getattr(np.finfo(dtype), end) if y is None else y
        for y, end in ((posinf, "max"), (neginf, "min"))
    )
    replaced = torch.where(values == torch.inf, tensor(high, dtype), values)
    replaced = torch.where(values == -torch.inf, tensor(low, dtype), replaced)
    return torch.where(values != values, tensor(nan, dtype), replaced)
