"""The thread that takes requests to the worker, one at a time, and brings back their graphs.

The thread first claims the graph's name in the disk cache. So of several processes that want one
graph, one starts a worker, and the others find the graph on disk. At a normal exit, what is
left in the queue goes to the cache's `backlog`, and a worker stays behind for it.
"""

import os
import pickle
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.util import Finalize
from typing import NamedTuple

from xpcompile._core.cache.backlog import Backlog
from xpcompile._core.cache.claims import claim
from xpcompile._core.cache.future import GraphFuture, load
from xpcompile._core.cache.process import Worker, lost, setup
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
#: A call gives the thread this long to get on with its work.
_TURN_SECONDS = 1e-3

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

    @property
    def backlog(self) -> Backlog:
        return Backlog(self.store.root, setup(self.environ))


class _Queue:
    """The waiting requests of this process, with the thread and the worker that serve them."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.tasks: deque[_Task] = deque()
        self.is_running = False
        self.worker: Worker | None = None
        self.losses: list[Failure] = []
        #: Whether the process is exiting, and the hook that sees to that.
        self.is_closed = False
        self._at_exit: Finalize[None] | None = None

    def add(self, task: _Task) -> None:
        with self.changed:
            if not self.is_running:
                threading.Thread(target=self._work, name="xpcompile", daemon=True).start()
                self.is_running = True
            # Unlike a hook of `atexit`, this also runs in a forked child of multiprocessing.
            self._at_exit = self._at_exit or Finalize(None, self.close, exitpriority=-1)
            self.is_closed = False  # There, other threads may run on after it.
            task.future.is_pending = True
            pending.add(task.future)
            self.tasks.append(task)
            self.changed.notify()

    def close(self) -> None:
        """Hand over what is left, unless the process was interrupted, or else end the worker."""
        with self.changed:
            self.is_closed = True
            left: dict[Backlog, list[_Task]] = {}
            for task in () if _is_interrupted() else self.tasks:
                if task.future.outcome is None and os.path.isdir(task.store.folder):
                    left.setdefault(task.backlog, []).append(task)
            for backlog, tasks in left.items():
                for task in tasks:
                    backlog.add(task.future.name, task.request)
                with suppress(Failure, OSError):
                    self._leave_worker(backlog, tasks[0].environ)
            if self.worker is not None:
                self.worker.interrupt()

    def _leave_worker(self, backlog: Backlog, environ: Mapping[str, str]) -> None:
        """Have a worker stay behind for a backlog, unless enough others have stayed."""
        if (slot := backlog.take_slot()) is None:
            return
        try:
            if self.worker is not None and self.worker.suits(environ):
                self.worker.leave(backlog, slot)
                self.worker = None
            else:
                Worker(environ).leave(backlog, slot)
        finally:
            os.close(slot)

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
        with claim(store, future.name) as is_free:
            future.outcome = None if future.skips_cache else load(store.read(future.name))
            is_free = is_free and not task.backlog.will_compile(future.name)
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
            if (old := self.worker) is not None and not old.suits(environ):
                old.stop()
                self.worker = None
            with self.changed:  # A fork must not come between a new socket and its owner.
                if self.is_closed:
                    return lost("the process is ending")
                worker = self.worker = self.worker or Worker(environ)
            answer = worker.compile(request)
        except Failure as loss:
            self.losses.append(loss.copy())
            return self.losses[-1]
        self.losses.clear()
        return answer


def _is_interrupted() -> bool:
    """Return whether a `KeyboardInterrupt` is what ends this process."""
    # A prompt outlives its last exception. In a child of multiprocessing, that is still in flight.
    uncaught = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    return isinstance(sys.exception() or uncaught, KeyboardInterrupt)


_queue = _Queue()


def submit(
    future: GraphFuture, request: bytes, environ: Mapping[str, str], store: Store, report: Report
) -> None:
    """Queue a pickled request. The thread sets the outcome of `future`, and calls `report`."""
    store.create()  # So if the folder is missing at the exit, it has been removed.
    if not ((cuda := sys.modules.get("torch.cuda")) and cuda.is_initialized()):
        environ = {**environ, "CUDA_VISIBLE_DEVICES": ""}  # Any compile would open an idle GPU.
    _queue.add(_Task(future, request, environ, store, report, time.monotonic()))


def give_way() -> None:
    """Let the thread run for a moment, unless all that it can do is wait for the worker.

    A loop of NumPy calls drops the GIL and takes it back so often that Python never forces a
    switch. The thread would then take seconds to send a request, or to fetch a finished graph.
    """
    worker = _queue.worker
    if worker is None or not worker.is_busy():
        time.sleep(_TURN_SECONDS)


def _in_child() -> None:
    """Drop the parent's thread and worker after a fork. The child requests its graphs again."""
    global _queue
    for task in _queue.tasks:
        task.future.is_pending = False
    if _queue.worker is not None:
        _queue.worker.disown()
    _queue = _Queue()


os.register_at_fork(
    before=lambda: _queue.changed.acquire(),
    after_in_parent=lambda: _queue.changed.release(),
    after_in_child=_in_child,
)
