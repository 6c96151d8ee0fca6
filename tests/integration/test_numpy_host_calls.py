"""Under ``numpy="torch"``, a function that has only a NumPy form becomes a host call."""

import functools
import math
import warnings

import numpy as np
import pytest
import scipy.fft
import scipy.integrate
import scipy.interpolate
import scipy.linalg
import scipy.optimize
import scipy.signal
import scipy.special
import scipy.stats
from scipy.signal import welch
from scipy.stats import norm, skew, zscore
from support import Counter, assert_same, assert_served, assert_serves_new_calls, assert_whole, warm

from xpcompile import FallbackWarning, explain, while_loop

RNG = np.random.default_rng(0)
GAMMA = scipy.stats.gamma(2.0)
SPLINE = scipy.interpolate.CubicSpline(np.linspace(-9, 9, 12), RNG.normal(size=12))
SECTIONS = scipy.signal.butter(2, 0.2, output="sos")
SHORT_WELCH = functools.partial(welch, nperseg=8)


def data(size=32):
    return RNG.normal(size=size)


def helper(x):
    return norm.cdf(x)


def in_a_closure():
    from scipy import signal, stats
    from scipy.linalg import expm

    return lambda x: stats.zscore(
        signal.lfilter([1, 2], [1], stats.t.pdf(expm(x[:1, None]), 3)[0] * x)
    )


def in_a_loop(x, *, xp):
    return while_loop(lambda y: xp.sum(y) < 99, lambda y: (y + norm.cdf(y) + 1,), (x,))


def with_a_scalar(x):
    total = first = scipy.stats.shapiro(x * 2).pvalue
    total += 1
    return total, first


class Model:
    def __init__(self):
        self.weights = data()

    def __call__(self, x):
        return norm.logpdf(x * self.weights).sum()


MODEL = Model()


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: zscore(scipy.signal.lfilter([1.0, 0.5], [1.0], x * 2)),
        lambda x: scipy.special.logsumexp(welch(zscore(x), nperseg=8)[1]),
        lambda x: norm.logpdf(zscore(x), loc=0.1, scale=2.0).sum(),
        lambda x: scipy.stats.norm.logpdf(x, loc=x.mean()).sum() + norm.cdf(x[0]),
        lambda x: skew(scipy.signal.sosfiltfilt(SECTIONS, x)),  # It takes no read-only array.
        lambda x: GAMMA.logpdf(x * x).sum(),
        lambda x: skew(SPLINE(x / 2)),
        lambda x: SHORT_WELCH(x + 1)[1],
        lambda x: zscore(np.interp(x, np.arange(3.0), [0, 3, 4])),
        lambda x: scipy.special.jv(1, x) * 2,
        lambda x: scipy.stats.linregress(x, x * x).intercept_stderr * 2,
        lambda x: scipy.stats.linregress(x, x * x),
        lambda x: helper(x) * 2,
        lambda x: MODEL.__call__(x) * 2,
        MODEL.__call__,
        in_a_closure(),
        in_a_loop,
        with_a_scalar,
        lambda x: x * scipy.optimize.brentq(np.subtract, -9, 9, args=(x[0],)),
        lambda x: scipy.fft.fft(x * 1j, overwrite_x=True).real,
        lambda x: scipy.linalg.norm(x) * x,
    ],
)
def test_the_code_around_it_compiles(counter, fn):
    fast = counter.compile(fn, numpy="torch")
    warm(fast, data())
    assert_whole(counter, fast, data())


def test_a_changed_argument_is_not_taken_for_one_that_has_been_freed():
    """Whether a new array gets the address of a freed one varies, so this tries often."""

    def put(x):
        y = x * 2
        y.put([0, 5], x[:2])
        return y

    for _ in range(30):
        fast = Counter().compile(put, numpy="torch")
        warm(fast, data())
        assert_served(fast, data())


def test_the_rest_stays_in_the_graph(counter):
    fast = counter.compile(lambda x: skew(scipy.fft.dct(zscore(x))), numpy="torch")
    assert explain(fast, data()).graph.count("= host_call(") == 1


def test_a_likelihood_for_any_size_and_number(counter):
    fast = counter.compile(lambda x, s: norm.logpdf(x, 0, math.exp(s)).sum() / s, numpy="torch")
    assert_serves_new_calls(fast, lambda k: [data(9 + k), 1 + k / 99], counter)


def test_an_object_that_changes(counter, monkeypatch):
    fast = counter.compile(lambda x: SPLINE(x).sum() + GAMMA.pdf(x), numpy="torch")
    warm(fast, data())
    SPLINE.c[:] *= 2
    assert_same(fast(x := data()), fast.__wrapped__(x))
    assert_same(warm(fast, x), fast.__wrapped__(x))
    monkeypatch.setattr(GAMMA, "args", (3.0,))
    assert_same(fast(x), fast.__wrapped__(x))


def test_a_result_whose_size_changes(counter):
    fast = counter.compile(lambda x: scipy.signal.find_peaks(x)[0] * 2, numpy="torch")
    one_peak = np.asarray([0.0, 1, 0, 0, 0])
    warm(fast, one_peak)
    assert_whole(counter, fast, one_peak[::-1].copy())
    assert fast(np.asarray([0.0, 1, 0, 1, 0])).tolist() == [2, 6]


def test_errors_and_warnings_come_once(counter):
    def fn(x):
        return scipy.linalg.solve_toeplitz(x, x) * 2, scipy.stats.shapiro(x[1:]).pvalue

    fast = counter.compile(fn, numpy="torch")
    warm(fast, data())
    assert_whole(counter, fast, data())
    with pytest.raises(np.linalg.LinAlgError, match="Singular"):
        fast(np.zeros(32))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for call in (fast, fn):
            call(np.r_[2, np.ones(31)])
    compiled, expected = (str(x.message) for x in caught)
    assert compiled == expected


def through_a_view(x):
    y = x * 2
    np.trim_zeros(y)[:] += 1
    return y


@pytest.mark.parametrize(
    "fn",
    [
        through_a_view,
        lambda x: scipy.fft.dct(x),
        lambda x: x * norm.rvs(x[0], random_state=None) * 0,
        lambda x: x * scipy.optimize.brentq(lambda t: t - np.asarray(x)[0], -9, 9),
        lambda x: scipy.interpolate.make_interp_spline(np.arange(32), x)(0.5) * 2,
    ],
)
def test_what_runs_plain(counter, fn):
    fast = counter.compile(fn, numpy="torch", strict=False)
    with pytest.warns(FallbackWarning):
        warm(fast, data())
    assert_same(fast(x := data()), fn(x))
    assert counter.runs == 0


def test_a_host_call_alone_is_no_graph_for_any_size(counter):
    fast = counter.compile(lambda x: scipy.fft.dct(x), numpy="torch", strict=False)
    with pytest.warns(FallbackWarning):
        for n in range(20, 32):
            x = RNG.normal(size=n)
            assert_same(fast(x), scipy.fft.dct(x))
    assert not counter.graphs
