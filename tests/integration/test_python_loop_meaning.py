"""Corners of Python beside a loop on the data. Compiled or not, each gives the plain answer."""

import contextlib
import dataclasses
import operator

import numpy as np
import pytest
from support import plain

from xpcompile import stats

CASES = []


def case(fn):
    CASES.append(fn)
    return fn


def halve(x):
    k = 0
    while x[0] > 1:
        x, k = x / 2, k + 1
    return x * 1, k


def last(x):
    p = None
    while x[0] > 1:
        p = x = x / 2
    return p


@case
def except_catches_speculation(x):
    x, k = halve(x)
    options = {}
    try:
        if k > 2:
            x = x * options["scale"]
    except KeyError:
        x = x * 0
    return x


@case
def suppress_catches_speculation(x):
    x, k = halve(x)
    y = 0
    with contextlib.suppress(KeyError):
        if k > 2:
            y = {}["a"]
        y = 1
    return y


@case
def either_in_match(x):
    p = last(x)
    match p:
        case None:
            return 0
    return 1


@case
def data_dependent_bool_in_match(x):
    k = halve(x)[1]
    match k > 2:
        case True:
            return 0
        case False:
            return 1
    return 2


@case
def either_in_finally(x):
    p = None
    try:
        while x[0] > 1:
            p = x = x / 2
    finally:
        ran = p is not None
    return ran


@dataclasses.dataclass
class Result:
    best: object

    @property
    def found(self):
        return self.best is not None


@case
def either_in_property(x):
    return Result(last(x)).found


@case
def either_in_generator(x):
    p = last(x)

    def answers():
        yield p is None

    return list(answers())


@dataclasses.dataclass(slots=True)
class Slots:
    n: int = 0


@case
def slots_in_branch(x):
    s = Slots()
    if halve(x)[1] > 2:
        s.n = 5
    return s.n


@case
def slots_in_loop(x):
    s = Slots()
    while x[0] > 1:
        x = x / 2
        s.n += 1
    return s.n


@case
def bytearray_in_loop(x):
    b = bytearray(1)
    while x[0] > 1:
        x = x / 2
        b[0] += 1
    return b[0]


@case
def iterator_consumed_in_branch(x):
    it, s = iter([1, 2, 3]), 0
    if halve(x)[1] > 2:
        s = sum(it)
    return s, list(it)


@case
def division_by_reciprocal(x):
    k = halve(x)[1]
    return int(k * 49 / 49), (k - 1) / 10 <= 0.3


@case
def subnormal_python_float(x):
    e, n = 1.0, 0
    while e > 0 and x[0] > 0:
        e, n = e / 2, n + 1
    return n


@case
def negative_integer_power(x, *, xp):
    return xp.asarray([1, 3]) ** (halve(x)[1] - 1)


@case
def shared_empty_list(x):
    if halve(x)[1] > 2:
        a, b = [], []
    else:
        a = b = []
    a.append(1)
    return len(b)


@case
def iadd_on_either_item(x):
    x, k = halve(x)
    a = x * 1
    items = [a if k < 2 else 0.0]
    items[0] += 1
    return a


@case
def setattr_on_either(x):
    a, b = Result(1), Result(2)
    items = [a if halve(x)[1] > 2 else b]
    items[0].best = 7
    return a.best, b.best


@case
def call_changes_a_rebuilt_list(x):
    items = [last(x)]
    operator.iadd(items, [1])
    return len(items)


@case
def walrus_in_chain(x):
    k, y = halve(x)[1], 0
    if 0 < k < (y := 3):
        pass
    return y


@case
def walrus_in_comprehension(x):
    k, v = halve(x)[1], 10
    return [(_kept := v) if k > 2 else 0 for v in (1, 2)], v


@case
def either_deep_in_the_result(x):
    return {"a": {"b": {"c": {"d": [halve(x)[1] > 2 or None]}}}}


#: Which of the last three calls a graph serves. Any case that is not here has to run plain.
SERVED = {
    "division_by_reciprocal": {"torch": "+++", "numpy": "+++", "jax": "+++"},
    "either_deep_in_the_result": {"torch": "+++", "numpy": "+++", "jax": "+++"},
    "iadd_on_either_item": {"torch": "+++", "numpy": "+++", "jax": "+++"},
    "negative_integer_power": {"torch": "+-+", "numpy": "+-+", "jax": "+-+"},
    "slots_in_branch": {"torch": "+++", "numpy": "+++", "jax": "+++"},
    "slots_in_loop": {"torch": "+++", "numpy": "+++", "jax": "+++"},
    "subnormal_python_float": {"torch": "+++", "numpy": "+++"},
    "walrus_in_chain": {"torch": "+--", "numpy": "+--"},
    "walrus_in_comprehension": {"torch": "+--", "numpy": "+--"},
}


def outcome(fn, *args):
    try:
        result = fn(*args)
    except Exception as error:
        return type(error)
    return np.asarray(result).round(9).tolist() if hasattr(result, "shape") else result


@pytest.mark.filterwarnings("ignore::xpcompile.FallbackWarning")
@pytest.mark.parametrize("library", ["torch", "numpy", "jax"], indirect=True)
@pytest.mark.parametrize("fn", CASES)
def test_same_answer_on_a_path_that_warm_up_has_not_taken(library, fn):
    fast, served = library.compile(fn, strict=False), []
    for first in (9.0, 9.0, 9.0, 9.0, 0.5, 3.0):
        x = library.array([first, 1.0, 2.0])
        before = stats(fast).compiled_calls
        assert outcome(fast, x) == outcome(plain, fast, x), first
        served.append(stats(fast).compiled_calls > before)
    expected = SERVED.get(fn.__name__, {}).get(library.name, "---")
    assert "".join("+" if x else "-" for x in served[-3:]) == expected
