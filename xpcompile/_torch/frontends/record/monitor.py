"""Watches the Python side of a recorded call, for effects that a graph would freeze or drop."""

import contextvars
import io
import logging
import os
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, FrameType, ModuleType
from typing import Any

import numpy as np
import torch

from xpcompile._core import advice, bytecode, context
from xpcompile._core.aliases import Function
from xpcompile._core.errors import Obstacle
from xpcompile._core.origin import is_installed, is_library, is_own_file
from xpcompile._torch import compat
from xpcompile._torch.frontends.record.escapes import Escapes
from xpcompile._torch.frontends.record.obstacles import Passing, as_obstacle, warned
from xpcompile._torch.frontends.record.recorder import Recorder
from xpcompile._torch.ir.expressions import Constant, item, method
from xpcompile._torch.state.facts import contents, rewind
from xpcompile._torch.state.walk import State

_PASS_IN = "Do that outside the function, and pass in the result."
_RANDOM = "it draws random numbers", _PASS_IN
_OUTPUT = "it prints, logs or uses a file", advice.CALLBACK
_SYSTEM = "it calls the operating system", _PASS_IN
_CLOCK = "it reads the clock", _PASS_IN
_THREADS = "it hands work to another thread or process", _PASS_IN

#: What is written in C and has effects: whole modules, and single functions.
_EFFECTS = {
    **dict.fromkeys(("time", "datetime.now", "datetime.today", "datetime.utcnow"), _CLOCK),
    **dict.fromkeys(("io", "builtins.print", "builtins.input", "builtins.breakpoint"), _OUTPUT),
    **dict.fromkeys(("random", "posix.urandom", "nt.urandom"), _RANDOM),
    **dict.fromkeys(("posix", "nt", "socket", "sqlite3", "uuid", "select"), _SYSTEM),
}
_HARMLESS = ("fspath", "cpu_count", "sched_getaffinity", "_path_normpath", "_path_splitroot_ex")
#: What the user's own code may call in C. Any other extension could keep state out of sight.
_PURE = frozenset(
    "builtins math cmath numpy torch scipy itertools collections operator functools abc re sre "
    "struct contextvars bisect heapq thread warnings sys wrapt decimal datetime typing "
    "weakref".split()
)
_CONCURRENT = ("asyncio", "concurrent", "multiprocessing", "queue", "subprocess")


