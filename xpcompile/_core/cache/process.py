"""Starts, watches and ends the worker process. One thread at a time may use it."""

import os
import pickle
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing import Pipe

import psutil

from xpcompile._core.cache import interpreter, toolchain
from xpcompile._core.cache.backlog import Backlog
from xpcompile._core.cache.inductor_cache import suits_inductor
from xpcompile._core.util.advice import TRY_FIRST
from xpcompile._core.util.errors import Failure, Hint

#: On a core that it shares with a busy program, this gets the worker a thirtieth of the time.
NICENESS = 15
#: The worker counts as hung after so many seconds without progress, or of work on one graph.
STALL_SECONDS, MAX_PROCESSOR_SECONDS = 30.0, 600.0
#: A worker stays behind for this long at most after its parent's exit.
LINGER_SECONDS = 120.0
#: The prefixes of the variables that a worker depends on, beyond those in the cache key.
_RELEVANT = ("CC", "CUDA", "CXX", "DYLD_", "HOME", "LD_", "PATH", "TMPDIR", "XDG_CACHE_HOME")


def lost(cause: str) -> Failure:
    """Return the failure for a worker that has crashed or hung, or could not be started."""
    return Failure(cause, TRY_FIRST, hint=Hint.OUTAGE)


def setup(environ: Mapping[str, str]) -> str:
    """Return a hash of what a running worker cannot follow if it changes."""
    relevant = sorted(x for x in environ.items() if x[0].startswith(_RELEVANT))
    compiler = toolchain.variables(environ), toolchain.compiler(environ)
    return toolchain.digest(sys.prefix, __file__, relevant, compiler)


def _environment(environ: Mapping[str, str]) -> dict[str, str]:
    temporary = "TEMP", "TMP", "TMPDIR"
    usable = {name: x for name, x in environ.items() if name not in temporary or suits_inductor(x)}
    return usable | {"TORCHINDUCTOR_COMPILE_THREADS": "1"}


class Worker:
    """A running worker process, and the sockets to it."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        """Start the process, or raise a `Failure`."""
        self._setup, self._directory = setup(environ), interpreter.working_directory()
        self._connection, theirs = Pipe()
        self._is_asked = False
        # The connection may be in the middle of a request when this process exits.
        self._handover, their_handover = socket.socketpair()
        try:
            with theirs, their_handover:
                # In a group of its own it is spared Ctrl-C. A session of its own would undo `nice`.
                self._process = subprocess.Popen(
                    interpreter.command(),
                    stdin=theirs.fileno(),
                    stdout=their_handover.fileno(),
                    stderr=subprocess.DEVNULL,
                    cwd=self._directory,
                    env=_environment(environ),
                    process_group=0,
                )
        except (OSError, TypeError, ValueError) as error:
            self._close()
            raise lost(f"the worker cannot be started ({error})") from None
        with suppress(OSError):  # Its priority may be lower already.
            os.setpriority(os.PRIO_PROCESS, self._process.pid, NICENESS)

    def suits(self, environ: Mapping[str, str]) -> bool:
        """Return whether it is running, and would compile as a new one with `environ` would."""
        is_running = self._process.poll() is None and os.path.isdir(self._directory)
        return is_running and self._setup == setup(environ)

    def is_busy(self) -> bool:
        """Return whether it has a request, and has not answered yet. Any thread may call this."""
        with suppress(OSError, ValueError):
            return self._is_asked and not self._connection.poll()
        return False

    def compile(self, request: bytes) -> bytes | Failure:
        """Return the worker's answer: a pickled graph, or the failure of the compile.

        Raises a `Failure` if the worker itself crashes or hangs.
        """
        try:
            self._connection.send_bytes(request)
            self._is_asked = True
            self._await_answer()
            self._is_asked = False
            answer: bytes | Failure = self._connection.recv()
        except (EOFError, OSError):
            self.stop()
            code = self._process.returncode
            how = f"signal {-code}" if code < 0 else f"exit code {code}"
            raise lost(f"the worker has crashed, with {how}") from None
        return answer

    def _await_answer(self) -> None:
        """Wait until there is an answer, or raise a `Failure` if the worker hangs.

        This goes by processor time, since the worker only gets what other processes leave.
        """
        first = last = self._processor_time()
        progressed = time.monotonic()
        while not self._connection.poll(STALL_SECONDS / 10):
            used, now = self._processor_time(), time.monotonic()
            if abs(used - last) > 0.05:
                last, progressed = used, now
            if now - progressed > STALL_SECONDS or used - first > MAX_PROCESSOR_SECONDS:
                self.stop()
                raise lost("the worker hangs")

    def _processor_time(self) -> float:
        total = 0.0
        with suppress(psutil.Error):
            worker = psutil.Process(self._process.pid)
            for process in (worker, *worker.children(recursive=True)):
                with suppress(psutil.Error):
                    total += sum(process.cpu_times()[:4])
        return total

    def leave(self, backlog: Backlog, slot: int) -> None:
        """Have the worker stay behind for a backlog, in `slot`. Any thread may call this.

        It need not have started yet, and first answers the request that it has. Raises `OSError`.
        """
        message = pickle.dumps((backlog, time.time() + LINGER_SECONDS))
        with self._handover:
            socket.send_fds(self._handover, [message], [slot])
        self._process.returncode = 0  # Nothing here is to signal it, or to wait for it.

    def interrupt(self) -> None:
        """Tell the worker to end, without waiting. Any thread may call this."""
        if self._process.returncode is None:
            for number in (signal.SIGTERM, signal.SIGCONT):
                with suppress(OSError):
                    os.killpg(self._process.pid, number)

    def stop(self) -> None:
        self.interrupt()
        self._close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        self._process.kill()
        self._process.wait()

    def disown(self) -> None:
        """Let go of the parent's worker in a forked child, so that it sees the parent end."""
        self._close()
        self._process.returncode = 0

    def _close(self) -> None:
        self._connection.close()
        self._handover.close()
