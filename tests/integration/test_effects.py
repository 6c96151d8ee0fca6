"""Each effect of a call happens once, and warming up changes nothing that the call would not."""

import collections
import functools
import io
import os
import threading
import time

import numpy as np
import pandas as pd
import pytest
import torch
from support import assert_served, auto, rand, run_python, served

from xpcompile import FallbackWarning, stats, wait

pytestmark = pytest.mark.usefixtures("untimed")


def call_often(fn, *args, times=6):
    for _ in range(times):
        fn(*args)
        assert wait(300)


@pytest.mark.filterwarnings("ignore::xpcompile.FallbackWarning")
def test_what_another_thread_writes_during_a_trace_is_kept():
    inbox, sent, stop = [], [], threading.Event()

    class Solver:
        def __init__(self):
            self.rate, self.inbox = 0.5, inbox

        @auto
        def solve(self, x, *, xp):
            while xp.max(x) > 1e-3:
                x = x * self.rate
            return x

    def feed():
        while not stop.wait(0.0005):
            inbox.append(len(sent))
            sent.append(len(sent))

    solver, thread = Solver(), threading.Thread(target=feed)
    thread.start()
    try:
        call_often(solver.solve, torch.ones(4))
    finally:
        stop.set()
        thread.join()
    assert inbox == sent != []


class Holder:
    shared = 0

    def __init__(self):
        self.count, self.items, self.table = 0, [], collections.defaultdict(int)
        self.array = np.zeros(1)


def _bump_class(state):
    Holder.shared += 1


def _bump_attribute(state):
    state.count += 1


def _bump_item(state):
    state.table["key"] += 1


def _bump_element(state):
    state.array[0] += 1


CHANGES = {
    "attribute": (_bump_attribute, lambda state: state.count),
    "class": (_bump_class, lambda state: Holder.shared),
    "item": (_bump_item, lambda state: state.table.get("key", 0)),
    "element": (_bump_element, lambda state: state.array[0]),
    "method": (lambda state: state.items.append(0), lambda state: len(state.items)),
    "setattr": (lambda state: setattr(state, "count", state.count + 1), lambda x: x.count),
    "default": (lambda state: state.table[len(state.table)], lambda state: len(state.table)),
}


@pytest.mark.filterwarnings("ignore::xpcompile.FallbackWarning")
@pytest.mark.parametrize("is_taken", [True, False])
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_in_a_branch_happens_only_when_the_call_takes_it(name, is_taken, monkeypatch):
    monkeypatch.setattr(Holder, "shared", 0)
    (change, count), state = CHANGES[name], Holder()

    def halve(x, *, xp):
        while xp.max(x) > 1:
            x = x / 2
        if xp.min(x) < 0:
            change(state)
        return x

    fast = auto(halve)
    for k in range(6):
        fast(torch.tensor([2.0**k, -1.0 if is_taken else 1.0]))
        assert wait(300)
        assert count(state) == (k + 1) * is_taken


def test_print_through_a_partial():
    log = functools.partial(print, file=(out := io.StringIO()))

    with pytest.warns(FallbackWarning, match="partial"):
        call_often(auto(lambda x: (log("step"), x * 2)[1]), rand(3))
    assert out.getvalue() == "step\n" * 6


def test_print_that_is_passed_to_a_function_in_c(capsys):
    with pytest.warns(FallbackWarning, match="prints"):
        call_often(auto(lambda x: (list(map(print, "a")), x * 2)[1]), rand(3))
    assert capsys.readouterr().out == "a\n" * 6


@pytest.mark.filterwarnings("ignore::xpcompile.FallbackWarning")
def test_a_captured_tensor_that_a_numpy_call_changes():
    count = torch.zeros(())
    call_often(auto(lambda x: (count.add_(1), x * 2)[1], numpy="torch"), np.ones(3))
    assert count == 6


def test_seeding_that_leaves_the_generator_as_it_was():
    def experiment(x):
        np.random.seed(3)
        return x * 2

    fast, draws = auto(experiment), set()
    np.random.seed(3)
    with pytest.warns(FallbackWarning, match="seeds"):
        call_often(fast, rand(3))
    for _ in range(2):
        fast(rand(3))
        draws.add(np.random.rand())
    assert len(draws) == 1


@pytest.mark.parametrize(
    "now", [lambda: pd.Timestamp.now().hour, lambda: np.datetime64("now").astype(int) % 1]
)
def test_the_clock_through_a_class_that_is_written_in_c(now):
    fast = auto(lambda x: x * now())
    with pytest.warns(FallbackWarning, match=r"clock|Timestamp\.now"):
        call_often(fast, rand(3))
    assert stats(fast).compiled_calls == 0


def test_whether_a_lock_is_held_is_asked_on_each_call():
    lock = threading.Lock()
    fast = auto(lambda x: x * lock.locked())
    with pytest.warns(FallbackWarning, match="locked"):
        call_often(fast, torch.ones(1))
    with lock:
        assert fast(torch.ones(1)) == 1


def test_a_call_waits_for_the_lock_that_its_function_takes():
    lock, weights, results = threading.Lock(), torch.ones(2), []

    def weigh(x):
        with lock:
            return x * weights

    fast = served(weigh, torch.ones(2))
    with lock:
        weights[0] = 5
        (thread := threading.Thread(target=lambda: results.append(fast(torch.ones(2))))).start()
        time.sleep(0.05)
        weights[1] = 5
    thread.join()
    assert results[0].tolist() == [5, 5]
    assert_served(fast, torch.ones(2))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="It forks.")
def test_a_pool_that_is_forked_after_a_numpy_call_does_not_hang():
    source = """
        import multiprocessing, numpy as np, xpcompile

        @xpcompile.xp_compile(numpy="torch", torch={"backend": "eager"})
        def energy(x, *, xp):
            return xp.sum(xp.exp(x) * x)

        def task():
            return sum(float(energy(np.zeros(200_000))) for _ in range(3))

        xpcompile.wait()  # It makes room in the budget for importing torch.
        energy(np.zeros(200_000))
        with multiprocessing.get_context("fork").Pool(1) as pool:
            print(pool.apply_async(task).get(60))
    """
    assert run_python(source, OMP_NUM_THREADS="2").stdout == "0.0\n"
