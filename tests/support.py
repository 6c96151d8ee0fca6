"""What the tests share: a backend that counts, comparisons, and xpcompile's private names."""

import os
import subprocess
import sys
import textwrap
import warnings
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import xpcompile
from xpcompile._api.decorator import _require_compiled

ROOT = Path(__file__).parent.parent

#: The one module that may use private names of torch.
COMPAT = "xpcompile._core.util.compat"
#: Has `REPAIRS` and `INDUCTOR_SETTINGS`.
NUMERICS = "xpcompile._core.passes.numerics"
#: Has `resolve_by_list`.
RESOLVER = "xpcompile._core.function.resolver"
#: Has `_unfit`, the shortcuts that have switched themselves off.
SHORTCUTS = "xpcompile._core.runtime.shortcuts"


def use_route(route, monkeypatch):
    """Leave calls on tensors to the tracer alone, as the default does, or to Dynamo alone."""
    from xpcompile._core.dispatch.retries import Retries
    from xpcompile._core.dispatch.tensors import TensorFrontend

    def with_dynamo(*args, **kwargs):
        config = start(*args, **kwargs)
        return replace(config, dynamo=config.dynamo is not False)

    start = Retries.start
    if route == "dynamo":
        monkeypatch.setattr(Retries, "start", with_dynamo)
    else:
        monkeypatch.setattr(TensorFrontend, "has_last_resort", False)


def forbid_tracing(monkeypatch):
    monkeypatch.delattr("xpcompile._core.dispatch.pipeline.Pipeline.trace")


def set_clock(monkeypatch, clock):
    """Replace the clock by which ``when="hot"`` times plain calls."""
    monkeypatch.setattr(
        "xpcompile._core.dispatch.deferral.time", SimpleNamespace(perf_counter=clock)
    )


def remove_timing(assign=setattr):
    """Lift the budget and the backoff of ``when="auto"``, and make up the times of validations."""
    from xpcompile._core.dispatch import backoff, sampling, validation
    from xpcompile._core.function import budget

    knobs, timing = SimpleNamespace(graph_time=0.1), validation.Timing
    assign(budget.BUDGET, "available", lambda: 1e9)
    assign(backoff, "_FACTOR", 0)
    assign(sampling, "time", SimpleNamespace(perf_counter=lambda: 0.0))
    assign(validation, "Timing", lambda plain, graph: timing(1.0, knobs.graph_time))
    return knobs


def auto(fn, backend="eager", **options):
    """`fn` compiled by the worker."""
    return xpcompile.xp_compile(fn, when="auto", torch={"backend": backend}, **options)


def warm_in_background(fn, *args, **kwargs):
    """Make two traced calls, wait for the compile, and return the result of the validation."""
    for _ in range(2):
        fn(*args, **kwargs)
    assert xpcompile.wait(300)
    return fn(*args, **kwargs)


def assert_served(fn, *args, **kwargs):
    """Check that a call runs none of the function's Python, and equals the plain call."""
    served, before = xpcompile.stats(fn).compiled_calls, plain_runs(fn)
    result = fn(*args, **kwargs)
    now = xpcompile.stats(fn)
    assert (now.compiled_calls, plain_runs(fn)) == (served + 1, before), now
    assert_same(result, plain(fn, *args, **kwargs))
    return result


def served(fn, *args, backend="eager", **options):
    """`fn` as the worker compiles it, once a graph serves these arguments. Needs `untimed`."""
    fast = auto(fn, backend, **options)
    warm_in_background(fast, *args)
    assert_served(fast, *args)
    return fast


def outcome(fn, *args):
    """The result or the exception of a call, and the warnings that are not about falling back."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            result = fn(*args)
        except Exception as error:
            result = type(error).__name__, str(error)
    own = (x for x in caught if not issubclass(x.category, xpcompile.FallbackWarning))
    return result, [(x.category.__name__, str(x.message)) for x in own]


def assert_as_plain(fn, *args, rtol=1e-9):
    """Check the result, exception and warnings of a call, whether or not a graph serves it."""
    actual, expected = outcome(fn, *args), plain(outcome, fn, *args)
    assert_same(actual, expected, rtol)
    return actual[0]


def plain_runs(fn):
    """How many calls have run the function's Python, traces and those of `plain` included."""
    return _require_compiled(fn).stats.plain_runs


class NotWhole(Exception):
    """Every result was right, but a warm call did not come from a graph."""


#: For the fixture `library`, where JAX does not apply.
on_torch = pytest.mark.parametrize("library", ["torch", "numpy"], indirect=True)


def slow(*values):
    """A case that only ``-m slow`` runs."""
    return pytest.param(*values, marks=pytest.mark.slow)


#: For the fixture `route`, in a test of many generated programs.
slow_on_dynamo = pytest.mark.parametrize("route", ["trace", slow("dynamo")], indirect=True)

IS_OLDEST_TORCH = torch.__version__ < "2.12"


