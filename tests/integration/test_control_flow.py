"""One suite for every library. Each compiled result is compared with the plain call's."""

import collections
import dataclasses
import functools

import array_api_compat
import array_api_extra as xpx
import numpy as np
import pytest
import torch
from support import IS_OLDEST_TORCH, Counter, assert_same, plain, plain_runs

import xpcompile
from xpcompile import callback, check, cond, fori_loop, is_tracing, scan, while_loop


@pytest.fixture(params=["numpy", "strict", "jax", "torch"])
def xp(request, tracer_only):
    library = request.param
    module = pytest.importorskip(
        {"strict": "array_api_strict", "jax": "jax.numpy"}.get(library, library)
    )
    if library == "jax":
        pytest.importorskip("jax").config.update("jax_enable_x64", True)
    return array_api_compat.array_namespace(module.asarray(0))


def floats(xp, *values):
    return xp.asarray(values, dtype=xp.float64)


def compile_for(xp, fn):
    """The compiled function, and a check that it has not run plain since the last check."""
    compiled = Counter("aot_eager").compile(fn)
    last = [0]

    def ran_whole():
        before, last[0] = last[0], plain_runs(compiled)
        has_compiler = array_api_compat.is_torch_namespace(xp) or array_api_compat.is_jax_namespace(
            xp
        )
        return not has_compiler or (before == last[0] and xpcompile.stats(compiled).compiles > 0)

    return compiled, ran_whole


def run(xp, fn, *args):
    """The result of a warm call, which must be whole and equal to the plain one."""
    compiled, ran_whole = compile_for(xp, fn)
    expected = plain(compiled, *args)
    for _ in range(2):
        assert_same(compiled(*args), expected)
    ran_whole()
    result = compiled(*args)
    assert ran_whole()
    assert_same(result, expected)
    return result


def as_list(x):
    return x.tolist() if hasattr(x, "tolist") else np.asarray(x).tolist()


def skip_strict(xp):
    if array_api_compat.is_array_api_strict_namespace(xp):
        pytest.skip("array-api-strict does not mix integers with floats")


def test_while_loop(xp):
    def fn(x, *, xp):
        return while_loop(lambda k, v: xp.max(v) > 1, lambda k, v: (k + 1, v / 2), (0, x))

    k, v = run(xp, fn, floats(xp, 8, 2))
    assert (as_list(k), as_list(v)) == (3, [1, 0.25])


def test_nested_carry(xp):
    def fn(x):
        def body(i, state, pair):
            return {"b": state["b"] * 2, "a": (state["a"][0] + pair[1], None)}, [pair[1], pair[0]]

        return fori_loop(0, 3, body, ({"a": (x, None), "b": 1.5}, [x, -x]))

    state, _ = run(xp, fn, floats(xp, 1, 2))
    assert (as_list(state["a"][0]), as_list(state["b"])) == ([0, 0], 12)


def test_carry_holds_one_array_twice_and_one_unchanged(xp):
    def fn(b):
        def body(k, p, q, same):
            p += 1
            return k + 1, p, p, same

        return while_loop(lambda k, *_: k < 2, body, (0, b, b, b))

    b = floats(xp, 1)
    assert list(map(as_list, run(xp, fn, b))) == [2, [3], [3], [1]]
    assert as_list(b) == [1]


def test_transposed_start(xp):
    def fn(m):
        return fori_loop(0, 2, lambda i, x: (x @ x,), (m.mT,))

    run(xp, fn, xp.reshape(floats(xp, 1, 2, 3, 4), (2, 2)))


def test_body_captures_an_array_and_its_view(xp):
    def fn(a, x, *, xp):
        diagonal = xp.linalg.diagonal(a)
        return fori_loop(0, 3, lambda i, v: (a @ v / diagonal,), (x,))

    run(xp, fn, xp.reshape(floats(xp, 1, 2, 3, 4), (2, 2)), floats(xp, 1, 1))


def test_float_in_condition_and_body(xp):
    fn, _ = compile_for(xp, lambda v, t: while_loop(lambda v: v > t, lambda v: (v - t,), (v,))[0])
    five = xp.asarray(5.0, dtype=xp.float64)
    assert [float(fn(five, t)) for t in (1.5,) * 3 + (2.0,) * 3 + (4.0,) * 3] == [0.5] * 3 + [1] * 6


def test_integer_carry_becomes_float(xp):
    skip_strict(xp)
    (x,) = run(xp, lambda x: fori_loop(0, 2, lambda i, x: (x / 2,), (x,)), xp.asarray([8]))
    assert as_list(x) == [2.0]


def test_scalar_start_becomes_a_complex_vector(xp):
    skip_strict(xp)

    def fn(z, *, xp):
        return fori_loop(0, 2, lambda i, p: (xp.sum(p) * z,), (1,))[0]

    assert as_list(run(xp, fn, xp.asarray([1j, 2], dtype=xp.complex128))) == [-1 + 2j, 4 + 2j]


