"""Turns a Python value, and all that it holds, into facts.

Each kind of value has a rule that says what can be read from it. An object with fields in C for
which there is no rule is compared by its pickle. Failing that, it goes into `Values.opaque`.
"""

import contextvars
import copy
import enum
import functools
import gc
import inspect
import io
import itertools
import logging
import marshal
import math
import operator
import os
import sys
import threading
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Container, Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, TypeAlias

import numpy as np

from xpcompile._core.function.arguments import ATOMS, MAX_OBJECTS, too_many
from xpcompile._core.function.budget import Meter
from xpcompile._core.ir import expressions as ex
from xpcompile._core.ir.guards import Guard
from xpcompile._core.state import effects, kinds
from xpcompile._core.state.facts import (
    ABSENT,
    Fact,
    Pickled,
    Slot,
    cache_entries,
    contents,
    is_cached_setting,
    is_instance,
    pickled,
)
from xpcompile._core.state.kinds import CACHED, PROXY, bases_in_c, slots_of, torch_classes
from xpcompile._core.state.objects import FIELDS, is_lookup_table
from xpcompile._core.util import arrays, interrupts
from xpcompile._core.util.arrays import has_type
from xpcompile._core.util.errors import Failure
from xpcompile._core.util.ownership import is_installed, is_trusted

Conditions: TypeAlias = tuple[ex.Expression, ...]

_MAX_DEPTH = 100
#: Longer tables of nothing but numbers and strings are compared as a whole.
_SHORT = 16
#: The seconds that the `Meter` is charged. A NumPy array is read a few times, to detect changes.
_PRICE_OF_FACT, _PRICE_OF_BYTE = 1e-4, 2e-9

_BY_IDENTITY = (logging.Logger, io.IOBase, np.ufunc, type(os.environ), CodeType)
_SCALARS = (int, float, complex, str, bytes)
#: The views of a mapping, which are guarded by way of that mapping.
_VIEWS = (types.MappingProxyType, *map(type, (vars().keys(), vars().values(), vars().items())))
#: What Python's own classes keep outside any ``__dict__``, other than items.
_FIELDS: dict[type, tuple[str, ...]] = {
    **FIELDS,
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    CACHED: ("__wrapped__",),
    defaultdict: ("default_factory",),
}
#: The classes with fields in C for which `Values._parts` has a rule.
_UNDERSTOOD = {
    *(*_FIELDS, *_SCALARS, *_VIEWS, tuple, list, dict, OrderedDict, set, frozenset),
    *(np.ndarray, types.SimpleNamespace, threading.local, contextvars.ContextVar, weakref.ref),
}


def is_fixed_function(fn: FunctionType) -> bool:
    """Return whether `fn` is an installed package's own, and not a closure that it has made."""
    # A wrapper made with `functools.wraps` has the `__module__` of the function that it wraps.
    is_own = is_installed(fn) and is_installed(sys.modules.get(fn.__module__ or "builtins", {}))
    return is_own and ("<locals>" not in fn.__qualname__ or not fn.__closure__)


def is_logger_or_stream(value: object) -> bool:
    """Return whether `value` is one of those, and can be given attributes."""
    return has_type(value, (logging.Logger, io.IOBase)) and is_instance(value)


class Placeholder:
    """The base class of what a tracer passes in the place of a real object, such as a proxy."""

    def _guard(self, fact: Fact, state: "Values") -> Conditions:
        """Visit what the placeholder holds, and return the conditions for the real object."""
        raise NotImplementedError


