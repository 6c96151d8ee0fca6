"""Looks at an array without copying it. A view may have far more elements than memory has room."""

import hashlib
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from xpcompile._core.util.aliases import Array

#: No input is copied that takes more bytes than this.
MAX_COPY = 8 * 2**20
_CHUNK = 2**16


class DataProxy:
    """The base class of a proxy for one of NumPy's arrays or scalars, or for a table.

    ``isinstance`` takes it for that array or scalar, so code that must not asks `has_type`. Call
    these methods on its class, since an instance shows only the attributes of what it stands for.
    """

    def length(self) -> object:
        """Return ``len(self)``, which may be a dynamic size."""
        raise NotImplementedError


def has_type(value: object, kinds: type | tuple[type, ...]) -> bool:
    """Return ``isinstance(value, kinds)``, without believing what a proxy says of its class."""
    return issubclass(type(value), kinds)


def is_finite(array: Array) -> bool:
    """Return whether a NumPy array has neither NaN nor an infinity."""
    return array.dtype.kind not in "fc" or all(np.isfinite(x).all() for x in chunks(array))


def fingerprint(array: Array) -> bytes:
    """Return bytes that change whenever an element of a NumPy array does."""
    if array.nbytes <= _CHUNK:
        return bytes(array.tobytes())
    digest = hashlib.sha1(usedforsecurity=False)
    for chunk in chunks(array):
        digest.update(chunk.tobytes())
    return digest.digest()


def chunks(array: Array) -> Iterable[Array]:
    """Return the elements of a NumPy array in small vectors, and each part of its memory once."""
    flags: Any = ["external_loop", "buffered", "zerosize_ok"]
    return np.nditer(_without_repeats(array), flags, buffersize=_CHUNK)


def bytes_in_memory(array: Array) -> int:
    """Return the size of a NumPy array, counting overlapping elements once."""
    return int(_without_repeats(array).nbytes)


def _without_repeats(array: Array) -> Array:
    """Return the memory under an overlapping view, such as a broadcast or a sliding window."""
    pairs = list(zip(array.shape, array.strides, strict=True))
    span = sum((size - 1) * abs(stride) for size, stride in pairs) + array.itemsize
    if not array.size or span >= array.nbytes:
        return array
    lowest = array[tuple(slice(-1, None) if stride < 0 else slice(1) for _, stride in pairs)]
    return as_strided(lowest, (span // array.itemsize,), (array.itemsize,), writeable=False)


def to_compare(a: Array, b: Array) -> Iterable[tuple[Array, Array]]:
    """Return two NumPy arrays of one shape in small pieces, without what is the same memory."""
    if a.__array_interface__ == b.__array_interface__:
        return ()
    if a.size <= _CHUNK:
        return [(a, b)]
    pairs = zip(a.strides, b.strides, strict=True)
    index = tuple(slice(None if any(pair) else 1) for pair in pairs)
    flags: Any = ["external_loop", "buffered"]
    return ((x, y) for x, y in np.nditer([a[index], b[index]], flags, buffersize=_CHUNK))


def sample(array: Array) -> Array:
    """Return evenly spaced elements of an array of any library, about `_CHUNK` at most."""
    shape, steps = array.shape, [1] * len(array.shape)
    while math.prod(lengths := [-(-n // k) for n, k in zip(shape, steps, strict=True)]) > _CHUNK:
        steps[lengths.index(max(lengths))] *= 2
    return array[tuple(slice(None, None, k) for k in steps)] if max(steps, default=1) > 1 else array


def same_data(a: Array, b: Array) -> bool:
    """Return whether two arrays of one shape and library are equal, with NaN equal to NaN."""
    return bool(((a == b) | (a != a) & (b != b)).all())