def test_scalar_start_keeps_its_precision(xp):
    _, t = run(xp, lambda x: fori_loop(0, 1, lambda i, v, t: (v, t * 1), (x, 0.1)), floats(xp, 1))
    assert as_list(t) == 0.1


def test_reading_and_writing_at_the_counter(xp):
    def fn(x, *, xp):
        def body(i, total, out):
            return total + x[i], xpx.at(out, i).set(total + x[-1 - i])

        return fori_loop(0, x.shape[0], body, (0.0, xp.zeros_like(x)))

    total, out = run(xp, fn, floats(xp, 1, 2, 4))
    assert (as_list(total), as_list(out)) == (7, [4, 3, 4])


def test_setting_a_scalar_at_the_counter(xp):
    x = floats(xp, 1, 2, 3)
    (y,) = run(xp, lambda x: fori_loop(0, 2, lambda k, v: (xpx.at(v, k).set(7.0),), (x,)), x)
    assert (as_list(x), as_list(y)) == ([1, 2, 3], [7, 7, 3])


def test_loop_that_never_runs(xp):
    (x,) = run(xp, lambda x: fori_loop(3, 3, lambda i, v: (v + v[i],), (x,)), floats(xp, 1))
    assert as_list(x) == [1]


@pytest.mark.parametrize("sign", [1, -1])
def test_cond(xp, sign):
    def fn(x, *, xp):
        return cond(
            xp.sum(x) > 0, lambda a: {"v": a, "w": a}, lambda a: {"w": -a, "v": a * 2}, (x,)
        )

    compiled, ran_whole = compile_for(xp, fn)
    for _ in range(2):
        compiled(floats(xp, 1, 2))
    ran_whole()
    result = compiled(floats(xp, sign, 2 * sign))
    assert ran_whole()
    assert (as_list(result["v"]), as_list(result["w"])) == (
        [1, 2] if sign > 0 else [-2, -4],
        [1, 2],
    )


def test_cond_with_a_scalar_or_another_dtype(xp):
    def fn(x, *, xp):
        positive = xp.sum(x) > 0
        narrow = cond(positive, lambda: x, lambda: xp.astype(x, xp.float32))
        return cond(positive, lambda: xp.sum(x), lambda: 0.1), narrow

    compiled, _ = compile_for(xp, fn)
    for sign in (1, 1, 1, -1):
        scalar, narrow = compiled(floats(xp, sign))
        assert (float(scalar), as_list(narrow)) == (1 if sign > 0 else 0.1, [sign])


@pytest.mark.parametrize("length", [0, 1, 2, 5])
def test_scan(xp, length):
    def fn(xs):
        def step(total, x):
            return total + x["a"] * x["b"], (total, x["a"])

        return scan(step, xs[:, 0][:0] @ xs[:, 1][:0], {"a": xs[:, 0], "b": xs[:, 1]})

    xs = np.arange(2.0 * length).reshape(length, 2)
    total, (before, same) = run(xp, fn, xp.asarray(xs))
    assert as_list(total) == xs[:, 0] @ xs[:, 1]
    assert (before.shape, as_list(same)) == ((length,), as_list(xs[:, 0]))


def test_scan_whose_carry_widens(xp):
    skip_strict(xp)
    _, ys = run(
        xp, lambda xs: scan(lambda c, x: (c + x, c), 0, xs), xp.ones((3, 2), dtype=xp.float64)
    )
    assert as_list(ys) == [[0, 0], [1, 1], [2, 2]]


def test_everything_nests(xp):
    def fn(x, *, xp):
        def halve(v):
            return while_loop(lambda v: xp.max(v) > 1, lambda v: (v / 2,), (v,))[0]

        def cumulate(v):
            return scan(lambda c, e: (c + e, cond(e > 0.5, lambda: c + e, lambda: e)), 0.0, v)[1]

        def body(i, v):
            check(xp.all(v >= 0), "negative")
            return (cond(i % 2 == 0, halve, cumulate, (v * 3,)),)

        return cond(x[0] > 0, lambda: fori_loop(0, 4, body, (x,))[0], lambda: x)

    run(xp, fn, floats(xp, 1, 5, 3))


class Diverged(Exception):
    pass


def test_check(xp):
    def fn(x, *, xp):
        check(xp.all(xp.isfinite(x)), "x must be finite")

        def body(v):
            check(xp.all(v < 100), "too large", Diverged)
            return (v * 2,)

        # With a NaN, only the check ends this loop.
        return while_loop(lambda v: ~(xp.min(v) > 10), body, (x,))

    compiled, ran_whole = compile_for(xp, fn)
    for _ in range(3):
        ran_whole()
        compiled(floats(xp, 1, 2))
    assert ran_whole()
    with pytest.raises(ValueError, match=r"^x must be finite$"):
        compiled(floats(xp, 1, np.nan))
    with pytest.raises(Diverged, match=r"^too large$"):
        compiled(floats(xp, 1, 60))


