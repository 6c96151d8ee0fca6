"""Checks the objects that Dynamo has used, and adds the guards that it leaves out.

Only the kinds of object that are known to be guarded in full pass. For any other, the call runs
plain.
"""

import enum
import functools
import inspect
import itertools
import os
import re
import sys
import threading
import types
import typing
from collections import OrderedDict, defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from types import CodeType, FunctionType, ModuleType

import torch

from xpcompile._core.function.arguments import ATOMS
from xpcompile._core.ir import expressions as ex
from xpcompile._core.ir.guards import Guard
from xpcompile._core.state import absence, kinds
from xpcompile._core.state.facts import is_instance
from xpcompile._core.state.kinds import CACHED, PROXY, bases_in_c
from xpcompile._core.util import bytecode, compat
from xpcompile._core.util.errors import Failure
from xpcompile._core.util.ownership import (
    Owner,
    is_installed,
    is_library,
    is_trusted,
    library_in,
    owner_of,
    with_nested,
)

#: The classes with fields in C of which Dynamo guards all that can be read.
_GUARDED = {
    *(tuple, list, dict, OrderedDict, defaultdict, deque, set, frozenset, range, slice),
    *(type, ModuleType, FunctionType, types.MethodType, CodeType, types.CellType, CACHED),
    *(types.SimpleNamespace, types.MappingProxyType, types.GenericAlias, types.UnionType),
    *(functools.partial, property, staticmethod, classmethod, super, threading.local),
    *(typing.TypeVar, typing.ParamSpec),
}
#: The names whose values Dynamo takes as it traces, and does not check again.
_UNGUARDED_NAMES = kinds.UNGUARDABLE | set(
    "_base _version data_ptr getLevelName grad_fn is_leaf retains_grad storage_offset".split()
)


_ARGUMENT = re.compile(r"L\['args'\]\[(\d+)\]")


