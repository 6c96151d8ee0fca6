import multiprocessing
import os
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import scipy.special
import torch
from support import Counter, assert_same, assert_whole, plain, rand, run_python, warm

import xpcompile
from xpcompile import fori_loop, is_tracing, xp_compile


@xp_compile(strict=True, torch={"backend": "eager"})
def iterate(x, *, xp):
    return fori_loop(0, 3, lambda i, v: (xp.cos(v) / xp.sum(v * v + 1),), (x,))[0]


@pytest.mark.parametrize("backend", ["inductor", "eager"])
def test_eight_threads_race_on_the_first_call(backend, route):
    fn = xp_compile(iterate, strict=True, torch={"backend": backend})
    barrier = threading.Barrier(8)

    def work(_):
        barrier.wait()
        for x in rand(50, 5):
            assert_same(fn(x), plain(iterate, x))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    assert xpcompile.stats(fn)[:3] == (400, 1, 0)


def test_plain_call_while_another_thread_compiles(route):
    compiling, done = threading.Event(), threading.Event()

    def slow_backend(module, example_inputs):
        compiling.set()
        assert done.wait(60)
        return module

    fn = xp_compile(iterate, strict=True, torch={"backend": slow_backend})
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(warm, fn, torch.ones(2))
        assert compiling.wait(60)
        try:
            assert not is_tracing()
            expected = plain(iterate, torch.ones(2))
            with pytest.raises(UserWarning, match="not swallowed"):
                warnings.warn("not swallowed", stacklevel=1)
        finally:
            done.set()
        assert_same(future.result(), expected)


def test_mode_is_local_to_the_thread(counter):
    fn = counter.compile(lambda x: x + 1)
    with xpcompile.mode("off"), ThreadPoolExecutor(1) as pool:
        pool.submit(warm, fn, rand(2)).result()
    assert counter.runs == 1


def test_interrupted_compile(route):
    class Interrupted(Counter):
        interrupts = 1

        def __call__(self, module, example_inputs):
            if self.interrupts:
                self.interrupts -= 1
                raise KeyboardInterrupt
            return super().__call__(module, example_inputs)

    counter = Interrupted()
    fn = counter.compile(iterate)
    with pytest.raises(KeyboardInterrupt):
        warm(fn, rand(2))
    assert not is_tracing()
    assert torch._inductor.config.pattern_matcher
    warm(fn, rand(2))
    assert_whole(counter, fn, rand(2))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forked_child():
    run_python("""
        import os, signal, torch, xpcompile
        torch.set_num_threads(2)
        f = xpcompile.xp_compile(lambda x: torch.sin(x) + 1, strict=True)
        x = torch.zeros(10**6)
        f(x)
        child = os.fork()
        if not child:
            signal.alarm(60)
            os._exit(0 if f(x)[-1] == 1 else 1)
        assert os.waitpid(child, 0)[1] == 0
        assert torch.get_num_threads() == 2
    """)


def call_and_count(fn, x):
    return fn(x), xpcompile.stats(fn).compiles


def test_multiprocessing():
    softmax = xpcompile.wrap(scipy.special.softmax, strict=True, torch={"backend": "eager"})
    x = rand(4)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        for fn in (iterate, softmax):
            results = [pool.apply(call_and_count, (fn, x)) for _ in range(5)]
            assert_same(results[-1], (plain(fn, x), 1))
