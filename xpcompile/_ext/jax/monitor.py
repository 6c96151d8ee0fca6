"""Ends a trace before any effect, which ``jax.jit`` would have once in the place of every call."""

import functools
import itertools
import logging
import os
import random
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FrameType,
    FunctionType,
    MethodType,
    MethodWrapperType,
)
from typing import Any, NoReturn

import numpy as np

from xpcompile._core.state import effects, kinds, speculation
from xpcompile._core.state.barrier import WriteBarrier
from xpcompile._core.util import advice, bytecode, interrupts
from xpcompile._core.util.errors import Failure, NeedsRewriting
from xpcompile._core.util.hooks import profile_hook, refresh_locals
from xpcompile._core.util.layouts import bases_in_c
from xpcompile._core.util.origin import stack_of, true_globals
from xpcompile._core.util.ownership import (
    Owner,
    is_rewritten,
    is_trusted,
    owner_of,
    package_of,
    with_nested,
)
from xpcompile._ext.jax.dependencies import Dependencies
from xpcompile._ext.jax.parts import is_array
from xpcompile._ext.loops.effects import Global, read_cell
from xpcompile._ext.loops.signals import Refusal

_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
_USES_TORCH = "it uses torch beside JAX", effects.PASS_IN
#: What these do, or have Python do, is no part of the call.
_UNWATCHED = ("jax", "jaxlib", "xpcompile", "importlib", "_frozen_importlib", "linecache")


class JaxMonitor:
    """Watches one trace, and adds what that reads to its `dependencies`."""

    def __init__(self, dependencies: Dependencies) -> None:
        self._dependencies, reached = dependencies, dependencies.snapshot.reached
        functions = [
            x for x, _ in reached.values() if type(x) is FunctionType and not is_trusted(x)
        ]
        assigned = {name for fn in functions for name in bytecode.names(fn.__code__).assigned}
        self._barrier = WriteBarrier(reached, assigned, is_array, _refuse)
        self._barrier.is_lifted = lambda: self._handler is not None
        self._hazards = dict(_hazards(reached))
        values = (x.get() for x, _ in reached.values() if type(x) is Global)
        self._strings = [x for x in values if type(x) is str]
        #: By the id of each code that has run: that code, and whose it is.
        self._owners: dict[int, tuple[CodeType, Owner | None]] = {}
        #: The ids of those of a library's codes that may be given a generator of NumPy's.
        self._may_draw: set[int] = set()
        #: The frame of a signal's handler, while that runs.
        self._handler: FrameType | None = None
        self._may_have_caught, self._entry = False, 0

    @property
    def codes(self) -> list[CodeType]:
        """The user's functions that have run."""
        return [code for code, x in self._owners.values() if x is not None and x < Owner.CHECKOUT]

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._entry = id(sys._getframe(2))  # That of the ``with`` statement.
        with self._barrier.raised(), profile_hook(self._event):
            yield
        if self._may_have_caught:
            cause = "it may catch the error by which JAX refuses to look at the data"
            raise NeedsRewriting(cause, advice.KEEP_ARRAY)

    def _event(self, frame: FrameType, event: str, arg: Any) -> None:
        if self._handler is not None:
            if event == "return" and frame is self._handler:
                self._handler = None
            return
        if event != "call" and event != "c_call":
            return
        known = self._owners.get(id(frame.f_code))
        if known is not None and known[1] is None:
            return
        try:
            if known is None:
                self._meet(frame, event)
            elif event == "c_call":
                self._on_builtin(arg, frame)
            elif known[1] is Owner.PLATFORM:
                self._on_standard_call(frame)
            elif id(frame.f_code) in self._may_draw:
                _require_no_generator(frame)
        except Failure as failure:
            _refuse(Failure(failure.cause, failure.advice, failure.stack or stack_of(frame)))

    def _meet(self, frame: FrameType, event: str) -> None:
        code, scope, owner = frame.f_code, true_globals(frame.f_globals), owner_of(frame)
        if scope.get("__name__") == "jax._src.errors":
            stack = (x for x, _ in traceback.walk_stack(frame))
            for caller in itertools.takewhile(lambda x: id(x) != self._entry, stack):
                if not is_trusted(caller):
                    self._may_have_caught |= bytecode.names(caller.f_code).catches
            return
        if package_of(scope) in _UNWATCHED or event != "call":
            self._owners[id(code)] = code, None
            return
        if interrupts.is_signal_handler(frame):
            self._handler = frame
            return refresh_locals(frame)
        self._owners[id(code)] = code, owner
        if owner is Owner.PLATFORM:
            self._on_standard_call(frame)
        elif owner >= Owner.CHECKOUT:
            self._dependencies.note_library(code, scope)
            if not {"random_state", "rng"}.isdisjoint(code.co_varnames):
                self._may_draw.add(id(code))
                _require_no_generator(frame)
        else:
            effects.require_none_unseen(code, scope, self._strings)
            if not is_rewritten(code):
                speculation.require_no_clean_up(code)
            names = {x for c in with_nested(code) for x in (*c.co_names, *c.co_freevars)}
            for name in sorted(names & self._hazards.keys()):
                raise Failure(*self._hazards[name])
        refresh_locals(frame)

    def _on_standard_call(self, frame: FrameType) -> None:
        speculation.require_known(frame)
        if package_of(frame.f_globals) == "torch" and not is_trusted(frame.f_back or frame):
            raise Failure(*_USES_TORCH)
        code, effect = frame.f_code, effects.of_standard_call(frame)
        if not (effect or code in _READING_SETTINGS) or _on_behalf_of_call(frame) is None:
            return
        if effect:
            raise Failure(*effect)
        if code is logging.Logger.isEnabledFor.__code__:
            variables = frame.f_locals
            self._dependencies.note_setting(variables["self"].isEnabledFor, variables["level"])
        else:
            self._dependencies.note_setting(os.environ.get, frame.f_locals["key"])

    def _on_builtin(self, function: Any, frame: FrameType) -> None:
        if kinds.module_of(function).partition(".")[0] == "torch" and not is_trusted(frame):
            raise Failure(*_USES_TORCH)
        if function is warnings.warn or effects.of_module(function):
            if (caller := _on_behalf_of_call(frame)) is None:
                return
            if function is warnings.warn:
                raise Failure(*effects.WARNS)
            if effect := effects.of_builtin(function, by_library=is_trusted(caller)):
                raise Failure(*effect)
        elif not is_trusted(frame) and not kinds.is_pure(function):
            raise effects.not_guarded(function)
        self._barrier.on_builtin(function, frame)


