"""Calls on an accelerator. They need ``--device``, which may be ``simulated``."""

import warnings
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from support import (
    assert_same,
    assert_served,
    auto,
    plain,
    run_python,
    served,
    slow,
    warm,
    warm_in_background,
)

import xpcompile

BACKENDS = ["eager", "aot_eager", "inductor"]


@pytest.fixture(autouse=True)
def device(pytestconfig):
    """Unlike elsewhere it is not torch's default, so that the guards in C++ are used too."""
    if pytestconfig.option.device == "cpu":
        pytest.skip("needs --device")
    return pytestconfig.option.device


@pytest.fixture
def rand(device):
    return lambda *shape, dtype=torch.float64: (torch.rand(shape, dtype=dtype) + 0.5).to(device)


@pytest.fixture
def simulated(device):
    if device != "simulated":
        pytest.skip("needs a device whose state can be made up")
    return torch.simulated


@pytest.fixture
def waits(device):
    """Counts how often a call makes the host wait for the device."""

    def on_simulated(fn, *args):
        before = torch.simulated.waits
        fn(*args)
        return torch.simulated.waits - before

    def on_cuda(fn, *args):
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                fn(*args)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return sum("called a synchronizing" in str(x.message) for x in caught)

    counters = {"simulated": on_simulated, "cuda": on_cuda}
    return counters.get(device) or pytest.skip("cannot count the waits for this device")


def compiled(fn, make_args, backend):
    fast = xpcompile.xp_compile(fn, when="first", torch={"backend": backend})
    for k in range(12):
        args = make_args(k)
        assert_same(fast(*args), plain(fast, *args))
    assert_served(fast, *make_args(12))
    return fast


# Where scalars are kept


def checked(x, t):
    if not torch.isfinite(x).all():
        raise ValueError("not finite")
    if (x <= 0).any():
        raise ValueError("not positive")
    return torch.log(x / x.sum()) * t


def reading(x, t):
    scale = float(x.max()) / (x.min().item() + t)
    return x * max(scale, 1.0) + int(x.sum())


def returning(x, t):
    if (x <= 0).any():
        raise ValueError("not positive")
    return x * t, float(x.min()), x.max().item()


def indexing(x, t):
    return x[(x * 7).long()] * t + x[x.argmax()]


def scaling(x, t):
    return torch.exp(-x * t) / t + torch.full_like(x, t) * torch.full((), 3.0) + x.clamp(max=t)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("fn", "count"), [(checked, 1), (reading, 1), (returning, 1), (indexing, 1), (scaling, 0)]
)
def test_a_warm_call_waits_once_if_it_has_something_to_check(fn, count, backend, rand, waits):
    def make_args(k):
        return rand(16 + k, dtype=torch.float32), 1.1 + k / 7

    fast = compiled(fn, make_args, backend)
    assert waits(fast, *make_args(20)) == count


@pytest.mark.usefixtures("untimed")
@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_a_graph_from_the_worker_waits_once_and_still_raises(backend, rand, waits):
    fast = served(checked, rand(16), 2.0, backend=backend)
    assert waits(fast, rand(16), 2.0) == 1
    with pytest.raises(ValueError, match="not positive"):
        fast(-rand(16), 2.0)


def test_tensors_that_the_user_has_on_the_cpu_stay_there(rand, route):
    def mixed(x, s):
        total = x.sum().cpu()
        return x * s, x.half() * (total + s), s * 2, total > 0, torch.arange(3) * total

    compiled(mixed, lambda k: (rand(8), torch.tensor(1 / 3 + k, dtype=torch.float64)), "eager")


def test_gradients_flow_past_the_checks(rand):
    fast = compiled(checked, lambda k: (rand(8).requires_grad_(), 1.5 + k), "aot_eager")
    x = rand(8).requires_grad_()
    assert_same(*(torch.autograd.grad(f(x, 0.3).square().sum(), x) for f in (fast, checked)))


@pytest.mark.usefixtures("untimed")
def test_a_default_device_reaches_the_worker_with_any_size_and_number(rand, device):
    def fn(x, t):
        return x * torch.asarray(t, dtype=x.dtype) + torch.arange(x.shape[0]) + torch.ones(x.shape)

    fast = auto(fn)
    with torch.device(device):
        for k in range(12):
            fast(rand(5 + k), 1.5 + k)
            xpcompile.wait(300)
        assert_served(fast, rand(18), 0.3)


# Loops


def roots(a, tolerance):
    x = a * 1
    for steps in range(200):
        if (x * x - a).abs().max() < tolerance:
            return x, steps
        x = (x + a / x) / 2
    return x, -1


def decaying(a, tolerance):
    steps = 0
    while float(a.max()) > tolerance:
        a, steps = a * 0.9 if a.sum() > 1 else a * 0.8, steps + 1
    return a, steps


@pytest.mark.parametrize("fn", [roots, slow(decaying)])
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_loop_waits_no_more_than_once_for_each_step(fn, backend, rand, waits):
    def make_args(k):
        return rand(16) * 10.0 ** (k % 5), 1e-6 / (k + 1)

    fast, args = compiled(fn, make_args, backend), make_args(14)
    assert waits(fast, *args) <= waits(fn, *args) + 3


@pytest.mark.parametrize("backend", ["eager", slow("inductor")])
def test_a_loop_may_use_tables_on_the_cpu(backend, rand):
    def fn(x, table):
        total, steps = torch.zeros((), dtype=x.dtype), 0
        while x.max() > 0.01:
            total = total + table[steps % 4] * (table > 0.2).all() + x.sum().cpu()
            x, steps = x / 2, steps + 1
        return total, total.view(1), steps

    compiled(fn, lambda k: (rand(8) * (k + 1), torch.rand(4, dtype=torch.float64)), backend)


