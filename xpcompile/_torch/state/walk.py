"""The Python state that a call can reach, as facts that can be checked, compared and restored.

From the function and its arguments, the walk follows containers, attributes, closures, and the
globals that code names. The functions and classes of an installed package end it. Those of a
library that is not installed are followed as they run, since far more of it can be reached.
"""

import contextvars
import enum
import functools
import gc
import io
import itertools
import logging
import marshal
import math
import os
import pickle
import sys
import types
import weakref
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any, TypeAlias

import numpy as np
import torch

from xpcompile._core import bytecode, origin
from xpcompile._core.arguments import ATOMS
from xpcompile._core.budget import Meter
from xpcompile._core.engine import Engine
from xpcompile._core.errors import Obstacle
from xpcompile._core.job import Shared
from xpcompile._core.origin import is_installed, is_installed_module, is_library, is_library_module
from xpcompile._torch.ir import expressions as ex
from xpcompile._torch.ir.guards import Guard
from xpcompile._torch.state.facts import ABSENT, CACHED, GENERATORS, PROXY, Fact, Slot, contents

Conditions: TypeAlias = tuple[ex.Expression, ...]

_MAX_FACTS = 50_000
_MAX_DEPTH = 100
#: For the `Meter`. A NumPy array is copied a few times, to see whether the call changes it.
_PRICE_OF_FACT, _PRICE_OF_BYTE = 1e-4, 2e-9

_DATA = (*ATOMS, tuple, list, dict, set, np.ndarray, torch.Tensor)
_BY_VALUE = (str, bytes, int, range, frozenset, np.dtype, torch.device, torch.Size)
_BY_IDENTITY = (enum.Enum, logging.Logger, io.IOBase, Engine, np.ufunc, type(os.environ), CodeType)


def is_bound_builtin(value: object) -> bool:
    """Whether `value` is a method written in C with its instance, such as ``seen.append``."""
    return type(value) is types.BuiltinMethodType and hasattr(type(value.__self__), value.__name__)


def is_fixed_function(fn: FunctionType) -> bool:
    """Whether `fn` is an installed package's own, rather than one that it made around something."""
    return (
        is_installed(fn.__globals__)
        and is_installed_module(fn.__module__)
        and ("<locals>" not in fn.__qualname__ or not fn.__closure__)
    )


def slots_of(cls: type) -> list[str]:
    classes = [base for base in cls.__mro__ if "__slots__" in vars(base)]
    members = [pair for base in classes for pair in vars(base).items()]
    return [name for name, member in members if type(member) is types.MemberDescriptorType]


