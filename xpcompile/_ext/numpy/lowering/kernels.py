"""The shapes of the results of those functions that keep NumPy's own kernels.

Torch's would order equal elements otherwise, refuse other matrices as singular, or need torch in
the caller's process. NumPy's are as quick.
"""

import functools
import math
from typing import Any

import numpy as np
import torch

from xpcompile._ext.numpy.lowering.operands import Kernel, ndim_of, shape_of
from xpcompile._ext.numpy.lowering.rules import primitive
from xpcompile._ext.numpy.operands import axes_in


@primitive(np.sort, np.argsort)
def _sort(a: Any, axis: Any = -1, *others: Any, **options: Any) -> Kernel:
    return Kernel(shape_of(a) if axis is not None else [math.prod(shape_of(a))])


@primitive(np.partition, np.argpartition)
def _partition(a: Any, kth: Any, axis: Any = -1, **options: Any) -> Kernel:
    return _sort(a, axis)


@primitive(np.interp, np.isin, np.linalg.cholesky, np.linalg.inv)
def _like_first(x: Any, /, *others: Any, **options: Any) -> Kernel:
    return Kernel(shape_of(x))


@primitive(np.ufunc.accumulate)
def _accumulate(ufunc: np.ufunc, a: Any, *others: Any) -> Kernel:
    return Kernel(shape_of(a))


@primitive(np.searchsorted)
def _searchsorted(a: Any, v: Any, side: str = "left") -> Kernel:
    return Kernel(shape_of(v))


@primitive(np.linalg.det, np.linalg.slogdet)
def _determinant(a: Any) -> Kernel:
    return Kernel(shape_of(a)[:-2])


@primitive(np.linalg.solve)
def _solve(a: Any, b: Any) -> Kernel:
    rows = shape_of(a)[:-1] if ndim_of(b) == 1 else (*shape_of(a)[:-1], 1)
    return Kernel(torch.broadcast_shapes(rows, shape_of(b)))


def _transformed(name: str, shape: Any, lengths: Any, axes: Any) -> Kernel:
    """Return the shape after a Fourier transform along some axes, with `lengths` if given."""
    result, axes = list(shape), axes_in(axes, len(shape))
    for axis, length in zip(axes, lengths or [None] * len(axes), strict=True):
        is_halved = axis == axes[-1] and name.startswith("rfft")
        if length is None:
            length = 2 * (shape[axis] - 1) if name == "irfft" else shape[axis]
        result[axis] = length // 2 + 1 if is_halved else length
    return Kernel(result)


def _transform(name: str, a: Any, n: Any = None, axis: Any = -1, norm: Any = None) -> Kernel:
    return _transformed(name, shape_of(a), [n], axis)


def _transforms(name: str, a: Any, s: Any = None, axes: Any = ..., norm: Any = None) -> Kernel:
    default = (-2, -1) if name.endswith("2") else None
    return _transformed(name, shape_of(a), s, default if axes is ... else axes)


for _name in ("fft", "ifft", "rfft", "irfft"):
    primitive(getattr(np.fft, _name))(functools.partial(_transform, _name))
for _name in ("fft2", "ifft2", "rfft2", "fftn", "ifftn", "rfftn"):
    primitive(getattr(np.fft, _name))(functools.partial(_transforms, _name))
