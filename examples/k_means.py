"""Lloyd's algorithm as a plain Python loop, on scikit-learn's digits, and checked against it."""

import sys
import time

import numpy as np
import torch
from sklearn.cluster import KMeans
from sklearn.datasets import load_digits

import xpcompile
from xpcompile import xp_compile


def nearest(points, centres, xp):
    return xp.argmin(xp.sum(centres**2, axis=1) - 2 * points @ centres.T, axis=1)


@xp_compile(strict=True)
def k_means(points, centres, maxiter=300, *, xp):
    """The centres, each point's label, and the steps that it took for the labels to settle."""
    labels = None
    for step in range(1, maxiter + 1):
        previous, labels = labels, nearest(points, centres, xp)
        if previous is not None and xp.all(labels == previous):
            return centres, labels, step
        members = xp.astype(xp.arange(centres.shape[0])[:, None] == labels, points.dtype)
        counts = xp.sum(members, axis=1, keepdims=True)
        if xp.any(counts == 0):
            raise ValueError("a cluster has become empty")
        centres = members @ points / counts
    raise RuntimeError(f"the labels have not settled in {maxiter} steps")


def main():
    rng = np.random.default_rng(0)
    points = load_digits().data
    points = points + rng.normal(scale=0.01, size=points.shape)  # So that no two distances tie.
    agree = True
    for _ in range(6):
        start = points[rng.choice(len(points), 10, replace=False)]
        started = time.perf_counter()
        _, labels, steps = k_means(torch.asarray(points), torch.asarray(start))
        seconds = time.perf_counter() - started
        reference = KMeans(10, init=start, n_init=1, tol=0).fit(points)
        agree &= np.array_equal(labels, reference.labels_)
        print(f"{steps} steps in {seconds * 1e3:.1f} ms")
    print(f"the same labels as scikit-learn's: {agree}")
    print(f"torch graphs: {xpcompile.stats(k_means).compiles}")
    return 0 if agree else 1


if __name__ == "__main__":
    sys.exit(main())
