"""Which of a call's arguments count as numbers, so that a graph may take them as inputs."""

from collections.abc import Sequence
from typing import Any, TypeGuard

import numpy as np

from xpcompile._core.function.arguments import signature_of
from xpcompile._core.util import containers
from xpcompile._core.util.aliases import Array
from xpcompile._core.util.arrays import DataProxy

DYNAMIC_TYPES = frozenset({int, float, np.int64, np.float64, np.float32})
#: The types of the numbers that may be dynamic in a global too.
FLOAT_TYPES = frozenset({float, np.float64})


#: More numbers than this are data in a list, which stays part of the signature.
MAX_NUMBERS = 32


def numbers_among(leaves: Sequence[object]) -> frozenset[tuple[int, None]]:
    """Return the positions of the leaves that may be dynamic."""
    found = [(i, None) for i, leaf in enumerate(leaves) if type(leaf) in DYNAMIC_TYPES]
    return frozenset(found if len(found) <= MAX_NUMBERS else ())


_MAX_ITEMS = 16


def is_vector(value: object) -> TypeGuard[Array]:
    """Return whether `value` is a short float64 NumPy vector, whose items may count as numbers."""
    if type(value) is not np.ndarray:
        return False
    return value.ndim == 1 and value.size <= _MAX_ITEMS and value.dtype == np.float64


def unpacked(arguments: list[Any]) -> list[Any]:
    """Return the arguments with a tuple for each short vector, unless that is too many numbers."""
    ids = [id(x) for x in arguments if is_vector(x)]
    if not ids or len(set(ids)) < len(ids):  # One that is given twice has to stay one object.
        return arguments
    tuples = [tuple(x) if id(x) in ids else x for x in arguments]
    signature_of(tuples)  # This raises if they are too many or too deep to be flattened.
    return tuples if numbers_among(containers.flatten(tuples)[0]) else arguments


def is_number(value: object) -> bool:
    """Return whether `value` is a number, or a proxy for one that is not traced as an array."""
    kinds = int, float, complex, np.number, np.bool_
    return isinstance(value, kinds) and not isinstance(value, DataProxy)
