"""The dtypes that a graph can have, and how its kernels store them.

Torch has few kernels for unsigned integers wider than a byte. Those are stored as signed ones with
the same bits, on which sums, products and bitwise operations are the same.
"""

import numpy as np

from xpcompile._core.util.aliases import Array, DType

_NAMES = "bool uint8 int8 int16 int32 int64 float16 float32 float64 complex64 complex128".split()
_SIGNED = {np.dtype(f"uint{bits}"): np.dtype(f"int{bits}") for bits in (16, 32, 64)}
#: The dtypes that torch computes with, by their names there.
STORED = {name: np.dtype(name) for name in _NAMES}
_NATIVE = frozenset({*STORED.values(), *_SIGNED})


def is_native(dtype: DType) -> bool:
    """Return whether a tensor can lie in the memory of an array of this dtype."""
    return dtype.kind in "biufc" and dtype in _NATIVE


def is_numeric(dtype: DType) -> bool:
    """Return whether a tensor can stand for an array of this dtype, in any byte order."""
    return dtype.kind in "biufc" and dtype.newbyteorder("=") in _NATIVE


def is_stored_signed(dtype: DType) -> bool:
    return bool(dtype.kind == "u" and dtype.itemsize > 1)


def inexact(dtype: DType) -> DType:
    return dtype if dtype.kind in "fc" else np.dtype(np.float64)


def stored_dtype(dtype: DType) -> DType:
    native = dtype.newbyteorder("=")
    return _SIGNED.get(native, native)


def stored(array: Array) -> Array:
    """Return a view of an array in the dtype of its tensor."""
    return array.view(_SIGNED[array.dtype]) if is_stored_signed(array.dtype) else array
