"""Python's own loops and branches on arrays compile whole."""

import dataclasses
import importlib.util
import inspect
import itertools
import math
import traceback
import warnings

import array_api_extra as xpx
import numpy as np
import pytest
import torch
from programs import generate, in_notebook
from scipy.optimize import OptimizeResult
from support import (
    Counter,
    assert_same,
    assert_served,
    auto,
    plain,
    slow,
    warm,
    warm_in_background,
)

import xpcompile
from xpcompile import callback, while_loop, xp_compile

everywhere = pytest.mark.parametrize("library", ["torch", "numpy", "jax"], indirect=True)


def cg(a, b, tol=1e-8, maxiter=1000, *, xp):
    if not xp.all(xp.isfinite(b)):
        raise ValueError("b must be finite")
    x, r, p, previous = xp.zeros_like(b), b * 1, None, None
    for k in range(maxiter):
        if xp.linalg.vector_norm(r) < tol:
            return x, 0
        rho = r @ r
        p = r + rho / previous * p if k > 0 else r * 1
        q = a @ p
        alpha = rho / (p @ q)
        x += alpha * p
        r -= alpha * q
        previous = rho
    return x, maxiter


def system(seed, n=12):
    rng = np.random.default_rng(seed)
    m = rng.normal(size=(n, n))
    return m @ m.T + n * np.eye(n), rng.normal(size=n)


def check_solver(fast, array):
    warm(fast, *map(array, system(0)))
    limits = [{}, {"tol": 1e-3}, {"maxiter": 1}, {"maxiter": 3, "tol": 0.0}, {"tol": 1e3}]
    limits.append({"maxiter": 0})
    infos = [assert_served(fast, *map(array, system(i)), **x)[1] for i, x in enumerate(limits)]
    assert infos == [0, 0, 1, 3, 0, 0]
    assert xpcompile.stats(fast).compiles == 1


def test_one_graph_serves_every_limit_and_tolerance(library):
    check_solver(library.compile(cg), library.array)
    assert library.counter is None or (len(library.counter.graphs), library.counter.runs) == (1, 7)


@pytest.mark.main_path
@pytest.mark.parametrize("array", [torch.tensor, slow(np.asarray)])
def test_on_inductor(array):
    check_solver(Counter("inductor").compile(cg, numpy="torch"), array)


@pytest.mark.parametrize("array", [torch.tensor, np.asarray])
def test_in_the_background(array, untimed, cache):
    fast = auto(cg, numpy="torch")
    warm_in_background(fast, *map(array, system(0)))
    check_solver(fast, array)


def relax(x, *, xp):
    steps = 0
    while xp.max(xp.abs(x)) > 1e-3:
        x, steps = x * 0.99, steps + 1
    if steps > 10_000:
        raise RuntimeError("too slow")
    return x * 1, steps


