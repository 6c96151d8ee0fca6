"""Where a loop or branch cannot keep Python's meaning, the call stays right and says why."""

import itertools
import linecache
import logging
import operator
import os
import random
import warnings

import numpy as np
import pytest
import torch
from programs import in_notebook
from support import assert_same, assert_served, plain, warm

import xpcompile
from xpcompile import FallbackWarning

everywhere = pytest.mark.parametrize("library", ["torch", "numpy", "jax"], indirect=True)
with_mutable_arrays = pytest.mark.parametrize("library", ["torch", "numpy"], indirect=True)


def messages(library, fn):
    """The warnings of some calls, each of which has to equal the plain one."""
    fast = library.compile(fn, strict=False)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", FallbackWarning)
        for scale in (9.0, 3.0, 40.0, 5.0, 0.5):
            mine, theirs = (library.array([scale, 1.0]) for _ in range(2))
            assert_same(fast(mine), plain(fast, theirs))
            assert_same(mine, theirs)
    return [str(warning.message) for warning in caught]


def check_refused(library, fn, cause, line):
    (message,) = messages(library, fn)
    assert cause in message
    assert f"{__file__}:" in message
    assert message.splitlines()[1].endswith(line)


def growing_list(x):
    history = []
    while x[0] > 1:
        x = x / 2
        history.append(x)
    return len(history)


def growing_shape(x, *, xp):
    while x[0] > 1:
        x = xp.concat([x / 2, x[:1]])
    return x * 1


def slice_by_counter(x):
    total, k = x * 0, 0
    while x[0] > 1:
        x, k = x / 2, k + 1
        total = total + x[:k].sum()
    return total


def shared_iterator(x):
    factors = iter([2, 3, 4, 5, 6, 7])
    while x[0] > 1:
        x = x / next(factors)
    return next(factors)


def new_function(x):
    scale = abs
    while x[0] > 1:
        x = scale(x) / 2
        scale = lambda v: v * 0.9  # noqa: E731
    return scale(x)


@everywhere
@pytest.mark.parametrize(
    ("fn", "cause", "line"),
    [
        (growing_list, "the list in history", "history.append(x)"),
        (growing_shape, "x changes from step to step in shape", "x[:1]])"),
        (slice_by_counter, "", "total = total + x[:k].sum()"),
        (shared_iterator, "the iterator factors", "x = x / next(factors)"),
        (new_function, "scale gets a new object", "# noqa: E731"),
    ],
)
def test_loops_that_cannot_be_traced(library, fn, cause, line):
    check_refused(library, fn, cause, line)


@everywhere
@pytest.mark.parametrize("quality", ["dtype", "shape"])
def test_branches_that_differ(library, quality):
    def fn(x, *, xp):
        total = x * 0
        while x[0] > 1:
            x = x / 2
            if x[0] > 2:
                total, part = total + 1, x
            else:
                part = x > 0 if quality == "dtype" else x[:1]
            total = total + part
        return total

    check_refused(library, fn, f"two branches give part a different {quality}", "else x[:1]")


@with_mutable_arrays
def test_without_a_loop_such_branches_get_a_graph_each(library):
    fast = library.compile(lambda x: x * 1 if x[0] > 0 else x[:1] * 1)
    for sign in (1.0, -1.0):
        warm(fast, library.array([sign, 2.0]))
        assert_served(fast, library.array([3 * sign, 4.0]))
    report = str(xpcompile.explain(fast, library.array([1.0, 2.0])))
    assert "Each needs a graph: two branches give its value a different shape" in report


@with_mutable_arrays
def test_an_argument_that_a_branch_returns_stays_itself(library):
    fast = library.compile(lambda x: x if x[0] > 0 else -x)
    warm(fast, library.array([1.0]))
    x = library.array([2.0])
    assert assert_served(fast, x) is x


def two_names(x):
    y = z = x * 1
    while y[0] > 1:
        y -= 1
    return z


def previous_is_the_same(x):
    y, previous = x * 1, x * 2
    total = x * 0
    while y[0] > 1:
        y /= 2
        total, previous = y + previous, y
    return total


def a_view(x):
    y = x * 1
    first = y[:1]
    while y[0] > 1:
        y -= 1
    return first


def merged_then_changed(x):
    y, z = x * 1, x * 2
    while y[0] > 4:
        y = z = y / 2
    z -= 1
    return y


def the_argument(x):
    while x[0] > 1:
        x -= 1
    return x


@with_mutable_arrays
@pytest.mark.parametrize(
    ("fn", "cause", "line"),
    [
        (previous_is_the_same, "it changes y in place", "y /= 2"),
        (merged_then_changed, "it changes z in place, and y may be", "z -= 1"),
    ],
)
def test_changes_in_place_that_another_name_would_see(library, fn, cause, line):
    check_refused(library, fn, cause, line)


