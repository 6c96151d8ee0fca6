"""Small graphs and loops replay as CUDA graphs. Nothing but the speed may show it."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import assert_same, assert_served, auto, plain, warm_in_background

import xpcompile


@pytest.fixture(autouse=True)
def device(pytestconfig):
    if pytestconfig.option.device != "cuda":
        pytest.skip("needs --device cuda")
    return "cuda"


@pytest.fixture
def replays(monkeypatch):
    seen, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda x: seen.append(1) or replay(x))
    return seen


def rand(*shape):
    return torch.rand(shape, dtype=torch.float64, device="cuda") + 0.5


def balance(x):
    """Each sum takes a kernel of its own."""
    if (x <= 0).any():
        raise ValueError("not positive")
    for _ in range(4):
        x = x / x.sum(0)
        x = x / x.sum(1, keepdim=True)
    return x


def shrink(x):
    rate = x / (2 * x.max())
    for steps in range(500):
        if x.max() < 1e-3:
            return x, steps
        x = x * (0.3 + rate)
    return x, -1


both = pytest.mark.parametrize("fn", [balance, shrink])


def warmed(fn, **options):
    fast = xpcompile.xp_compile(fn, strict=True, **options)
    for _ in range(10):
        fast(rand(40, 30))
    return fast


def assert_replayed(replays, fast, x):
    replays.clear()
    result = assert_served(fast, x)
    assert replays
    return result


@both
def test_a_later_call_leaves_results_and_inputs_alone(fn, replays):
    fast, other = warmed(fn), warmed(shrink if fn is balance else balance)
    inputs = [rand(40, 30) * 10**k for k in range(5)]
    copies = [x.clone() for x in inputs]
    results = [(assert_replayed(replays, fast, x), other(x))[0] for x in inputs]
    assert_same(results, [fn(x) for x in copies])
    assert_same(inputs, copies, rtol=0)


@both
def test_a_graph_from_the_worker_is_replayed(fn, replays, untimed):
    fast = auto(fn, "inductor")
    for _ in range(8):
        warm_in_background(fast, rand(40, 30))
    assert_replayed(replays, fast, rand(40, 30))


def test_a_loop_takes_the_steps_that_it_does_without_a_cuda_graph(replays):
    fast, x = warmed(shrink), rand(40, 30)
    inputs = [x * 1e-3 * 1.25**k for k in range(-3, 50)]
    replayed = [fast(x) for x in inputs]
    assert replays
    replays.clear()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        launched = [fast(x) for x in inputs]
    torch.cuda.synchronize()
    assert not replays
    torch.testing.assert_close(replayed, launched, rtol=0, atol=0)
    assert len({steps for _, steps in replayed}) > 32


def test_a_check_that_fails_in_a_replay_raises(replays):
    fast = xpcompile.xp_compile(balance, when="first")
    for _ in range(10):
        fast(rand(40, 30))
    replays.clear()
    with pytest.raises(ValueError, match="not positive"):
        fast(-rand(40, 30))
    assert replays


@both
def test_sizes_that_change(fn, replays):
    fast = warmed(fn)
    for rows in range(41, 50):
        for _ in range(5):
            x = rand(rows, 30)
            assert_same(fast(x), plain(fast, x))
    assert_replayed(replays, fast, rand(42, 30))


@both
def test_a_view_that_is_not_aligned(fn, replays):
    assert_replayed(replays, warmed(fn), rand(1201)[1:].view(40, 30))


def test_random_numbers_are_those_of_plain_calls(replays):
    def draws(fn):
        torch.manual_seed(1)
        return [(fn(rand(40, 30)), torch.rand(3, device="cuda")) for _ in range(12)]

    assert_same(draws(xpcompile.xp_compile(shrink, strict=True)), draws(shrink))
    assert replays


def test_inference_mode_spoils_no_later_capture(replays):
    with torch.inference_mode():
        first = warmed(shrink)
        assert_replayed(replays, first, rand(40, 30))
    assert_replayed(replays, warmed(balance), rand(40, 30))


def test_threads_share_the_graphs(replays):
    functions = [warmed(balance), warmed(shrink)] * 100
    inputs = [rand(40, 30) for _ in functions]
    replays.clear()
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda fn, x: fn(x), functions, inputs))
    assert replays
    assert_same(results, [plain(fn, x) for fn, x in zip(functions, inputs, strict=True)])


def test_nothing_is_captured_while_another_thread_may_use_the_gpu(replays):
    done = threading.Event()
    thread = threading.Thread(target=lambda: done.wait())
    thread.start()
    try:
        assert_served(warmed(shrink), rand(40, 30))
    finally:
        done.set()
        thread.join()
    assert not replays


def test_the_memory_of_dropped_functions_comes_back(replays):
    def allocated():
        assert_replayed(replays, warmed(lambda x: shrink(x)), rand(40, 30))
        gc.collect()
        return torch.cuda.memory_allocated()

    first, *later = (allocated() for _ in range(3))
    assert max(later) <= first


@both
@pytest.mark.parametrize("mode", ["reduce-overhead", "max-autotune"])
def test_a_mode_with_torchs_cuda_graphs_overwrites_no_result(fn, mode, replays):
    fast = warmed(fn, torch={"mode": mode})
    inputs = [rand(40, 30) for _ in range(4)]
    assert_same([assert_replayed(replays, fast, x) for x in inputs], [fn(x) for x in inputs])
