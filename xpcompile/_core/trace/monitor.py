"""Watches the Python side of a traced call, for effects that a graph would freeze or drop."""

import copyreg
import logging
import math
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any, Literal, NoReturn

from xpcompile._core.function import context
from xpcompile._core.ir.expressions import call
from xpcompile._core.state import effects, kinds, speculation
from xpcompile._core.state.barrier import WriteBarrier
from xpcompile._core.state.effects import RANDOM
from xpcompile._core.state.walk import PythonState
from xpcompile._core.trace.run import Abort, Run, warned
from xpcompile._core.util import advice, interrupts
from xpcompile._core.util.aliases import Function
from xpcompile._core.util.errors import Failure, Hint, as_failure
from xpcompile._core.util.hooks import profile_hook, refresh_locals
from xpcompile._core.util.origin import true_globals
from xpcompile._core.util.ownership import Owner, is_own_file, is_rewritten, owner_of

#: Who owns a function: "array" is the array library, "python" is the standard library or NumPy,
#: "library" is any other library, and "own" is xpcompile.
Kind = Literal["own", "user", "array", "python", "library"]

#: Most calls are of these, so they are let through at once.
_PLAINLY_PURE = frozenset(map(id, (callable, getattr, hasattr, isinstance, issubclass, len)))
#: The seconds that the `Meter` is charged for an event, and how many are charged at once.
_PRICE_OF_EVENT, _BATCH = 4e-6, 256
#: A call with a budget stops being traced once its imports have had this many events.
_LONG_IMPORT = 100_000
_LOADERS = ("importlib", "_frozen_importlib", "linecache")
#: The settings that a package's arithmetic reads without any call, by the function that gets them.
_CONTEXTS = {"numpy": "geterr", "decimal": "getcontext"}
_LISTING_ENVIRONMENT = type(os.environ).__iter__.__code__, type(os.environ).__len__.__code__
_FRAMES = ("currentframe", "stack")


class Observer:
    """What a `Monitor` needs to know about one array library. Its hooks may raise a `Failure`."""

    #: Whether speculative code that mentions "random" is taken to draw from NumPy's generator.
    suspects_random = True

    @property
    def is_on_host(self) -> bool:
        """Whether a library function is running that is going to become a host call."""
        return False

    def is_array(self, value: object) -> bool:
        """Return whether `value` is an array that is traced."""
        raise NotImplementedError

    def kind_of(self, frame: FrameType) -> Kind:
        """Return the `Kind` of a function that is Python's, NumPy's or an array library's."""
        raise NotImplementedError

    def on_call(self, frame: FrameType, kind: Kind) -> None:
        """Note that a function is starting."""

    def on_platform_call(self, monitor: "Monitor", frame: FrameType) -> bool:
        """Inspect a starting function of kind "array" or "python". Return whether it is handled.

        Otherwise the monitor applies its own rules, and may not ask about the same code again.
        """
        return False

    def on_builtin(self, function: Function, frame: FrameType, kind: Kind) -> None:
        """Note that `frame` is calling a function that is written in C."""

    def on_return(self, frame: FrameType, result: object) -> None:
        """Note that a function is returning, unless it is the array library's."""

    def guards_getter(self, function: object) -> bool:
        """Return whether what a getter returns is among the settings that are always guarded."""
        return False

    def excuses(self, frame: FrameType) -> bool:
        """Return whether `frame` works for the array library's tracing, and not for the call."""
        return False

    def leave(self) -> bool:
        """Remove the library's hooks once tracing has stopped. Return false if that must wait."""
        return True


