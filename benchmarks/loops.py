"""Times a solver that is a plain Python loop against the same one written with `while_loop`."""

import functools

import jax
import numpy as np
import torch
from timing import take_turns
from workloads import explicit_cg, python_cg

import xpcompile

HEADER = "input", "Python loop", "over while_loop", "over while_loop with constants", "plain call"


def _solution(fn, b, tol=0.0, maxiter=200):
    x, _ = fn(b, tol, maxiter)
    if isinstance(x, jax.Array):
        return np.asarray(x)
    return x.cpu().numpy() if isinstance(x, torch.Tensor) else x


def race(device):
    """For each input: its name, and the seconds of the four solvers in `HEADER`.

    The graph of the Python loop takes any `tol` and `maxiter`. That of `while_loop` does once they
    have changed, and has them as constants before.
    """
    libraries = {
        "tensor": functools.partial(torch.asarray, device=device),
        "NumPy array": np.asarray,
        "JAX array": jax.numpy.asarray,
    }
    compiled = functools.partial(xpcompile.xp_compile, strict=True, numpy="torch")
    for name, convert in libraries.items():
        for n in (256, 100_000):
            b = convert(np.random.default_rng(0).normal(size=n))
            solvers = *map(compiled, (python_cg, explicit_cg, explicit_cg)), python_cg
            for k in range(2, 8):
                _solution(solvers[1], b, 1e-9 * k, k)
            calls = [functools.partial(_solution, fn, b) for fn in solvers]
            expected = calls[-1]()
            for call in calls * 4:
                np.testing.assert_allclose(call(), expected, atol=1e-6 * np.max(np.abs(expected)))
            yield f"{name}, n = {n:,}", *take_turns(dict(enumerate(calls)), rounds=25).values()
