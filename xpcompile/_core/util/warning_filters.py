"""Filters the warnings of one thread."""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from xpcompile._core.util.cleanup import Cleanup


class _ThisThread:
    """Takes the place of a warning filter's pattern, so that the filter spares other threads."""

    #: For code that copies filters, as scikit-learn does for its workers. It matches nothing.
    pattern = "(?!)"

    def __init__(self, decide: Callable[[str], bool]) -> None:
        self.decide = decide
        self.thread = threading.get_ident()
        self.active = True

    def match(self, text: str) -> bool:
        return self.active and threading.get_ident() == self.thread and self.decide(text)


@contextmanager
def warning_filter(ignore: Callable[[str], bool]) -> Iterator[None]:
    """Drop each warning of this thread for whose text `ignore` returns true.

    ``warnings.catch_warnings`` would not be thread-safe.
    """
    pattern = _ThisThread(ignore)
    entry = ("ignore", pattern, Warning, None, 0)
    filters: Any = warnings.filters

    def remove() -> None:
        pattern.active = False  # Another thread's `catch_warnings` may have copied the list.
        for current in (filters, warnings.filters):
            if entry in current:
                current.remove(entry)  # type: ignore[union-attr]

    with Cleanup(remove):
        filters.insert(0, entry)
        yield
