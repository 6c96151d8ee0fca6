"""On JAX, the objects that go into a call and come out of it behave as when plain."""

import collections

import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_same

from xpcompile import FallbackWarning, xp_compile


class Unit:
    pass


DEGREE = Unit()
FACTORS = {DEGREE: 5.0}


class Slotted:
    __slots__ = ("k",)

    def __init__(self, k):
        self.k = k


class Layers(list):
    pass


class Dotted(dict):
    def __init__(self, **values):
        super().__init__(**values)
        self.__dict__ = self


def test_an_argument_that_is_also_a_global():
    fast, x = xp_compile(lambda x, unit: x * FACTORS.get(unit, 1.0), strict=True), jnp.ones(2)
    assert [float(fast(x, unit)[0]) for unit in (Unit(), DEGREE, Unit())] == [1, 5, 1]


@pytest.mark.parametrize(
    "settings",
    [Slotted(2.0), Dotted(k=2.0), type("Class", (), {"k": 2.0}), np.polynomial.Polynomial([1])],
    ids=lambda x: type(x).__name__,
)
def test_an_attribute_that_changes(settings):
    fast, x = xp_compile(lambda x, s: x * s.k, strict=True), jnp.ones(2)
    for settings.k in (2.0, 5.0, 7.0):
        assert_same(fast(x, settings), x * settings.k)


@pytest.mark.parametrize("kind", [collections.deque, Layers, set, dict.fromkeys])
def test_items_that_change(kind):
    fast, x = xp_compile(lambda x, items: x * sum(items), strict=True), jnp.arange(2)
    for items in ([1, 2], [1.0, 2.0], [7.0]):
        assert_same(fast(x, kind(items)), x * sum(items))


def test_the_order_of_a_defaultdict():
    fast = xp_compile(lambda x, table: x * next(iter(table.values())), strict=True)
    assert fast(jnp.ones(()), collections.defaultdict(float, b=1.0, a=2.0)) == 1


def test_arguments_that_the_call_changes():
    noisy, rng = xp_compile(lambda x, r: x + r.normal()), np.random.default_rng(0)
    noting, seen = xp_compile(lambda x, s: (s.add(len(s)), x)), set()
    with pytest.warns(FallbackWarning, match="draws random numbers|changes s, a side effect"):
        draws = [float(noisy(jnp.zeros(()), rng)) for _ in range(2)]
        noting(jnp.ones(1), seen)
    assert draws == pytest.approx(np.random.default_rng(0).normal(size=2)) and seen == {0}


def test_no_tracer_gets_out():
    x = jnp.ones(2)
    slotted, queue = xp_compile(
        lambda x: (Slotted(x * 2), collections.deque([x * 2])), strict=True
    )(x)
    with pytest.warns(FallbackWarning, match="cannot be rebuilt"):
        values = xp_compile(lambda x: {"a": x * 2}.values())(x)
    assert_same([slotted.k, *queue, *values], [x * 2] * 3)
