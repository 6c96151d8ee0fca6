"""Watches the Python side of a recorded call, for effects that a graph would freeze or drop."""

import copyreg
import logging
import math
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any, Literal, NoReturn

import torch
from torch import Tensor

from xpcompile._core.function import context
from xpcompile._core.ir.expressions import Constant, call
from xpcompile._core.state import effects, kinds, speculation
from xpcompile._core.state.barrier import WriteBarrier
from xpcompile._core.state.effects import RANDOM
from xpcompile._core.state.walk import State
from xpcompile._core.trace.failures import Abort, Passing, as_failure, warned
from xpcompile._core.trace.host_calls import HostCallFinder
from xpcompile._core.util import advice, compat, interrupts
from xpcompile._core.util.aliases import Function
from xpcompile._core.util.errors import Failure, NeedsFirst
from xpcompile._core.util.hooks import profile_hook, refresh_locals
from xpcompile._core.util.origin import true_globals
from xpcompile._core.util.ownership import Owner, is_own_file, is_rewritten, owner_of, package_of

#: Whose a function is: xpcompile's "own", or "python" for the standard library's and NumPy's.
Kind = Literal["own", "user", "torch", "python", "library"]

#: Most calls are of these, so they are let through at once.
_PLAINLY_PURE = frozenset(map(id, (callable, getattr, hasattr, isinstance, issubclass, len)))
#: For the `Meter`, which hears of events in batches.
_PRICE_OF_EVENT, _BATCH = 4e-6, 256
_LONG_IMPORT = 100_000
_LOADERS = ("importlib", "_frozen_importlib", "linecache")
#: The settings that a package's arithmetic reads without any call, by the function that gets them.
_CONTEXTS = {"numpy": "geterr", "decimal": "getcontext"}
_LISTING_ENVIRONMENT = type(os.environ).__iter__.__code__, type(os.environ).__len__.__code__
_FRAMES = ("currentframe", "stack")
_GUARDED_ALREADY = (torch.is_grad_enabled, torch.get_default_dtype, torch.get_default_device)
_CONTROL_FLOW = torch.while_loop.__code__, torch.cond.__code__


