"""Converts between the dtypes of NumPy and those of torch, with NumPy's rules of promotion."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xpcompile._core.util.aliases import DType
from xpcompile._core.util.containers import transform
from xpcompile._core.util.errors import Failure
from xpcompile._ext.dynamic.integers import Integers, untraced_value
from xpcompile._ext.dynamic.proxies import symbol_of

_NAMES = "bool uint8 int8 int16 int32 int64 float16 float32 float64 complex64 complex128".split()
#: The dtypes of the arrays that a call may get.
TORCH_DTYPES = {np.dtype(name): getattr(torch, name) for name in _NAMES}
#: torch can hold these, but has few kernels for them. NumPy sums bytes in the last.
_ALL = TORCH_DTYPES | {np.dtype(x): getattr(torch, x) for x in ("uint16", "uint32", "uint64")}
_NUMPY_DTYPES = {value: key for key, value in _ALL.items()}


def to_torch(dtype: DType) -> torch.dtype:
    if dtype not in _ALL:
        raise Failure(f"NumPy computes in {dtype} there, which torch cannot")
    found: torch.dtype = _ALL[dtype]
    return found


def of(operand: object) -> Any:
    """Return an operand's NumPy dtype, or the class of a Python number, which adapts to others."""
    if isinstance(operand, (Tensor, torch.dtype)):
        dtype = operand.dtype if isinstance(operand, Tensor) else operand
        if dtype not in _NUMPY_DTYPES:
            raise Failure(f"it computes in {dtype}, which NumPy does not have")
        return _NUMPY_DTYPES[dtype]
    operand = untraced_value(operand)
    return type(operand) if type(operand) in (int, float, complex) else np.asarray(operand).dtype


def promoted(operands: Sequence[object]) -> DType:
    """Return the dtype that NumPy would promote the operands to."""
    kinds = map(of, operands)
    return np.result_type(*(kind() if isinstance(kind, type) else kind for kind in kinds))


def cast(operand: object, dtype: DType) -> Any:
    """Return an operand as NumPy's loop for `dtype` gets it. A number stays a number."""
    if isinstance(operand, Tensor):
        return operand.to(to_torch(dtype))
    try:
        with np.errstate(over="raise"):
            value = dtype.type(untraced_value(operand)).item()
    except (OverflowError, FloatingPointError):
        raise Failure(f"it uses the number {operand!r}, which does not fit {dtype}") from None
    if (number := symbol_of(operand)) is None:
        return dtype.type(operand).item() if type(operand) is Integers else value
    # Where it becomes a tensor, the graph expects it to fit.
    if dtype.kind in "fc" or (dtype.kind in "iu" and isinstance(operand, (int, np.integer))):
        real = float if dtype.kind in "fc" else int
        return number.symbolic.apply(complex if isinstance(operand, complex) else real, operand)
    number.symbolic.specialize(number)
    return value


def cast_tensors(value: object, dtype: DType) -> Any:
    return transform(lambda x: cast(x, dtype) if isinstance(x, Tensor) else x, value)


def as_tensor(operand: object, dtype: DType) -> Tensor:
    value = cast(operand, dtype)
    return value if isinstance(value, Tensor) else torch.full((), value, dtype=to_torch(dtype))
