"""A loop or branch may assign the fields of the objects that the call has made."""

import dataclasses
import functools
from collections import OrderedDict, defaultdict
from types import SimpleNamespace

import pytest
from support import assert_as_plain, assert_same, assert_served, plain

from xpcompile import FallbackWarning, stats


class Plain:
    def __init__(self, **fields):
        vars(self).update(fields)


@dataclasses.dataclass(slots=True)
class Slotted:
    x: object
    steps: int
    status: str


class Solver:
    def __init__(self, x):
        self.x, self.steps, self.total, self.size = x, 0, 0, len(x)

    @property
    def error(self):
        return abs(self.x).max()

    def step(self):
        self.x = self.x / 2
        self.steps += 1
        self.total += self.x.sum()


def check(library, fn):
    """One graph serves loops of 1 to 9 iterations, and one that is not entered is right too."""
    fast = library.compile(fn)
    for scale in (9.0, 3.0, 5.0):
        fast(library.array([scale, 1.0]))
    for scale in (1.5, 300.0, 7.0):
        assert_served(fast, library.array([scale, 0.5]))
    assert library.counter is None or len(library.counter.graphs) == 1
    assert_as_plain(fast, library.array([0.5, 0.25]))


@pytest.mark.parametrize("kind", [Plain, SimpleNamespace, Slotted])
def test_attributes(library, kind):
    def fn(x):
        state = kind(x=x * 1, steps=0, status="running")
        for _ in range(7):
            if state.x[0] < 1:
                state.status = "converged"
                break
            state.x, state.steps = state.x / 2, state.steps + 1
        return state.x * 1, state.steps, state.status

    check(library, fn)


@pytest.mark.parametrize("kind", [dict, OrderedDict])
def test_items_under_two_names(library, kind):
    def fn(x):
        state = kind(x=x * 1, counts={"even": 0, "odd": 0.0})
        counts, k = state["counts"], 0
        while state["x"][0] > 1:
            state["x"] /= 2
            if k % 2:
                counts["odd"] += state["x"].sum()
            else:
                counts["even"] += 1
            k += 1
        return state

    check(library, fn)


def test_methods_and_properties(library):
    def fn(x, *, xp):
        solver = Solver(x * 1)
        while solver.error > 1:
            solver.step()
        return solver.x + xp.ones(solver.size), solver.steps, solver.total

    check(library, fn)


def test_a_variable_of_a_closure(library):
    def counted(fn):
        calls = 0

        def wrapper(x):
            nonlocal calls
            calls += 1
            return fn(x)

        return wrapper, lambda: calls

    def fn(x):
        halve, calls = counted(lambda x: x / 2)
        x = x * 1
        while x[0] > 1:
            x = halve(x)
        return x * 1, calls()

    check(library, fn)


def test_a_field_that_the_first_iteration_adds(library):
    def fn(x):
        info = {}
        while x[0] > 1:
            x = x / 2
            info["last"] = x[1] * 1
        return info

    check(library, fn)


def test_an_object_from_the_first_iteration_with_two_holders(library):
    def fn(x):
        box, own = SimpleNamespace(counts=None), None
        while x[0] > 1:
            if own is None:
                own = box.counts = {"steps": 0}
            own["steps"] += 1
            x = x / 2
        return box.counts

    check_refused(library, fn, "shares a container")


def check_refused(library, fn, cause):
    fast = library.compile(fn, strict=False)
    with pytest.warns(FallbackWarning, match=cause):
        for scale in (9.0, 3.0, 400.0, 5.0, 0.5):
            x = library.array([scale, 1.0])
            assert_same(fast(x), plain(fast, x))


def adds_on_exit(x):
    info = {}
    for k in range(7):
        x = x / 2
        if x[0] < 1:
            info["steps"] = k
            break
    return info


def deletes(x):
    info = {"fresh": True}
    while x[0] > 1:
        x = x / 2
        info.pop("fresh", None)
    return info


class Tracker:
    best = property(lambda self: -1 if self.found is None else 1)

    def __init__(self):
        self.found = None