def test_check_that_warns(xp):
    def fn(x, *, xp):
        check(xp.all(x > 0), "not positive", RuntimeWarning)
        return x * 2

    compiled, _ = compile_for(xp, fn)
    for value in (-1, 1, 1, 1, -1, -1, -1):
        if value > 0:
            compiled(floats(xp, value))
            continue
        with pytest.warns(RuntimeWarning, match="not positive") as seen:
            assert as_list(compiled(floats(xp, value))) == [-2]
        assert [warning.filename for warning in seen] == [__file__]


def test_check_that_warns_late_in_a_loop(xp):
    def body(i, v):
        check(v[0] < 10, "large", RuntimeWarning)
        return (v * 2,)

    compiled, _ = compile_for(xp, lambda x: fori_loop(0, 3, body, (x,)))
    for _ in range(6):
        with pytest.warns(RuntimeWarning, match="large") as seen:
            assert as_list(compiled(floats(xp, 3))[0]) == [24]
        assert len(seen) == 1


@pytest.mark.parametrize("style", ["lambda", "method", "closure", "argument"])
def test_callback_sees_every_iteration(xp, style):
    seen = []

    def note(value):
        seen.append(value)

    def fn(x, report):
        def body(i, v):
            if style == "lambda":
                callback(lambda a: seen.append(a), v)
            elif style == "method":
                callback(seen.append, v)
            elif style == "closure":
                callback(lambda: seen.append(v))
            else:
                callback(report, v)
            return (v * 2,)

        return fori_loop(0, 3, body, (x,))

    compiled, ran_whole = compile_for(xp, fn)
    for start in (1, 2, 3, 4):
        ran_whole()
        compiled(floats(xp, start), note if style == "argument" else None)
    assert ran_whole()
    assert xpcompile.stats(compiled).compiles <= 1
    assert [as_list(v)[0] for v in seen] == [s * k for s in (1, 2, 3, 4) for k in (1, 2, 4)]
    assert all(array_api_compat.array_namespace(v) is xp for v in seen)


def test_callback_goes_to_this_calls_list(xp):
    def fn(x, seen):
        callback(lambda v: seen.append(float(v[0])), x + 1)
        return x * 2

    compiled, _ = compile_for(xp, fn)
    for value in range(4):
        seen = []
        compiled(floats(xp, value), seen)
        assert seen == [value + 1]


def test_callbacks_and_checks_keep_their_order(xp):
    seen = []

    def fn(x):
        callback(lambda: seen.append("start"))

        def body(i, v):
            callback(lambda i: seen.append(int(i)), i)
            check(v[0] < 10, "too large")
            return (cond(i == 1, lambda: callback(seen.append, "one") or v * 2, lambda: v * 2),)

        result = fori_loop(0, 3, body, (x,))
        callback(seen.append, "end")
        return result

    compiled, _ = compile_for(xp, fn)
    for _ in range(3):
        seen.clear()
        compiled(floats(xp, 1))
        assert seen == ["start", 0, 1, "one", 2, "end"]
    seen.clear()
    with pytest.raises(ValueError, match="too large"):
        compiled(floats(xp, 6))
    assert seen == ["start", 0, 1]


def test_exception_in_a_callback(xp):
    seen = []

    def stop_at_eight(v):
        seen.append(float(v[0]))
        if seen[-1] == 8:
            raise Diverged("eight")

    def fn(x):
        return fori_loop(0, 4, lambda i, v: callback(stop_at_eight, v) or (v * 2,), (x,))

    compiled, _ = compile_for(xp, fn)
    for _ in range(3):
        compiled(floats(xp, 3))
    seen.clear()
    with pytest.raises(Diverged, match="eight"):
        compiled(floats(xp, 2))
    assert seen == [2, 4, 8]


def test_is_tracing(xp):
    fn, _ = compile_for(xp, lambda x: x + (1 if is_tracing() else 0))
    compiles = array_api_compat.is_torch_namespace(xp) or array_api_compat.is_jax_namespace(xp)
    assert as_list(fn(floats(xp, 0))) == [compiles]
    assert not is_tracing()


