"""Notices changes to Python's objects. A traced step runs once, however often the real one does."""

import argparse
import functools
import gc
import operator
import threading
import weakref
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextvars import ContextVar
from types import CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, TypeAlias

import numpy as np

from xpcompile._core.function.arguments import ATOMS, MAX_OBJECTS, too_many
from xpcompile._core.state.kinds import CACHED
from xpcompile._core.util import arrays, bytecode
from xpcompile._core.util.layouts import slots_of
from xpcompile._core.util.origin import name_of
from xpcompile._core.util.ownership import Owner, is_installed, is_own_file, is_trusted, owner_of
from xpcompile._ext.dynamic.proxies import NumberProxy
from xpcompile._ext.loops.either import UNSET, Either, options_of

#: By their ids: some objects, each with the name through which it was first reached.
Reached: TypeAlias = dict[int, tuple[object, str]]

#: A quick look for changes passes over arrays with more elements.
_LARGE = 4096
_INTERNAL = frozenset({"__builtins__", "__dict__", "__loader__", "__spec__"})
_SEQUENCES = (list, deque, bytearray)
#: Python's own classes whose instances hold the user's values as attributes.
_HOLDERS = (SimpleNamespace, argparse.Namespace, threading.local, ChainMap, UserDict, UserList)
#: How the names of the functions start by which libraries change their settings.
_SETTERS = ("set_", "seterr", "setswitch", "seed", "manual_seed", "use_")


class Global:
    """One variable of a module, or one attribute of a class."""

    def __init__(self, scope: Mapping[str, object], name: str) -> None:
        self.scope, self.name = scope, name

    def get(self) -> object:
        return self.scope.get(self.name, UNSET)


def reachable(variables: Mapping[str, object], own: Iterable[CellType] = ()) -> Reached:
    """All that some variables lead to. The cells in `own` are there too, but are not followed."""
    reached: Reached = {id(x): (x, "") for x in own}
    todo, attributes = deque(variables.items()), _Attributes()
    while todo or (todo := deque(attributes.take())):
        name, value = todo.popleft()
        if type(value) in ATOMS or id(value) in reached:
            continue
        if len(reached) > MAX_OBJECTS:
            raise too_many()
        reached[id(value)] = value, name
        attributes.note(name, value)
        if type(value) is not np.ndarray:  # Its contents are a fingerprint.
            todo += ((name, item) for item in _contents(value) or ())
            todo += _beyond(name, value)
        elif value.dtype == object:
            todo += ((name, item) for item in value.flat)
    return reached


class _Attributes:
    """Finds those attributes of modules and classes that the user's functions may mean."""

    def __init__(self) -> None:
        self._spelled: set[str] = set()
        #: Each module or class with its label, its scope and the names that have been taken.
        self._owners: list[tuple[str, Mapping[str, object], set[str]]] = []

    def note(self, label: str, value: Any) -> None:
        kind = type(value)
        if kind is FunctionType and not is_trusted(value):
            self._spelled |= bytecode.names(value.__code__).attributes
        elif issubclass(kind, ModuleType):
            self._owners.append((label, vars(value), set()))
        elif issubclass(kind, type) and owner_of(value) is not Owner.PLATFORM:
            self._owners.append((label, vars(value), set()))
            if not is_installed(value):  # Python itself calls some of its methods.
                self._spelled.update(name for name, x in vars(value).items() if callable(x))

    def take(self) -> Iterator[tuple[str, Global]]:
        for label, scope, taken in self._owners:
            for name in sorted((self._spelled & scope.keys()) - taken - _INTERNAL):
                taken.add(name)
                yield label, Global(scope, name)


