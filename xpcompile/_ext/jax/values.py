"""Takes apart the Python values that go in and out of a traced call, and builds them again."""

from collections.abc import Callable, Container, Hashable, Sequence
from types import BuiltinMethodType, ModuleType
from typing import Any, TypeAlias

import jax
import numpy as np

from xpcompile._core.dispatch.variation import DYNAMIC_TYPES
from xpcompile._core.function.arguments import ATOMS, MAX_DEPTH, too_deep
from xpcompile._core.util.advice import ForCaller
from xpcompile._core.util.aliases import Args, Array, Kwargs
from xpcompile._core.util.arrays import fingerprint
from xpcompile._core.util.errors import Failure
from xpcompile._ext.dynamic.integers import Items
from xpcompile._ext.dynamic.proxies import NumberProxy, is_data_dependent, symbol_of, value_of
from xpcompile._ext.dynamic.vectors import Floats, is_vector
from xpcompile._ext.jax.parts import (
    Identity,
    callable_parts,
    is_array,
    is_inert,
    parts_of,
    settings_of,
)
from xpcompile._ext.loops.stage import Choice


class Arguments:
    """The contents of a call. Calls with equal keys differ only in their arrays and numbers."""

    def __init__(self, args: Args, kwargs: Kwargs, captured: Container[int] = ()) -> None:
        """`captured` are the ids of objects that must not be copied. Their numbers are fixed."""
        self.args, self.kwargs, self.captured = args, kwargs, captured
        self.arrays: list[jax.Array] = []
        self.numbers: list[Any] = []
        #: Everything that has an identity: containers, instances and functions.
        self.objects: list[object] = []
        #: Once one of these has died, the key can no longer come up.
        self.identities: list[Identity] = []
        key, ids = self._walk((args, kwargs), 0), list(map(id, self.arrays))
        #: For each array, the position at which that very one comes first.
        self.firsts = tuple(map(ids.index, ids)) if len(set(ids)) < len(ids) else range(len(ids))
        self.key = key, self.firsts

    def is_same(self, other: "Arguments") -> bool:
        same_arrays = list(map(id, self.arrays)) == list(map(id, other.arrays))
        numbers = [[symbol_of(x) or repr(x) for x in each.numbers] for each in (self, other)]
        return same_arrays and self.key == other.key and numbers[0] == numbers[1]

    def _walk(self, value: Any, depth: int) -> Hashable:
        kind: Any = type(value)
        if is_array(value):
            self.arrays.append(value)
            return jax.Array
        if kind in DYNAMIC_TYPES or isinstance(value, NumberProxy):
            self.numbers.append(value)
            return (kind,)
        if kind in ATOMS or isinstance(value, (np.generic, np.dtype, range, slice)):
            return kind, repr(value)
        if kind is Floats or is_vector(value):
            self.numbers.extend(value)
            return np.ndarray, len(value)
        if isinstance(value, np.ndarray):
            return kind, value.dtype, value.shape, fingerprint(value)
        if depth > MAX_DEPTH:
            raise too_deep()
        self.objects.append(value)
        if id(value) in self.captured:
            inside = Arguments((value,), {})
            return Identity(value), inside.key, repr(inside.numbers)
        parts = parts_of(value)
        settings = None if kind in (tuple, list, dict) else settings_of(value)
        if parts is not None:
            return parts[0], settings, *[self._walk(item, depth + 1) for item in parts[1]]
        if not is_inert(value):
            cause = f"it gets a {kind.__name__}, whose state cannot be guarded"
            raise Failure(cause, ForCaller("Take what is needed out of it, and pass that."))
        if kind is BuiltinMethodType and not isinstance(value.__self__, ModuleType):
            return value.__qualname__, Identity(value.__self__)
        self.identities.append(Identity(value))
        return self.identities[-1], settings


def substitute(
    value: object, replace: Callable[[object], object], captured: Container[int], depth: int = 0
) -> Any:
    """A copy of `value` in which `replace` has had its say. It returns its argument to pass."""
    replaced = replace(value.copy() if isinstance(value, np.ndarray) else value)
    parts = parts_of(value) if replaced is value and id(value) not in captured else None
    if parts is None:
        return replaced
    if depth > MAX_DEPTH:
        raise too_deep()
    return parts[2]([substitute(item, replace, captured, depth + 1) for item in parts[1]])


Builder: TypeAlias = Callable[[Sequence[jax.Array], Sequence[object]], Any]


class Outline:
    """Takes the arrays out of values from a trace, so that a later call can put in its own."""

    def __init__(self, objects: Sequence[object], numbers: list[str] | None = None) -> None:
        """`objects` are those of the traced call's arguments. A later call has its own, too.

        The name of each followed number is added to `numbers`. After its objects, a later call
        has the values of those, last to first.
        """
        self._numbers = numbers
        self.arrays: list[Array] = []
        #: The mutable containers met that held no array and are not the call's, by their id.
        self.containers: dict[int, object] = {}
        self._positions = {id(item): i for i, item in enumerate(objects)}

    def builder(self, value: object, *, keep: bool = False, depth: int = 0) -> Builder:
        """A function of arrays and objects. `keep` spares what holds neither from being copied."""
        return self._builder_if_needed(value, keep, depth) or (lambda arrays, objects: value)

    def _builder_if_needed(self, value: Any, keep: bool, depth: int) -> Builder | None:
        if is_array(value):
            if keep and not isinstance(value, jax.core.Tracer):
                return None
            slot = len(self.arrays)
            self.arrays.append(value)
            return lambda arrays, objects: arrays[slot]
        if type(value) is Choice:
            tag = self.builder(value.tag)
            options = {key: self.builder(x, depth=depth + 1) for key, x in value.options.items()}
            return lambda arrays, objects: options[tag(arrays, objects)](arrays, objects)
        if is_data_dependent(value):
            kind, holder = value.__class__, self.builder(value._xp.holder)
            return lambda arrays, objects: kind(np.asarray(holder(arrays, objects)))
        if (number := symbol_of(value)) is not None:
            if self._numbers is None or number.symbolic.has_ended:
                return lambda arrays, objects: value_of(value)
            self._numbers.append(number.name)
            from_end = len(self._numbers)
            return lambda arrays, objects: objects[-from_end]
        if isinstance(value, Items):
            array = np.array(value)
            return lambda arrays, objects: array.copy()
        if type(value) is slice and any(map(symbol_of, (value.start, value.stop, value.step))):
            raise Failure("it returns a slice of numbers that change")
        position = self._positions.get(id(value))
        if position is not None:
            return lambda arrays, objects: objects[position]
        if isinstance(value, np.ndarray) and not keep:
            return lambda arrays, objects: value.copy()
        parts = callable_parts(value) or parts_of(value)
        if parts is None and not keep and not is_inert(value):
            raise Failure(f"it returns a {type(value).__name__}, which cannot be rebuilt")
        if parts is None or depth > MAX_DEPTH:
            return None
        _, items, make = parts
        keep = keep or callable(value)
        inner = [self._builder_if_needed(item, keep, depth + 1) for item in items]
        if not any(inner):
            if not isinstance(value, tuple) and not callable(value):
                self.containers[id(value)] = value
            if keep:
                return None
        kept = [None if build else item for build, item in zip(inner, items, strict=True)]
        return lambda arrays, objects: make(
            [build(arrays, objects) if build else x for build, x in zip(inner, kept, strict=True)]
        )
