"""Compiling leaves signals, profilers and other threads as they were."""

import contextlib
import gc
import itertools
import profile
import signal
import sys
import threading
import time
import types
import warnings

import numpy as np
import pytest
import scipy.stats
import torch
from support import assert_as_plain, auto, served, warm_in_background

from xpcompile import FallbackWarning, xp_compile
from xpcompile._core.function import budget, context
from xpcompile._core.util.cleanup import Cleanup


def test_an_interrupt_that_torch_swallows_comes_through():
    def swallowing(module, inputs):
        with contextlib.suppress(KeyboardInterrupt):  # As Dynamo's guards do.
            signal.raise_signal(signal.SIGINT)
        return module

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            xp_compile(lambda x: x.sin(), torch={"backend": swallowing})(torch.ones(2))
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, handler)


def test_an_interrupt_in_a_finalizer_comes_through(untimed):
    class Interrupted:
        def __del__(self):
            raise KeyboardInterrupt

    def fn(x):
        Interrupted()
        return x.sin()

    with pytest.raises(KeyboardInterrupt):
        auto(fn)(torch.ones(2))


def test_a_profiler_written_in_python(tracer_only, counter):
    fast, x = counter.compile(lambda x: x.sin(), strict=False), torch.ones(2)
    fast(torch.ones(3))
    try:
        with pytest.warns(FallbackWarning, match="profiler"):
            assert profile.Profile().runcall(fast, x.double()).equal(x.double().sin())
    finally:
        sys.setprofile(None)


def test_other_threads_draw_no_number_twice(untimed):
    draws, stop = [], threading.Event()

    def draw():
        while not stop.wait(0.0005):
            draws.append(float(torch.rand((), dtype=torch.float64)))

    thread = threading.Thread(target=draw)
    thread.start()
    try:
        warm_in_background(auto(lambda x: (x * 3).sin().sum()), torch.ones(4))
    finally:
        stop.set()
        thread.join()
    assert len(set(draws)) == len(draws) > 0


@contextlib.contextmanager
def alarm(seconds, error):
    def handler(number, frame):
        raise error

    before = signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


def iterate(x, steps, *, xp):
    for _ in range(steps):
        x = xp.cos(x)
        if xp.max(x) > 5:
            break
    return x


@pytest.mark.parametrize("error", [TimeoutError, RuntimeError])
def test_a_timeout_comes_through_a_warm_call(error, untimed):
    fast = served(iterate, np.ones(4), 50, numpy="torch")
    with pytest.raises(error), alarm(0.02, error):
        fast(np.ones(4), 200_000)


def times_out(seconds, fn, *args):
    """Whether the exception arrives. If the calls end first, this waits for it."""
    try:
        with alarm(seconds, TimeoutError):
            for _ in range(3):
                fn(*args)
            time.sleep(seconds)
    except TimeoutError:
        return True
    return False


def process_state():
    """What a trace changes for a while."""
    hooks = sys.getprofile(), sys.gettrace(), sys.unraisablehook, [*gc.callbacks]
    modes = torch.overrides.has_torch_function((None,)), torch._C._len_torch_dispatch_stack()
    own = context.CURRENT.get(), budget._ENFORCED.get()
    return hooks, modes, own, type(np), np.geterr(), [*warnings.filters]


def interrupted(method, countdown):
    """`method`, but it is interrupted as it starts once the list `countdown` has run out."""

    def instead(self, *args):
        if countdown and countdown.pop():
            raise KeyboardInterrupt
        return method(self, *args)

    # To the tracer, it has to look like a part of the same module.
    code = instead.__code__.replace(co_filename=method.__code__.co_filename, co_name="__exit__")
    return types.FunctionType(code, method.__globals__, closure=instead.__closure__)


def quietly(x):
    with np.errstate(all="ignore"):
        return abs(x - 1) ** 0.5


@pytest.mark.filterwarnings("ignore::xpcompile.FallbackWarning")
@pytest.mark.parametrize("array", [np.asarray, torch.tensor])
@pytest.mark.parametrize("manager", [contextlib._GeneratorContextManager, np.errstate, Cleanup])
def test_an_interrupt_at_the_end_of_any_block_leaves_nothing_behind(
    manager, array, untimed, monkeypatch
):
    x, countdown = array([1.0, 2.0, 4.0]), []
    served(quietly, x, numpy="torch")
    before = process_state()
    monkeypatch.setattr(manager, "__exit__", interrupted(manager.__exit__, countdown))
    for skipped in itertools.count():
        code = quietly.__code__.replace(co_name=f"quietly_{skipped}")
        fast = auto(types.FunctionType(code, globals()), numpy="torch")
        countdown[:] = True, *[False] * skipped
        try:
            fast(x)
        except KeyboardInterrupt:
            assert process_state() == before, skipped
        else:
            break
        assert process_state() == before, skipped  # Now that the traceback is gone.
    assert skipped and countdown
    countdown.clear()


@pytest.mark.slow  # Now and then, a timeout strikes where Python itself drops it.
@pytest.mark.filterwarnings("ignore::xpcompile.FallbackWarning")
@pytest.mark.parametrize("array", [np.asarray, torch.tensor])
def test_a_timeout_comes_through_at_any_stage_of_warming_up(array, untimed):
    x = array([1.0, 2.0, 4.0])
    served(scipy.stats.zscore, x, numpy="torch")  # What it imports could not be interrupted.
    for seconds in np.geomspace(1e-3, 0.1, 12):
        fast = auto(scipy.stats.zscore, numpy="torch")
        gc.collect()  # Outside of a trace, a finalizer would drop the timeout.
        assert times_out(seconds, fast, x), seconds
        assert (sys.getprofile(), torch.overrides.has_torch_function((None,))) == (None, False)
        assert_as_plain(fast, x)
