"""What holds while xpcompile traces or compiles, and only then."""

import logging
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from . import _private


class _ThisThread:
    """Takes the place of a warning filter's pattern, so that the filter spares other threads."""

    def __init__(self, decide: Callable[[str], bool]) -> None:
        self.decide = decide
        self.thread = threading.get_ident()
        self.active = True

    def match(self, text: str) -> bool:
        return self.active and threading.get_ident() == self.thread and self.decide(text)


@contextmanager
def warning_filter(ignore: Callable[[str], bool]) -> Iterator[None]:
    """Show `ignore` every warning of this thread. ``catch_warnings`` is not thread-safe."""
    pattern = _ThisThread(ignore)
    entry = ("ignore", pattern, Warning, None, 0)
    filters: Any = warnings.filters
    filters.insert(0, entry)
    try:
        yield
    finally:
        pattern.active = False  # Another thread's `catch_warnings` may have copied the list.
        for current in (filters, warnings.filters):
            if entry in current:
                current.remove(entry)  # type: ignore[union-attr]


@contextmanager
def _quiet() -> Iterator[None]:
    thread = threading.get_ident()

    def elsewhere(record: logging.LogRecord) -> bool:
        return record.thread != thread

    with ExitStack() as stack:
        stack.enter_context(warning_filter(lambda text: True))
        for logger in _private.loggers():
            logger.addFilter(elsewhere)
            stack.callback(logger.removeFilter, elsewhere)
        yield


@contextmanager
def session() -> Iterator[None]:
    """One compile at a time, in silence: torch warns about its own insides while it works."""
    global _has_compiled
    _has_compiled = True
    with _quiet(), _private.compile_lock:
        yield


@contextmanager
def fake_tensors_allowed() -> Iterator[None]:
    """Fake tensors and AOTAutograd do not work in inference mode."""
    grad = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(grad):
        yield


_has_compiled = False


def _after_fork() -> None:
    if _has_compiled:
        _private.forget_parent_threads()
        # OpenMP's threads do not survive a fork, and a kernel that waits for them hangs.
        torch.set_num_threads(1)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