def relax_and_slice(x, *, xp):
    x, steps = relax(x, xp=xp)
    return x[: steps // 500] * 1


@pytest.mark.parametrize("array", [torch.tensor, np.asarray])
@pytest.mark.parametrize("fn", [relax, relax_and_slice])
def test_a_long_loop_in_the_background(fn, array, untimed, cache):
    fast = auto(fn, numpy="torch")
    warm_in_background(fast, array([1.0, 2.0, 3.0]))
    assert_served(fast, array([1.0, 2.0, 4.0]))


# Each of these gets a vector of six, at scales that lead to all its paths.


def halve(x, *, xp):
    steps = 0
    while xp.max(xp.abs(x)) > 1:
        x, steps = x / 2, steps + 1
    return x * 1, steps


def until_break(x, *, xp):
    total = 0.0
    while True:
        x = x / 3
        total += xp.sum(x)
        if xp.abs(total - xp.sum(x)) < 1e9 and xp.max(xp.abs(x)) < 0.1:
            break
    return total


def unset_until_the_first_step(x, *, xp):
    for k in range(50):
        error = xp.max(xp.abs(x))
        if k and abs(error - before) < 0.05:  # noqa: F821
            break
        x, before = x / 2, error  # noqa: F841
    return error, k


def with_else(x, *, xp):
    for i in range(6):
        if x[i] > 2:
            found = i
            break
    else:
        found = -1
    return found


def while_else(x, *, xp):
    count = 0
    while count < 4:
        count += 1
        if xp.sum(xp.abs(x)) < count:
            break
    else:
        return x * 0, "exhausted"
    return x * count, "found"


def skipping(x, *, xp):
    total, used = xp.sum(x) * 0, 0
    for i in range(x.shape[0] * 2):
        if x[i // 2] < 0:
            continue
        total, used = total + x[i // 2] * (-1) ** i * i, used + 1
    return total, used


def line_search(x, *, xp):
    step, halvings = 1.0, 0
    for _ in range(20):
        while xp.sum((x - step * 2 * x) ** 2) > 0.9 * xp.sum(x**2):
            step *= 0.5
            halvings += 1
        x = x - step * 1.5 * x
        if xp.sum(x**2) < 1e-2:
            return {"x": x, "step": step, "halvings": halvings, "converged": True}
    return {"x": x, "step": step, "halvings": halvings, "converged": False}


def best_so_far(x, *, xp):
    best, where = None, None
    for i in range(12):
        cost = xp.sin(x[i % 6] * i)
        if best is None or cost < best:
            best, where = cost, i
    return best, where


def starts_at_infinity(x, *, xp):
    error, lowest = math.inf, math.inf
    while error > 0.3:
        x = x / 2
        error = xp.max(xp.abs(x))
        lowest = min(lowest, xp.min(x))
    return x / max(error, 0.25), lowest


def branches(x, *, xp):
    total = xp.sum(xp.abs(x))
    if total > 30:
        y = x / total
    elif 3 < total <= 30 and not x[0] > 0:
        y = -x
    else:
        y = x * x
    return y if x[1] > 0 or x[2] > 0 else y + 1, not total > 5, bool(x[0] > 0)


def walrus(x, *, xp):
    count = 0
    while count < 30 and (size := xp.max(xp.abs(x))) > 0.01:
        x, count = x / (1 + size + count), count + 1
    return x * 1, size


def python_floats(x, *, xp):
    t, steps = 0.0, 0
    while t < 1.0 and float(xp.max(xp.abs(x))) > 0.5:
        t, x, steps = t + 0.1, x * math.exp(-t), steps + 1
    return t, math.sqrt(steps), int(xp.sum(x > 0))


def fills_an_array(x, *, xp):
    history = xp.zeros(20, dtype=x.dtype)
    for k in itertools.count(1):
        x = x / 2
        history = xpx.at(history, k).set(xp.max(xp.abs(x)))
        if history[k] < 0.1:
            return history


def over_a_tuple(x, *, xp):
    for i, shrink in enumerate((xp.tanh, xp.sin, lambda v: v / 9)):
        if xp.max(xp.abs(x)) < 0.9:
            return x * 1, i
        x = shrink(x)
    return x, None


def indexes_a_list(x, *, xp):
    weights = [0.5, 0.25, 0.2]
    for i in range(len(weights)):
        x = x * weights[i]
        if xp.max(xp.abs(x)) < 1:
            break
    return x


def shrunk(v, xp, limit=1):
    for k in range(40):
        if xp.max(xp.abs(v)) < limit:
            return v * 1, k
        v = v / 2
    raise RuntimeError("too large")


def helpers(x, *, xp):
    calls = 0

    def squared(v):
        nonlocal calls
        calls += 1
        return v * v if v[0] > 0 else -v * v

    while xp.sum(xp.abs(x)) > 1:
        x, k = shrunk(squared(x), xp, limit=0.7)
        calls += 10 * k
    return x * 1, calls


@dataclasses.dataclass
class Progress:
    x: object
    steps: int


def records(x, *, xp):
    state = Progress(x * 1, 0)
    while xp.max(xp.abs(state.x)) > 1:
        state = Progress(state.x / 2, state.steps + 1)
        if state.steps == 4:
            return OptimizeResult(x=state.x, nit=state.steps, success=False)
    return OptimizeResult(x=state.x, nit=state.steps, success=True)


def compound_statements(x, *, xp):
    with np.errstate(under="ignore"):
        while xp.max(xp.abs(x)) > 1:
            try:
                factor = {"slow": 2}["quick"]
            except KeyError:
                factor = 3
            match x.ndim:
                case 1 if factor:
                    x = x / factor
                    if x[0] > 5:
                        break
    return x * 1


def beside_while_loop(x, *, xp):
    while xp.max(xp.abs(x)) > 1:
        (x,) = while_loop(lambda v: xp.abs(v[0]) > 1, lambda v: (v / 3,), (x / 2,))
    return x * 1


def builtins_on_arrays(x, *, xp):
    steps = 0
    while not all(abs(x) < 0.5) and any(v > -99 for v in (x[0], x[1])):
        x, steps = x / (2 + max(abs(x)) / 100), steps + 1
    return x * xp.finfo(x.dtype).eps ** 0, steps


def until_close(x, *, xp):
    old = 0.0
    for k in range(200):
        new = xp.max(xp.abs(x)).item()
        if math.isclose(new, old, rel_tol=1e-3) or xp.allclose(x, x * 0 + 1, atol=1e-2):
            break
        if math.isnan(new):
            warnings.warn(f"NaN at step {k}", stacklevel=1)
        x, old = (x + 1) / 2, new
    return k


def adaptive_steps(x, *, xp):
    x, t, h = xp.tanh(x) ** 2 + 1, 0.0, 0.1
    while t < 1.0:
        first, second = -x * x, -((x - h * x * x) ** 2)
        error = float(xp.max(xp.abs(h * (second - first) / 2)))
        if error <= 1e-2:
            t, x = t + h, x + h * (first + second) / 2
        h *= 0.9 * (1e-2 / error) ** 0.5
    return x


def backtrack(loss, x, slope, xp):
    step = 1.0
    while loss(x - step * slope) > loss(x) - 0.5 * step * xp.sum(slope * slope):
        step /= 2
    return step


def descent(x, *, xp):
    centre = xp.sin(x)
    for _ in range(100):
        slope = 3 * (x - centre)
        if xp.linalg.vector_norm(slope) < 1e-3:
            break
        x = x - backtrack(lambda v: 1.5 * xp.sum((v - centre) ** 2), x, slope, xp) * slope
    return x * 1


FUNCTIONS = [
    builtins_on_arrays,
    until_close,
    adaptive_steps,
    descent,
    halve,
    until_break,
    unset_until_the_first_step,
    with_else,
    while_else,
    skipping,
    line_search,
    best_so_far,
    starts_at_infinity,
    branches,
    walrus,
    python_floats,
    fills_an_array,
    over_a_tuple,
    indexes_a_list,
    helpers,
    records,
    compound_statements,
    beside_while_loop,
]


def vectors(library):
    return [library.normal(seed, 6) * (8, 0.1, 1.5, 40)[seed % 4] for seed in range(16)]


def check_all_paths(library, fast, graphs=1):
    for x in vectors(library) * (1 if graphs == 1 else 2):
        assert_same(fast(x), plain(fast, x))
    for x in vectors(library):
        assert_served(fast, x * 1.01)
    assert xpcompile.stats(fast).compiles == graphs


@pytest.mark.parametrize("library", ["torch", "numpy", slow("jax")], indirect=True)
@pytest.mark.parametrize("fn", FUNCTIONS)
def test_one_graph_serves_all_paths(library, fn):
    check_all_paths(library, library.compile(fn), 1)


@pytest.mark.slow
@pytest.mark.parametrize("library", ["torch"], indirect=True)
@pytest.mark.parametrize("fn", FUNCTIONS)
def test_all_paths_on_inductor(library, fn):
    check_all_paths(library, Counter("inductor").compile(fn))


class Shrinker:
    def shrink(self, x, xp):
        return shrunk(x, xp)[0]


class Solver(Shrinker):
    __factor = 3

    def __call__(self, x):
        return x if x[0] > 0 else -x

    def shrink(self, x, xp):
        while xp.max(xp.abs(x)) > 5:
            x = x / self.__factor
        return super().shrink(self(x), xp)


def closure(limit):
    def fn(x, *, xp):
        while xp.max(xp.abs(x)) > limit:
            x = x / 2
        return x * 1

    return fn


def of_a_notebook():
    cell = "def fn(x):\n    while abs(x).max() > 1:\n        x = x / 2\n    return x * 1\n"
    return in_notebook(cell, "cell 1")["fn"]


decorated_helper = xp_compile(halve)
KINDS = {
    "method": lambda: Solver().shrink,
    "closure": lambda: closure(0.5),
    "lambda": lambda: (lambda x: x * 3, lambda x: x * 2 if x[0] > 0 else x - 1)[1],
    "notebook": of_a_notebook,
    "decorated helper": lambda: lambda x: decorated_helper(x)[0] + 1,
}


@everywhere
@pytest.mark.parametrize("kind", KINDS)
def test_kinds_of_function(library, kind):
    check_all_paths(library, library.compile(KINDS[kind]()))


@everywhere
def test_a_module_that_does_not_import_xpcompile(library, tmp_path):
    (tmp_path / "solvers.py").write_text(inspect.getsource(halve))
    spec = importlib.util.spec_from_file_location("solvers", tmp_path / "solvers.py")
    spec.loader.exec_module(solvers := importlib.util.module_from_spec(spec))
    check_all_paths(library, library.compile(solvers.halve))


def smooth(x, steps, *, xp):
    for _ in range(steps):
        x = (x + xp.roll(x, 1)) / 2
    return x


def test_a_count_that_changes_needs_one_more_graph(library):
    fast, x = library.compile(smooth), library.normal(0)
    for steps in range(2, 8):
        assert_same(fast(x, steps), plain(fast, x, steps))
    for steps in (1, 17, 300):
        assert_served(fast, x, steps)
    assert xpcompile.stats(fast).compiles <= 2


def test_a_long_fixed_loop_is_not_unrolled(library):
    fast, x = library.compile(lambda x, xp: smooth(x, 150, xp=xp)), library.normal(0)
    warm(fast, x)
    assert_served(fast, x + 1)
    assert xpcompile.explain(fast, x).graph.count("\n") < 150


@everywhere
def test_any_size(library):
    def make_args(k):
        return tuple(map(library.array, system(k, n=5 + k * (library.name != "jax"))))

    library.check(cg, make_args, graphs=2)


def test_python_floats_keep_their_precision_in_32_bit_jax():
    jax = pytest.importorskip("jax")

    def integrate(x, dt):
        t, steps = 0.0, 0
        while t < 1.0 and x[0] > 0:
            t, x, steps = t + dt, x * (1 + t), steps + 1
        return x, t, steps

    with jax.enable_x64(False):
        fast = xp_compile(integrate, strict=True)
        results = [assert_served(fast, jax.numpy.ones(2), dt) for dt in (0.1, 0.25, 0.3)]
    assert [steps for _, _, steps in results] == [11, 4, 4]
    assert (results[0][1], xpcompile.stats(fast).compiles) == (1.0999999999999999, 1)


# Exceptions, warnings and callbacks


def guarded(x, *, xp):
    assert xp.all(xp.isfinite(x)), "not finite"
    steps = 0
    while xp.max(xp.abs(x)) > 1:
        x, steps = x / 2, steps + 1
        if steps > 10:
            raise OverflowError(f"still {float(xp.max(xp.abs(x))):.1f} after {steps} steps")
    if steps > 7:
        warnings.warn("that took long", RuntimeWarning, stacklevel=1)
    return x * 1


@everywhere
def test_exceptions_and_warnings_are_the_plain_calls(library):
    fast, x = library.compile(guarded), library.array([3.0, 1.0])
    warm(fast, x)
    with pytest.raises(OverflowError, match=r"still 1464\.8 after 11 steps") as caught:
        fast(x * 1e6)
    last = traceback.extract_tb(caught.tb)[-1]
    assert (last.filename, last.name, last.line[:19]) == (
        __file__,
        "guarded",
        "raise OverflowError",
    )
    with pytest.raises(AssertionError, match="not finite"):
        fast(x * math.inf)
    with pytest.warns(RuntimeWarning, match="that took long") as seen:
        fast(x * 100)
    assert len(seen) == 1
    assert_served(fast, x * 9)
    assert xpcompile.stats(fast).compiles == 1


@everywhere
def test_a_variable_that_is_never_set_raises(library):
    def last_size(x, *, xp):
        while xp.max(x) > 1:
            x = size = x / 2
        return size

    fast = library.compile(last_size)
    warm(fast, library.array([5.0]))
    assert_served(fast, library.array([9.0]))
    with pytest.raises(UnboundLocalError):
        fast(library.array([0.5]))


@everywhere
def test_callbacks_come_once_an_iteration(library):
    seen = []

    def report(k, x):
        seen.append((k, float(x[0])))

    def fn(x, *, xp):
        for k in range(20):
            if x[0] < 1:
                break
            callback(report, k, x)
            x = x / 2
        return x * 1

    fast = library.compile(fn)
    for start in (4.0, 2.0, 1.0, 8.0):
        seen.clear()
        fast(library.array([start]))
        assert seen == [(k, start / 2**k) for k in range(int(math.log2(start)) + 1)]
    assert xpcompile.stats(fast).compiled_calls >= 2


@pytest.mark.parametrize("backend", ["eager", slow("inductor")])
def test_gradients(backend):
    def solve(a, b, *, xp):
        x = xp.zeros_like(b)
        for _ in range(200):
            r = b - a @ x
            if xp.linalg.vector_norm(r) < 1e-9:
                break
            x = x + (r @ r) / (r @ (a @ r)) * r
        return x + line_search(b, xp=xp)["x"] + branches(b, xp=xp)[0]

    def gradients(fn, seed):
        inputs = [torch.tensor(x, requires_grad=True) for x in system(seed, 4)]
        return torch.autograd.grad(fn(*inputs).square().sum(), inputs)

    fast = Counter(backend).compile(solve)
    for seed in range(5):
        assert_same(gradients(fast, seed), gradients(lambda *x: plain(fast, *x), seed), 1e-6)
    assert (xpcompile.stats(fast).compiles, xpcompile.stats(fast).compiled_calls) == (1, 3)


@pytest.mark.parametrize("library", ["jax"], indirect=True)
@pytest.mark.slow
def test_inside_the_users_own_jax_transforms(library):
    jax = pytest.importorskip("jax")
    fast, (a, b) = xp_compile(cg), map(library.array, system(0))
    expected = plain(fast, a, b)[0]
    x, info = jax.jit(fast)(a, b)
    assert_same(x, expected)
    assert info == 0
    assert_same(jax.vmap(lambda v: fast(a, v)[0])(jax.numpy.stack([b, b * 0]))[0], expected)
    for jacobian in (
        jax.jit(jax.jacfwd(lambda v: fast(a, v)[0])),
        jax.jacrev(lambda v: fast(a, v)[0]),
    ):
        np.testing.assert_allclose(jacobian(b), np.linalg.inv(a), atol=1e-3)
    with pytest.raises(Exception, match="cg has to run as plain Python"):
        jax.block_until_ready(jax.jit(fast)(a, b / 0))
    root = xp_compile(lambda v: v**0.5 if v > 0 else -v)
    assert jax.jit(jax.grad(root))(-4.0) == -1


def test_other_calls_run_the_function_itself():
    def where(x):
        while x[0] > 1:
            x = x / 2
        return traceback.extract_stack()[-1].name, list(locals())

    fast = xp_compile(where)
    assert fast(np.asarray([3.0])) == plain(fast, torch.tensor([3.0])) == ("where", ["x"])


def test_a_scalar_that_only_the_other_branch_has_stays_a_scalar(counter):
    def fn(x):
        top = None
        if x[0] > 0:
            top = x.max()
        return x * (1 if top is None else 2 if isinstance(top, np.ndarray) else 3)

    fast = counter.compile(fn, numpy="torch")
    warm(fast, -np.ones(2))
    assert_served(fast, np.ones(2))


# Generated programs


def outcome(fn, *args):
    try:
        return fn(*args)
    except (AssertionError, KeyError) as error:
        return repr(error)


@everywhere
@pytest.mark.parametrize("seed", [*range(2), *map(slow, range(2, 40))])
def test_generated_programs(library, seed):
    fn, source = generate(seed)
    fast, rng, raised = library.compile(fn), np.random.default_rng(seed), 0
    for _ in range(25):
        args = library.array(rng.integers(0, 9, 5).astype(float)), int(rng.integers(2, 7))
        expected = outcome(plain, fast, *args)
        assert_same(outcome(fast, *args), expected)
        raised += isinstance(expected, str)
    stats = xpcompile.stats(fast)
    if library.name != "numpy":  # There, each type of result has its own graph.
        assert stats.compiles <= 2, source
        assert stats.compiled_calls + raised >= 22, source


@everywhere
def test_containers_of_other_lengths_or_keys_stay_apart(library):
    def fn(x):
        if x[0] > 0:
            return (x + 1, x + 2), {1: x + 3}
        return (x + 4, x + 5, x + 6), {1.0: x + 7}

    fast = library.compile(fn)
    for first in (1.0, 1.0, 1.0, -1.0, -1.0, -1.0):
        x = library.array([first])
        got, expected = fast(x), fn(x)
        assert_same(got, expected)
        assert [*map(type, got[1])] == [*map(type, expected[1])]
    assert_served(fast, x)


def test_a_constant_from_a_branch_that_a_loop_inside_it_changes(library):
    def fn(x, *, xp):
        if x[1] > 0:
            total = xp.zeros(2, dtype=x.dtype)
            while x[0] > 1:
                x = x / 2
                total += x
            return total
        return x * 0

    library.check(fn, lambda k: (library.array([k + 2.0, k % 3 - 0.5]),), graphs=1)
