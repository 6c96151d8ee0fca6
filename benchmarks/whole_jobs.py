"""Races whole jobs as a user runs them: each twice, in new processes, and with no ``wait()``."""

import math
import os
import statistics
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from job import JOBS

PEERS = ("torch.compile", "jax.jit", "Numba")
HEADER = ("job", "plain", "first run", "second run")
#: Seconds for a process of a peer's, of which 2 are for its imports.
LIMIT = 32
#: It has the machine build Inductor's headers, as any earlier use of either compiler would have.
EARLIER_USE = """
import numpy, torch, xpcompile
torch.compile(lambda x: x.cos() + 7)(torch.ones(99))
xpcompile.wrap(lambda x: numpy.cos(x) + 7)(numpy.ones(99))
xpcompile.wait()
"""


class Machine:
    """A home for all caches, in which something else has been compiled before."""

    def __init__(self, folder, threads):
        caches = "NUMBA_CACHE_DIR", "TMPDIR", "TORCHINDUCTOR_CACHE_DIR", "XDG_CACHE_HOME"
        self._env = os.environ | dict.fromkeys(caches, folder) | {"OMP_NUM_THREADS": str(threads)}
        self._env["XPCOMPILE_CACHE_DIR"] = os.path.join(folder, "graphs")
        self._env.pop("PYTHONDONTWRITEBYTECODE", None)
        self._folder = Path(folder)
        subprocess.run([sys.executable, "-c", EARLIER_USE], env=self._env, check=True)
        self._files = set(self._folder.rglob("*"))

    @contextmanager
    def forgetting(self):
        """Remove all that the block has added to the caches."""
        yield
        for path in sorted(set(self._folder.rglob("*")) - self._files, reverse=True):
            path.rmdir() if path.is_dir() else path.unlink()

    def run(self, description, contestant):
        """The seconds and the checksum of one run, or what it says in place of those."""
        env = self._env | {"SCIPY_ARRAY_API": "1"}
        if not JOBS[description][1] and contestant not in ("torch.compile", "jax.jit"):
            del env["SCIPY_ARRAY_API"]  # A user of NumPy has the switches off.
        command = [sys.executable, Path(__file__).with_name("job.py"), description, contestant]
        limit = LIMIT if contestant in PEERS else None
        try:
            done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=limit)
        except subprocess.TimeoutExpired:
            return f"over {LIMIT - 2}"
        finally:
            self._let_rest()
        return "fails" if done.returncode else tuple(map(float, done.stdout.split()[:2]))

    def _let_rest(self):
        """Wait for the processes that a job has left behind, as a user's next run comes later."""
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("TMPDIR") == str(self._folder):
                    process.wait()


def cell(runs, checksum):
    for outcome in runs:
        if isinstance(outcome, str):
            return outcome
        if not math.isclose(outcome[1], checksum, rel_tol=1e-6):
            return "differs"
    return f"{statistics.median(seconds for seconds, _ in runs):.2f}"


def rows(rounds, words=(), threads=1, peers=PEERS):
    """Medians of runs that take turns. A peer's time is that of one second run, if it has one."""
    with tempfile.TemporaryDirectory() as folder:
        machine = Machine(folder, threads)
        for description in (x for x in JOBS if not words or any(word in x for word in words)):
            columns = [[], [], []]
            for _ in range(rounds):
                with machine.forgetting():
                    for runs, name in zip(columns, ("plain", *["xpcompile"] * 2), strict=True):
                        runs.append(machine.run(description, name))
            for peer in peers:
                with machine.forgetting():
                    first = machine.run(description, peer)
                    second = first if isinstance(first, str) else machine.run(description, peer)
                columns.append([second])
            yield description, *(cell(runs, columns[0][0][1]) for runs in columns)