class Audit:
    """The guards that one of Dynamo's traces lacks. Raises a `Failure` if none can mend it.

    `values` are what Dynamo's guards look at, by its expression for each, and `codes` the functions
    that it has traced. `parameters` are the names of the positional arguments.
    """

    def __init__(
        self,
        values: Mapping[str, object],
        codes: Collection[CodeType],
        parameters: Sequence[str],
    ) -> None:
        self._values, self._parameters = dict(values), parameters
        self._codes = [code for code in codes if not is_installed(code)]
        for text, value in values.items():
            _require_understood(value, self._variable(text))
        scopes = {x: self._globals_of(x) for x in self._codes if not is_trusted(x)}
        for code in scopes:
            if names := _UNGUARDED_NAMES.intersection(code.co_names):
                raise Failure(f"it uses {min(names)}, which Dynamo does not guard")
            if bytecode.makes_set(code):
                raise Failure("it makes a set, whose order Dynamo does not follow")
            self._require_current(set(absence.imported_by(code, scopes[code])))
        #: The guards to check besides Dynamo's own.
        self.guards = [*self._special_floats(), *self._methods(set(codes)), *self._orders()]
        self.guards += self._class_constants()
        self.guards += [*absence.of_globals(scopes), *self._absences(codes), *self._distinctness()]
        if any(isinstance(value, torch.nn.Module) for value in self._values.values()):
            sizes = tuple(
                ex.equal(ex.call(len, hooks), len(hooks)) for hooks in compat.global_hooks()
            )
            self.guards.append(Guard("torch's global hooks", sizes))
        known = {x for c in self._codes for x in (*c.co_names, *c.co_freevars, *c.co_varnames)}
        data = [x for x, v in self._values.items() if not (callable(v) or type(v) is ModuleType)]
        #: The user's variables that the graph depends on.
        self.labels = [name for name in dict.fromkeys(map(self._variable, data)) if name in known]
        self._values.clear()

    def _globals_of(self, code: CodeType) -> dict[str, object]:
        functions = (x for x in self._values.values() if type(x) is FunctionType)
        homes = [fn.__globals__ for fn in functions if code in with_nested(fn.__code__)]
        modules = (vars(x) for x in list(sys.modules.values()) if isinstance(x, ModuleType))
        in_file = (scope for scope in modules if scope.get("__file__") == code.co_filename)
        return next(itertools.chain(homes, in_file), {})

    def _require_current(self, imported: set[str]) -> None:
        """Raise a `Failure` if a module has been replaced. Dynamo keeps the first for good."""
        for value in self._values.values():
            name = value.__name__ if type(value) is ModuleType else None
            if name in imported and sys.modules.get(name) is not value:
                raise Failure(f"the module {name} has been replaced")

    def _orders(self) -> Iterator[Guard]:
        """Guard the order and types of keys. Dynamo misses ``move_to_end``, and takes 1.0 for 1."""
        for text, value in self._values.items():
            if isinstance(value, (dict, set, frozenset)) and {int, float, bool} & {
                *map(type, value)
            }:
                kinds_of_keys = ex.call(_kinds_of, _source(text))
                yield Guard(self._variable(text), (ex.equal(kinds_of_keys, _kinds_of(value)),))
            if isinstance(value, OrderedDict) and len(value) > 1:
                yield self._same_keys(text, _source(text), value)

    def _distinctness(self) -> Iterator[Guard]:
        """Guard that distinct objects stay distinct, which Dynamo takes for granted."""
        alike: dict[type, dict[int, str]] = defaultdict(dict)
        for text, value in self._values.items():
            is_own = is_instance(value) and not is_installed(type(value))
            if is_own or (type(value) in (list, dict) and _ARGUMENT.fullmatch(text)):
                alike[type(value)].setdefault(id(value), text)
        for texts in (group.values() for group in alike.values() if len(group) > 1):
            yield Guard("which objects are the same", (ex.distinct([*map(_source, texts)]),))

    def _absences(self, codes: Collection[CodeType]) -> Iterator[Guard]:
        """Guard that missing names and keys stay missing. Dynamo guards no failed lookup."""
        asking = [x for x in codes if _asks_for_absence(x)]
        if not asking:
            return
        named = {name for code in asking for name in bytecode.names(code).attributes}
        owners: dict[int, ModuleType | type] = {}
        for text, value in self._values.items():
            if isinstance(value, (ModuleType, type)):
                bases = value.__mro__ if isinstance(value, type) else [value]
                owners |= {id(x): x for x in bases}
            elif isinstance(value, dict) and "__spec__" not in value:
                yield self._same_keys(text, _source(text), value)
            elif type(value) is FunctionType and not is_installed(value):
                yield from absence.of_object(_source(text), value, named)
            elif is_instance(value):
                owners |= {id(x): x for x in type(value).__mro__}
                yield self._same_keys(text, ex.attribute(_source(text), "__dict__"), vars(value))
        yield from absence.of_attributes(owners.values(), named)

    def _same_keys(self, text: str, source: ex.Expression, mapping: Iterable[object]) -> Guard:
        return Guard(self._variable(text), (ex.equal(ex.call(list, source), list(mapping)),))

    def _special_floats(self) -> Iterator[Guard]:
        """Guard that floats stay finite, as Dynamo assumes, and that zeros keep their signs.

        Dynamo compares floats with ``==``, which takes -0.0 for 0.0.
        """
        for text, value in self._values.items():
            if (number := compat.as_float_source(text)) is not None:
                size, limit = ex.call(abs, _source(number)), ex.Constant(sys.float_info.max)
                yield Guard(self._variable(text), (ex.operation("{} < {}", size, limit),))
            for part in {float: ("real",), complex: ("real", "imag")}.get(type(value), ()):
                if getattr(value, part) == 0:
                    fetched = ex.attribute(_source(text), part)
                    condition = ex.call(_is_no_other_zero, fetched, repr(getattr(value, part)))
                    yield Guard(self._variable(text), (condition,))

    def _methods(self, traced: set[CodeType]) -> Iterator[Guard]:
        """Guard the traced methods. Dynamo takes them for granted, and skips their wrappers."""
        owners = {x if isinstance(x, type) else type(x): text for text, x in self._values.items()}
        for owner, text in owners.items():
            is_class = self._values[text] is owner
            mro = ex.attribute(_source(text if is_class else f"{text}.__class__"), "__mro__")
            for i, cls in enumerate(owner.__mro__):
                members = () if owner_of(cls) is Owner.PLATFORM else vars(cls).items()
                for name, member in members:
                    if getattr(getattr(member, "__func__", member), "__code__", None) in traced:
                        _require_understood(member, name)
                        for j, nearer in enumerate(owner.__mro__[: i + 1]):
                            found = ex.method(
                                ex.attribute(ex.item(mro, j), "__dict__"), "get", name
                            )
                            condition = ex.same(found, vars(nearer).get(name))
                            yield Guard(f"{owner.__name__}.{name}", (condition,))

    def _class_constants(self) -> Iterator[Guard]:
        """Guard the numbers, strings and tuples that are read from a class. torch 2.11 does not."""
        named = {name for code in self._codes for name in bytecode.names(code).attributes}
        for text, cls in self._values.items():
            if isinstance(cls, type) and not is_installed(cls):
                guarded = {_last_name(other) for other in self._values if text in other}
                for name in sorted(named - guarded):
                    value = inspect.getattr_static(cls, name, self)
                    if type(value) in (*ATOMS, tuple) and not name.startswith("__"):
                        found = ex.call(getattr, _source(text), name)
                        is_same = ex.same(found, ex.item([value], 0))  # A literal would be a copy.
                        yield Guard(f"{cls.__name__}.{name}", (is_same,))

    def _variable(self, text: str) -> str:
        """Return the name that the function's own code has for the value of a source."""
        if position := _ARGUMENT.fullmatch(text):
            return [*self._parameters[int(position[1]) :], f"args[{position[1]}]"][0]
        cell = re.fullmatch(r"(.*)\.__closure__\[(\d+)\]\.cell_contents", text)
        if cell and isinstance(fn := self._values.get(cell[1]), FunctionType):
            return fn.__code__.co_freevars[int(cell[2])]
        return _last_name(text)


