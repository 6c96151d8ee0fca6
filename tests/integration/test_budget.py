"""What keeps ``when="auto"`` and ``"first"`` from making a job slower, on a made-up clock."""

import itertools
import sys
import time
import warnings
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import assert_served, assert_whole, auto, rand, warm, warm_in_background

import xpcompile
from xpcompile import FallbackWarning, explain, stats
from xpcompile._api.decorator import _require_compiled
from xpcompile._core.dispatch import backoff, overhead
from xpcompile._core.dispatch.backoff import Backoff
from xpcompile._core.dispatch.deferral import forget_throwaways
from xpcompile._core.dispatch.dispatcher import Dispatcher
from xpcompile._core.function import arguments, budget, reasons
from xpcompile._core.state.objects import Tree
from xpcompile._core.state.values import Values
from xpcompile._core.trace import monitor
from xpcompile._core.util import compat
from xpcompile._core.util.errors import Failure

TRACING, OVER_BUDGET = reasons.TRACING.cause, reasons.OVER_BUDGET.cause


@pytest.fixture
def clock(monkeypatch):
    """The clock of the budget and its meters, which a test moves on through `now`."""
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(budget, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    return clock


@pytest.fixture
def own_budget(clock, monkeypatch):
    monkeypatch.setattr(overhead, "BUDGET", budget.Budget())
    monkeypatch.setattr(overhead, "_SERVING", weakref.WeakValueDictionary())  # They would pay in.
    return overhead.BUDGET


def test_idle_time_refills_only_the_reserve(clock, own_budget):
    reserve = own_budget.available()
    own_budget.spend(reserve)
    clock.now += 1
    assert 0 < own_budget.available() < 0.1
    clock.now += 1000
    assert own_budget.available() == reserve < 0.5
    own_budget.earn(100)
    assert 1 < own_budget.available() < 20


def test_meter_does_not_count_the_calls_own_time(clock):
    meter = budget.Meter(0.1)
    with meter.calling():
        clock.now += 5
        meter.charge(0.01)
    clock.now += 0.02
    assert meter.cost() == pytest.approx(0.03)
    with pytest.raises(Failure, match="takes long"):
        meter.require(0.08)


def test_nothing_is_traced_without_budget(own_budget):
    own_budget.spend(10)
    fn = auto(lambda x: x + 1)
    warm(fn, rand(3))
    assert stats(fn).plain_calls == {OVER_BUDGET: 3}


def test_calls_earn_while_a_function_backs_off(own_budget, monkeypatch):
    earned = []
    monkeypatch.setattr(own_budget, "earn", earned.append)
    ticks = itertools.count()
    monkeypatch.setattr(overhead, "time", SimpleNamespace(perf_counter=lambda: next(ticks)))
    account = overhead.Overhead(_require_compiled(auto(abs)).resolve((), {})[0].job)
    account.run_plain(str, reasons.OVER_BUDGET, 0)
    account.quiet_calls = 5
    ticks = itertools.count(100)
    account.run_plain(str, reasons.OVER_BUDGET, 100)
    assert earned == [1, 6]


def count_calls(monkeypatch, owner, name):
    """Return a list that gains an item for each call of a function."""
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: (calls.append(None), real(*a, **k))[1])
    return calls


def distinct(count):
    return [xpcompile.wrap(eval(f"lambda x: x + {k}")) for k in range(count)]


@pytest.mark.parametrize("make", [torch.ones, np.ones])
def test_many_functions_are_set_up_only_while_the_budget_lasts(
    make, own_budget, cache, monkeypatch
):
    monkeypatch.setattr(overhead.Overhead, "spend", lambda self, seconds: own_budget.spend(0.004))
    loads = count_calls(monkeypatch, Dispatcher, "load")
    functions = distinct(200)
    assert [fn(make(())) for fn in functions] == list(range(1, 201))
    assert 8 <= len(loads) <= 20
    assert stats(functions[-1]).plain_calls == {OVER_BUDGET: 1}
    own_budget.refill()
    _require_compiled(functions[-1]).dispatchers()[0].start_waiting()
    functions[-1](make(()))
    assert stats(functions[-1]).plain_calls == {OVER_BUDGET: 1, TRACING: 1}


def test_functions_without_graphs_share_what_they_may_waste(own_budget, monkeypatch):
    own_budget.spend(10)
    monkeypatch.setattr(overhead, "_BOOKKEEPING", 1e-3)
    monkeypatch.setattr(overhead, "QUICK", 1e9)
    monkeypatch.setattr(backoff, "_TOLERANCE", 1.0)
    monkeypatch.setattr(backoff, "_FACTOR", 1e9)
    looks, x = count_calls(monkeypatch, overhead.Overhead, "run_plain"), rand(3)
    for fn in distinct(100) * 20:
        fn(x)
    assert len(looks) <= 125


