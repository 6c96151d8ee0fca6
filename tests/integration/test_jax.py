"""What is particular to JAX. Control flow is in the suite that all libraries share."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from support import assert_same, plain

import xpcompile
from xpcompile import CompileError, FallbackWarning, callback, check, fori_loop, xp_compile

jax.config.update("jax_enable_x64", True)


def test_options_need_no_marking():
    @xp_compile(strict=True)
    def fn(x, tol, steps, axis=0, how="sum", keepdims=False, *, xp):
        (x,) = xp.fori_loop(0, steps, lambda i, v: (v * tol,), (x,))
        return getattr(xp, how)(x, axis=axis, keepdims=keepdims)

    x = jnp.arange(6.0).reshape(2, 3)
    for steps in range(2, 27):
        assert_same(fn(x, 1 + 1 / steps, steps), plain(fn, x, 1 + 1 / steps, steps))
    assert xpcompile.stats(fn).compiles == 2
    for axis in (0, 1, -1):
        options = {"axis": axis, "how": "max", "keepdims": True}
        assert_same(fn(x, 0.5, 2, **options), plain(fn, x, 0.5, 2, **options))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, c: x + 1 if c > 2 else x * c,
        lambda x, c: x * 2 if isinstance(c, float) else x,
        lambda x, c: (x * c, c),
    ],
)
def test_numbers_that_python_looks_at_stay_numbers(fn):
    compiled, x = xp_compile(fn, strict=True), jnp.ones(2)
    for c in (1.0, 2.0, 3.0, 0.0, -0.0):
        assert_same(compiled(x, c), fn(x, c))


@pytest.mark.parametrize(
    ("fn", "values"),
    [
        (lambda x, n: x * 10**-n, (1, 2, 3)),
        (lambda x, n: x * (n * n * n / 1e20), (2, 3, 10**8)),
        (lambda x, c: x * c if np.isscalar(c) else x, (1.0, 2.0, 3.0)),
        (lambda x, c: x * c if np.isscalar(c) else x + c, (1.0, 2.0, 3.0)),
        (lambda x, n: {f"p{n}": x * n}, (1, 2, 3)),
    ],
)
def test_arithmetic_on_numbers_stays_pythons(fn, values):
    compiled, x = xp_compile(fn, strict=True), jnp.ones(2)
    for value in values:
        assert_same(compiled(x, value), fn(x, value))


def test_closures_are_inputs():
    apply, x = xp_compile(lambda matvec, x: matvec(x), strict=True), jnp.ones(2)
    for scale in (1.0, 2.0, 3.0):
        matrix = scale * jnp.eye(2)
        assert apply(lambda v, matrix=matrix: matrix @ v, x).tolist() == [scale] * 2
    assert xpcompile.stats(apply).compiles == 1


def test_callback_into_a_local_list():
    def fn(x):
        history = []
        callback(history.append, x)
        return history

    with pytest.warns(FallbackWarning, match="itself creates"):
        assert len(xp_compile(fn)(jnp.ones(2))) == 1


def test_results_are_not_shared_between_calls():
    fn = xp_compile(lambda x: (x, np.zeros(2)), strict=True)
    fn(jnp.ones(1))[1][0] = 5
    assert fn(jnp.ones(1))[1][0] == 0


def test_instances_are_inputs():
    class Model:
        @xp_compile(strict=True)
        def apply(self, x):
            return x * self.weights * self.scale

    model = Model()
    for value in (1.0, 2.0, 3.0):
        model.weights, model.scale = jnp.full(2, value), value
        assert model.apply(jnp.ones(2)).tolist() == [value**2] * 2
    assert xpcompile.stats(Model.apply).compiles == 2
    references = weakref.ref(model), weakref.ref(model.weights)
    del model
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_change_to_an_argument_runs_plain():
    fn, log = xp_compile(lambda x, log: log.append(1) or x), []
    with pytest.warns(FallbackWarning, match="changes log, a side effect"):
        fn(jnp.ones(2), log)
    assert log == [1]


def test_wrapped_scipy():
    x = jnp.asarray(np.random.default_rng(0).normal(size=9))
    stats = xpcompile.wrap(scipy.stats, strict=True)
    assert_same(stats.describe(x), scipy.stats.describe(x))
    assert_same(stats.ttest_1samp(x, 0.0).pvalue, scipy.stats.ttest_1samp(x, 0.0).pvalue)


def test_untraceable_code():
    def fn(x):
        return x[: int(x.sum())] / 2

    with pytest.warns(FallbackWarning, match=r"(?s)test_jax.py:\d+.*Keep the value as an array"):
        assert xp_compile(fn)(jnp.ones(2)).tolist() == [0.5, 0.5]
    with pytest.raises(CompileError):
        xp_compile(fn, strict=True)(jnp.ones(2))


def test_options_reach_jit():
    x = jnp.ones(3)
    xp_compile(lambda c, x: x * c, jax={"donate_argnums": 1})(2, x)
    assert x.is_deleted()
    fn = xp_compile(lambda x, n: x * n, jax={"static_argnames": "n"})
    assert [fn(jnp.ones(()), n) for n in range(3)] == [0, 1, 2]
    assert xpcompile.stats(fn).compiles == 3
    with pytest.raises(TypeError, match="Did you mean 'inline'"):
        xp_compile(lambda x: x, jax={"inlin": True})(jnp.ones(1))


def test_inlined_under_the_users_transforms():
    seen = []

    @xp_compile(strict=True)
    def power(a, *, xp):
        check(xp.all(a > 0), "a must be positive")
        callback(lambda v: seen.append(float(v)), a)
        return fori_loop(0, 3, lambda i, x: (x * a,), (1,))[0]

    two = jnp.asarray(2.0)
    assert jax.jit(power)(two) == 8
    assert jax.grad(power)(two) == jax.jit(jax.grad(power))(two) == 12
    assert jax.vmap(power)(jnp.asarray([1.0, 2.0])).tolist() == [1, 8]
    jax.effects_barrier()
    assert seen == [2, 2, 2, 1, 2]
    assert xpcompile.stats(power).compiles == 0
    with pytest.raises(ValueError, match="a must be positive"):
        jax.grad(power)(-two)


def test_a_random_key():
    def draw(key):
        return jax.random.normal(key, (2,))

    fast = xp_compile(draw, strict=True)
    for key in map(jax.random.key, range(2)):
        assert_same(fast(key), draw(key))


@pytest.mark.parametrize(
    ("fn", "dtype", "bad", "error"),
    [
        (lambda a, k: a**k, jnp.int32, -1, TypeError),
        (lambda a, k: a + jnp.asarray(k, dtype=a.dtype), jnp.uint8, 300, OverflowError),
    ],
)
def test_an_integer_that_jax_refuses(fn, dtype, bad, error):
    fast, a = xp_compile(fn), jnp.array([2, 3], dtype)
    for k in (1, 2, 3):
        assert_same(fast(a, k), fn(a, k))
    with pytest.raises(error):
        fast(a, bad)


def test_shardings_go_by_the_functions_own_arguments():
    x = jnp.ones(2)
    s = x.sharding
    options = {"in_shardings": (s, {"b": s, "a": None}), "out_shardings": (s, [s, None])}
    fn = xp_compile(lambda x, d: (x + 1, [d["a"] - x, d["b"]]), strict=True, jax=options)
    assert_same(fn(x, {"b": 2 * x, "a": 3 * x}), (2 * x, [2 * x, 2 * x]))
    with pytest.raises(ValueError):
        xp_compile(lambda a: a, jax={"in_shardings": (s, s)})(x)


@pytest.mark.parametrize("option", ["donate_argnames", "static_argnames", "donate_argnums"])
def test_unknown_parameters(option):
    with pytest.raises(ValueError):
        xp_compile(lambda a: a + a, jax={option: 5 if "nums" in option else "z"})(jnp.ones(2))


def test_transfer_guard():
    x = jnp.ones(2)
    with jax.transfer_guard("disallow"):
        y = xp_compile(lambda a: a + a, strict=True)(x)
    assert_same(y, 2 * x)


def test_disable_jit():
    fn = xp_compile(lambda a: isinstance(a, jax.core.Tracer))
    with jax.disable_jit():
        assert fn(jnp.ones(2)) is False


@pytest.mark.parametrize(
    ("fn", "value"),
    [
        (lambda x: jnp.log(jnp.exp(x)), 100.0),
        (lambda x: x * 1e30 * 1e30, 1e-35),
        (lambda x: (x + 12582912.0) - 12582912.0, 0.75),
        (lambda x: jnp.exp(x) / jnp.exp(x - 1), 100.0),
        (lambda x: jnp.sqrt(x * x), 1e30),
        (lambda x: x / (x * 2) / (x * 3), 1e30),
        (lambda x: fori_loop(0, 2, lambda i, v: (jnp.log(jnp.exp(v)),), (x,))[0], 100.0),
    ],
)
def test_arithmetic_stays_as_written(fn, value):
    x = jnp.asarray([value], dtype=jnp.float32)
    assert_same(xp_compile(fn, strict=True)(x), fn(x))
