"""Reads a call's arguments: their namespace, where ``xp`` goes, and the call's signature."""

import functools
import inspect
import itertools
import sys
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any, TypeGuard

import array_api_compat
import numpy as np

from xpcompile._core.function.budget import require_time
from xpcompile._core.function.resolver import library_of
from xpcompile._core.util.advice import ForCaller
from xpcompile._core.util.aliases import Args, Array, Function, Kwargs, Namespace
from xpcompile._core.util.containers import children
from xpcompile._core.util.errors import Failure

MAX_DEPTH, MAX_OBJECTS = 32, 50_000
#: The search for a namespace goes past so many items of an argument only if it has found no array.
_NEAR = 256
_CONTAINERS = frozenset({tuple, list, dict})
#: The types of the values that hold nothing and never change.
ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})


class Parameters:
    """The parameters of a function, seen from a caller who may leave out ``xp``.

    If the function `has_own_xp`, that is a parameter like any other.
    """

    def __init__(self, fn: Function, *, has_own_xp: bool = False) -> None:
        self.fn = fn
        self._is_function = inspect.isfunction(fn)  # Anything else may have arrays bound to it.
        try:
            signature = inspect.signature(fn)
        except (TypeError, ValueError):
            signature = inspect.Signature()
        parameters = list(signature.parameters.values())
        positional = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        xp = signature.parameters.get("xp")
        if has_own_xp or (xp is not None and xp.kind in (xp.VAR_POSITIONAL, xp.VAR_KEYWORD)):
            xp = None
        self.takes_xp = xp is not None
        #: Whether ``xp`` has no default, and so is left out of the signature that callers see.
        self.hidden = xp is not None and xp.default is xp.empty
        self.default = xp.default if xp and isinstance(xp.default, ModuleType) else None
        self.index = positional.index("xp") if xp and "xp" in positional else None
        self.names = [name for i, name in enumerate(positional) if i != self.index]
        self.signature = signature.replace(
            parameters=[p for p in parameters if not (self.hidden and p is xp)]
        )

    def split(self, args: Args, kwargs: Kwargs) -> tuple[Namespace, Args, Kwargs]:
        """Return the given or default ``xp``, or else ``None``, and the other arguments."""
        index = self.index
        if self.takes_xp and "xp" in kwargs:
            return kwargs["xp"], args, {k: v for k, v in kwargs.items() if k != "xp"}
        if index is None or index >= len(args):
            return self.default, args, kwargs
        if not self.hidden or isinstance(args[index], ModuleType):
            return args[index], args[:index] + args[index + 1 :], kwargs
        return self.default, args, kwargs

    def bind(self, xp: Namespace) -> Function:
        """Return the function with `xp` filled in."""
        fn, index = self.fn, self.index
        if not self.takes_xp:
            return fn
        if index is None:
            return functools.partial(fn, xp=xp)

        def with_xp(*args: object, **kwargs: object) -> object:
            if len(args) < index:
                return fn(*args, xp=xp, **kwargs)
            return fn(*args[:index], xp, *args[index:], **kwargs)

        return with_xp

    def named(self, args: Args, kwargs: Kwargs) -> Iterator[tuple[str, object]]:
        """Yield each argument with the name of its parameter."""
        for i, value in enumerate(args):
            yield (self.names[i] if i < len(self.names) else f"args[{i - len(self.names)}]"), value
        yield from kwargs.items()

    def types_decide(self, values: Args) -> bool:
        """Return whether the types of these arguments are enough to tell their namespace.

        That is provided that `are_flat` holds of a call with those types.
        """
        values = tuple(value for value in values if type(value) not in _CONTAINERS)
        if ATOMS.issuperset(map(type, values)):
            return self._is_function
        return any(map(counts_as_array, values)) and not any(
            isinstance(value, ModuleType) or items_of(value) is not None for value in values
        )

    def only_namespace(self, args: Args, kwargs: Kwargs) -> Namespace:
        """Return the namespace of scalars and known arrays of one library, or else ``None``.

        This is the fast path, which is tried before `namespaces`.
        """
        found, todo = None, [*args, *kwargs.values()]
        for value in todo:
            kind = type(value)
            if kind in ATOMS:
                continue
            if kind in _CONTAINERS and len(todo) + len(value) < _NEAR:
                todo += value.values() if kind is dict else value
                continue
            xp = _NAMESPACES.get(kind)
            if xp is None or (found is not None and xp is not found):
                return None
            found = xp
        return found if self._is_function else None

    def namespaces(self, args: Args, kwargs: Kwargs) -> dict[str, tuple[str, Namespace]]:
        """Map each library among the arguments to a parameter with its array, and its namespace.

        If the arguments have no arrays, those of a method's instance count.
        """
        named = list(self.named(args, kwargs))
        fn = self.fn
        while isinstance(fn, functools.partial):
            named += [*Parameters(fn.func).named(fn.args, fn.keywords)]
            fn = fn.func
        found = _namespaces(named, _NEAR) or _namespaces(named, sys.maxsize)
        if found:
            return found
        if args and self.names[:1] == ["self"]:
            instance = args[0]
        else:
            instance = getattr(fn, "__self__", None if inspect.isroutine(fn) else fn)
        found = _namespaces([("self", instance)], MAX_OBJECTS, through_objects=True)
        if len(found) > 1:  # An estimator fitted on tensors also keeps NumPy arrays.
            found.pop("numpy", None)
        return found


