"""Helpers for setting, writing and suspending profile and trace hooks."""

import ctypes
import functools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any, ParamSpec, TypeVar


@contextmanager
def profile_hook(hook: Callable[[FrameType, str, Any], object] | None) -> Iterator[None]:
    """Set the profile hook of this thread, and give a profiler its place back afterwards."""
    before: Any = sys.getprofile()
    try:
        sys.setprofile(hook)
        yield
    finally:
        if hasattr(before, "enable"):  # cProfile, which cannot be set from Python.
            sys.setprofile(None)
            before.enable()
        else:
            sys.setprofile(before)


def refresh_locals(frame: FrameType) -> None:
    """Update the frame's snapshot of ``f_locals``. Call this last in a hook that has read it.

    Python 3.11 writes that snapshot back to the frame's cells when the hook returns. An old one
    would undo what another thread has assigned since.
    """
    if frame.f_code.co_freevars:
        frame.f_locals  # noqa: B018


P = ParamSpec("P")
R = TypeVar("R")

_thread_state = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_Get", ctypes.pythonapi))
_suspend, _resume = (
    ctypes.PYFUNCTYPE(None, ctypes.c_void_p)((name, ctypes.pythonapi))
    for name in ("PyThreadState_EnterTracing", "PyThreadState_LeaveTracing")
)


def unwatched(fn: Callable[P, R]) -> Callable[P, R]:
    """Hide the calls of `fn` from profilers and debuggers, except under `call_watched`.

    The profile hook would otherwise run for each call in xpcompile's own work. Taking it off and on
    again costs as much from Python 3.12 on, where that rewrites the bytecode of every frame on the
    stack. The C API has a switch that only suspends it.
    """

    @functools.wraps(fn)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        state = _thread_state()
        try:
            _suspend(state)
            return fn(*args, **kwargs)
        finally:
            _resume(state)

    return run


def call_watched(fn: Callable[..., R], args: Sequence[object], kwargs: Mapping[str, object]) -> R:
    """Call `fn` in sight of profilers and debuggers, although its caller is `unwatched`."""
    result: R = sys.call_tracing(_resumed, (fn, args, kwargs))
    return result


def _resumed(fn: Callable[..., R], args: Sequence[object], kwargs: Mapping[str, object]) -> R:
    # Python 3.11 does not notice that it may trace again until the next switch.
    _suspend(state := _thread_state())
    _resume(state)
    return fn(*args, **kwargs)