@with_mutable_arrays
@pytest.mark.parametrize("fn", [two_names, a_view, the_argument])
def test_an_array_that_is_only_updated_may_have_other_names(library, fn):
    if fn is the_argument and library.name == "torch":
        return check_refused(library, fn, "it changes x", "")
    fast = library.compile(fn)
    for first in (9.0, 8.0, 7.0, 0.5, 30.5):
        given, copy = library.array([first, 2.0]), library.array([first, 2.0])
        assert_same((fast(given), given), (fn(copy), copy))
    assert xpcompile.stats(fast).compiled_calls == 3


@pytest.mark.parametrize("library", ["jax"], indirect=True)
def test_immutable_arrays_may_have_two_names(library):
    assert messages(library, two_names) == messages(library, the_argument) == []


class Effects:
    def __init__(self):
        self.count, self.seen = 0, []

    def in_loop(self, x):
        while x[0] > 1:
            x = x / 2
            self.count += 1
        return x * 1

    def after_loop(self, x):
        while x[0] > 1:
            x = x / 2
        self.seen.append(1)
        return x * 1


@everywhere
def test_effects_happen_as_often_as_in_the_plain_call(library):
    effects = Effects()
    for method in (effects.in_loop, effects.after_loop):
        fast = library.compile(method, strict=False)
        with pytest.warns(FallbackWarning, match="it changes"):
            assert [float(fast(library.array([8.0]))[0]) for _ in range(4)] == [1] * 4
    assert (effects.count, effects.seen) == (12, [1] * 4)


@everywhere
@pytest.mark.parametrize(
    "effect",
    [print, logging.getLogger("tests").error, lambda text: random.random()],
    ids=["print", "log", "random"],
)
def test_an_effect_in_a_branch_that_is_not_taken_does_not_happen(library, effect, capsys, caplog):
    def fn(x):
        while x[0] > 1:
            x = x / 2
            if x[1] < 0:
                effect("negative")
        return x * 1

    state = random.getstate()
    assert len(messages(library, fn)) == 1
    assert (capsys.readouterr().out, random.getstate()) == ("", state)
    assert "negative" not in caplog.messages


@pytest.mark.parametrize("library", ["torch"], indirect=True)
def test_draws_before_a_loop_are_the_plain_calls(library):
    def fn(x):
        x = x + torch.rand(2, dtype=x.dtype)
        while x[0] > 1:
            x = x / 2
        return x

    def series(f):
        torch.manual_seed(1)
        return [f(library.array([9.0, 1.0])) for _ in range(5)]

    assert_same(series(library.compile(fn, strict=False)), series(fn))


@everywhere
@pytest.mark.parametrize(
    "change",
    [
        lambda: torch.set_grad_enabled(False),
        lambda: np.set_printoptions(precision=3),
        lambda: operator.setitem(os.environ, "XPCOMPILE_TEST", "1"),
    ],
    ids=["grad mode", "print options", "environment"],
)
def test_a_branch_that_is_not_taken_changes_no_setting(library, change):
    def fn(x):
        while x[0] > 1:
            x = x / 2
            if x[1] < 0:
                change()
        return x * 1

    with torch.enable_grad(), np.printoptions(precision=8):
        assert len(messages(library, fn)) == 1
        assert (torch.is_grad_enabled(), np.get_printoptions()["precision"]) == (True, 8)
    assert os.environ.pop("XPCOMPILE_TEST", None) is None


@with_mutable_arrays
@pytest.mark.parametrize("make", [itertools.count, lambda: (k for k in range(99))])
def test_a_retrace_advances_no_iterator_of_the_callers(library, make):
    numbers = make()

    def fn(x):
        k = next(numbers)
        while x[0] > 1:
            x = x / 2
        return x * k

    fast = library.compile(fn, strict=False)
    with pytest.warns(FallbackWarning):
        assert [float(fast(library.array([4.0]))[0]) for _ in range(4)] == [0, 1, 2, 3]


HALVING = "def fn(x):\n    while x[0] > 1:\n        x = x / 2\n    return x * 1\n"


@everywhere
@pytest.mark.parametrize("source", ["", HALVING.replace("/ 2", "/ 3"), HALVING.replace(">", "<")])
def test_source_that_is_missing_or_has_been_edited(library, source):
    fn = in_notebook(HALVING, f"cell {hash(source)}")["fn"]
    filename = fn.__code__.co_filename
    linecache.cache[filename] = len(source), None, source.splitlines(True), filename
    (message,) = messages(library, fn)
    assert "fn has no source to read" in message


def test_a_test_that_tells_proxies_from_numpy_arrays(counter):
    def fn(x):
        while x[0] > 1:
            x = x / 2
            if hasattr(x, "__array_interface__"):
                x = np.minimum(x, 1e6)
        return x * 1

    with pytest.raises(xpcompile.CompileError, match=r"(?s)another branch.*if hasattr"):
        warm(counter.compile(fn, numpy="torch"), np.asarray([9.0]))


def test_explain_shows_the_users_line():
    report = str(xpcompile.explain(growing_list, torch.tensor([9.0])))
    assert "the list in history" in report
    assert report.count(__file__) == 1
    assert "history.append(x)" in report
