"""Notices changes to Python's objects. A traced step runs once, however often the real one does."""

import functools
import operator
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from types import CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, TypeAlias

import numpy as np

from xpcompile._control.rewriting.either import UNSET, Either, options_of
from xpcompile._core import arrays, bytecode
from xpcompile._core.arguments import ATOMS, MAX_OBJECTS, too_many
from xpcompile._core.layouts import slots_of
from xpcompile._core.origin import name_of
from xpcompile._core.ownership import is_installed, is_own_file, is_trusted
from xpcompile._numbers.stand_ins import StandIn

#: By their ids: some objects, each with the name through which it was first reached.
Reached: TypeAlias = dict[int, tuple[object, str]]

#: A quick look for changes passes over arrays with more elements.
_LARGE = 4096
_SEQUENCES = (list, deque, bytearray)
#: How the names of the functions start by which libraries change their settings.
_SETTERS = ("set_", "seterr", "setswitch", "seed", "manual_seed", "use_")


def reachable(variables: Mapping[str, object], own: Iterable[CellType] = ()) -> Reached:
    """All that some variables lead to. The cells in `own` are there too, but are not followed."""
    reached: Reached = {id(x): (x, "") for x in own}
    todo = deque(variables.items())
    while todo:
        name, value = todo.popleft()
        if type(value) in ATOMS or id(value) in reached:
            continue
        if len(reached) > MAX_OBJECTS:
            raise too_many()
        reached[id(value)] = value, name
        if type(value) is not np.ndarray:  # Its contents are a fingerprint.
            todo += ((name, item) for item in _contents(value) or ())
            todo += _beyond(name, value)
    return reached


class Snapshot:
    """The contents of what is `reachable`."""

    def __init__(self, variables: Mapping[str, object], own: Collection[CellType] = ()) -> None:
        self.reached, self._own = reachable(variables, own), set(map(id, own))
        objects = (x for key, (x, _) in self.reached.items() if key not in self._own)
        self._saved: list[tuple[Any, list[object]]] = [
            (x, contents) for x in objects if (contents := _contents(x)) is not None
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


class _Global:
    """One variable of a module."""

    def __init__(self, scope: dict[str, object], name: str) -> None:
        self.scope, self.name = scope, name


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
    if kind is _Global:
        return [value.scope.get(value.name, UNSET)]
    return [read_cell(value)] if kind is CellType else None


def _is_unchanged(value: object, before: list[object]) -> bool:
    now = _contents(value) or []
    if type(value) is np.ndarray:
        return now == before
    return len(now) == len(before) and all(map(operator.is_, now, before))


def _beyond(name: str, value: Any) -> Iterator[tuple[str, object]]:
    """What else a value leads to."""
    kind = type(value)
    if issubclass(kind, StandIn):
        return
    if kind is Either or issubclass(kind, tuple):
        yield from ((name, item) for item in (options_of(value) if kind is Either else value))
    elif kind is MethodType:
        yield from ((name, value.__self__), (name, value.__func__))
    elif kind is FunctionType:
        yield from _held_by(value)
    elif kind is type(len) and not isinstance(value.__self__, ModuleType):
        yield name, value.__self__
    elif kind is ModuleType:
        yield name, None if is_trusted(value) else _public(vars(value))
    elif issubclass(kind, type):
        yield name, None if is_installed(value) else _public(vars(value))
    elif kind is SimpleNamespace or not is_installed(kind):
        yield from ((name, getattr(value, "__dict__", None)), (name, kind))
    elif issubclass(kind, functools.partial):
        yield name, (value.func, value.args, value.keywords)


def _public(scope: Mapping[str, object]) -> tuple[object, ...]:
    return tuple(x for name, x in scope.items() if not name.startswith("__"))


def _held_by(fn: FunctionType) -> Iterator[tuple[str, object]]:
    code, scope = fn.__code__, fn.__globals__
    if is_own_file(code.co_filename) or is_trusted(fn):
        yield fn.__name__, vars(fn).get("__wrapped__")
        return
    yield from zip(code.co_freevars, fn.__closure__ or (), strict=True)
    yield fn.__name__, (fn.__defaults__, fn.__kwdefaults__, vars(fn))
    names = bytecode.names(code)
    for name in names.globals:
        yield name, _Global(scope, name) if name in names.assigned else scope.get(name)
