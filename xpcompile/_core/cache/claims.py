"""The claim on a graph's name, which keeps several processes from compiling the same graph."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import filelock

from xpcompile._core.cache.store import Store


@contextmanager
def claim(store: Store, name: str) -> Iterator[bool]:
    """Try to lock a graph's name, and yield whether no other process is building that graph."""
    is_free = True
    with ExitStack() as stack:
        try:
            lock = filelock.FileLock(store.lock_file(name), mode=0o600)
            stack.enter_context(lock.acquire(blocking=False))
        except OSError as error:  # Where the disk cannot be written, each builds its own.
            is_free = not isinstance(error, filelock.Timeout)
        yield is_free
