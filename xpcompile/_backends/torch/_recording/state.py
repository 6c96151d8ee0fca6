"""The Python state that a call can reach, as facts that can be checked, compared and restored.

From the function and its arguments, the walk follows containers, attributes, closures, and the
globals that the user's code names. An installed library's functions and classes end it.
"""

import contextvars
import enum
import functools
import gc
import io
import logging
import marshal
import math
import os
import pickle
import sys
import weakref
from collections import deque
from collections.abc import Iterator, Mapping
from types import (
    BuiltinMethodType,
    CodeType,
    FrameType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np
import torch
import wrapt

from .... import _bytecode
from ...._errors import Obstacle
from ...._origin import is_library_module, is_library_scope, is_own_file
from ...base import Engine
from .facts import ABSENT, ATOMS, GENERATORS, Fact, Slot, contents

PROXY: type = getattr(wrapt, "BaseObjectProxy", wrapt.ObjectProxy)
_MAX_FACTS = 50_000
_MAX_DEPTH = 100

_BY_VALUE = (str, bytes, int, range, frozenset, np.dtype, torch.device, torch.Size)
_BY_IDENTITY = (enum.Enum, logging.Logger, io.IOBase, Engine, np.ufunc, type(os.environ), CodeType)
_CACHED = type(functools.cache(int))


def is_bound_builtin(value: Any) -> bool:
    """Whether `value` is a method written in C with its instance, such as ``seen.append``."""
    return type(value) is BuiltinMethodType and hasattr(type(value.__self__), value.__name__)


def is_fixed_function(fn: FunctionType) -> bool:
    """Whether `fn` is a library's own function, rather than one that it made around something."""
    return (
        is_library_scope(fn.__globals__)
        and is_library_module(fn.__module__)
        and ("<locals>" not in fn.__qualname__ or not fn.__closure__)
    )


class State:
    def __init__(self) -> None:
        self.facts: list[Fact] = []
        #: What the sources and tests refer to.
        self.constants: dict[str, Any] = {"contents": contents, "copysign": math.copysign}
        #: The globals and enclosing variables that the user's reachable code assigns.
        self.assigned: set[str] = set()
        self._by_id: dict[int, Fact] = {}
        self._roots = self._depth = 0
        self._codes: set[CodeType] = set()
        # An attribute of a module or class is followed if any of the user's code spells its name.
        self._attributes: set[str] = set()
        self._names_computed = False
        #: The user's classes and modules, whose attributes are counted so that a new one shows.
        self.sizes: list[tuple[str, Mapping[str, Any]]] = []
        self._namespaces: dict[int, tuple[Any, set[str]]] = {}
        self._globals: set[tuple[int, str]] = set()

    def add(self, source: str, value: Any, label: str, slot: Slot | None = None) -> Fact:
        fact = self._root(source, value, label, slot)
        self._follow_attributes()
        return fact

    def add_function(self, fn: Any) -> None:
        self.add(self.constant(fn), fn, "")

    def enter(self, frame: FrameType) -> None:
        """Take in a function of the user's that is starting to run, if the walk has missed it."""
        code = frame.f_code
        if code not in self._codes:
            self._attributes.add(code.co_name)
            self._follow_attributes()
        if code in self._codes:
            return
        if set(code.co_freevars) - {"__class__"}:
            for fn in gc.get_referrers(code):
                if type(fn) is FunctionType:
                    self.add_function(fn)
        elif (
            getattr(sys.modules.get(frame.f_globals.get("__name__", "")), "__dict__", None)
            is frame.f_globals
        ):
            self._code(code, frame.f_globals)
            self._follow_attributes()

    def fact_of(self, value: Any) -> Fact | None:
        return self._by_id.get(id(value))

    def can_change(self, value: Any) -> bool:
        fact = self.fact_of(value)
        return fact is not None and not isinstance(
            value, (tuple, FunctionType, MethodType, BuiltinMethodType)
        )

    def changes(self) -> list[Fact]:
        return [fact for fact in self.facts if fact.is_rebound() or fact.is_modified()]

    def forget(self, fact: Fact, rebound: bool) -> None:
        """Stop guarding the contents of a fact's value, or if `rebound`, the value altogether."""
        inside = fact.name + "_"
        if rebound or not isinstance(fact.value, dict):
            self.facts = [other for other in self.facts if not other.name.startswith(inside)]
        if rebound:
            self.facts = [other for other in self.facts if other is not fact]
        fact.test, fact.contents = self._type_test(fact), None
        kept = set(map(id, self.facts))
        self._by_id = {key: other for key, other in self._by_id.items() if id(other) in kept}

    def constant(self, value: Any) -> str:
        name = f"c{len(self.constants)}"
        self.constants[name] = value
        return name

    def _root(self, source: str, value: Any, label: str, slot: Slot | None = None) -> Fact:
        self._roots += 1
        return self._visit(Fact(f"v{self._roots}", source, label, value, slot))

    def _child(
        self, parent: Fact, source: str, value: Any, label: str, slot: Slot | None = None
    ) -> Fact:
        parent.children += 1
        return self._visit(Fact(f"{parent.name}_{parent.children}", source, label, value, slot))

    def _attribute(self, parent: Fact, name: str, label: str | None = None) -> None:
        value = getattr(parent.value, name)
        self._child(parent, f"{parent.name}.{name}", value, label or parent.label)

    def _visit(self, fact: Fact) -> Fact:
        if len(self.facts) > _MAX_FACTS or self._depth > _MAX_DEPTH:
            raise Obstacle(
                "it can reach more Python objects than can be guarded",
                "Pass the function only what it needs.",
            )
        self.facts.append(fact)
        earlier = self._by_id.get(id(fact.value))
        if earlier is not None:
            fact.test = f"{fact.name} is {earlier.name}"
            return fact
        self._depth += 1
        try:
            fact.test = self._test_of_leaf(fact) or self._open(fact)
        finally:
            self._depth -= 1
        return fact

    def _type_test(self, fact: Fact) -> str:
        return f"type({fact.name}) is {self.constant(type(fact.value))}"

    def _identity_test(self, fact: Fact) -> str:
        try:
            return f"{fact.name} is {self.constant(weakref.ref(fact.value))}() is not None"
        except TypeError:
            return f"{fact.name} is {self.constant(fact.value)}"

    def _test_of_leaf(self, fact: Fact) -> str | None:
        name, value = fact.name, fact.value
        kind = type(value)
        if issubclass(kind, PROXY):
            return None
        if value is None or kind is bool:
            return f"{name} is {value}"
        if kind is float and value == value:
            sign = f" and copysign(1, {name}) == {math.copysign(1, value)}" * (value == 0)
            return f"type({name}) is float and {name} == {self.constant(value)}{sign}"
        if isinstance(value, (float, complex, np.generic, slice)):
            return f"{self._type_test(fact)} and repr({name}) == {repr(value)!r}"
        if isinstance(value, _BY_IDENTITY) or value is sys.modules:
            return self._identity_test(fact)
        if isinstance(value, _BY_VALUE):
            return f"{self._type_test(fact)} and {name} == {self.constant(value)}"
        if isinstance(value, (ModuleType, type)):
            self._namespace(value)
            return self._identity_test(fact)
        if kind is FunctionType and is_fixed_function(value):
            return self._identity_test(fact)
        return None

    def _open(self, fact: Fact) -> str:
        """Visit what a value holds, and return the test for the value itself."""
        name, value = fact.name, fact.value
        kind = type(value)
        if kind is not tuple or value:
            self._by_id[id(value)] = fact
        if issubclass(kind, PROXY):
            for attribute in ("__wrapped__", "_self_wrapper", "_self_instance"):
                if hasattr(value, attribute):
                    self._attribute(fact, attribute)
            return self._type_test(fact)
        if isinstance(value, torch.Tensor):
            return ""  # All tensors are checked at once.
        if kind is FunctionType:
            return self._function(fact)
        fact.contents = contents(value)
        if isinstance(value, (np.ndarray, bytearray)):
            return f"{self._type_test(fact)} and contents({name}) == {self.constant(fact.contents)}"
        if isinstance(value, GENERATORS):
            return self._type_test(fact)
        tests = [self._type_test(fact), *self._parts(fact)]
        if len(tests) == 1 and not fact.children:
            return self._opaque(fact)
        return " and ".join(filter(None, tests))

    def _parts(self, fact: Fact) -> Iterator[str]:
        """Visit the items and attributes of a value. Yields tests, at least one if it knows how."""
        name, value, label = fact.name, fact.value, fact.label
        if isinstance(value, (tuple, list, deque)):
            if len(value) > 16 and type(value) in (tuple, list) and {*map(type, value)} <= {*ATOMS}:
                yield f"{self.constant(_dump)}({name}) == {self.constant(_dump(value))}"
                return
            yield f"len({name}) == {len(value)}"
            for i, item in enumerate(value):
                self._child(fact, f"{name}[{i}]", item, f"{label}[{i}]")
        elif isinstance(value, dict):
            yield f"[*{name}] == {self.constant(list(value))}" if value else f"not {name}"
            for key, item in value.items():
                spelled = repr(key) if type(key) in (str, int) else self.constant(key)
                inner = f"{label}{key}" if label.endswith(".") else f"{label}[{key!r}]"
                self._child(fact, f"{name}[{spelled}]", item, inner, Slot.item(value, key))
        elif isinstance(value, set):
            yield f"{name} == {self.constant(set(value))}"
        elif isinstance(value, contextvars.ContextVar):
            self._child(fact, f"{name}.get(None)", value.get(None), label)
        elif isinstance(value, weakref.ref):
            self._child(fact, f"{name}()", value(), label)
        elif is_bound_builtin(value):
            yield f"{name}.__name__ == {value.__name__!r}"
            self._attribute(fact, "__self__")
        for attribute in _HIDDEN_PARTS.get(type(value), ()):
            self._attribute(fact, attribute)
        if type(value) not in _HIDDEN_PARTS and type(value) not in (tuple, list, dict):
            yield from self._instance(fact)

    def _instance(self, fact: Fact) -> Iterator[str]:
        name, value = fact.name, fact.value
        self._namespace(type(value))
        attributes = getattr(value, "__dict__", None)
        if type(attributes) is dict and not (isinstance(value, dict) and attributes is value):
            self._child(fact, f"{name}.__dict__", attributes, f"{fact.label}.")
        for cls in type(value).__mro__:
            for attribute, member in vars(cls).items() if "__slots__" in vars(cls) else ():
                if isinstance(member, MemberDescriptorType):
                    slot = Slot.attribute(value, attribute)
                    source = f"getattr({name}, {attribute!r}, {self.constant(ABSENT)})"
                    self._child(fact, source, slot.get(), f"{fact.label}.{attribute}", slot)
                    yield ""

    def _opaque(self, fact: Fact) -> str:
        """The test for an object written in C."""
        value = fact.value
        if hasattr(type(value), "__next__"):
            raise Obstacle(
                f"it can advance the iterator {fact.label}", "Pass it the next item instead."
            )
        if not callable(value) and type(value) is not object and type(value).__module__ != "torch":
            try:
                data = pickle.dumps(value)
            except Exception:
                pass
            else:
                return f"{self.constant(pickle.dumps)}({fact.name}) == {self.constant(data)}"
        del self._by_id[id(value)]
        return self._identity_test(fact)

    def _function(self, fact: Fact) -> str:
        name, fn = fact.name, fact.value
        code = fn.__code__
        if is_own_file(code.co_filename) and hasattr(fn, "__wrapped__"):
            self._attribute(fact, "__wrapped__")
            return f"{name}.__code__ is {self.constant(code)}"
        for i, (variable, cell) in enumerate(
            zip(code.co_freevars, fn.__closure__ or (), strict=True)
        ):
            slot = Slot.attribute(cell, "cell_contents")
            if slot.get() is not ABSENT:
                self._by_id.setdefault(id(cell), fact)
                self._child(
                    fact, f"{name}.__closure__[{i}].cell_contents", slot.get(), variable, slot
                )
        test = f"{name}.__code__ is {self.constant(code)}"
        if is_library_scope(fn.__globals__):
            return test
        for attribute in ("__defaults__", "__kwdefaults__"):
            if getattr(fn, attribute):
                self._attribute(fact, attribute, f"the defaults of {fn.__name__}")
        if any(not key.startswith("__") for key in vars(fn)):
            self._attribute(fact, "__dict__", f"{fn.__name__}.")
        self._code(code, fn.__globals__)
        return f"{test} and {name}.__globals__ is {self.constant(fn.__globals__)}"

    def _code(self, code: CodeType, scope: dict[str, Any]) -> None:
        self._codes.update(_bytecode.with_nested(code))
        names = _bytecode.names(code)
        self._attributes |= names.attributes
        self.assigned |= names.assigned
        self._names_computed |= not {"getattr", "vars", "attrgetter"}.isdisjoint(names.globals)
        for name in names.globals:
            if name in scope or name in names.assigned:
                self._global(scope, name, name, Slot.item(scope, name))
        for name in names.imports:
            for module in (
                name,
                name.partition(".")[0],
                f"{scope.get('__package__')}.{name}".strip("."),
            ):
                if module in sys.modules:
                    self._namespace(sys.modules[module])

    def _global(self, scope: Mapping[str, Any], name: str, label: str, slot: Slot) -> None:
        if (id(scope), name) not in self._globals:
            self._globals.add((id(scope), name))
            self._root(
                f"{self.constant(scope)}.get({name!r}, {self.constant(ABSENT)})",
                slot.get(),
                label,
                slot,
            )

    def _namespace(self, owner: Any) -> None:
        for namespace in owner.__mro__ if isinstance(owner, type) else [owner]:
            if not (isinstance(namespace, type) and is_library_module(namespace.__module__)):
                self._add_namespace(namespace)

    def _add_namespace(self, owner: Any) -> None:
        if id(owner) not in self._namespaces:
            self._namespaces[id(owner)] = owner, set()
            if isinstance(owner, type) or not is_library_scope(vars(owner)):
                self.sizes.append((owner.__name__, vars(owner)))

    def _wanted(self, owner: Any) -> set[str]:
        scope: dict[str, Any] = vars(owner)
        if self._names_computed and (isinstance(owner, type) or not is_library_scope(scope)):
            return {
                name for name in scope if not name.startswith("__")
            } | self._attributes & scope.keys()
        return self._attributes & scope.keys()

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

    def _follow(self, owner: Any, name: str) -> None:
        scope = vars(owner)
        value = scope[name]
        if isinstance(owner, type):
            slot = Slot(lambda: scope.get(name, ABSENT), Slot.attribute(owner, name).set)
        elif is_library_scope(scope) and (
            callable(value) or name.startswith("__") or isinstance(value, ModuleType)
        ):
            if isinstance(value, ModuleType):
                self._namespace(value)
            return
        else:
            slot = Slot.item(scope, name)
        self._global(scope, name, f"{owner.__name__}.{name}", slot)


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
    _CACHED: ("__wrapped__",),
}
