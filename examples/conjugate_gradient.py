"""Conjugate gradients on default settings: a solver of your own, and SciPy's as it is.

Both take 200 implicit steps of diffusion on a network of 60 nodes. Systems that small are where
Python's overhead is most of the time, and so where compiling matters.
"""

import sys
import time

import numpy as np
import scipy.sparse.linalg

import xpcompile
from xpcompile import xp_compile


@xp_compile(numpy="torch")
def cg(A, b, x0=None, *, rtol=1e-5, atol=0.0, maxiter=None, M=None, callback=None, xp):
    """Solve ``A x = b`` for a Hermitian positive definite `A`, like ``scipy.sparse.linalg.cg``.

    `A` and the preconditioner `M` are matrices or functions of a vector. Without `M`, a matrix is
    preconditioned by its diagonal. Returns `x` and `info`: 0 on convergence, else the step count.
    """
    if b.ndim != 1 or not (callable(A) or A.shape == (b.shape[0], b.shape[0])):
        raise ValueError("A must be square, and b a vector of the same size")
    if rtol < 0 or atol < 0:
        raise ValueError("rtol and atol must not be negative")
    if not xp.all(xp.isfinite(b)):
        raise ValueError("b must be finite")

    def times(operator, v):
        return operator(v) if callable(operator) else operator @ v

    def precondition(r):
        if M is not None:
            return times(M, r)
        return r if callable(A) else r / xp.linalg.diagonal(A)

    maxiter = 10 * b.shape[0] if maxiter is None else maxiter
    target = max(rtol * xp.linalg.vector_norm(b), atol)
    x = xp.zeros_like(b) if x0 is None else xp.asarray(x0, copy=True)
    r = b - times(A, x)
    p = previous = None
    for k in range(maxiter):
        if xp.linalg.vector_norm(r) <= target:
            return x, 0
        z = precondition(r)
        rho = xp.vecdot(r, z)
        p = z + rho / previous * p if k > 0 else z
        q = times(A, p)
        curvature = xp.vecdot(p, q)
        if not xp.real(curvature) > 0:
            raise np.linalg.LinAlgError("A must be positive definite")
        x, r, previous = x + rho / curvature * p, r - rho / curvature * q, rho
        if callback is not None:
            xpcompile.callback(callback, x)
    return x, maxiter


scipy_cg = xpcompile.wrap(scipy.sparse.linalg.cg)


def diffuse(solve, A, sources):
    """Return the heat at each node, after one implicit step for each row of `sources`."""
    heat = np.zeros(len(A))
    for source in sources:
        heat, info = solve(A, heat + source, rtol=1e-10)
        assert info == 0
    return heat


def best_time(fn):
    times = []
    for _ in range(5):
        started = time.perf_counter()
        fn()
        times.append(time.perf_counter() - started)
    return min(times)


def race(name, solve, A, sources):
    """Warm `solve` up, time it beside the plain call, and return whether the two agree."""
    print(f"{name}: waiting for the C++ compiler, 20 s or so the first time.", flush=True)
    # A longer program would just go on, on plain calls, until the graph is there.
    for _ in range(8):
        diffuse(solve, A, sources[:40])
        xpcompile.wait()
    served = xpcompile.stats(solve).compiled_calls
    heat = diffuse(solve, A, sources)
    served = xpcompile.stats(solve).compiled_calls - served
    compiled = best_time(lambda: diffuse(solve, A, sources))
    with xpcompile.mode("off"):
        expected = diffuse(solve, A, sources)
        plain = best_time(lambda: diffuse(solve, A, sources))
    difference = np.linalg.norm(heat - expected) / np.linalg.norm(expected)
    print(
        f"  plain {plain * 1e3:.1f} ms, compiled {compiled * 1e3:.1f} ms: {plain / compiled:.1f}x"
    )
    print(f"  {served} of {len(sources)} solves ran one graph each")
    print(f"  difference from plain: {difference:.0e}")
    return difference < 1e-8


def main():
    random = np.random.default_rng(0)
    places = random.uniform(size=(60, 2))
    links = np.linalg.norm(places[:, None] - places, axis=-1) < 0.25
    A = np.eye(60) + 5 * (np.diag(links.sum(axis=1)) - links)
    sources = random.normal(size=(200, 60))
    solvers = {"Your own cg": cg, "SciPy's cg": scipy_cg}
    agree = [race(name, solve, A, sources) for name, solve in solvers.items()]
    return 0 if all(agree) else 1


if __name__ == "__main__":
    sys.exit(main())