class Monitor:
    def __init__(self, recorder: Recorder, escapes: Escapes) -> None:
        self.recorder = recorder
        self.escapes = escapes
        #: The functions that have run and are not installed.
        self.codes: set[CodeType] = set()
        #: The thread-local settings and switches of the installed functions that have run.
        self._settings: dict[tuple[str, str], dict[str, object]] = {}
        self._environment: set[str] = set()
        #: The loggers that were asked whether to log, each with the level.
        self._loggers: dict[tuple[logging.Logger, int], None] = {}
        self._calls_modules = False
        #: Whether torch has warned. Many of its warnings come only once.
        self.torch_warned = False
        self.mentions_random = False
        self._kinds: dict[CodeType, str] = {}
        self._ignored: FrameType | None = None

    @contextmanager
    def watching(self, on: bool = True) -> Iterator[None]:
        before = sys.getprofile()
        sys.setprofile(self._event if on else None)
        try:
            yield
        finally:
            if hasattr(before, "enable"):  # cProfile, which cannot be set from Python.
                sys.setprofile(None)
                before.enable()  # type: ignore[union-attr]
            else:
                sys.setprofile(before)

    def add_settings(self, state: State) -> None:
        """Guard the settings outside the function's reach that the call has consulted."""
        for (module, name), scope in self._settings.items():
            state.add(item(scope, name), scope[name], f"{module}.{name}")
        for key in sorted(self._environment):
            state.add(method(os.environ, "get", key), os.environ.get(key), f"os.environ[{key!r}]")
        for logger, level in self._loggers:
            source = method(logger, "isEnabledFor", level)
            state.add(source, logger.isEnabledFor(level), f"the level of {logger.name}")
        for hooks in compat.global_hooks() if self._calls_modules else ():
            state.add(Constant(hooks), hooks, "torch's global hooks")

    def on_warning(self, text: str) -> bool:
        """Returns whether to hide the warning."""
        recorder = self.recorder
        if self._ignored is not None or context.CURRENT.get().engine is None:
            return False  # It comes from an import, or from a callback.
        if sys.getprofile() is None:  # A loop is running for real, and has met special data.
            recorder.stop(Passing("it issues a warning"))
        elif self._kinds.get(sys._getframe(2).f_code, "own") in ("own", "torch"):
            self.torch_warned = True
        else:
            recorder.stop(warned())
        return bool(recorder.speculating)

    def _event(self, frame: FrameType, event: str, arg: Any) -> None:
        recorder = self.recorder
        if self._ignored is not None:
            if event == "return" and frame is self._ignored:
                self._ignored = None
                recorder.paused -= 1
            return
        if recorder.obstacle is not None:
            recorder.leave()
            sys.setprofile(None)
            return
        if recorder.paused > (self.escapes.open is not None):
            return
        kind = self._kinds.get(frame.f_code) or self._meet(frame)
        if kind == "own":
            return
        with recorder.pause():
            try:
                if event == "call":
                    self._on_call(frame, kind)
                elif event == "c_call" and kind != "torch":
                    self._on_builtin(arg, kind)
                elif event == "return" and kind == "library":
                    self.escapes.on_return(frame, arg)
            except Exception as error:
                recorder.stop(as_obstacle(error), frame)
                recorder.leave()

    def _meet(self, frame: FrameType) -> str:
        """Say whose a function is, the first time that it runs."""
        code, scope = frame.f_code, frame.f_globals
        module = str(scope.get("__name__"))
        package = module.partition(".")[0]
        if is_own_file(code.co_filename):
            kind = "own"
        elif not is_library(scope):
            kind = "user"
        elif package == "torch":
            kind = "torch"
        elif package == "numpy" or (package in sys.stdlib_module_names and is_installed(scope)):
            kind = "python"
        else:
            kind = "library"
        if kind in ("user", "library") and not is_installed(scope):
            self.codes.add(code)
        elif kind in ("user", "library"):
            for name in bytecode.names(code).globals:
                if isinstance(scope.get(name), (bool, threading.local, contextvars.ContextVar)):
                    self._settings[module, name] = scope
        self._kinds[code] = kind
        self.mentions_random |= kind != "own" and any("random" in name for name in code.co_names)
        return kind

    def _on_call(self, frame: FrameType, kind: str) -> None:
        code = frame.f_code
        if code in self.codes:
            for state in (self.recorder.state, *self.recorder.sandboxes):
                state.enter(frame)
        if kind == "library":
            self.escapes.on_call(frame)
        elif kind == "user":
            return
        elif self._is_housekeeping(frame):
            self._ignored = frame
            self.recorder.paused += 1
        elif code is logging.Logger.isEnabledFor.__code__:
            self._loggers[frame.f_locals["self"], frame.f_locals["level"]] = None
        elif code is torch.nn.Module.__call__.__code__:
            self._calls_modules = True
        elif code is _ENVIRON_GET:
            self._environment.add(frame.f_locals["key"])
        else:
            self._on_standard_call(frame)

    def _is_housekeeping(self, frame: FrameType) -> bool:
        """Whether a function loads installed code, or makes up a name for a library's own use."""
        module = str(frame.f_globals["__name__"])
        if module == "uuid" and frame.f_back is not None:
            return self._kinds.get(frame.f_back.f_code) == "library"
        return module.startswith(("importlib", "_frozen_importlib", "linecache"))

    def _on_standard_call(self, frame: FrameType) -> None:
        module, code = frame.f_globals["__name__"], frame.f_code
        name = code.co_qualname
        if code in _CONTROL_FLOW or (
            compat.is_compiler_wrapper(module, code) and self._is_meant(frame)
        ):
            raise Obstacle(
                "it calls torch.compile, torch's own control flow, or a function that "
                "torch.compiler.disable keeps out of graphs",
                advice.WHILE if code in _CONTROL_FLOW else "Compile the code around that call.",
            )
        if name == "checkpoint":
            raise Obstacle("it uses a checkpoint")
        if code is _APPLY and self.recorder.needs_grad:
            raise Obstacle(
                "it uses a custom torch.autograd.Function", "Compile the code around it."
            )
        if module == "torch.random":
            raise Obstacle(*_RANDOM)
        if module == "logging" and code.co_name == "_log":
            raise Obstacle(*_OUTPUT)
        if module.partition(".")[0] in _CONCURRENT or name in ("Thread.start", "Condition.wait"):
            raise Obstacle(*_THREADS)

    def _is_meant(self, wrapper: FrameType) -> bool:
        """Whether a wrapper of Dynamo's is around anything but torch's own insides."""
        scope = getattr(wrapper.f_locals["fn"], "__globals__", {})
        return (
            str(scope.get("__name__")).partition(".")[0] != "torch"
            or "compile" in wrapper.f_code.co_name
        )

    def _on_builtin(self, function: Function, caller: str) -> None:
        if function is warnings.warn and not _own_filter_swallows():
            raise warned()
        module = _module_of(function)
        effect = _effect_of(module, function)
        # A library times itself, and builds messages in memory. If either gets into the result,
        # two recordings differ.
        in_memory = isinstance(getattr(function, "__self__", None), (io.StringIO, io.BytesIO))
        if effect is not None and not (caller == "library" and (effect is _CLOCK or in_memory)):
            raise Obstacle(*effect)
        if caller == "user" and module.partition(".")[0].lstrip("_") not in _PURE:
            cause = f"it calls {module}.{function.__name__}, whose effects cannot be seen"
            raise Obstacle(cause, _PASS_IN)


