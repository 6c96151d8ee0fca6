"""The compiles that have been asked for and are not done, for `wait`."""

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
    with _changed:
        return _changed.wait_for(lambda: not _compiles, timeout)


def _in_child() -> None:
    global _changed
    _changed = threading.Condition()
    _compiles.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_child)
