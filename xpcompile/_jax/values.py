"""Takes apart the Python values that go in and out of a traced call, and builds them again."""

import copy
import enum
import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from types import BuiltinMethodType, CellType, FunctionType, MethodType, ModuleType
from typing import Any, TypeAlias, TypeGuard

import jax
import numpy as np

from xpcompile._core import containers
from xpcompile._core.aliases import Args, Array, Kwargs
from xpcompile._core.arguments import ATOMS, MAX_DEPTH, too_deep
from xpcompile._core.origin import is_installed

Parts: TypeAlias = tuple[Hashable, Sequence[object], Callable[[Sequence[Any]], object]]

_WHOLE = (type, ModuleType, FunctionType, enum.Enum, np.ndarray, np.generic, jax.Array)
_OPAQUE = ("jax", "jaxlib", "logging", "numpy", "threading")


def is_array(value: object) -> TypeGuard[jax.Array]:
    return isinstance(value, jax.Array)


def _parts(value: Any) -> Parts | None:
    """What identifies the kind of a container, its items, and how to make one of other items."""
    kind: Any = type(value)
    if kind is FunctionType and "<locals>" in value.__qualname__:
        return None if is_installed(value.__globals__) else _closure_parts(value)
    if kind in ATOMS or isinstance(value, _WHOLE):
        return None
    if kind is MethodType:
        return (kind, value.__func__), [value.__self__], lambda x: MethodType(value.__func__, *x)
    if kind is functools.partial:
        return kind, [value.func, value.args, value.keywords], lambda x: kind(x[0], *x[1], **x[2])
    known = containers.children(value)
    if known is not None and not hasattr(value, "__dict__"):
        shape = (kind, tuple(known[0]), (None,) * len(known[1]))
        return shape[:2], known[1], functools.partial(containers.unflatten, shape)
    definition: Any
    items, definition = jax.tree_util.tree_flatten(value, is_leaf=lambda item: item is not value)
    if not jax.tree_util.treedef_is_leaf(definition) and not isinstance(value, tuple):
        return definition, items, definition.unflatten
    has_attributes = type(getattr(value, "__dict__", None)) is dict
    if not has_attributes or kind.__module__.partition(".")[0] in _OPAQUE:
        return None
    base = next((base for base in (dict, tuple) if isinstance(value, base)), None)
    return kind, [base(value) if base else None, vars(value)], functools.partial(_like, value)


def _closure_parts(fn: FunctionType) -> Parts | None:
    """A function that may be made anew for each call is its code and what it captures.

    A list among that is most likely where a callback collects, so only its identity counts.
    """
    parts = _callable_parts(fn)
    if parts is None:
        return None
    code, items, make = parts
    kept = {i: x for i, x in enumerate(items) if type(x) in (list, dict, set)}
    key = code, id(fn.__globals__), *map(Identity, kept.values())
    others = [None if i in kept else x for i, x in enumerate(items)]
    return key, others, lambda new: make([kept.get(i, x) for i, x in enumerate(new)])


def _like(original: Any, parts: Sequence[Any]) -> object:
    items, attributes = parts
    kind = type(original)
    value = tuple.__new__(kind, items) if isinstance(items, tuple) else copy.copy(original)
    if isinstance(items, dict):
        value.update(items)
    vars(value).update(attributes)
    return value


class Identity:
    """An object in a key, which does not keep it alive if that can be helped."""

    def __init__(self, value: object) -> None:
        self.id = id(value)
        try:
            self.get: Callable[[], object] = weakref.ref(value)
        except TypeError:
            self.get = lambda: value

    def __hash__(self) -> int:
        return self.id

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and self.get() is other.get() is not None


