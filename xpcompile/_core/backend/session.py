"""The lock and the silence that surround a compile, and their handling across a fork."""

import functools
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from xpcompile._core.util import compat, interrupts
from xpcompile._core.util.errors import Failure, unloadable
from xpcompile._core.util.warning_filters import warning_filter


@contextmanager
def _quiet() -> Iterator[None]:
    """Hide this thread's warnings. What the user has asked for with ``TORCH_LOGS`` gets through."""
    thread = threading.get_ident()

    def is_wanted(record: logging.LogRecord) -> bool:
        return record.thread != thread or record.levelno < logging.WARNING

    with ExitStack() as stack:
        stack.enter_context(warning_filter(lambda text: True))
        for name, logger in list(logging.root.manager.loggerDict.items()):
            for handler in getattr(logger, "handlers", ()) if name.startswith("torch") else ():
                handler.addFilter(is_wanted)
                stack.callback(handler.removeFilter, is_wanted)
        yield


@contextmanager
def _keeping_interrupts() -> Iterator[None]:
    """Re-raise on exit what a signal handler has raised. Dynamo's guards swallow even Ctrl-C."""
    raised: list[BaseException] = []

    def handle(handler: Callable[..., object], *args: object) -> None:
        try:
            handler(*args)
        except BaseException as error:
            raised.append(error)
            raise

    with ExitStack() as stack:
        is_main = threading.current_thread() is threading.main_thread()
        for number in signal.Signals if is_main else ():
            if callable(handler := signal.getsignal(number)):
                stack.callback(signal.signal, number, handler)
                signal.signal(number, functools.partial(handle, handler))
        try:
            yield
        finally:
            if raised:
                raise raised.pop() from None


class _Process:
    """The state of compiling in this process."""

    lock = threading.RLock()
    has_compiled = False
    #: Whether this is a fork of a process that had compiled. A fork lacks the parent's threads.
    is_forked = False


@contextmanager
def session() -> Iterator[None]:
    """Hold the lock for compiling, and hide the warnings that torch gives about its internals."""
    expect_kernels()
    with _keeping_interrupts(), _Process.lock, _quiet():
        yield


def require_compiler() -> None:
    """Import Dynamo, or raise a `Failure`."""
    if (failure := _import_dynamo()) is not None:
        raise failure.copy()


@functools.cache  # A second try would find its modules half imported.
def _import_dynamo() -> Failure | None:
    try:
        compat.dynamo_config  # noqa: B018
    except Exception as error:
        interrupts.reraise(error)
        return unloadable("torch", error)
    return None


def expect_kernels() -> None:
    """Note that xpcompile's own use of torch may start OpenMP's threads, which a fork lacks."""
    _Process.has_compiled = True


def is_forked() -> bool:
    """Return whether this process is a fork of one that may have started OpenMP's threads."""
    return _Process.is_forked


def _in_child() -> None:
    _Process.lock = threading.RLock()
    _Process.is_forked = _Process.has_compiled
    if _Process.is_forked and (torch := sys.modules.get("torch")):
        torch.set_num_threads(1)  # A kernel that waits for OpenMP's threads would hang.


if hasattr(os, "register_at_fork"):
    # A fork waits for a compile in another thread, since the child could never release its locks.
    os.register_at_fork(
        before=lambda: _Process.lock.acquire(),
        after_in_parent=lambda: _Process.lock.release(),
        after_in_child=_in_child,
    )
