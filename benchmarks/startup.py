"""Measurements that need a new process each: ``when="first"`` and ``when="hot"``."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

PROGRAM = """
import time, warnings
import torch, xpcompile, workloads
warnings.simplefilter("ignore")
torch.set_num_threads(1)
x = torch.randn(8, 16, dtype=torch.float64, device={device!r})
started = time.perf_counter()
fn = {compiler}(workloads.{function})
for _ in range({calls}):
    result = fn(*[x] * {arguments})
result.cpu()
print(time.perf_counter() - started)
"""
FIRST, HOT = (f"xpcompile.xp_compile(when={when!r})" for when in ("first", "hot"))


def seconds(compiler, function, calls, cache, device):
    arguments = 2 if function == "tiny" else 1
    source = PROGRAM.format(
        compiler=compiler, function=function, calls=calls, arguments=arguments, device=device
    )
    # Inductor keeps its precompiled headers in the temporary folder, whatever its cache folder is.
    env = os.environ | {"TORCHINDUCTOR_CACHE_DIR": cache, "TMPDIR": cache}
    command = [sys.executable, "-c", source]
    output = subprocess.check_output(command, env=env, cwd=Path(__file__).parent, text=True)
    return float(output.split()[-1])


def first_calls(device):
    """Rows of seconds for three calls, with an empty disk cache and then with that cache."""
    for function in ("tiny", "zscore"):
        times = {}
        for compiler in (FIRST, "torch.compile"):
            with tempfile.TemporaryDirectory() as cache:
                times[compiler] = [seconds(compiler, function, 3, cache, device) for _ in range(2)]
        for state, ours, theirs in zip(("cold", "warm"), *times.values(), strict=True):
            yield (
                f"{function}, {state} cache",
                f"{ours:.1f} s",
                f"{theirs:.1f} s",
                f"{ours / theirs:.2f}",
            )


def hot(device):
    """Rows of total seconds for never compiling, compiling at once, and ``when="hot"``."""
    with tempfile.TemporaryDirectory() as cache:
        seconds(FIRST, "rosen_by_rows", 3, cache, device)
        for calls in (10, 1000, 1_000_000):
            never, first, when_hot = (
                seconds(compiler, "rosen_by_rows", calls, cache, device)
                for compiler in ("", FIRST, HOT)
            )
            ratio = when_hot / min(never, first)
            yield f"{calls:,}", *(f"{t:.3g} s" for t in (never, first, when_hot)), f"{ratio:.2f}"
