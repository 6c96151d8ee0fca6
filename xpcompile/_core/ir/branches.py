"""Finds a common type for what the two branches of a `cond` return, and converts to it."""

import torch
from torch import Tensor

from xpcompile._core.control import carries
from xpcompile._core.control.engine import unequal_shapes
from xpcompile._core.ir.specs import Like, tensors_in
from xpcompile._core.util.errors import Failure

SCALAR_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.cdouble}


def join(a: Tensor | complex, b: Tensor | complex, device: torch.device) -> Like:
    """Return the shape, dtype and device that hold both values. Two Python scalars get `device`."""
    for x in (a, b):
        if not isinstance(x, Tensor) and not carries.is_scalar(x):
            raise Failure(
                f"a branch of cond returns a {type(x).__name__}", "Return only arrays and scalars."
            )
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        shape = carries.broadcast(a.shape, b.shape)
        if shape is None:
            raise unequal_shapes(a.shape, b.shape)
        return list(shape), torch.promote_types(a.dtype, b.dtype), a.device
    for tensor in tensors_in((a, b)):
        return list(tensor.shape), torch.result_type(a, b), tensor.device
    return [], SCALAR_DTYPES[bool if type(a) is type(b) is bool else type(a + b)], device


def is_widened(x: Tensor | complex, like: Like) -> bool:
    """Return whether `convert` would change a tensor's shape or dtype, or broadcast a number."""
    shape, dtype, _ = like
    return (
        (repr(list(x.shape)), x.dtype) != (repr(shape), dtype)
        if isinstance(x, Tensor)
        else bool(shape)
    )


def convert(x: Tensor | complex, like: Like) -> Tensor:
    """Return a tensor or number as a tensor with this shape, dtype and device."""
    shape, dtype, device = like
    if isinstance(x, Tensor):
        return x.to(device=device, dtype=dtype).expand(shape)
    return torch.full(shape, x, dtype=dtype, device=device)
