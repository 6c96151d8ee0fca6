"""Starts, watches and ends the worker process. One thread at a time may use it."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path

import psutil

from xpcompile._core.advice import TRY_FIRST
from xpcompile._core.errors import Obstacle, Outage

#: On a core that it shares with a busy program, this gets the worker a thirtieth of the time.
NICENESS = 15
#: The worker hangs if it has used no processor for so many seconds, or so much of it on a graph.
STALL_SECONDS, MAX_PROCESSOR_SECONDS = 30.0, 600.0
#: The variables that a compile depends on. A worker that has other values for them is replaced.
_RELEVANT = (
    "ATEN_",
    "CC",
    "CUDA",
    "CXX",
    "PATH",
    "TMPDIR",
    "TORCH",
    "TRITON",
    "XPCOMPILE_SHORTCUTS",
)

# The parent's path comes last, so that no script of the user's can shadow a module of Python's.
_PROGRAM = """
import sys
sys.path += [folder for folder in sys.argv[1:] if folder not in sys.path]
from xpcompile._torch.worker.main import main
main()
"""


class WorkerLost(Outage):
    """The process has crashed or hung, or could not be started."""


def _relevant_variables() -> dict[str, str]:
    return {name: x for name, x in os.environ.copy().items() if name.startswith(_RELEVANT)}


def _environment() -> dict[str, str]:
    """Inductor does not quote paths for the compiler, so it cannot use a folder with a space."""
    folders = "TEMP", "TMP", "TMPDIR", "TORCHINDUCTOR_CACHE_DIR"
    usable = {name: x for name, x in os.environ.items() if name not in folders or " " not in x}
    return usable | {"TORCHINDUCTOR_COMPILE_THREADS": "1"}


class Worker:
    def __init__(self) -> None:
        """Raises `WorkerLost`."""
        self._variables = _relevant_variables()
        path = [*map(os.path.abspath, sys.path), str(Path(__file__).parents[3])]
        self._connection, theirs = Pipe()
        try:
            with theirs:
                # In a group of its own it is spared Ctrl-C. A session of its own would undo `nice`.
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-c", _PROGRAM, *path],
                    stdin=theirs.fileno(),
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    env=_environment(),
                    process_group=0,
                )
        except (OSError, TypeError, ValueError) as error:
            self._connection.close()
            raise WorkerLost(f"the worker cannot be started ({error})", TRY_FIRST) from None
        with suppress(OSError):  # Its priority may be lower already.
            os.setpriority(os.PRIO_PROCESS, self._process.pid, NICENESS)

    @property
    def is_usable(self) -> bool:
        return self._process.poll() is None and self._variables == _relevant_variables()

    def compile(self, blueprint: bytes) -> bytes | Obstacle:
        """Raises `WorkerLost`."""
        try:
            self._connection.send_bytes(blueprint)
            self._await_answer()
            answer: bytes | Obstacle = self._connection.recv()
        except (EOFError, OSError):
            self.stop()
            code = self._process.returncode
            how = f"signal {-code}" if code < 0 else f"exit code {code}"
            raise WorkerLost(f"the worker has crashed, with {how}", TRY_FIRST) from None
        return answer

    def _await_answer(self) -> None:
        """Time on the clock says nothing of a process that only gets what others leave."""
        first = last = self._processor_time()
        progressed = time.monotonic()
        while not self._connection.poll(STALL_SECONDS / 10):
            used, now = self._processor_time(), time.monotonic()
            if abs(used - last) > 0.05:
                last, progressed = used, now
            if now - progressed > STALL_SECONDS or used - first > MAX_PROCESSOR_SECONDS:
                self.stop()
                raise WorkerLost("the worker hangs", TRY_FIRST)

    def _processor_time(self) -> float:
        total = 0.0
        with suppress(psutil.Error):
            worker = psutil.Process(self._process.pid)
            for process in (worker, *worker.children(recursive=True)):
                with suppress(psutil.Error):
                    total += sum(process.cpu_times()[:4])
        return total

    def interrupt(self) -> None:
        """Tell the worker to end, without waiting. Any thread may call this."""
        if self._process.returncode is None:
            for number in (signal.SIGTERM, signal.SIGCONT):
                with suppress(OSError):
                    os.killpg(self._process.pid, number)

    def stop(self) -> None:
        self.interrupt()
        self._connection.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        self._process.kill()
        self._process.wait()

    def disown(self) -> None:
        """In a forked child: let go of the parent's worker, which must see that parent end."""
        self._connection.close()
        self._process.returncode = 0
