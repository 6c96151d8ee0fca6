"""Turns whatever NumPy takes for an array, a size or an axis into what torch takes."""

from __future__ import annotations

import contextvars
import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from xpcompile._core.ir.primitives import numpy_kernel
from xpcompile._core.util.aliases import Array, DType, Function
from xpcompile._core.util.arrays import has_type
from xpcompile._ext.dynamic.arithmetic import MAX_INTEGER
from xpcompile._ext.dynamic.integers import ArrayProxy, has_proxies
from xpcompile._ext.dynamic.proxies import symbol_of
from xpcompile._ext.numpy.lowering import dtypes
from xpcompile._ext.numpy.symbolic import NumpyProxy, array_of, dtype_of, leaves, real

if TYPE_CHECKING:
    from xpcompile._ext.numpy.tracer import NumpyTracer

_TRACER: contextvars.ContextVar[NumpyTracer] = contextvars.ContextVar("tracer")
_DATA = (bool, int, float, complex, range, np.ndarray)


class Unsupported(Exception):
    """Raised by a rule for arguments that it does not cover."""


@contextmanager
def tracing(tracer: NumpyTracer) -> Iterator[None]:
    """Have the rules work for `tracer` inside the block."""
    token = _TRACER.set(tracer)
    try:
        yield
    finally:
        _TRACER.reset(token)


def current() -> NumpyTracer:
    return _TRACER.get()


def call(fn: Function, /, *args: object, **kwargs: object) -> Any:
    """Trace one of NumPy's functions, whether or not there is a proxy among its arguments."""
    return current().call(fn, *args, **kwargs)


def need(is_covered: object) -> None:
    """Raise `Unsupported` unless the rule covers this case."""
    if not is_covered:
        raise Unsupported


# Dtypes


def is_weak(x: object) -> bool:
    """Return whether `x` is a Python number, which takes on the dtype of other operands."""
    return x.__class__ in (int, float, complex)


def is_mask(x: object) -> bool:
    return dtype_of(x).kind == "b"


def promoted(*operands: Any) -> DType:
    return np.result_type(*(x.__class__() if is_weak(x) else dtype_of(x) for x in operands))


def inexact(dtype: DType) -> DType:
    return dtype if dtype.kind in "fc" else np.dtype(np.float64)


# Tensors


def tensor(x: Any, dtype: DType | None = None) -> Tensor:
    """Return the tensor for ``np.asarray(x, dtype)``. It may be that of `x` itself."""
    own = dtype_of(x)
    dtype = own if dtype is None else np.dtype(dtype)
    need(
        dtypes.is_numeric(own)
        and dtypes.is_numeric(dtype)
        and (own.kind != "c" or dtype.kind in "bc")
    )
    if (array := array_of(x)) is not None and array.memory.is_traced:
        return _cast(current().tensor_of(array), own, dtype)
    if symbol_of(x) is not None:
        return _of_number(x, own, dtype)
    if has_proxies(x) or any(map(is_traced, leaves(x))):
        is_nested = np.ndim(real(x))
        return torch.stack([tensor(y, dtype) for y in x]) if is_nested else tensor(x[()], dtype)
    need(all(type(y) in _DATA or isinstance(y, np.generic) for y in leaves(real(x))))
    need(not any(has_type(y, NumpyProxy) and array_of(y) is None for y in leaves(x)))
    with np.errstate(all="raise", under="ignore"):
        return constant(np.asarray(real(x), dtype))


def is_traced(x: object) -> bool:
    return (array := array_of(x)) is not None and array.memory.is_traced


def _cast(x: Tensor, source: DType, target: DType) -> Tensor:
    if source.kind == "f" and target.kind in "iu":  # Beyond the range, NumPy warns or wraps.
        info, wide = np.iinfo(target), x.to(torch.float64)
        current().require(((wide > info.min - 1.0) & (wide < min(info.max + 1.0, 2.0**63))).all())
    return dtypes.cast(x, source, target)


