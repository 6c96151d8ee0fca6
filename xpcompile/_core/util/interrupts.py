"""Tells the exceptions that come from outside a call from those that the call itself raises.

A signal handler, or another thread, can raise at any line. Where xpcompile would take an error for
a reason to run plain, it calls `reraise` first, so that a timeout still reaches the caller.
"""

import contextlib
import dis
import inspect
import itertools
import sys
import threading
import traceback
from collections.abc import Iterator
from types import FrameType

import numpy as np

from xpcompile._core.util.cleanup import Cleanup

#: The packages whose classes of exceptions may be raised by code that is written in C.
_RAISED_IN_C = frozenset({"jax", "jaxlib", "numpy", "scipy", "torch", *sys.stdlib_module_names})


def reraise(error: BaseException) -> None:
    """Raise the interrupt that `error` is, or that a compiler has wrapped in it, if any."""
    cause: BaseException | None = error
    while cause is not None:
        if is_interrupt(cause):
            raise cause
        cause = cause.__cause__


@contextlib.contextmanager
def suppress(*kinds: type[BaseException]) -> Iterator[None]:
    """Suppress `kinds`, but let interrupts pass, even a `TimeoutError`, which is an `OSError`."""
    try:
        yield
    except kinds as error:
        reraise(error)


@contextlib.contextmanager
def from_finalizers() -> Iterator[None]:
    """Catch an interrupt that strikes in a finalizer, and raise it at the end of the block.

    Python would drop it. A signal that comes during a garbage collection is likely to strike there,
    and tracing sets off many collections.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before, dropped = sys.unraisablehook, list[BaseException]()

    def hook(unraisable: "sys.UnraisableHookArgs") -> None:
        frames = [frame for frame, _ in traceback.walk_tb(unraisable.exc_traceback)]
        error = unraisable.exc_value
        if error and (isinstance(error, KeyboardInterrupt) or any(map(is_signal_handler, frames))):
            dropped.append(error)
        else:
            before(unraisable)

    try:
        with Cleanup(setattr, sys, "unraisablehook", before):
            sys.unraisablehook = hook
            yield
    finally:
        if dropped:
            raise dropped.pop()


class Recovery(Cleanup):
    """The outermost `Cleanup` of a call that no graph has served.

    After an interrupt, it restores ``numpy.errstate`` too, whose blocks may have been left open.
    """

    def __init__(self) -> None:
        super().__init__(lambda: None)
        self._errors = np.geterr()

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> None:
        super().__exit__(kind, error, _)
        if error is not None and is_interrupt(error):
            np.seterr(**self._errors)


def is_interrupt(error: BaseException) -> bool:
    """Return whether a signal handler or another thread has raised `error`."""
    if isinstance(error, KeyboardInterrupt):
        return True
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    # The first frame has caught it. That may be part of a handler which calls xpcompile.
    return any(map(is_signal_handler, frames[1:])) or _is_asynchronous(error)


def is_signal_handler(frame: FrameType) -> bool:
    """Return whether Python has made this call for a signal.

    Such a call gets the number of the signal, and then the very frame that it interrupts.
    """
    caller, code = frame.f_back, frame.f_code
    has_varargs = bool(code.co_flags & inspect.CO_VARARGS)
    if caller is None or not (code.co_argcount >= 2 or has_varargs):
        return False
    variables = frame.f_locals
    args = [variables.get(name) for name in code.co_varnames[: code.co_argcount]]
    more = has_varargs and variables.get(code.co_varnames[len(args) + code.co_kwonlyargcount])
    args += more if type(more) is tuple else ()
    pairs = itertools.pairwise(args)
    return any(type(number) is int and interrupted is caller for number, interrupted in pairs)


def _is_asynchronous(error: BaseException) -> bool:
    """Return whether another thread seems to have raised `error` in this one.

    ``PyThreadState_SetAsyncExc`` leaves no frame. So the sign is that neither a ``raise`` nor C
    code explains the exception.
    """
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    if last is None or last.tb_lasti < 0:
        return False  # Cython makes up frames, which have no bytecode.
    if "RAISE" in dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]]:
        return False
    package = type(error).__module__.lstrip("_").partition(".")[0]
    return type(error) is TimeoutError or package not in _RAISED_IN_C
