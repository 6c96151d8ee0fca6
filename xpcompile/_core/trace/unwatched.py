"""Hides xpcompile's own work from the profile hook, which would be called for each step of it.

Taking the hook off and on again costs as much from Python 3.12 on, where that rewrites the bytecode
of every frame on the stack. The C API has a switch that only suspends it.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")

_thread_state = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_Get", ctypes.pythonapi))
_suspend, _resume = (
    ctypes.PYFUNCTYPE(None, ctypes.c_void_p)((name, ctypes.pythonapi))
    for name in ("PyThreadState_EnterTracing", "PyThreadState_LeaveTracing")
)


def unwatched(fn: Callable[P, R]) -> Callable[P, R]:
    """`fn`, unseen by profilers and debuggers. ``sys.call_tracing`` lets them see a part of it."""

    @functools.wraps(fn)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        state = _thread_state()
        try:
            _suspend(state)
            return fn(*args, **kwargs)
        finally:
            _resume(state)

    return run