def _of_number(x: Any, own: DType, dtype: DType) -> Tensor:
    """Return a 0-d tensor for a dynamic number. The graph expects it to fit `dtype`."""
    if own.kind == "b":
        return dtypes.cast(torch.full((), x * 1, dtype=torch.int64) != 0, own, dtype)
    kind = {"f": float, "c": complex}.get(own.kind, int)
    number = x._xp.symbolic.apply(kind, x)
    is_direct = dtype.kind in "fc" or (kind is int and dtype.kind == "i" and is_weak(x))
    if is_direct:
        return torch.full((), number, dtype=dtypes.to_torch(dtype))
    wide = np.dtype(kind)
    made = torch.full((), number, dtype=dtypes.to_torch(wide))
    if kind is int and dtype.kind == "u" and is_weak(x):
        current().require((made >= 0) & (made <= min(np.iinfo(dtype).max, MAX_INTEGER)))
    return _cast(made, wide, dtype)


def constant(array: Array) -> Tensor:
    """Return a new tensor of the graph with the data of a real array."""
    array = dtypes.stored(np.asarray(array, array.dtype.newbyteorder("=")))
    if is_uniform(array):
        fill = array.flat[0].item() if array.size else 0
        return torch.full(array.shape, fill, dtype=dtypes.to_torch(array.dtype))
    return torch.tensor(array.copy("K"))


def is_uniform(array: Array) -> bool:
    """Return whether all elements of an array have the same bits."""
    data = array.tobytes()
    return bool(data == data[: array.itemsize] * array.size)


def constant_or_labels(array: Array) -> tuple[Tensor, Array | None]:
    """Return a tensor for any real array. For strings or objects, it has positions in a table."""
    if dtypes.is_numeric(array.dtype):
        return constant(array), None
    return constant(np.arange(array.size).reshape(array.shape)), array.flatten()


def moved(x: object) -> Tensor:
    """Return the tensor for an operand whose elements are only moved, and so may be labels."""
    if dtypes.is_numeric(dtype_of(x)):
        return tensor(x)
    array = array_of(x)
    if array is not None and array.memory.is_traced:
        return current().tensor_of(array)
    need(type(real(x)) is np.ndarray)
    return constant_or_labels(real(x))[0]


def labels_of(x: object) -> Array:
    """Return the table for the positions that `moved` gives."""
    array = array_of(x)
    return array.labels if array and array.labels is not None else real(x).flatten()


def laid_out(x: Tensor, like: Any) -> Tensor:
    """Return `x`, or a copy of it, with its axes in memory in the order of NumPy's array `like`."""
    order = sorted(range(np.ndim(like)), key=lambda axis: -abs(like.strides[axis]))
    with current().paused():
        if x.permute(order).is_contiguous():
            return x
    return x.permute(order).contiguous().permute(np.argsort(order).tolist())


def kernel(name: str, dtype: DType, like: Tensor, *operands: Tensor | int) -> Tensor:
    """Have the graph call a function of NumPy's or SciPy's, by its dotted name.

    It costs far less than a host call, but its result must have the shape of `like`.
    """
    need(not dtypes.is_stored_signed(dtype))
    tensors = [x if isinstance(x, Tensor) else torch.full((), x) for x in operands]
    result: Tensor = numpy_kernel(name, dtypes.to_torch(dtype), like, tensors)
    return result


# Sizes and axes


def integer(x: Any) -> Any:
    """Return an integer, or a proxy for one that is dynamic."""
    array = array_of(x)
    if array is not None and array.memory.is_traced:
        need(array.value.dtype.kind in "iu" and not array.value.ndim)
        return tensor(x, np.dtype(np.int64)).item() if current().reads_stay else operator.index(x)
    if symbol_of(x) is not None:
        need(isinstance(x, (int, np.integer)))
        return x._xp.symbolic.apply(int, x)
    return integer(x[()]) if isinstance(x, ArrayProxy) else operator.index(x)


def sizes(shape: Any) -> list[Any]:
    return [integer(x) for x in shape] if np.ndim(real(shape)) else [integer(shape)]


def axis_in(axis: Any, ndim: int) -> int:
    """Return an axis counted from the start."""
    axis = operator.index(axis)
    need(-ndim <= axis < ndim)
    return int(axis % ndim)


def axes_in(axis: Any, ndim: int) -> Sequence[int]:
    """Return one axis, several or all, counted from the start."""
    if axis is None:
        return range(ndim)
    axes = [axis_in(x, ndim) for x in (axis if has_type(axis, (tuple, list)) else (axis,))]
    need(len(set(axes)) == len(axes))
    return axes
