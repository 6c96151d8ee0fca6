"""Repairs for the reductions that Inductor computes differently from eager torch.

The docstring of each repair says what Inductor gets wrong.
"""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from xpcompile._core.ir.operators import aten, is_inexact
from xpcompile._core.passes.numerics.summation import UNROLLED, accurate_sum, is_short
from xpcompile._core.passes.numerics.table import HALVES, is_cpu_float, repairs, run_eagerly, stored
from xpcompile._core.util.compat import Operator
from xpcompile._core.util.containers import transform

Dims: TypeAlias = Sequence[int] | None


def _axes(x: Tensor, dim: Dims) -> list[int]:
    return [axis % x.ndim for axis in dim] if dim and x.ndim else list(range(x.ndim))


def _count(x: Tensor, dim: Dims) -> int:
    """Return how many elements go into each result. The count may be symbolic."""
    return math.prod(x.shape[axis] for axis in _axes(x, dim))


def _at_most(count: int | torch.SymInt, limit: int) -> bool:
    return isinstance(count, int) and count <= limit


@repairs(aten.sum.default, aten.sum.dim_IntList, aten.mean.default, aten.mean.dim)
def _sum(
    op: Operator,
    x: Tensor,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> object:
    """torch 2.11 to 2.16 add in sequence where eager adds pairwise.

    They also unroll a short sum without its initial 0, so that negative zeros add up to -0.
    """
    dtype = dtype or x.dtype
    if not x.is_cpu or not dtype.is_floating_point:
        return NotImplemented
    count = _count(x, dim)
    if _at_most(count, UNROLLED):
        reduce = aten.mean.dim if op.overloadpacket is aten.mean else aten.sum.dim_IntList
        return reduce(x, dim, keepdim, dtype=dtype) + 0.0
    x, axes = x.to(dtype), _axes(x, dim)
    if is_short(x, axes) or dtype in HALVES:  # Those are added in float32.
        return NotImplemented
    total = _total(x, axes, keepdim)
    return total / count if op.overloadpacket is aten.mean else total


def _total(x: Tensor, axes: list[int], keepdim: bool) -> Tensor:
    total = accurate_sum(x, axes)
    return total if keepdim else total.squeeze(axes)


def _is_long(x: Tensor, dim: Dims) -> bool:
    return is_cpu_float(x) and x.dtype not in HALVES and not is_short(x, _axes(x, dim))


@repairs(aten.dot.default, aten.vdot.default, aten.mv.default)
def _dot(op: Operator, a: Tensor, b: Tensor) -> object:
    """torch 2.11 to 2.16 decompose these into their own `sum`. BLAS keeps many partial sums."""
    if not _is_long(b, None):
        return NotImplemented
    return _total(a * b, [a.ndim - 1], False)


@repairs(aten.linalg_vector_norm.default)
def _norm(
    op: Operator,
    x: Tensor,
    order: float = 2,
    dim: Dims = None,
    keepdim: bool = False,
    **named: object,
) -> object:
    """torch 2.11 to 2.16 decompose this into their own `sum`."""
    if order not in (1, 2) or any(named.values()) or not _is_long(x, dim):
        return NotImplemented
    total = _total(x.abs() if order == 1 else x * x, _axes(x, dim), keepdim)
    return total if order == 1 else total.sqrt()


@repairs(aten.logsumexp.default)
def _logsumexp(op: Operator, x: Tensor, dim: Dims, keepdim: bool = False) -> object:
    """torch 2.11 to 2.16 decompose this into their own `sum`."""
    if not _is_long(x, dim):
        return NotImplemented
    axes = _axes(x, dim)
    largest = x.amax(axes, keepdim=True)
    shift = torch.where(largest.isinf(), 0, largest)
    result = accurate_sum((x - shift).exp(), axes).log() + shift
    return result if keepdim else result.squeeze(axes)


@repairs(aten.nansum.default)
def _nansum(op: Operator, x: Tensor, *args: Any, **kwargs: Any) -> object:
    """torch 2.11 to 2.16 decompose this into their own `sum`."""
    if not is_cpu_float(x):
        return NotImplemented
    return _sum(aten.sum.dim_IntList, torch.where(x.isnan(), 0, x), *args, **kwargs)


def _variance_and_mean(x: Tensor, dim: Dims, correction: float) -> tuple[Tensor, Tensor]:
    """Compute both in two passes, from the first element, so that equal values give exactly 0."""
    axes = _axes(x, dim)
    first = x
    for axis in axes:
        first = first.narrow(axis, 0, 1)
    shifted = x - first
    count = aten.scalar_tensor(_count(x, dim), dtype=x.dtype, device=x.device)
    offset = shifted.sum(axes, keepdim=True) / count  # An error in this one hardly shows.
    squares = accurate_sum((shifted - offset).square(), axes)
    mean = torch.where(offset == 0, first + offset, accurate_sum(x, axes) / count)
    return squares / (count - correction).clamp_min(0), mean


@repairs(aten.var.correction, aten.var_mean.correction)
@repairs(aten.std.correction, aten.std_mean.correction)
def _spread(
    op: Operator,
    x: Tensor,
    dim: Dims = None,
    *,
    correction: float | None = None,
    keepdim: bool = False,
) -> object:
    """torch 2.11 to 2.16 find a spread in equal values, and square float32 without widening it."""
    if not is_cpu_float(x) or _at_most(_count(x, dim), 1):
        return NotImplemented
    spread, mean = _variance_and_mean(x.double(), dim, 1 if correction is None else correction)
    if op.overloadpacket in (aten.std, aten.std_mean):
        spread = spread.sqrt()
    if not keepdim:
        spread, mean = spread.squeeze(_axes(x, dim)), mean.squeeze(_axes(x, dim))
    if op.overloadpacket in (aten.var, aten.std):
        return spread.to(x.dtype)
    return spread.to(x.dtype), mean.to(x.dtype)


@repairs(aten.argmax.default, aten.argmin.default)
def _position(op: Operator, x: Tensor, dim: int | None = None, keepdim: bool = False) -> object:
    """Over all axes, torch 2.11 to 2.16 count in the order of memory, and not row by row."""
    if dim is not None or x.ndim < 2:
        return _extreme(op, x, dim, keepdim)
    flat = _widened(x).reshape(-1)
    return op(stored(flat)).reshape([1] * x.ndim if keepdim else [])


def _widened(x: Tensor) -> Tensor:
    return x.int() if x.is_cpu and x.dtype in (torch.bool, torch.int8, torch.uint8) else x


@repairs(aten.max.default, aten.max.dim, aten.amax.default, aten.aminmax.default)
@repairs(aten.min.default, aten.min.dim, aten.amin.default)
def _extreme(op: Operator, x: Tensor, *args: object, **kwargs: object) -> object:
    """torch 2.11 to 2.16 let the unused lanes of a vector of 8-bit integers into the result.

    For a mask made from float64 values, they write C++ that does not compile.
    """
    if (wide := _widened(x)) is x:
        return NotImplemented
    return transform(
        lambda y: y.to(x.dtype) if y.dtype == wide.dtype else y, op(wide, *args, **kwargs)
    )


@repairs(aten.bmm.default)
def _product(op: Operator, a: Tensor, b: Tensor) -> object:
    """torch 2.13 turns a product with one row or column into a sum, and sums integers in int64."""
    return NotImplemented if is_inexact(a.dtype) else run_eagerly(op, a, b)


@repairs(aten.any.default, aten.any.dim, aten.any.dims)
def _any(op: Operator, x: Tensor, *args: object, **kwargs: object) -> object:
    """Eager answers uint8 in uint8, and torch 2.11 to 2.16 in bool."""
    if x.dtype != torch.uint8:
        return NotImplemented
    return op(x.bool(), *args, **kwargs).to(torch.uint8)