class Monitor:
    """A profile hook that sees each call in a run, of Python's functions and of those in C."""

    def __init__(self, run: Run, observer: Observer) -> None:
        self.run, self._observer = run, observer
        #: The functions that have run and are not installed.
        self.codes: set[CodeType] = set()
        #: What has been consulted, such as log levels and the environment. Each is a getter and
        #: its arguments, with a label.
        self.settings: dict[tuple[Any, ...], str] = {}
        self.mentions_random = False
        #: Sees each function of the user's start, unless it is rewritten. May raise a `Failure`.
        self.on_users_call: Callable[[FrameType], None] = lambda frame: None
        #: The kind of each code object, by id since code is slow to hash. `_met` keeps it alive.
        self._kinds: dict[int, Kind] = {}
        self._met: list[object] = []
        #: The ids of the code of kind "array" or "python" in which there is nothing to note.
        self._ordinary: set[int] = set()
        #: The ids of the user's own code, which may use only what can be guarded.
        self._untrusted: set[int] = set()
        #: The ids of the code that may draw from NumPy's global generator.
        self._drawing: set[int] = set()
        #: The frame of an import or of a signal's handler, which is no part of the call.
        self._ignored: FrameType | None = None
        self._barriers: list[WriteBarrier] = []
        self._entered: set[object] = set()
        self._is_broken = False
        #: The events so far: all, those in imports, and those since tracing has stopped.
        self._events = self._import_events = self._late_events = 0

    @contextmanager
    def watching(self, on: bool = True) -> Iterator[None]:
        """Install the profile hook for the code inside, or suspend it if `on` is false."""
        with profile_hook(self._event if on else None), self.run.pausing_for_finalizers():
            yield
            self._is_broken |= on and sys.getprofile() != self._event

    def require_unbroken(self) -> None:
        """Raise a `Failure` if the hook was lost during the call.

        Python drops a hook in which a signal's handler raises, and the call may catch that.
        """
        if self._is_broken:
            raise Failure("it was interrupted", hint=Hint.OTHER_CALL)

    @contextmanager
    def protecting(self, state: PythonState) -> Iterator[None]:
        """End the run inside before it changes any of `state`."""

        def refuse(failure: Failure) -> NoReturn:
            self.run.stop(failure)
            raise Abort

        barrier = WriteBarrier(state.protected, state.assigned, self._observer.is_array, refuse)
        barrier.is_paused = lambda: self._ignored is not None
        self._barriers.append(barrier)
        try:
            with barrier.raised():
                yield
        finally:
            self._barriers.pop()

    def enter(self, code: CodeType, scope: dict[str, object], owner: Owner) -> None:
        """Guard what a starting function can reach. This is for code that is not installed."""
        run = self.run
        is_speculative = run.may_be_untaken
        for state in dict.fromkeys([run.state, *run.speculations]):
            state.enter(code, scope, owner)
            if (
                owner < Owner.CHECKOUT
                and (key := (id(code), state, is_speculative)) not in self._entered
            ):
                self._entered.add(key)
                state.require_traceable(code, scope, is_speculative=is_speculative)

    def add_settings(self) -> None:
        """Guard the settings outside the function's reach that the call has consulted."""
        state = self.run.state
        state.require_understood(self.run.notes.codes)
        for package in _CONTEXTS.keys() & set(state.packages_in_use()):
            getter = getattr(sys.modules[package], _CONTEXTS[package])
            self.settings[(getter,)] = f"{package}.{getter.__name__}()"
        for (getter, *args), label in self.settings.items():
            state.add(call(getter, *args), getter(*args), label)

    def on_warning(self, text: str) -> bool:
        """Note a warning, which may stop the trace, and return whether to hide it."""
        run = self.run
        if self._ignored is not None or context.CURRENT.get().engine is None:
            return False  # It comes from an import, or from a callback.
        if sys.getprofile() is None:  # A loop is running plain, and has met special data.
            run.stop(Failure("it issues a warning", hint=Hint.OTHER_CALL))
        elif self._kinds.get(id(sys._getframe(2).f_code), "own") in ("own", "array"):
            run.notes.torch_warned = True
        else:
            run.stop(warned())
        return bool(run.speculations)

    def _event(self, frame: FrameType, event: str, arg: Any) -> None:
        run = self.run
        self._events += 1
        if self._events % _BATCH == 0 and run.failure is None:
            self._charge(frame)
        if self._ignored is not None:
            if event == "return" and frame is self._ignored:
                self._ignored = None
                run.paused -= 1
            return
        if run.failure is not None:
            # A mode cannot be left from inside itself, nor at all from under another, nor while
            # torch's own Python is about to hand it a call.
            kind = self._kinds.get(id(frame.f_code)) or self._meet(frame)
            self._late_events += 1
            has_left = kind in ("user", "library") and self._observer.leave()
            if has_left or self._late_events > _BATCH:
                sys.setprofile(None)
            return
        # A host call counts as one pause, during which the monitor keeps watching.
        if run.paused and run.paused > self._observer.is_on_host:
            return
        known = self._kinds.get(id(frame.f_code))
        if known is None and event == "call" and interrupts.is_signal_handler(frame):
            self._ignore(frame)
            return refresh_locals(frame)
        kind = known or self._meet(frame)
        if kind == "own" or event == "c_return":
            return
        run.paused += 1
        try:
            if event == "call":
                self._on_call(frame, kind)
            elif event == "c_call":
                self._observer.on_builtin(arg, frame, kind)
                if kind != "array":
                    self._on_builtin(arg, kind, frame)
            elif event == "return" and kind != "array":
                self._observer.on_return(frame, arg)
        except Exception as error:
            interrupts.reraise(error)
            if not self._observer.excuses(frame):
                run.stop(as_failure(error), frame)
                self._observer.leave()
        finally:
            run.paused -= 1
            if event == "call":
                refresh_locals(frame)

    def _ignore(self, frame: FrameType) -> None:
        """Pause tracing until `frame` returns."""
        self._ignored = frame
        self.run.paused += 1

    def _charge(self, frame: FrameType) -> None:
        """Charge the meter for a batch of events, and stop the trace if the budget is used up."""
        meter = self.run.state.meter
        try:
            if self._ignored is None:
                return meter.charge(_BATCH * _PRICE_OF_EVENT)
            self._import_events += _BATCH
            if self._import_events > _LONG_IMPORT and math.isfinite(meter.allowance):
                raise Failure(
                    "it imports much, which is quicker unwatched and happens only once",
                    hint=Hint.OTHER_CALL,
                )
        except Failure as failure:
            if self.run.aborts:  # Not from here, which may be the midst of some clean-up.
                self.run.overdue = failure.copy()
            else:
                self._ignored = None
                self.run.stop(failure, frame)

    def _meet(self, frame: FrameType) -> Kind:
        """Classify a function the first time that it runs, and return its `Kind`."""
        code, scope, owner = frame.f_code, true_globals(frame.f_globals), owner_of(frame)
        self._met.append(code)
        self._kinds[id(code)] = kind = self._kind_of(frame, owner)
        if owner is Owner.INSTALLED:
            self.run.state.libraries.note(code, scope)
        elif owner is not Owner.PLATFORM:
            self.codes.add(code)
            if owner < Owner.CHECKOUT:
                self.run.notes.codes.append(code)
                self._untrusted.add(id(code))
        if code.co_name == "__ua_function__":  # The uarray protocol keeps its choice in C.
            for name in [x for x in list(sys.modules) if x.endswith("uarray._uarray")]:
                self.settings[_backends, sys.modules[name]] = "the choice of a backend"
        if kind != "own" and "random" in " ".join(code.co_names):
            self.mentions_random = True
            self._drawing.update([id(code)] if kind in ("user", "library") else ())
        return kind

    def _kind_of(self, frame: FrameType, owner: Owner) -> Kind:
        if is_own_file(frame.f_code.co_filename):
            return "own"
        if owner is Owner.PLATFORM:
            return self._observer.kind_of(frame)
        return "user" if owner is Owner.USER else "library"

    def _on_call(self, frame: FrameType, kind: Kind) -> None:
        code = frame.f_code
        is_guarded = kind in ("user", "library") and self.codes and code in self.codes
        if is_guarded and not is_rewritten(code):
            self.enter(code, frame.f_globals, owner_of(frame))
            self.on_users_call(frame)
        if id(code) in self._drawing:
            effects.require_no_seeding(code)
            if self.run.may_be_untaken and self._observer.suspects_random:
                raise Failure(*RANDOM)
        self._observer.on_call(frame, kind)
        if kind in ("array", "python"):
            if self.run.may_be_untaken:
                speculation.require_known(frame)
            if not code.co_argcount and self.is_users(frame.f_back):
                self._note_getter(frame.f_globals.get(code.co_name))
            if id(code) not in self._ordinary:
                self._on_standard_call(frame)

    def is_users(self, frame: FrameType | None) -> bool:
        """Return whether `frame` runs the user's code, whose reads have to be guarded.

        Code inside a host call does not count, since it runs again on each call.
        """
        return (
            frame is not None
            and id(frame.f_code) in self._untrusted
            and not self._observer.is_on_host
        )

    def _note_getter(self, function: Any) -> bool:
        """Guard the result of a function if it is a setting's getter, and return whether it is."""
        if not kinds.is_getter(function) or self._observer.guards_getter(function):
            return False
        try:
            function()
        except TypeError:  # It takes arguments, and so is about those.
            return False
        self.settings[(function,)] = f"{function.__name__}()"
        return True

    def _on_standard_call(self, frame: FrameType) -> None:
        """Guard or refuse the call of a function of Python's, NumPy's or the array library's."""
        module, code = str(frame.f_globals["__name__"]), frame.f_code
        caller = frame.f_back and self._kinds.get(id(frame.f_back.f_code))
        if code.co_name == "import_module" and self.is_users(frame.f_back):
            name = frame.f_locals["name"]
            self.settings[sys.modules.get, name] = f"the module {name}"
        # Loading installed code does not count, nor does a name made up for a library's own use.
        if module.startswith(_LOADERS) or (module == "uuid" and caller == "library"):
            self._ignore(frame)
        elif module == "logging" and code.co_name in ("getLogger", "getLevelName"):
            if self.is_users(frame.f_back):
                key = frame.f_locals[code.co_varnames[0]]
                self.settings[getattr(logging, code.co_name), key] = f"{code.co_name}({key!r})"
        elif code is logging.Logger.isEnabledFor.__code__:
            logger, level = frame.f_locals["self"], frame.f_locals["level"]
            self.settings[logger.isEnabledFor, level] = f"the level of {logger.name}"
        elif self._observer.on_platform_call(self, frame):
            return
        elif code is type(os.environ).__getitem__.__code__:
            key = frame.f_locals["key"]
            self.settings[os.environ.get, key] = f"os.environ[{key!r}]"
        elif code in _LISTING_ENVIRONMENT:
            self.settings[(_environment,)] = "os.environ"
        elif effect := effects.of_standard_call(frame):
            raise Failure(*effect)
        elif module == "inspect" and code.co_name in _FRAMES and caller == "user":
            raise Failure("it looks at the stack")
        elif module not in ("uuid", "inspect"):
            self._ordinary.add(id(code))

    def _on_builtin(self, function: Function, caller: Kind, frame: FrameType) -> None:
        if function is warnings.warn and not _own_filter_swallows():
            raise warned()
        if id(function) in _PLAINLY_PURE:
            return
        is_trusted = id(frame.f_code) not in self._untrusted
        is_lenient = caller == "library" and (
            is_trusted or effects.of_module(function) is effects.CLOCK
        )
        if effect := effects.of_builtin(function, by_library=is_lenient):
            raise Failure(*effect)
        for barrier in self._barriers:
            barrier.on_builtin(function, frame)
        if not self.is_users(frame) or effects.of_module(function):
            return
        if function is sys._getframe or not (
            self._note_getter(function) or kinds.is_pure(function)
        ):
            raise effects.not_guarded(function)


def require_no_profiler() -> None:
    """Raise a `Failure` under a profiler that keeps a stack, which the monitor would upset."""
    hook = sys.getprofile()
    if not (
        hook is None or hasattr(hook, "enable") or type(getattr(hook, "__self__", 0)) is Monitor
    ):
        remedy = advice.ForCaller("Warm it up first, or use cProfile.")
        raise Failure("a profiler is running, and it has no graph yet", remedy)


def _backends(uarray: Any) -> str:
    state = uarray.get_state()
    return repr(copyreg.dispatch_table[type(state)](state)[1])


def _environment() -> tuple[str, ...]:
    return tuple(os.environ)


def _own_filter_swallows() -> bool:
    """Return whether the function has put its own filter in front, to ignore or raise warnings."""
    action, pattern, *_ = warnings.filters[0]
    return action in ("ignore", "error") and not hasattr(pattern, "decide")
