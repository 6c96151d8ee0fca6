"""On JAX, what callbacks change stops being guarded, and all else stays guarded."""

import collections
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest
from support import assert_same, assert_served

from xpcompile import FallbackWarning, callback, stats, xp_compile


class Model:
    def __init__(self):
        self.rate = 2.0

    def note(self, x):
        self.last = x

    def step(self, x):
        callback(self.note, x)
        return x * self.rate


def test_a_new_attribute_leaves_the_others_guarded():
    fast, model, x = xp_compile(Model.step, strict=True), Model(), jnp.ones(2)
    for _ in range(3):
        fast(model, x)
    assert_served(fast, model, x)
    model.rate = 3.0
    assert_same(fast(model, x), 3 * x)


def test_a_window_of_values_needs_one_graph():
    window = collections.deque(map(jnp.asarray, range(5)), maxlen=5)
    fast = xp_compile(lambda x: (callback(window.append, x), x + 1)[1], strict=True)
    for value in range(7):
        fast(jnp.asarray(value))
    assert (list(map(int, window)), stats(fast).compiles) == ([2, 3, 4, 5, 6], 1)


def test_a_counter_that_the_function_reads():
    state = SimpleNamespace(count=0)

    def tick():
        state.count += 1

    fast = xp_compile(lambda x: (x + state.count, callback(tick))[0])
    with pytest.warns(FallbackWarning, match="state.count, which a callback changes"):
        assert [int(fast(jnp.asarray(0))) for _ in range(8)] == list(range(8))
    assert stats(fast).compiles == 3


def test_under_grad_a_callback_changes_the_real_object():
    model, fast = Model(), xp_compile(Model.step)

    def loss(rate):
        model.rate = rate
        return fast(model, jnp.asarray(5.0))

    assert (jax.grad(loss)(2.0), model.last) == (5, 5)


def test_once_before_a_loop_that_the_users_jit_needs_rewritten():
    seen = []

    @xp_compile
    def halve(x):
        callback(seen.append, x)
        while x > 1:
            x = x / 2
        return x

    assert jax.jit(halve)(jnp.asarray(8.0)) == 1
    jax.effects_barrier()
    assert seen == [8]
