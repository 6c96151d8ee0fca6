"""Optimal transport between two handwritten digits, with a gradient through the compiled loop."""

import math
import sys

import numpy as np
import torch
from sklearn.datasets import load_digits

from xpcompile import stats, xp_compile


@xp_compile(strict=True)
def sinkhorn(source, target, cost, epsilon=0.05, tol=1e-12, maxiter=5000, *, xp):
    """The cost of the entropic transport plan between two histograms, and the steps it took."""
    if xp.any(source <= 0) or xp.any(target <= 0):
        raise ValueError("the histograms must be positive")
    a, b = source / xp.sum(source), target / xp.sum(target)
    kernel = xp.exp(-cost / epsilon)
    v, error, steps = xp.ones_like(b), math.inf, 0
    while error > tol:
        if steps == maxiter:
            raise RuntimeError(f"no convergence in {maxiter} steps")
        u = a / (kernel @ v)
        arriving = u @ kernel
        error = xp.max(xp.abs(v * arriving - b))
        v, steps = b / arriving, steps + 1
    return u @ (kernel * cost) @ v, steps


def main():
    three, eight = load_digits().data[[3, 8]] + 0.1
    pixels = np.indices((8, 8)).reshape(2, 64).T / 7
    cost = np.sum((pixels[:, None] - pixels) ** 2, axis=-1)

    source = torch.tensor(three, requires_grad=True)
    for _ in range(3):  # Two calls are traced, and the graph serves the third.
        distance, steps = sinkhorn(source, torch.asarray(eight), torch.asarray(cost))
    (gradient,) = torch.autograd.grad(distance, source)

    # The same function on NumPy arrays gives the finite differences.
    h = 1e-4
    differences = [
        (sinkhorn(three + shift, eight, cost)[0] - sinkhorn(three - shift, eight, cost)[0])
        / (2 * h)
        for shift in h * np.eye(64)
    ]
    error = np.linalg.norm(gradient.numpy() - differences) / np.linalg.norm(differences)
    print(f"transport cost from a 3 to an 8: {distance.item():.6f}, after {steps} steps")
    print(f"gradient against finite differences: {error:.1e} relative")
    return 0 if error < 1e-5 and stats(sinkhorn).compiled_calls else 1


if __name__ == "__main__":
    sys.exit(main())
