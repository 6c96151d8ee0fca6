"""Walks the Python state that a call can reach, and makes facts and guards of it.

From the function and its arguments, the walk follows data (see `values`), closures, and the globals
that the code names. `util.ownership` says how far it goes into each function. The functions of a
library that is not installed are followed only as they run, since far more of it can be reached.
For installed libraries, see `libraries`.
"""

import builtins
import gc
import logging
import re
import sys
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from xpcompile._core.function.arguments import ATOMS
from xpcompile._core.function.budget import Meter
from xpcompile._core.function.job import Job
from xpcompile._core.function.numbers import FLOAT_TYPES
from xpcompile._core.ir import expressions as ex
from xpcompile._core.ir.guards import Guard, LibraryGuard
from xpcompile._core.state import absence, effects, kinds, speculation
from xpcompile._core.state.facts import ABSENT, Fact, Pickled, Slot, contents
from xpcompile._core.state.libraries import LibraryNames, is_fixed
from xpcompile._core.state.values import Conditions, Values, is_logger_or_stream, same_type
from xpcompile._core.util import bytecode, interrupts, origin
from xpcompile._core.util.aliases import Args, Array, Kwargs
from xpcompile._core.util.arrays import has_type
from xpcompile._core.util.errors import Failure
from xpcompile._core.util.ownership import (
    Owner,
    is_installed,
    is_library,
    is_own_file,
    owner_of,
    with_nested,
)

_DATA = (*ATOMS, tuple, list, dict, set, np.ndarray)
#: With these, code can get at an attribute that it does not name.
_COMPUTING_NAMES = frozenset(
    "__dict__ __getattribute__ attrgetter dir getattr getmembers hasattr methodcaller vars".split()
)
_GETTERS_OF_NAMES = ("attrgetter", "methodcaller")

#: The variables from which a call's guards start.
ARGS, KWARGS = ex.Variable("args"), ex.Variable("kwargs")


class Change(NamedTuple):
    """A variable or object that a run has changed, by the user's name for it."""

    label: str
    #: Whether it has been assigned, rather than changed inside.
    is_rebound: bool

    def is_read_by(self, codes: Iterable[CodeType]) -> bool:
        """Return whether the bytecode of some function shows that it depends on the change."""
        name = self.label.partition("[")[0].rstrip(".").rpartition(".")[2]
        is_variable = self.is_rebound and "[" not in self.label
        reads = bytecode.loads if is_variable else bytecode.looks_into
        return any(reads(code, name) for code in codes)

    def as_failure(self) -> Failure:
        """Return the failure for a function that reads what one of its callbacks changes."""
        return Failure(
            f"it reads {self.label}, which a callback changes",
            "Keep that value in the carry, or end the loop by raising from the callback.",
        )


def _functions_with(code: CodeType) -> list[FunctionType]:
    """Return the functions that have this running code, or raise if the collector shows none."""
    found = [fn for fn in gc.get_referrers(code) if type(fn) is FunctionType]
    if not found:
        raise Failure(
            f"it calls {code.co_qualname}, whose closure gc.freeze() has hidden",
            "Pass that function as an argument, or keep it in a global.",
        )
    return found