def are_flat(values: Iterable[Any]) -> bool:
    """Return whether each tuple, list and dict is short, and holds only numbers and strings."""
    for value in values:
        if (kind := type(value)) in _CONTAINERS:
            if len(value) > _NEAR:
                return False
            for item in value.values() if kind is dict else value:
                if type(item) not in ATOMS:
                    return False
    return True


def has_containers(values: Iterable[object]) -> bool:
    return not _CONTAINERS.isdisjoint(map(type, values))


def _namespaces(
    named: Iterable[tuple[str, object]], limit: int, *, through_objects: bool = False
) -> dict[str, tuple[str, Namespace]]:
    found: dict[str, tuple[str, Namespace]] = {}
    for name, value in named:
        for array in arrays_in(value, limit, through_objects=through_objects):
            xp = namespace_of(array)
            found.setdefault(library_of(xp), (name, xp))
    return found


_NAMESPACES: dict[type, Namespace] = {}
_OTHER_ARRAYS = [
    getattr(array_api_compat, f"is_{library}_array") for library in ("torch", "dask", "cupy")
]


def namespace_of(array: Array) -> Namespace:
    """Return the namespace of an array, cached by its type."""
    xp = _NAMESPACES.get(type(array))
    if xp is None:
        plain = np.empty(0) if isinstance(array, np.ndarray) else array  # compat rejects np.matrix.
        xp = _NAMESPACES[type(array)] = array_api_compat.array_namespace(plain)
    return xp


def counts_as_array(value: object) -> TypeGuard[Array]:
    """Return whether `value` has a say in the namespace. NumPy's scalars have none."""
    kind = type(value)
    if kind in _NAMESPACES:
        return True
    if kind in ATOMS or isinstance(value, (np.generic, type, ModuleType)):
        return False
    # Only the class is asked, since a settings object may answer to any name.
    is_traced = kind.__module__.startswith("jax") and array_api_compat.is_jax_array(value)
    return (
        is_traced
        or hasattr(kind, "__array_namespace__")
        or any(test(value) for test in _OTHER_ARRAYS)
    )


def has_elements(value: object) -> TypeGuard[Array]:
    """Return whether `value` is an array, and not just an object that names a namespace."""
    return counts_as_array(value) and hasattr(value, "dtype") and hasattr(value, "shape")


