"""One graph for floats and integers that never repeat, on tensors, NumPy arrays and JAX arrays."""

import math
import operator

import jax
import numpy as np
import pytest
import scipy.optimize
import scipy.stats
import sklearn.metrics
import torch
from support import assert_same, on_torch, plain, slow

import xpcompile
from xpcompile import xp_compile


def likelihood(x, mu, s, *, xp):
    n = x.shape[0]
    return n * math.log(s * math.sqrt(2 * math.pi)) + xp.sum((x - mu) ** 2) / (2 * s**2)


def _helper(s):
    return math.exp(-s) / max(s, 0.75)


FLOATS = {
    "likelihood": lambda x, s, *, xp: likelihood(x, s / 3, s, xp=xp),
    "helper": lambda x, s: x * _helper(s),
    "conversions": lambda x, s: x * float(s) + round(s * 100) - int(s * 7) + abs(-s),
    "functions of xp": lambda x, s, *, xp: xp.where(x > s, x, s) + xp.clip(x, -s, s),
    "as an array": lambda x, s, *, xp: x * xp.log(xp.asarray(s, dtype=x.dtype)),
    "filling": lambda x, s, *, xp: xp.full_like(x, s) + xp.full((12,), 2 * s, dtype=x.dtype),
    "power": lambda x, s, *, xp: xp.abs(x) ** s + s**x,
    "NumPy's functions": lambda x, s: x * float(np.log(s) + np.sqrt(s)),
    "returned": lambda x, s: (x * s, math.log(s), s),
    "asked for its type": lambda x, s: x * s if type(s) is float and isinstance(s, float) else x,
    "complex": lambda x, s, *, xp: xp.exp(2j * math.pi * s * x) * (s + 1j).imag * abs(s + 1j),
    "linspace": lambda x, s, *, xp: x + xp.linspace(-s, 2 * s, 12, dtype=x.dtype),
    "branch": lambda x, s: x * s if s > 0.1 else x / s,
    "while_loop": lambda x, s, *, xp: xp.while_loop(
        lambda v: xp.sum(v * v) > math.exp(-s), lambda v: (v / (1 + s),), (x,)
    ),
    "carried": lambda x, s, *, xp: xp.fori_loop(0, 3, lambda i, v, c: (v * c, c / 2), (x, s)),
    "scan": lambda x, s, *, xp: xp.scan(lambda c, v: (c * math.tanh(s) + v, c), x[0], x),
    "cond": lambda x, s, *, xp: xp.cond(x[0] > 0, lambda: x * math.log(s), lambda: x + s),
}


@pytest.mark.parametrize("name", FLOATS)
def test_floats(library, name):
    library.check(FLOATS[name], lambda k: (library.normal(k), 0.5 + k / 17))


