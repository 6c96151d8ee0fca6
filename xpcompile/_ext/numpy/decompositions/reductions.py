"""Rewrites reductions and scans as the methods of ufuncs."""

import functools
from typing import Any

import numpy as np

from xpcompile._core.util.aliases import Function
from xpcompile._core.util.ownership import is_rewritten
from xpcompile._ext.numpy import dtypes
from xpcompile._ext.numpy.decompositions.table import assigned, decomposition, given, with_out
from xpcompile._ext.numpy.operands import call, current, need
from xpcompile._ext.numpy.selections import selection_of
from xpcompile._ext.numpy.symbolic import dtype_of, ndim_of

_REDUCED = (
    *(np.add, np.multiply, np.maximum, np.minimum),
    *(np.fmax, np.fmin, np.logical_or, np.logical_and),
)


def _is_whole_selection(a: Any, axis: Any, options: dict[str, Any]) -> bool:
    """Return whether a reduction takes all of a selected vector to a scalar."""
    is_vector = selection_of(a) is not None and a.ndim == 1 and axis in (None, 0, -1, (0,))
    return is_vector and not any(x is not False for x in options.values())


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
    need(ufunc in _REDUCED)
    options |= dict(zip(("initial", "where"), more, strict=False))
    options = given({"keepdims": keepdims, **options})
    if options.get("where") is True:
        del options["where"]
    if _is_whole_selection(a, axis, options):
        return assigned(out, current().selections.reduce(ufunc.reduce, a, dtype))
    return with_out(ufunc.reduce, a, axis, dtype, out=out, **options)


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


@decomposition(np.mean)
def _mean(a: Any, axis: Any = None, dtype: Any = None, out: Any = None, **options: Any) -> Any:
    if _is_whole_selection(a, axis, options):
        return assigned(out, current().selections.reduce(np.mean, a, dtype))
    return _moment(np.mean, a, axis, dtype, out, **options)


def _moment(
    fn: Function, a: Any, axis: Any = None, dtype: Any = None, out: Any = None, **options: Any
) -> Any:
    """Trace a mean or a spread. With rarer options, NumPy's own code is traced through."""
    kind = dtypes.inexact(dtype_of(a)) if dtype is None else np.dtype(dtype)
    need(kind.kind in "fc" and kind != np.float16 and (fn is np.mean or ndim_of(a)))
    need(options.keys() <= {"correction", "ddof", "keepdims"})
    return with_out(fn, a, axis, dtype, out=out, **options)


decomposition(np.var)(functools.partial(_moment, np.var))
decomposition(np.std)(functools.partial(_moment, np.std))


@decomposition(np.ufunc.accumulate)
def _accumulate(ufunc: np.ufunc, a: Any, axis: Any = 0, dtype: Any = None, out: Any = None) -> Any:
    return with_out(ufunc.accumulate, a, axis, dtype, out=out)


def _cumulative(
    ufunc: np.ufunc, a: Any, axis: Any = None, dtype: Any = None, out: Any = None
) -> Any:
    if axis is None or not ndim_of(a):
        a, axis = call(np.ravel, a), axis or 0
    return _accumulate(ufunc, a, axis, dtype, out)


decomposition(np.cumsum)(functools.partial(_cumulative, np.add))
decomposition(np.cumprod)(functools.partial(_cumulative, np.multiply))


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