class Monitor:
    def __init__(self, host_call_finder: HostCallFinder) -> None:
        self.tracer, self.host_call_finder = host_call_finder.tracer, host_call_finder
        #: The functions that have run and are not installed.
        self.codes: set[CodeType] = set()
        #: What has been consulted, such as log levels and the environment. Each is a getter and
        #: its arguments, with a label.
        self._settings: dict[tuple[Any, ...], str] = {}
        self._calls_modules = False
        self.mentions_random = self.ignores_warnings = False
        #: By the id of the code, which is slow to hash. `_met` keeps it alive.
        self._kinds: dict[int, Kind] = {}
        self._met: list[object] = []
        #: Those of Python's, NumPy's and torch's functions in which there is nothing to note.
        self._ordinary: set[int] = set()
        #: And those of the user's own, which may use only what can be guarded.
        self._untrusted: set[int] = set()
        #: And those that may draw from NumPy's global generator.
        self._drawing: set[int] = set()
        #: The frame of an import or of a signal's handler, which is no part of the call.
        self._ignored: FrameType | None = None
        self._barriers: list[WriteBarrier] = []
        self._entered: set[object] = set()
        self._is_broken = False
        self._events = self._import_events = 0

    @contextmanager
    def watching(self, on: bool = True) -> Iterator[None]:
        with profile_hook(self._event if on else None):
            yield
            self._is_broken |= on and sys.getprofile() != self._event

    def require_unbroken(self) -> None:
        """Python drops a hook in which a signal's handler raises, and the call may catch that."""
        if self._is_broken:
            raise Passing("it was interrupted")

    @contextmanager
    def protecting(self, state: State) -> Iterator[None]:
        """End the run inside before it changes any of `state`."""

        def refuse(failure: Failure) -> NoReturn:
            self.tracer.stop(failure)
            raise Abort

        barrier = WriteBarrier(
            state.protected, state.assigned, lambda x: isinstance(x, Tensor), refuse
        )
        barrier.is_lifted = lambda: self._ignored is not None
        self._barriers.append(barrier)
        try:
            with barrier.raised():
                yield
        finally:
            self._barriers.pop()

    @property
    def _is_blind(self) -> bool:
        """Whether no real call has shown that what runs now has no effect."""
        return bool(self.tracer.speculations) or self.tracer.notes.is_rewritten

    def enter(self, code: CodeType, scope: dict[str, object], owner: Owner) -> None:
        """Take in a function that is starting to run, and is not installed."""
        tracer = self.tracer
        is_blind = self._is_blind
        for state in dict.fromkeys([tracer.state, *tracer.speculations]):
            state.enter(code, scope, owner)
            if owner < Owner.CHECKOUT and (key := (id(code), state, is_blind)) not in self._entered:
                self._entered.add(key)
                state.require_traceable(code, scope, is_blind=is_blind)

    def add_settings(self) -> None:
        """Guard the settings outside the function's reach that the call has consulted."""
        state = self.tracer.state
        state.require_understood(self.tracer.notes.codes)
        for package in _CONTEXTS.keys() & set(state.packages_in_use()):
            getter = getattr(sys.modules[package], _CONTEXTS[package])
            self._settings[(getter,)] = f"{package}.{getter.__name__}()"
        for (getter, *args), label in self._settings.items():
            state.add(call(getter, *args), getter(*args), label)
        for hooks in compat.global_hooks() if self._calls_modules else ():
            state.add(Constant(hooks), hooks, "torch's global hooks")

    def on_warning(self, text: str) -> bool:
        """Returns whether to hide the warning."""
        tracer = self.tracer
        if self.ignores_warnings:
            return True
        if self._ignored is not None or context.CURRENT.get().engine is None:
            return False  # It comes from an import, or from a callback.
        if sys.getprofile() is None:  # A loop is running for real, and has met special data.
            tracer.stop(Passing("it issues a warning"))
        elif self._kinds.get(id(sys._getframe(2).f_code), "own") in ("own", "torch"):
            tracer.notes.torch_warned = True
        else:
            tracer.stop(warned())
        return bool(tracer.speculations)

    def _event(self, frame: FrameType, event: str, arg: Any) -> None:
        tracer = self.tracer
        self._events += 1
        if self._events % _BATCH == 0 and tracer.failure is None:
            self._charge(frame)
        if self._ignored is not None:
            if event == "return" and frame is self._ignored:
                self._ignored = None
                tracer.paused -= 1
            return
        if tracer.failure is not None:
            # A mode cannot be left from inside itself, nor at all from under another, nor while
            # torch's own Python is about to hand it a call.
            kind = self._kinds.get(id(frame.f_code)) or self._meet(frame)
            if (kind in ("user", "library") and tracer.leave()) or self._events % _BATCH == 0:
                sys.setprofile(None)
            return
        if tracer.paused > (self.host_call_finder.open is not None):
            return
        known = self._kinds.get(id(frame.f_code))
        if known is None and event == "call" and interrupts.is_signal_handler(frame):
            self._ignore(frame)
            return refresh_locals(frame)
        kind = known or self._meet(frame)
        if kind == "own" or event == "c_return":
            return
        tracer.paused += 1
        try:
            if event == "call":
                self._on_call(frame, kind)
            elif event == "c_call" and kind != "torch":
                self._on_builtin(arg, kind, frame)
            elif event == "c_call" and compat.sets_flag(arg):
                raise Failure("it changes a setting of torch", "Change it around the call.")
            elif event == "return" and kind == "library":
                self.host_call_finder.on_return(frame, arg)
        except Exception as error:
            interrupts.reraise(error)
            tracer.stop(as_failure(error), frame)
            tracer.leave()
        finally:
            tracer.paused -= 1
            if event == "call":
                refresh_locals(frame)

    def _ignore(self, frame: FrameType) -> None:
        self._ignored = frame
        self.tracer.paused += 1

    def _charge(self, frame: FrameType) -> None:
        meter = self.tracer.state.meter
        try:
            if self._ignored is None:
                return meter.charge(_BATCH * _PRICE_OF_EVENT)
            self._import_events += _BATCH
            if self._import_events > _LONG_IMPORT and math.isfinite(meter.allowance):
                raise Passing("it imports much, which is quicker unwatched and happens only once")
        except Failure as failure:
            if self.tracer.aborts:  # Not from here, which may be the midst of some clean-up.
                self.tracer.overdue = failure.detached()
            else:
                self._ignored = None
                self.tracer.stop(failure, frame)

    def _meet(self, frame: FrameType) -> Kind:
        """Say whose a function is, the first time that it runs."""
        code, scope, owner = frame.f_code, true_globals(frame.f_globals), owner_of(frame)
        self._met.append(code)
        self._kinds[id(code)] = kind = _kind_of(frame, owner)
        if owner is Owner.INSTALLED:
            self.tracer.state.libraries.note(code, scope)
        elif owner is not Owner.PLATFORM:
            self.codes.add(code)
            if owner < Owner.CHECKOUT:
                self.tracer.notes.codes.append(code)
                self._untrusted.add(id(code))
        if code.co_name == "__ua_function__":  # The uarray protocol keeps its choice in C.
            for name in [x for x in list(sys.modules) if x.endswith("uarray._uarray")]:
                self._settings[_backends, sys.modules[name]] = "the choice of a backend"
        if kind != "own" and "random" in " ".join(code.co_names):
            self.mentions_random = True
            self._drawing.update([id(code)] if kind in ("user", "library") else ())
        return kind

    def _on_call(self, frame: FrameType, kind: Kind) -> None:
        code = frame.f_code
        if self.tracer.needs_grad and not torch.is_grad_enabled() and _is_custom_forward(code):
            cause = "it uses a custom torch.autograd.Function"
            raise Failure(cause, "Compile the code around it.")
        is_guarded = kind in ("user", "library") and self.codes and code in self.codes
        if is_guarded and not is_rewritten(code):
            self.enter(code, frame.f_globals, owner_of(frame))
            if id(code) in self._untrusted:
                self.tracer.note_users_call(frame)
        if id(code) in self._drawing:
            effects.require_no_seeding(code)
            if self._is_blind:
                raise Failure(*RANDOM)
        if kind == "library":
            self.host_call_finder.on_call(frame)
        elif kind != "user":
            if self._is_blind:
                speculation.require_known(frame)
            if not code.co_argcount and self._is_users(frame.f_back):
                self._note_getter(frame.f_globals.get(code.co_name))
            if id(code) not in self._ordinary:
                self._on_standard_call(frame)

    def _is_users(self, frame: FrameType | None) -> bool:
        """What happens while data is at large is done again on each call."""
        return (
            frame is not None
            and id(frame.f_code) in self._untrusted
            and not self.host_call_finder.open
        )

    def _note_getter(self, function: Any) -> bool:
        """Guard what a function that the user calls returns, if it is the getter of a setting."""
        if not kinds.is_getter(function) or function in _GUARDED_ALREADY:
            return False
        try:
            function()
        except TypeError:  # It takes arguments, and so is about those.
            return False
        self._settings[(function,)] = f"{function.__name__}()"
        return True

    def _on_standard_call(self, frame: FrameType) -> None:
        """For a function of Python's, NumPy's or torch's."""
        module, code = str(frame.f_globals["__name__"]), frame.f_code
        caller = frame.f_back and self._kinds.get(id(frame.f_back.f_code))
        if code.co_name == "import_module" and self._is_users(frame.f_back):
            name = frame.f_locals["name"]
            self._settings[sys.modules.get, name] = f"the module {name}"
        # Loading installed code does not count, nor does a name made up for a library's own use.
        if module.startswith(_LOADERS) or (module == "uuid" and caller == "library"):
            self._ignore(frame)
        elif code is logging.Logger.isEnabledFor.__code__:
            logger, level = frame.f_locals["self"], frame.f_locals["level"]
            self._settings[logger.isEnabledFor, level] = f"the level of {logger.name}"
        elif code is torch.nn.Module.__call__.__code__:
            self._calls_modules = True
        elif code is type(os.environ).__getitem__.__code__:
            key = frame.f_locals["key"]
            self._settings[os.environ.get, key] = f"os.environ[{key!r}]"
        elif code is torch.distributions.Distribution.__init__.__code__:
            self._settings[(compat.validates_distributions,)] = "the validation of distributions"
        elif code is Tensor.__hash__.__code__:
            self.tracer.notes.hashes_tensors |= self._is_users(frame.f_back)
        elif code in _LISTING_ENVIRONMENT:
            self._settings[(_environment,)] = "os.environ"
        elif code in _CONTROL_FLOW:
            raise NeedsFirst("it uses torch's own control flow", advice.WHILE)
        elif _wraps_a_callee(module, frame):
            raise Failure(
                "it calls torch.compile, or a function under torch.compiler.disable",
                "Compile the code around that call.",
            )
        elif code.co_qualname == "checkpoint":
            raise Failure("it uses a checkpoint")
        elif module.startswith("torch.") and module.endswith(".random"):
            raise Failure(*RANDOM)
        elif effect := effects.of_standard_call(frame):
            raise Failure(*effect)
        elif module == "inspect" and code.co_name in _FRAMES and caller == "user":
            raise Failure("it looks at the stack")
        elif module not in ("uuid", "inspect") and not compat.is_compiler_wrapper(module, code):
            self._ordinary.add(id(code))

    def _on_builtin(self, function: Function, caller: Kind, frame: FrameType) -> None:
        if function is warnings.warn and not (self.ignores_warnings or _own_filter_swallows()):
            raise warned()
        if isinstance(getattr(function, "__self__", None), torch.Generator):
            raise Failure(*RANDOM)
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
        if not self._is_users(frame) or effects.of_module(function):
            return
        if function is sys._getframe or not (
            self._note_getter(function) or kinds.is_pure(function)
        ):
            raise effects.not_guarded(function)


