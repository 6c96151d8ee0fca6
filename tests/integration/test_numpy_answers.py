"""Under ``numpy="torch"``, special data after an ordinary warm-up get NumPy's answer."""

import inspect
import warnings

import numpy as np
import pytest
import torch
from array_api_compat import array_namespace
from scipy import signal, special, stats
from scipy.spatial.transform import Rotation
from support import assert_as_plain, assert_served, auto, plain, served, warm_in_background

import xpcompile
from xpcompile._ext.numpy.lowering.ufuncs import LOWERED

pytestmark = [pytest.mark.usefixtures("untimed"), pytest.mark.switches]
RNG = np.random.default_rng(0)


def positive(*shape):
    return RNG.uniform(0.5, 2, shape)


def spoilt(x, value):
    x.flat[1] = value
    return x


def on_numpy(fn, *args):
    return served(fn, *args, numpy="torch")


LIBRARY_CALLS = {
    "omit": (lambda x: stats.skew(x, axis=1, nan_policy="omit"), (4, 30), np.nan),
    "raise": (lambda x: stats.sem(x, axis=1, nan_policy="raise"), (4, 30), np.nan),
    "propagate": (lambda x: stats.trim_mean(x, 0.2, axis=1), (4, 30), np.nan),
    "filter": (lambda x: signal.savgol_filter(x * 2, 5, 2), (30,), np.inf),
}


@pytest.mark.parametrize("name", LIBRARY_CALLS)
def test_a_library_gets_nan_or_infinity(name):
    fn, shape, value = LIBRARY_CALLS[name]
    fast = on_numpy(fn, positive(*shape))
    assert_as_plain(fast, spoilt(positive(*shape), value))
    assert_served(fast, positive(*shape))


def test_a_quaternion_with_nan_is_refused():
    fast = auto(lambda x: Rotation.from_quat(x).as_matrix(), numpy="torch")
    with pytest.warns(xpcompile.FallbackWarning, match="code in C"):
        warm_in_background(fast, positive(8, 4))
    assert "zero norm" in assert_as_plain(fast, spoilt(positive(8, 4), np.nan))[1]


NEAR = positive(16) * 1e6
SPECIAL = {
    "negative statistic": (special.chdtrc, positive(16), spoilt(positive(16), -1.0)),
    "many degrees of freedom": (special.chdtrc, np.full(16, 44.0), np.linspace(32, 56, 16)),
    "NaN at zero": (special.gammainc, spoilt(positive(16), np.nan), spoilt(positive(16), 0.0)),
    "pole": (lambda x: special.polygamma(1, x), spoilt(positive(16), -2.0)),
    "infinity": (lambda x, q: special.zeta(x + 1, q), positive(16), spoilt(positive(16), np.inf)),
    "Bessel past five": (special.j0, np.linspace(5, 9, 16)),
    "close values": (special.rel_entr, NEAR, NEAR * (1 + 1e-12)),
    "near one half": (lambda x: special.logit(x / 4), 2 + RNG.normal(size=16) * 1e-13),
    "domain": (lambda x: special.multigammaln(x + 1, 3), spoilt(positive(16), -0.3)),
    "step": (
        lambda x, y: array_namespace(x).heaviside(x, y),
        spoilt(positive(16), np.nan),
        positive(16),
    ),
    "complex zero": (lambda x, k: (x * 1j) ** k, np.zeros(16), np.arange(16.0)),
}


@pytest.mark.parametrize("name", SPECIAL)
def test_a_special_function_keeps_its_digits_and_its_domain(name):
    fn, *args = SPECIAL[name]
    fast = on_numpy(lambda *xs: fn(*xs) * 2, *(positive(16) for _ in args))
    result = assert_as_plain(fast, *args)
    if isinstance(result, np.ndarray):
        np.testing.assert_array_equal(result, plain(fast, *args))


def test_scipys_errstate_raises():
    fast = on_numpy(lambda x, xp: xp.exp(-special.gammaln(x * 2)), positive(5))
    with special.errstate(all="raise"), pytest.raises(special.SpecialFunctionError):
        fast(np.zeros(5))


LOST_ON_THE_WAY = {
    "overflow": (lambda x, xp: 1 / (1 + xp.exp(x)), 1000.0),
    "division": (lambda x, xp: xp.exp(-1 / x), 0.0),
    "invalid": (lambda x, xp: xp.where(x > 0, xp.sqrt(x), 0.0), -1.0),
    "compared": (lambda x, xp: xp.log(x) > 0, 0.0),
    "beside a mask": (lambda x, xp: xp.exp(xp.where(x > 1, x, -xp.inf)) > 2, 1000.0),
}


@pytest.mark.parametrize("name", LOST_ON_THE_WAY)
def test_a_floating_point_warning_though_the_result_is_finite(name):
    fn, value = LOST_ON_THE_WAY[name]
    fast = on_numpy(fn, positive(5))
    with pytest.warns(RuntimeWarning, match="encountered"):
        fast(spoilt(positive(5), value))
    assert_served(fast, positive(5))


def test_a_silenced_floating_point_error_needs_no_plain_call():
    def logistic(x, *, xp):
        with np.errstate(over="ignore"):
            return 1 / (1 + xp.exp(x))

    assert_served(on_numpy(logistic, positive(5)), np.full(5, 1000.0))


def test_a_library_that_masks_with_nan():
    fast = on_numpy(lambda x: stats.tvar(x, (0.7, 1.5)), positive(50))
    assert_served(fast, positive(50))


def test_infinities_in_an_argument_of_ones_own_code():
    x = spoilt(positive(3, 4), -np.inf)
    fast = on_numpy(lambda x, xp: xp.exp(x - xp.max(x, axis=1, keepdims=True)), x)
    assert_served(fast, x * 2)


@pytest.mark.parametrize("name", LOWERED)
def test_a_lowered_ufunc_agrees_with_scipys(name):
    ufunc, positives = inspect.unwrap(getattr(special, name)), np.geomspace(1e-300, 1e300, 61)
    values = np.r_[0, 1, 1 - 1e-15, positives, -positives, RNG.uniform(-3, 3, 50)]
    args = [x.ravel() for x in np.meshgrid(*[values] * ufunc.nin)]
    with np.errstate(all="ignore"):
        lowered = getattr(torch.special, name)(*map(torch.tensor, args))
        np.testing.assert_allclose(lowered, ufunc(*args), rtol=4e-15)


def test_a_caught_warning_takes_its_branch():
    def logistic(x, *, xp):
        with warnings.catch_warnings(action="error"):
            try:
                return 1 / (1 + xp.exp(x))
            except RuntimeWarning:
                return xp.full_like(x, -1.0)

    assert on_numpy(logistic, positive(5))(np.full(5, 1000.0))[0] == -1


def test_nan_cannot_be_assigned_to_an_integer():
    def count(x, *, xp):
        counts = xp.zeros(2, dtype=xp.int64)
        counts[0] = xp.sum(x)
        return counts

    with pytest.raises(ValueError, match="NaN"):
        on_numpy(count, positive(5))(np.full(5, np.nan))
