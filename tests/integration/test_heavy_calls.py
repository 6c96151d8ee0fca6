"""A retrace runs large operations on corners of their operands, and so costs no more for those."""

import zlib

import numpy as np
import pytest
import scipy.stats
import test_numpy_sweep as sweep
from support import assert_as_plain, assert_served, auto, outcome, slow

import xpcompile
from xpcompile._core.dispatch.tracing import TracingFrontend
from xpcompile._core.ir.blocks import values_in
from xpcompile._core.util.errors import Failure, Hint
from xpcompile._ext.numpy import corners, frontend
from xpcompile._ext.numpy.tracer import NumpyTracer

pytestmark = [
    pytest.mark.usefixtures("untimed"),
    pytest.mark.filterwarnings("ignore::xpcompile.FallbackWarning"),
]


def large(seed):
    return np.random.default_rng(seed).normal(size=(600, 500))


def warm(fn, make, calls=3):
    for seed in range(calls):
        assert_as_plain(fn, make(seed))
        assert xpcompile.wait(300)


@pytest.fixture
def requested(monkeypatch):
    """The traces that a graph has been asked for."""

    def request(self, confirmed, config):
        traces.append(confirmed.trace)
        return original(self, confirmed, config)

    traces, original = [], TracingFrontend.request
    monkeypatch.setattr(TracingFrontend, "request", request)
    return traces


def stencil(x):
    u = x.copy()
    for _ in range(len(x) // 60):
        u[1:-1] += 0.25 * (u[2:] - 2 * u[1:-1] + u[:-2])
    return u


def shrink(x):
    while np.abs(x).max() > 1:
        x = x / 2
    return x


def shrink_explicitly(x):
    return xpcompile.while_loop(lambda x: np.abs(x).max() > 1, lambda x: (x / 2,), (x,))


HEAVY = {
    "skew": lambda x: scipy.stats.skew(x, axis=-1),
    "zscore": lambda x: scipy.stats.zscore(x.T),
    "product": lambda x: np.tanh(x @ x.T).sum(axis=0),
    "pairs": lambda x: np.exp(-abs(x[:, :1] - x[0])).mean(),
    "joined": lambda x: np.sort(np.concatenate([x, np.roll(x, 1, 0) * 2], 1), -1)[:, 7],
    "a float": lambda x: float((x * x).sum()),
    "a corner would warn": lambda x: x[x > 3].mean() + x.ravel().std(ddof=20),
    "a true number": lambda x: (x * 2).sum() * int(abs(x[0, :3]).max() > 99),
    "stencil": stencil,
    "shrink": shrink,
    "shrink explicitly": shrink_explicitly,
}


@pytest.mark.parametrize("name", HEAVY)
def test_nothing_large_is_computed_to_trace_it(name, requested, monkeypatch):
    in_full = []
    monkeypatch.setattr(NumpyTracer, "require_time_of_call", in_full.append)
    fast = auto(HEAVY[name], numpy="torch")
    for seed in range(2):
        fast(large(seed))
    assert [x.notes.is_cut_short for x in requested] == [True] and not in_full
    warm(fast, large, 2)
    assert_served(fast, large(5))


def test_sizes_that_change(requested):
    fast = auto(HEAVY["skew"], numpy="torch")
    warm(fast, lambda seed: large(seed)[seed:], 6)
    assert_served(fast, large(6)[40:])
    assert [x.notes.is_cut_short for x in requested if x.dynamic] == [True]


def with_outlier(seed, value=50.0):
    x = large(seed)
    x[301, 201] = value
    return x


@pytest.mark.parametrize(
    ("fn", "make"),
    [
        (
            lambda x: scipy.stats.skew(x, None, nan_policy="omit"),
            lambda seed: with_outlier(seed, np.nan),
        ),
        (lambda x: x * 2 + 1, lambda seed: with_outlier(seed, np.inf)),
        (lambda x: x * 2 if np.any(x * 2 > 40) else x - 1, with_outlier),
        (lambda x: np.ones(int((x * 2 > 40).sum())) * x[0, 0], with_outlier),
        (lambda x: np.median(x * 2, axis=0) + np.quantile(x * 2, 0.3), large),
    ],
    ids=["a library's branch", "an infinity", "a branch", "a count", "a host call"],
)
def test_what_the_corner_does_not_show(fn, make):
    fast = auto(fn, numpy="torch")
    warm(fast, make, 10)
    assert_served(fast, make(10))
    assert_as_plain(fast, large(11))


def test_a_validation_finds_what_the_retrace_could_not_compare():
    fast = auto(lambda x: x * 2 * hasattr(x, "__array_interface__"), numpy="torch")
    warm(fast, large, 6)
    assert xpcompile.stats(fast).compiled_calls == 0


def test_a_caller_that_waits_has_the_whole_retrace_compared(counter):
    fast = counter.compile(
        lambda x: x * 2 * hasattr(x, "__array_interface__"), numpy="torch", strict=False
    )
    warm(fast, large, 4)
    assert not counter.runs


def types_in(trace):
    specs = (x.spec for node in trace.graph.block.all_nodes() for x in values_in(node.result))
    return [
        (x.shape, x.dtype, x.kind, [axis for axis in x.order if x.shape[axis] > 1])
        for x in specs
        if x
    ]


@pytest.mark.parametrize(
    ("line", "layout"),
    [
        (line, layout) if zlib.crc32(line.encode()) % 6 == i else slow(line, layout)
        for line in sweep.OPERATIONS
        for i, layout in enumerate(("C", "F", "strided"))
    ],
)
def test_corners_give_the_graph_of_the_whole(line, layout, monkeypatch):
    def traces():
        def request(self, confirmed, config):
            found.append((confirmed.trace.structure, types_in(confirmed.trace)))
            raise Failure("it is only traced", hint=Hint.FINAL)

        found, fast = [], auto(fn, numpy="torch")
        monkeypatch.setattr(TracingFrontend, "request", request)
        for _ in range(2):
            outcome(fast, *sweep.arguments(sweep.ordinary, "float64", layout, 0))
        return found

    fn = eval(f"lambda a, b, v, s, m, i: ({line.lstrip('~!')})", sweep.SCOPE)
    whole = traces()
    monkeypatch.setattr(frontend, "_MAY_BE_HEAVY", 0)
    for name, value in (("LARGE", 2), ("_KEPT", 1), ("_FILLED", 4)):
        monkeypatch.setattr(corners, name, value)
    assert traces() == whole