BAD = {
    "vector condition": (
        lambda x: while_loop(lambda v: v > 0, lambda v: (v - 1,), (x,)),
        ValueError,
        r"cond_fn must be one boolean.*\(2,\).*xp.all",
    ),
    "numeric condition": (
        lambda x: while_loop(lambda v: v[0], lambda v: (v - 1,), (x,)),
        TypeError,
        "cond_fn must be one boolean",
    ),
    "bare result": (
        lambda x: while_loop(lambda v: v[0] > 0, lambda v: v - 1, (x,)),
        TypeError,
        r"body_fn must return.*\(\*,\)",
    ),
    "short result": (
        lambda x: fori_loop(0, 2, lambda i, a, b: (a,), (x, x)),
        TypeError,
        r"\(\*, \*\), but returned \(\*,\)",
    ),
    "bare init": (
        lambda x: while_loop(lambda v: v[0] > 0, lambda v: (v - 1,), x),
        TypeError,
        "init must be a tuple",
    ),
    "text in the carry": (
        lambda x: fori_loop(0, 2, lambda i, *c: c, (x, "a")),
        TypeError,
        r"init\[1\] is a str",
    ),
    "growing carry": (
        lambda x: fori_loop(
            0,
            3,
            lambda i, c: ({"v": xpcompile.array_namespace(x).concat([c["v"], x])},),
            ({"v": x},),
        ),
        ValueError,
        r"init\[0\]\['v'\] changes shape",
    ),
    "float bound": (
        lambda x: fori_loop(0, 2.5, lambda i, v: (v,), (x,)),
        TypeError,
        "hi must be an integer",
    ),
    "vector predicate": (
        lambda x: cond(x > 0, lambda: x, lambda: -x),
        ValueError,
        "pred must be one boolean",
    ),
    "vector check": (lambda x: check(x > 0, "positive"), ValueError, "ok must be one boolean"),
    "unequal xs": (
        lambda x: scan(lambda c, e: (c, c), 0, (x, x[:1])),
        ValueError,
        r"xs\[0\] has 2 and xs\[1\] has 1",
    ),
    "no pair": (lambda x: scan(lambda c, e: c + e, x[0], x), TypeError, r"pair \(carry, y\)"),
}


@pytest.mark.parametrize("case", BAD)
def test_bad_input(xp, case):
    fn, error, message = BAD[case]
    for call in (fn, compile_for(xp, fn)[0]):
        with pytest.raises(error, match=message):
            call(floats(xp, 1, 2))


def test_branches_of_different_structure(xp):
    fn = xpcompile.xp_compile(lambda x: cond(x[0] > 0, lambda: (x, x), lambda: x))
    assert len(plain(fn, floats(xp, 1))) == 2
    if array_api_compat.is_torch_namespace(xp) or array_api_compat.is_jax_namespace(xp):
        with pytest.raises(TypeError, match=r"different structures: true_fn \(\*, \*\)"):
            fn(floats(xp, 1))


def test_scalars_follow_captured_arrays_outside_the_decorator(xp):
    x = floats(xp, 1, 2)
    (total,) = fori_loop(0, 2, lambda i, total: (total + x[i],), (0.0,))
    assert array_api_compat.array_namespace(total) is xp
    assert float(total) == 3


class Square(collections.namedtuple("Square", "area")):
    def __new__(cls, side):
        return super().__new__(cls, side * side)


def test_a_named_tuple_is_rebuilt_without_its_constructor(xp):
    def fn(x):
        chosen = cond(x[0] > 0, lambda: Square(x), lambda: Square(x + 1))
        (last,) = while_loop(lambda s: s.area[0] < 50, lambda s: (Square(s.area),), (chosen,))
        return chosen.area, last.area

    assert [as_list(y) for y in run(xp, fn, floats(xp, 3))] == [[9], [81]]


@dataclasses.dataclass
class Side:
    length: object

    def __post_init__(self):
        self.area = self.length * self.length

    @functools.cached_property
    def perimeter(self):
        return 4 * self.length


def test_a_dataclass_keeps_attributes_that_are_no_fields(xp):
    def fn(x):
        chosen = cond(x[0] > 0, lambda: Side(x), lambda: Side(x + 1))
        (last,) = while_loop(lambda s: s.area[0] < 50, lambda s: (Side(s.area),), (chosen,))
        return chosen.area, last.area

    assert [as_list(y) for y in run(xp, fn, floats(xp, 3))] == [[9], [81]]


@pytest.mark.xfail(IS_OLDEST_TORCH, reason="Dynamo cannot list an instance's attributes")
def test_a_dataclass_is_carried_under_the_users_own_compile():
    def fn(x):
        return while_loop(lambda s: s.area[0] < 50, lambda s: (Side(s.area),), (Side(x),))[0].area

    assert torch.compile(fn, fullgraph=True, backend="eager")(torch.tensor([3.0])) == 81


def test_a_cached_property_is_no_part_of_a_carry():
    def body(k, side):
        return k + side.perimeter, side

    assert while_loop(lambda k, _: k < 20, body, (0.0, Side(np.asarray(3.0))))[0] == 24
