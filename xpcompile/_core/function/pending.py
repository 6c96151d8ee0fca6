"""Tracks the compiles that have been requested and are not done, for `wait` and the budget."""

import os
import threading

_changed = threading.Condition()
_compiles: set[object] = set()


def add(compile: object) -> None:
    with _changed:
        _compiles.add(compile)


def remove(compile: object) -> None:
    with _changed:
        _compiles.discard(compile)
        _changed.notify_all()


def is_idle() -> bool:
    return not _compiles


def wait(timeout: float | None) -> bool:
    """Block until no compile is pending, or for `timeout` seconds. Return whether none is."""
    with _changed:
        return _changed.wait_for(lambda: not _compiles, timeout)


def _in_child() -> None:
    """Start afresh after a fork: the lock may be held, and the compiles are the parent's."""
    global _changed
    _changed = threading.Condition()
    _compiles.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_child)
