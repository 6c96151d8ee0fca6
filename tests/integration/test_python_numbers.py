"""Python's own numbers keep their meaning where a graph computes with them."""

import enum
import math

import jax.numpy as jnp
import pytest
import torch
from support import assert_as_plain, assert_served, auto, plain, rand, served, warm_in_background

from xpcompile import wait, xp_compile

pytestmark = pytest.mark.usefixtures("untimed")


class Order(enum.IntEnum):
    LINEAR = 1


class Heading(float):
    def __radd__(self, other):
        return (float(other) + float(self)) % 360


NORTH_WEST = Heading(315)


def test_a_changing_integer_beside_an_enum():
    fast = auto(lambda x, order: x * (order if order > Order.LINEAR else 1))
    for order in range(2, 10):
        assert_as_plain(fast, rand(3), order)
        wait(300)
    for _ in range(2):
        warm_in_background(fast, rand(3), 99)
    assert_served(fast, rand(3), 99)
    assert_as_plain(fast, rand(3), 0)


def test_a_subclass_of_float_keeps_its_arithmetic():
    fast = auto(lambda x, turn: x * (turn + NORTH_WEST))
    for turn in (0.5, 1.0, 1.5, 2.0, 2.5, 3.0, 90.0):
        assert assert_as_plain(fast, torch.ones(1), turn) == (turn + 315) % 360
        wait(300)


def halved(x, xp):
    steps = 0
    while xp.sum(x) > 3:
        x, steps = x / 2, steps + 1
    return x, steps


@pytest.mark.parametrize(
    "use",
    [lambda v: sum(bool(y > 1) for y in [v]), lambda v: math.atan2(-float(v) % 1.0, -1.0)],
    ids=["sum of one boolean", "sign of a zero remainder"],
)
def test_a_number_from_a_loop_on_jax(use):
    fast = xp_compile(lambda x, xp: use(halved(x, xp)[0][0]), strict=True)
    fast(jnp.array([8.0, 4.0]))
    assert_served(fast, jnp.array([8.0, 4.0]))


def test_a_negative_exponent_in_place_on_jax():
    def power(x, y, *, xp):
        y **= 1 - halved(x, xp)[1]
        return y

    with pytest.raises(TypeError, match="negative powers"):
        xp_compile(power)(jnp.array([8.0, 4.0]), jnp.array([2, 3]))


def test_max_gives_the_gradient_to_the_first_of_equals():
    fast = served(
        lambda x, xp: max(halved(x * 1.5, xp)[0]), torch.tensor([8.0, 4]).requires_grad_()
    )
    x = torch.tensor([4.0, 4.0], requires_grad=True)
    (actual,), (expected,) = (
        torch.autograd.grad(y, x) for y in (assert_served(fast, x), plain(fast, x))
    )
    assert actual.tolist() == expected.tolist() == [0.375, 0]
