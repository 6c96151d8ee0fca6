"""The work that is timed. Each function is written once, against the array API."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.optimize
import scipy.special
import scipy.stats
from scipy.spatial.transform import Rotation

from xpcompile import array_namespace, while_loop


@dataclass
class Workload:
    group: str
    name: str
    fn: Callable[..., Any]
    arguments: tuple[np.ndarray, ...]
    #: Versions with Python's own control flow, and with that of each compiler.
    plain: Callable[..., Any] | None = None
    for_torch: Callable[..., Any] | None = None
    for_jax: Callable[..., Any] | None = None


def tiny(x, y):
    return array_namespace(x).sin(x) * y + 1


def logsumexp(x):
    return scipy.special.logsumexp(x, axis=-1)


def zscore(x):
    return scipy.stats.zscore(x, axis=-1)


def skew(x):
    return scipy.stats.skew(x, axis=-1)


def rosen(x):
    return scipy.optimize.rosen(x)


def rosen_by_rows(x):
    return array_namespace(x).sum(
        100 * (x[:, 1:] - x[:, :-1] ** 2) ** 2 + (1 - x[:, :-1]) ** 2, axis=1
    )


def rotation(x):
    return Rotation.from_rotvec(x).as_matrix()


def thin_plate(points, centres, weights):
    xp = array_namespace(points)
    r = xp.linalg.vector_norm(points[:, None, :] - centres[None, :, :], axis=-1)
    return xp.where(r > 0, r**2 * xp.log(r), 0.0) @ weights


def make_cg(loop):
    """200 iterations of conjugate gradients on a periodic three-point stencil."""

    def cg(b):
        xp = array_namespace(b)

        def step(k, x, r, p, rho):
            q = stencil(p, xp)
            alpha = rho / xp.sum(p * q)
            r = r - alpha * q
            rho_next = xp.sum(r * r)
            return k + 1, x + alpha * p, r, r + rho_next / rho * p, rho_next

        start = xp.zeros_like(b[0], dtype=xp.int64), xp.zeros_like(b), b, b + 0, xp.sum(b * b)
        return loop(lambda k, *_: k < 200, step, start)[1]

    return cg


def stencil(p, xp):
    return 2.001 * p - xp.roll(p, 1) - xp.roll(p, -1)


def python_cg(b, tol=0.0, maxiter=200):
    """Conjugate gradients as SciPy writes them, with a test for convergence in each iteration."""
    xp = array_namespace(b)
    x, r, p, previous = xp.zeros_like(b), b * 1, None, None
    for k in range(maxiter):
        if xp.linalg.vector_norm(r) < tol:
            return x, 0
        rho = r @ r
        p = r + rho / previous * p if k > 0 else r * 1
        q = stencil(p, xp)
        alpha = rho / (p @ q)
        x += alpha * p
        r -= alpha * q
        previous = rho
    return x, maxiter


def explicit_cg(b, tol=0.0, maxiter=200):
    """`python_cg` with `while_loop`."""
    xp = array_namespace(b)

    def goes_on(k, x, r, p, previous):
        return (k < maxiter) & ~(xp.linalg.vector_norm(r) < tol)

    def step(k, x, r, p, previous):
        rho = r @ r
        p = r + rho / previous * p
        q = stencil(p, xp)
        alpha = rho / (p @ q)
        return k + 1, x + alpha * p, r - alpha * q, p, rho

    k, x, *_ = while_loop(goes_on, step, (0, xp.zeros_like(b), b, xp.zeros_like(b), 1.0))
    return x, xp.where(k < maxiter, 0, k)


def python_loop(cond_fn, body_fn, carry):
    while cond_fn(*carry):
        carry = body_fn(*carry)
    return carry


def torch_loop(cond_fn, body_fn, init):
    import torch

    return torch.while_loop(cond_fn, body_fn, init)


def jax_loop(cond_fn, body_fn, init):
    import jax

    return jax.lax.while_loop(lambda c: cond_fn(*c), lambda c: body_fn(*c), init)


def workloads(scale=1):
    """Every workload. `scale` multiplies the size of the large ones."""
    normal = np.random.default_rng(0).normal

    def scipy_calls(group, matrix, vector, rotations):
        return [
            *(
                Workload(group, fn.__name__, fn, (normal(size=matrix),))
                for fn in (logsumexp, zscore, skew)
            ),
            Workload(group, "rosen", rosen, (normal(size=vector),)),
            Workload(group, "rotation", rotation, (normal(size=(rotations, 3)),)),
        ]

    def cg(group, n):
        solvers = map(make_cg, (while_loop, python_loop, torch_loop, jax_loop))
        return Workload(group, f"n = {n:,}", next(solvers), (normal(size=n),), *solvers)

    rbf = normal(size=(10_000 * scale, 2)), normal(size=(200, 2)), normal(size=200)
    return [
        Workload("tiny", "sin(x) * y + 1", tiny, tuple(normal(size=(2, 8)).astype(np.float32))),
        *scipy_calls("small", (8, 16), 64, 10),
        *scipy_calls("large", (1000 * scale, 1000), 10**6 * scale, 200_000 * scale),
        Workload("large", "thin-plate sum", thin_plate, rbf),
        cg("cg", 256),
        cg("large cg", 100_000),
    ]