def items_of(value: object) -> Collection[object] | None:
    """Return the items of a tuple, list, dict or dataclass, or of a subclass. Else ``None``."""
    if isinstance(value, (tuple, list)):
        return value
    if isinstance(value, dict):
        return value.values()
    parts = None if value is None else children(value)
    return None if parts is None else parts[1]


def arrays_in(
    root: object,
    limit: int = MAX_OBJECTS,
    *,
    through_objects: bool = False,
    is_wanted: Callable[[object], bool] = counts_as_array,
) -> Iterator[Array]:
    """Yield the arrays in a container of any depth, which may be cyclic. The outermost come first.

    The search ends after `limit` items. `is_wanted` may ask for other things than arrays.
    """
    seen, skipped, todo = set[int](), set(ATOMS), [root]
    for value in todo:
        kind = type(value)
        if kind in skipped or id(value) in seen:
            continue
        if kind not in _CONTAINERS and is_wanted(value):
            yield value
            continue
        items = items_of(value)
        if items is None and through_objects and not isinstance(value, (type, ModuleType)):
            items = getattr(value, "__dict__", {}).values()
        if items is None:
            skipped.add(kind)
        elif (room := limit - len(todo)) > 0:
            require_time(len(seen))
            seen.add(id(value))
            if not ATOMS.issuperset(map(type, itertools.islice(items, room))):
                todo += itertools.islice(items, room)


def too_deep() -> Failure:
    """Return the failure for an argument that is nested beyond `MAX_DEPTH`."""
    return Failure(
        f"an argument is cyclic, or nested more than {MAX_DEPTH} deep",
        ForCaller("Pass the arrays in a flatter container."),
    )


def too_many() -> Failure:
    """Return the failure for a call that can reach more than `MAX_OBJECTS`."""
    return Failure(
        f"it can reach more than {MAX_OBJECTS:,} Python objects, too many to guard",
        ForCaller("Pass the function only what it needs."),
    )


def signature_of(value: Any) -> Hashable:
    """Return a key that holds no array and no instance. Calls with equal keys are likely alike."""
    return _signature(value, (), [0])


def _signature(value: Any, outer: tuple[int, ...], count: list[int]) -> Hashable:
    """Return `signature_of` a part of an argument.

    `outer` has the ids of the containers around it, and `count` the number of items seen so far.
    """
    kind: type = type(value)
    if kind is float or kind is complex:
        return repr(value)  # Tells -0.0 from 0.0, and makes NaN equal to itself.
    if kind in ATOMS:
        return kind, value
    is_array = kind in _NAMESPACES and hasattr(value, "dtype")
    if is_array or (kind not in _CONTAINERS and has_elements(value)):
        return kind, value.dtype, getattr(value, "shape", None)
    items = items_of(value)
    if items is None:
        if isinstance(value, (FunctionType, MethodType)):
            return getattr(value, "__code__", kind)
        return repr(value) if isinstance(value, np.generic) else kind
    if len(outer) >= MAX_DEPTH or id(value) in outer:
        raise too_deep()
    count[0] += len(items)
    if count[0] > MAX_OBJECTS:
        raise too_many()
    outer = *outer, id(value)
    return kind, *[_signature(item, outer, count) for item in items]


def describe(value: object, depth: int = 0) -> str:
    """Describe an argument in a few words, to say why it caused a compile."""
    if has_elements(value):
        text = f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
        if not getattr(value, "is_contiguous", lambda: True)():
            text += f" with strides {value.stride()}"
        return f"{text} requiring grad" if getattr(value, "requires_grad", False) else text
    items = items_of(value)
    if items is not None and depth < 2:
        parts = (describe(x, depth + 1) for x in itertools.islice(items, 70))
        return f"{type(value).__name__}({', '.join(parts)})"[:200]
    if type(value) in ATOMS or isinstance(value, np.generic):
        return repr(value)[:60]
    is_named = isinstance(value, type) or inspect.isroutine(value)
    return str(getattr(value if is_named else type(value), "__qualname__", ""))
