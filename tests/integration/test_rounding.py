"""Sums are as accurate as plain ones, and no test for constant or singular data turns on them."""

import math

import numpy as np
import pytest
import scipy.stats
import sklearn.metrics
import torch
from support import Counter, assert_as_plain, assert_served, served, slow, warm

pytestmark = pytest.mark.usefixtures("untimed")
RNG = np.random.default_rng(0)
ARRAYS = pytest.mark.parametrize("array", [np.asarray, torch.tensor])


def reductions(x, *, xp):
    return xp.sum(x), xp.sum(x, axis=0), xp.mean(x.T, axis=1), xp.linalg.vector_norm(x, axis=0)


@pytest.mark.parametrize("dtype", [torch.float64, slow(torch.float32)])
@pytest.mark.parametrize("sizes", [[200_003], slow([5, 7, 200_003])], ids=["fixed", "any size"])
def test_long_sums_on_inductor(sizes, dtype):
    counter = Counter("inductor")
    fast = counter.compile(reductions)
    for size in sizes:
        x = torch.full((size, 3), 19.99, dtype=dtype)
        results = warm(fast, x)
    term = float(x[0, 0])
    exact = term * size * 3, term * size, term, term * math.sqrt(size)
    assert counter.runs
    for result, expected in zip(results, exact, strict=True):
        assert (result.double() / expected - 1).abs().max() < 16 * torch.finfo(dtype).eps


CALLS = {
    "zscore": (1, scipy.stats.zscore),
    "skew": (1, scipy.stats.skew),
    "r2_score": (2, sklearn.metrics.r2_score),
    "by hand": (1, lambda x, xp: (x - xp.mean(x)) / xp.std(x)),
    "by moments": (1, lambda x, xp: 1 / (xp.mean(x * x) - xp.mean(x) ** 2)),
}


@ARRAYS
@pytest.mark.parametrize(
    ("name", "backend"),
    [*((name, "eager") for name in CALLS), ("zscore", "inductor"), slow("r2_score", "inductor")],
)
def test_constant_data_give_the_plain_answer(name, backend, array):
    count, fn = CALLS[name]

    def ordinary():
        return [array(RNG.normal(size=4000)) for _ in range(count)]

    fast = served(fn, *ordinary(), backend=backend, numpy="torch")
    for value in (19.99, 0.3, 3.3, 1.0, 0.0):
        assert_served(fast, *ordinary())
        assert_as_plain(fast, array(np.full(4000, value)), *ordinary()[1:])


@pytest.mark.parametrize("name", ["solve", "inv", "cholesky", "det"])
def test_numpy_decides_which_matrix_is_singular(name):
    def factorise(a, *, xp):
        right = [xp.ones(4)] * (name == "solve")
        return getattr(xp.linalg, name)((a.T @ a if name == "cholesky" else a) * 2 / 2, *right)

    fast = served(factorise, RNG.uniform(size=(4, 4)), numpy="torch")
    for start in range(12):
        assert_as_plain(fast, np.arange(start, start + 16.0).reshape(4, 4))
        assert_served(fast, RNG.uniform(size=(4, 4)))


@pytest.mark.parametrize(
    "grid", [lambda xp: xp.linspace(-3.0, 9.0, 41), lambda xp: xp.arange(-3.0, 9.2, 0.3)]
)
def test_values_on_the_edges_of_bins(grid):
    def bins(x, *, xp):
        return xp.sum(x[:, None] >= grid(xp), axis=1)

    fast = served(bins, RNG.normal(size=41), numpy="torch")
    assert assert_served(fast, grid(np)).tolist() == list(range(1, 42))
