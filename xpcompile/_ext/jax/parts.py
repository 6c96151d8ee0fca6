"""Says what a Python object holds, and how to make another like it around other contents."""

import copy
import enum
import functools
import gc
import inspect
import pickle
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, MappingView, Sequence
from types import BuiltinMethodType, CellType, FunctionType, MethodType, ModuleType
from typing import Any, TypeAlias, TypeGuard

import jax
import numpy as np

from xpcompile._core.function.arguments import ATOMS, MAX_OBJECTS, arrays_in
from xpcompile._core.util import containers, interrupts
from xpcompile._core.util.layouts import bases_in_c, slots_of
from xpcompile._core.util.ownership import is_installed, with_nested

Parts: TypeAlias = tuple[Hashable, Sequence[object], Callable[[Sequence[Any]], object]]

_WHOLE = (type, ModuleType, FunctionType, enum.Enum, np.ndarray, np.generic, np.dtype, jax.Array)
_OPAQUE = ("io", "jax", "jaxlib", "logging", "thread", "threading")


def is_array(value: object) -> TypeGuard[jax.Array]:
    return isinstance(value, jax.Array)


def parts_of(value: Any) -> Parts | None:
    """What identifies the kind of a container, its items, and how to make one of other items."""
    kind: Any = type(value)
    if kind is FunctionType and "<locals>" in value.__qualname__:
        return None if is_installed(value) else _closure_parts(value)
    if kind in ATOMS or kind in (object, range, slice) or isinstance(value, _WHOLE):
        return None
    if kind is MethodType:
        return (kind, value.__func__), [value.__self__], lambda x: MethodType(value.__func__, *x)
    if kind is functools.partial:
        return kind, [value.func, value.args, value.keywords], lambda x: kind(x[0], *x[1], **x[2])
    known = containers.children(value)
    if known is not None and not hasattr(value, "__dict__"):
        shape = (kind, tuple(known[0]), (None,) * len(known[1]))
        key = (*shape[:2], *map(type, value)) if kind is dict else shape[:2]  # 1 equals 1.0.
        return key, known[1], functools.partial(containers.unflatten, shape)
    # JAX's own rules lose the order of keys and a deque's limit, and refuse iterators and views.
    if kind in (defaultdict, deque, OrderedDict) or isinstance(value, (Iterator, MappingView)):
        return _pickled_parts(value)
    definition: Any
    items, definition = jax.tree_util.tree_flatten(value, is_leaf=lambda item: item is not value)
    if not jax.tree_util.treedef_is_leaf(definition) and not isinstance(value, tuple):
        return definition, items, definition.unflatten
    attributes = getattr(value, "__dict__", None)
    if kind.__module__.partition(".")[0] in _OPAQUE or (callable(value) and attributes is None):
        return None
    base = next((base for base in (dict, tuple) if isinstance(value, base)), None)
    if type(attributes) is dict and bases_in_c(kind) <= {dict, tuple} and not slots_of(kind):
        return kind, [base(value) if base else None, attributes], functools.partial(_like, value)
    return None if inspect.isroutine(value) else _pickled_parts(value)


def _pickled_parts(value: Any) -> Parts | None:
    """Any other object is taken apart as for a pickle, which leaves nothing out."""
    try:
        reduced = value.__reduce_ex__(4)
    except (TypeError, ValueError, pickle.PickleError) as error:
        interrupts.reraise(error)
        return None
    if isinstance(reduced, str):
        return None
    make, args, state, items, pairs = (*reduced, None, None, None)[:5]
    is_own_dict = getattr(value, "__dict__", None) is value

    def build(parts: Sequence[Any]) -> object:
        reduction = make, *parts[:2], iter(parts[2]), iter(parts[3])
        # `copy` has the code that follows such a recipe.
        made = copy.copy(type("Recipe", (), {"__reduce_ex__": lambda *_: reduction})())
        if is_own_dict:
            made.__dict__ = made
        return made

    parts = args, None if is_own_dict else state, list(items or ()), list(pairs or ())
    kind: Any = type(value)
    return kind, parts, build


def is_inert(value: object) -> bool:
    """Whether an object that is not taken apart can hold no array, and nothing that is read."""
    package = type(value).__module__.partition(".")[0].lstrip("_")
    is_constant = type(value) in (*ATOMS, object, range, slice, type(...), type(NotImplemented))
    return is_constant or callable(value) or isinstance(value, _WHOLE) or package in _OPAQUE


def settings_of(owner: object) -> Hashable:
    """The numbers and strings in one of the user's classes or modules."""
    if isinstance(owner, ModuleType):
        scopes: list[Any] = [] if is_installed(owner) else [vars(owner)]
    else:
        scopes = [vars(x) for x in _own_classes(owner if isinstance(owner, type) else type(owner))]
    return repr([x for scope in scopes for x in scope.items() if type(x[1]) in ATOMS])


@functools.lru_cache(256)
def _own_classes(cls: Any) -> list[type]:
    return [base for base in cls.__mro__ if not is_installed(base)]


def captured_by(fn: object) -> dict[int, object]:
    """The instances and functions that `fn` can name, and so tell from a copy, by their id."""
    found: dict[int, object] = {}
    seen: set[int] = set()
    todo = [fn]
    while todo and len(seen) < MAX_OBJECTS:
        value: Any = todo.pop()
        if type(value) in ATOMS or id(value) in seen:
            continue
        seen.add(id(value))
        if type(value) is FunctionType and not is_installed(value):
            names = (x for code in with_nested(value.__code__) for x in code.co_names)
            todo += [
                *map(value.__globals__.get, names),
                *gc.get_referents(*(value.__closure__ or ())),
            ]
            todo += value.__defaults__ or ()
        elif isinstance(value, (dict, list, tuple, set, frozenset, MethodType, functools.partial)):
            todo += gc.get_referents(value)
            continue
        elif isinstance(value, type):
            todo += (x for cls in _own_classes(value) for x in vars(cls).values())
        kind: Any = type(value)
        is_own = kind is FunctionType or _own_classes(kind)
        if is_own and not any(True for _ in arrays_in(value, through_objects=True)):
            found[id(value)] = value
    return found


def _closure_parts(fn: FunctionType) -> Parts | None:
    """A function that may be made anew for each call is its code and what it captures.

    A list among that is most likely where a callback collects, so only its identity counts.
    """
    parts = callable_parts(fn)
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


def callable_parts(value: object) -> Parts | None:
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
