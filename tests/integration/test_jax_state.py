"""On JAX, a warm call sees what has changed in Python, and keeps identity, devices and effects."""

import functools
import gc
import os
import warnings
from types import SimpleNamespace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from support import assert_as_plain, assert_same, assert_served, run_python

from xpcompile import FallbackWarning, stats, xp_compile

SCALE, TABLE = 2.0, {"scale": 2.0}


class Settings:
    scale = 2.0


def scale_of_helper():
    return SCALE


STATE = {
    "global": (lambda: SCALE, lambda patch: patch.setitem(globals(), "SCALE", 3.0)),
    "helper": (scale_of_helper, lambda patch: patch.setitem(globals(), "SCALE", 3.0)),
    "item": (lambda: TABLE["scale"], lambda patch: patch.setitem(TABLE, "scale", 3.0)),
    "class": (lambda: Settings.scale, lambda patch: patch.setattr(Settings, "scale", 3.0)),
    "environment": (
        lambda: float(os.environ.get("A_SCALE", "2")),
        lambda patch: patch.setenv("A_SCALE", "3"),
    ),
}


@pytest.mark.parametrize("name", STATE)
def test_a_change_is_seen(name, monkeypatch):
    read, change = STATE[name]
    fast, x = xp_compile(lambda x: x * read(), strict=True), jnp.ones(2)
    fast(x)
    assert assert_served(fast, x)[0] == 2
    change(monkeypatch)
    assert fast(x)[0] == 3
    assert_served(fast, x)


def test_what_a_function_among_the_arguments_captures():
    settings, x = SimpleNamespace(factors=[2.0]), jnp.ones(2)

    def scaled(x):
        return x * settings.factors[0]

    fast = xp_compile(lambda f, x: f(x), strict=True)
    for settings.factors[0] in (2.0, 3.0):
        assert fast(scaled, x)[0] == settings.factors[0]


def test_a_patched_function_of_a_library():
    fast, x = xp_compile(lambda x: scipy.special.softmax(x), strict=True), jnp.ones(2)
    fast(x)
    with mock.patch("scipy.special.softmax", jnp.zeros_like):
        assert not fast(x).any()
    assert fast(x).all()


@pytest.mark.parametrize("effect", ["print", "append", "warn"])
def test_an_effect_happens_once_a_call(effect, capsys):
    seen = []
    act = {"print": lambda: print("a"), "append": lambda: seen.append(0)}.get(
        effect, lambda: warnings.warn("a", stacklevel=1)
    )
    fast = xp_compile(lambda x: (act(), x * 2)[1])
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(3):
            fast(jnp.ones(2))
    categories = [x.category for x in caught]
    assert categories.count(FallbackWarning) == 1
    assert len(seen) + capsys.readouterr().out.count("a") + categories.count(UserWarning) == 3


def test_an_except_clause_does_not_catch_the_tracers_error():
    def first(x):
        try:
            return x * len(x.tolist())
        except Exception:
            return x * 0

    assert assert_as_plain(xp_compile(first), jnp.ones(2))[0] == 2


def test_a_sum_is_divided_and_not_multiplied_by_a_reciprocal():
    fast = xp_compile(lambda x, xp: x - xp.sum(x) / x.shape[0], strict=True)
    assert not any(fast(jnp.ones(n)).any() for n in (41, 49))


def test_one_array_given_twice():
    fast = xp_compile(lambda a, b, xp: xp.zeros_like(a) if a is b else a + b, strict=True)
    x, y = jnp.ones(1), jnp.ones(1)
    assert [float(fast(*pair)[0]) for pair in [(x, y), (x, x), (y, x), (y, y)]] == [2, 0, 2, 0]


@pytest.mark.filterwarnings("ignore::xpcompile.FallbackWarning")
def test_a_ref_is_not_written_after_the_function_has_raised():
    def add(x, total, *, xp):
        if xp.any(x < 0):
            raise ValueError("negative")
        jax.ref.addupdate(total, (), xp.sum(x))

    fast, total = xp_compile(add), jax.new_ref(jnp.zeros(()))
    fast(jnp.ones(3), total)
    with pytest.raises(ValueError, match="negative"):
        fast(-jnp.ones(3), total)
    assert total[...] == 3


