"""What a rule gets for the operands of a node, and how it turns them into tensors."""

import contextvars
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from xpcompile._core.backend.builder import FxBuilder
from xpcompile._core.ir import torch_ops
from xpcompile._core.util import compat
from xpcompile._core.util.aliases import DType, Function
from xpcompile._core.util.containers import walk
from xpcompile._ext.numpy import dtypes
from xpcompile._ext.numpy.operands import need


@dataclass(frozen=True)
class Operand:
    """An array or a number that the graph has. An integer that is a size comes as torch's own."""

    tensor: Tensor
    dtype: DType
    #: ``ndarray``, or the class of a scalar. That may be one of Python's.
    kind: type
    #: Whether it lies in the array that the node changes.
    is_overwritten: bool = False


class Expected(NamedTuple):
    """What NumPy has said about the result of the node that is being lowered."""

    dtype: DType | None
    is_view: bool
    #: Whether some node changes the memory of the result.
    is_written: bool


EXPECTED: contextvars.ContextVar[Expected] = contextvars.ContextVar("expected")


class Kernel(NamedTuple):
    """What a rule returns to have the graph call NumPy's own kernel: the shape of each result."""

    shape: Sequence[Any]


def in_builder(function: Function, *args: object) -> Any:
    """Call the method of `FxBuilder` for one of the graph's own operations.

    Dynamo runs each rule first, only to learn the types. Then the function itself does.
    """
    builder = compat.dispatch_mode()
    if isinstance(builder, FxBuilder):
        function = getattr(builder, function.__name__)
    return function(*args)


# Types


def kind_of(x: object) -> type:
    return x.kind if type(x) is Operand else int if isinstance(x, torch.SymInt) else type(x)


def is_weak(x: object) -> bool:
    """Return whether `x` is a Python number, which takes on the dtype of other operands."""
    return kind_of(x) in (int, float, complex)


def is_literal(x: object) -> bool:
    return not any(isinstance(y, (Operand, torch.SymInt)) for y in walk(x))


def dtype_of(x: Any) -> DType:
    """Return the dtype that ``np.asarray(x)`` would have."""
    if is_literal(x):
        return np.asarray(x).dtype
    if type(x) is list:
        return np.result_type(*map(dtype_of, walk(x)))
    return x.dtype if type(x) is Operand else np.dtype(np.int64)


def shape_of(x: Any) -> tuple[Any, ...]:
    if is_literal(x):
        return tuple(np.shape(x))
    if type(x) is list:
        return len(x), *shape_of(x[0])
    return tuple(x.tensor.shape) if type(x) is Operand else ()


def ndim_of(x: object) -> int:
    return len(shape_of(x))


def promoted(*operands: Any) -> DType:
    return np.result_type(*(kind_of(x)() if is_weak(x) else dtype_of(x) for x in operands))


def to_torch(dtype: DType) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtypes.stored_dtype(dtype).name)
    return found


# Tensors


def tensor(x: Any, dtype: DType = None) -> Tensor:
    """Return the tensor for ``np.asarray(x, dtype)``. It may be that of `x` itself."""
    own: DType = dtype_of(x)
    dtype = np.dtype(own if dtype is None else dtype).newbyteorder("=")
    need(dtypes.is_numeric(dtype) and (own.kind != "c" or dtype.kind in "bc"))
    if is_literal(x):
        with np.errstate(all="raise", under="ignore"):
            data = dtypes.stored(np.asarray(x, dtype))
        if data.ndim:
            return torch.tensor(data.tolist(), dtype=to_torch(dtype)).reshape(data.shape)
        return torch.full((), data.item(), dtype=to_torch(dtype))
    if type(x) is list:
        return torch.stack([tensor(y, dtype) for y in x])
    given = x.tensor if type(x) is Operand else torch.full((), x, dtype=torch.int64)
    if kind_of(x) is int and dtype.kind in "iu" and dtype != np.int64:  # NumPy would raise.
        info = np.iinfo(dtype)
        torch_ops.expect((given >= info.min) & (given <= min(info.max, 2**63 - 1)))
    if own.kind == "f" and dtype.kind in "iu":  # Beyond the range, NumPy warns or wraps.
        info, wide = np.iinfo(dtype), given.to(torch.float64)
        torch_ops.expect(((wide > info.min - 1.0) & (wide < min(info.max + 1.0, 2.0**63))).all())
    return cast(given.to(to_torch(own)), own, dtype)


def cast(x: Tensor, source: DType, target: DType) -> Tensor:
    """Return the tensor for ``astype(target)``. A float has to fit an integer `target`."""
    dtype = to_torch(target)
    if dtypes.is_stored_signed(source) and (
        target.kind not in "iu" or target.itemsize > source.itemsize
    ):
        if source.itemsize < 8:
            x = x.to(torch.int64) & (2 ** (8 * source.itemsize) - 1)
        elif target.kind in "fc":  # Each half is exact, so that only their sum is rounded.
            high, low = (x >> 32) & (2**32 - 1), x & (2**32 - 1)
            x = high.to(torch.float64) * 2.0**32 + low.to(torch.float64)
    elif source.kind == "f" and target.kind == "u":
        x = x.to(torch.int64)
    return x.to(dtype)


def sizes(shape: Any) -> list[Any]:
    return list(shape) if type(shape) is tuple else [shape]
