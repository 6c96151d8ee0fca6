"""Under ``numpy="torch"``, NumPy's rules hold for data that the warm-up has not seen."""

import itertools
import subprocess
import sys
import types
import warnings

import numpy as np
import pytest
import scipy.special
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices
from support import Counter, assert_same, plain

from xpcompile import FallbackWarning, callback

DTYPES = "bool uint8 int8 int16 int32 int64 uint16 uint64 float16 float32 float64".split()
DTYPES += ["complex64", "complex128"]


def outcome(fn, *args):
    """Floating-point warnings are left out, and the arguments are compared too."""
    args = [x.copy() if isinstance(x, np.ndarray) else x for x in args]
    try:
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            return fn(*args), *args
    except (TypeError, ValueError, OverflowError, IndexError) as error:
        return (type(error),)


def served_after_ones(fn, *args):
    """Warm up on ones, and compare with NumPy on `args`. Returns whether a graph has served."""
    counter = Counter()
    fast = counter.compile(fn, numpy="torch", strict=False)
    with warnings.catch_warnings(action="ignore", category=FallbackWarning):
        for _ in range(4):
            outcome(fast, *(np.ones_like(x) if isinstance(x, np.ndarray) else x for x in args))
        before, got = counter.runs, outcome(fast, *args)
    for a, b in zip(got, plain(outcome, fast, *args), strict=True):
        assert type(a) is type(b)
        if np.asarray(b).dtype.kind in "fc":
            rtol = 64 * np.finfo(np.asarray(b).dtype).eps
            np.testing.assert_allclose(a, b, rtol=rtol, strict=True)
        else:
            np.testing.assert_array_equal(a, b, strict=True)
    return counter.runs > before


def swap(x):
    y = x * 1
    y[0], y[1] = y[1], y[0]
    return y


def running_sum(x):
    first = total = x.sum()
    total += x[1] - 1
    return first * 1


def shift(x):
    y = x * 1
    y[1:] = y[:-1]
    return y


def loop_over_elements(x):
    y = x * 1
    first, second, _ = y
    y[0], y[1] = second, first
    return y


def through_flat(x):
    y = x * 1
    flat = y.flatten()
    flat[0] = flat[1]
    return y


def through_flip(x, xp):
    y = x * 1
    flipped = xp.flip(y)
    flipped[0] = y[1]
    return y


V, BYTES, CUBE = np.array([1.0, 2.0, 3.0]), np.uint8([1, 100, 255]), np.arange(8.0).reshape(2, 2, 2)

COMPILED = {
    "above the range": (lambda x: x > 300, BYTES),
    "below the range": (lambda x: x == -1, BYTES),
    "strong integer": (lambda x: x * np.int64(3), np.int8([100, 2])),
    "strong float": (lambda x, s: x > s, np.float32([0.1, 0]), np.float64(0.1)),
    "weak float": (lambda x: x > 0.1, np.float16([0.1, 0])),
    "where": (lambda a, b, xp: xp.where(a > 0, a, b), np.array([2**24 + 1]), np.float32([2])),
    "sum of bytes": (lambda x: x.sum(), BYTES),
    "root of bytes": (lambda x, xp: xp.sqrt(x), BYTES),
    "signed and unsigned": (lambda a, b: a - b, BYTES, np.int8([-100, 1, 1])),
    "list of mixed arrays": (lambda x, xp: xp.asarray([x[0], 2**24 + 1]), np.float32([1])),
    "an element is a copy": (swap, V),
    "a scalar never changes": (running_sum, V),
    "overlap": (shift, V),
    "unpacking": (loop_over_elements, V),
    "flatten copies": (through_flat, V),
    "integer and list apart": (lambda x: x[0, :, [0, 1]], CUBE),
    "nested list": (lambda x: x[[[0, 1], [1, 0]]], CUBE),
    "views of a new array": (lambda x, xp: (xp.roll(x, 1) * x)[1:], V),
    "backwards": (lambda x: x[::-1] * x[-1:-9:-1] + x[2:0:-2], V),
    "backwards among others": (lambda x: x[None, ::-1, ..., 5:0:-1] * x[1, [0], ::-2].sum(), CUBE),
    "a view of the argument": (lambda x: x[1:], V),
    "extremes along an axis": (lambda x: x.max(axis=0), CUBE),
    "lower tail": (scipy.special.ndtr, np.array([-7.0, -9.0])),
    "a list of numbers": (lambda x, p: x > p[0], np.float32([0.1]), [0.1, 2.0]),
    "bytes as indices": (lambda x, i: x[i], V, np.uint8([2, 0, 0])),
    "repeat": (lambda x: x.repeat(2), V),
    "sort": (lambda x: (y := x * 1, y.sort())[0], V[::-1].copy()),
    "class of a scalar": (lambda x: x * abs(v) if isinstance(v := x[0], float) else x * v, -V),
    "a negative step is a view": (lambda x: (y := x * 1, z := y[::-1], y.__imul__(x), z * 1)[3], V),
    "flip is a view": (through_flip, V),
    "class of an array": (lambda x: x * x if isinstance(x, np.ndarray) else x, V),
    "dtype of an array": (lambda x: x * x if x.dtype == np.float64 else x, V),
    "size of an array": (lambda x: x * x if x.size == 3 else x, V),
}
PLAIN = {
    "elements in a set": (lambda x: x.sum() * (x.argmax() in {1, 2}), V),
    "eigenvectors": (lambda x, xp: xp.linalg.eigh(x)[1], CUBE),
}


