"""The nodes of a graph on NumPy's arrays. Each is a call that NumPy itself can run.

Most call one of NumPy's functions. The few others are defined here.
"""

import functools
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from xpcompile._core.ir.guards import GuardFailure
from xpcompile._core.util.aliases import Array, Function


@dataclass(frozen=True)
class Operation:
    """The function of a node, by the dotted name under which another process finds it."""

    name: str
    #: The floating-point errors that ``numpy.errstate`` has silenced for it.
    ignored: str = ""
    #: Whether it must not be lowered, since torch's kernel would differ for such operands.
    keeps_kernel: bool = False

    @property
    def function(self) -> Function:
        return _find(self.name)

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self.function(*args, **kwargs)


_find: Callable[[str], Function] = functools.cache(pkgutil.resolve_name)


def get_item(x: Array, *items: Any) -> Any:
    """Return ``x[items]``. A slice with a bound that the graph computes comes as a dict."""
    return x[as_index(items)]


def set_item(x: Array, value: object, *items: Any) -> None:
    x[as_index(items)] = value


def add_at(x: Array, value: Any, *items: Array) -> None:
    np.add.at(x, items, value)


def as_index(items: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(slice(*x.values()) if type(x) is dict else x for x in items)


def window(x: Array, start: Any, axis: int, length: int) -> Array:
    """Return a slice of fixed length along an axis. All of it has to lie in the array."""
    if not 0 <= start <= x.shape[axis] - length:
        raise GuardFailure
    return x[(*[slice(None)] * axis, slice(start, start + length))]


def positions(mask: Array, count: int | None = None) -> Array:
    """Return ``np.nonzero(mask)`` as the rows of one array. There have to be `count`, if given."""
    found = np.array(np.nonzero(mask))
    if count not in (None, found.shape[1]):
        raise GuardFailure
    return found


def all_positions(mask: Array) -> Array:
    """Return the `positions` in a vector, all of which has to be true."""
    return positions(mask, mask.size)


def number(kind: type, *parts: Array) -> object:
    """Return a dynamic number, given 0-d arrays with its value, or its real and imaginary parts."""
    return kind(complex(*parts) if len(parts) > 1 else float(parts[0]))


#: These change their first argument.
WRITERS = (set_item, add_at, np.copyto, np.fill_diagonal)
