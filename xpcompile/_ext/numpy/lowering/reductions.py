"""Lowers reductions and scans."""

import functools
import operator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xpcompile._core.util.aliases import DType, Function
from xpcompile._core.util.ownership import is_rewritten
from xpcompile._ext.numpy.lowering import dtypes, operands, rules
from xpcompile._ext.numpy.lowering.operands import (
    axes_in,
    axis_in,
    call,
    current,
    inexact,
    kernel,
    need,
    tensor,
)
from xpcompile._ext.numpy.lowering.rules import decomposition, primitive
from xpcompile._ext.numpy.symbolic import dtype_of, ndim_of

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
_SCANS = {np.add: torch.cumsum, np.multiply: torch.cumprod}


def _accumulator(ufunc: np.ufunc, a: object, dtype: Any) -> DType:
    return ufunc.reduce(np.zeros(1, dtype_of(a)), dtype=dtype).dtype


def _ordered(a: object, dtype: DType) -> Tensor:
    """Return a tensor whose elements are in the same order as those of `a`."""
    need(dtype.kind != "c" and dtype != np.uint64)
    x = tensor(a, dtype)
    return dtypes.cast(x, dtype, _INT64) if dtypes.is_stored_signed(dtype) else x


def _reduced(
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
        x = torch.where(tensor(where), x, neutral)
    if axes and initial and ufunc.identity is None:
        need(all(x.shape[i] for i in axes))
    result: Tensor = functools.reduce(
        combine, initial, reduce(x, axes, bool(keepdims)) if axes else x
    )
    return result


@decomposition(np.ufunc.reduce)
def _reduce(
    ufunc: np.ufunc,
    a: Any,
    axis: Any = 0,
    dtype: Any = None,
    out: Any = None,
    keepdims: Any = False,
    *more: Any,
    **options: Any,
) -> Any:
    options |= dict(zip(("initial", "where"), more, strict=False))
    options = {"axis": axis, "dtype": dtype, "keepdims": keepdims, **options}
    rule = functools.partial(_reduced, ufunc)
    return rules.with_out(ufunc.reduce, rule, a, out=out, **rules.given(options))


def _with_dtype(ufunc: np.ufunc, a: Any, axis: Any = None, *args: Any, **options: Any) -> Any:
    return _reduce(ufunc, a, axis, *args, **options)


def _without_dtype(ufunc: np.ufunc, a: Any, axis: Any = None, *args: Any, **options: Any) -> Any:
    return _reduce(ufunc, a, axis, None, *args, **options)


decomposition(np.sum)(functools.partial(_with_dtype, np.add))
decomposition(np.prod)(functools.partial(_with_dtype, np.multiply))
decomposition(np.max, np.amax)(functools.partial(_without_dtype, np.maximum))
decomposition(np.min, np.amin)(functools.partial(_without_dtype, np.minimum))
decomposition(np.any)(functools.partial(_without_dtype, np.logical_or))
decomposition(np.all)(functools.partial(_without_dtype, np.logical_and))


def _scanned(ufunc: np.ufunc, a: Any, axis: Any = 0, dtype: Any = None) -> Tensor:
    dtype, axis = _accumulator(ufunc, a, dtype), axis_in(axis, ndim_of(a))
    x = tensor(a, dtype)
    if ufunc in _SCANS and dtype != np.float16:  # NumPy rounds a half at each step.
        return _SCANS[ufunc](x, axis)
    need(getattr(np, ufunc.__name__, None) is ufunc and dtype == dtype_of(a))
    return kernel(f"numpy.{ufunc.__name__}.accumulate", dtype, x, x, axis)


@decomposition(np.ufunc.accumulate)
def _accumulate(ufunc: np.ufunc, a: Any, axis: Any = 0, dtype: Any = None, out: Any = None) -> Any:
    return rules.with_out(
        ufunc.accumulate, functools.partial(_scanned, ufunc), a, axis, dtype, out=out
    )


def _cumulative(
    ufunc: np.ufunc, a: Any, axis: Any = None, dtype: Any = None, out: Any = None
) -> Any:
    if axis is None or not ndim_of(a):
        a, axis = call(np.ravel, a), axis or 0
    return _accumulate(ufunc, a, axis, dtype, out)


decomposition(np.cumsum)(functools.partial(_cumulative, np.add))
decomposition(np.cumprod)(functools.partial(_cumulative, np.multiply))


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
    x = _ordered(a, np.dtype(np.uint8) if operands.is_mask(a) else dtype_of(a))
    return fn(x, None if axis is None else operator.index(axis), bool(keepdims))  # type: ignore[no-any-return]


primitive(np.argmax)(functools.partial(_position, torch.argmax))
primitive(np.argmin)(functools.partial(_position, torch.argmin))


@decomposition(np.count_nonzero)
def _count_nonzero(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    count = call(np.sum, call(np.asarray, a, bool), axis, np.intp, keepdims=keepdims)
    # Before NumPy 2.3, the count of a whole array is a Python integer.
    is_python = axis is None and not keepdims and not hasattr(np.count_nonzero([]), "dtype")
    return count.item() if is_python else count


@decomposition(np.trace)
def _trace(
    a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1, dtype: Any = None, out: Any = None
) -> Any:
    return call(np.sum, call(np.diagonal, a, offset, axis1, axis2), -1, dtype, out)


def _holds_everywhere(test: Any) -> Any:
    """Return a Python boolean, which stays in the graph if the caller's branches are rewritten."""
    tracer, outcome = current(), call(np.all, test)
    return tracer.truth(outcome) if is_rewritten(tracer.run.caller().f_code) else bool(outcome)


@decomposition(np.allclose)
def _allclose(*args: Any, **kwargs: Any) -> Any:
    return _holds_everywhere(call(np.isclose, *args, **kwargs))


@decomposition(np.array_equal)
def _array_equal(a1: Any, a2: Any, equal_nan: bool = False) -> Any:
    a, b = call(np.asarray, a1), call(np.asarray, a2)
    if a.shape != b.shape:
        return False
    return _holds_everywhere((a == b) | (a != a) & (b != b) if equal_nan else a == b)
