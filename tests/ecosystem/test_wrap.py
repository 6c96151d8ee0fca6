import copy
import inspect
import pickle
import pydoc
from types import SimpleNamespace

import array_api_compat
import array_api_extra as xpx
import numpy as np
import pytest
import scipy
import scipy.special
import scipy.stats
import sklearn.metrics
import torch
from scipy.interpolate import RBFInterpolator
from scipy.spatial.transform import Rotation
from sklearn.decomposition import PCA
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from support import (
    assert_same,
    assert_whole,
    plain,
    plain_runs,
    rand,
    run_python,
    warm,
)

import xpcompile
from xpcompile import CompileError, stats, wrap


def test_module(counter):
    wrapped = counter.wrap(scipy)
    assert wrapped.__version__ == scipy.__version__
    assert wrapped.stats.zscore is wrapped.stats.zscore
    assert wrapped.stats.ConstantInputWarning is scipy.stats.ConstantInputWarning
    assert inspect.ismodule(wrapped.stats)
    assert "z score" in pydoc.render_doc(wrapped.stats.zscore)
    assert inspect.signature(wrapped.stats.zscore) == inspect.signature(scipy.stats.zscore)
    warm(wrapped.stats.zscore, rand(8))
    assert_whole(counter, wrapped.stats.zscore, rand(8))
    assert type(scipy.stats.zscore) is type(test_module)


@pytest.mark.main_path
def test_on_inductor():
    skew = wrap(scipy.stats.skew, strict=True)
    warm(skew, rand(4, 9), axis=-1)
    x = rand(4, 9)
    assert_same(skew(x, axis=-1), scipy.stats.skew(x, axis=-1))
    assert xpcompile.stats(skew).compiles == 1


def test_result_objects_keep_their_methods(counter):
    test = counter.wrap(scipy.stats).ttest_1samp
    warm(test, rand(9), 0.0)
    x = rand(9)
    interval = assert_whole(counter, test, x, 0.0).confidence_interval()
    assert_same(interval, scipy.stats.ttest_1samp(x, 0.0).confidence_interval())


def test_python_float_result(counter):
    score = counter.wrap(sklearn.metrics).r2_score
    warm(score, rand(9), rand(9))
    assert type(assert_whole(counter, score, rand(9), rand(9))) is float


def test_class(counter):
    rotation = counter.wrap(Rotation)
    warm(rotation.from_rotvec, rand(4, 3))
    result = assert_whole(counter, rotation.from_rotvec, rand(4, 3))
    assert type(result) is Rotation
    assert isinstance(result, rotation)
    assert issubclass(Rotation, rotation)
    for proxy in (rotation, wrap(scipy.spatial.transform)):
        assert "Rotation" in pydoc.render_doc(proxy)
    assert "Rotation in 3 dimensions" in pydoc.render_doc(rotation)


def test_instances(counter):
    rotation = counter.wrap(Rotation.from_rotvec(rand(4, 3)))
    assert isinstance(rotation, Rotation)
    assert len(rotation) == 4
    warm(rotation.as_matrix)
    assert_whole(counter, rotation.as_matrix)

    interpolator = counter.wrap(RBFInterpolator(rand(9, 2), rand(9)))
    warm(interpolator, rand(5, 2))
    assert_whole(counter, interpolator, rand(5, 2))


def test_refitted_estimator(counter):
    original = PCA(2, svd_solver="full")
    pca = counter.wrap(original, strict=False)
    for _ in range(4):
        x = rand(9, 4)
        assert isinstance(pca.fit(x), PCA)
        assert_same(original.mean_, x.mean(0))
        warm(pca.transform, x)
        assert_whole(counter, pca.transform, rand(9, 4))
    assert stats(pca.fit).plain_calls == {"it changes its instance": 4}
    original.fit(rand(9, 4))
    original.whiten = True
    assert_same(pca.transform(x), original.transform(x))


@pytest.mark.parametrize("convert", [torch.asarray, np.asarray])
def test_fitting_again_and_again_is_quiet(convert):
    scaler = wrap(StandardScaler(), numpy="torch", max_graphs=7)
    before = stats(scaler.partial_fit).calls
    for n in range(2, 150):
        scaler.partial_fit(convert(rand(n, 2)))
    assert stats(scaler.partial_fit).plain_calls == {"it changes its instance": before + 148}


def test_strict_mode_still_refuses_a_fit(counter):
    with pytest.raises(CompileError, match="cannot be compiled"):
        warm(counter.wrap(StandardScaler()).fit, rand(5, 2))


def test_clones_stay_wrapped_in_a_search(counter):
    x, y = rand(40, 3).numpy(), rand(40).numpy()
    ridge = counter.wrap(Ridge(solver="svd"), numpy="torch", strict=False)
    grid = {"alpha": [0.1, 1.0, 10.0]}
    search = GridSearchCV(ridge, grid, scoring="neg_mean_squared_error").fit(x, y)
    expected = GridSearchCV(Ridge(solver="svd"), grid, scoring="neg_mean_squared_error").fit(x, y)
    assert_same(search.cv_results_["mean_test_score"], expected.cv_results_["mean_test_score"])
    assert counter.runs > 0 and not hasattr(ridge, "coef_")
    warm(search.best_estimator_.predict, x)
    assert_whole(counter, search.best_estimator_.predict, x)


def test_a_wrapped_search_predicts(counter):
    """Its results hold masked arrays, which the call does not use."""
    x, y = rand(40, 3).numpy(), rand(40).numpy()
    search = GridSearchCV(Ridge(solver="svd"), {"alpha": [0.1, 1.0]}).fit(x, y)
    predict = counter.wrap(search, numpy="torch").predict
    warm(predict, x)
    assert_whole(counter, predict, x * 2)