def test_the_functions_own_exception_comes_before_debug_nans():
    def root(x, *, xp):
        if xp.any(x < 0):
            raise ValueError("negative")
        return xp.sqrt(x)

    fast = xp_compile(root)
    fast(jnp.ones(3))
    with jax.debug_nans(True), pytest.raises(ValueError, match="negative"):
        fast(-jnp.ones(3))
    assert stats(fast).compiles == 1


def test_results_lie_on_the_devices_of_their_arguments():
    source = """
        import jax, jax.numpy as jnp, xpcompile

        pair, x = xpcompile.xp_compile(lambda a, b: (a * 2, b * 3)), jnp.ones(3)
        pair(x, x + 1)
        placed = [jax.device_put(x, device) for device in jax.devices()]
        assert [y.device for y in pair(*placed)] == jax.devices()
        zeros = xpcompile.xp_compile(lambda x, xp: xp.zeros_like(x), strict=True)
        print(*(zeros(y).device.id for y in placed))
    """
    flags = "--xla_force_host_platform_device_count=2"
    assert run_python(source, XLA_FLAGS=flags, JAX_PLATFORMS="cpu").stdout == "0 1\n"


def test_a_captured_tracer_of_the_users():
    seen, box = [], SimpleNamespace()

    @xp_compile(strict=True)
    def scaled(x):
        jax.debug.callback(seen.append, 1)
        return x * box.weight

    def loss(weight):
        box.weight = weight
        return scaled(jnp.asarray(3.0))

    assert jax.grad(loss)(2.0) == 3
    jax.effects_barrier()
    assert (seen, stats(scaled).compiles) == ([1], 0)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_numpy_argument_that_is_changed_between_calls(dtype):
    fast, w = xp_compile(lambda x, w: x * w, strict=True), np.ones(20, dtype)
    with jax.enable_x64(False):
        for w[0] in (1, 5):
            assert assert_served(fast, jnp.ones(20), w)[0] == w[0]


def test_a_captured_numpy_array_that_jax_has_converted():
    w = np.ones(3)
    fast = xp_compile(lambda x: x * w)
    with jax.enable_x64(False):
        assert_served(fast, jnp.ones(3))
        w[0] = 5
        with pytest.warns(FallbackWarning, match="changed in place"):
            assert fast(jnp.ones(3))[0] == 5


def test_no_tracer_gets_into_a_cache():
    table = functools.cache(lambda n: jnp.arange(n) * 2.0)
    fast, x = xp_compile(lambda x: x * table(3), strict=True), jnp.ones(3)
    assert_same(fast(x), 2 * jnp.arange(3.0))
    assert_served(fast, x)


def test_the_offset_of_seeds():
    fast = xp_compile(lambda x: x + jax.random.normal(jax.random.key(0)), strict=True)
    assert_served(fast, jnp.zeros(()))
    jax.config.update("jax_random_seed_offset", 1)
    try:
        assert_served(fast, jnp.zeros(()))
    finally:
        jax.config.update("jax_random_seed_offset", 0)


def test_a_number_is_known_to_change_for_a_new_shape():
    fast = xp_compile(lambda x, s: x * s, strict=True)
    for n in (2, 3, 4):
        for s in (1.5, 2.5, 3.5):
            assert_served(fast, jnp.ones(n), s * n)
    assert stats(fast).compiles == 4


def test_an_array_as_text():
    with pytest.warns(FallbackWarning, match="into text"):
        assert xp_compile(lambda x: str(x))(jnp.ones(1, int)) == "[1]"


def test_no_copy_of_an_argument_is_finalized():
    class Handle:
        closed = 0

        def __del__(self):
            Handle.closed += 1

    handle = Handle()
    handle.weights = jnp.ones(2)
    assert_served(xp_compile(lambda h, x: h.weights * x, strict=True), handle, jnp.ones(2))
    gc.collect()
    assert Handle.closed == 0
