"""Under ``numpy="torch"``, an array that a function holds is an input of its graph."""

import functools
import sys
import types

import numpy as np
import pytest
import scipy.signal
import scipy.stats
from support import assert_same, assert_serves_new_calls, assert_whole, warm

from xpcompile import while_loop

RNG = np.random.default_rng(0)
TAPS = RNG.normal(size=5)
SETTINGS = {"taps": TAPS, "labels": np.asarray(["a", "b"])}


def smooth(x):
    return scipy.signal.fftconvolve(x, TAPS)


def through_a_helper(x, depth=2):
    return through_a_helper(x, depth - 1) if depth else smooth(x) * 2


def by_default(x, taps=TAPS, *, more=TAPS):
    return scipy.stats.zmap(x, taps + more)


def in_a_closure(taps):
    return lambda x: scipy.stats.zmap(x, taps)


def in_a_loop(x, *, xp):
    return while_loop(lambda y: xp.sum(y) < 99, lambda y: (y + xp.max(xp.abs(TAPS)),), (x,))


class Filter:
    def __init__(self, taps):
        self.taps = taps

    def __call__(self, x):
        return scipy.stats.zmap(x, self.taps)

    def of_the_global(self, x):
        return x * TAPS[0]


FILTER = Filter(TAPS)


@pytest.mark.parametrize(
    "fn",
    [
        smooth,
        through_a_helper,
        by_default,
        in_a_closure(TAPS),
        in_a_loop,
        lambda x: x[:5] * TAPS,
        lambda x: scipy.stats.zmap(x, SETTINGS["taps"]),
        lambda x: FILTER(x) + 1,
        FILTER,
        FILTER.__call__,
        functools.partial(scipy.stats.zmap, compare=TAPS),
    ],
)
def test_new_values_need_no_new_graph(counter, fn):
    fast = counter.compile(fn, numpy="torch")
    warm(fast, RNG.normal(size=9))
    TAPS[:] = RNG.normal(size=5)
    assert_whole(counter, fast, RNG.normal(size=9))


def test_a_global_that_is_replaced(counter, monkeypatch):
    fast, x = counter.compile(smooth, numpy="torch", strict=False), RNG.normal(size=9)
    warm(fast, x)
    monkeypatch.setattr(sys.modules[__name__], "TAPS", RNG.normal(size=5))
    assert_whole(counter, fast, x)
    for other in (np.ones(3), np.arange(5)):
        monkeypatch.setattr(sys.modules[__name__], "TAPS", other)
        assert_same(fast(x), smooth(x))


def test_beside_sizes_that_change(counter):
    fast = counter.compile(lambda x: scipy.stats.zmap(x, TAPS) / len(x), numpy="torch")
    assert_serves_new_calls(fast, lambda k: [RNG.normal(size=9 + k)], counter)


def test_the_argument_is_that_array(counter):
    fast = counter.compile(lambda x: x * 2 if x is TAPS else x + TAPS, numpy="torch")
    for x in [TAPS.copy()] * 3 + [TAPS] * 3 + [TAPS.copy()]:
        assert_same(fast(x), fast.__wrapped__(x))
    assert counter.runs == 3


def test_one_that_goes_to_numpy_is_a_constant(counter):
    fast = counter.compile(lambda x: x * np.polyval(TAPS, 0.5), numpy="torch")
    for _ in range(2):
        TAPS[:] = RNG.normal(size=5)
        warm(fast, RNG.normal(size=9))
        assert_whole(counter, fast, RNG.normal(size=9))


@pytest.mark.parametrize(
    "other", [Filter(None).of_the_global, lambda x, m=sys.modules[__name__]: x * m.TAPS[0]]
)
def test_one_that_is_also_reached_in_another_way(counter, other):
    holder = types.SimpleNamespace(other=other)
    fast = counter.compile(lambda x: holder.other(x) + TAPS[1], numpy="torch")
    for _ in range(2):
        TAPS[:] = RNG.normal(size=5)
        warm(fast, RNG.normal(size=9))
        assert_whole(counter, fast, RNG.normal(size=9))


def test_one_that_is_changed(counter):
    total = np.zeros(3)

    def add(x):
        total[:] += x
        return total * 2

    fast = counter.compile(add, numpy="torch")
    results = [fast(np.full(3, k // 3.0)) for k in range(6)]
    assert (results[-1].tolist(), total.tolist(), counter.runs) == ([6] * 3, [3] * 3, 4)
