"""A fact is one piece of Python state: how to fetch it, and how to tell that it has changed."""

import gc
import itertools
import logging
import pickle
import random
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from xpcompile._core.function.arguments import ATOMS
from xpcompile._core.ir.expressions import Expression, Variable
from xpcompile._core.ir.guards import Guard
from xpcompile._core.state.kinds import CACHED, is_generator, torch_classes
from xpcompile._core.util import arrays
from xpcompile._core.util.arrays import has_type
from xpcompile._core.util.origin import Global

#: The value of a variable, attribute or item that does not exist.
ABSENT = object()


class Pickled(NamedTuple):
    """The contents of an object that is written in C, as its pickle."""

    data: bytes


def pickled(value: object) -> bytes:
    """Return the pickle of `value`, with fingerprints for the data of arrays, to avoid a copy."""
    buffers: list[pickle.PickleBuffer] = []
    data = pickle.dumps(value, 5, buffer_callback=buffers.append)
    return data + b"".join(arrays.fingerprint(np.frombuffer(x.raw(), np.uint8)) for x in buffers)


def is_atom(value: object) -> bool:
    """Return whether `value` is one of Python's `ATOMS`, or a NumPy number or boolean."""
    return type(value) in ATOMS or has_type(value, (np.number, np.bool_))


def is_instance(value: object) -> bool:
    """Return whether `value` has attributes of its own, and is not a module, class or function."""
    has_attributes = type(getattr(value, "__dict__", None)) is dict
    return has_attributes and not isinstance(value, (ModuleType, FunctionType))


def contents(value: Any) -> object:
    """Return a snapshot of what can change inside `value` itself, or ``None`` if there is none."""
    if isinstance(value, np.ndarray):
        array = np.asarray(value)  # A masked array would leave out what it masks.
        data = array.tolist() if array.dtype.hasobject else arrays.fingerprint(array)
        return array.dtype, array.shape, data
    if type(value) is FunctionType:
        return {name for name in vars(value) if not name.startswith("__")}
    if isinstance(value, logging.Logger):
        return value.level
    if type(value) is CACHED:
        return value.cache_info().misses
    if isinstance(value, (list, deque, dict, set, bytearray)):
        return list(value)
    if issubclass(type(value), torch_classes("Generator")):
        return value.get_state().numpy().tobytes()
    if is_generator(value) and not isinstance(value, random.SystemRandom):
        return pickle.dumps(value)
    return None


def cache_entries(cached: Any, count: int | None = None) -> list[tuple[object, object]]:
    """Return the `count` oldest keys and results of an ``lru_cache``.

    Only the garbage collector has access to those.
    """
    held = gc.get_referents(cached)
    table = next(x for x in reversed(held) if type(x) is dict and x is not vars(cached))
    keys = list(itertools.islice(table, count))
    if cached.cache_parameters()["maxsize"] is None:
        return [(key, table[key]) for key in keys]
    # The referents are the cache's own class, then a key, a result and a class for each entry.
    links = held[1 : 1 + 3 * len(table)]
    results = dict(zip(map(id, links[::3]), links[1::3], strict=True))
    return [(key, results[id(key)]) for key in keys]


def is_cached_setting(cached: Any) -> bool:
    """Return whether an ``lru_cache`` holds just one number or string, for no arguments."""
    entries = cache_entries(cached) if cached.cache_info().currsize == 1 else []
    return any(key == () and is_atom(result) for key, result in entries)


def _same_object(a: object, b: object) -> bool:
    return a is b or (type(a) is type(b) and is_atom(a) and repr(a) == repr(b))


@dataclass
class Slot:
    """A place that can be assigned, such as a variable. `get` returns its value, or `ABSENT`."""

    get: Callable[[], object]
    #: Assigns an item or an attribute, without running any code of its owner's class.
    set: Callable[[object], None] | None = None

    @classmethod
    def item(cls, mapping: Any, key: object) -> "Slot":
        return cls(lambda: mapping.get(key, ABSENT), lambda x: dict.__setitem__(mapping, key, x))

    @classmethod
    def attribute(cls, owner: object, name: str) -> "Slot":
        def get() -> object:
            try:
                return getattr(owner, name)
            except (AttributeError, ValueError):
                return ABSENT

        return cls(get, lambda x: object.__setattr__(owner, name, x))


@dataclass
class Fact:
    """A value that a call can reach. Its guard assigns `source` to `name` and tests `conditions`.

    The name of a child is that of its parent with a suffix, as in ``v1_2``.
    """

    name: str
    source: Expression
    #: What the user calls it.
    label: str
    value: Any
    slot: Slot | None = None
    #: Whether it belongs to a cache or a library, so that a change may happen only once.
    of_library: bool = False
    conditions: tuple[Expression, ...] = ()
    #: A snapshot from the time of the walk, for `is_modified`.
    contents: Any = None
    children: int = 0
    #: Its global, if it is a float that the user's code names.
    float_in: Global | None = None

    @property
    def variable(self) -> Variable:
        return Variable(self.name)

    def guard(self) -> Guard:
        return Guard(self.label.rstrip("."), self.conditions, self.name, self.source, self.float_in)

    def is_rebound(self) -> bool:
        """Return whether another value has been assigned to its slot since the walk."""
        return self.slot is not None and not _same_object(self.slot.get(), self.value)

    def is_modified(self) -> bool:
        """Return whether the value has changed inside since the walk."""
        before, value = self.contents, self.value
        if isinstance(before, Pickled):
            return before.data != pickled(value)
        if isinstance(before, dict):  # A table, whose items have no facts of their own.
            before, value = ([*x, *x.values()] for x in (before, value))
        if isinstance(before, list):
            return len(value) != len(before) or not all(map(_same_object, before, value))
        return before is not None and before != contents(value)