class Arguments:
    """The contents of a call. Calls with equal keys differ only in their arrays and numbers."""

    def __init__(self, args: Args, kwargs: Kwargs) -> None:
        self.args, self.kwargs = args, kwargs
        self.arrays: list[jax.Array] = []
        self.numbers: list[int | float] = []
        #: Everything that has an identity: containers, instances and functions.
        self.objects: list[object] = []
        #: Once one of these has died, the key can no longer come up.
        self.identities: list[Identity] = []
        self.key = self._walk((args, kwargs), 0)

    def is_same(self, other: "Arguments") -> bool:
        same_arrays = list(map(id, self.arrays)) == list(map(id, other.arrays))
        return same_arrays and (self.key, repr(self.numbers)) == (other.key, repr(other.numbers))

    def _walk(self, value: Any, depth: int) -> Hashable:
        kind: Any = type(value)
        if is_array(value) or kind is int or kind is float:
            (self.numbers if kind in (int, float) else self.arrays).append(value)
            return kind if kind in (int, float) else jax.Array
        if kind in ATOMS or isinstance(value, (np.generic, np.dtype, range, slice)):
            return kind, repr(value)
        if isinstance(value, np.ndarray):
            return kind, value.dtype, value.shape, value.tobytes()
        if depth > MAX_DEPTH:
            raise too_deep()
        self.objects.append(value)
        parts = _parts(value)
        if parts is not None:
            return parts[0], *[self._walk(item, depth + 1) for item in parts[1]]
        if isinstance(value, set):
            return frozenset(value)
        if kind is BuiltinMethodType and not isinstance(value.__self__, ModuleType):
            return value.__qualname__, Identity(value.__self__)
        self.identities.append(Identity(value))
        return self.identities[-1]


def substitute(value: object, replace: Callable[[object], object], depth: int = 0) -> Any:
    """A copy of `value` in which `replace` has had its say. It returns its argument to pass."""
    replaced = replace(value.copy() if isinstance(value, np.ndarray) else value)
    parts = _parts(value) if replaced is value else None
    if parts is None:
        return replaced
    if depth > MAX_DEPTH:
        raise too_deep()
    return parts[2]([substitute(item, replace, depth + 1) for item in parts[1]])


Builder: TypeAlias = Callable[[Sequence[jax.Array], Sequence[object]], Any]


class Outline:
    """Takes the arrays out of values from a trace, so that a later call can put in its own."""

    def __init__(self, objects: Sequence[object]) -> None:
        """`objects` are those of the traced call's arguments. A later call has its own, too."""
        self.arrays: list[Array] = []
        #: The mutable containers met that held no array and are not the call's, by their id.
        self.containers: dict[int, object] = {}
        self._positions = {id(item): i for i, item in enumerate(objects)}

    def builder(self, value: object, *, keep: bool = False, depth: int = 0) -> Builder:
        """A function of arrays and objects. `keep` spares what holds neither from being copied."""
        return self._builder_if_needed(value, keep, depth) or (lambda arrays, objects: value)

    def _builder_if_needed(self, value: object, keep: bool, depth: int) -> Builder | None:
        if is_array(value):
            if keep and not isinstance(value, jax.core.Tracer):
                return None
            slot = len(self.arrays)
            self.arrays.append(value)
            return lambda arrays, objects: arrays[slot]
        position = self._positions.get(id(value))
        if position is not None:
            return lambda arrays, objects: objects[position]
        if isinstance(value, np.ndarray) and not keep:
            return lambda arrays, objects: value.copy()
        parts = _callable_parts(value) or _parts(value)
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


def _callable_parts(value: object) -> Parts | None:
    if type(value) is BuiltinMethodType and not isinstance(value.__self__, ModuleType):
        name = value.__name__
        return name, [value.__self__], lambda items: getattr(items[0], name)
    if type(value) is not FunctionType or "<locals>" not in value.__qualname__:
        return None
    code, scope, cells = value.__code__, value.__globals__, value.__closure__ or ()
    try:
        items = [cell.cell_contents for cell in cells]
    except ValueError:
        return None
    if any(item is value for item in items):
        return None

    def make(new: Sequence[Any]) -> FunctionType:
        # A cell that has not changed stays shared, since the function may assign to it.
        closure = tuple(
            c if c.cell_contents is x else CellType(x) for c, x in zip(cells, new, strict=False)
        )
        fn = FunctionType(code, scope, None, new[-2], closure)
        fn.__kwdefaults__ = new[-1]
        return fn

    return code, [*items, value.__defaults__, value.__kwdefaults__], make
