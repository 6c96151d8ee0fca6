"""Lowers reductions."""

import functools
import operator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xpcompile._core.util.aliases import DType, Function
from xpcompile._ext.numpy import dtypes
from xpcompile._ext.numpy.dtypes import inexact
from xpcompile._ext.numpy.lowering.operands import cast, dtype_of, ndim_of, tensor
from xpcompile._ext.numpy.lowering.rules import primitive
from xpcompile._ext.numpy.operands import axes_in, need

_INT64 = np.dtype(np.int64)


def _prod(x: Tensor, axes: list[int], keepdim: bool) -> Tensor:
    if len(axes) == x.ndim and not keepdim:
        return x.prod()
    for axis in sorted(axes, reverse=True):
        x = x.prod(axis, keepdim)
    return x


def _ignoring_nan(reduce: Function, worst: float, x: Tensor, axes: Any, keepdim: bool) -> Tensor:
    if not x.is_floating_point():
        return reduce(x, axes, keepdim)  # type: ignore[no-any-return]
    best = reduce(torch.where(x.isnan(), worst, x), axes, keepdim)
    return torch.where(x.isnan().all(axes, keepdim), torch.nan, best)


#: For each ufunc: its reduction, and what combines that with an initial value.
_REDUCTIONS: dict[np.ufunc, tuple[Function, Function]] = {
    np.add: (torch.sum, torch.add),
    np.multiply: (_prod, torch.mul),
    np.maximum: (torch.amax, torch.maximum),
    np.minimum: (torch.amin, torch.minimum),
    np.fmax: (functools.partial(_ignoring_nan, torch.amax, -torch.inf), torch.fmax),
    np.fmin: (functools.partial(_ignoring_nan, torch.amin, torch.inf), torch.fmin),
    np.logical_or: (torch.any, torch.logical_or),
    np.logical_and: (torch.all, torch.logical_and),
}


def _accumulator(ufunc: np.ufunc, a: object, dtype: Any) -> DType:
    return ufunc.reduce(np.zeros(1, dtype_of(a)), dtype=dtype).dtype


def _ordered(a: object, dtype: DType) -> Tensor:
    """Return a tensor whose elements are in the same order as those of `a`."""
    need(dtype.kind != "c" and dtype != np.uint64)
    x = tensor(a, dtype)
    return cast(x, dtype, _INT64) if dtypes.is_stored_signed(dtype) else x


@primitive(np.ufunc.reduce)
def _reduce(
    ufunc: np.ufunc,
    a: Any,
    axis: Any = 0,
    dtype: Any = None,
    keepdims: bool = False,
    where: Any = True,
    **start: Any,
) -> Tensor:
    (reduce, combine), dtype = _REDUCTIONS[ufunc], _accumulator(ufunc, a, dtype)
    need(start.keys() <= {"initial"} and start.get("initial", 0) is not None)
    convert = _ordered if ufunc.identity is None else tensor
    x, initial = convert(a, dtype), [convert(y, dtype) for y in start.values()]
    axes = list(axes_in(axis, x.ndim)) if x.ndim else []
    if where is not True:
        neutral = initial[0] if ufunc.identity is None else tensor(ufunc.identity, dtype)
        x = torch.where(tensor(where, bool), x, neutral)
    if axes and initial and ufunc.identity is None:
        need(all(x.shape[i] for i in axes))
    result: Tensor = functools.reduce(
        combine, initial, reduce(x, axes, bool(keepdims)) if axes else x
    )
    return result


def _averaged(a: object, axis: Any, dtype: Any) -> tuple[Tensor, list[int]]:
    dtype = inexact(dtype_of(a)) if dtype is None else np.dtype(dtype)
    need(dtype.kind in "fc" and dtype != np.float16)
    x = tensor(a, dtype)
    return (x, list(axes_in(axis, x.ndim))) if x.ndim else (x[None], [0])


@primitive(np.mean)
def _mean(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    x, axes = _averaged(a, axis, dtype)
    return x.mean(axes, bool(keepdims) and bool(ndim_of(a))) if axes else x


def _spread(
    fn: Function,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    *,
    ddof: Any = 0,
    keepdims: bool = False,
    correction: Any = 0,
) -> Tensor:
    x, axes = _averaged(a, axis, dtype)
    need(axes and ndim_of(a))
    return fn(x, axes, correction=float(ddof or correction), keepdim=bool(keepdims))  # type: ignore[no-any-return]


primitive(np.var)(functools.partial(_spread, torch.var))
primitive(np.std)(functools.partial(_spread, torch.std))


def _position(fn: Function, a: Any, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    x = _ordered(a, np.dtype(np.uint8) if dtype_of(a).kind == "b" else dtype_of(a))
    return fn(x, None if axis is None else operator.index(axis), bool(keepdims))  # type: ignore[no-any-return]


primitive(np.argmax)(functools.partial(_position, torch.argmax))
primitive(np.argmin)(functools.partial(_position, torch.argmin))