@pytest.mark.parametrize("name", COMPILED)
def test_compiled(name):
    assert served_after_ones(*COMPILED[name])


@pytest.mark.parametrize("name", PLAIN)
def test_plain(name):
    assert not served_after_ones(*PLAIN[name])


@settings(max_examples=40, deadline=None)
@given(basic_indices((3, 4, 2), allow_newaxis=True))
def test_basic_indices(index):
    def fn(x):
        y = x * 1
        y[index] += x[index]
        return y

    assert served_after_ones(fn, np.arange(24).reshape(3, 4, 2))


def test_code_from_a_string_is_the_users():
    source = """
import numpy as np, xpcompile
def fn(x):
    return x * x if isinstance(x, np.ndarray) else x
fast = xpcompile.xp_compile(fn, numpy="torch", torch={"backend": "eager"})
print([fast(np.full(1, x)).item() for x in (1.0, 1.0, 1.0, 1.0, 3.0)])
"""
    printed = subprocess.check_output([sys.executable, "-Wignore", "-c", source], text=True)
    assert printed.strip() == "[1.0, 1.0, 1.0, 1.0, 9.0]"


def test_nan_in_a_search():
    assert served_after_ones(
        lambda x, xp: xp.searchsorted(xp.sort(x), x), np.array([1, np.nan, -2, np.inf])
    )


def test_an_instance_that_is_returned(counter):
    model = types.SimpleNamespace(w=np.ones(3))
    fast = counter.compile(lambda x, m: (x * m.w, m), numpy="torch")
    assert all(fast(V, model)[1] is model for _ in range(4))
    assert counter.runs == 2


@pytest.mark.filterwarnings("ignore::xpcompile.FallbackWarning")
@pytest.mark.parametrize(("step", "runs"), [(1, 2), (-1, 0)])
def test_a_change_that_leaves_the_first_arrays_as_they_are(step, runs, counter):
    def clip(x):
        x[x < 0] = 0
        return x * 2

    fast = counter.compile(clip, numpy="torch", strict=False)
    for x in (np.ones(3), np.ones(3), np.ones(3), -np.ones(3)):
        fast(x[::step])
    assert (x.tolist(), counter.runs) == ([0, 0, 0], runs)


@pytest.mark.parametrize("order", "CF")
def test_flags_of_results(order, counter):
    def fn(x, xp):
        y = x * 2
        return y, y, xp.broadcast_to(x + 1, (2, 2, 3))

    x, fast = np.ones((2, 3), order=order), counter.compile(fn, numpy="torch")
    x.flags.writeable = False
    got, expected = [fast(x) for _ in range(3)][-1], plain(fast, x)
    assert counter.runs == 1 and got[0] is got[1]
    assert [str(y.flags) for y in got] == [str(y.flags) for y in expected]


@pytest.mark.parametrize("n", [3, 20_000])
def test_results_that_are_apart_in_numpy(n, counter):
    def fn(x, xp):
        return xp.asarray(x, copy=True), x * 1, xp.astype(x, x.dtype)

    x, fast = np.ones(n), counter.compile(fn, numpy="torch")
    *_, before, got = (fast(x) for _ in range(4))
    assert counter.runs == 2
    arrays = [x, *before, *got]
    assert not any(np.shares_memory(a, b) for a, b in itertools.combinations(arrays, 2))


