"""The result of a validation: kept on disk if the graph was slower, and taken again if in doubt."""

import time
from types import SimpleNamespace

import pytest
import torch
from support import assert_served, auto, rand, run_python, served, warm, warm_in_background

from xpcompile import stats
from xpcompile._core.cache import refusals
from xpcompile._core.cache.store import RESULT, Store
from xpcompile._core.dispatch import dispatcher, sampling
from xpcompile._core.function import reasons

pytestmark = pytest.mark.usefixtures("cache", "untimed")

SLOWER, VALIDATING = reasons.SLOWER.cause, reasons.VALIDATING.cause


@pytest.fixture(autouse=True)
def calls(monkeypatch, untimed):
    """Each call after a validation seems to take `seconds`. `readings` counts the clock's."""
    calls = SimpleNamespace(seconds=0.0, now=0.0, readings=0)

    def clock():
        calls.now, calls.readings = calls.now + calls.seconds, calls.readings + 1
        return calls.now

    for module in (dispatcher, sampling):
        monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=clock))
    return calls


def wave(x):
    return x.sin() + 1


def repeat(fn, x, times=8):
    """The number of validating calls among some more."""
    before = stats(fn).plain_calls.get(VALIDATING, 0)
    for _ in range(times):
        fn(x)
    return stats(fn).plain_calls.get(VALIDATING, 0) - before


@pytest.fixture
def refused(cache, untimed):
    """`wave`, whose graph has been slower. From now on it would be quicker."""
    fn, untimed.graph_time = auto(wave), 2.0
    warm_in_background(fn, rand(3))
    repeat(fn, rand(3))
    assert stats(fn).plain_calls[SLOWER] == 6
    untimed.graph_time = 0.1
    return fn


def test_a_later_process_neither_loads_nor_validates_a_slower_graph(refused):
    done = run_python("""
        import torch, xpcompile
        from support import auto, rand, remove_timing
        from xpcompile._core.runtime import kernels

        remove_timing()
        del kernels.join

        def wave(x):
            return x.sin() + 1

        fn = auto(wave)
        for _ in range(8):
            fn(rand(3))
        print(xpcompile.stats(fn).plain_calls)
    """)
    assert done.stdout.strip() == str({SLOWER: 6, reasons.TRACING.cause: 2})


def test_a_win_is_not_stored():
    served(wave, rand(3))
    assert (repeat(auto(wave), rand(3)), Store(RESULT).names("")) == (1, [])


def test_a_refusal_is_not_for_another_function_with_the_same_graph(refused):
    assert stats(served(lambda x: x.sin() + 1, rand(3))).compiles == 0


def test_a_refusal_is_for_one_class_of_sizes(untimed):
    for is_first in (True, False):
        fn, untimed.graph_time = auto(wave), 2.0 if is_first else 0.1
        for n in (5, 6, 7):
            warm_in_background(fn, rand(n))
            repeat(fn, rand(n))
    assert (stats(fn).compiled_calls, VALIDATING in stats(fn).plain_calls) == (0, False)
    assert repeat(fn, rand(20_000)) == 1
    assert_served(fn, rand(20_000))
    assert repeat(fn, rand(8)) == 0 and stats(fn).compiled_calls == 8


@pytest.mark.parametrize("days", [-1, 8])
def test_a_refusal_expires_and_does_not_outlast_a_wrong_clock(days, refused, monkeypatch):
    now = time.time() + days * 24 * 3600
    monkeypatch.setattr(refusals, "time", SimpleNamespace(time=lambda: now))
    served(wave, rand(3))
    assert Store(RESULT).names("") == []


@pytest.mark.parametrize("damage", ["cut", "other contents", "cleared"])
def test_a_damaged_refusal_is_ignored(damage, refused, cache):
    (path,) = cache.rglob("*.result")
    if damage == "cut":
        path.write_bytes(path.read_bytes()[:-1])
    elif damage == "other contents":
        Store(RESULT).write(path.stem, b"nonsense")
    else:
        Store().clear()
    served(wave, rand(3))


@pytest.mark.parametrize("is_from_disk", [False, True])
def test_plain_calls_that_become_much_slower_are_validated_again(is_from_disk, refused, calls):
    fn, calls.seconds = auto(wave) if is_from_disk else refused, 2.0
    assert repeat(fn, rand(3), 50) == 0
    calls.seconds = 10.0
    assert repeat(fn, rand(3), 4) == 1
    assert_served(fn, rand(3))
    assert Store(RESULT).names("") == []


@pytest.mark.parametrize("is_dynamic", [False, True])
@pytest.mark.parametrize("still_wins", [False, True])
def test_served_calls_that_become_much_slower_are_validated_again(
    is_dynamic, still_wins, untimed, calls
):
    fn, x = served(wave, rand(3)), rand(4 if is_dynamic else 3)
    warm_in_background(fn, x)
    calls.seconds = 0.2
    assert repeat(fn, x, 200) == 0
    calls.seconds = untimed.graph_time = 0.5 if still_wins else 2.0
    assert repeat(fn, x, 50) == (1 if still_wins else 3)
    before = stats(fn).compiled_calls
    assert repeat(fn, x, 200) == 0
    assert stats(fn).compiled_calls - before == 200 * still_wins
    assert (stats(fn).compiles, len(Store(RESULT).names(""))) == (1 + is_dynamic, not still_wins)


def test_calls_that_take_turns_between_graphs_are_timed_too(calls):
    fn, x, y = served(wave, rand(3)), rand(3), rand(3).float()
    warm_in_background(fn, y)
    calls.seconds = 1.0
    assert sum(repeat(fn, each, 1) for each in [x, y] * 35) >= 2


def test_few_warm_calls_are_timed(calls):
    fn, calls.readings = served(wave, rand(3)), 0
    assert repeat(fn, rand(3), 1000) == 0
    assert 0 < calls.readings < 100


def put(x):
    y = x.clone()
    y[x > 0] = 0
    return y


@pytest.mark.parametrize("function", [lambda x: x[x > 0].exp().sum(), put, wave])
def test_a_graph_with_masks_is_validated_again_though_it_is_no_slower(function, untimed, calls):
    dense, sparse = torch.arange(9.0), -torch.arange(9.0) + 1
    fn, calls.seconds = served(function, dense), 0.1
    warm(fn, dense)
    untimed.graph_time = 2.0  # Beside a plain call that now has little to do.
    assert repeat(fn, sparse, 100) == 0
    repeat(fn, sparse, 400)
    assert (SLOWER in stats(fn).plain_calls) == (function is not wave)
