"""Traces the functions that ask for shapes, and those whose results depend on a size."""

import functools
import math
import operator
from types import SimpleNamespace
from typing import Any

import numpy as np

from xpcompile._core.util.aliases import Function
from xpcompile._core.util.errors import Failure
from xpcompile._ext.dynamic.arithmetic import MAX_INTEGER
from xpcompile._ext.dynamic.integers import broadcast_shapes, has_proxies
from xpcompile._ext.numpy import methods
from xpcompile._ext.numpy.decompositions.table import decomposition
from xpcompile._ext.numpy.operands import axes_in, call, current, integer, need, record
from xpcompile._ext.numpy.symbolic import (
    SymbolicArray,
    array_of,
    dtype_of,
    is_traced,
    leaves,
    ndim_of,
    real,
)


@decomposition(np.shape)
def shape_of(a: Any) -> Any:
    return (a if hasattr(a, "shape") else call(np.asarray, a)).shape


@decomposition(np.size)
def _size(a: Any, axis: Any = None) -> Any:
    shape = shape_of(a)
    return math.prod(shape[i] for i in axes_in(axis, len(shape)))


@decomposition(np.squeeze)
def _squeeze(a: Any, axis: Any = None) -> Any:
    shape = shape_of(a)
    axes = [i for i in axes_in(axis, len(shape)) if shape[i] == 1]
    need(axis is None or len(axes) == len(axes_in(axis, len(shape))))
    return record(np.squeeze, a, tuple(axes))


def _in_memory_order(fn: Function, a: Any, order: Any = "C") -> Any:
    """Flatten an array. In the order of its memory, that is an order of its axes."""
    if order in ("A", "K") and ndim_of(a) > 1:
        if array := array_of(a):
            current().require_true_layout(array)
        flags = real(a).flags
        need(flags.forc)
        order = "C" if flags.c_contiguous else "F"
    need(order in ("C", "F", None) or np.asarray(real(a)).strides >= (0,) or not ndim_of(a))
    return record(fn, a, order)


decomposition(np.ravel)(functools.partial(_in_memory_order, np.ravel))
decomposition(methods.flatten)(functools.partial(_in_memory_order, methods.flatten))


@decomposition(np.reshape)
def _reshape(a: Any, /, shape: Any, order: Any = "C", **options: Any) -> Any:
    need(order in ("C", "F", None))
    return record(np.reshape, a, shape, order, **options)


@decomposition(methods.reshape)
def _reshape_method(a: Any, /, *shape: Any, **options: Any) -> Any:
    need(options.get("order") in ("C", "F", None))
    return record(methods.reshape, a, *shape, **options)


@decomposition(methods.view)
def _view(x: Any, dtype: Any = None) -> Any:
    need(dtype is None or dtype is np.ndarray or np.dtype(dtype) == dtype_of(x))
    return record(methods.view, x)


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


@decomposition(np.append)
def _append(arr: Any, values: Any, axis: Any = None) -> Any:
    """Trace it for two arrays. From NumPy 2.6 on, its own code converts them in C."""
    need(array_of(arr) and array_of(values) and axis is None)
    return call(np.concatenate, [call(np.ravel, arr), call(np.ravel, values)])


@decomposition(np.repeat)
def _repeat(a: Any, repeats: Any, axis: Any = None) -> Any:
    if not ndim_of(repeats):
        return record(np.repeat, a, repeats, axis)
    a, axis = (call(np.ravel, a), 0) if axis is None or not ndim_of(a) else (a, axis)
    counts = call(np.asarray, repeats)
    need(counts.dtype.kind == "i" and counts.shape == (shape_of(a)[axis],))
    if is_traced(counts):
        current().expect((counts >= 0).all())
        total = call(np.arange, integer(counts.sum()))
        return call(np.take, a, call(np.searchsorted, counts.cumsum(), total, "right"), axis)
    return call(np.take, a, np.repeat(np.arange(len(counts)), real(counts)), axis)


def _overlap(fn: Function, a: Any, b: Any, /, *args: Any, **kwargs: Any) -> bool:
    """Trace a question about shared memory, if the guards decide its answer."""
    if any(isinstance(z, np.generic) or (isinstance(z, np.ndarray) and not z.size) for z in (a, b)):
        return False
    x, y = array_of(a), array_of(b)
    if x and y and x.memory is y.memory and (x is y or not (_may_move(x) or _may_move(y))):
        tuple(map(operator.index, (*a.shape, *b.shape)))
        return bool(fn(x.value, y.value))
    # Two inputs may overlap in another call. So may a merged array and what it has come from.
    is_apart = (
        x and y and x.memory is not y.memory and not (x.memory.is_input and y.memory.is_input)
    )
    if not is_apart or (x and y and (x.memory.is_merged or y.memory.is_merged)):
        current().escape(Failure(f"it calls np.{fn.__name__}, whose answer cannot be guarded"))
    return False


def _may_move(array: SymbolicArray) -> bool:
    """Return whether the data decides where a view lies in its array."""
    if array.view is None:
        return False
    parent, *others = leaves((array.view.args, array.view.kwargs))
    source = array_of(parent)
    return any(is_traced(x) or has_proxies(x) for x in others) or bool(source and _may_move(source))


for _fn in (np.may_share_memory, np.shares_memory):
    decomposition(_fn)(functools.partial(_overlap, _fn))


@decomposition(np.pad)
def _pad(array: Any, pad_width: Any, mode: Any = "constant", *, constant_values: Any = 0) -> Any:
    """Trace padding with one number. NumPy's own code for the other modes is traced through."""
    need(mode == "constant" and type(constant_values) in (int, float))
    need(abs(constant_values) < MAX_INTEGER and dtype_of(array).kind in "if")
    need(not has_proxies(pad_width) and dtype_of(pad_width).kind == "i")
    return record(np.pad, array, pad_width, constant_values=constant_values)