@pytest.mark.parametrize("n", [3, 20_000])
def test_a_result_is_finite_although_its_sum_is_not(n, counter):
    fast = counter.compile(lambda x: x * 2, numpy="torch")
    for value in (1.0, 1.0, 8e307):
        assert_same(fast(np.full(n, value)), np.full(n, 2 * value))
    assert counter.runs == 1
    with pytest.warns(RuntimeWarning, match="overflow"):
        fast(np.full(n, 1e308))


@pytest.mark.parametrize("pack", [lambda x: x, lambda x: x.tolist(), lambda x: {"x": x}])
def test_an_argument_that_is_given_twice(pack):
    def fn(x, a, b):
        return x * 2 if a is b else x * 3

    fast = Counter().compile(fn, numpy="torch")
    a, b = pack(V), pack(V.copy())
    for other in (a, a, a, b, b, b, a):
        assert_same(fast(V, a, other), fn(V, a, other))


def test_an_instance_that_refers_to_itself(counter):
    model = types.SimpleNamespace(weights=V + 1)
    model.part = types.SimpleNamespace(owner=model)
    fast = counter.compile(lambda x, model: x * model.part.owner.weights, numpy="torch")
    for _ in range(4):
        model.weights = model.weights + 1
        assert_same(fast(V, model), V * model.weights)
    assert counter.runs == 2


def test_a_float_attribute_that_changes(counter):
    fast = counter.compile(lambda x, model: x * model.weights + model.bias, numpy="torch")
    for bias in np.linspace(0, 1, 6):
        model = types.SimpleNamespace(weights=V + bias, bias=bias)
        assert_same(fast(V, model), V * model.weights + bias)
    assert (len(counter.graphs), counter.runs) == (2, 3)


def test_a_float_attribute_for_which_no_proxy_will_do(counter):
    def fn(x, model):
        return x * model.weights if model.bias in {0, 1} else x

    fast = counter.compile(fn, numpy="torch")
    for bias in np.asarray([0.0, 1, 1, 1, 1]):
        assert_same(fast(V, types.SimpleNamespace(weights=V, bias=bias)), V * V)
    assert counter.runs == 2


def test_a_callback_gets_the_real_arguments(counter):
    def fn(x, seen):
        callback(lambda total: seen.append((type(x), total)), x.sum())
        return x * 2

    fast = counter.compile(fn, numpy="torch")
    for _ in range(4):
        fast(V, seen := [V])
        assert seen[1:] == [(np.ndarray, V.sum())]
    assert counter.runs == 2


UNARY = "abs sqrt exp negative sign floor square logical_not isnan sum prod mean max all".split()
UNARY += ["cumulative_sum", "sort", "argmax", "round", "ones_like", "std"]
BINARY = "+ - * / // % < == & | <<".split()
FUNCTIONS = ("xp.maximum({}, {})", "xp.where(a > 1, {}, {})", "xp.concat([{}, {}])", "{} @ {}")
NUMBERS = ("2", "-1", "300", "0.5", "True", "np.float32(0.1)", "np.int64(3)", "np.uint8(200)")
expressions = st.recursive(
    st.sampled_from(["a", "b", "a[1]", "b[..., 2]"]),
    lambda inner: st.one_of(
        st.builds("xp.{}({})".format, st.sampled_from(UNARY), inner),
        st.builds(
            "({} {} {})".format, inner, st.sampled_from(BINARY), inner | st.sampled_from(NUMBERS)
        ),
        st.builds(str.format, st.sampled_from(FUNCTIONS), inner, inner),
    ),
    max_leaves=4,
)


def telling(dtype, values):
    """Values on which a dtype that is too narrow or too wide shows."""
    with warnings.catch_warnings(action="ignore"):
        return np.array(values).astype(dtype)


@settings(max_examples=60)
@given(expressions, st.sampled_from(DTYPES), st.sampled_from(DTYPES))
def test_random_expressions(expression, first, second):
    fn = eval(f"lambda a, b, xp: {expression}", {"np": np})
    a, b = telling(first, [3, 127, 2047, 100]), telling(second, [2, 5, 101, 7])
    raises = isinstance(plain(outcome, fn, a, b, np)[0], type)
    # Torch lacks a product of booleans. The `std` of ones turns on the last bit.
    is_beyond = "std" in expression or ("@" in expression and "bool" in (first, second))
    is_served = served_after_ones(fn, a, b)
    assert is_served == (not raises) or (is_beyond and not is_served)


@pytest.mark.parametrize("dtype", DTYPES)
def test_each_dtype_compiles(dtype):
    a = telling(dtype, [3, 127, 2047, 0])
    assert served_after_ones(lambda a, xp: xp.where(a == 3, a * a, a) / 4 + xp.mean(a), a)
