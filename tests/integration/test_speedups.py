"""The rewrites that only Inductor gets leave its answers as they are."""

import numpy as np
import pytest
from support import assert_served, rand, warm

from xpcompile import cond, while_loop, xp_compile


def changes_one_of_two_copies(x):
    flat = x.t().reshape(-1)
    flat += 1
    return (flat * x.t().reshape(-1)).sum()


def test_copy_that_is_changed_is_not_shared():
    fn = xp_compile(changes_one_of_two_copies, strict=True)
    warm(fn, rand(9, 9))
    assert_served(fn, rand(9, 9))


def two_copies(x):
    y = x + 1
    return y.clone(), y.clone().t()


def two_equal_carries(x):
    return while_loop(lambda a, b: a.sum() < 100, lambda a, b: (a + b + 1,) * 2, (x, x))


@pytest.mark.parametrize("function", [two_copies, two_equal_carries])
def test_equal_results_have_memory_of_their_own(function):
    fn = xp_compile(function, strict=True)
    warm(fn, rand(3, 5))
    assert_served(fn, rand(3, 5))
    results = [*fn(rand(3, 5)), *fn(rand(3, 5)), *fn(rand(3, 5) + 100)]
    assert len({y.data_ptr() for y in results}) == len(results)


def test_copy_from_a_branch_is_not_the_argument():
    fn = xp_compile(lambda x: cond(x[0] > 1, lambda: x + 1, x.clone), strict=True)
    x = rand(3)
    warm(fn, x)
    assert assert_served(fn, x).data_ptr() != x.data_ptr()


def reciprocals(x, table):
    """Each side that is not taken would divide by zero or read past the end."""
    total = x * 0
    for k in range(20):
        if x[0] == k:
            return total, k
        total = total + x / (x[0] - k)
        if k < 2:
            total = total + table[k]
    return total, -1


def test_a_side_that_runs_in_vain_fails_no_check():
    fn = xp_compile(reciprocals, strict=True, numpy="torch")
    warm(fn, np.array([3.0, 1.0]), np.ones(2))
    for first in (0.0, 5.0, 0.5):
        assert_served(fn, np.array([first, 2.0]), np.arange(2.0))
    with pytest.warns(RuntimeWarning, match="overflow"):
        fn(np.array([1e-9, 1e308]), np.ones(2))
