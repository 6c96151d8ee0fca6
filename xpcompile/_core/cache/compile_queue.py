"""The thread that takes requests to the worker, one at a time, and brings back their graphs.

The thread first claims the graph's name in the disk cache. So of several processes that want one
graph, one starts a worker, and the others find the graph on disk.
"""

import atexit
import os
import pickle
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import filelock

from xpcompile._core.cache.future import GraphFuture, load
from xpcompile._core.cache.process import Worker, lost
from xpcompile._core.cache.store import Store
from xpcompile._core.function import pending
from xpcompile._core.util.advice import TRY_FIRST
from xpcompile._core.util.errors import Failure, summary

#: The thread and the worker end after this long without a request.
IDLE_SECONDS = 15.0
#: After so many workers in a row have been lost, no more are started.
_MAX_LOSSES = 3
#: Another process gets this long to compile a graph that it has claimed. It may be suspended.
PATIENCE_SECONDS = 120.0

#: The thread calls this with the worker's seconds (``None`` if the graph has turned up on disk),
#: and with whether the compile has failed.
Report = Callable[[float | None, bool], None]


class _Task(NamedTuple):
    """A request in the queue."""

    future: GraphFuture
    request: bytes
    #: The environment that the graph's name stands for, which may have changed since.
    environ: Mapping[str, str]
    store: Store
    report: Report
    submitted: float


class _Queue:
    """The waiting requests of this process, with the thread and the worker that serve them."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.tasks: deque[_Task] = deque()
        self.is_running = False
        self.worker: Worker | None = None
        self.losses: list[Failure] = []

    def add(self, task: _Task) -> None:
        with self.changed:
            if not self.is_running:
                threading.Thread(target=self._work, name="xpcompile", daemon=True).start()
                self.is_running = True
            task.future.is_pending = True
            pending.add(task.future)
            self.tasks.append(task)
            self.changed.notify()

    def _work(self) -> None:
        # Writing to a dead worker must not end a program that has restored this signal's default.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
        while True:
            with self.changed:
                if not self.changed.wait_for(lambda: self.tasks, IDLE_SECONDS):
                    worker, self.worker, self.is_running = self.worker, None, False
                    break
                task = self.tasks[0]
            try:
                is_done = self._fulfil(task)
            except Exception as error:  # No future may stay pending for ever.
                cause = f"the worker could not be asked ({summary(error)})"
                task.future.outcome, is_done = Failure(cause, TRY_FIRST), True
            with self.changed:
                # A task that waits for another process goes to the back.
                self.tasks.rotate(-1)
                if is_done:
                    self.tasks.pop()
                    task.future.is_pending = False
                    pending.remove(task.future)
            if not is_done:
                time.sleep(0.1)
        if worker is not None:
            worker.stop()

    def _fulfil(self, task: _Task) -> bool:
        """Read or compile a task's graph. Return false if another process is compiling it."""
        future, store = task.future, task.store
        with _claim(store, future.name) as is_free:
            future.outcome = None if future.skips_cache else load(store.read(future.name))
            if future.outcome is not None:
                future.is_from_cache = True
                task.report(None, False)
            elif is_free or time.monotonic() > task.submitted + PATIENCE_SECONDS:
                started = time.perf_counter()
                answer = self._compile(task.request, task.environ)
                if isinstance(answer, bytes):
                    store.write(future.name, answer)
                future.outcome = pickle.loads(answer) if isinstance(answer, bytes) else answer
                task.report(time.perf_counter() - started, isinstance(answer, Failure))
        return future.outcome is not None

    def _compile(self, request: bytes, environ: Mapping[str, str]) -> bytes | Failure:
        if len(self.losses) >= _MAX_LOSSES:
            return self.losses[-1]
        try:
            if self.worker is not None and not self.worker.suits(environ):
                self.worker.stop()
                self.worker = None
            with self.changed:  # A fork must not come between a new socket and its owner.
                worker = self.worker = self.worker or Worker(environ)
            answer = worker.compile(request)
        except Failure as loss:
            self.losses.append(loss.copy())
            return self.losses[-1]
        self.losses.clear()
        return answer


@contextmanager
def _claim(store: Store, name: str) -> Iterator[bool]:
    """Try to lock a graph's name, and yield whether no other process is building that graph."""
    is_free = True
    with ExitStack() as stack:
        try:
            lock = filelock.FileLock(store.lock_file(name), mode=0o600)
            stack.enter_context(lock.acquire(blocking=False))
        except OSError as error:  # Where the disk cannot be written, each builds its own.
            is_free = not isinstance(error, filelock.Timeout)
        yield is_free


_queue = _Queue()


def submit(
    future: GraphFuture, request: bytes, environ: Mapping[str, str], store: Store, report: Report
) -> None:
    """Queue a pickled request. The thread sets the outcome of `future`, and calls `report`."""
    _queue.add(_Task(future, request, environ, store, report, time.monotonic()))


def _at_exit() -> None:
    """End the worker, and keep the thread from starting another."""
    _queue.losses = [lost("the process is ending")] * _MAX_LOSSES
    if _queue.worker is not None:
        _queue.worker.interrupt()


def _in_child() -> None:
    """Drop the parent's thread and worker after a fork. The child requests its graphs again."""
    global _queue
    for task in _queue.tasks:
        task.future.is_pending = False
    if _queue.worker is not None:
        _queue.worker.disown()
    _queue = _Queue()


atexit.register(_at_exit)
os.register_at_fork(
    before=lambda: _queue.changed.acquire(),
    after_in_parent=lambda: _queue.changed.release(),
    after_in_child=_in_child,
)