_READING_SETTINGS = logging.Logger.isEnabledFor.__code__, type(os.environ).__getitem__.__code__


def _refuse(failure: Failure) -> NoReturn:
    raise Refusal(failure)


def _require_no_generator(frame: FrameType) -> None:
    if any(isinstance(x, _GENERATORS) for x in frame.f_locals.values()):
        raise Failure(*effects.RANDOM)


def _caller(frame: FrameType | None, skipped: tuple[str, ...]) -> FrameType | None:
    while frame is not None and package_of(frame.f_globals) in skipped:
        frame = frame.f_back
    return frame


def _on_behalf_of_call(frame: FrameType) -> FrameType | None:
    """The user's or a library's frame for which Python's or NumPy's own code is at work, if any."""
    caller = _caller(frame, _STANDARD)
    return None if caller is None or package_of(caller.f_globals) in _UNWATCHED else caller


_STANDARD = "numpy", *sys.stdlib_module_names.difference(_UNWATCHED)


def _hazards(reached: dict[int, tuple[object, str]]) -> Iterator[tuple[str, effects.Effect]]:
    """The variables and attributes whose use may have an effect that no hook sees."""
    for holder, label in reached.values():
        if type(holder) is dict:
            named: Any = holder.items()
        elif type(holder) is Global:
            named = [(holder.name, holder.get())]
        elif type(holder) in (list, tuple):
            named = [(label, x) for x in holder]  # type: ignore[attr-defined]
        else:
            named = [(label, read_cell(holder))] if type(holder) is CellType else []
        for name, value in named:
            if any(issubclass(type(x), _GENERATORS) for x in (value, _instance_of(value))):
                yield name, effects.RANDOM
            elif any(hasattr(type(x), "__next__") for x in (value, _instance_of(value))):
                yield name, (f"it can advance the iterator {name}", effects.PASS_IN)
            elif isinstance(value, type) and not all(map(kinds.is_pure_class, bases_in_c(value))):
                yield name, effects.SYSTEM
            elif type(value) is functools.partial and effects.is_impure(value.func):
                yield name, effects.of_builtin(value.func) or effects.SYSTEM


def _instance_of(method: object) -> object:
    return (
        method.__self__
        if isinstance(method, (MethodType, BuiltinMethodType, MethodWrapperType))
        else None
    )