def test_a_stance_is_followed_without_budget(own_budget, counter):
    own_budget.spend(10)
    with torch.compiler.set_stance(force_backend=counter):
        warm(xpcompile.xp_compile(lambda x: x + 1), rand(3))
    assert counter.runs == 1


def nested(depth, width=1):
    value = [1.0]
    for _ in range(depth):
        value = [value] * width
    return value


def cyclic():
    value = [1.0]
    value += value, value
    return value


LARGE = {
    "a dict of lists": lambda: {i: [i] for i in range(200_000)},
    "a shorter one": lambda: {i: [i] for i in range(20_000)},
    "deep": lambda: nested(5000),
    "shared": lambda: (nested(30, 2),),
    "shared rows": lambda: nested(30, 2),
    "cyclic": cyclic,
    "a wide tuple": lambda: tuple((i,) for i in range(100_000)),
    "instances": lambda: [SimpleNamespace(a=[i]) for i in range(20_000)],
}


@pytest.mark.filterwarnings("ignore::xpcompile.FallbackWarning")
@pytest.mark.parametrize("make", [torch.ones, np.ones])
@pytest.mark.parametrize("is_captured", [False, True])
@pytest.mark.parametrize("name", LARGE)
def test_walks_over_a_large_object_are_bounded(
    name, is_captured, make, clock, own_budget, cache, monkeypatch
):
    def ticking(real):
        def step(*args):
            clock.now += 1e-4
            return real(*args)

        return step

    for owner in (Tree, Values):
        monkeypatch.setattr(owner, "_visit", ticking(owner._visit))
    monkeypatch.setattr(backoff, "_FACTOR", 1e9)
    monkeypatch.setattr(backoff, "_TOLERANCE", 0.0)
    opened, data = count_calls(monkeypatch, arguments, "items_of"), LARGE[name]()
    fn = xpcompile.wrap((lambda x, _: x * bool(data)) if is_captured else (lambda x, y: x * 1))
    for _ in range(50):
        assert fn(make(()), None if is_captured else data) == 1
    assert clock.now < 0.7
    assert len(opened) < 5 * arguments.MAX_OBJECTS


def test_the_namespace_is_found_in_containers():
    fn = xpcompile.xp_compile(lambda *args, xp: xp.__name__, when="hot")
    y = torch.ones(1)
    for flat, other in (([1], [y]), ({"a": 1}, {"a": y}), ((), ([y],))) * 2:
        assert (fn(flat), fn(other), fn(y, flat)) == ("numpy", "torch", "torch")
        with pytest.raises(TypeError, match="two libraries"):
            fn(np.ones(1), other)
    assert fn([1.0] * 100_000 + [[y]]) == "torch"


@pytest.mark.parametrize("make", [torch.ones, np.ones])
@pytest.mark.parametrize("is_slower", [False, True])
def test_a_quiet_backoff_keeps_the_counts_and_the_modes(
    make, is_slower, untimed, cache, monkeypatch
):
    def fn(x):
        return x + (1 if is_slower else len(repr(x)) * 0 + 1)

    untimed.graph_time = 2.0
    compiled, x = auto(fn, numpy="torch"), make(3)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FallbackWarning)
        warm_in_background(compiled, x)
        for _ in range(50):
            compiled(x)
    monkeypatch.setattr(backoff, "_FACTOR", 1e9)
    monkeypatch.setattr(overhead, "QUICK", 1e9)
    for _ in range(1000):
        compiled(x)
    before = stats(compiled)
    with monkeypatch.context() as patch:
        patch.setattr(Dispatcher, "_dispatch", None)
        assert all(compiled(x).sum() == 6 for _ in range(10))
    after, why = stats(compiled), next(iter(before.plain_calls))
    assert (why == reasons.SLOWER.cause) == is_slower
    assert after.plain_calls == before.plain_calls | {why: before.plain_calls[why] + 10}
    assert after.fallbacks - before.fallbacks == (0 if is_slower else 10)
    if not is_slower:
        with xpcompile.mode("strict"), pytest.raises(xpcompile.CompileError):
            compiled(x)


def test_a_warm_up_that_the_budget_drags_out_warns_once(own_budget, untimed, monkeypatch):
    monkeypatch.setattr(overhead, "_LONG_WARM_UP", 0.0)
    own_budget.spend(10)
    fn = auto(lambda x: x.tolist())
    with pytest.warns(FallbackWarning, match=reasons.LONG_WARM_UP.cause) as seen:
        for _ in range(250):
            fn(rand(3))
    assert (len(seen), stats(fn).fallbacks) == (1, 0)
    assert reasons.LONG_WARM_UP.cause in str(explain(fn, rand(3)))


def test_a_function_that_is_made_anew_for_each_call(untimed, cache):
    def scaled(k):
        return auto(lambda x: x * k)

    with pytest.warns(FallbackWarning, match="made anew") as seen:
        for k in range(150):
            fn = scaled(k)
            assert fn(torch.ones(())) == k
    assert (len(seen), stats(fn).plain_calls) == (1, {reasons.MADE_ANEW.cause: 1})
    for _ in range(3):
        warm_in_background(fn, rand(3))
    warm(fn, rand(3))
    assert_served(fn, rand(3))


