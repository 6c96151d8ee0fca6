"""`stats`, `report` and the warnings say what has really happened, and what can be done."""

import copy
import functools
import gc
import pickle
import weakref

import cloudpickle
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.spatial
import scipy.special
import sklearn
import torch
from sklearn.preprocessing import Normalizer, StandardScaler
from support import assert_served, auto, rand, run_python, warm, warm_in_background

import xpcompile
from xpcompile import FallbackWarning, check, stats, wrap
from xpcompile._core.dispatch import backoff
from xpcompile._core.dispatch.backoff import Backoff
from xpcompile._core.function import reasons


def test_every_call_is_compiled_or_has_a_reason(counter, tracer_only):
    def fn(x, *, xp):
        check(xp.all(x > 0), "not positive")
        return x * len(x.tolist()) if x.ndim == 2 else x + 1

    compiled, x = counter.compile(fn, strict=False), torch.ones(3)
    for array in (x, np.ones(3), jnp.ones(3)):
        warm(compiled, array)
    with pytest.raises(ValueError, match="not positive"):
        compiled(-x)
    with xpcompile.mode("off"):
        compiled(x)
    with pytest.warns(FallbackWarning):
        warm(compiled, torch.ones(2, 2))
    found = stats(compiled)
    assert (found.calls, found.compiled_calls, found.fallbacks) == (14, 4, 3)
    assert found.plain_calls == {
        "its array library has no compiler": 3,
        "it converts a tensor to NumPy or to Python data": 3,
        "it is in warm-up, being traced": 2,
        "the guards of its graphs fail": 1,
        "compiling is switched off": 1,
    }


def test_stats_is_still_a_tuple_of_five():
    fn = xpcompile.xp_compile(lambda x: x)
    fn(np.ones(1))
    for found in (stats(fn), pickle.loads(pickle.dumps(stats(fn))), copy.copy(stats(fn))):
        assert found == (1, 0, 0, 0.0, ())
        assert (sum(found.plain_calls.values()), found.time_saved) == (1, 0)
        assert repr(found).startswith("Stats(calls=1, ") and "compiled_calls=0" in repr(found)


def test_time_saved_is_net_of_warm_up(untimed, cache):
    fn, x = auto(torch.sin), rand(3)
    warm_in_background(fn, x)
    cost = -stats(fn).time_saved
    for _ in range(10):
        fn(x)
    assert cost > 0
    assert stats(fn).time_saved == pytest.approx(10 * (1 - untimed.graph_time) - cost, rel=0.01)


def test_report_lists_functions_that_are_gone_too():
    def short_lived(x):
        return x

    warm(xpcompile.xp_compile(short_lived), np.ones(1))
    gc.collect()
    (row,) = (line for line in str(xpcompile.report()).splitlines() if "short_lived" in line)
    assert row.split()[:4] == ["short_lived", "3", "0", "0"]
    assert ">3: its array library has no compiler</td>" in xpcompile.report()._repr_html_()


@pytest.mark.parametrize("library", [torch, jnp])
def test_guards_that_keep_failing_warn_once_and_never_raise(counter, library):
    def fn(x):
        check(x.sum() > 0, "negative", RuntimeWarning)
        return x + 1

    compiled = counter.compile(fn)
    compiled(library.ones(2))
    with pytest.warns((RuntimeWarning, FallbackWarning)) as seen:
        for _ in range(250):
            compiled(-library.ones(2))
    (warning,) = (x for x in seen if x.category is FallbackWarning)
    assert "the guards of its graphs fail" in str(warning.message)
    assert "the guards of its graphs fail" in str(xpcompile.explain(compiled, library.ones(2)))
    assert stats(compiled).fallbacks == 0


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        (lambda c: c.wrap(scipy.spatial.distance.cdist, strict=False), "the library's own doing"),
        (
            lambda c: c.compile(lambda x, y: scipy.spatial.distance.cdist(x, y), strict=False),
            "inside scipy",
        ),
    ],
)
def test_advice_is_not_to_edit_a_library(counter, call, advice):
    with pytest.warns(FallbackWarning) as seen:
        warm(call(counter), rand(9, 1), rand(9, 1))
    assert advice in str(seen[0].message).splitlines()[-1]


def test_the_switch_of_scikit_learn_is_named_and_followed(counter):
    x = rand(9, 2)
    scaler = counter.wrap(Normalizer().fit(x), strict=False)
    with sklearn.config_context(array_api_dispatch=False):
        with pytest.warns(FallbackWarning, match="array_api_dispatch=True"):
            warm(scaler.transform, x)
        assert "array_api_dispatch=True" in str(xpcompile.explain(scaler.transform, x))
    warm(scaler.transform, x)
    assert_served(scaler.transform, x)


