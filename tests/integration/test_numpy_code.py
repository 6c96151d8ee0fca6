"""NumPy code compiles as it is written: with ``np.``, with methods, and with changes in place."""

import copy
import functools
import gc
import sys
import threading
import types
import warnings

import array_api_compat
import numpy as np
import pytest
from numpy import asarray, zeros
from support import (
    Counter,
    assert_as_plain,
    assert_same,
    assert_serves_new_calls,
    plain_runs,
    run_python,
    served,
    slow,
    warm,
)

import xpcompile
from xpcompile import CompileError, FallbackWarning

NUMPY = np.lib.NumpyVersion(np.__version__)
RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.normal(size=shape)


def check(fn, make, backend="eager", calls=4):
    """Each call must give the plain result and leave the plain arguments. The last is served."""
    counter = Counter(backend)
    fast = counter.compile(fn, numpy="torch")
    for k in range(calls):
        args = make(k)
        copies, before = copy.deepcopy(args), plain_runs(fast)
        assert_same(fast(*args), fn(*copies))
        assert_same(args, copies)
    assert plain_runs(fast) == before and counter.runs
    assert "host_call" not in counter.graphs[-1].code
    return counter


def test_a_proxy_has_no_attribute_that_libraries_probe_for():
    check(lambda x: x * 2 if getattr(x, "_xp", None) is None else x, lambda k: (normal(4),))


def test_another_branch_that_starts_on_no_line(counter):
    def fn(x):
        try:
            if not object.__repr__(x).startswith("<numpy"):
                x = x * 1
        except TypeError:
            return x
        return x * 2 if x.ndim else x

    fast = counter.compile(fn, numpy="torch", strict=False)
    with pytest.warns(FallbackWarning, match="takes another branch"):
        assert_same(fast(np.ones(3)), np.full(3, 2.0))


def has_loop(counter):
    return "while_loop" in counter.graphs[-1].code


# What NumPy does not dispatch


class Model:
    """Its methods, operators and properties use names that are bound at import."""

    def __init__(self):
        self.weights = normal(4)

    @property
    def doubled(self):
        return 2 * asarray(self.weights)

    def __matmul__(self, x):
        out = zeros(len(x))
        out += asarray(x) * self.doubled
        return out if type(out) is np.ndarray else None


def with_namespace(x):
    xp = x.__array_namespace__()
    return xp.asarray(x) + xp.ones(4) * (xp is np)


def without_compat(x):
    xp = array_api_compat.array_namespace(x, use_compat=False)
    y = xp.zeros(4)
    y[1:] = xp.asarray(x)[:-1]
    return y


def filled(x):
    y = np.linspace(0, 1, 4)
    tail = y[2:]
    y[3] = x.sum()
    return tail * 2, y


def reshaped(x):
    y = x * 2
    y.shape = 2, 2
    return y


@pytest.mark.parametrize(
    "fn",
    [
        with_namespace,
        without_compat,
        filled,
        pytest.param(
            reshaped, marks=pytest.mark.skipif(NUMPY >= "2.5.0", reason="NumPy deprecates it")
        ),
        lambda x: np.array([x[1], -np.sin(x[0]), 1]),
        lambda x: list(map(np.asarray, (x * 2, 1.0))),
        lambda x: np.float32(x[0]) * x.astype(np.float32).copy() / x.size,
        lambda x: max(abs(x)) + sum(x) * any(x > -9),
        lambda x: np.mgrid[0:2, 0:4][1] * x,
        lambda x: x * isinstance(x[0], float) * np.isscalar(x.sum()) * (not np.iterable(x[0])),
    ],
)
def test_what_people_write(fn):
    check(fn, lambda k: [normal(4)])


def test_methods_are_reached():
    check(lambda model, x: model @ x, lambda k: [Model(), normal(4)])


def test_sizes_stay_dynamic_in_methods(counter):
    class Mean:
        def __call__(self, x):
            out = zeros(len(x))
            out[1:] = np.cumsum(x)[1:] / np.arange(2, x.size + 1)
            return out

    fast = counter.compile(lambda f, x, s: f(x) * np.exp(s), numpy="torch")
    assert_serves_new_calls(fast, lambda k: [Mean(), normal(5 + k), k / 9], counter)


