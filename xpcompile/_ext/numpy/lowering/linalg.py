"""Lowers products, linear algebra and Fourier transforms.

A factorisation keeps NumPy's kernel, since torch's refuses other matrices as singular.
"""

import functools
import operator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xpcompile._core.util.aliases import DType, Function
from xpcompile._ext.numpy.lowering.operands import (
    axes_in,
    call,
    inexact,
    integer,
    kernel,
    need,
    sizes,
    tensor,
)
from xpcompile._ext.numpy.lowering.rules import primitive
from xpcompile._ext.numpy.symbolic import dtype_of, real


def _factors(*arrays: object, dtype: Any = None) -> list[Tensor]:
    dtype = np.result_type(*map(dtype_of, arrays)) if dtype is None else np.dtype(dtype)
    need(dtype.kind != "b")
    return [tensor(x, dtype) for x in arrays]


@primitive(np.dot)
def _dot(a: Any, b: Any) -> Tensor:
    x, y = _factors(a, b)
    if not x.ndim or not y.ndim:
        return x * y
    return x @ y if y.ndim <= 2 else torch.tensordot(x, y, ([-1], [-2]))


@primitive(np.inner)
def _inner(a: Any, b: Any) -> Tensor:
    return torch.inner(*_factors(a, b))


@primitive(np.vdot)
def _vdot(a: Any, b: Any) -> Tensor:
    return torch.vdot(*(x.reshape(-1) for x in _factors(a, b)))


@primitive(np.einsum)
def _einsum(subscripts: str, /, *arrays: Any, dtype: Any = None, optimize: Any = False) -> Tensor:
    need(type(subscripts) is str)
    return torch.einsum(subscripts, *_factors(*arrays, dtype=dtype))


@primitive(np.linalg.norm)
def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Tensor:
    """Lower the Euclidean norm. NumPy's own code for the others is traced through."""
    values = tensor(x, inexact(dtype_of(x)))
    axes = list(axes_in(axis, values.ndim))
    need(axes and (ord is None or (ord == 2 and len(axes) == 1)) and values.dtype != torch.float16)
    parts = (values.real, values.imag) if values.is_complex() else (values,)
    return functools.reduce(operator.add, (y * y for y in parts)).sum(axes, bool(keepdims)).sqrt()


def _system(*arrays: object) -> tuple[DType, list[Tensor]]:
    dtype = np.result_type(*(inexact(dtype_of(x)) for x in arrays))
    shape = np.shape(real(arrays[0]))
    need(len(shape) >= 2 and shape[-1] == shape[-2] != 0 and dtype != np.float16)
    return dtype, [tensor(x, dtype) for x in arrays]


def _factorised(name: str, a: Any, *, upper: bool = False) -> Tensor:
    need(not upper)
    dtype, (x,) = _system(a)
    return kernel(f"numpy.linalg.{name}", dtype, x[..., 0, 0] if name == "det" else x, x)


for _name in ("cholesky", "det", "inv"):
    primitive(getattr(np.linalg, _name))(functools.partial(_factorised, _name))


@primitive(np.linalg.slogdet)
def _slogdet(a: Any) -> Any:
    dtype, (x,) = _system(a)
    kinds = enumerate((dtype, np.finfo(dtype).dtype))
    return [kernel(f"numpy.linalg.slogdet:{i}", kind, x[..., 0, 0], x) for i, kind in kinds]


@primitive(np.linalg.solve)
def _solve(a: Any, b: Any) -> Tensor:
    dtype, (x, y) = _system(a, b)
    like = torch.broadcast_tensors(x[..., 0] if y.ndim == 1 else x[..., :1], y)[0]
    return kernel("numpy.linalg.solve", dtype, like, x, y)


def solve_by_signature(a: Any, b: Any, *, signature: str) -> Any:
    """Trace the ufunc behind ``np.linalg.solve``, which array-api-compat calls itself."""
    return call(np.linalg.solve, *(call(np.asarray, x, signature[-1]) for x in (a, b)))


def _signal(a: object) -> Tensor:
    need(dtype_of(a) != np.float16 and np.size(real(a)))
    return tensor(a, inexact(dtype_of(a)))


def _transform(fn: Function, a: Any, n: Any = None, axis: Any = -1, norm: Any = None) -> Tensor:
    result: Tensor = fn(_signal(a), None if n is None else integer(n), operator.index(axis), norm)
    return result.resolve_conj()


def _transforms(
    fn: Function, default: Any, a: Any, s: Any = None, axes: Any = ..., norm: Any = None
) -> Tensor:
    x, axes = _signal(a), default if axes is ... else axes
    need(s is None or axes is not None)
    result: Tensor = fn(x, None if s is None else sizes(s), list(axes_in(axes, x.ndim)), norm)
    return result.resolve_conj()


for _name in ("fft", "ifft", "rfft", "irfft"):
    primitive(getattr(np.fft, _name))(functools.partial(_transform, getattr(torch.fft, _name)))
for _name in ("fft", "ifft", "rfft"):  # Torch's `irfftn` differs where the input is not Hermitian.
    for _suffix, _axes in (("2", (-2, -1)), ("n", None)):
        _rule = functools.partial(_transforms, getattr(torch.fft, f"{_name}n"), _axes)
        primitive(getattr(np.fft, _name + _suffix))(_rule)
