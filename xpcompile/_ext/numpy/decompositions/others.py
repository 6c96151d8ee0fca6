"""The decompositions of functions that make arrays, and of linear algebra."""

import functools
import math
from typing import Any

import numpy as np

from xpcompile._core.util.aliases import Function
from xpcompile._ext.numpy import dtypes, methods
from xpcompile._ext.numpy.decompositions.table import decomposition
from xpcompile._ext.numpy.operands import axes_in, call, need, promoted, record
from xpcompile._ext.numpy.symbolic import dtype_of, is_traced, ndim_of, real


@decomposition(np.arange)
def _arange(
    start: Any, stop: Any = None, step: Any = None, dtype: Any = None, *, device: Any = None
) -> Any:
    start, stop = (0, start) if stop is None else (start, stop)
    bounds = start, stop, 1 if step is None else step
    if all(dtype_of(x).kind in "iu" for x in bounds):
        return record(np.arange, *bounds, dtype)
    need(dtype in (None, np.float64) and promoted(*bounds, 1.0) == np.float64)
    need(not any(map(is_traced, bounds)))
    # This is NumPy's formula, since the last bit decides at the edge of a bin.
    count = max(math.ceil((bounds[1] - bounds[0]) / bounds[2]), 0)
    return record(np.arange, 0, count, 1, np.float64) * ((start + bounds[2]) - start) + start


@decomposition(np.where)
def _where(condition: Any, /, *options: Any) -> Any:
    return record(np.where, condition, *options) if options else call(np.nonzero, condition)


@decomposition(methods.array_wrap)
def _array_wrap(x: Any, y: Any) -> Any:
    need(x.__class__ is np.ndarray)
    return call(np.asarray, y)


@decomposition(np.nan_to_num)
def _nan_to_num(x: Any, copy: Any = True, *args: Any, **kwargs: Any) -> Any:
    need(copy is True and dtype_of(x).kind == "f")
    return record(np.nan_to_num, x, copy, *args, **kwargs)


@decomposition(np.linalg.norm)
def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    """Trace the Euclidean norm. NumPy's own code for the others is traced through."""
    axes = axes_in(axis, ndim_of(x))
    need(axes and (ord is None or (ord == 2 and len(axes) == 1)) and dtype_of(x) != np.float16)
    return record(np.linalg.norm, x, ord, axis, keepdims)


def _of_matrices(fn: Function, *arrays: Any, upper: bool = False) -> Any:
    """Trace a factorisation, on arrays of the dtype in which NumPy computes it."""
    dtype = np.result_type(*(dtypes.inexact(dtype_of(x)) for x in arrays))
    need(not upper and ndim_of(arrays[0]) >= 2 and np.size(real(arrays[0])))
    return record(fn, *(call(np.asarray, x, dtype) for x in arrays))


for _name in ("cholesky", "det", "inv", "slogdet", "solve"):
    _fn = getattr(np.linalg, _name)
    decomposition(_fn)(functools.partial(_of_matrices, _fn))


def solve_by_signature(a: Any, b: Any, *, signature: str) -> Any:
    """Trace the ufunc behind ``np.linalg.solve``, which array-api-compat calls itself."""
    return call(np.linalg.solve, *(call(np.asarray, x, signature[-1]) for x in (a, b)))
