"""The tensor in which each of NumPy's dtypes is stored.

Torch has few kernels for unsigned integers wider than a byte. Those are stored as signed ones with
the same bits, on which sums, products and bitwise operations are the same.
"""

import numpy as np
import torch
from torch import Tensor

from xpcompile._core.util.aliases import Array, DType

_NAMES = "bool uint8 int8 int16 int32 int64 float16 float32 float64 complex64 complex128".split()
_SIGNED = {np.dtype(f"uint{bits}"): np.dtype(f"int{bits}") for bits in (16, 32, 64)}
_TORCH = {np.dtype(name): getattr(torch, name) for name in _NAMES}
_TORCH |= {unsigned: _TORCH[signed] for unsigned, signed in _SIGNED.items()}


def is_native(dtype: DType) -> bool:
    """Return whether a tensor can lie in the memory of an array of this dtype."""
    return dtype.kind in "biufc" and dtype in _TORCH


def is_numeric(dtype: DType) -> bool:
    """Return whether a tensor can stand for an array of this dtype, in any byte order."""
    return dtype.kind in "biufc" and dtype.newbyteorder("=") in _TORCH


def is_stored_signed(dtype: DType) -> bool:
    return bool(dtype.kind == "u" and dtype.itemsize > 1)


def to_torch(dtype: DType) -> torch.dtype:
    """Return the dtype of the tensor. Raises `KeyError` if there is none."""
    found: torch.dtype = _TORCH[dtype.newbyteorder("=")]
    return found


def stored(array: Array) -> Array:
    """Return a view of an array in the dtype of its tensor."""
    return array.view(_SIGNED[array.dtype]) if is_stored_signed(array.dtype) else array


def cast(x: Tensor, source: DType, target: DType) -> Tensor:
    """Return the tensor for ``astype(target)``. A float has to fit an integer `target`."""
    dtype = to_torch(target)
    if is_stored_signed(source) and (target.kind not in "iu" or target.itemsize > source.itemsize):
        if source.itemsize < 8:
            x = x.to(torch.int64) & (2 ** (8 * source.itemsize) - 1)
        elif target.kind in "fc":  # Each half is exact, so that only their sum is rounded.
            high, low = (x >> 32) & (2**32 - 1), x & (2**32 - 1)
            x = high.to(torch.float64) * 2.0**32 + low.to(torch.float64)
    elif source.kind == "f" and target.kind == "u":
        x = x.to(torch.int64)
    return x.to(dtype)
