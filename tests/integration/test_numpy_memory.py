"""What NumPy does beside computing a result: writing, sharing memory, warning and raising."""

import copy

import numpy as np
import pytest
from support import Counter, assert_as_plain, assert_same, assert_served, plain_runs, warm

pytestmark = pytest.mark.filterwarnings("ignore::xpcompile.FallbackWarning")

POSITIVE, MIXED = np.array([1.0, 2, 3, 4]), np.array([-1.0, 5, -2, 0.5])
SQUARE = np.arange(1.0, 17).reshape(4, 4)


def lenient(fn):
    return Counter().compile(fn, numpy="torch", strict=False)


def check_both_paths(fn, usual, other):
    """The result, the argument and their sharing must be plain's, on a path that is new too."""
    fast = lenient(fn)
    for x in [usual] * 5 + [other]:
        ours, theirs = x.copy(), x.copy()
        actual, expected = fast(ours), fn(theirs)
        assert_same((actual, ours), (expected, theirs))
        assert np.shares_memory(actual, ours) == np.shares_memory(expected, theirs)


# Writes that do not say `out=`

writers = pytest.mark.parametrize(
    "write",
    [
        lambda b: np.clip(b, 0, 1, b),
        lambda b: np.dot(np.eye(4), np.ones(4), b),
        lambda b: np.nan_to_num(b, copy=False, posinf=5),
        lambda b: np.median(b, overwrite_input=True),
    ],
    ids=["clip", "dot", "nan_to_num", "median"],
)


@writers
def test_a_branch_that_is_not_taken_writes_nothing(write):
    class Holder:
        weights = np.array([3.0, np.inf, 2, 0])

    def fn(x):
        if x[0] < 0:
            write(Holder.weights)
        return x * 2

    check_both_paths(fn, POSITIVE, POSITIVE + 1)
    assert Holder.weights.tolist() == [3, np.inf, 2, 0]


@writers
def test_a_constant_is_written_only_in_its_branch(write):
    def fn(x):
        b = np.array([3.0, np.inf, 2, 0])
        if x[0] < 0:
            write(b)
        return np.minimum(b, 9) * x

    check_both_paths(fn, MIXED, POSITIVE)


# Arrays that a branch passes on


def reversed_view(x):
    y = x[::-1] if x[0] < 0 else x * 2
    y += 1
    return y * 1


def reversed_view_of_what_changes(x):
    z = x * 1
    y = z[::-1] if x[0] < 0 else x * 2
    z[0] = 50
    return y * 1


def returned_reversed_view(x):
    return x[::-1] if x[0] < 0 else x * 2


def reshaped_transpose(x):
    y = x * 3
    if x[0, 0] < 0:
        y = y.T
    flat = y.reshape(-1)
    flat += 1
    return y


def made_contiguous(x):
    y = (x * 2).T if x[0, 0] < 0 else x * 3
    dense = np.ascontiguousarray(y)
    dense += 1
    return y


def asked_for_flags(x):
    y = (x * 2).T if x[0, 0] < 0 else x * 3
    return y * y.flags.c_contiguous


@pytest.mark.parametrize(
    "fn", [reversed_view, reversed_view_of_what_changes, returned_reversed_view]
)
def test_a_reversed_view_from_a_branch(fn):
    check_both_paths(fn, POSITIVE, MIXED)


@pytest.mark.parametrize("fn", [reshaped_transpose, made_contiguous, asked_for_flags])
def test_the_layout_of_an_array_from_a_branch(fn):
    check_both_paths(fn, SQUARE, -SQUARE)


def test_a_read_only_array_from_a_branch():
    def fn(x):
        y = np.broadcast_to(x[0], 4) if x[0] < 0 else x * 3
        y[0] = 1
        return y

    fast = lenient(fn)
    for x in [POSITIVE] * 5 + [MIXED]:
        assert_as_plain(fast, x)


def test_many_unrolled_branches_that_write_are_refused():
    def fn(rows):
        last = np.zeros(2)
        for row in rows:
            if row[0] > 2.9:
                last += 1
            last = row * 1
        return last

    check_both_paths(fn, np.ones((100, 2)), np.full((100, 2), 3.0))


# Results


def test_a_result_and_its_view_share_memory(counter):
    def fn(x):
        y = x * 2
        return y, y[1:]

    fast = counter.compile(fn, numpy="torch")
    warm(fast, POSITIVE)
    whole, part = assert_served(fast, MIXED)
    part[0] = 7
    assert whole.tolist() == [-2, 7, -4, 1]


@pytest.mark.parametrize(
    ("operation", "good", "bad"),
    [
        (np.linalg.cholesky, np.eye(3), -np.eye(3)),
        (np.linalg.inv, np.eye(3), np.zeros((3, 3))),
        (np.log, POSITIVE, MIXED),
        (np.arccosh, POSITIVE, MIXED),
    ],
)
def test_an_unused_result_still_raises_or_warns(operation, good, bad, counter):
    def fn(x):
        operation(x)
        return x * 2

    fast = counter.compile(fn, numpy="torch")
    warm(fast, good)
    assert_served(fast, good)
    assert_as_plain(fast, bad)


def test_an_unsigned_index_does_not_wrap_around(counter):
    fast = counter.compile(lambda x, i: x[i[0]], numpy="torch")
    warm(fast, POSITIVE, np.array([0], np.uint64))
    assert assert_served(fast, POSITIVE, np.array([2], np.uint64)) == 3
    assert_as_plain(fast, POSITIVE, np.array([2**64 - 1], np.uint64))


def test_a_method_of_a_ufunc_as_a_host_call(counter):
    fast = counter.compile(lambda x: np.add.reduceat(x * 2, [0, 2]) + 1, numpy="torch")
    warm(fast, POSITIVE)
    assert assert_served(fast, MIXED).tolist() == [9, -2]


def test_rows_of_a_large_trajectory_on_inductor():
    def fn(u, trajectory):
        for t in range(len(trajectory)):
            u = 0.9 * u + 0.1 * np.roll(u, 1)
            trajectory[t] = u
        return u

    fast = Counter("inductor").compile(fn, numpy="torch")
    for seed in range(4):
        args = np.random.default_rng(seed).normal(size=1024), np.zeros((64, 1024))
        copies, before = copy.deepcopy(args), plain_runs(fast)
        assert_same((fast(*args), args), (fn(*copies), copies))
    assert plain_runs(fast) == before


@pytest.mark.filterwarnings("ignore::xpcompile.FallbackWarning")
@pytest.mark.parametrize("sizes", [[200] * 5, [*range(5, 12), 200, 201]], ids=["fixed", "dynamic"])
@pytest.mark.parametrize("add", [lambda f, c: 2 * f + c, lambda f, c: c + 2 * f])
def test_the_order_of_a_result_in_a_reused_temporary(add, sizes, counter):
    def clipped(f, c):
        y = add(f, c)
        flat = y.reshape(-1)  # It is a view in C order only.
        flat[flat > 20] = 20
        return y

    fast = counter.compile(clipped, numpy="torch", strict=False)
    for k, n in enumerate(sizes):
        f, c = np.full((n, n), 2.0**k, order="F"), np.ones((n, n))
        found, expected = fast(f, c), clipped(f, c)
        assert found.strides == expected.strides
        np.testing.assert_array_equal(found, expected)
    assert counter.runs or sizes[0] == 200