class PythonState(Values):
    """The objects that some roots lead to, each as a `Fact` that can be guarded and compared.

    Parameters
    ----------
    is_array
        Says which objects are traced arrays. Their types and data are not guarded here.
    unopened
        The ids of objects and closure cells not to look into, since the caller deals with them.
    follows_libraries
        Whether to follow a library's functions at once, for code that will not be seen running.
    is_speculative
        Whether the state is for a run that no real call has shown to change nothing.
    makes_guards
        False if the walk only serves to list objects and detect changes. It then accepts any.
    meter
        Ends the walk when its time is up.
    """

    def __init__(
        self,
        *,
        is_array: Callable[[object], bool] = kinds.is_tensor,
        unopened: Container[int] = (),
        follows_libraries: bool = False,
        is_speculative: bool = False,
        makes_guards: bool = True,
        meter: Meter | None = None,
    ) -> None:
        super().__init__(
            meter, is_array, unopened, protects_libraries=is_speculative, makes_guards=makes_guards
        )
        self._follows_libraries = follows_libraries
        #: The globals and enclosing variables that the reachable code assigns.
        self.assigned: set[str] = set()
        self._codes: set[CodeType] = set()
        #: The functions of libraries that have been reached, but have not run.
        self._deferred: set[CodeType] = set()
        #: The user's functions, with their globals.
        self._users: dict[CodeType, dict[str, object]] = {}
        #: The attributes that those name.
        self._users_attributes: set[str] = set()
        #: The attributes that those may look up and do without, as with ``hasattr``.
        self._asked: set[str] = set()
        # An attribute of a module or class is followed if any of the code names it.
        self._attributes: set[str] = set()
        #: Whether any code looks up attributes by a computed name, and whether the user's does.
        self._computes_names = self.user_computes_names = False
        #: The modules and classes that have been reached, with the names followed in each so far.
        self._namespaces: dict[int, tuple[ModuleType | type, set[str]]] = {}
        self._globals: dict[tuple[int, str, int], Fact] = {}
        #: Is given what `enter` is, and may raise a `Failure`.
        self.on_enter: Callable[[CodeType, dict[str, object]], None] = lambda code, seen: None
        self.libraries = LibraryNames(self._walk_into_library)
        self._shape: list[Guard] = []

    def add(self, source: ex.Expression, value: object, label: str) -> None:
        """Walk from a root `value`, which the guards fetch by `source`."""
        self._visit(Fact(next(self._names), source, label, value))
        self._follow_attributes()

    def add_function(self, fn: object) -> None:
        self.add(ex.Constant(fn), fn, "")

    def add_call(self, job: Job, args: Args, kwargs: Kwargs, source: object = None) -> None:
        """Add the function and the arguments of a call. Guards start from `source`, if given."""
        for i, (label, value) in enumerate(job.parameters.named(args, kwargs)):
            self.add(ex.item(ARGS, i) if i < len(args) else ex.item(KWARGS, label), value, label)
        fn = job.parameters.fn
        self.add(ex.Constant(fn if source is None else source), fn, "")
        count, names = ex.call(len, ARGS), ex.call(list, KWARGS)
        shape = ex.equal(count, len(args)), ex.equal(names, list(kwargs))
        self._shape = [Guard("the number of arguments", shape)]

    def enter(self, code: CodeType, seen: dict[str, object], owner: Owner) -> None:
        """Walk what a starting function can reach, unless it is known already.

        The function is not an installed one. `seen` is the globals that it runs with.
        """
        self.on_enter(code, seen)
        scope = origin.true_globals(seen)
        if code not in self._codes:
            self._attributes.add(code.co_name)
            self._follow_attributes()
        if code in self._codes:
            return
        self._codes.add(code)
        if set(code.co_freevars) - {"__class__"} and code not in self._deferred:
            # A frame does not show its function, so take the closures of all that have this code.
            for fn in _functions_with(code):
                if not isinstance(fn.__globals__, origin.Overlay):
                    self.add_function(fn)
        module = sys.modules.get(scope.get("__name__", ""))
        if code in self._deferred or getattr(module, "__dict__", None) is scope:
            self._code(code, scope, owner, seen)
            self._follow_attributes()

    def guards(self) -> tuple[Guard, ...]:
        """Return the guards on all the facts, and that what is absent or distinct stays so."""
        owners = [owner for owner, _ in self._namespaces.values()]
        objects = [
            x
            for x in self.facts
            if (type(x.value) is FunctionType and x.contents is not None)
            or is_logger_or_stream(x.value)
        ]
        # An array that has come up before is guarded as being that one.
        arrays = [x.variable for x in self.traced_arrays() if id(x.value) not in self.unopened]
        distinct = (ex.distinct(arrays),) if len(arrays) > 1 else ()
        return (
            *self._shape,
            *(fact.guard() for fact in self.facts),
            *self._distinctness(),
            Guard("which arrays are the same", distinct),
            *absence.of_attributes(owners, self._attributes, self._asked),
            *absence.of_globals(self._users),
            *(g for x in objects for g in absence.of_object(x.variable, x.value, self._asked)),
        )

    def require_understood(self, codes: Iterable[CodeType]) -> None:
        """Raise if one of these functions names an opaque object."""
        self._require_unnamed(self.opaque, codes)

    def require_traceable(
        self, code: CodeType, scope: dict[str, object], *, is_speculative: bool
    ) -> None:
        """Raise if the user's `code`, which is about to run, may have an unseen effect."""
        strings = (x.value for x in self.facts if type(x.value) is str)
        effects.require_none_unseen(code, scope, strings)
        if is_speculative:
            speculation.require_no_clean_up(code)
        unprotected = [*filter(_changes_unseen, self.facts), *self.locks] if is_speculative else []
        self._require_unnamed([*self.opaque, *unprotected], with_nested(code))

    def library_guards(self) -> list[LibraryGuard]:
        """Return the guards on what installed code has read. This may add facts."""
        classes = [x.value if isinstance(x.value, type) else type(x.value) for x in self.facts]
        return self.libraries.finish(classes, self._attributes)

    def _require_unnamed(self, facts: Iterable[Fact], codes: Iterable[CodeType]) -> None:
        for fact in named_by(codes, facts):
            if kinds.is_generator(fact.value):
                raise Failure(*effects.RANDOM)
            raise kinds.not_understood(fact.label, fact.value)

    def packages_in_use(self) -> Iterator[str]:
        """Yield the package of each object that the user's code can reach."""
        for fact in self.facts if self._users else ():
            value = fact.value
            if type(value) not in ATOMS:
                is_named = isinstance(value, type) or type(value) is FunctionType
                home = (value if is_named else type(value)).__module__
                yield str(value.__name__ if type(value) is ModuleType else home).partition(".")[0]

    def labels(self) -> list[str]:
        """Return the user's names for the guarded objects, leaving out deeply nested ones."""
        shallow = (x for x in self.facts if x.label and x.name.count("_") < 2)
        return list(dict.fromkeys(fact.label.rstrip(".") for fact in shallow))

    def tensors(self) -> dict[str, Array]:
        """Return the traced arrays by the names of their variables. An array may have several."""
        return {x.name: x.value for x in self.facts if self.is_array(x.value)}

    def traced_arrays(self) -> list[Fact]:
        """Return the first fact of each traced array."""
        return [x for x in self.facts if self.is_array(x.value) and not x.conditions]

    def user_codes(self) -> Mapping[CodeType, dict[str, object]]:
        """Return the code of the user's functions that have been reached, with their globals."""
        return self._users

    def facts_of_global(self, variable: origin.Global) -> list[Fact]:
        """Return the facts of a global, which is added if no code has named it yet."""
        scope, name = variable.scope, variable.name
        self._global(scope, name, name, Slot.item(scope, name), False)
        return [fact for key, fact in self._globals.items() if key[:2] == (id(scope), name)]

    def attributes_reached(self) -> Iterator[tuple[ModuleType | type, str]]:
        """Yield each module or class with each of its attributes that the code may look up."""
        return ((owner, name) for owner, names in self._namespaces.values() for name in names)

    def arrays(self) -> list[Array]:
        """Return the NumPy arrays that have been reached."""
        return [fact.value for fact in self.facts if has_type(fact.value, np.ndarray)]

    def changes(self) -> list[Fact]:
        """Return the facts whose values have been rebound or modified since the walk."""
        return [fact for fact in self.facts if fact.is_rebound() or fact.is_modified()]

    def forget(self, fact: Fact, rebound: bool) -> None:
        """Stop guarding the contents of a fact's value, or if `rebound`, the value altogether."""
        inside = fact.name + "_"
        if rebound or not isinstance(fact.value, dict):
            self.facts = [other for other in self.facts if not other.name.startswith(inside)]
        if rebound:
            self.facts = [other for other in self.facts if other is not fact]
        fact.conditions, fact.contents = (same_type(fact),), None
        kept = set(map(id, self.facts))
        self._by_id = {key: other for key, other in self._by_id.items() if id(other) in kept}
        self.opaque = [other for other in self.opaque if id(other) in kept]

    def forget_changes(self, changes: Iterable[Change]) -> None:
        """Stop guarding what callbacks have changed in some other run of the same call."""
        is_rebound = dict(changes)
        for fact in [fact for fact in self.facts if fact.label in is_rebound]:
            self.forget(fact, is_rebound[fact.label])

    # Code

    def _visit(self, fact: Fact) -> None:
        if type(fact.value).__name__ in _GETTERS_OF_NAMES:
            self._computes_names = self.user_computes_names = True
        super()._visit(fact)

    def _function(self, fact: Fact) -> Conditions:
        variable, fn = fact.variable, fact.value
        code, scope = fn.__code__, origin.true_globals(fn.__globals__)
        same_code = ex.same(ex.attribute(variable, "__code__"), code)
        if is_own_file(code.co_filename) and hasattr(fn, "__wrapped__"):
            self._attribute(fact, "__wrapped__")
            return (same_code,)
        owner = owner_of(fn)
        is_checkout = owner in (Owner.HELPER, Owner.CHECKOUT)
        fact.of_library |= is_checkout and is_library(sys.modules.get(fn.__module__, {}))
        for i, (name, cell) in enumerate(zip(code.co_freevars, fn.__closure__ or (), strict=True)):
            slot = Slot.attribute(cell, "cell_contents")
            self._by_id.setdefault(id(cell), fact)
            if slot.get() is not ABSENT and id(cell) not in self.unopened:
                fetched = ex.item(ex.attribute(variable, "__closure__"), i)
                self.add_child(fact, ex.attribute(fetched, "cell_contents"), slot.get(), name, slot)
        if owner >= Owner.INSTALLED:
            return (same_code,)
        parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        if fn.__defaults__:
            defaults = ex.attribute(variable, "__defaults__")
            named = zip(
                reversed(parameters[: code.co_argcount]), fn.__defaults__[::-1], strict=False
            )
            for i, (name, value) in enumerate(named):
                self.add_child(fact, ex.item(defaults, -1 - i), value, name)
        for name, value in (fn.__kwdefaults__ or {}).items():
            self.add_child(
                fact, ex.item(ex.attribute(variable, "__kwdefaults__"), name), value, name
            )
        self._function_attributes(fact)
        if is_checkout and not self._follows_libraries:
            self._deferred.add(code)
        else:
            self._code(code, scope, owner, fn.__globals__)
        return same_code, ex.same(ex.attribute(variable, "__globals__"), scope)

    def _function_attributes(self, fact: Fact) -> None:
        """Visit a function's attributes, but not the dunder ones, which may come and go."""
        fn, attributes = fact.value, ex.attribute(fact.variable, "__dict__")
        fact.contents = contents(fn)
        for name in list(vars(fn)):
            if not name.startswith("__"):
                slot, source = Slot.item(vars(fn), name), ex.method(attributes, "get", name, ABSENT)
                self.add_child(fact, source, slot.get(), f"{fn.__name__}.{name}", slot)

    def _code(
        self,
        code: CodeType,
        scope: dict[str, object],
        owner: Owner,
        seen: dict[str, object] | None = None,
    ) -> None:
        """Visit the globals, built-ins and modules that `code` names.

        If the function is a clone, `seen` is its globals, where proxies replace the arrays in
        `scope`.
        """
        seen = seen if seen is not None and self.unopened else scope
        self._codes.update(with_nested(code))
        names = bytecode.names(code)
        self._attributes |= names.attributes
        self.assigned |= names.assigned
        of_library = owner is not Owner.USER
        if owner < Owner.CHECKOUT:
            self._users[code] = scope
            self._users_attributes |= names.attributes
            self._asked |= names.attributes if absence.is_asked_by(code) else set()
        if not _COMPUTING_NAMES.isdisjoint((*names.globals, *names.attributes)):
            self._computes_names = True
            self.user_computes_names |= not of_library
        for name in names.globals:
            if name in scope or name in names.assigned:
                home = scope if seen.get(name) is scope.get(name) else seen
                fact = self._global(scope, name, name, Slot.item(home, name), of_library)
                if owner < Owner.CHECKOUT and type(fact.value) in FLOAT_TYPES:
                    fact.float_in = origin.Global.of(scope, name)
        self.libraries.add(vars(builtins), set(names.globals) - scope.keys())
        for module in absence.imported_by(code, scope):
            if sys.modules.get(module) is not None:
                self._namespace(sys.modules[module])

    # Modules and classes

    def _global(
        self, scope: Mapping[str, object], name: str, label: str, slot: Slot, of_library: bool
    ) -> Fact:
        if (key := (id(scope), name, id(slot.get()) if self.unopened else 0)) not in self._globals:
            source = ex.method(scope, "get", name, ABSENT)
            self._globals[key] = Fact(
                next(self._names), source, label, slot.get(), slot, of_library
            )
            self._visit(self._globals[key])
        return self._globals[key]

    def _walk_into_library(self, scope: Mapping[str, object], name: str, label: str) -> None:
        self._global(scope, name, label, Slot.item(scope, name), True)

    def _namespace(self, owner: ModuleType | type, *, is_named: bool = False) -> None:
        for namespace in owner.__mro__ if isinstance(owner, type) else [owner]:
            ends_at = Owner.PLATFORM if is_named else Owner.INSTALLED
            if isinstance(namespace, ModuleType) or owner_of(namespace) < ends_at:
                self._namespaces.setdefault(id(namespace), (namespace, set()))

    def _wanted(self, owner: ModuleType | type) -> set[str]:
        """Return the attributes to follow in a module or class. Computed names may mean any."""
        scope: Mapping[str, object] = vars(owner)
        names = self._attributes & scope.keys()
        if not self._computes_names or is_installed(owner):
            return names
        if is_library(owner):  # Its functions and classes are followed when they run.
            return names | {n for n, x in scope.items() if _is_data(x) and n[:2] != "__"}
        return names | {n for n in scope if self.user_computes_names and n[:2] != "__"}

    def _follow_attributes(self) -> None:
        """Follow the attributes that the code names, until they lead to nothing new."""
        count = None
        while count != (len(self.facts), len(self._namespaces)):
            count = len(self.facts), len(self._namespaces)
            for owner, done in list(self._namespaces.values()):
                names = sorted(self._wanted(owner) - done)
                done.update(names)
                for name in names:
                    self._follow(owner, name)
            for fact in list(self._loggers_and_streams):
                scope = vars(fact.value)
                for name in sorted(self._users_attributes & scope.keys()):
                    label = f"{fact.label}.{name}"
                    self._global(scope, name, label, Slot.item(scope, name), fact.of_library)

    def _follow(self, owner: ModuleType | type, name: str) -> None:
        scope: Mapping[str, Any] = vars(owner)
        value = scope[name]
        if is_installed(owner):
            if isinstance(value, ModuleType):
                self._namespace(value)
            if name.startswith("__"):
                return
            has_parts = isinstance(value, (type, classmethod, staticmethod, logging.Logger))
            if is_fixed(value) and not has_parts:
                return self.libraries.add(scope, {name})
        label = f"{owner.__name__}.{name}"
        self._global(scope, name, label, Slot.item(scope, name), is_library(owner))


