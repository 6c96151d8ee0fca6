"""A Series or DataFrame compiles where it is only converted, and otherwise keeps pandas' rules."""

import types

import numpy as np
import pandas as pd
import pytest
import scipy.special
import scipy.stats
import sklearn.metrics
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from support import (
    assert_as_plain,
    assert_same,
    assert_serves_new_calls,
    assert_whole,
    run_python,
    warm,
)

import xpcompile

RNG = np.random.default_rng(0)


def frame(rows=9, columns="abc"):
    index = RNG.permutation(rows)
    return pd.DataFrame(RNG.normal(size=(rows, len(columns))), index, list(columns))


def column(rows=9, name="a"):
    return frame(rows, name)[name]


@pytest.mark.parametrize(
    ("fn", "make"),
    [
        (scipy.stats.zscore, lambda: [column()]),
        (scipy.stats.skew, lambda: [frame()]),
        (scipy.stats.skew, lambda: [frame().assign(b=RNG.integers(9, size=9))]),
        (scipy.stats.ttest_ind, lambda: [column(), RNG.normal(size=7)]),
        (scipy.stats.pearsonr, lambda: [column(), column()]),
        (sklearn.metrics.r2_score, lambda: [column(), column()]),
        (lambda x, *, xp: xp.sum(xp.asarray(x) ** 2), lambda: [column()]),
    ],
)
def test_converted(counter, fn, make):
    fast = counter.wrap(fn, numpy="torch")
    warm(fast, *make())
    assert_whole(counter, fast, *make())


def test_columns_of_any_name_and_length(counter):
    fast = counter.wrap(scipy.stats.skew, numpy="torch")
    assert_serves_new_calls(fast, lambda k: [column(10 + k, chr(65 + k))], counter)


def test_missing_values(counter):
    fast = counter.wrap(scipy.special.softmax, numpy="torch")
    warm(fast, column())
    assert np.isnan(assert_as_plain(fast, column().where(np.arange(9) != 3))).all()
    assert_whole(counter, fast, column())


def test_an_estimator_checks_the_names_of_the_columns(counter):
    x = frame(20)
    model = make_pipeline(StandardScaler(), Ridge(solver="svd")).fit(x, x["a"])
    fast = counter.wrap(model, numpy="torch")
    warm(fast.predict, frame())
    assert_whole(counter, fast.predict, frame())
    with pytest.raises(ValueError, match="feature names"):
        fast.predict(frame(columns="cba"))
    with pytest.warns(UserWarning, match="feature names"):
        fast.predict(frame().to_numpy())


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, y: x + y,
        lambda x, y: x.std() * y.mean(),
        lambda x, y: scipy.stats.skew(x) * y.std(),
        lambda x, y: x[0] * y.iloc[0],
        lambda x, y: scipy.special.xlogy(x, y.abs()),
        lambda x, y: scipy.stats.skew(x) * x.index.equals(y.index),
        lambda x, y: (scipy.stats.skew(x), y.name),
        lambda x, y: (scipy.stats.skew(x), y),
    ],
)
def test_the_rules_of_pandas_hold(counter, fn):
    fast = counter.compile(fn, numpy="torch")
    x = column().sort_index()
    for k in range(8):
        y = x.rename(None) if k < 5 else column(name="b").where(np.arange(9) != 3)
        got, expected = fast(x, y), fn(x, y)
        assert type(got) is type(expected)
        if type(got) is tuple:  # Its number may come from a graph.
            assert_same(got[0], expected[0])
            got, expected = got[1], expected[1]
        assert repr(got) == repr(expected)


@pytest.mark.parametrize("read", [lambda x: x.index, lambda x: getattr(x, "index", None)])
def test_the_kind_of_index(counter, read):
    def fn(x):
        return scipy.stats.sem(x) * (16 if isinstance(read(x), pd.DatetimeIndex) else 1)

    fast, x = counter.compile(fn, numpy="torch"), column()
    warm(fast, x)
    x.index = pd.date_range("2020", periods=len(x))
    assert_same(fast(x), fn(x))


def test_a_view_of_a_column_is_one(counter):
    fast = counter.compile(lambda x, *, xp: (xp.asarray(x)[2::2], xp.asarray(x) * 2), numpy="torch")
    warm(fast, column())
    runs, x = counter.runs, column()
    view, _ = fast(x)
    assert counter.runs == runs + 1
    assert view.__array_interface__ == np.asarray(x)[2::2].__array_interface__
    strided = pd.Series(RNG.normal(size=18)[::2], copy=False)
    assert fast(strided)[0].__array_interface__ == np.asarray(strided)[2::2].__array_interface__


def test_a_column_that_the_function_holds(counter):
    def fn(x):
        return scipy.stats.ttest_ind(x, reference).statistic

    fast, reference = counter.compile(fn, numpy="torch"), column()
    warm(fast, RNG.normal(size=7))
    reference = column()
    assert_whole(counter, fast, RNG.normal(size=7))


def test_a_table_that_an_instance_holds_for_no_use(counter):
    model = types.SimpleNamespace(weights=np.arange(3.0), table=frame())
    fast = counter.compile(lambda x, m: x * m.weights, numpy="torch")
    for _ in range(5):
        fast(np.ones(3), model)
    assert_whole(counter, fast, RNG.normal(size=3), model)


def test_one_estimator_does_not_cost_another_its_graph(counter):
    scalers = [StandardScaler().set_output(transform=x).fit(frame()) for x in ("default", "pandas")]
    first, second = (counter.wrap(x, numpy="torch").transform for x in scalers)
    warm(first, frame())
    warm(second, frame())
    assert_whole(counter, first, frame())


def test_no_switch_is_needed(counter):
    fast = counter.wrap(StandardScaler().fit(frame())).transform
    with sklearn.config_context(array_api_dispatch=False):
        warm(fast, frame())
        assert_whole(counter, fast, frame())


def test_a_table_as_the_result(counter):
    scaler = StandardScaler().set_output(transform="pandas").fit(frame())
    fast = counter.wrap(scaler, numpy="torch")
    for x in (frame() for _ in range(5)):
        pd.testing.assert_frame_equal(fast.transform(x), scaler.transform(x))


def test_other_dtypes_do_not_take_the_graph_for_floats(counter):
    fast = counter.wrap(scipy.stats.skew, numpy="torch")
    warm(fast, column())
    runs, x = counter.runs, column().astype("Float64")
    assert_same(fast(x), scipy.stats.skew(x))
    assert counter.runs == runs


def test_the_reason_is_given(counter):
    fast = counter.compile(lambda x: x.std(), numpy="torch")
    warm(fast, column())
    assert any("computes with pandas" in why for why in xpcompile.stats(fast).plain_calls)
    assert "computes with pandas" in str(xpcompile.explain(fast, column()))


def test_pandas_is_not_imported():
    source = """
        import sys, numpy as np, xpcompile
        fn = xpcompile.xp_compile(lambda x: x + 1, numpy="torch", torch={"backend": "eager"})
        for _ in range(3):
            fn(np.ones(3))
        assert xpcompile.stats(fn).compiled_calls == 1 and "pandas" not in sys.modules
    """
    assert run_python(source).returncode == 0
