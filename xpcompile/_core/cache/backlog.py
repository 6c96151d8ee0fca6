"""The requests that processes have left in the disk cache at their exit.

A worker may stay behind for them only while it holds one of the cache's few *slots*. A slot is a
locked file, which says what backlog its holder works on. The exiting process takes the lock and
passes it on, so that it is held even before the worker has started. filelock cannot do that.
"""

import fcntl
import os
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from xpcompile._core.cache.store import REQUEST, Store

#: So many workers may stay behind for one cache.
SLOTS = 2


class Backlog(NamedTuple):
    """The requests in the cache at `root` that any worker with this `setup` can compile."""

    root: Path
    setup: str

    def add(self, name: str, request: bytes) -> None:
        self._store.write(self.setup + name, request)

    def names(self) -> list[str]:
        return [x.removeprefix(self.setup) for x in self._store.names(self.setup)]

    def read(self, name: str) -> bytes | None:
        return self._store.read(self.setup + name)

    def discard(self, name: str) -> None:
        self._store.discard(self.setup + name)

    def will_compile(self, name: str) -> bool:
        """Return whether a request is in the backlog, and a worker has stayed behind for that."""
        return self._store.has(self.setup + name) and any(map(self._is_worked_on, self._slots()))

    def take_slot(self) -> int | None:
        """Return the file descriptor of a free slot, if any. To close it is to free the slot."""
        for path in self._slots() if self._store.is_private() else ():
            with suppress(OSError), ExitStack() as cleanup:
                slot = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
                cleanup.callback(os.close, slot)
                fcntl.flock(slot, fcntl.LOCK_EX | fcntl.LOCK_NB)
                os.write(slot, self.setup.encode())
                cleanup.pop_all()
                return slot
        return None

    def has_slot(self, slot: int) -> bool:
        """Return whether a slot is still there. It goes when the cache is removed or cleared."""
        for path in self._slots():
            with suppress(OSError):
                if os.path.samestat(path.stat(), os.fstat(slot)):
                    return True
        return False

    @property
    def _store(self) -> Store:
        return Store(REQUEST, self.root)

    def _slots(self) -> list[Path]:
        return [self._store.folder / f"worker-{i}.lock" for i in range(SLOTS)]

    def _is_worked_on(self, path: Path) -> bool:
        """Return whether the slot at `path` is held, and for this backlog."""
        try:
            with path.open("rb") as file:
                if file.read().startswith(self.setup.encode()):
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False
