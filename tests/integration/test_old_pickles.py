"""What earlier releases have pickled still loads, and works.

The proxies were made with ``strict=True, max_graphs=5, torch={"backend": "eager"}``.
"""

import collections
import functools
import pickle
import sys

import numpy as np
import pytest
import scipy.special
from sklearn.preprocessing import StandardScaler
from support import ROOT, assert_same, plain_runs, rand, warm

import xpcompile


def load_from(release, name):
    return pickle.loads((ROOT / "tests" / "data" / release / f"{name}.pickle").read_bytes())


@pytest.fixture(params=["0.1.0", "97d5fe9"])
def load(request):
    """Loads the samples of each format in turn."""
    return functools.partial(load_from, request.param)


def check_compiled(fn, x, expected):
    warm(fn, x)
    before = plain_runs(fn)
    assert_same(fn(x), expected)
    assert (xpcompile.stats(fn).compiles, plain_runs(fn)) == (1, before)


def test_function_keeps_its_options(load):
    softmax, x = load("function"), rand(4)
    check_compiled(softmax, x, scipy.special.softmax(x))
    with pytest.raises(xpcompile.CompileError, match="max_graphs=5"):
        for rank in range(2, 7):
            warm(softmax, rand(*[2] * rank))


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="it holds bytecode of Python 3.11")
def test_function_by_value(load):
    x = rand(4)
    check_compiled(load("function-by-value-py311"), x, scipy.special.softmax(x))


def test_module(load):
    x = rand(4)
    check_compiled(load("module").logsumexp, x, scipy.special.logsumexp(x))


def test_class_instance_and_method(load):
    assert load("class")("aab").total() == 3
    instance = load("instance")
    assert isinstance(instance, collections.Counter)
    assert instance.most_common(1) == [("a", 2)]
    assert xpcompile.stats(instance.most_common).calls == 1
    assert load("method")() == 3


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_estimator(load):
    scaler = load("estimator")
    assert isinstance(scaler, StandardScaler)
    check_compiled(scaler.transform, np.array([[4.0, 0.0]]), np.array([[2.0, -2.0]]))


def test_namespace(load):
    xp = load("namespace")
    assert_same(xp.sin(xp.zeros(2)), np.zeros(2))
    assert xp.while_loop(lambda v: v < 3, lambda v: (v + 1,), (xp.asarray(0),)) == (3,)


def test_stats_report_and_error(load):
    stats, report, error = load("stats"), load("report"), load("error")
    assert (stats.calls, stats.compiles, stats.recompiles) == (1, 0, ())
    assert (report.whole, report.route, report.graph) == (False, "plain", "")
    assert "numpy has no compiler" in str(report)
    assert (type(error), str(error)) == (xpcompile.CompileError, "why")


def test_overview_and_warning():
    assert "1: its array library has no compiler" in str(load_from("97d5fe9", "overview"))
    assert type(load_from("97d5fe9", "warning")) is xpcompile.FallbackWarning


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="it holds bytecode of Python 3.11")
def test_function_that_had_been_wrapped():
    double, x = load_from("97d5fe9", "wrapped-function-py311"), rand(4)
    check_compiled(xpcompile.wrap(double, torch={"backend": "eager"}), x, 2 * x)