def test_constructor_and_pipeline(counter):
    x, y = rand(20, 4), rand(20)
    scaler = counter.wrap(StandardScaler, strict=False)().fit(x)
    warm(scaler.transform, x)
    assert_whole(counter, scaler.transform, rand(20, 4))

    model = counter.wrap(make_pipeline(StandardScaler(), Ridge(solver="svd")).fit(x, y))
    warm(model.predict, x)
    assert_whole(counter, model.predict, rand(20, 4))


def test_generators_pass_through():
    def numbers():
        yield 1

    assert wrap(numbers) is numbers


def test_copies_and_pickles():
    options = {"torch": {"backend": "eager"}}
    x = rand(9, 4)
    pca = wrap(PCA(2, svd_solver="full").fit(x), **options)
    for clone in (copy.copy, copy.deepcopy, lambda proxy: pickle.loads(pickle.dumps(proxy))):
        assert_same(warm(clone(pca).transform, x), plain(pca.transform, x))
        softmax = clone(wrap(scipy.special, **options)).softmax
        assert_same(warm(softmax, x), scipy.special.softmax(x))
        assert xpcompile.stats(softmax).compiles == 1


def test_bad_targets_and_options():
    with pytest.raises(TypeError, match="module, class, instance or function"):
        wrap("scipy.stats")
    with pytest.raises(TypeError, match="Did you mean 'strict'"):
        wrap(scipy.stats, strct=True)


@pytest.mark.skipif(
    torch.__version__ < "2.12", reason="torch.asarray drops requires_grad, in the plain call too"
)
def test_gradient(counter):
    logsumexp = counter.wrap(scipy.special.logsumexp)
    warm(logsumexp, rand(3, 5).requires_grad_(), axis=-1)
    x = rand(3, 5).requires_grad_()
    (gradient,) = torch.autograd.grad(assert_whole(counter, logsumexp, x, axis=-1).sum(), x)
    assert_same(gradient, torch.autograd.grad(scipy.special.logsumexp(x, axis=-1).sum(), x)[0])


def test_forty_lengths_are_whole_by_their_third_call(counter):
    logsumexp = counter.wrap(scipy.special.logsumexp)
    for n in range(1, 41):
        for _ in range(2):
            logsumexp(rand(n))
        assert_whole(counter, logsumexp, rand(n))
    assert len(counter.graphs) <= 4


def test_lengths_that_never_repeat(counter):
    logsumexp = counter.wrap(scipy.special.logsumexp)
    for x in map(rand, range(2, 22)):
        assert_same(logsumexp(x), scipy.special.logsumexp(x))
    assert counter.runs >= 15


def test_length_as_a_number():
    kurtosis = wrap(scipy.stats.kurtosis, strict=True)
    lengths = (*range(5, 20), 1000)
    for x in map(rand, lengths):
        assert_same(warm(kurtosis, x, bias=False), scipy.stats.kurtosis(x, bias=False))
    assert xpcompile.stats(kurtosis).compiles <= 4
    assert plain_runs(kurtosis) <= 2 * len(lengths)


def test_inside_a_decorated_function(counter):
    special = wrap(scipy.special)

    @counter.compile
    def fn(x, *, xp):
        xpcompile.check(xp.all(xp.isfinite(x)), "x must be finite")
        return xp.fori_loop(0, 3, lambda i, v: (scipy.stats.zscore(special.softmax(v)),), (x,))

    warm(fn, rand(6))
    assert_whole(counter, fn, rand(6))


@pytest.mark.parametrize(("options", "runs"), [({}, 1), ({"numpy": "plain"}, 0)])
def test_numpy_input(counter, options, runs):
    x = np.arange(4.0)
    assert_same(warm(counter.wrap(scipy.stats, **options).zscore, x), scipy.stats.zscore(x))
    assert counter.runs == runs


def test_message_names_the_switch_that_is_off():
    done = run_python(
        """
        import scipy.stats, sklearn.metrics, torch, xpcompile
        x = torch.randn(9)
        xpcompile.wrap(scipy.stats).zscore(x)
        xpcompile.wrap(sklearn.metrics).r2_score(x, x)
        """,
        SCIPY_ARRAY_API=None,
    )
    first, second = done.stderr.split("FallbackWarning:")[1:]
    assert "SCIPY_ARRAY_API=1" in first
    assert "array_api_dispatch=True" in second


def test_a_library_resolves_its_own_optional_xp(counter):
    """Without arrays, array-api-extra raises, and does not settle for NumPy."""
    for sinc in (counter.wrap(xpx.sinc), pickle.loads(pickle.dumps(xpcompile.wrap(xpx.sinc)))):
        with pytest.raises(TypeError, match="at least one non-scalar array"):
            sinc(0.5)
    sinc = counter.wrap(xpx.sinc)
    for keywords in ({}, {"xp": array_api_compat.array_namespace(rand(1))}):
        warm(sinc, rand(3), **keywords)
        assert_whole(counter, sinc, rand(3), **keywords)


def test_a_library_gets_the_very_xp_that_it_is_given():
    namespace = SimpleNamespace(__array_namespace_info__=np.__array_namespace_info__)
    assert xpcompile.wrap(xpx).default_dtype(namespace, "integral") == np.intp


def test_wrap_injects_xp_into_the_users_own_function():
    def total(x, xp=None):
        return xp.sum(x)

    assert xpcompile.wrap(total, numpy="plain")(np.ones(3)) == 3