def _module_of(function: Function) -> str:
    """The module that a function or method written in C belongs to."""
    owner = getattr(function, "__self__", None)
    if owner is None or isinstance(owner, ModuleType):
        return str(getattr(owner, "__name__", None) or function.__module__ or "builtins")
    cls = owner if isinstance(owner, type) else type(owner)
    return next((base for base in cls.__mro__ if function.__name__ in vars(base)), cls).__module__


def _effect_of(module: str, function: Function) -> tuple[str, str] | None:
    name = function.__name__
    if name in _HARMLESS:
        return None
    return _EFFECTS.get(f"{module.lstrip('_')}.{name}") or _EFFECTS.get(module.lstrip("_"))


_APPLY = torch.autograd.Function.apply.__code__
_CONTROL_FLOW = torch.while_loop.__code__, torch.cond.__code__
_ENVIRON_GET = type(os.environ).__getitem__.__code__


def _own_filter_swallows() -> bool:
    """Whether the function has put a filter of its own in front, to ignore or raise warnings."""
    action, pattern, *_ = warnings.filters[0]
    return action in ("ignore", "error") and not hasattr(pattern, "decide")


class NumpyRandom:
    """NumPy's global generator. Unlike Python's and torch's, it draws without leaving a trace."""

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._generator = np.random.random.__self__  # type: ignore[attr-defined]
        self._state = contents(self._generator)

    def has_advanced(self) -> bool:
        """Whether the call has drawn from it, rather than some other thread."""
        return self._monitor.mentions_random and contents(self._generator) != self._state

    def rewind(self) -> None:
        if self.has_advanced():
            rewind(self._generator, self._state)


def drew_random_numbers() -> Obstacle:
    return Obstacle(*_RANDOM)
