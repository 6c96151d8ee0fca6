"""Helpers for setting, writing and suspending profile and trace hooks."""

import ctypes
import functools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any, ParamSpec, TypeVar

from xpcompile._core.util.cleanup import Cleanup

Hook = Callable[[FrameType, str, Any], Any]


@contextmanager
def profile_hook(hook: Hook | None) -> Iterator[None]:
    """Set the profile hook of this thread, and give a profiler its place back afterwards."""
    with Cleanup(_restore_profiler, sys.getprofile()):
        sys.setprofile(hook)
        yield


def _restore_profiler(profiler: Any) -> None:
    if hasattr(profiler, "enable"):  # cProfile, which cannot be set from Python.
        sys.setprofile(None)
        profiler.enable()
    else:
        sys.setprofile(profiler)


def for_opcodes(hook: Hook) -> tuple[Hook, Callable[[], None]]:
    """Return a trace function for a `hook` that asks for opcodes, and what to call before its end.

    Python 3.12 crashes in a frame that asks for opcodes, if its thread has no trace function and
    another thread has one. So there, a frame stops asking whenever that may come about.
    """
    asking: set[FrameType] = set()

    def release(*frames: FrameType) -> None:
        for frame in frames or list(asking):
            frame.f_trace_opcodes = False
            asking.discard(frame)

    def guarded(inner: Hook) -> Hook:
        def on_event(frame: FrameType, event: str, arg: object) -> Hook | None:
            try:
                local = inner(frame, event, arg)
            except BaseException:  # Python is about to remove the trace function.
                release(frame, *asking)
                raise
            if sys.gettrace() is None:
                release(frame, *asking)
            elif event == "return":  # A generator may go on at any time.
                release(frame)
            elif local is not None:
                asking.add(frame)
            return on_event if local is inner else local and guarded(local)

        return on_event

    if sys.version_info[:2] != (3, 12):
        return hook, release
    never_run: Any = (x for x in ())
    never_run.gi_frame.f_trace_opcodes = True  # Some frame must ask before the hook is set.
    return guarded(hook), release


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