def test_the_switch_of_scipy_is_named():
    done = run_python(
        """
        import numpy as np, scipy.special, torch, xpcompile
        for x in (np.ones(3), torch.ones(3)):
            xpcompile.clear()
            xpcompile.wait()
            xpcompile.wrap(scipy.special.logsumexp, numpy="torch")(x)
        xpcompile.wrap(lambda x: scipy.special.expit(x))(x)
        """,
        "-W",
        "always",
        SCIPY_ARRAY_API=None,
    )
    assert done.stderr.count("SCIPY_ARRAY_API=1") == 2  # NumPy input needs none.


def test_warning_and_explain_agree_on_a_change_that_gradients_flow_through():
    def computed():
        return rand(3).requires_grad_() * 1

    fn, cause = auto(lambda x: x.mul_(2)), "in place, and gradients flow through that"
    with pytest.warns(FallbackWarning, match=cause):
        fn(computed())
    assert cause in str(xpcompile.explain(fn, computed()))


# Graphs outlive a proxy


def own(x):
    return x + 1


@pytest.mark.parametrize("kind", ["library", "module", "own", "closure", "partial", "method"])
def test_wrap_in_a_loop_compiles_once(counter, kind):
    scale, scaler = rand(3, 2), StandardScaler().fit(rand(3, 2))
    target = {
        "library": scipy.special.softmax,
        "module": scipy.special,
        "own": own,
        "closure": lambda x: x * scale,
        "partial": functools.partial(torch.mul, scale),
        "method": scaler.transform,
    }[kind]

    def proxy():
        wrapped = counter.wrap(target)
        return wrapped.softmax if kind == "module" else wrapped

    for _ in range(6):
        proxy()(rand(3, 2))
        gc.collect(0)
    assert (len(counter.graphs), stats(proxy()).calls) == (1, 6)
    assert counter.runs >= 4


def test_sharing_keeps_no_closure_alive_and_leaves_libraries_alone():
    def use():
        captured = rand(3)
        warm(wrap(lambda x: x + captured, torch={"backend": "eager"}), rand(3))
        return weakref.ref(captured)

    reference, before = use(), dict(vars(scipy.special.softmax))
    wrap(scipy.special.softmax)
    gc.collect()
    assert (reference(), vars(scipy.special.softmax)) == (None, before)


def test_sharing_does_not_follow_copied_attributes_or_pickles():
    def first(x):
        return x + 1

    wrap(first)
    second = functools.wraps(first)(lambda x: x + 2)
    assert [wrap(f)(0) for f in (first, second, cloudpickle.loads(cloudpickle.dumps(first)))] == [
        1,
        2,
        1,
    ]


def test_explain_names_what_only_a_series_of_calls_brings_out(untimed, cache):
    class Run:
        def __init__(self, i):
            self.name, self.scale = f"run {i}", 2.0

    fn = auto(lambda x, run: x * run.scale)
    with pytest.warns(FallbackWarning, match='(?s)run.name is different.*when="first"'):
        for i in range(12):
            fn(rand(3), Run(i))
    report = xpcompile.explain(fn, rand(3), Run(0))
    assert not report.whole
    assert "run.name is different" in str(report) and 'when="first"' in str(report)
    assert xpcompile.explain(fn, rand(3, 3), Run(0)).whole


def test_calls_that_are_not_looked_at_get_no_other_calls_reason(untimed, cache, monkeypatch):
    fn = auto(lambda x, is_loud: x + len(repr(x)) if is_loud else x + 1)
    warm_in_background(fn, rand(3), False)
    assert_served(fn, rand(3), False)
    monkeypatch.setattr(Backoff, "credit", lambda *args: None)
    monkeypatch.setattr(backoff, "_FACTOR", 1e9)
    with pytest.warns(FallbackWarning):
        while reasons.BACKING_OFF.cause not in stats(fn).plain_calls:
            assert stats(fn).calls < 100_000
            fn(rand(3), True)
    before = stats(fn)
    fn(rand(3), False)
    assert stats(fn).fallbacks == before.fallbacks
    assert stats(fn).plain_calls[reasons.BACKING_OFF.cause] == 2


def test_each_class_of_module_has_its_own_counts():
    relu, tanh = (wrap(x, torch={"backend": "eager"}) for x in (torch.nn.ReLU(), torch.nn.Tanh()))
    before = stats(tanh).calls
    warm(relu, rand(3))
    assert_served(relu, rand(3))
    assert stats(tanh).calls == before
    assert "ReLU.__call__" in str(xpcompile.report())
