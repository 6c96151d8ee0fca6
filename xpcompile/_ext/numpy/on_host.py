"""Runs a host call on real arrays, in the traced call and in each warm one."""

from typing import Any, NamedTuple

import numpy as np

from xpcompile._core.util import containers
from xpcompile._core.util.aliases import Array, Function
from xpcompile._core.util.errors import Failure
from xpcompile._core.util.warning_filters import warning_filter
from xpcompile._ext.numpy import dtypes

#: What a host call may return beside arrays. The graph holds only while they stay the same.
_LABELS = (type(None), bool, int, str)


class Outcome(NamedTuple):
    """What has come of a host call, which has had copies of the arrays."""

    result: object
    #: All that the trace learns from it, in order: types, labels and arrays.
    parts: list[object]
    #: The copies that it has changed, by their positions among the arguments.
    changed: dict[int, Array]
    #: The position of each copy, by its id. The result may have one of them in it.
    positions: dict[int, int]
    #: All the copies, held so that no new array gets one of those ids.
    copies: dict[int, Array]


class CallOnHost(NamedTuple):
    """A host call without its function and its arguments, which are the leaves of `structure`."""

    structure: containers.Structure
    #: What the function that is traced has changed in ``np.errstate``.
    errors: tuple[tuple[str, Any], ...]
    #: The leaves that count as changed even if they keep their values.
    outputs: tuple[int, ...]

    def run(self, given: list[Any]) -> Outcome:
        first = {id(x): i for i, x in reversed(list(enumerate(given))) if type(x) is np.ndarray}
        copies = {i: given[i].copy("K") for i in sorted(first.values())}
        passed = [copies[first[id(x)]] if id(x) in first else x for x in given]
        fn, args, kwargs = containers.unflatten(self.structure, passed)
        warnings: list[str] = []

        def hide(text: str) -> bool:
            warnings.append(text)
            return True

        with np.errstate(**dict(self.errors)), warning_filter(hide):
            result = fn(*args, **kwargs)
        if warnings:
            raise Failure("it issues a warning")
        after = containers.leaves_like(self.structure, (fn, args, kwargs))
        if after is None or list(map(id, after)) != list(map(id, passed)):
            raise Failure("it changes a container")
        outputs = {first.get(id(given[i])) for i in self.outputs}
        changed = {
            i: x for i, x in copies.items() if i in outputs or x.tobytes() != given[i].tobytes()
        }
        positions = {id(x): i for i, x in copies.items()}
        outcome = Outcome(result, [*changed], changed, positions, copies)
        arrays = list(copies.values())

        def add(y: Any) -> object:
            if id(y) in outcome.positions:
                outcome.parts.append(outcome.positions[id(y)])
            else:
                _add_array(np.float64(y) if type(y) is float else y, outcome.parts, arrays)
            return y

        rebuilt(result, add, outcome.parts)
        for array in changed.values():
            _add_array(array, outcome.parts, [])
        return outcome


def parts(*fields: Any) -> object:
    """Make a warm call from a `CallOnHost`'s fields and leaves. If it raises, all runs plain."""
    return CallOnHost(*fields[:-1]).run(fields[-1]).parts


def _add_array(array: Any, parts: list[object], others: list[Array]) -> None:
    """Add a new array or a scalar to `parts`, as a copy, since the library may keep its own."""
    if type(array) is np.ndarray:
        if not array.flags.writeable or any(np.may_share_memory(array, x) for x in others):
            raise Failure("it returns a view")
        others.append(array)
    if not dtypes.is_native(array.dtype):
        raise Failure(f"it returns an array of {array.dtype}")
    parts += [array.dtype, dtypes.stored(np.array(array, order="C"))]


def rebuilt(value: Any, on_array: Function, parts: list[object]) -> object:
    """Return `value` with ``on_array(x)`` for each array, scalar of NumPy's and float.

    All else that the caller can learn from it is added to `parts`.
    """
    kind = type(value)
    parts.append(kind)
    if kind in (np.ndarray, float) or isinstance(value, np.generic):
        return on_array(value)
    if kind in _LABELS:
        parts.append(value)
        return value
    if isinstance(value, tuple) and hasattr(value, "__dict__"):  # Some have further attributes.
        clone = tuple.__new__(kind, [rebuilt(x, on_array, parts) for x in value])
        vars(clone).update(rebuilt(dict(vars(value)), on_array, parts))
        return clone
    if (children := containers.children(value)) is None:
        raise Failure(f"it returns a {kind.__name__}")
    keys, items = children
    parts.append(keys if isinstance(keys, range) else repr(keys))
    flat = kind, keys, (None,) * len(items)
    return containers.unflatten(flat, [rebuilt(x, on_array, parts) for x in items])
