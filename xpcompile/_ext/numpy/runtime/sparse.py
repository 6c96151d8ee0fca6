"""Lets a graph multiply by one of SciPy's sparse matrices, with SciPy's own kernel.

A graph takes only arrays, so it gets a *handle*: an array with a number that stands for the matrix.
One graph then serves any values, any pattern and any number of entries.
"""

import functools
import sys
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from xpcompile._core.util.aliases import Array, Function


class _HandleMemory(bytearray):
    """The memory of a handle, which keeps the matrix for as long as the handle exists."""

    matrix: Any
    #: For a compressed matrix: adds its product with a vector to another vector.
    accumulate: Function | None = None


_BY_NUMBER: WeakValueDictionary[int, _HandleMemory] = WeakValueDictionary()


def handle_of(matrix: Any) -> Array:
    memory = _HandleMemory(8)
    memory.matrix, _BY_NUMBER[id(memory)] = matrix, memory
    if matrix.format in ("csr", "csc"):
        # The operator takes as long to get to this kernel as that does for 5,000 entries.
        kernel = getattr(sys.modules["scipy.sparse._sparsetools"], f"{matrix.format}_matvec")
        parts = *matrix.shape, matrix.indptr, matrix.indices, matrix.data
        memory.accumulate = functools.partial(kernel, *parts)
    memory[:] = id(memory).to_bytes(8, sys.byteorder)
    return np.ndarray((), np.int64, memory)


def extent_of(matrix: Any) -> Array:
    """Return an array without elements, from which a graph takes the sizes of a matrix."""
    return np.empty((*matrix.shape, 0), bool)


def product(handle: Array, extent: Array, x: Array, is_reflected: bool) -> Any:
    """Return ``matrix @ x``, or ``x @ matrix``, for the matrix that `handle` stands for."""
    memory = _BY_NUMBER[handle.item()]
    matrix = memory.matrix
    if is_reflected:
        return x @ matrix
    (rows, columns), shape = matrix.shape, x.shape
    if memory.accumulate and x.dtype == matrix.data.dtype and shape in ((columns,), (columns, 1)):
        memory.accumulate(x, result := np.zeros((rows, *shape[1:]), x.dtype))
        return result
    return matrix @ x
