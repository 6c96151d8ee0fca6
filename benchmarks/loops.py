"""Times a solver that is a plain Python loop against the same one written with `while_loop`."""

import functools

import jax
import numpy as np
import torch
from timing import take_turns
from workloads import explicit_cg, python_cg

import xpcompile

HEADER = "input", "Python loop", "while_loop", "Python loop / while_loop", "plain call"


def _solution(fn, b):
    x, _ = fn(b)
    if isinstance(x, jax.Array):
        return np.asarray(x)
    return x.cpu().numpy() if isinstance(x, torch.Tensor) else x


def race(device):
    """For each input: its name, and the seconds of the two compiled solvers and the plain one."""
    libraries = {
        "tensor": functools.partial(torch.asarray, device=device),
        "NumPy array": np.asarray,
        "JAX array": jax.numpy.asarray,
    }
    for name, convert in libraries.items():
        for n in (256, 100_000):
            b = convert(np.random.default_rng(0).normal(size=n))
            options = {"strict": True, "numpy": "torch"}
            solvers = [xpcompile.xp_compile(fn, **options) for fn in (python_cg, explicit_cg)]
            calls = [functools.partial(_solution, fn, b) for fn in (*solvers, python_cg)]
            expected = calls[-1]()
            for call in calls * 4:
                np.testing.assert_allclose(call(), expected, atol=1e-6 * np.max(np.abs(expected)))
            yield f"{name}, n = {n:,}", *take_turns(dict(enumerate(calls)), rounds=15).values()