INTEGERS = {
    "arithmetic": lambda x, k: x * (k * k - 1) / (k // 3) + k % 7,
    "beyond 64 bits": lambda x, k: x * (k**30 / 10**40),
    "math": lambda x, k: x * math.lgamma(k) / math.comb(k, 2),
    "parity": lambda x, k: x * k if k % 2 else x - k,
    "trip count": lambda x, k, *, xp: xp.fori_loop(0, k, lambda i, v: (v * 0.9 + 1,), (x,)),
    "limit": lambda x, k, *, xp: xp.while_loop(
        lambda i, v: i < k, lambda i, v: (i + 1, v * 0.9), (0, x)
    ),
    "returned": lambda x, k: (x + k, k + 1),
}


@pytest.mark.parametrize("name", [slow(x) if x == "trip count" else x for x in INTEGERS])
def test_integers(library, name):
    library.check(INTEGERS[name], lambda k: (library.normal(k), 5 + k))


def _with_one(x, k):
    y = x * 1
    y[k] = 1.0
    return y


@pytest.mark.parametrize("library", ["jax"], indirect=True)
@pytest.mark.parametrize(
    "fn",
    [
        lambda x, k: x[k + 1] * math.log(k),
        lambda x, k, *, xp: xp.roll(x, k).at[k].set(1.0),
        lambda x, k: jax.lax.max(x, 1 / k) + jax.lax.dynamic_slice(x, (k,), (1,)),
        lambda x, k: x * jax.tree.map(lambda v: v**20 / 10**30, {"k": k})["k"],
        lambda x, k: jax.vmap(lambda v, n: v * (n**20 / 10**30), (0, None))(x, k),
    ],
)
def test_functions_of_jax(library, fn):
    library.check(fn, lambda k: (library.normal(k, 50), 3 + k))


def _outcome(fn, *args):
    try:
        return fn(*args)
    except (ValueError, OverflowError, RuntimeError) as error:
        return type(error).__name__


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("library", ["torch", "numpy", "jax"], indirect=True)
@pytest.mark.parametrize(
    ("fn", "kind", "edges"),
    [
        (lambda x, s, *, xp: x + xp.asarray(s, dtype=xp.int32), float, [math.nan, 3e9]),
        (lambda x, s, *, xp: xp.clip(x, s, None), float, [1e30]),
        (lambda x, k, *, xp: xp.clip(xp.astype(x, xp.uint8), 0, k), np.int64, [-1, 300]),
        (lambda x, k, *, xp: xp.arange(k, k + 3, dtype=xp.int8) + x, int, [200, 126, -130]),
        (lambda x, s, *, xp: xp.signbit((x - 31.0) % s), float, [15.0, -15.0]),
    ],
)
def test_the_edges_of_a_dtype(library, fn, kind, edges):
    fast, x = library.compile(fn, strict=False), library.array([1, 5, 100])
    for number in map(kind, [*range(2, 8), *edges]):
        assert_same(_outcome(fast, x, number), _outcome(plain, fast, x, number))


@pytest.mark.parametrize("library", ["torch", "numpy"], indirect=True)
def test_a_number_that_an_operator_needs_is_not_compiled_for_again_and_again(library):
    fast = library.compile(lambda x, k, *, xp: xp.var(x, correction=k))
    for k in range(2, 22):
        assert_same(fast(library.normal(k, 50), k), plain(fast, library.normal(k, 50), k))
    # The first call's, and on torch the one that shows it.
    assert xpcompile.stats(fast).compiles == (2 if library.name == "torch" else 1)
    assert "static" in str(xpcompile.explain(fast, library.normal(0, 50), 2))


@on_torch
@pytest.mark.parametrize(
    "fn",
    [lambda x, k: x[k], lambda x, k: x[:k].sum() - x[-k:].sum(), _with_one],
    ids=["index", "slice", "assignment"],
)
def test_an_integer_as_a_position(library, fn):
    library.check(fn, lambda k: (library.normal(k, 50), 3 + k))


def test_numbers_in_containers_and_keywords(library):
    fast = library.compile(lambda x, params, *, scale: x * params["a"][1] + math.log(scale))
    for k in range(20):
        args, scale = (library.normal(k), {"a": [1, 1 + k / 9]}), 2 + k / 7
        assert_same(fast(*args, scale=scale), plain(fast, *args, scale=scale))
    assert xpcompile.stats(fast).compiles <= 3
    assert xpcompile.stats(fast).compiled_calls >= 12


@pytest.mark.parametrize(
    "fn",
    [lambda x, c: scipy.stats.ttest_1samp(x, c), lambda x, c: scipy.stats.boxcox_llf(c, abs(x))],
    ids=["ttest_1samp", "boxcox_llf"],
)
def test_scipy(library, fn):
    library.check(fn, lambda k: (library.normal(k), 0.1 + k / 13))


@pytest.mark.parametrize("library", ["numpy"], indirect=True)
@pytest.mark.parametrize("kind", [np.float64, np.float32, np.int64])
def test_a_numpy_scalar_that_scipy_takes_for_an_array(library, kind):
    fast = library.check(scipy.stats.ttest_1samp, lambda k: (library.normal(k), kind(k * 1.1)))
    assert_same(fast(library.normal(0), 0.5), scipy.stats.ttest_1samp(library.normal(0), 0.5))


def of_a_vector(p, x):
    mu, s = p
    return len(x) * math.log(p[-1]) + ((x - mu) ** 2).sum() / (2 * s * s)


def changes_its_vector(p, x):
    p[0] += 1
    return x * p[0]


@pytest.mark.parametrize("library", ["torch", "jax"], indirect=True)
@pytest.mark.parametrize(
    "fn",
    [
        lambda p, x: x * p[:2][1] if p[0] > 0.4 else x + sum(p[1:]),
        lambda p, x: x * float(np.exp(p).sum()),
        lambda p, x: x * float(p @ p) * (type(p) is np.ndarray),
        lambda p, x: x * float((p * 2)[0]) if (p > 0.3).all() else x,
        lambda p, x: x[:3] * xpcompile.array_namespace(x).asarray(p),
        lambda p, x: (x * p[0], p, p[1], p.tolist()),
        lambda p, x: x * len(str(p)),
        changes_its_vector,
    ],
)
@pytest.mark.filterwarnings("ignore::xpcompile.FallbackWarning")
def test_any_use_of_a_vector_of_parameters(library, fn):
    fast, x = library.compile(fn, strict=False), library.normal(0)
    for k in (*range(12), 3, 3, 3, 3):
        own, theirs = (np.array([k / 9, 1.5, 2 - k / 7]) for _ in range(2))
        assert_same((fast(own, x), own), (fn(theirs, x), theirs))


@pytest.mark.parametrize("takes_vector", [False, True])
def test_a_likelihood_under_minimize(library, takes_vector):
    fast, x = library.compile(of_a_vector if takes_vector else likelihood), library.normal(0, 200)

    def fit(fn):
        def cost(p):
            return float(fn(p, x) if takes_vector else fn(x, *p))

        return scipy.optimize.minimize(cost, [1, 2], method="Nelder-Mead")

    found = fit(fast)
    np.testing.assert_allclose(found.x, plain(fit, fast).x, rtol=1e-6)
    stats = xpcompile.stats(fast)
    assert stats.compiles <= 4
    assert stats.compiled_calls >= found.nfev - 12 > 50


@pytest.mark.parametrize(
    ("fn", "bad", "error"),
    [
        (lambda x, s: x * (1 / s), 0.0, ZeroDivisionError),
        (lambda x, s: x * math.log(s), -1.0, ValueError),
        (lambda x, s: x * math.exp(s), 1e4, OverflowError),
        (lambda x, s: x * 10.0**s, 1e4, OverflowError),
        (lambda x, s: x * int(s), math.nan, ValueError),
        (lambda x, s: (1 / s, x)[1] + s, 0.0, ZeroDivisionError),
    ],
)
def test_errors_of_arithmetic(library, fn, bad, error):
    fast = library.check(fn, lambda k: (library.normal(k), 1.5 + k / 7))
    with pytest.raises(error) as expected:
        fn(library.normal(0), bad)
    with pytest.raises(error) as raised:
        fast(library.normal(0), bad)
    assert raised.value.args == expected.value.args


def test_an_error_that_the_function_catches(library):
    def fn(x, s):
        try:
            return x * math.log(s)
        except ValueError:
            return x * s

    fast = library.check(fn, lambda k: (library.normal(k), 1.5 + k / 7))
    for s in (-1.0, -2.0, 3.0, -2.0, -2.0, -2.0, 0.0):
        assert_same(fast(library.normal(0), s), fn(library.normal(0), s))


@pytest.mark.filterwarnings("ignore::xpcompile.FallbackWarning")
def test_no_proxy_gets_out(library):
    seen = []

    def fn(x, s, k):
        xpcompile.callback(seen.append, (s * 2, k + 1))
        return x * s, {"s": [s + 1], "k": k}

    fast = xp_compile(fn, torch={"backend": "eager"}, when="first", numpy="torch")
    for k in range(12):
        result = fast(library.normal(k), k / 3, k)[1]
        assert (result, seen[k:]) == ({"s": [k / 3 + 1], "k": k}, [(k / 3 * 2, k + 1)])
        assert list(map(type, (*result["s"], result["k"], *seen[k]))) == [float, int, float, int]


def test_explain_names_the_line_that_specializes(library):
    def fn(x, s):
        digits = len(str(s))
        return x * digits

    fast = library.compile(fn)
    for k in range(12):
        assert_same(fast(library.normal(k), 1 + k / 8), fn(library.normal(k), 1 + k / 8))
    assert "digits = len(str(s))" in str(xpcompile.explain(fast, library.normal(0), 2.5))


# Numbers that Python reads from the data


def _ratio(x):
    total, peak = float(abs(x).sum()), x.max().item()
    return x * (math.sqrt(total) / (1 + peak**2)), total / 2


def _labels(library, seed, size):
    return library.array(np.random.default_rng(seed).integers(0, 2, size))


@on_torch
def test_a_number_that_is_read(library):
    library.check(_ratio, lambda k: (library.normal(k),))


@on_torch
@pytest.mark.parametrize("step", [slow(0), 3], ids=["one size", "any size"])
def test_f1_score(library, step):
    def make_args(k):
        return _labels(library, k, 60 + step * k), _labels(library, 100 + k, 60 + step * k)

    library.check(lambda a, b: sklearn.metrics.f1_score(a, b), make_args)


@on_torch
@pytest.mark.parametrize("step", [slow(0), 3], ids=["one size", "any size"])
def test_log_loss(library, step):
    def make_args(k):
        chances = np.random.default_rng(k).uniform(0.1, 0.9, 60 + step * k)
        return _labels(library, k, len(chances)), library.array(chances)

    library.check(lambda a, b: sklearn.metrics.log_loss(a, b), make_args)


@on_torch
@pytest.mark.parametrize("divide", [operator.truediv, operator.mod, operator.floordiv])
def test_division_by_a_number_that_is_read(library, divide):
    fast = library.check(lambda x: x * divide(2.0, float(x[0])), lambda k: (library.normal(k),))
    with pytest.raises(ZeroDivisionError):
        fast(library.normal(0) * 0)


@pytest.mark.parametrize("library", ["jax"], indirect=True)
def test_an_integer_that_jax_would_cut_to_32_bits(library):
    fast, x = library.compile(lambda x, k, s, *, xp: s * xp.roll(x, k)), library.normal(0, 7)
    for i, k in enumerate((1, 2, 3, 2**31 + 3, 2**40, 2**40, 2**40, 5, 6)):
        assert_same(fast(x, k, i / 2), plain(fast, x, k, i / 2))
    assert xpcompile.stats(fast).compiles == 4


def test_a_power_of_a_size_that_a_kernel_would_wrap_around():
    fast = xp_compile(lambda x: x * (len(x) ** 9 % 1000), when="first")
    for n in (4, 5, 6, 7, 8, 1001, 9):
        assert_same(fast(torch.ones(n)), plain(fast, torch.ones(n)))
    assert xpcompile.stats(fast).compiled_calls >= 4


def test_an_integer_whose_square_a_kernel_would_wrap_around():
    fast, x = xp_compile(lambda x, k: x * (k * k % 1000), when="first"), torch.arange(3)
    for k in (4, 5, 6, 7, 8, 2**40 + 1, -(2**40), 9):
        assert_same(fast(x, k), plain(fast, x, k))
    assert xpcompile.stats(fast).compiled_calls >= 4