def read_by_a_property(x):
    tracker = Tracker()
    for _ in range(7):
        x = x / 2
        if x[0] < 1:
            tracker.found = x
            break
    return tracker.best


@pytest.mark.parametrize(
    ("fn", "cause"),
    [
        (adds_on_exit, "which fields info has"),
        (deletes, "it changes info"),
        (read_by_a_property, "tracker.found"),
    ],
)
def test_what_cannot_be_merged(library, fn, cause):
    check_refused(library, fn, cause)


def test_an_older_object_is_never_written_to_in_vain(library):
    class Watched(dict):
        writes = ()

        def __setitem__(self, key, value):
            Watched.writes += (value,)
            super().__setitem__(key, value)

    older = Watched(steps=0)

    def fn(x):
        holder = {"log": older}
        if x[0] > 100:
            holder["log"]["steps"] = 1
        return x * 2

    fast = library.compile(fn, strict=False)
    for _ in range(4):
        assert_as_plain(fast, library.array([3.0, 1.0]))
    assert (older, Watched.writes) == ({"steps": 0}, ())


def keeps_a_method(x):
    if x[0] > 4:
        box = {"v": 1}
        get = box.get
    else:
        box = {"v": 2}
        get = box.get
    if x[0] > 100:
        box["v"] = 9
    return x * get("v")


def compares_tuples(x):
    if x[0] > 4:
        a = b = (x * 2,)
    else:
        a, b = (x * 2,), (x * 3,)
    return x * (a is b)


class Peeking:
    found = None

    @functools.cached_property
    def is_empty(self):
        return self.found is None

    def __eq__(self, other):
        return self.is_empty == other.is_empty

    __hash__ = None


class Asking:
    def __rmatmul__(self, other):
        return other.found is None


def read_by(read, kind):
    def fn(x):
        state = kind()
        state.found = None
        if x[0] > 4:
            state.found = x * 2
        return x * read(state)

    return fn


def assigns(name, new):
    def fn(x):
        state = Plain(v=1)
        if x[0] > 4:
            if name == "__class__":
                state.__class__ = new
            else:
                state.__dict__ = dict(new)
        return x * state.v * (type(state) is Plain)

    return fn


def changes_a_factory(x):
    counts = defaultdict(int)
    if x[0] > 4:
        counts.default_factory = lambda: 2
    return x * counts["v"]


@pytest.mark.filterwarnings("ignore::xpcompile.FallbackWarning")
@pytest.mark.parametrize(
    "fn",
    [
        *(keeps_a_method, compares_tuples, changes_a_factory),
        read_by(lambda state: state.is_empty, Peeking),
        read_by(lambda state: state == Peeking(), Peeking),
        read_by(lambda state: state @ Asking(), Plain),
        *(assigns("__class__", Asking), assigns("__dict__", {"v": 2})),
    ],
)
def test_what_a_merge_would_hide_is_as_plain(library, fn):
    fast = library.compile(fn, strict=False)
    for scale in (9.0, 8.0, 7.0, 6.0, 400.0, 0.5, 5.0):
        x = library.array([scale, 1.0])
        assert_same(fast(x), plain(fast, x))


def takes_options(x, **options):
    limit = options.pop("limit", 1.0)
    options.setdefault("divisor", 2.0)
    options.get("log", []).append(limit)
    while x[0] > limit:
        x = x / options["divisor"]
    return x * len(options)


def test_a_function_may_change_its_own_keywords(library):
    fast = library.compile(takes_options)
    for scale in (9.0, 80.0, 7.0, 60.0):
        fast(library.array([scale, 1.0]), limit=0.5)
    served = stats(fast).compiled_calls
    x = library.array([400.0, 1.0])
    assert_same(fast(x, limit=0.5), takes_options(x, limit=0.5))
    assert stats(fast).compiled_calls == served + 1


@pytest.mark.filterwarnings("ignore::xpcompile.FallbackWarning")
def test_a_list_among_the_keywords_is_still_the_callers(library):
    fast = library.compile(takes_options, strict=False)
    for scale in (9.0, 80.0, 7.0, 60.0, 400.0):
        fast(library.array([scale, 1.0]), log=(log := []))
        assert log == [1.0]
