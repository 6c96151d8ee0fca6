"""explain, stats, clear, the log and the test helper."""

import ast
import html
import inspect
import logging

import numpy as np
import pytest
import scipy.stats
import torch
from sklearn.decomposition import PCA
from support import assert_whole, rand, run_python, warm

import xpcompile
from xpcompile import explain, stats
from xpcompile.testing import assert_compiles

OFFSET = 1.0


def shifted(x, scale):
    return x * scale + OFFSET


def halving(x):
    while x.sum() < 10 and x.sum() > 1:
        x = x[x.ndim < 2 :]
    return x


def validating(x):
    if (x < 0).any():
        raise ValueError("negative")
    return x.sqrt()


def line_of(fn, offset):
    return f"test_explain.py:{inspect.getsourcelines(fn)[1] + offset}"


def test_whole():
    report = explain(shifted, rand(3), scale=2.0)
    assert (report.whole, report.route) == (True, "trace")
    assert "2 operations" in str(report)
    assert all(name in str(report) for name in ("x", "scale", "OFFSET"))


def test_graph_is_readable_python(route):
    def fn(x, *, xp):
        return xp.while_loop(lambda v: xp.sum(v) < 9, lambda v: (xp.exp(v),), (xp.cos(x),))

    report = explain(fn, rand(3))
    assert report.route == route
    ast.parse(report.graph)
    assert all(name in report.graph for name in ("cos", "exp", "while_loop"))
    assert report.graph.splitlines()[0] in str(report)
    assert html.escape(report.graph) in report._repr_html_()


def test_plain_call_has_no_graph():
    assert explain(halving, np.ones(3)).graph == ""


def test_python_while():
    report = explain(halving, torch.ones(9))
    assert not report.whole
    assert all(part in str(report) for part in (line_of(halving, 2), "x changes", "shape"))
    assert "x.ndim &lt; 2" in report._repr_html_()


def test_if_raise_compiles_whole():
    report = explain(validating, torch.ones(3))
    assert (report.whole, report.route) == (True, "trace")
    assert "expect" in report.graph


def test_library_calls():
    report = explain(xpcompile.wrap(scipy.stats).ttest_1samp, rand(9), 0.0)
    assert report.whole
    assert "host calls" in str(report)
    assert "numpy has no compiler" in str(explain(scipy.stats.zscore, np.ones(3)))


def test_leaves_arguments_and_caches_alone(counter):
    seen = []

    @counter.compile
    def fn(x):
        x += 1
        xpcompile.callback(seen.append, x)
        return x * 2

    x, pca = torch.zeros(2), PCA(2, svd_solver="full")
    assert explain(fn, x).whole
    assert not explain(pca.fit, rand(5, 3)).whole
    assert (x.tolist(), seen, counter.graphs, stats(fn).calls) == ([0, 0], [], [], 0)
    assert not hasattr(pca, "mean_")


def test_stats_and_clear(counter, route):
    fn = counter.compile(shifted)
    warm(fn, rand(3), 2.0)
    warm(fn, rand(3, dtype=torch.float32), 2.0)
    result = stats(fn)
    assert (result.calls, result.compiles, result.fallbacks) == (6, len(counter.graphs), 0)
    assert result.compile_time > 0
    assert result.recompiles == ("x changed from float64[3] to float32[3]",)
    for clear in (lambda: xpcompile.clear(fn), xpcompile.clear):
        graphs = len(counter.graphs)
        clear()
        warm(fn, rand(3), 2.0)
        assert_whole(counter, fn, rand(3), 2.0)
        assert stats(fn).compiles == len(counter.graphs) == graphs + 1
    with pytest.raises(TypeError, match="not a function from xp_compile"):
        stats(shifted)


def test_recompile_names_a_global(counter, tracer_only, monkeypatch):
    fn = counter.compile(shifted)
    warm(fn, rand(3), 2.0)
    monkeypatch.setitem(globals(), "OFFSET", 1j)
    warm(fn, rand(3), 2.0)
    assert "OFFSET" in stats(fn).recompiles[0]


def test_log(counter, caplog):
    with caplog.at_level(logging.INFO, "xpcompile"):
        counter.compile(shifted)(rand(3), 2.0)
    start, end = (record.message for record in caplog.records if record.name == "xpcompile")
    assert start == "compiling shifted: first call"
    assert end.startswith("compiled shifted in ")


@pytest.mark.parametrize("setting", ["1", None])
def test_log_from_the_environment(setting):
    program = """
        import torch, xpcompile
        xpcompile.xp_compile(lambda x: x + 1, torch={"backend": "eager"})(torch.ones(1))
    """
    lines = run_python(program, XPCOMPILE_LOG=setting).stderr.splitlines()
    assert [line.split()[:2] for line in lines] == [
        ["xpcompile:", "compiling"],
        ["xpcompile:", "compiled"],
    ] * bool(setting)


def test_assert_compiles(counter):
    assert_compiles(counter.compile(shifted), rand(3), scale=2.0)
    assert_compiles(counter.wrap(scipy.stats).describe, rand(9))
    with pytest.raises(AssertionError, match="x changes"):
        assert_compiles(halving, torch.ones(9))
    with pytest.raises(AssertionError, match="has no compiler"):
        assert_compiles(shifted, np.ones(3), 2.0)


def test_assert_compiles_notices_a_wrong_result():
    def sloppy(module, example_inputs):
        return lambda *args: [y * 1.001 for y in module(*args)]

    with pytest.raises(AssertionError, match="the result has the value"):
        assert_compiles(xpcompile.xp_compile(shifted, torch={"backend": sloppy}), rand(3), 2.0)


def test_assert_compiles_notices_a_wrong_loop():
    def sloppy(module, example_inputs):
        return lambda *args: [y * 1.001 if y.is_floating_point() else y for y in module(*args)]

    def fn(x, *, xp):
        return xp.while_loop(lambda v: xp.sum(v) < 9, lambda v: (2 * v,), (x,))

    x = torch.ones(3, dtype=torch.float64)
    with pytest.raises(AssertionError, match="has the value"):
        assert_compiles(xpcompile.xp_compile(fn, torch={"backend": sloppy}), x)
    assert x.tolist() == [1, 1, 1]


@pytest.mark.parametrize("xp", [torch, np])
def test_assert_compiles_starts_both_calls_from_the_same_captured_data(counter, xp):
    total, weights = xp.zeros(2), xp.broadcast_to(xp.asarray(np.nan), (2,))

    def accumulate(x):
        total[...] += x
        return total * 2, x * weights

    assert_compiles(counter.compile(accumulate, numpy="torch"), xp.ones(2))
