"""The answers about bytecode are the same on each version of Python."""

import pytest

from xpcompile._core.util import bytecode


def handling(x):
    try:
        x = x + 1
    except TypeError:
        x = 0
    x = x * 2
    if x > 3:
        x = x * x - x / 2 + abs(x)
    return x


def entering(x, lock):
    with lock, x:
        x = x + 1
    if x > 3:
        x = x * x - x / 2 + abs(x)
    return x


def retrying(x):
    while True:
        try:
            return 1 / x
        except ZeroDivisionError:
            x = x + 1


@pytest.mark.parametrize(("fn", "loops"), [(handling, False), (entering, False), (retrying, True)])
def test_the_way_out_of_a_handler_is_no_loop(fn, loops):
    assert bool(bytecode.lines_in_conditional_loops(fn.__code__)) is loops
    assert bytecode.has_while_or_range(fn.__code__) is loops