def named_by(codes: Iterable[CodeType], facts: Iterable[Fact]) -> list[Fact]:
    """Return those of the facts whose variable or attribute one of the functions mentions."""
    names = {x for c in codes for x in (*c.co_names, *c.co_freevars, *c.co_varnames)}
    return [x for x in facts if re.sub(r".*\.", "", x.label.partition("[")[0]) in names]


def _changes_unseen(fact: Fact) -> bool:
    """Return whether code in C may change the value in a way that the write barrier misses."""
    of_mutables: tuple[object, ...] = None, object.__hash__
    is_mutable = isinstance(fact.contents, Pickled) and type(fact.value).__hash__ in of_mutables
    return is_mutable or kinds.is_generator(fact.value)


def _is_data(value: object) -> bool:
    return type(value) in _DATA or kinds.is_tensor(value)


@contextmanager
def noting_changes(job: Job, args: Args, kwargs: Kwargs) -> Iterator[list[Change]]:
    """Yield a list, which afterwards holds what the untraced call inside the block has changed."""
    state, changes = PythonState(makes_guards=False), list[Change]()
    with interrupts.suppress(Exception):  # The trace will report it.
        state.add_call(job, args, kwargs)
    yield changes
    changes += [Change(fact.label, fact.is_rebound()) for fact in state.changes()]
