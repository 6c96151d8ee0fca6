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
from xpcompile import check, while_loop, xp_compile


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
    check(xp.all(xp.isfinite(b)), "b must be finite")

    def times(operator, v):
        return operator(v) if callable(operator) else operator @ v

    def precondition(r):
        if M is not None:
            return times(M, r)
        return r if callable(A) else r / xp.linalg.diagonal(A)

    maxiter = 10 * b.shape[0] if maxiter is None else maxiter
    target = rtol * xp.linalg.vector_norm(b)

    def converged(r):
        residual = xp.linalg.vector_norm(r)
        return (residual <= target) | (residual <= atol)

    def step(k, x, r, p, rho):
        q = times(A, p)
        curvature = xp.vecdot(p, q)
        check(xp.real(curvature) > 0, "A must be positive definite", np.linalg.LinAlgError)
        x, r = x + rho / curvature * p, r - rho / curvature * q
        if callback is not None:
            xpcompile.callback(callback, x)
        z = precondition(r)
        rho_next = xp.vecdot(r, z)
        return k + 1, x, r, z + rho_next / rho * p, rho_next

    x = xp.zeros_like(b) if x0 is None else x0
    r = b if x0 is None else b - times(A, x0)
    z = precondition(r)
    k, x, r, _, _ = while_loop(
        lambda k, x, r, p, rho: ~converged(r) & (k < maxiter), step, (0, x, r, z, xp.vecdot(r, z))
    )
    return x, xp.where(converged(r), 0, k)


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
    first = seconds(lambda: cg(A, b, rtol=1e-10))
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