class Snapshot:
    """The contents of what is `reachable`."""

    def __init__(self, variables: Mapping[str, object], own: Collection[CellType] = ()) -> None:
        self.reached, self._own = reachable(variables, own), set(map(id, own))
        objects = (x for key, (x, _) in self.reached.items() if key not in self._own)
        self._saved: list[tuple[Any, list[object]]] = [
            (x, contents) for x in objects if (contents := _contents(x)) is not None
        ]

    def take_globals(self) -> list[tuple[Global, object]]:
        """Hand over the variables of modules and classes with their values, to be watched apart."""
        taken = [(x, before[0]) for x, before in self._saved if type(x) is Global]
        self._saved = [pair for pair in self._saved if type(pair[0]) is not Global]
        return taken

    def forget_changes(self, is_harmless: Callable[[str, object], bool]) -> None:
        """Stop watching the objects that have changed, if `is_harmless` for their name and them."""
        self._saved = [
            (x, before)
            for x, before in self._saved
            if _is_unchanged(x, before) or not is_harmless(self.reached[id(x)][1], x)
        ]

    def is_older(self, value: object) -> bool:
        return id(value) in self.reached and id(value) not in self._own

    def changed(self, *, is_quick: bool = False) -> tuple[str, object] | None:
        """The name through which a changed object is reached, and that object."""
        for value, before in self._saved:
            is_skipped = is_quick and type(value) is np.ndarray and value.size > _LARGE
            if not (is_skipped or _is_unchanged(value, before)):
                return self.reached[id(value)][1], value
        return None


def is_setter(fn: object) -> bool:
    is_method = not isinstance(getattr(fn, "__self__", None), ModuleType | None)
    if any(fn is x for x in (operator.setitem, operator.delitem, setattr, delattr)):
        return True
    return name_of(fn).startswith("Config.update" if is_method else _SETTERS)  # That is JAX's.


def _users_slots(kind: type) -> list[str]:
    return slots_of(kind) if hasattr(kind, "__slots__") and not is_installed(kind) else []


def read_cell(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return UNSET


def write_cell(cell: CellType, value: object) -> None:
    if value is UNSET:
        del cell.cell_contents
    else:
        cell.cell_contents = value


def _contents(value: Any) -> list[Any] | None:
    kind = type(value)
    if issubclass(kind, (*_SEQUENCES, set)):
        return list(value)
    if issubclass(kind, dict):
        return [*dict.keys(value), *dict.values(value)]
    if slots := _users_slots(kind):
        return [getattr(value, name, UNSET) for name in slots]
    if kind is np.ndarray and value.flags.writeable and not value.dtype.hasobject:
        return [arrays.fingerprint(value)]
    if kind is Global:
        return [value.get()]
    if kind is FunctionType and not is_trusted(value):
        return [value.__code__, value.__defaults__]
    return [read_cell(value)] if kind is CellType else None


def _is_unchanged(value: object, before: list[object]) -> bool:
    now = _contents(value) or []
    if type(value) is np.ndarray:
        return now == before
    return len(now) == len(before) and all(map(operator.is_, now, before))


def _beyond(name: str, value: Any) -> Iterator[tuple[str, object]]:
    """What else a value leads to."""
    kind = type(value)
    if issubclass(kind, NumberProxy):
        return
    if kind is Either or issubclass(kind, tuple):
        yield from ((name, item) for item in (options_of(value) if kind is Either else value))
    elif kind is MethodType:
        yield from ((name, value.__self__), (name, value.__func__))
    elif kind is FunctionType:
        yield from _held_by(value)
    elif kind is type(len) and not isinstance(value.__self__, ModuleType):
        yield name, value.__self__
    elif issubclass(kind, type):
        yield name, value.__bases__
    elif issubclass(kind, functools.partial):
        yield name, (value.func, value.args, value.keywords)
    elif kind in (property, staticmethod, classmethod):
        yield name, value.fget if kind is property else value.__func__
    elif kind is weakref.ref:
        yield name, value()
    elif kind is ContextVar:
        yield name, value.get(None)
    elif kind is CACHED and not is_trusted(getattr(value.__wrapped__, "__globals__", {})):
        yield name, tuple(gc.get_referents(value))  # What it has returned, it returns again.
    elif issubclass(kind, _HOLDERS) or owner_of(kind) is not Owner.PLATFORM:
        yield from ((name, getattr(value, "__dict__", None)), (name, kind))


def _held_by(fn: FunctionType) -> Iterator[tuple[str, object]]:
    code, scope = fn.__code__, fn.__globals__
    if is_own_file(code.co_filename) or is_trusted(fn):
        yield fn.__name__, vars(fn).get("__wrapped__")
        return
    yield from zip(code.co_freevars, fn.__closure__ or (), strict=True)
    yield fn.__name__, (fn.__defaults__, fn.__kwdefaults__, vars(fn))
    yield from ((name, Global(scope, name)) for name in bytecode.names(code).globals)
