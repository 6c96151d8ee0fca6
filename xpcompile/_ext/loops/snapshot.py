"""Notices changes to the objects that a call has made itself.

A traced block runs once, however often the real one does. So it may assign the *fields* of such
objects, which are then merged as variables are, and must change nothing else. A field is an
attribute, an item of a dict, or a variable of a closure. What is older than the call is left to the
write barrier.
"""

import functools
import operator
from collections import ChainMap, OrderedDict, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from types import CellType, FunctionType, MethodType, ModuleType

import numpy as np

from xpcompile._core.function.arguments import ATOMS
from xpcompile._core.ir import expressions as ex
from xpcompile._core.state.facts import ABSENT, Fact, Slot
from xpcompile._core.state.values import Placeholder
from xpcompile._core.state.walk import PythonState
from xpcompile._core.util.arrays import DataProxy, has_type
from xpcompile._core.util.hooks import unwatched
from xpcompile._ext.dynamic.proxies import NumberProxy
from xpcompile._ext.loops.either import UNSET, Either, options_of
from xpcompile._ext.loops.values import is_plain_data

#: A quick look for changes passes over NumPy arrays with more elements.
_LARGE = 4096
_UNOPENED = type, ModuleType, Placeholder


class Snapshot:
    """The objects that some variables lead to. `outer` is the state from before the call.

    The cells in `own` are the variables themselves, which a block may assign.
    """

    @unwatched
    def __init__(
        self, outer: PythonState, variables: Mapping[str, object], own: Iterable[CellType] = ()
    ) -> None:
        cells: dict[int, tuple[object, str]] = {id(cell): (cell, "") for cell in own}
        unopened = ChainMap(outer.protected, cells)
        state = PythonState(
            is_array=outer.is_array, unopened=unopened, is_speculative=True, makes_guards=False
        )
        self._names, self._roots = set(variables), set[str]()
        #: The proxies among the variables. They are many, and have nothing in them to look at.
        proxies: dict[int, tuple[object, str]] = {}
        for name, value in variables.items():
            tags = [value._xpc.tag] if type(value) is Either else []
            for option in (*tags, *options_of(value)):
                if has_type(option, (DataProxy, NumberProxy)):
                    proxies[id(option)] = option, name
                elif not (type(option) in ATOMS or option is UNSET):
                    start = len(state.facts)
                    state.add(ex.Variable(name), option, name)
                    self._roots.add(state.facts[start].name)
        self.facts = state.facts
        self._builds = [(x, _build_of(x.value)) for x in self.facts if _has_build(x.value)]
        #: All the objects that exist by now, by their ids, each with what the user calls it.
        self.reached = ChainMap(proxies, state.protected, outer.protected)
        self.fields = Fields((), ())

    @unwatched
    def with_fields(self) -> "Snapshot":
        """Let the fields of the objects be assigned, and return the snapshot."""
        inside = [x for x in self.facts if x.name.partition("_")[0] in self._roots]
        self.fields = Fields(inside, self._names)
        return self

    @unwatched
    def changed(self, *, is_quick: bool = False) -> Fact | None:
        """Return the first thing that has changed since, if any has, other than the `fields`."""
        for fact in self.facts:
            if is_quick and type(fact.value) is np.ndarray and fact.value.size > _LARGE:
                continue
            if fact.is_rebound() and not self.fields.has(fact):
                return fact
            if fact.is_modified() and not self.fields.added_to(fact):
                return fact
        for fact, before in () if is_quick else self._builds:
            if not all(map(operator.is_, before, _build_of(fact.value))):
                return fact
        return None


def _has_build(value: object) -> bool:
    kind = type(value)
    return kind is defaultdict or (bool(kind.__dictoffset__) and not issubclass(kind, _UNOPENED))


def _build_of(value: object) -> tuple[object, object]:
    """Return what can be assigned on an object, and yet is no field."""
    name = "default_factory" if isinstance(value, defaultdict) else "__dict__"
    return type(value), object.__getattribute__(value, name)


class Fields:
    """The fields among some facts, each under a name that is not `taken` by a variable."""

    def __init__(self, facts: Sequence[Fact], taken: Iterable[str]) -> None:
        self.slots: dict[str, Slot] = {}
        #: Each field's value at the time of the snapshot.
        self.values: dict[str, object] = {}
        #: The fields that code may read without being rewritten. They can never hold an `Either`.
        self.exposed: set[str] = set()
        self._dicts: dict[str, Fact] = {}
        self._fields, names, hidden = set[str](), set(taken), _behind_other_code(facts)
        for fact in facts:
            if isinstance(fact.value, dict) and type(fact.contents) is list:
                self._dicts[fact.name] = fact
            if fact.slot is None or fact.slot.set is None or fact.value is ABSENT:
                continue
            name = fact.label
            while name in names:  # Messages show the name, and a space does not show.
                name += " "
            names.add(name)
            self._fields.add(fact.name)
            self.slots[name], self.values[name] = fact.slot, fact.value
            self.exposed.update([name] if _parent(fact) in hidden else ())

    def has(self, fact: Fact) -> bool:
        """Return whether `fact` is that of a field, which has not been deleted."""
        return fact.name in self._fields and fact.slot is not None and fact.slot.get() is not ABSENT

    def read(self) -> dict[str, object]:
        return {name: slot.get() for name, slot in self.slots.items()}

    def write(self, variables: Mapping[str, object]) -> dict[str, object]:
        """Assign the fields among `variables`, and return the others."""
        for name, slot in self.slots.items():
            if slot.set and slot.get() is not variables[name]:
                slot.set(variables[name])
        return {name: x for name, x in variables.items() if name not in self.slots}

    def added_to(self, fact: Fact) -> list[object]:
        """Return the keys that a dict has gained, unless it has changed in another way too."""
        keys = list(fact.value) if fact.name in self._dicts else []
        return (
            keys[len(fact.contents) :]
            if keys and keys[: len(fact.contents)] == fact.contents
            else []
        )

    def remove_added(self) -> str | None:
        """Remove the fields that have been added since the snapshot. Return an owner of one."""
        owner = None
        for fact in self._dicts.values():
            for key in self.added_to(fact):
                base = OrderedDict if isinstance(fact.value, OrderedDict) else dict
                base.__delitem__(fact.value, key)
                owner = fact.label.rstrip(".")
        return owner


def _parent(fact: Fact) -> str:
    """Return the name of the fact that holds this one. A child's is that, ``_`` and a number."""
    return fact.name.rpartition("_")[0]


def _behind_other_code(facts: Sequence[Fact]) -> set[str]:
    """Return the names of the facts whose values an object with code of its own can reach."""
    functions = FunctionType, MethodType, functools.partial  # Each is rewritten when it is called.
    holders = [x for x in facts if x.children]
    found = {
        id(x.value) for x in holders if not (type(x.value) in functions or is_plain_data(x.value))
    }
    while True:  # An object that comes up twice has its children only the first time.
        names = {x.name for x in holders if id(x.value) in found}
        more = {id(x.value) for x in facts if _parent(x) in names}
        if more <= found:
            return names
        found |= more
