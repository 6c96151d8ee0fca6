"""A short NumPy vector beside another library's arrays, as `minimize` passes its parameters.

Its items are numbers like any other among the arguments, for code that takes them out of it.
"""

from collections.abc import Sequence
from typing import Any, TypeGuard

import numpy as np

from xpcompile._core.dispatch.variation import numbers_among
from xpcompile._core.util import containers
from xpcompile._core.util.aliases import Array
from xpcompile._ext.dynamic.integers import Items
from xpcompile._ext.dynamic.proxies import symbol_of

_MAX_ITEMS = 16


class Floats(Items):
    _dtype = np.float64

    def __getitem__(self, index: Any) -> object:
        found = self._items[index]
        return Floats(self._symbolic, found) if type(found) is np.ndarray else found


def is_vector(value: object) -> TypeGuard[Array]:
    if type(value) is not np.ndarray:
        return False
    return value.ndim == 1 and value.size <= _MAX_ITEMS and value.dtype == np.float64


def unpacked(arguments: list[Any]) -> list[Any]:
    """With a tuple for each vector, unless that makes too many numbers to follow."""
    ids = [id(x) for x in arguments if is_vector(x)]
    if not ids or len(set(ids)) < len(ids):  # One that is given twice has to stay one object.
        return arguments
    tuples = [tuple(x) if id(x) in ids else x for x in arguments]
    return tuples if numbers_among(containers.flatten(tuples)[0]) else arguments


def packed(vector: Array, items: Sequence[object]) -> object:
    """`vector`, or what stands in for it if some of its `items` are stand-ins."""
    number = next(filter(None, map(symbol_of, items)), None)
    if number is None:
        return vector
    return Floats(number.symbolic, np.fromiter(items, object, len(items)))
