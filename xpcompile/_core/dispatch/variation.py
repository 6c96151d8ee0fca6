"""Finds out which sizes and numbers change between calls that are otherwise alike."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from xpcompile._core.function.arguments import has_elements, signature_of
from xpcompile._core.util import containers

#: The index of a leaf among the arguments, and an axis of it, or ``None`` if it is a number.
Position: TypeAlias = tuple[int, int | None]
#: Among the origins of a number, stands for the data.
DATA: Position = -1, None
SPECIALIZED = "it needs the very value of a size or number that changes"
#: Inductor decides from the first size whether to use threads, so small and large stay apart.
LARGE = 1 << 15

DYNAMIC_TYPES = frozenset({int, float, np.int64, np.float64, np.float32})
#: More numbers than this are data in a list, which stays part of the signature.
_MAX_NUMBERS = 32


class Variation:
    """The calls that differ only in sizes and numbers."""

    def __init__(self, first: dict[Position, Hashable], *, all_vary: bool) -> None:
        self._first = first
        self._varying = set(first) if all_vary else set()
        self._pinned: set[Position] = set()

    def followed(self, values: dict[Position, Hashable]) -> frozenset[Position]:
        """Take note of a call, and say what a graph for it should leave open."""
        self._varying.update(key for key, value in values.items() if value != self._first[key])
        # A size of 0 or 1 changes how an operator behaves.
        special = {key for key, value in values.items() if key[1] is not None and value in (0, 1)}
        return frozenset(self._varying - self._pinned - special)

    def specialize(self, positions: Iterable[Position]) -> None:
        self._pinned.update(positions)


def numbers_among(leaves: Sequence[object]) -> frozenset[Position]:
    """Those that may be followed."""
    found = [(i, None) for i, leaf in enumerate(leaves) if type(leaf) in DYNAMIC_TYPES]
    return frozenset(found if len(found) <= _MAX_NUMBERS else ())


def split(arguments: Sequence[object]) -> tuple[Hashable, dict[Position, Hashable]]:
    """The signature of some arguments without their sizes and numbers, and those."""
    leaves, structure = containers.flatten(arguments)
    numbers = numbers_among(leaves)
    outline: list[Any] = [structure]
    values: dict[Position, Hashable] = {}
    for i, leaf in enumerate(leaves):
        if (i, None) in numbers:
            outline.append(type(leaf))
            values[i, None] = signature_of(leaf)
        elif has_elements(leaf):
            outline.append((type(leaf), leaf.dtype, len(leaf.shape)))
            values.update(((i, axis), size) for axis, size in enumerate(leaf.shape))
        else:
            outline.append(signature_of(leaf))
    return tuple(outline), values


def with_leaves(arguments: Any, new: Mapping[int, object]) -> Any:
    """`arguments` with some leaves replaced. A container that has none of them stays itself."""
    count = 0

    def rebuilt(value: object) -> object:
        nonlocal count
        parts = containers.children(value)
        if parts is None:
            count += 1
            return new.get(count - 1, value)
        keys, old = parts
        items = list(map(rebuilt, old))
        if all(a is b for a, b in zip(items, old, strict=True)):
            return value
        return containers.unflatten((type(value), keys, (None,) * len(items)), items)

    return rebuilt(arguments)
