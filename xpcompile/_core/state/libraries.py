"""Guards the names that an installed library's code has read, since a patch may rebind them.

To walk all that a library can reach would make each warm call slow. Its functions, classes and
constants are compared by identity instead, and a container of those is compared with a copy.
"""

import enum
import gc
import logging
import operator
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from types import BuiltinFunctionType, CodeType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any, TypeAlias

import numpy as np

from xpcompile._core.function.arguments import ATOMS
from xpcompile._core.ir import expressions as ex
from xpcompile._core.ir.guards import Guard, LibraryGuard
from xpcompile._core.state.facts import is_cached_setting
from xpcompile._core.state.kinds import CACHED, is_sealed, is_written_in_c, torch_classes
from xpcompile._core.util.ownership import Owner, owner_of

Scope: TypeAlias = Mapping[str, object]
#: Maps the id of a module's globals to those globals, and the names in its code that has run.
NamesRead: TypeAlias = dict[int, tuple[Scope, set[str]]]

_FIELD_OF_TUPLE = type(vars(LibraryGuard)["guard"])
_FIXED = (
    *(*ATOMS, ModuleType, type, FunctionType, BuiltinFunctionType, CACHED, frozenset, property),
    *(staticmethod, classmethod, np.ufunc, np.generic, np.dtype, logging.Logger, enum.Enum),
    *(MemberDescriptorType, type(np.sum), re.Pattern, _FIELD_OF_TUPLE),
)


class LibraryNames:
    """Collects the names that installed code has read, and makes guards for their values.

    A value that may change inside is passed on to `walk`, as its scope, name and label.
    """

    def __init__(self, walk: Callable[[Scope, str, str], None]) -> None:
        self._walk = walk
        self.read: NamesRead = {}
        #: Maps the id of a scope to its label, the scope itself, and the values to guard in it.
        self._guarded: dict[int, tuple[str, Scope, dict[str, object]]] = {}
        self._classes: dict[int, type] = {}
        #: The dicts, sets and lists whose items all pass `is_fixed`, by id and with their labels.
        self._tables: dict[int, tuple[str, Any]] = {}
        #: Likewise, the instances whose attributes are guarded, and the cached getters of settings.
        self._instances: dict[int, tuple[str, Any]] = {}
        self._getters: dict[int, tuple[str, Any]] = {}

    def note(self, code: CodeType, scope: Scope) -> None:
        """Note the names in a function that is starting to run with the globals `scope`."""
        names = self.read.setdefault(id(scope), (scope, set()))[1]
        names.update(code.co_names)
        if "getattr" in code.co_names:
            names.update(x for x in code.co_consts if type(x) is str and x.isidentifier())
        if "." in code.co_qualname and "<" not in code.co_qualname:  # It is a method.
            names.update(code.co_qualname.split("."))

    def add(self, scope: Scope, names: set[str]) -> None:
        """Guard those of `names` that exist in `scope`."""
        self._add(str(scope.get("__name__", "a class")), scope, names)

    def finish(self, classes: Iterable[type], attributes: Collection[str]) -> list[LibraryGuard]:
        """Return the guards for all the names that have been read.

        `classes` are those that the user's code can reach, and `attributes` are the names in it.
        """
        for scope, names in self.read.values():
            self._add_module(scope, names, set())
        named = set(attributes).union(*(names for _, names in self.read.values()))
        guards, instances = [], list(self._instances.values())
        for label, instance in instances:
            self._add(label, vars(instance), named)
            guards.append(_same_size(label, vars(instance)))
        reached = *self._classes.values(), *classes, *(type(x) for _, x in instances)
        for cls in {id(x): x for kind in reached for x in kind.__mro__}.values():
            if owner_of(cls) is Owner.INSTALLED and not is_written_in_c(cls):
                self._add(cls.__name__, vars(cls), named)
                if len(cls.__mro__) > 2:  # A patch may hide what it inherits.
                    guards.append(_same_size(cls.__name__, vars(cls)))
        for label, getter in self._getters.values():
            guards.append(LibraryGuard(Guard(label, (ex.equal(ex.call(getter), getter()),)), None))
        for label, scope, values in self._guarded.values():
            if values:
                keys = [*values, *values][: max(len(values), 2)]  # One key would give no tuple.
                found = ex.call(operator.itemgetter(*keys), scope)
                same = ex.equal(found, tuple(map(values.get, keys)))
                guards.append(LibraryGuard(Guard(label, (same,)), _as_dict(scope)))
        for label, table in self._tables.values():
            same = ex.equal(ex.Constant(table), table.copy())
            guards.append(
                LibraryGuard(Guard(label, (same,)), table if type(table) is dict else None)
            )
        return guards

    def _add_module(self, scope: Scope, names: set[str], seen: set[int]) -> None:
        seen.add(id(scope))
        self.add(scope, names)
        for value in map(scope.get, names):
            if isinstance(value, type):
                self._classes[id(value)] = value
            elif type(value) is ModuleType and not (id(vars(value)) in seen or _is_platform(value)):
                self._add_module(vars(value), names, seen)

    def _add(self, label: str, scope: Scope, names: set[str]) -> None:
        values = self._guarded.setdefault(id(scope), (label, scope, {}))[2]
        for name in sorted(names & scope.keys()):
            value = scope[name]
            if name.startswith("__") and type(value) is not FunctionType:
                continue
            if _is_table(value):
                values[name], self._tables[id(value)] = value, (f"{label}.{name}", value)
            elif not is_fixed(value):
                self._walk(scope, name, f"{label}.{name}")
            elif not _is_platform(value):
                values[name] = value
                if _is_installed_instance(value):
                    self._instances[id(value)] = f"{label}.{name}", value
                elif type(value) is CACHED and is_cached_setting(value):
                    self._getters[id(value)] = f"{label}.{name}", value


def _same_size(label: str, scope: Scope) -> LibraryGuard:
    return LibraryGuard(Guard(label, (ex.equal(ex.call(len, scope), len(scope)),)), _as_dict(scope))


def _as_dict(scope: Scope) -> dict[Any, Any]:
    """Return the dict behind a scope. A class shows its own only through a mapping proxy."""
    return scope if isinstance(scope, dict) else gc.get_referents(scope)[0]


def _is_table(value: Any) -> bool:
    """Return whether `value` is a dict, set or list with items, all of which pass `is_fixed`."""
    if type(value) not in (dict, set, list) or not value:
        return False
    return all(map(is_fixed, value.items() if type(value) is dict else value))


def _is_platform(value: object) -> bool:
    return isinstance(value, (ModuleType, type)) and owner_of(value) is Owner.PLATFORM


def is_fixed(value: object) -> bool:
    """Return whether one of a library's globals is guarded by its identity alone."""
    kind = type(value)
    if kind is tuple:
        return all(map(is_fixed, value))  # type: ignore[call-overload]
    is_listed = issubclass(kind, (*_FIXED, *torch_classes("dtype"))) or kind is object
    return is_listed or is_sealed(kind) or _is_installed_instance(value)


def _is_installed_instance(value: object) -> bool:
    """Return whether `value` is a callable or empty instance of an installed Python class.

    The attributes of such an object are guarded like those of a module.
    """
    kind = type(value)
    if owner_of(kind) is not Owner.INSTALLED or is_written_in_c(kind):
        return False
    attributes = getattr(value, "__dict__", None)
    return type(attributes) is dict and (callable(value) or not attributes)