def _source(text: str) -> ex.Expression:
    return ex.Source(text, helpers=compat.guard_helpers())


def _is_no_other_zero(number: float, zero: str) -> bool:
    return number != 0 or repr(number) == zero


def _kinds_of(items: Iterable[object]) -> list[type]:
    return list(map(type, items))


def _last_name(text: str) -> str:
    return str(re.findall(r"\w+", text)[-1])


def _asks_for_absence(code: CodeType) -> bool:
    """Return whether code of the user's, or of Python's containers, may catch a failed lookup."""
    if not absence.is_asked_by(code):
        return False
    is_pythons = library_in(code.co_filename) in ("builtins", "collections", "contextlib")
    return is_pythons or not is_installed(code)


def _is_guarded(value: object) -> bool:
    """Return whether Dynamo is known to guard all that can be read of a value."""
    kind = type(value)
    if kind in ATOMS or isinstance(value, (torch.Tensor, enum.Enum, type)):
        return True
    if isinstance(value, (dict, set, frozenset)) and any(map(_goes_by_identity, value)):
        return False
    if kind is deque:
        return value.maxlen is None  # type: ignore[attr-defined]
    if bases_in_c(kind) <= _GUARDED or kind.__module__.partition(".")[0] == "torch":
        return True
    return inspect.isdatadescriptor(value) or (
        callable(value)
        and hasattr(value, "__name__")
        and (kinds.is_pure(value) or compat.belongs_to_transforms(value))
    )


def _goes_by_identity(key: object) -> bool:
    """Return whether a key is hashed by its identity.

    Dynamo assumes that such a key always finds the entry that it has found once.
    """
    if isinstance(key, tuple):
        return any(map(_goes_by_identity, key))
    is_instances = is_instance(key) and not isinstance(key, enum.Enum)
    return isinstance(key, (torch.Tensor, torch.nn.Module)) or (
        is_instances and type(key).__module__.partition(".")[0] != "torch"
    )


def _require_understood(value: object, label: str) -> None:
    if issubclass(type(value), PROXY):  # Dynamo leaves out a wrapper, and traces what is inside.
        raise Failure("it calls a wrapt wrapper")
    if not _is_guarded(value):
        raise Failure(f"it uses {label}, a {type(value).__name__} that Dynamo does not guard")
    if type(value) is CACHED and not _may_skip_cache(value.__wrapped__):
        raise Failure("it calls a function with a cache")
    if value is os.environ or value is os.getenv:  # A variable that is not set gets no guard.
        raise Failure("it reads an environment variable")


def _may_skip_cache(fn: object) -> bool:
    """Return whether running a function can be trusted to give what its cache holds."""
    if type(fn) is not FunctionType:
        return False
    if any("rand" in name for name in fn.__code__.co_names):
        return str(fn.__module__).startswith("torch.")  # It lists functions, and calls none.
    # Array API code caches what it has found out about a class or a namespace.
    is_about_class = fn.__code__.co_varnames[:1] == ("cls",) and "." not in fn.__qualname__
    is_lookup = is_about_class or "array_api_" in str(fn.__module__)
    return is_installed(fn) or (is_lookup and is_library(fn))
