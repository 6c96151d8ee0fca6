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
    "std": (1, lambda x, xp: xp.std(xp.astype(x, xp.float32)) == 0),
    "two sums": (1, lambda x, xp: x.shape[0] * xp.sum(x * x) == xp.sum(x) ** 2),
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


def test_data_that_are_constant_where_they_have_weight():
    weights = np.r_[0.0, np.ones(49)]

    def score(y, guess):
        return sklearn.metrics.r2_score(y, guess, sample_weight=weights)

    fast = served(score, *RNG.normal(size=(2, 50)), numpy="torch")
    for value in (0.9, 19.99, 0.3):
        assert_as_plain(fast, np.r_[9.0, np.full(49, value)], np.zeros(50))


def test_a_constant_column_has_the_plain_gradient():
    x = torch.randn(100, 2, dtype=torch.float64, requires_grad=True)
    fast = served(lambda x: x.std(0), x, backend="inductor")
    x.data[:, 1] = 0.1
    assert not torch.autograd.grad(fast(x).sum(), x)[0][:, 1].any()


@pytest.mark.parametrize(
    "make",
    [
        lambda: np.round(RNG.normal(size=(2000, 20)), 1),
        lambda: RNG.choice([0, 0, 0, 128, 255], (200, 20)) / 255,
        lambda: np.c_[np.ones(20), RNG.normal(size=(20, 3))].T.copy(),
    ],
    ids=["one decimal", "sparse", "a row of ones"],
)
def test_data_with_ties_stay_in_the_graph(make):
    def spread(x, *, xp):
        return xp.var(x, axis=1), x - xp.mean(x, axis=1, keepdims=True)

    assert_served(served(spread, make(), numpy="torch"), make())


def test_normal_equations_with_a_dependent_column():
    def fit(x, y, *, xp):
        return xp.linalg.solve(x.T @ x, x.T @ y)

    fast = served(fit, RNG.normal(size=(30, 4)), RNG.normal(size=30), numpy="torch")
    for _ in range(8):
        x, y = RNG.normal(size=(30, 4)), RNG.normal(size=30)
        assert_served(fast, x, y)
        x[:, 1] = 0.3 * x[:, 0] + 0.7 * x[:, 2]
        assert_as_plain(fast, x, y)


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
