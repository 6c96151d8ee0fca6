"""What a worker does once its parent has exited normally: it compiles the backlog, for a while."""

import fcntl
import os
import termios
import time
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from xpcompile._core.cache.backlog import Backlog
from xpcompile._core.cache.claims import claim
from xpcompile._core.cache.store import Store
from xpcompile._core.util.errors import Failure

#: How often the worker looks whether it has to stop, or another process has given up a claim.
_POLL_SECONDS = 0.1

#: The answer to a request: a pickled graph, or the failure of its compile.
Answer = Future[bytes | Failure]


class Lingering:
    """Stores the graphs of a backlog, while `slot` is there and until ``time.time()`` is `until`.

    `start` begins the compile of a request in another thread.
    """

    def __init__(
        self, backlog: Backlog, slot: int, until: float, start: Callable[[bytes], Answer]
    ) -> None:
        self._backlog, self._slot, self._start = backlog, slot, start
        self._store = Store(root=backlog.root)
        #: The names that have been dealt with. None is tried twice, even if it has failed.
        self._done: set[str] = set()
        self._deadline = time.monotonic() + until - time.time()

    def run(self, begun: dict[bytes, Answer]) -> None:
        """Return when there is no more to do. `begun` has the parent's last request, if any."""
        self._detach()
        while self._may_go_on():
            names = self._names()
            if begun:
                names.sort(key=lambda name: self._backlog.read(name) not in begun)
            if not names and not self._has_late_work():
                return
            if not any(self._compile(name, begun) for name in names):
                time.sleep(_POLL_SECONDS)

    def _names(self) -> list[str]:
        return [name for name in self._backlog.names() if name not in self._done]

    def _may_go_on(self) -> bool:
        return time.monotonic() < self._deadline and self._backlog.has_slot(self._slot)

    def _has_late_work(self) -> bool:
        """Free the slot, and take one again if a process has just left work but found none free."""
        fcntl.flock(self._slot, fcntl.LOCK_UN)
        if not self._names() or (slot := self._backlog.take_slot()) is None:
            return False
        self._slot = slot
        return True

    def _compile(self, name: str, begun: dict[bytes, Answer]) -> bool:
        """Compile and store one graph. Return false if another process is compiling it."""
        with claim(self._store, name) as is_free:
            if not is_free:
                return False
            request = self._backlog.read(name)
            # It goes first, so that a request which ends this worker does not end the next too.
            self._backlog.discard(name)
            self._done.add(name)
            if request is not None and self._store.read(name) is None:
                answer = begun.pop(request, None) or self._start(request)
                while self._may_go_on() and not answer.done():
                    futures.wait([answer], _POLL_SECONDS)
                if self._may_go_on() and isinstance(graph := answer.result(), bytes):
                    self._store.write(name, graph)
        return True

    def _detach(self) -> None:
        """Let go of the working directory and the terminal, and never bring back the cache."""
        os.chdir("/")
        # A session of its own would do this too, but it would undo `nice`.
        with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
            fcntl.ioctl(terminal, termios.TIOCNOTTY)
        make_folder = os.mkdir

        def make_folder_unless_removed(*args: Any, **kwargs: Any) -> None:
            if not self._backlog.has_slot(self._slot):
                raise PermissionError("the cache has been removed")
            make_folder(*args, **kwargs)

        # filelock and Inductor make the folders that they miss, and by default Inductor's is in
        # the cache's. So the store alone cannot see to this.
        os.mkdir = make_folder_unless_removed
