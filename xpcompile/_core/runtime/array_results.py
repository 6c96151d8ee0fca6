"""Has the launcher return NumPy arrays, for a call that would convert its results anyway.

To allocate a small tensor and convert it takes longer than many a kernel. So the results go to
buffers that are kept, like temporaries, and NumPy copies them from there.
"""

import ast
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from xpcompile._core.runtime.wrapper import Lines, Wrapper, callee_of, names_in
from xpcompile._core.util.aliases import Array
from xpcompile._core.util.compat import ALLOCATE, REINTERPRET

#: A result with more elements is not worth a copy.
MAX_COPIED = 8192


class _Place(NamedTuple):
    """Where a result lies in a buffer, as source text from the wrapper."""

    buffer: str
    shape: list[str]
    strides: list[str]
    offset: str


def copying_results(wrapper: Wrapper) -> Lines | None:
    """Return lines that copy the results out of kept buffers, or ``None`` if one cannot be kept."""
    wrapper.scope = {**wrapper.scope, "view_in": _view_in}
    lines = wrapper.lines(keep_temporaries=True, keep_results=True, any_shape=True)
    setup, returned = list(lines.setup), lines.returned[: wrapper.flagged]
    for i, result in enumerate(wrapper.results[wrapper.flagged :]):
        text, place = ast.unparse(result), _place_of(result, wrapper)
        if place is None:
            return None
        if names_in(result) & wrapper.locals <= lines.fixed:
            if np.prod(list(map(int, place.shape))) > MAX_COPIED:
                return None
            setup.append(f"result{i} = {text}.numpy()")
            returned.append(f"result{i}.copy('K')")
        elif place.buffer in lines.rooms:
            setup.append(f"result{i} = remembering(view_in, kept_{place.buffer}.numpy())")
            shape, strides = ", ".join([*place.shape, ""]), ", ".join([*place.strides, ""])
            small = f"result{i}(({shape}), ({strides}), {place.offset}).copy('K')"
            large = f"{REINTERPRET}({text}, ({shape}), ({strides}), 0)"
            returned.append(f"{small} if {lines.rooms[place.buffer]} else {large}")
        else:
            return None
    return lines._replace(setup=setup, returned=returned)


def _view_in(buffer: Array, shape: Sequence[int], strides: Sequence[int], offset: int) -> Array:
    width = buffer.itemsize
    return np.ndarray(shape, buffer.dtype, buffer, offset * width, [x * width for x in strides])


def _place_of(node: Any, wrapper: Wrapper) -> _Place | None:
    """Return where a result lies, or ``None`` if the wrapper has not allocated it itself."""
    if isinstance(node, ast.Name):
        assignments = (x for x in wrapper.body if isinstance(x, ast.Assign))
        values: list[Any] = [x.value for x in assignments if node.id in names_in(x.targets[0])]
        if len(values) != 1:
            return None
        if callee_of(values[0]) != ALLOCATE:
            return _place_of(values[0], wrapper)
        return _Place(node.id, _items(values[0].args[0]), _items(values[0].args[1]), "0")
    if callee_of(node) != REINTERPRET or (inner := _place_of(node.args[0], wrapper)) is None:
        return None
    offset = f"{inner.offset} + {ast.unparse(node.args[3])}"
    return _Place(inner.buffer, _items(node.args[1]), _items(node.args[2]), offset)


def _items(node: Any) -> list[str]:
    return list(map(ast.unparse, node.elts))
