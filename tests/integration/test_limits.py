"""Limits, memory, and environments in which compiling cannot work."""

import contextlib
import gc
import importlib
import tracemalloc
import warnings
import weakref
from textwrap import dedent

import numpy as np
import pytest
import torch
from support import (
    COMPAT,
    SHORTCUTS,
    assert_same,
    assert_served,
    assert_whole,
    plain,
    plain_runs,
    rand,
    run_python,
    slow,
    warm,
)

import xpcompile
from xpcompile import CompileError, FallbackWarning


def test_max_graphs(counter, route):
    fn = counter.compile(lambda x, name: getattr(torch, name)(x), max_graphs=2, strict=False)
    x = rand(3)
    with pytest.warns(FallbackWarning, match="max_graphs=2") as seen:
        for name in ("sin", "cos", "tan", "exp"):
            assert_same(warm(fn, x, name), getattr(torch, name)(x))
    assert (len(seen), len(counter.graphs)) == (1, 2)
    assert_whole(counter, fn, x, "sin")


@pytest.mark.slow
def test_long_python_loop(counter):
    def fn(x):
        for step in [1] * 4000:
            x = x + step
        return x

    with pytest.warns(FallbackWarning, match=r"(?s)too large.*Count with range"):
        assert counter.compile(fn, strict=False)(torch.zeros(())) == 4000
    assert not counter.graphs


def test_long_loop_over_python_numbers(counter):
    def fn(x):
        total = 0
        for i in range(1000):
            for j in range(1000):
                total += i ^ j
        return x * total

    compiled, x = counter.compile(fn), torch.ones(1)
    warm(compiled, x)
    assert_whole(counter, compiled, x)


@pytest.mark.parametrize("cyclic", [False, True])
def test_deep_and_cyclic_arguments(counter, cyclic):
    def nest(x):
        value = inner = [x]
        for _ in range(5000):
            inner.append(value if cyclic else [])
            inner = value if cyclic else inner[-1]
        return value

    fn = counter.compile(lambda value, xp: xp.sin(value[0]), strict=False)
    assert fn(nest(np.zeros(()))) == 0
    with pytest.warns(FallbackWarning, match="cyclic, or nested"):
        assert fn(nest(torch.zeros(()))) == 0


@pytest.mark.filterwarnings("ignore:.* seldom repeat")
@pytest.mark.slow
def test_memory_stays_flat(counter, route):
    fn = counter.compile(lambda x, c, how: x * c if how % 2 else x + c, strict=False)

    def calls(numbers):
        for i in numbers:
            fn(torch.ones(2 + i), i + 0.5, i)

    calls(range(1000))
    gc.collect()
    tracemalloc.start()
    calls(range(1000, 2000))
    gc.collect()
    before = tracemalloc.get_traced_memory()[0]
    calls(range(2000, 11_000))
    gc.collect()
    growth = tracemalloc.get_traced_memory()[0] - before
    tracemalloc.stop()
    assert growth < 100_000


@pytest.mark.parametrize("backend", ["eager", slow("inductor")])
@pytest.mark.parametrize("outcome", ["compiled", slow("plain"), "raises"])
def test_no_cache_keeps_arguments_alive(route, outcome, backend):
    class Model:
        def __init__(self):
            self.weights = rand(3)

        @xpcompile.xp_compile(torch={"backend": backend})
        def apply(self, x, scale):
            xpcompile.check(x.sum() < (1e9 if outcome != "raises" else -1e9), "too large")
            x = x * len(x.tolist()) if outcome == "plain" else x
            return scale(x * self.weights)

    def use():
        model, x, captured = Model(), rand(3), rand(3)
        references = [weakref.ref(value) for value in (model, model.weights, x, captured)]
        for _ in range(4):
            try:
                references.append(weakref.ref(model.apply(x, lambda v: v * captured)))
            except ValueError:
                assert outcome == "raises"
        return references

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FallbackWarning)
        references = use()
    gc.collect()
    assert [reference() for reference in references] == [None] * len(references)


def test_function_can_be_collected(route):
    def make():
        captured = rand(3)
        warm(xpcompile.xp_compile(lambda x: x + captured, torch={"backend": "eager"}), rand(3))
        return weakref.ref(captured)

    reference = make()
    gc.collect()
    assert reference() is None


def test_failing_backend_is_not_tried_again(route):
    attempts = []

    def broken(module, example_inputs):
        attempts.append(module)
        raise OSError("no licence")

    fn = xpcompile.xp_compile(lambda x: x + 1, torch={"backend": broken})
    with pytest.warns(FallbackWarning, match="no licence") as seen:
        assert [fn(torch.zeros(())).item() for _ in range(5)] == [1] * 5
    assert (len(attempts), len(seen)) == (1, 1)
    xpcompile.clear(fn)
    with xpcompile.mode("strict"), pytest.raises(CompileError, match="no licence"):
        warm(fn, torch.zeros(()))


PROGRAM = """
    import torch, xpcompile
    f = xpcompile.xp_compile(lambda x: torch.sin(x) + 1, when="first")
    for n in (3, 3, 3, 4, 4, 4):
        assert f(torch.zeros(n)).tolist() == [1] * n
    print(xpcompile.stats(f).fallbacks)
"""


def test_no_cpp_compiler(tmp_path):
    done = run_python(PROGRAM, CXX="nope", TORCHINDUCTOR_CACHE_DIR=str(tmp_path))
    assert done.stderr.count("Warning") == 1
    assert "Install g++" in done.stderr