def test_sizes_stay_dynamic_across_a_host_call(counter):
    fast = counter.compile(lambda x: np.i0(x * 2) + x, numpy="torch")
    assert_serves_new_calls(fast, lambda k: (normal(10 + k),), counter, 2)
    assert "host_call" in counter.graphs[-1].code


def test_a_hash_on_unsigned_integers():
    def mix(x):
        x = (x ^ (x >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
        return x % 1000, (x >> 11) / 2**53, x.astype(np.uint32) > 7

    check(mix, lambda k: [RNG.integers(2**64, size=9, dtype=np.uint64)], "inductor")


# Nothing is left behind


def test_no_name_is_rebound_and_other_threads_see_no_change():
    names, seen, stop = dict(vars(np)), set(), threading.Event()

    def watch():
        while not stop.is_set():
            seen.add((np.zeros is names["zeros"], asarray is names["asarray"], type(np.ones(1))))

    def fn(x):
        return functools.reduce(lambda y, _: np.asarray(y) + np.zeros(4), "x" * 50, x)

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        check(fn, lambda k: [normal(4)])
    finally:
        stop.set()
        thread.join()
    assert seen == {(True, True, np.ndarray)}
    assert type(np) is types.ModuleType and all(vars(np)[name] is x for name, x in names.items())


def test_a_failed_trace_restores_everything():
    fast = Counter().compile(lambda x: asarray(x).tobytes(), numpy="torch")
    with pytest.raises(CompileError, match="tobytes"):
        fast(normal(4))
    assert type(np) is types.ModuleType and (sys.getprofile(), sys.gettrace()) == (None, None)


def test_a_generator_that_is_left_suspended():
    def rows(x):
        while True:
            yield asarray(x) * 2

    check(lambda x: next(rows(x)), lambda k: [normal(4)])
    gc.collect()


def test_no_proxy_stays_in_a_library(tmp_path):
    folder = tmp_path / "site-packages"
    folder.mkdir()
    (folder / "keeper.py").write_text(
        "import functools, numpy as np\n"
        "LAST = {'x': 0}\n"
        "@functools.cache\n"
        "def window(n):\n"
        "    return np.ones(n)\n"
        "def smooth(x, n=4):\n"
        "    LAST['x'] = (x, np.zeros(2))\n"
        "    return x * window(n)[0]\n"
    )
    source = """
        import numpy as np, keeper, xpcompile
        def fn(x):
            return keeper.smooth(x) if x[0] > 0 else keeper.window(5)[:4] * x
        fast = xpcompile.xp_compile(fn, numpy="torch", torch={"backend": "eager"})
        for _ in range(4):
            fast(np.ones(4))
            kept = [*keeper.LAST["x"], keeper.window(4)]
            assert {type(x) for x in kept} == {np.ndarray}, kept
        assert type(keeper.window(5)) is np.ndarray
    """
    run_python(source, PYTHONPATH=str(folder))


# Changes in place


def axpy(y, x):
    y += 2 * x
    return y


def through_views(u, v):
    inner, back = u[1:-1], v[::-1]
    inner *= 2
    back[:2] += u[:2]
    np.sqrt(abs(v), out=v)
    return back.sum(), inner


def masked(u, v):
    u[u < 0] = 0
    v[u > 0.5] **= 2
    v[[0, 1]] = v[[1, 0]]


@pytest.mark.parametrize("fn", [axpy, through_views, masked])
@pytest.mark.parametrize("step", [1, 2])
def test_arguments_end_as_the_plain_call_leaves_them(fn, step, counter):
    fast = counter.compile(fn, numpy="torch")
    for _ in range(4):
        whole = normal(2, 12)
        whole[0, :3] = abs(whole[0, :3]) + 1  # A mask that selects under two has its own graph.
        copied = whole.copy()
        assert_same(fast(*whole[:, ::step]), fn(*copied[:, ::step]))
        assert_same(whole, copied)
    assert counter.runs == 2


def test_results_are_the_argument_and_its_views(counter):
    fast = counter.compile(lambda y, x: (axpy(y, x), y[1:]), numpy="torch")
    same, view = warm(fast, y := normal(4), normal(4))
    assert counter.runs == 1 and same is y and np.shares_memory(view, y)


def test_after_a_failed_guard_nothing_has_changed(counter):
    def fn(u):
        u += 1
        u[0] = np.log(u[1])

    fast = counter.compile(fn, numpy="torch")
    warm(fast, np.full(3, 5.0))
    with pytest.warns(RuntimeWarning, match="invalid value"):
        fast(u := np.full(3, -5.0))
    assert counter.runs == 2
    assert_same(u, np.array([np.nan, -4, -4]))


def test_arguments_that_overlap(counter):
    def fn(a, b):
        a += 1
        b *= a

    fast = counter.compile(fn, numpy="torch", strict=False)
    warm(fast, normal(4), normal(4))
    with warnings.catch_warnings(action="ignore", category=FallbackWarning):
        for _ in range(4):
            x, y = np.arange(5.0), np.arange(5.0)
            fast(x[1:], x[:-1]), fn(y[1:], y[:-1])
            assert_same(x, y)


def test_a_read_only_argument(counter):
    fast = counter.compile(axpy, numpy="torch")
    warm(fast, normal(4), normal(4))
    assert "read-only" in assert_as_plain(fast, np.broadcast_to(normal(4), 4), normal(4))[1]


def test_large_arguments_are_copied_only_once_they_have_changed():
    def both(a, b):
        a += 1
        b -= a

    check(both, lambda k: [np.full(2**20 + 1, k, float), np.ones(2**20 + 1)], calls=4)


def test_arrays_of_an_instance():
    def step(state):
        state.u[1:] += state.u[:-1] * state.dt

    check(step, lambda k: [types.SimpleNamespace(u=normal(5), dt=0.1)])


def test_the_default_mode(untimed, cache):
    fast = served(lambda x: x * 2, normal(3), numpy="torch")
    assert xpcompile.stats(fast).compiled_calls
    fast = xpcompile.xp_compile(heat, numpy="torch", when="auto", torch={"backend": "eager"})
    u, expected = np.arange(9.0) ** 2, np.arange(9.0) ** 2
    for _ in range(6):
        fast(u, 2000, 0.001), heat(expected, 2000, 0.001)
        assert xpcompile.wait(300)
        assert_same(u, expected)
    assert xpcompile.stats(fast).compiled_calls >= 2


# Loops


def heat(u, steps, rate):
    for _ in range(steps):
        u[1:-1] += rate * (u[2:] - 2 * u[1:-1] + u[:-2])
    return u


def euler(u, steps, rate):
    for t in range(steps):
        u += rate * np.sin(u * t)


def in_a_helper(u, steps, rate):
    scratch = np.empty_like(u)
    for _ in range(steps):
        np.multiply(u, rate, out=scratch)
        axpy(u[::-1], scratch)


def with_an_older_view(u, steps, rate):
    inner, total = u[1:-1], 0.0
    for _ in range(steps):
        inner *= 1 - rate
        total += u.sum()
    return total


def nested(u, steps, rate):
    for _ in range(steps):
        heat(u, steps, rate)
        if u[4] > 0:
            u[0] -= rate


def counted_in_a_constant(u, steps, rate):
    count = np.zeros(1)
    for _ in range(steps):
        if count[0] < 3:
            u *= 1 + rate
        count += 1
    return count


@pytest.mark.parametrize(
    "fn", [heat, euler, in_a_helper, with_an_older_view, nested, counted_in_a_constant]
)
def test_a_time_stepper_is_one_loop(fn):
    counter = check(fn, lambda k: [normal(9), 20 + k, 0.01 + k / 999], calls=6)
    assert has_loop(counter) and len(counter.graphs) <= 2


@pytest.mark.main_path
@pytest.mark.parametrize("order", ["C", slow("F")])
def test_a_stencil_on_inductor(order):
    def jacobi(a, b, steps):
        for _ in range(steps):
            b[1:-1, 1:-1] = (a[2:, 1:-1] + a[:-2, 1:-1] + a[1:-1, 2:] + a[1:-1, :-2]) / 4
            a[1:-1, 1:-1] = b[1:-1, 1:-1]
            flat = a.T.reshape(-1)  # It is a view in one order, and a copy in the other.
            flat[0] += 1

    make = lambda k: [np.asarray(normal(6, 7), order=order), normal(6, 7), 2000]  # noqa: E731
    assert has_loop(check(jacobi, make, "inductor"))


def moving_average(x, width):
    out = np.zeros(len(x) - width + 1)
    for i in range(len(out)):
        out[i] = x[i : i + width].mean()
    return out


def blocks(x, width):
    for i in range(len(x) // width):
        x[i * width : (i + 1) * width] -= x[i * width]


@pytest.mark.parametrize("fn", [moving_average, slow(blocks)])
def test_a_slice_of_fixed_length_at_the_counter(fn):
    assert has_loop(check(fn, lambda k: [normal(1500), 3], "inductor"))


def test_a_slice_that_runs_over_the_end(counter):
    def fn(x, steps):
        total = 0.0
        for i in range(steps):
            total += x[i : i + 3].sum()
        return total

    fast = counter.compile(fn, numpy="torch", strict=False)
    for steps in range(20, 26):
        fast(normal(30), steps)
    assert counter.runs and has_loop(counter)
    with warnings.catch_warnings(action="ignore", category=FallbackWarning):
        assert_as_plain(fast, normal(30), 30)


def test_buffers_that_are_swapped():
    def fn(u, steps):
        u, v = u.copy(), np.zeros_like(u)
        for _ in range(steps):
            v[1:-1] = (u[2:] + u[:-2]) / 2
            u, v = v, u
        return u

    assert has_loop(check(fn, lambda k: [normal(9), 20 + k], calls=6))


# Refusals


def triangular(a):
    for i in range(len(a)):
        for j in range(i):
            a[i, j] -= a[i, :j] @ a[:j, j]


def elements(a):
    for i in range(1, len(a)):
        for j in range(1, len(a)):
            a[i, j] = (a[i - 1, j] + a[i, j - 1]) / 2


@pytest.mark.parametrize(
    ("fn", "cause", "line"),
    [
        (triangular, "slice whose length changes", "a[i, j] -= a[i, :j]"),
        (elements, "nested loops over single elements", "a[i"),
        (
            lambda a: np.apply_along_axis(np.sum, 0, a),
            "calls np.apply_along_axis",
            "np.apply_along",
        ),
        (lambda a: a.tolist(), "converts an array to a list", "a.tolist()"),
        (lambda a: np.trim_zeros(a[0]), "calls np.trim_zeros, and that returns a view", "np.trim_"),
    ],
)
def test_one_warning_names_the_call_and_its_line(fn, cause, line, counter):
    fast = counter.compile(fn, numpy="torch", strict=False)
    with pytest.warns(FallbackWarning) as caught:
        for _ in range(5):
            fast(normal(60, 60) / 99)
    (message,) = (str(x.message) for x in caught)
    assert cause in message and __file__ in message and line in message
    assert "ARRAY_API" not in message and not counter.graphs
    assert plain_runs(fast) == 5


# The default of `wrap`


def test_wrap_compiles_numpy_input_unless_told_otherwise():
    for options, runs in (({}, 1), ({"numpy": "plain"}, 0)):
        counter = Counter()
        assert_same(warm(counter.wrap(lambda x: np.exp(x), **options), np.zeros(2)), np.ones(2))
        assert counter.runs == runs


def test_the_decorator_does_not(counter):
    warm(counter.compile(lambda x: np.exp(x)), normal(2))
    assert not counter.graphs


def test_strict_mode_raises_only_if_numpy_is_named(counter):
    def fn(x):
        return x.tolist()

    with pytest.warns(FallbackWarning), xpcompile.mode("strict"):
        assert warm(counter.wrap(fn), np.ones(1)) == [1]
    with pytest.raises(CompileError):
        counter.wrap(fn, numpy="torch")(np.ones(1))
