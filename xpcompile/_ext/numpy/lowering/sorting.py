"""Lowers sorting and searching. Where the order of equal elements is NumPy's choice, it chooses."""

import functools
from typing import Any

import numpy as np
from torch import Tensor

from xpcompile._core.util.aliases import Array, Function
from xpcompile._ext.numpy import methods
from xpcompile._ext.numpy.lowering import dtypes
from xpcompile._ext.numpy.lowering.operands import axis_in, call, kernel, need, promoted, tensor
from xpcompile._ext.numpy.lowering.rules import decomposition, primitive
from xpcompile._ext.numpy.symbolic import dtype_of, ndim_of

_INTP = np.dtype(np.intp)


def _along(a: object, axis: Any) -> tuple[Tensor, int]:
    need(not dtypes.is_stored_signed(dtype_of(a)) and dtype_of(a).kind != "c" and ndim_of(a))
    x = tensor(a)
    return (x.reshape(-1), 0) if axis is None else (x, axis_in(axis, x.ndim))


@primitive(np.sort)
def _sort(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Tensor:
    x, axis = _along(a, axis)
    return x.sort(dim=axis, stable=bool(stable) or kind in ("stable", "mergesort")).values


@primitive(np.argsort)
def _argsort(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Tensor:
    x, axis = _along(a, axis)
    if stable or kind in ("stable", "mergesort"):
        return x.argsort(dim=axis, stable=True)
    need(kind in (None, "quicksort"))
    return kernel("numpy.argsort", _INTP, x, x, axis)


def _partition(
    name: str, a: Any, kth: Any, axis: Any = -1, kind: Any = "introselect", order: Any = None
) -> Tensor:
    x, axis = _along(a, axis)
    dtype = _INTP if name == "argpartition" else dtype_of(a)
    return kernel(f"numpy.{name}", dtype, x, x, tensor(kth, _INTP), axis)


for _fn in (np.partition, np.argpartition):
    primitive(_fn)(functools.partial(_partition, _fn.__name__))


def _in_place(fn: Function, x: Any, /, *args: Any, **kwargs: Any) -> None:
    call(np.copyto, x, call(fn, x, *args, **kwargs))


decomposition(methods.sort)(functools.partial(_in_place, np.sort))
decomposition(methods.partition)(functools.partial(_in_place, np.partition))


def search_right(a: Array, v: Array) -> Array:
    return np.searchsorted(a, v, "right")


@primitive(np.searchsorted)
def _searchsorted(a: Any, v: Any, side: str = "left", sorter: Any = None) -> Tensor:
    dtype = promoted(np.empty(0, dtype_of(a)), np.empty(0, dtype_of(v)))
    need(sorter is None and not dtypes.is_stored_signed(dtype))
    name = "numpy.searchsorted" if side == "left" else f"{__name__}.search_right"
    values = tensor(v, dtype)
    return kernel(name, _INTP, values, tensor(a, dtype), values)


@primitive(np.interp)
def _interp(x: Any, xp: Any, fp: Any) -> Tensor:
    points = [tensor(y, np.float64) for y in (x, xp, fp)]
    return kernel("numpy.interp", np.dtype(np.float64), points[0], *points)


@primitive(np.isin)
def _isin(
    element: Any, test_elements: Any, assume_unique: bool = False, invert: bool = False
) -> Tensor:
    need(not any(dtypes.is_stored_signed(dtype_of(x)) for x in (element, test_elements)))
    x, options = tensor(element), (bool(assume_unique), bool(invert))
    return kernel("numpy.isin", np.dtype(bool), x, x, tensor(test_elements), *options)
