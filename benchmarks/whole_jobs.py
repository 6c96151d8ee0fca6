"""Races whole jobs, each in a new process."""

import math
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from job import JOBS

HEADER = ("job", "plain", "empty cache", "full cache", "torch.compile", "jax.jit")
#: Seconds for a process of a peer's, of which 5 are for its imports.
LIMIT = 35


def run(description, contestant, folder, *flags):
    """The seconds and the checksum of one run, or what it says in place of those."""
    # Inductor keeps its precompiled headers in the temporary folder, whatever its cache folder is.
    # For the worker it keeps them, and its kernels, in the user's cache folder.
    names = ("XPCOMPILE_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR", "XDG_CACHE_HOME")
    env = os.environ | dict.fromkeys(names, folder) | {"OMP_NUM_THREADS": "1"}
    is_ours = contestant in ("plain", "xpcompile")
    if is_ours and not JOBS[description][1]:  # A user of NumPy has the switches off.
        env.pop("SCIPY_ARRAY_API", None)
    command = [sys.executable, *flags, Path(__file__).with_name("job.py"), description, contestant]
    limit = None if is_ours else LIMIT
    try:
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=limit)
    except subprocess.TimeoutExpired:
        return f"over {LIMIT - 5}"
    return "fails" if done.returncode else tuple(map(float, done.stdout.split()[:2]))


def cell(runs, checksum):
    for outcome in runs:
        if isinstance(outcome, str):
            return outcome
        if not math.isclose(outcome[1], checksum, rel_tol=1e-6):
            return "differs"
    return f"{statistics.median(seconds for seconds, _ in runs):.2f}"


def rows(rounds, words=()):
    """Medians of runs that take turns. torch.compile runs once, with Inductor's headers built."""
    with tempfile.TemporaryDirectory() as full:
        for description in (x for x in JOBS if not words or any(word in x for word in words)):
            run(description, "xpcompile", full, "-m", "xpcompile", "run")
            runs = {name: [] for name in HEADER[1:]}
            for _ in range(rounds):
                runs["plain"].append(run(description, "plain", full))
                with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as empty:
                    runs["empty cache"].append(run(description, "xpcompile", empty))
                runs["full cache"].append(run(description, "xpcompile", full))
                if not any(isinstance(outcome, str) for outcome in runs["jax.jit"]):
                    runs["jax.jit"].append(run(description, "jax.jit", full))
            runs["torch.compile"] = [run(description, "torch.compile", full)]
            yield description, *(cell(each, runs["plain"][0][1]) for each in runs.values())
