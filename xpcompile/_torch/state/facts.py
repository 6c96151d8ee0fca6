"""One piece of Python state: how to fetch it, tell that it has changed, and put it back."""

import functools
import pickle
import random
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
import wrapt

from xpcompile._core.arguments import ATOMS
from xpcompile._torch.ir.expressions import Expression, Variable
from xpcompile._torch.ir.guards import Guard

ABSENT = object()
#: The base class of wrapt's proxies, and the class of a function with a cache.
PROXY: type = getattr(wrapt, "BaseObjectProxy", wrapt.ObjectProxy)
CACHED = type(functools.cache(int))
GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)


def is_atom(value: object) -> bool:
    return type(value) in ATOMS or isinstance(value, (np.number, np.bool_))


def is_instance(value: object) -> bool:
    """Whether `value` keeps attributes of its own, and is not a module, class or function."""
    has_attributes = type(getattr(value, "__dict__", None)) is dict
    return has_attributes and not isinstance(value, (ModuleType, FunctionType))


def contents(value: object) -> object:
    """A snapshot of what can change inside `value` itself, or ``None``."""
    if isinstance(value, np.ndarray):
        has_pointers = value.dtype.hasobject or value.dtype.kind == "T"
        return value.dtype, value.shape, value.tolist() if has_pointers else value.tobytes()
    if isinstance(value, (list, deque, dict, set, bytearray)):
        return list(value)
    if isinstance(value, torch.Generator):
        return value.get_state().numpy().tobytes()
    if isinstance(value, GENERATORS) and not isinstance(value, random.SystemRandom):
        return pickle.dumps(value)
    return None


def _same_object(a: object, b: object) -> bool:
    return a is b or (type(a) is type(b) and is_atom(a) and repr(a) == repr(b))


@dataclass
class Slot:
    """A place that holds a value and can be assigned."""

    get: Callable[[], object]
    set: Callable[[object], object]

    @classmethod
    def item(cls, mapping: dict[Any, object], key: object) -> "Slot":
        def assign(value: object) -> None:
            mapping.pop(key) if value is ABSENT else mapping.__setitem__(key, value)

        return cls(lambda: mapping.get(key, ABSENT), assign)

    @classmethod
    def attribute(cls, owner: object, name: str) -> "Slot":
        def get() -> object:
            try:
                return getattr(owner, name)
            except (AttributeError, ValueError):
                return ABSENT

        def assign(value: object) -> None:
            delattr(owner, name) if value is ABSENT else setattr(owner, name, value)

        return cls(get, assign)


@dataclass
class Fact:
    """The variable `name`, fetched by `source`, meets `conditions`."""

    name: str
    source: Expression
    #: What the user calls it.
    label: str
    value: Any
    slot: Slot | None = None
    #: Whether it is a library's own, which is guarded because the library is not installed.
    of_library: bool = False
    conditions: tuple[Expression, ...] = ()
    contents: Any = None
    children: int = 0

    @property
    def variable(self) -> Variable:
        return Variable(self.name)

    def guard(self) -> Guard:
        return Guard(self.label.rstrip("."), self.conditions, self.name, self.source)

    def is_rebound(self) -> bool:
        return self.slot is not None and not _same_object(self.slot.get(), self.value)

    def is_modified(self) -> bool:
        if isinstance(self.contents, list):
            now = list(self.value)
            return len(now) != len(self.contents) or not all(map(_same_object, self.contents, now))
        return self.contents is not None and self.contents != contents(self.value)

    def restore(self) -> None:
        if self.slot is not None and self.is_rebound():
            self.slot.set(self.value)
        if not self.is_modified():
            return
        value, before = self.value, self.contents
        if isinstance(value, dict):
            for key in set(value).difference(before):
                del value[key]
        elif isinstance(value, np.ndarray):
            dtype, shape, data = before
            value[...] = data if type(data) is list else np.frombuffer(data, dtype).reshape(shape)
        elif isinstance(before, list):
            value.clear()
            (value.update if isinstance(value, set) else value.extend)(before)
        elif isinstance(value, torch.Generator):
            value.set_state(torch.frombuffer(bytearray(before), dtype=torch.uint8))
        elif isinstance(value, np.random.Generator):
            value.bit_generator.state = pickle.loads(before).bit_generator.state
        else:
            value.__setstate__(pickle.loads(before).__getstate__())