class Counter:
    """A backend that counts its graphs and their runs."""

    def __init__(self, inner="eager"):
        self.inner = inner
        self.graphs = []
        self.runs = 0

    def __call__(self, module, example_inputs):
        self.graphs.append(module)
        compiled = torch._dynamo.lookup_backend(self.inner)(module, example_inputs)

        def run(*args):
            self.runs += 1
            return compiled(*args)

        return run

    @property
    def options(self):
        return {"strict": True, "torch": {"backend": self}}

    def compile(self, fn, **options):
        return xpcompile.xp_compile(fn, **self.options | options)

    def wrap(self, target, **options):
        return xpcompile.wrap(target, **self.options | options)


def rand(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype)


def plain(fn, *args, **kwargs):
    with xpcompile.mode("off"):
        return fn(*args, **kwargs)


def warm(fn, *args, **kwargs):
    """The result of the third call, by which a function must be whole."""
    for _ in range(2):
        fn(*args, **kwargs)
    return fn(*args, **kwargs)


def assert_same(actual, expected, rtol=1e-9):
    assert type(actual) is type(expected)
    if actual is expected:
        return
    if isinstance(expected, torch.Tensor):
        rtol = max(rtol, 1e-5) if expected.dtype in (torch.float32, torch.complex64) else rtol
        torch.testing.assert_close(actual, expected, rtol=rtol, atol=rtol * 1e-3, equal_nan=True)
    elif hasattr(expected, "dtype") or isinstance(expected, (float, complex)):
        assert getattr(actual, "dtype", None) == getattr(expected, "dtype", None)
        a, b = np.asarray(actual), np.asarray(expected)
        rtol = max(rtol, 1e-5) if b.dtype.kind == "f" and b.itemsize == 4 else rtol
        np.testing.assert_allclose(a, b, rtol=rtol, atol=rtol * 1e-1, strict=True)
    elif isinstance(expected, dict):
        assert list(actual) == list(expected)
        assert_same(list(actual.values()), list(expected.values()), rtol)
    elif isinstance(expected, (tuple, list)):
        for a, b in zip(actual, expected, strict=True):
            assert_same(a, b, rtol)
    elif hasattr(expected, "__dict__") and not callable(expected):
        assert_same(vars(actual), vars(expected), rtol)
    elif not callable(expected):
        assert actual == expected


def differences(got, want, ulps):
    """Where the values, or the signs of zeros, differ by more than rounding."""
    if want.is_complex():
        real, imag = differences(got.real, want.real, ulps), differences(got.imag, want.imag, ulps)
        return real | imag
    if not want.is_floating_point():
        return got != want
    info = torch.finfo(want.dtype)
    # Subnormal numbers are as far apart as the smallest normal ones.
    allowed = ulps * info.eps * want.abs().clamp(info.tiny, info.max)
    close = ((got - want).abs() <= allowed) | (got == want)
    return ~((close & (got.signbit() == want.signbit())) | (got.isnan() & want.isnan()))


def assert_whole(counter, fn, *args, **kwargs):
    """Check that a warm call runs one graph and compiles none, and equals the plain call."""
    graphs, runs, before = len(counter.graphs), counter.runs, plain_runs(fn)
    result = fn(*args, **kwargs)
    assert (len(counter.graphs), counter.runs) == (graphs, runs + 1)
    assert plain_runs(fn) == before
    assert_same(result, plain(fn, *args, **kwargs))
    return result


def assert_serves_new_calls(fn, make_args, counter=None, graphs=4):
    """After 24 calls, each on `make_args` of its index, few graphs must serve any further one."""
    for k in range(24):
        args = make_args(k)
        assert_same(fn(*args), plain(fn, *args), 1e-7)
    compiles = xpcompile.stats(fn).compiles
    for k in range(24, 32):
        runs = counter and counter.runs
        assert_served(fn, *make_args(k))
        assert counter is None or counter.runs > runs
    assert xpcompile.stats(fn).compiles == compiles <= graphs


def check_compiles(fn, make_args, backend="eager"):
    """Warm `fn` up, and check it on new arguments. Returns the counter."""
    counter = Counter(backend)
    compiled = counter.compile(fn)
    for _ in range(2):
        args = make_args()
        assert_same(compiled(*args), plain(compiled, *args))
    assert_whole(counter, compiled, *make_args())
    assert len(counter.graphs) == 1
    return counter


def start_python(source, *flags, **environment):
    """Start a program in a new interpreter. An environment variable set to None is removed."""
    env = {k: v for k, v in (os.environ | environment).items() if v is not None}
    env["PYTHONPATH"] = os.pathsep.join(
        [*filter(None, [env.get("PYTHONPATH")]), str(ROOT / "tests")]
    )
    command = [sys.executable, *flags, "-c", textwrap.dedent(source)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen(command, text=True, env=env, **pipes)


def run_python(source, *flags, check=True, **environment):
    with start_python(source, *flags, **environment) as process:
        output = process.communicate(timeout=600)
    done = subprocess.CompletedProcess(process.args, process.returncode, *output)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done
