"""Compiling leaves signals, profilers and other threads as they were."""

import contextlib
import profile
import signal
import sys
import threading

import pytest
import torch
from support import auto, warm_in_background

from xpcompile import FallbackWarning, xp_compile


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


def test_a_profiler_written_in_python(route, counter):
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