class Values:
    """Walks data, and makes a `Fact` of each value that it reaches.

    Its subclass `walk.PythonState` follows functions, classes and modules, and documents the
    parameters.
    """

    def __init__(
        self,
        meter: Meter | None,
        is_array: Callable[[object], bool],
        unopened: Container[int],
        *,
        protects_libraries: bool,
        makes_guards: bool,
    ) -> None:
        self.meter, self.is_array, self.unopened = meter or Meter(), is_array, unopened
        self.makes_guards = makes_guards
        self.facts: list[Fact] = []
        #: The objects of which only the identity is guarded, though they may hold more.
        self.opaque: list[Fact] = []
        self.locks: list[Fact] = []
        #: Of the attributes of these, only those that the user's code names are guarded.
        self._loggers_and_streams: list[Fact] = []
        self._by_id: dict[int, Fact] = {}
        #: The objects that a `WriteBarrier` must keep from changing, by id and with their labels.
        self.protected: dict[int, tuple[object, str]] = {}
        #: Whether those include the state of libraries. They need not once a real call has left
        #: that unchanged: a change in the retrace is then a cache that gets filled for proxies.
        self.protects_libraries = protects_libraries
        self._names = (f"v{i}" for i in itertools.count(1))
        self._depth = 0
        #: The objects that a lookup or ``is`` could tell apart, by their class or code.
        self._alike: dict[object, list[Fact]] = defaultdict(list)

    def fact_of(self, value: object) -> Fact | None:
        """Return the first fact of an object that has been reached and looked into, if it has."""
        return self._by_id.get(id(value))

    def variable_of(self, value: object) -> ex.Variable:
        """Return the guards' variable for an object that has been reached."""
        return self._by_id[id(value)].variable

    def keep_distinct(self, fact: Fact, group: object) -> None:
        """Guard that the value of `fact` stays another object than the others in its group."""
        self._alike[group].append(fact)

    def _function(self, fact: Fact) -> Conditions:
        """Visit what a function can reach, and return the conditions for the function itself."""
        raise NotImplementedError

    def _namespace(self, owner: ModuleType | type, *, is_named: bool = False) -> None:
        """Follow those attributes of a module or class that the code names.

        `is_named` says that the class is itself a value, and not just the type of one.
        """
        raise NotImplementedError

    def _distinctness(self) -> Iterator[Guard]:
        """Yield guards that distinct objects stay distinct. `_visit` guards the converse."""
        for group in self._alike.values():
            names = [fact.variable for fact in group if self.fact_of(fact.value) is fact]
            if len(names) > 1:
                yield Guard("which objects are the same", (ex.distinct(names),))

    def add_child(
        self, fact: Fact, source: ex.Expression, value: object, label: str, slot: Slot | None = None
    ) -> Fact:
        """Visit a value that the value of `fact` holds, and return the new fact."""
        fact.children += 1
        child = Fact(f"{fact.name}_{fact.children}", source, label, value, slot, fact.of_library)
        self._visit(child)
        return child

    def _attribute(self, parent: Fact, name: str, label: str | None = None) -> None:
        source, value = ex.attribute(parent.variable, name), getattr(parent.value, name)
        self.add_child(parent, source, value, label or parent.label or name.strip("_"))

    def _computed(self, parent: Fact, fn: Any, *args: object) -> Fact:
        """Visit ``fn(value, *args)``, which shows what is inside the value."""
        source = ex.call(fn, parent.variable, *args)
        return self.add_child(parent, source, fn(parent.value, *args), parent.label)

    def _visit(self, fact: Fact) -> None:
        if len(self.facts) > MAX_OBJECTS or self._depth > _MAX_DEPTH:
            raise too_many()
        is_array = type(fact.value) is np.ndarray and not self.is_array(fact.value)
        is_read = is_array and id(fact.value) not in self.unopened
        reading = arrays.bytes_in_memory(fact.value) * _PRICE_OF_BYTE if is_read else 0.0
        self.meter.require(reading)
        self.meter.charge(_PRICE_OF_FACT + reading)
        self.facts.append(fact)
        if earlier := self.fact_of(fact.value):
            fact.conditions = (ex.same(fact.variable, earlier.variable),)
            return
        self._depth += 1
        fact.conditions = self._leaf(fact) or self._open(fact)
        self._depth -= 1

    def _leaf(self, fact: Fact) -> Conditions:
        """Return the conditions for a value that is not looked into, or ``()`` for one that is."""
        variable, value = fact.variable, fact.value
        kind = type(value)
        if (
            issubclass(kind, (PROXY, Placeholder))
            or self.is_array(value)
            or id(value) in self.unopened
        ):
            return ()
        if value is None or kind is bool:
            return (ex.same(variable, value),)
        if kind is float and value == value:
            sign = ex.equal(ex.call(math.copysign, 1, variable), math.copysign(1, value))
            return (same_type(fact), ex.equal(variable, value), *([] if value else [sign]))
        if kind in (int, str, bytes) or isinstance(
            value, (np.dtype, *torch_classes("device", "Size"))
        ):
            return same_type(fact), ex.equal(variable, value)
        if kind in (float, complex, range):
            return same_type(fact), ex.equal(ex.call(repr, variable), repr(value))
        if isinstance(value, np.generic):  # Its text depends on the print options.
            same_dtype = ex.equal(ex.attribute(variable, "dtype"), value.dtype)
            return (
                same_type(fact),
                same_dtype,
                ex.equal(ex.method(variable, "tobytes"), value.tobytes()),
            )
        if isinstance(value, (ModuleType, type, enum.Enum)):
            self._namespace(kind if isinstance(value, enum.Enum) else value, is_named=True)
        if isinstance(value, type) and not all(map(kinds.is_pure_class, bases_in_c(value))):
            self.opaque.append(fact)  # No profile hook sees the call of a class.
        is_fixed = (
            isinstance(value, (*_BY_IDENTITY, ModuleType, type))
            or (isinstance(value, enum.Enum) and not _has_mutable_parts(value))
            or kinds.is_sealed(kind)
            or (kind is FunctionType and is_fixed_function(value))
            or kind is type(np.sum)
        )
        if is_logger_or_stream(value):
            self._loggers_and_streams.append(fact)
            self._namespace(kind)
        if isinstance(value, logging.Logger):
            fact.contents = contents(value)
            return *_same_object(fact), ex.equal(ex.attribute(variable, "level"), value.level)
        if value is sys.modules:
            self.opaque.append(fact)
        return _same_object(fact) if is_fixed or value is sys.modules else ()

    def _open(self, fact: Fact) -> Conditions:
        """Visit what a value holds, and return the conditions for the value itself."""
        value = fact.value
        kind = type(value)
        if kind is not tuple or value:
            self._by_id[id(value)] = fact
        if self.protects_libraries or not fact.of_library:
            self.protected[id(value)] = value, fact.label
        if id(value) in self.unopened:
            return ()
        if issubclass(kind, Placeholder):
            return kind._guard(value, fact, self)
        if issubclass(kind, PROXY):
            for part in ("__wrapped__", "_self_wrapper", "_self_instance"):
                if hasattr(value, part):
                    self._attribute(fact, part)
            return (same_type(fact),)
        if self.is_array(value):  # Its type is left to the tracer.
            if kinds.is_tensor(value):
                self._attribute(fact, "__dict__", f"{fact.label}.")
            return ()
        if kind not in (tuple, MethodType) and not fact.label.endswith("."):
            self.keep_distinct(fact, value.__code__ if kind is FunctionType else kind)
        if kind is FunctionType:
            return self._function(fact)
        if kind is not CACHED or _is_users(value.__wrapped__):
            fact.contents = contents(value)
        if kinds.is_generator(value):
            return (same_type(fact),)
        if kind is bytearray:
            return same_type(fact), ex.equal(fact.variable, bytes(value))
        if kinds.is_bound_builtin(value):
            self._attribute(fact, "__self__")
            return same_type(fact), ex.equal(
                ex.attribute(fact.variable, "__name__"), value.__name__
            )
        conditions = same_type(fact), *self._parts(fact)
        if not self.makes_guards or (kind is not object and bases_in_c(kind) <= _UNDERSTOOD):
            return conditions
        return (*conditions, *self._in_c(fact))

    def _parts(self, fact: Fact) -> Iterator[ex.Expression]:
        """Visit the items and attributes of a value, and yield the conditions for its shape."""
        variable, value, label = fact.variable, fact.value, fact.label
        kind = type(value)
        if isinstance(value, (tuple, list, deque, dict, set, frozenset)):
            yield from self._items(fact)
        elif isinstance(value, np.ndarray):
            yield from self._array(fact)
        elif isinstance(value, _SCALARS):
            as_text = next(base for base in _SCALARS if isinstance(value, base)).__repr__
            yield ex.equal(ex.call(as_text, variable), as_text(value))
        elif isinstance(value, _VIEWS):
            self._computed(fact, _viewed)
        elif isinstance(value, contextvars.ContextVar):
            slot = Slot(functools.partial(value.get, ABSENT))
            self.add_child(fact, ex.method(variable, "get", ABSENT), slot.get(), label, slot)
            yield ex.same(variable, value)
        elif isinstance(value, weakref.ref):
            self.add_child(fact, ex.call(variable), value(), label)
        elif kind is CACHED and fact.contents is not None:
            # A trace counts only if it has had no cache miss, so later entries do not matter.
            self._computed(fact, cache_entries, value.cache_info().currsize)
            fact.of_library = True
        elif kind is CACHED and is_cached_setting(value):
            self._computed(fact, operator.call)
        if kind in (tuple, list, dict):
            return
        for part in (name for base in kind.__mro__ for name in _FIELDS.get(base, ())):
            self._attribute(fact, part)
            if effects.is_impure(getattr(value, part)):  # No hook sees a call from C.
                self.opaque.append(fact)
        if kind in _FIELDS and kind is not functools.partial:
            return
        self._namespace(kind)
        attributes = getattr(value, "__dict__", None)
        if type(attributes) is dict and attributes is not value:
            self._attribute(fact, "__dict__", f"{label}.")
        for name in slots_of(kind):
            slot, source = Slot.attribute(value, name), ex.call(getattr, variable, name, ABSENT)
            self.add_child(fact, source, slot.get(), f"{label}.{name}", slot)

    def _items(self, fact: Fact) -> Iterator[ex.Expression]:
        variable, value, label = fact.variable, fact.value, fact.label
        is_dict = isinstance(value, dict)
        if not len(value):
            yield ex.operation(
                "not {}", variable if type(value) is dict else ex.call(len, variable)
            )
        elif is_lookup_table(value, _SHORT):
            self.meter.charge(len(value) * _PRICE_OF_FACT / 100)
            fact.contents = copy.copy(value) if is_dict else fact.contents
            yield ex.equal(ex.call(_dump, variable), _dump(value))
        elif len(value) > MAX_OBJECTS:
            raise too_many()
        elif isinstance(value, (set, frozenset)):
            self._computed(fact, tuple)
        elif is_dict:
            # Equal keys may differ in type, or hold what can change. Strings are quicker.
            are_names = {*map(type, value)} == {str}
            if are_names:
                yield ex.equal(ex.call(list, variable), list(value))
            keys = None if are_names else self._computed(fact, tuple).variable
            for i, (key, each) in enumerate(value.items()):
                source = ex.item(variable, key if keys is None else ex.item(keys, i))
                self.add_child(fact, source, each, _label_of(label, key), Slot.item(value, key))
        else:
            yield ex.equal(ex.call(len, variable), len(value))
            for i, each in enumerate(value):
                self.add_child(fact, ex.item(variable, i), each, f"{label}[{i}]")

    def _array(self, fact: Fact) -> Iterator[ex.Expression]:
        variable, value = fact.variable, fact.value
        yield ex.equal(ex.attribute(variable, "strides"), value.strides)
        if value.dtype.hasobject:
            yield ex.equal(ex.attribute(variable, "dtype"), value.dtype)
            yield ex.equal(ex.attribute(variable, "shape"), value.shape)
            self._computed(fact, np.ndarray.tolist)
        else:
            yield ex.equal(ex.call(contents, variable), fact.contents)

    def _in_c(self, fact: Fact) -> Conditions:
        """Return the conditions for an object with fields in C for which there is no rule."""
        value = fact.value
        kind = type(value)
        if hasattr(kind, "__next__"):
            cause = f"it can advance the iterator {fact.label}"
            raise Failure(cause, "Pass it the next item instead.")
        if kinds.is_lock(value):
            self.locks.append(fact)
            return _same_object(fact)
        is_routine = callable(value) and hasattr(value, "__name__")
        is_constant = kind is object or kind.__module__ == "torch"
        is_constant |= inspect.isdatadescriptor(value)
        if not is_routine and not is_constant:
            with interrupts.suppress(Exception):  # Its pickling hooks may raise anything.
                fact.contents = Pickled(pickled(value))
            if isinstance(fact.contents, Pickled):
                self.meter.charge(len(fact.contents.data) * _PRICE_OF_BYTE)
                return (ex.equal(ex.call(pickled, fact.variable), fact.contents.data),)
        # The profile hook sees each call of a built-in function, and judges it then.
        is_watched = type(value) is types.BuiltinFunctionType
        if not (is_constant or is_watched or (is_routine and kinds.is_pure(value))):
            self.opaque.append(fact)
        if not fact.children:  # It gets a fact of its own each time, as a number does.
            del self._by_id[id(value)]
        return _same_object(fact)