def test_cache_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    done = run_python(PROGRAM, TORCHINDUCTOR_CACHE_DIR=str(tmp_path / "file" / "cache"))
    assert (done.stdout.strip(), done.stderr.count("Warning")) == ("4", 1), done.stderr
    assert "FallbackWarning" in done.stderr
    assert "NotADirectoryError" in done.stderr


@pytest.mark.slow
def test_damaged_cache_is_rebuilt(tmp_path):
    program = PROGRAM.replace("3, 3, 3, 4, 4, 4", "3, 3")
    run_python(program, TORCHINDUCTOR_CACHE_DIR=str(tmp_path))
    for path in tmp_path.rglob("*"):
        if path.is_file():
            path.write_bytes(b"damaged")
    done = run_python(program, TORCHINDUCTOR_CACHE_DIR=str(tmp_path))
    assert (done.stdout.strip(), done.stderr) == ("0", "")


def without_private_name(name, monkeypatch):
    compat = importlib.import_module(COMPAT)
    assert name in compat.IMPORTS
    monkeypatch.delitem(vars(compat), name, raising=False)
    monkeypatch.setitem(compat.IMPORTS, name, "torch:gone")


@pytest.fixture
def unfit(monkeypatch):
    """The shortcuts that switch themselves off during the test. They start on."""
    names = set()
    monkeypatch.delenv("XPCOMPILE_SHORTCUTS", raising=False)
    monkeypatch.setattr(f"{SHORTCUTS}._unfit", names)
    return names


@pytest.mark.parametrize(
    "name", ["dispatch_mode", "dynamo_config", "detect_fake_mode", "lookup_backend", "run_only"]
)
def test_essential_private_name_has_moved(route, name, monkeypatch, counter):
    without_private_name(name, monkeypatch)
    fn = counter.compile(lambda x: x + 1, strict=False)
    with pytest.warns(FallbackWarning, match="gone") as seen:
        assert [fn(torch.zeros(())).item() for _ in range(5)] == [1] * 5
    assert (len(seen), counter.runs) == (1, 0)


def test_private_name_that_is_needed_on_import_has_moved():
    done = run_python(
        f'import {COMPAT} as c; c.IMPORTS["comptime"] = "torch:gone"' + dedent(PROGRAM)
    )
    assert (done.stdout.strip(), done.stderr.count("Warning")) == ("4", 1), done.stderr
    assert "FallbackWarning" in done.stderr
    assert "gone" in done.stderr


@pytest.mark.parametrize(
    ("route", "name", "shortcut"),
    [
        ("trace", "TensorGuards", "guards"),
        ("trace", "GlobalStateGuard", "guards"),
    ],
    indirect=["route"],
)
def test_private_name_of_a_shortcut_has_moved(route, name, shortcut, monkeypatch, counter, unfit):
    without_private_name(name, monkeypatch)
    fn = counter.compile(lambda x: x + 1)
    warm(fn, rand(3))
    assert_whole(counter, fn, rand(3))
    assert unfit == {shortcut}


def halve(x, *, xp):
    return xp.while_loop(lambda v: xp.max(v) > 1, lambda v: (v / 2,), (x * 3,))[0] + 1


def check_halve_on_inductor():
    fn, x = xpcompile.xp_compile(halve, strict=True), torch.arange(4.0)
    warm(fn, x)
    before = plain_runs(fn)
    result = fn(x * 5)
    assert (xpcompile.stats(fn).compiles, plain_runs(fn)) == (1, before)
    assert_same(result, plain(fn, x * 5))


def test_launcher_that_does_not_fit(monkeypatch, unfit):
    monkeypatch.setattr(f"{COMPAT}.generated_module", lambda compiled: ("?", {}))
    check_halve_on_inductor()
    assert unfit == {"launcher"}


def test_no_shortcut_has_switched_itself_off(route, unfit):
    check_halve_on_inductor()
    assert unfit == set()


def test_shortcuts_can_be_switched_off(route, monkeypatch, unfit):
    monkeypatch.setenv("XPCOMPILE_SHORTCUTS", "0")
    for name in ("cache_entries", "TensorGuards", "GlobalStateGuard"):
        without_private_name(name, monkeypatch)
    monkeypatch.delattr(f"{COMPAT}.generated_module")
    check_halve_on_inductor()
    assert unfit == set()  # Any that had been tried would be in it.


def test_arguments_that_are_too_many_to_take_apart(untimed):
    fast = xpcompile.xp_compile(lambda x, pairs: x + len(pairs))
    pairs = [(i, i) for i in range(20_000)]
    with pytest.warns(FallbackWarning, match="too many to guard"):
        assert [int(fast(torch.zeros(()), pairs)) for _ in range(4)] == [20_000] * 4


def test_a_call_that_raises_keeps_no_argument_until_a_collection(counter):
    def fn(x):
        raise KeyError

    fast, x = counter.compile(fn), rand(3)
    reference = weakref.ref(x)
    gc.disable()
    try:
        with contextlib.suppress(KeyError):
            fast(x)
        del x
        assert reference() is None
    finally:
        gc.enable()


def test_the_last_resort_serves_sizes_that_the_tracer_has_to_specialize(counter):
    norm = torch.nn.BatchNorm1d(3, dtype=torch.float64).requires_grad_(False)
    fast = counter.compile(lambda x: norm(x))
    for n in range(2, 30):
        fast(rand(n, 3))
    assert_served(fast, rand(99, 3))
    assert norm.num_batches_tracked == 30
