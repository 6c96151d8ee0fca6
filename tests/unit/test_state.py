"""The walk over Python's state: what becomes a guard, and how a change is found."""

import functools
import random
import types

import numpy as np
import pytest

from xpcompile._core.ir.guards import first_failure
from xpcompile._core.state.compare import assert_same
from xpcompile._core.state.walk import PythonState
from xpcompile._core.util.errors import Failure

SOURCE = """
SCALE, UNUSED, TABLE, DATA = 2.0, 1, {"a": [0.0]}, np.zeros(2)

class Model:
    power = 2
    def run(self, x):
        return x ** self.power * self.weight

MODEL = Model()
MODEL.weight = 1

def helper(x, shift=1):
    return x * SCALE + shift

PARTIAL = functools.partial(helper, shift=3)

def fn(x):
    return MODEL.run(helper(x)) + PARTIAL(x) + TABLE["a"][0] + DATA
"""


@pytest.fixture
def script():
    scope = {"__name__": "__main__", "np": np, "functools": functools}
    exec(SOURCE, scope)
    return scope


def state_of(fn):
    state = PythonState()
    state.add_function(fn)
    return state


@pytest.mark.parametrize(
    ("change", "label"),
    [
        ("SCALE = 2", "SCALE"),
        ("del SCALE", "SCALE"),
        ("TABLE['a'][0] = -0.0", "TABLE['a'][0]"),
        ("TABLE['b'] = 1", "TABLE"),
        ("DATA[1] = 1", "DATA"),
        ("MODEL.weight = 2", "MODEL.weight"),
        ("MODEL.power = 3", "MODEL"),
        ("Model.power = 3", "Model.power"),
        ("helper.__defaults__ = (2,)", "shift"),
        ("PARTIAL.keywords['shift'] = 4", "PARTIAL['shift']"),
    ],
)
def test_a_change_fails_the_guard_that_names_it(script, change, label):
    guards = state_of(script["fn"]).guards()
    assert first_failure(guards) is None
    exec(change, script)
    assert first_failure(guards).label == label


@pytest.mark.parametrize("change", ["UNUSED = 2", "TABLE = {'a': [0.0]}", "DATA = np.zeros(2)"])
def test_what_makes_no_difference_fails_no_guard(script, change):
    guards = state_of(script["fn"]).guards()
    exec(change, script)
    assert first_failure(guards) is None


def test_changes_are_found():
    box = types.SimpleNamespace(n=0, seen=[1], data=np.zeros(2), rng=random.Random(0))
    state = state_of(lambda: box)
    assert state.changes() == []
    box.n, box.data[0], box.new = 1, 5.0, box.rng.random()
    box.seen.append(2)
    assert len(state.changes()) == 5


def test_an_iterator_cannot_be_guarded():
    batches = iter([1, 2])
    with pytest.raises(Failure, match="advance the iterator batches"):
        state_of(lambda: next(batches))


def test_an_object_that_a_result_has_twice_is_compared_in_both_places():
    shared = [1]
    with pytest.raises(AssertionError, match="the value 2"):
        assert_same(([1], [2]), (shared, shared), "the result")


def test_sets_are_compared_by_their_exact_members():
    assert_same({8, 0, 0.1 + 0.2}, {0, 8, 0.3}, "the result")
    with pytest.raises(AssertionError, match="the keys"):
        assert_same({1}, {2}, "the result")