class State:
    """`follows_libraries` is for code that will not be seen running.

    The walk raises `OutOfTime` when `meter` does.
    """

    def __init__(self, *, follows_libraries: bool = False, meter: Meter | None = None) -> None:
        self.meter = meter or Meter()
        self._follows_libraries = follows_libraries
        self.facts: list[Fact] = []
        #: The globals and enclosing variables that the reachable code assigns.
        self.assigned: set[str] = set()
        self._by_id: dict[int, Fact] = {}
        self._names = (f"v{i}" for i in itertools.count(1))
        self._depth = 0
        self._codes: set[CodeType] = set()
        #: The functions of libraries that have been reached, but have not run.
        self._deferred: set[CodeType] = set()
        # An attribute of a module or class is followed if any of the code spells its name.
        self._attributes: set[str] = set()
        #: Whether any code looks up attributes by a computed name, and whether the user's does.
        self._computes_names = self._user_computes_names = False
        self._namespaces: dict[int, tuple[ModuleType | type, set[str]]] = {}
        self._globals: set[tuple[int, str]] = set()

    def add(self, source: ex.Expression, value: object, label: str) -> None:
        self._visit(Fact(next(self._names), source, label, value))
        self._follow_attributes()

    def add_function(self, fn: object) -> None:
        self.add(ex.Constant(fn), fn, "")

    def enter(self, frame: FrameType) -> None:
        """Take in a function that is starting to run and is not installed, unless it is known."""
        code, scope = frame.f_code, frame.f_globals
        if code not in self._codes:
            self._attributes.add(code.co_name)
            self._follow_attributes()
        if code in self._codes:
            return
        self._codes.add(code)
        if set(code.co_freevars) - {"__class__"} and code not in self._deferred:
            for fn in gc.get_referrers(code):
                if type(fn) is FunctionType:
                    self.add_function(fn)
        module = sys.modules.get(scope.get("__name__", ""))
        if code in self._deferred or getattr(module, "__dict__", None) is scope:
            self._code(code, scope)
            self._follow_attributes()

    def guards(self) -> tuple[Guard, ...]:
        """The facts, and the size of each class and module, so that a new attribute shows."""
        owners = [owner for owner, _ in self._namespaces.values()]
        sizes = [
            Guard(owner.__name__, (ex.equal(ex.call(len, vars(owner)), len(vars(owner))),))
            for owner in owners
            if isinstance(owner, type) or not is_installed(vars(owner))
        ]
        return (*(fact.guard() for fact in self.facts), *sizes)

    def labels(self) -> list[str]:
        """What the user calls the things that are guarded, without all that is inside them."""
        shallow = (x for x in self.facts if x.label and x.name.count("_") < 2)
        return list(dict.fromkeys(fact.label.rstrip(".") for fact in shallow))

    def tensors(self) -> dict[str, torch.Tensor]:
        return {x.name: x.value for x in self.facts if isinstance(x.value, torch.Tensor)}

    def fact_of(self, value: object) -> Fact | None:
        return self._by_id.get(id(value))

    def can_change(self, value: object) -> bool:
        constant = tuple, FunctionType, MethodType, types.BuiltinMethodType
        return id(value) in self._by_id and not isinstance(value, constant)

    def changes(self) -> list[Fact]:
        return [fact for fact in self.facts if fact.is_rebound() or fact.is_modified()]

    def forget(self, fact: Fact, rebound: bool) -> None:
        """Stop guarding the contents of a fact's value, or if `rebound`, the value altogether."""
        inside = fact.name + "_"
        if rebound or not isinstance(fact.value, dict):
            self.facts = [other for other in self.facts if not other.name.startswith(inside)]
        if rebound:
            self.facts = [other for other in self.facts if other is not fact]
        fact.conditions, fact.contents = (_same_type(fact),), None
        kept = set(map(id, self.facts))
        self._by_id = {key: other for key, other in self._by_id.items() if id(other) in kept}

    # Values

    def _child(
        self, fact: Fact, source: ex.Expression, value: object, label: str, slot: Slot | None = None
    ) -> None:
        fact.children += 1
        name = f"{fact.name}_{fact.children}"
        self._visit(Fact(name, source, label, value, slot, fact.of_library))

    def _attribute(self, parent: Fact, name: str, label: str | None = None) -> None:
        value = getattr(parent.value, name)
        self._child(parent, ex.attribute(parent.variable, name), value, label or parent.label)

    def _visit(self, fact: Fact) -> None:
        if len(self.facts) > _MAX_FACTS or self._depth > _MAX_DEPTH:
            cause = "it can reach more Python objects than can be guarded"
            raise Obstacle(cause, "Pass the function only what it needs.")
        copying = fact.value.nbytes * _PRICE_OF_BYTE if type(fact.value) is np.ndarray else 0.0
        self.meter.require(copying)
        self.meter.charge(_PRICE_OF_FACT + copying)
        self.facts.append(fact)
        if earlier := self.fact_of(fact.value):
            fact.conditions = (ex.same(fact.variable, earlier.variable),)
            return
        self._depth += 1
        fact.conditions = self._leaf(fact) or self._open(fact)
        self._depth -= 1

    def _leaf(self, fact: Fact) -> Conditions:
        """The conditions for a value that is not looked into, or none for one that is."""
        variable, value = fact.variable, fact.value
        kind = type(value)
        if issubclass(kind, PROXY):
            return ()
        if value is None or kind is bool:
            return (ex.same(variable, value),)
        if kind is float and value == value:
            sign = ex.equal(ex.call(math.copysign, 1, variable), math.copysign(1, value))
            return (_same_type(fact), ex.equal(variable, value), *([] if value else [sign]))
        if isinstance(value, (float, complex, np.generic, slice)):
            return _same_type(fact), ex.equal(ex.call(repr, variable), repr(value))
        if isinstance(value, _BY_VALUE) and not isinstance(value, _BY_IDENTITY):
            return _same_type(fact), ex.equal(variable, value)
        if isinstance(value, (ModuleType, type)):
            self._namespace(value)
        is_fixed = (
            isinstance(value, (*_BY_IDENTITY, ModuleType, type))
            or value is sys.modules
            or kind is Shared
            or (kind is FunctionType and is_fixed_function(value))
            or kind is type(np.sum)
        )
        return _same_object(fact) if is_fixed else ()

    def _open(self, fact: Fact) -> Conditions:
        """Visit what a value holds, and return the conditions for the value itself."""
        value = fact.value
        kind = type(value)
        if kind is not tuple or value:
            self._by_id[id(value)] = fact
        if issubclass(kind, PROXY):
            for part in ("__wrapped__", "_self_wrapper", "_self_instance"):
                if hasattr(value, part):
                    self._attribute(fact, part)
            return (_same_type(fact),)
        if isinstance(value, torch.Tensor):
            return ()  # All tensors are checked at once.
        if kind is FunctionType:
            return self._function(fact)
        fact.contents = contents(value)
        if isinstance(value, (np.ndarray, bytearray)):
            return _same_type(fact), ex.equal(ex.call(contents, fact.variable), fact.contents)
        if isinstance(value, GENERATORS):
            return (_same_type(fact),)
        conditions = (_same_type(fact), *self._parts(fact))
        return conditions if len(conditions) > 1 or fact.children else self._opaque(fact)

    def _parts(self, fact: Fact) -> Iterator[ex.Expression]:
        """Visit the items and attributes of a value, and yield the conditions for its shape."""
        variable, value, label = fact.variable, fact.value, fact.label
        if isinstance(value, (tuple, list, deque)):
            if len(value) > 16 and type(value) in (tuple, list) and {*map(type, value)} <= ATOMS:
                yield ex.equal(ex.call(_dump, variable), _dump(value))
                return
            yield ex.equal(ex.call(len, variable), len(value))
            for i, each in enumerate(value):
                self._child(fact, ex.item(variable, i), each, f"{label}[{i}]")
        elif isinstance(value, dict):
            yield ex.equal(ex.call(list, variable), list(value))
            for key, each in value.items():
                inner = f"{label}{key}" if label.endswith(".") else f"{label}[{key!r}]"
                self._child(fact, ex.item(variable, key), each, inner, Slot.item(value, key))
        elif isinstance(value, set):
            yield ex.equal(variable, set(value))
        elif isinstance(value, contextvars.ContextVar):
            self._child(fact, ex.method(variable, "get", None), value.get(None), label)
        elif isinstance(value, weakref.ref):
            self._child(fact, ex.call(variable), value(), label)
        elif is_bound_builtin(value):
            yield ex.equal(ex.attribute(variable, "__name__"), value.__name__)
            self._attribute(fact, "__self__")
        for part in _HIDDEN_PARTS.get(type(value), ()):
            self._attribute(fact, part)
        if type(value) in _HIDDEN_PARTS or type(value) in (tuple, list, dict):
            return
        self._namespace(type(value))
        attributes = getattr(value, "__dict__", None)
        if type(attributes) is dict and attributes is not value:
            self._attribute(fact, "__dict__", f"{label}.")
        for name in slots_of(type(value)):
            slot, source = Slot.attribute(value, name), ex.call(getattr, variable, name, ABSENT)
            self._child(fact, source, slot.get(), f"{label}.{name}", slot)

    def _opaque(self, fact: Fact) -> Conditions:
        """The conditions for an object written in C."""
        value = fact.value
        if hasattr(type(value), "__next__"):
            cause = f"it can advance the iterator {fact.label}"
            raise Obstacle(cause, "Pass it the next item instead.")
        if not callable(value) and type(value) is not object and type(value).__module__ != "torch":
            with suppress(pickle.PickleError, TypeError, AttributeError, ValueError, RuntimeError):
                return (ex.equal(ex.call(pickle.dumps, fact.variable), pickle.dumps(value)),)
        del self._by_id[id(value)]
        return _same_object(fact)

    # Code

    def _function(self, fact: Fact) -> Conditions:
        variable, fn = fact.variable, fact.value
        code, scope = fn.__code__, fn.__globals__
        same_code = ex.same(ex.attribute(variable, "__code__"), code)
        if origin.is_own_file(code.co_filename) and hasattr(fn, "__wrapped__"):
            self._attribute(fact, "__wrapped__")
            return (same_code,)
        is_checkout = not is_installed(scope) and is_library(scope)
        fact.of_library |= is_checkout and is_library_module(str(fn.__module__))
        for i, (name, cell) in enumerate(zip(code.co_freevars, fn.__closure__ or (), strict=True)):
            slot = Slot.attribute(cell, "cell_contents")
            if slot.get() is not ABSENT:
                self._by_id.setdefault(id(cell), fact)
                fetched = ex.item(ex.attribute(variable, "__closure__"), i)
                self._child(fact, ex.attribute(fetched, "cell_contents"), slot.get(), name, slot)
        if is_installed(scope):
            return (same_code,)
        for part in ("__defaults__", "__kwdefaults__"):
            if getattr(fn, part):
                self._attribute(fact, part, f"the defaults of {fn.__name__}")
        if any(not key.startswith("__") for key in vars(fn)):
            self._attribute(fact, "__dict__", f"{fn.__name__}.")
        if is_checkout and not self._follows_libraries:
            self._deferred.add(code)
        else:
            self._code(code, scope)
        return same_code, ex.same(ex.attribute(variable, "__globals__"), scope)

    def _code(self, code: CodeType, scope: dict[str, object]) -> None:
        self._codes.update(bytecode.with_nested(code))
        names = bytecode.names(code)
        self._attributes |= names.attributes
        self.assigned |= names.assigned
        of_library = is_library(scope)
        if not {"getattr", "vars", "attrgetter"}.isdisjoint(names.globals):
            self._computes_names = True
            self._user_computes_names |= not of_library
        for name in names.globals:
            if name in scope or name in names.assigned:
                self._global(scope, name, name, Slot.item(scope, name), of_library)
        for name in names.imports:
            relative = f"{scope.get('__package__')}.{name}".strip(".")
            for module in (name, name.partition(".")[0], relative):
                if module in sys.modules:
                    self._namespace(sys.modules[module])

    # Modules and classes

    def _global(
        self, scope: Mapping[str, object], name: str, label: str, slot: Slot, of_library: bool
    ) -> None:
        if (id(scope), name) not in self._globals:
            self._globals.add((id(scope), name))
            source = ex.method(scope, "get", name, ABSENT)
            self._visit(Fact(next(self._names), source, label, slot.get(), slot, of_library))

    def _namespace(self, owner: ModuleType | type) -> None:
        for namespace in owner.__mro__ if isinstance(owner, type) else [owner]:
            if not (isinstance(namespace, type) and is_installed_module(namespace.__module__)):
                self._namespaces.setdefault(id(namespace), (namespace, set()))

    def _wanted(self, owner: ModuleType | type) -> set[str]:
        scope: Mapping[str, object] = vars(owner)
        names = self._attributes & scope.keys()
        if not self._computes_names or (isinstance(owner, ModuleType) and is_installed(scope)):
            return names
        if _is_library(owner):  # Its functions and classes show when they run.
            return names | {n for n, x in scope.items() if type(x) in _DATA and n[:2] != "__"}
        return names | {n for n in scope if self._user_computes_names and n[:2] != "__"}

    def _follow_attributes(self) -> None:
        while todo := [
            (owner, done, sorted(names))
            for owner, done in self._namespaces.values()
            if (names := self._wanted(owner) - done)
        ]:
            for owner, done, ordered in todo:
                done.update(ordered)
                for name in ordered:
                    self._follow(owner, name)

    def _follow(self, owner: ModuleType | type, name: str) -> None:
        scope: Any = vars(owner)
        value, slot = scope[name], Slot.item(scope, name)
        if isinstance(owner, type):
            slot.set = Slot.attribute(owner, name).set
        elif is_installed(scope) and isinstance(value, ModuleType):
            return self._namespace(value)
        elif is_installed(scope) and (callable(value) or name.startswith("__")):
            return None
        self._global(scope, name, f"{owner.__name__}.{name}", slot, _is_library(owner))


def _is_library(owner: ModuleType | type) -> bool:
    if isinstance(owner, type):
        return is_library_module(owner.__module__)
    return is_library(vars(owner))


def _same_type(fact: Fact) -> ex.Expression:
    return ex.same(ex.call(type, fact.variable), type(fact.value))


def _same_object(fact: Fact) -> Conditions:
    """Guards must not keep the object alive, if that can be helped."""
    try:
        reference = weakref.ref(fact.value)
    except TypeError:
        return (ex.same(fact.variable, ex.Constant(fact.value)),)
    is_alive = ex.operation("{} is not {}", fact.variable, ex.Constant(None))
    return ex.same(fact.variable, ex.call(reference)), is_alive


def _dump(value: Any) -> bytes:
    return marshal.dumps(value, 2)  # Later versions depend on reference counts.


#: The parts of Python's own wrappers, which they keep outside any ``__dict__``.
_HIDDEN_PARTS: dict[type, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    CACHED: ("__wrapped__",),
}