def require_no_profiler() -> None:
    """A profiler that keeps its own stack would lose track while the monitor has its place."""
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


def _kind_of(frame: FrameType, owner: Owner) -> Kind:
    if is_own_file(frame.f_code.co_filename):
        return "own"
    if owner is not Owner.PLATFORM:
        return "user" if owner is Owner.USER else "library"
    return "torch" if package_of(frame.f_globals) == "torch" else "python"


def _is_custom_forward(code: CodeType) -> bool:
    """Whether ``Function.apply`` runs `code`. In torch 2.16 that has no frame of its own."""
    classes = torch.autograd.Function.__subclasses__()
    for cls in classes:
        classes += cls.__subclasses__()
        if code in (getattr(x, "__code__", None) for x in (cls.forward, cls.setup_context)):
            return True
    return False


def _wraps_a_callee(module: str, frame: FrameType) -> bool:
    """Whether it is a wrapper of Dynamo's around anything but torch's own insides."""
    if not compat.is_compiler_wrapper(module, frame.f_code):
        return False
    inner = str(getattr(frame.f_locals["fn"], "__globals__", {}).get("__name__"))
    return inner.partition(".")[0] != "torch" or "compile" in frame.f_code.co_name


def _own_filter_swallows() -> bool:
    """Whether the function has put a filter of its own in front, to ignore or raise warnings."""
    action, pattern, *_ = warnings.filters[0]
    return action in ("ignore", "error") and not hasattr(pattern, "decide")
