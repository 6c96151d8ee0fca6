"""Lowers products and norms."""

import functools
import operator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xpcompile._ext.numpy.dtypes import inexact
from xpcompile._ext.numpy.lowering.operands import EXPECTED, dtype_of, tensor
from xpcompile._ext.numpy.lowering.rules import primitive
from xpcompile._ext.numpy.operands import axes_in, need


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
    need(type(subscripts) is str and not (EXPECTED.get().is_view and EXPECTED.get().is_written))
    return torch.einsum(subscripts, *_factors(*arrays, dtype=dtype))


@primitive(np.linalg.norm)
def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Tensor:
    values = tensor(x, inexact(dtype_of(x)))
    axes = list(axes_in(axis, values.ndim))
    parts = (values.real, values.imag) if values.is_complex() else (values,)
    return functools.reduce(operator.add, (y * y for y in parts)).sum(axes, bool(keepdims)).sqrt()