def test_a_long_loop_reads_its_condition_once_in_eight_steps(rand, waits):
    fast = compiled(decaying, lambda k: (rand(16), 1e-3 / (k + 1)), "inductor")
    args = rand(16), 1e-30
    steps = assert_served(fast, *args)[1]
    assert steps > 300
    assert waits(fast, *args) <= steps // 8 + 6


# Validation


@pytest.mark.parametrize("seconds", [1e-4, 1e-2])
def test_the_time_on_the_device_decides(seconds, rand, simulated, monkeypatch):
    """On the host, a graph on the eager backend is no quicker than the plain call."""

    def wasteful(x):
        for _ in range(4):
            x.sin()
        return x + 1

    fast, x = auto(wasteful), rand(8)
    monkeypatch.setattr(simulated, "seconds_per_kernel", seconds)
    monkeypatch.setattr(simulated, "waits_for_all_streams", 0)
    warm_in_background(fast, x)
    for _ in range(40):
        fast(x)
    assert_served(fast, x)
    assert simulated.waits_for_all_streams == 0


@pytest.mark.usefixtures("untimed")
def test_warming_up_allocates_no_second_input(rand, simulated, monkeypatch):
    large = rand(2**21)
    monkeypatch.setattr(simulated, "largest_allocation", 0)
    served(lambda x: x[:256].sin(), large)
    assert simulated.largest_allocation < large.nbytes / 4


# What a graph would drop


def synchronizing(x, stream):
    torch.accelerator.synchronize()
    return x + 1


def asking_for_the_stream(x, stream):
    torch.accelerator.current_stream().wait_stream(stream)
    return x + 1


def waiting_for_a_stream(x, stream):
    stream.synchronize()
    return x + 1


def switching(x, stream):
    with torch.accelerator.device_index(0):
        return x + 1


def downloading(x, stream):
    return (x + 1).to("cpu", non_blocking=True).shape


def pinning(x, stream):
    return x.cpu().pin_memory()


def allocating_pinned(x, stream):
    return torch.zeros(8, dtype=x.dtype, pin_memory=True).copy_(x)


@pytest.mark.parametrize(
    "fn",
    [
        *(synchronizing, asking_for_the_stream, waiting_for_a_stream, switching),
        *(downloading, pinning, allocating_pinned),
    ],
)
def test_streams_and_pinned_memory_run_plain(fn, rand, route, device):
    if "pin" in fn.__name__ and device == "simulated":
        pytest.skip("it has no pinned memory")
    stream = torch.accelerator.current_stream()
    fast = xpcompile.xp_compile(lambda x: fn(x, stream), when="first", torch={"backend": "eager"})
    with pytest.warns(xpcompile.FallbackWarning):
        warm(fast, rand(8))
    assert not xpcompile.stats(fast).compiled_calls


@pytest.fixture
def capturing(device, monkeypatch):
    @contextmanager
    def made_up():
        with monkeypatch.context() as patch:
            patch.setattr(torch.simulated, "is_capturing", True)
            yield

    if device == "cuda":
        return lambda: torch.cuda.graph(torch.cuda.CUDAGraph())
    return made_up if device == "simulated" else pytest.skip("cannot capture on this device")


@pytest.mark.filterwarnings("ignore::xpcompile.FallbackWarning")
@pytest.mark.parametrize("calls", [0, 1, 2, 4])
def test_a_call_under_capture_runs_plain_and_later_ones_do_not(calls, rand, capturing, untimed):
    fast, x = auto(lambda x: x[(x * 7).long()]), rand(16)
    for _ in range(calls):
        fast(x)
        xpcompile.wait(300)
    before = xpcompile.stats(fast).compiled_calls
    with capturing():
        fast(x), fast(x)
    assert xpcompile.stats(fast).compiled_calls == before
    warm_in_background(fast, x)
    assert_served(fast, x)


def test_a_graph_serves_only_the_device_that_was_current(rand, simulated, route, monkeypatch):
    current, x = SimpleNamespace(index=0), rand(8)
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: current.index)
    fast = compiled(lambda x: x + torch.ones(8, device=x.device.type), lambda k: (x,), "eager")
    current.index = 1
    warm(fast, x)
    assert xpcompile.stats(fast).compiles == 2


def test_a_device_without_float64_runs_plain(rand, simulated, route, monkeypatch):
    x = rand(8, dtype=torch.float32)
    monkeypatch.setattr(simulated, "has_float64", False)
    fast = xpcompile.xp_compile(lambda x: x * 2, when="first", torch={"backend": "eager"})
    with pytest.warns(xpcompile.FallbackWarning, match="no float64"):
        assert_same(warm(fast, x), x * 2)


def test_the_worker_opens_the_gpu_only_once_the_process_has(device, cache):
    if device != "cuda":
        pytest.skip("needs --device cuda")
    run_python("""
        import psutil, support, torch

        def is_open():
            (worker,) = psutil.Process().children()
            return any("nvidia-uvm" in x.path for x in worker.memory_maps())

        support.remove_timing()
        support.served(lambda x: x.sin() + 1, torch.ones(3), backend="inductor")
        assert not is_open()
        support.served(lambda x: x.sin() + 1, torch.ones(3, device="cuda"), backend="inductor")
        assert is_open()
    """)
