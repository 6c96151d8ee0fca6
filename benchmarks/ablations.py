"""Prints what each optional mechanism gains, on calls that it was not written for.

Each figure is the time without the mechanism, divided by the time with it.
"""

import os

os.environ |= {"SCIPY_ARRAY_API": "1", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}

import contextlib
import functools
import statistics
import subprocess
import sys
import warnings
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import scipy.integrate
import scipy.stats
import sklearn
import sklearn.metrics.pairwise as pairwise
import torch
from timing import take_turns

import xpcompile
from xpcompile._core.passes import speedups
from xpcompile._core.runtime import shortcuts
from xpcompile._ext.jax import trace

normal = np.random.default_rng(0).normal


def second_difference(x, xp):
    matrix = xp.zeros((x.shape[0], x.shape[0]), dtype=x.dtype)
    for i in list(range(x.shape[0] - 1)):
        matrix[i, i + 1] = 1.0
    return (matrix + matrix.T) @ x - 2 * x


ROLLS = {
    "Lorenz 96": (
        lambda x, xp: (xp.roll(x, -1) - xp.roll(x, 2)) * xp.roll(x, 1) - x + 8,
        normal(size=20_000),
    ),
    "Ising energy": (
        lambda s, xp: -xp.sum(s * (xp.roll(s, 1, axis=0) + xp.roll(s, 1, axis=1))),
        normal(size=(200, 200)),
    ),
    "polygon area": (
        lambda p, xp: xp.sum(p[0] * xp.roll(p[1], 1) - p[1] * xp.roll(p[0], 1)) / 2,
        normal(size=(2, 20_000)),
    ),
    "lagged product": (lambda x, xp: xp.sum(x * xp.roll(x, 17)), normal(size=50_000)),
}
ELEMENTS = {
    "cosine_distances": (lambda m: pairwise.cosine_distances(m), normal(size=(48, 8))),
    "second difference": (second_difference, normal(size=48)),
}
SMALL_CALLS = {
    "gstd": (lambda x: scipy.stats.gstd(x * x + 1), normal(size=256)),
    "trapezoid": (lambda x: scipy.integrate.cumulative_trapezoid(x), normal(size=256)),
    "Mahalanobis": (lambda m, xp: xp.sum(m @ (m.T @ m) * m, axis=1), normal(size=(32, 8))),
}
#: Each gets an array and an integer that is new on every call.
ON_JAX = [
    lambda x, k: x[k] + x[k - 1],
    lambda x, k: x.at[k].add(1.0),
    lambda x, k: jnp.take(x, k),
    lambda x, k: jax.lax.dynamic_update_slice(x, x[:2], (k,)),
    lambda x, k: jax.lax.clamp(-1 / k, x, 1 / k),
    lambda x, k: jax.nn.one_hot(k, 40) * x,
    lambda x, k: jax.random.normal(jax.random.fold_in(jax.random.key(0), k), x.shape) + x,
    lambda x, k: jnp.where(jnp.arange(40) < k, x, 0),
]
SECOND_PROCESS = """
import time, torch, xpcompile
from xpcompile._core.runtime import shortcuts
shortcuts._unfit.update({unfit})
fn, x = xpcompile.xp_compile(lambda x: (x.sin() * x.cos()).sum(0)), torch.ones(50, 50)
started = time.perf_counter()
for _ in range(6):
    fn(x)
    xpcompile.wait()
print(time.perf_counter() - started)
"""


def gains(title, calls, without):
    ratios = {}
    for name, (fn, x) in calls.items():
        timed, x = {}, torch.from_numpy(x)
        for key, switch in (("with", contextlib.nullcontext), ("without", without)):
            fast = xpcompile.xp_compile(fn, strict=True)
            with switch():
                for _ in range(4):
                    fast(x)
            timed[key] = functools.partial(fast, x)
        times = take_turns(timed, 7, 0.02)
        ratios[name] = times["without"] / times["with"]
        print(f"  {name}: {ratios[name]:.2f}")
    print(f"{title}: {statistics.geometric_mean(ratios.values()):.2f}", flush=True)


def jax_calls_with_few_graphs():
    count = 0
    for fn in ON_JAX:
        fast = xpcompile.xp_compile(fn)
        for k in range(2, 8):
            fast(jnp.arange(40.0), k)
        count += xpcompile.stats(fast).compiles == 2
    return count


def seconds_to_load(unfit):
    command = [sys.executable, "-c", SECOND_PROCESS.format(unfit=unfit)]
    return min(float(subprocess.check_output(command)) for _ in range(3))


def main():
    sklearn.set_config(array_api_dispatch=True)
    warnings.simplefilter("ignore")
    for title, calls, name in (
        ("rolls", ROLLS, "slice_rolls"),
        ("elements", ELEMENTS, "merge_writes"),
    ):
        gains(title, calls, lambda name=name: mock.patch.object(speedups, name, lambda x: x))
    for name in ("launcher", "guards"):
        gains(name, SMALL_CALLS, lambda name=name: mock.patch.object(shortcuts, "_unfit", {name}))
    print(f"loader: {seconds_to_load([]):.2f} s, and {seconds_to_load(['loader']):.2f} s without")
    with mock.patch.object(trace, "passing_arrays_to_jax", contextlib.nullcontext):
        without = jax_calls_with_few_graphs()
    count = jax_calls_with_few_graphs()
    print(f"JAX's hook: {count} of {len(ON_JAX)} share a graph, and {without} without")


if __name__ == "__main__":
    main()
