"""Libraries are traced through on NumPy input. CI runs this with their switches on, and off."""

import os
import warnings

import calls
import numpy as np
import pandas as pd
import pytest
import scipy
from scipy import stats
from scipy.spatial import distance
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import RobustScaler
from support import Counter, NotWhole, assert_as_plain, assert_same, plain_runs, slow

import xpcompile

pytestmark = pytest.mark.switches
RNG = np.random.default_rng(0)
ARE_ON = bool(os.environ.get("SCIPY_ARRAY_API"))
#: By how a call starts, why it is not whole.
NOT_WHOLE = {
    **dict.fromkeys(
        ("scipy.fft.fft(", "scipy.fft.rfft", "scipy.fft.irfft", "scipy.fft.fftn", "scipy.fft.dct"),
        "SciPy's FFT is a kernel in C",
    ),
    **dict.fromkeys(
        ("scipy.signal.fftconvolve", "scipy.signal.hilbert", "scipy.signal.envelope"),
        "SciPy's FFT is a host call",
    ),
    "scipy.signal.detrend": "lstsq is a host call",
    "scipy.spatial.transform.Rotation": "it computes in Cython",
}


def check(fn, make, calls=4, has_host_call=False):
    """Compare calls on new data with the plain ones. The last has to be one graph's run."""
    counter = Counter()
    fast = counter.wrap(fn, strict=False)
    with warnings.catch_warnings(action="ignore", category=xpcompile.FallbackWarning):
        for k in range(calls):
            args, before = make(k), plain_runs(fast)
            got, expected = fast(*args), fn(*args)
            if getattr(expected, "dtype", np.dtype(int)).kind in "OU":
                np.testing.assert_array_equal(got, expected, strict=True)
            else:
                assert_same(got, expected, 1e-7)
    if plain_runs(fast) > before or ("host_call" in counter.graphs[-1].code) != has_host_call:
        raise NotWhole(xpcompile.stats(fast))
    return fast


def listed():
    for i, line in enumerate(calls.expressions(calls.LIST)):
        why = [why for start, why in NOT_WHOLE.items() if line.startswith(start)]
        marks = [pytest.mark.xfail(raises=NotWhole, reason=x, strict=True) for x in why]
        yield pytest.param(line, marks=marks + [pytest.mark.slow] * bool(ARE_ON and i % 6), id=line)


@pytest.mark.parametrize("expression", list(listed()))
def test_listed_call(expression):
    check(calls.as_function(expression), lambda k: [x.numpy().copy() for x in calls.inputs(k)])


def test_at_least_70_listed_calls_are_whole():
    lines = calls.expressions(calls.LIST)
    assert sum(not line.startswith(tuple(NOT_WHOLE)) for line in lines) >= 70


@pytest.mark.parametrize("method", ["pdf", slow("logpdf"), "cdf"])
@pytest.mark.parametrize(("name", "shapes"), [("norm", ()), ("t", (5,)), ("gamma", (2.0,))])
def test_a_continuous_distribution(name, shapes, method):
    unfrozen = getattr(getattr(stats, name), method)
    frozen = getattr(getattr(stats, name)(*shapes, scale=2), method)

    def both(x, loc, scale):
        return unfrozen(x, *shapes, loc=loc, scale=scale), frozen(x)

    fast = check(both, lambda k: [RNG.uniform(1, 3, 20), k / 9, RNG.uniform(1, 2, 20)], calls=5)
    with warnings.catch_warnings(action="ignore", category=xpcompile.FallbackWarning):
        assert_as_plain(fast, np.r_[-1, np.nan, np.inf, np.ones(17)], 0.1, np.ones(20))
        assert_as_plain(fast, np.ones(20), 0.1, np.r_[-1, np.ones(19)])


def test_values_outside_the_support():
    check(lambda x: stats.gamma.pdf(x, 2.0), lambda k: [RNG.normal(size=40)], calls=6)


@pytest.mark.parametrize(
    "frozen", [stats.poisson(3.0), stats.binom(10, 0.3)], ids=["poisson", "binom"]
)
def test_a_discrete_distribution(frozen):
    def fn(k):
        return frozen.pmf(k), frozen.cdf(k), frozen.dist.pmf(k, *frozen.args)

    check(fn, lambda k: [RNG.integers(6, size=20)])


def test_a_log_posterior():
    y = RNG.normal(size=200)

    def log_posterior(theta):
        mu, sigma = theta[0], np.exp(theta[1])
        prior = stats.norm.logpdf(mu, 0, 10) + stats.gamma.logpdf(sigma, 2.0)
        return prior + stats.t(4, mu, sigma).logpdf(y).sum()

    check(log_posterior, lambda k: [RNG.normal(size=2)])


def pair(k):
    return list(RNG.uniform(size=(2, 20)))


def test_linregress():
    check(stats.linregress, pair)


@pytest.mark.parametrize(
    "name",
    "braycurtis canberra chebyshev cityblock correlation cosine jensenshannon sqeuclidean".split(),
)
def test_a_distance(name):
    check(getattr(distance, name), pair)


def test_the_euclidean_distance_keeps_the_kernel_of_blas():
    check(distance.euclidean, pair, has_host_call=scipy.__version__.startswith("1.17."))


def with_gaps(rows):
    x = RNG.normal(size=(rows, 4))
    return np.where(RNG.uniform(size=x.shape) < 0.2, np.nan, x)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("labels", [np.array(["a", "b", "cc"]), np.array(["no", "yes"], object)])
def test_a_pipeline_with_text_labels(labels):
    steps = SimpleImputer(), RobustScaler(), MLPClassifier((8,), max_iter=30, random_state=0)
    y = labels[np.arange(60) % len(labels)]
    model = make_pipeline(*steps).fit(with_gaps(60), y)
    check(model.predict, lambda k: [with_gaps(20)], calls=6)
    check(model.predict_proba, lambda k: [RNG.normal(size=(1, 4))])
    check(
        LogisticRegression().fit(RNG.normal(size=(60, 4)), y).predict,
        lambda k: [RNG.normal(size=(9, 4))],
    )


def test_columns_of_an_argument():
    def fn(df):
        both = df[["v", "w"]].to_numpy()
        return np.sum(df["v"].to_numpy() * df.w.values) / len(df), stats.skew(df["w"]), both.mean(0)

    def make(k):
        return [pd.DataFrame(RNG.normal(size=(9 + k, 2)), columns=["v", "w"]).assign(name="a")]

    check(fn, make, calls=6)
