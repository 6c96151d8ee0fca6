"""A preconditioned conjugate gradient solver, written once for NumPy, torch and JAX.

It solves kernel ridge regression on scikit-learn's digits, and is checked against SciPy.
"""

import importlib.util
import sys
import time

import numpy as np
import scipy.sparse.linalg
import torch
from sklearn.datasets import load_digits
from sklearn.metrics.pairwise import rbf_kernel

import xpcompile
from xpcompile import xp_compile


@xp_compile(strict=True)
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


def seconds(fn):
    started = time.perf_counter()
    fn()
    return time.perf_counter() - started


def main():
    images, digits = load_digits(return_X_y=True)
    images, labels = images / 16, np.where(digits % 2, 1.0, -1.0)
    train, test = slice(0, None, 2), slice(1, None, 2)
    kernel = rbf_kernel(images[train], gamma=0.1) + 0.1 * np.eye(len(images[train]))
    reference, _ = scipy.sparse.linalg.cg(kernel, labels[train], rtol=1e-10)

    A, b = torch.asarray(kernel), torch.asarray(labels[train])
    first = sum(seconds(lambda: cg(A, b, rtol=1e-10)) for _ in range(2))  # The second compiles.
    compiled = min(seconds(lambda: cg(A, b, rtol=1e-10)) for _ in range(5))
    with xpcompile.mode("off"):
        plain = min(seconds(lambda: cg(A, b, rtol=1e-10)) for _ in range(5))

    steps = []
    results = {
        "NumPy": cg(kernel, labels[train], rtol=1e-10, callback=steps.append),
        "torch": cg(A, b, rtol=1e-10),
    }
    graphs = xpcompile.stats(cg).compiles
    if importlib.util.find_spec("jax"):
        import jax

        jax.config.update("jax_enable_x64", True)
        results["JAX"] = cg(*map(jax.numpy.asarray, (kernel, labels[train])), rtol=1e-10)

    agree = True
    for library, (x, info) in results.items():
        difference = np.linalg.norm(np.asarray(x) - reference) / np.linalg.norm(reference)
        agree &= bool(difference < 1e-7 and info == 0)
        print(f"difference from SciPy on {library}: {difference:.1e}")
    scores = rbf_kernel(images[test], images[train], gamma=0.1) @ results["torch"][0].numpy()
    print(f"iterations: {len(steps)}")
    print(f"test accuracy, odd or even digit: {np.mean(np.sign(scores) == labels[test]):.1%}")
    print(f"torch graphs: {graphs}")
    print(f"compile time: {first:.1f} s")
    print(f"plain time: {plain * 1e3:.1f} ms")
    print(f"compiled time: {compiled * 1e3:.1f} ms")
    return 0 if agree else 1


if __name__ == "__main__":
    sys.exit(main())