def test_a_long_trace_stops_and_waits_for_more_budget(clock, own_budget, cache):
    watched = []

    def fn(x):
        for _ in [None] * 2000:
            x = x + 1
            tick()
        return x

    def tick():
        if torch.overrides.has_torch_function((None,)):
            vars(clock)["now"] += 1e-3
            watched.append(None)

    compiled = auto(fn)
    assert warm(compiled, torch.zeros(())) == 2000
    assert stats(compiled).plain_calls == {TRACING: 1, OVER_BUDGET: 2}
    assert 100 < len(watched) < 600


def test_a_wait_pays_for_a_trace_that_takes_long(clock, own_budget, untimed, cache):
    def fn(x):
        for _ in [None] * 40:
            x = x + 1
        return x

    def slowly(meter, seconds):
        clock.now += 20 * seconds
        charge(meter, 20 * seconds)

    charge, compiled = budget.Meter.charge, auto(fn)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(budget.Meter, "charge", slowly)
        for _ in range(12):
            compiled(torch.zeros(()))
            xpcompile.wait()
    assert stats(compiled).plain_calls[TRACING] > 2 and stats(compiled).compiled_calls


@pytest.mark.parametrize("is_retraced", [False, True])
def test_the_budget_may_run_out_at_any_event(is_retraced, own_budget, cache, monkeypatch):
    """Torch's own Python takes modes off their stack, and puts them back."""

    def charge(self, frame):
        nonlocal left
        left -= self.run.aborts == is_retraced
        if left == 0:
            self.run.state.meter.allowance = -1.0
        return real_charge(self, frame)

    real_charge = monitor.Monitor._charge
    monkeypatch.setattr(monitor.Monitor, "_charge", charge)
    monkeypatch.setattr(monitor, "_BATCH", 1)
    monkeypatch.setattr(monitor, "_PRICE_OF_EVENT", 0.0)
    options = {"backend": "eager", "dynamic": is_retraced}
    for count in itertools.count(1):
        left = count
        compiled = xpcompile.xp_compile(
            lambda x: torch.atleast_1d(1 - x), when="auto", torch=options
        )
        forget_throwaways()
        assert compiled(torch.zeros(3)).tolist() == [1, 1, 1]
        assert not compat.function_modes() and compat.dispatch_mode() is None
        if left > 0:
            break
    assert count > 50


@pytest.mark.parametrize("ending", ["no budget is left", "the trace fails"])
def test_the_rest_of_a_numpy_call_runs_untraced(ending, monkeypatch, cache):
    monkeypatch.setattr(overhead, "BUDGET", budget.Budget())
    traced = []

    def fn(x):
        if ending == "the trace fails":
            time.time()
        for _ in bytes(3_000_000 if ending == "no budget is left" else 1000):
            pass
        traced.append(sys.gettrace())
        return x + 1

    with warnings.catch_warnings(action="ignore", category=FallbackWarning):
        assert auto(fn, numpy="torch")(np.ones(1)) == 2
    assert traced == [None]


@pytest.mark.parametrize("when", ["auto", "first"])
@pytest.mark.parametrize("repeats", [1, 4])
def test_specialized_sizes_are_seldom_traced(when, repeats, counter, untimed, cache):
    def fn(x):
        return x * bool(str(len(x)))

    compiled = auto(fn) if when == "auto" else counter.compile(fn, max_graphs=64)
    with pytest.warns(FallbackWarning, match="seldom repeat") as seen:
        for _, n in itertools.product(range(repeats), range(2, 200)):
            assert compiled(torch.ones(n)).sum() == n
    assert len(seen) == 1
    assert stats(compiled).plain_calls[TRACING] <= 20 * repeats
    if when == "first":  # One that does come again and again is compiled all the same.
        for _ in range(4):
            compiled(torch.ones(1000))
        assert_whole(counter, compiled, torch.ones(1000))


def test_a_function_backs_off_once_waste_outweighs_gain():
    policy = Backoff()
    for _ in range(100):
        policy.credit(9, 1e-3)
        policy.debit(2e-3, reasons.GUARDS_FAIL, now=1.0)
    assert policy.until == 0
    for _ in range(10):
        policy.debit(2e-3, reasons.GUARDS_FAIL, now=1.0)
    assert policy.until > 1.0 + 10 * 2e-3


def test_a_trace_is_not_charged_for_the_size_of_its_arrays(clock, own_budget, cache):
    x = np.zeros((2**14, 2**13))  # Its memory is never written to.
    fn = auto(lambda x: x[:3, :3] * 2, numpy="torch")
    for _ in range(2):
        fn(x)
    assert (stats(fn).plain_calls, stats(fn).compiles) == ({TRACING: 2}, 1)
