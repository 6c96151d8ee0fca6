"""One graph for lengths that never repeat, which is never wrong between the samples."""

import math
import warnings

import numpy as np
import pytest
import scipy.special
import scipy.stats
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    IS_OLDEST_TORCH,
    assert_same,
    assert_served,
    assert_serves_new_calls,
    auto,
    on_torch,
    plain,
    rand,
    run_python,
    warm,
)

import xpcompile


def new_size(k):
    """Up to 101, each `k` has its own."""
    return 10 + k * 37 % 101


def _reversed_sum(x, *, xp):
    return xp.fori_loop(0, x.shape[0], lambda i, s: (s / 2 + x[i],), (x[0] * 0,))


SIZES = {
    "arithmetic": lambda x: x.sum() / (len(x) - 1) * math.sqrt(x.shape[0]) / math.lgamma(len(x)),
    "middle": lambda x, *, xp: xp.sort(x)[len(x) // 2] + x[len(x) - 1],
    "slices": lambda x: x[: len(x) // 3].sum() + x[1:] - x[:-1],
    "new arrays": lambda x, *, xp: x * xp.arange(len(x), dtype=x.dtype) + xp.ones(x.shape),
    "reshape": lambda x, *, xp: xp.reshape(xp.concat([x, x]), (2, x.shape[0])),
    "returned": lambda x: (x + 1, len(x), x.shape, 1 / len(x)),
    "linspace": lambda x, *, xp: x * xp.linspace(-1, 2.5, len(x), dtype=x.dtype),
    "parity": lambda x: x * 2 if len(x) % 2 else x - 1,
    "threshold": lambda x: x * 2 if len(x) < 50 else x - 1,
    "while_loop": lambda x, *, xp: xp.while_loop(
        lambda v: xp.sum(v * v) > 1 / len(x), lambda v: (v / 2,), (x,)
    ),
    "fori_loop": _reversed_sum,
    "scan": lambda x, *, xp: xp.scan(lambda c, v: (c / 2 + v / len(x), c), x[0], x),
    "cond": lambda x, *, xp: xp.cond(x[0] > 0, lambda: x / len(x), lambda: x + len(x)),
}


@on_torch
@pytest.mark.parametrize("name", SIZES)
def test_sizes(library, name):
    library.check(SIZES[name], lambda k: (library.normal(k, new_size(k)),))


@pytest.mark.parametrize("scalar", [0.5, math.nan, 3])
def test_beside_an_array_without_axes(tracer_only, counter, scalar):
    fast, s = counter.compile(lambda x, s: x * s), torch.asarray(np.asarray(scalar))
    assert_serves_new_calls(fast, lambda k: (rand(new_size(k)), s + k), counter)


@pytest.mark.xfail(IS_OLDEST_TORCH, reason="SciPy's asarray turns off requires_grad", strict=True)
def test_gradients(tracer_only, counter):
    fast = counter.compile(lambda x: scipy.stats.zscore(x)[len(x) // 2] * math.log(len(x)))
    for k in range(10):
        x = rand(new_size(k)).requires_grad_()
        assert_same(*(torch.autograd.grad(y, x) for y in (fast(x), plain(fast, x))))
    assert counter.runs >= 6


def test_layouts(tracer_only, counter):
    fast = counter.compile(lambda m: m.reshape(-1).cumsum(0) / len(m), strict=False)
    for n in range(3, 15):
        for m in (rand(n, 4), rand(4, n).mT, rand(2 * n, 4)[::2], rand(1, 4).expand(n, 4)):
            assert_same(fast(m), plain(fast, m))
    assert counter.runs >= 20


def test_lengths_that_have_only_happened_to_be_equal(tracer_only, counter):
    fast = counter.compile(lambda x, y: x.sum() / len(y) + y.mean() * len(x))
    for a, b in [*((n, n) for n in range(5, 12)), (20, 30), (31, 21), (40, 7), (9, 50), (1, 5)]:
        x, y = rand(a), rand(b)
        assert_same(fast(x, y), plain(fast, x, y))


def test_lengths_that_do_not_match(tracer_only, counter):
    fast = counter.compile(lambda x, y: x + y)
    assert_serves_new_calls(fast, lambda k: (rand(new_size(k)), rand(new_size(k))), counter)
    with pytest.raises(RuntimeError, match="must match the size"):
        fast(rand(5), rand(6))


@on_torch
def test_division_by_a_length(library):
    fast = library.check(lambda x: x * (1 / (len(x) - 5)), lambda k: (library.normal(k, 6 + k),))
    with pytest.raises(ZeroDivisionError):
        fast(library.normal(0, 5))


TABLE = {12: 2.0, 33: 3.0}
SPECIALIZING = {
    "digits = len(str(len(x)))": lambda x: x * (digits := len(str(len(x)))) * digits,
    "TABLE.get(len(x), 1.0)": lambda x: x * TABLE.get(len(x), 1.0),
    "range(len(x))": lambda x: sum(x[i] for i in range(len(x))),
}


@pytest.mark.parametrize("library", ["torch", "numpy"], indirect=True)
@pytest.mark.parametrize("line", SPECIALIZING)
def test_a_size_that_is_specialized(library, line):
    fast = library.compile(SPECIALIZING[line])
    for n in (*range(5, 12), 12, 33, 100):
        assert_same(fast(library.normal(n, n)), SPECIALIZING[line](library.normal(n, n)))
    warm(fast, library.normal(0, 12))
    assert_served(fast, library.normal(1, 12))
    _, row = str(xpcompile.explain(fast, library.normal(0))).split("  static ")
    assert line in row


# The option `dynamic`


def test_dynamic_makes_the_first_graph_serve_any_size(counter):
    softmax = xpcompile.wrap(scipy.special.softmax, torch={"backend": counter, "dynamic": True})
    warm(softmax, rand(3))
    for n in (4, 50):
        assert_served(softmax, rand(n))
    assert len(counter.graphs) == 1


def test_not_dynamic_keeps_a_graph_to_its_size(counter):
    softmax = xpcompile.wrap(scipy.special.softmax, torch={"backend": counter, "dynamic": False})
    for n in (3, 4, 5):
        warm(softmax, rand(n))
        assert_served(softmax, rand(n))
    assert len(counter.graphs) == 3


# In the background


@pytest.mark.parametrize("library", ["torch", "numpy"], indirect=True)
def test_from_the_worker(library, cache, untimed):
    fast = auto(lambda x, mu: scipy.stats.ttest_1samp(x, mu), numpy="torch")

    def make_args(k):
        xpcompile.wait(300)
        return library.normal(k, new_size(k)), k / 50

    assert_serves_new_calls(fast, make_args, graphs=2)


@pytest.mark.slow
def test_from_the_disk_cache(cache):
    program = """
        import scipy.stats, support, xpcompile
        support.remove_timing()
        skew = xpcompile.wrap(scipy.stats.skew)
        for n in range(6):
            skew(support.rand({start} + n))
            assert n < 2 or xpcompile.wait(300)
        for n in (77, 300, 5):
            support.assert_served(skew, support.rand(n) ** 2)
        assert xpcompile.stats(skew).compiles == {compiles}
    """
    run_python(program.format(start=10, compiles=1))
    run_python(program.format(start=50, compiles=0))


# Generated programs

NUMBERS = st.recursive(
    st.sampled_from(["n", "n", "len(x)", "x.shape[0]", "k", "s", "2", "7", "0.5", "top"]),
    lambda inner: st.one_of(
        st.builds("({} {} {})".format, inner, st.sampled_from("+ - * / // %".split()), inner),
        st.builds("{}({}, {})".format, st.sampled_from(["min", "max", "math.hypot"]), inner, inner),
        st.builds(
            str.format,
            st.sampled_from(
                [
                    *("abs({})", "int({})", "round({})", "-{}", "{} ** 2", "math.log({})"),
                    *("math.sqrt({})", "math.floor({})", "len(str({}))", "TABLE.get({}, 1)"),
                    "(3, 1, 4)[int({}) % 3]",
                ]
            ),
            inner,
        ),
    ),
    max_leaves=4,
)
TESTS = st.one_of(
    st.builds("{} {} {}".format, NUMBERS, st.sampled_from(["<", ">=", "==", "!="]), NUMBERS),
    st.sampled_from(["n < 8", "n % 2", "n in TABLE", "k", "x.shape == (12,)", "type(k) is int"]),
)
ARRAYS = st.recursive(
    st.sampled_from(["x", "x[1:]", "x[: n // 2]", "x[:k]", "x[x > s]", "xp.cumulative_sum(x)"]),
    lambda inner: st.one_of(
        st.builds("({} {} {})".format, inner, st.sampled_from("+-*"), NUMBERS),
        st.builds("({} if {} else {})".format, inner, TESTS, inner),
        st.builds("xp.concat([{}, {}])".format, inner, inner),
        st.builds("(x / len({}))".format, inner),
    ),
    max_leaves=4,
)
#: The size, the integer and the float of each call. The first ones agree on most branches.
CALLS = [(20 + 2 * i, 3 + i, 0.25 + i / 64) for i in range(5)] + [
    *((7, 2, 0.5), (12, 0, 0.0), (33, -3, -1.5), (101, 7, 2.0), (2, 1, 7.0), (1, 12, 1e-3)),
    *((8, 33, -0.0), (31, 4, 0.3), (0, 2, 12.0), (14, 100, 0.1)),
]


def _outcome(fn, *args):
    try:
        return fn(*args)
    except (ArithmeticError, ValueError, IndexError) as error:
        return type(error).__name__


@pytest.mark.slow
@pytest.mark.parametrize("library", ["torch", "numpy"], indirect=True)
@settings(max_examples=25)
@given(ARRAYS, NUMBERS)
def test_generated_programs(library, array, number):
    read = "top = float(xp.sum(x))" if "top" in array + number else ""
    source = f"def fn(x, k, s, *, xp):\n n = len(x); {read}\n return {array} * 1, {number}"
    exec(source, scope := {"math": math, "TABLE": TABLE})
    fast = library.compile(scope["fn"], strict=False)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for n, k, s in CALLS:
            args = library.array(np.random.default_rng(n).integers(-8, 8, n) / 4), k, s
            assert_same(_outcome(fast, *args), _outcome(plain, fast, *args))
