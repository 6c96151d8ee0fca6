"""Lets a graph multiply by one of SciPy's sparse matrices, with SciPy's own kernel.

A graph takes only arrays, so it gets a *handle*: an array with a number that stands for the matrix.
One graph then serves any values, any pattern and any number of entries.
"""

from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from xpcompile._core.util.aliases import Array


class _Memory(bytearray):
    """The memory of a handle, which keeps the matrix for as long as the handle exists."""

    matrix: Any


_BY_NUMBER: WeakValueDictionary[int, _Memory] = WeakValueDictionary()


def handle_of(matrix: object) -> Array:
    memory = _Memory(8)
    memory.matrix, _BY_NUMBER[id(memory)] = matrix, memory
    handle = np.frombuffer(memory, np.int64)
    handle[0] = id(memory)
    return handle


def product(handle: Array, x: Array, is_reflected: bool) -> Any:
    """Return ``matrix @ x``, or ``x @ matrix``, for the matrix that `handle` stands for."""
    matrix = _BY_NUMBER[handle.item()].matrix
    return x @ matrix if is_reflected else matrix @ x