def same_type(fact: Fact) -> ex.Expression:
    """Return the condition that the value of `fact` keeps its exact type."""
    return ex.same(ex.call(type, fact.variable), type(fact.value))


def _same_object(fact: Fact) -> Conditions:
    """Return the conditions for a value's identity, through a weak reference if it allows one."""
    try:
        reference = weakref.ref(fact.value)
    except TypeError:
        return (ex.same(fact.variable, ex.Constant(fact.value)),)
    is_alive = ex.operation("{} is not {}", fact.variable, ex.Constant(None))
    return ex.same(fact.variable, ex.call(reference)), is_alive


def _label_of(owner: str, key: object) -> str:
    if owner.endswith("."):
        return f"{owner}{key}"
    return f"{owner}[{repr(key) if type(key) in ATOMS else '...'}]"


def _is_users(fn: object) -> bool:
    return type(fn) is FunctionType and not is_trusted(fn)


def _has_mutable_parts(member: enum.Enum) -> bool:
    return not is_installed(type(member)) and not all(
        type(x) in ATOMS or isinstance(x, type) for x in vars(member).values()
    )


def _dump(value: Any) -> bytes:
    return marshal.dumps(value, 2)  # Later formats depend on reference counts.


def _viewed(view: object) -> object:
    """Return the mapping behind a view. Only the garbage collector has access to it."""
    (mapping,) = gc.get_referents(view)
    return mapping
