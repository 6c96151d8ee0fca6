"""Loops on torch: how many graphs they take, Inductor, and gradients."""

import tracemalloc
import warnings

import pytest
import torch
from support import (
    Counter,
    assert_same,
    assert_whole,
    plain,
    plain_runs,
    rand,
    slow,
    use_route,
    warm,
)

import xpcompile
from xpcompile import (
    FallbackWarning,
    callback,
    check,
    cond,
    fori_loop,
    scan,
    while_loop,
    xp_compile,
)


def jacobi(a, b, rtol=1e-6, maxiter=100, *, xp):
    diagonal = xp.linalg.diagonal(a)
    bound = max(1e-14, rtol / 2) * xp.linalg.vector_norm(b)

    def unconverged(k, x):
        return (xp.linalg.vector_norm(b - a @ x) > bound) & (k < maxiter)

    return while_loop(unconverged, lambda k, x: (k + 1, x + (b - a @ x) / diagonal), (0, b))


def system(n):
    return rand(n, n) + 4 * n * torch.eye(n), rand(n)


@pytest.mark.parametrize(
    "route",
    [
        pytest.param("dynamo", marks=pytest.mark.main_path),
        "trace",
    ],
    indirect=True,
)
def test_sizes_and_tolerances_that_never_repeat(route):
    counter = Counter("aot_eager")
    solve = counter.compile(jacobi)
    for n in range(3, 28):
        arguments = (*system(n), 10.0 ** (-n / 3), 100 + n)
        assert_same(solve(*arguments), plain(solve, *arguments))
    assert len(counter.graphs) <= 3
    # Tracing may take the first few calls.
    assert counter.runs >= (25 if route == "dynamo" else 20)


@pytest.mark.main_path
def test_traced_sizes_are_whole_by_their_third_call(monkeypatch):
    use_route("trace", monkeypatch)
    counter = Counter("aot_eager")
    solve = counter.compile(jacobi)
    for n in range(3, 28):
        arguments = (*system(n), 10.0 ** (-n / 3), 100 + n)
        for _ in range(2):
            solve(*arguments)
        assert_whole(counter, solve, *arguments)
    assert len(counter.graphs) <= 3


@pytest.mark.main_path
def test_new_callback_does_not_recompile(counter):
    def fn(x, n, report):
        return fori_loop(0, n, lambda i, v: callback(report, v) or (v + 1,), (x,))

    compiled = counter.compile(fn)
    for n in range(2, 8):
        seen = []
        compiled(torch.zeros(()), n, seen.append)
        assert seen == list(range(n))
    assert (len(counter.graphs), counter.runs) == (2, 3)


@pytest.mark.main_path
def test_sizes_and_tolerances_on_inductor():
    solve = xp_compile(jacobi, strict=True)
    for n in range(3, 28):
        arguments = (*system(n), 10.0 ** (-n / 3))
        before = plain_runs(solve)
        result = solve(*arguments)
        assert plain_runs(solve) == before or n < 6
        assert_same(result, plain(solve, *arguments))
    assert xpcompile.stats(solve).compiles <= 3


def test_trip_count_does_not_recompile(counter):
    fn = counter.compile(lambda x, n: fori_loop(0, n, lambda i, v: (torch.cos(v) + i,), (x,)))
    for n in (*range(2, 31), 5000):
        x = rand(3)
        assert_same(fn(x, n), plain(fn, x, n))
    assert (len(counter.graphs), counter.runs) == (2, 27)


def test_memory_does_not_grow_with_the_trip_count():
    fn = xp_compile(lambda x, n: fori_loop(0, n, lambda i, v: (v / 2 + 1,), (x,)), strict=True)
    for n in (2, 3, 4):
        fn(rand(100), n)
    tracemalloc.start()
    (result,) = fn(rand(100), 50_000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_same(result, torch.full((100,), 2.0, dtype=torch.float64))
    assert peak < 50_000


@pytest.mark.parametrize("backend", ["inductor", slow(Counter("inductor"))], ids=["own", "traced"])
@pytest.mark.main_path
def test_everything_on_inductor(backend):
    seen = []

    def fn(x, *, xp):
        def body(i, a, b, out):
            check(xp.all(xp.isfinite(a)), "diverged")
            callback(seen.append, a)
            out[i] = scan(lambda c, e: (c + e, None), 0.0, a)[0]
            return b, cond(i % 2 == 0, lambda: a + x[i], lambda: a), out

        swapped = fori_loop(0, 5, lambda i, a, b: (b, a), (x, -x))
        return fori_loop(0, 3, body, (*swapped, xp.zeros_like(x)))

    compiled = xp_compile(fn, strict=True, torch={"backend": backend})
    for _ in range(2):
        x = rand(3)
        assert_same(compiled(x), plain(compiled, x))
        assert_same(seen[:3], seen[3:])
        seen.clear()
    with pytest.raises(ValueError, match="diverged"):
        compiled(x / 0)


def test_results_of_two_calls_are_separate():
    fn = xp_compile(lambda x: fori_loop(0, 3, lambda i, v: (v * 2,), (x,))[0], strict=True)
    first, second = fn(torch.ones(2)), fn(torch.zeros(2))
    assert (first.tolist(), second.tolist()) == ([8, 8], [0, 0])


def test_index_at_a_tensor_is_a_view(tracer_only):
    def fn(m, i):
        m = m.clone()
        row = m[i]
        row += 1
        m[:, i] *= 2
        m[i, i + 1] = 5.0
        return m, row + 0

    counter = Counter("aot_eager")
    compiled = counter.compile(fn)
    warm(compiled, rand(3, 3), torch.tensor(0))
    if torch.__version__ >= "2.16":  # Its Dynamo guards on the sign of an index.
        warm(compiled, rand(3, 3), torch.tensor(-3))
    assert_whole(counter, compiled, rand(3, 3), torch.tensor(-2))


def start_needs_none(a, n):
    return fori_loop(0, n, lambda i, x: (x * a,), (1,))[0]


def unused_carry(v, n):
    return fori_loop(0, n, lambda i, x, error: (x * v, torch.sqrt((x - x).sum())), (v, 0.0))[0]


def nested(v, n):
    def body(i, x):
        x = cond(i % 2 == 0, lambda: torch.sin(x) * v, lambda: x)
        return (scan(lambda c, e: (c * v[i % 3] + e, c * e), 0.5, x)[1],)

    return fori_loop(0, n, body, (v,))[0]


def untaken_root(v, n):
    return cond(v.sum() > 0, lambda: v * 2, lambda: torch.sqrt(-v))


@pytest.mark.parametrize("backend", ["inductor", "aot_eager"])
@pytest.mark.parametrize("fn", [slow(start_needs_none), unused_carry, slow(nested), untaken_root])
def test_gradients(fn, backend):
    compiled = xp_compile(fn, strict=True, torch={"backend": backend})
    v = torch.tensor([2.0, 0.5, 1.5], dtype=torch.float64, requires_grad=True)
    n = torch.tensor(3)
    expected = torch.autograd.grad(fn(v, n).sum(), v)
    assert_same(torch.autograd.grad(compiled(v, n).sum(), v), expected)
    assert torch.autograd.gradcheck(lambda v: compiled(v, n), v)
    assert xpcompile.stats(compiled).compiles <= 2


@pytest.mark.parametrize("backend", ["inductor", "aot_eager"])
@pytest.mark.main_path
def test_gradient_of_a_loop_that_never_runs(backend, route):
    def fn(v, n):
        return fori_loop(0, n, lambda i, x: (torch.sqrt(x),), (v,))[0]

    compiled = xp_compile(fn, strict=True, torch={"backend": backend})
    v = torch.zeros(2, dtype=torch.float64, requires_grad=True)
    result = warm(compiled, v, torch.tensor(0))
    assert torch.autograd.grad(result.sum(), v)[0].tolist() == [1, 1]
    assert xpcompile.stats(compiled).compiles == 1


@pytest.mark.main_path
def test_backward_does_not_repeat_callbacks():
    seen = []

    def fn(v):
        return fori_loop(0, 2, lambda i, x: callback(seen.append, x) or (x * v,), (v,))[0]

    compiled = xp_compile(fn, strict=True, torch={"backend": "aot_eager"})
    v = torch.tensor(2.0, requires_grad=True)
    for _ in range(3):
        assert torch.autograd.grad(compiled(v), v)[0] == 12
    assert [x.item() for x in seen] == [2, 4] * 3


def test_a_counter_needs_no_gradient(counter):
    fn = counter.compile(lambda v: fori_loop(0, 2, lambda i, x, t: (x * v, t + 0.5), (v, 0.0)))
    x, t = fn(rand(2).requires_grad_())
    assert (x.requires_grad, t.requires_grad) == (True, False)


def impure_bodies(log):
    def appends(x):
        return fori_loop(0, 3, lambda i, v: log.append(1) or (v + 1,), (x,))[0]

    def counts(x):
        count = 0

        def body(i, v):
            nonlocal count
            count += 1
            return (v + count,)

        result = fori_loop(0, 3, body, (x,))[0]
        log.extend([1] * count)
        return result

    def writes_outside(x):
        total = torch.zeros(())
        fori_loop(0, 3, lambda i, v: (v + total.add_(1),), (x,))
        log.extend([1] * int(total))
        return total

    def untaken_branch(x):
        log.extend([1] * 3)
        return cond(x.sum() > 1e9, lambda: log.append(2) or print("no") or x, lambda: -x)

    return appends, counts, writes_outside, untaken_branch


@pytest.mark.parametrize("which", range(4))
def test_side_effects_in_a_body_happen_once_per_iteration(which, counter, capsys):
    log = []
    fn = impure_bodies(log)[which]
    compiled, x = counter.compile(fn, strict=False), rand(2)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        results = [compiled(x) for _ in range(4)]
    assert log == [1] * 12
    assert not capsys.readouterr().out
    assert [warning.category for warning in seen] == [FallbackWarning]
    assert_same(results, [fn(x)] * 4)


def test_function_that_reads_what_a_callback_changes(counter):
    seen, stop = [], {"now": False}

    def counted(x):
        callback(seen.append, x)
        return x * len(seen)

    def stopped(x):
        callback(lambda: stop.update(now=not stop["now"]))
        return x if stop["now"] else -x

    x = torch.ones(())
    for fn, expected in ((counted, [1, 2, 3, 4]), (stopped, [1, -1, 1, -1])):
        compiled = counter.compile(fn, strict=False)
        with pytest.warns(FallbackWarning, match="callback changes"):
            assert [compiled(x).item() for _ in range(4)] == expected


def test_callback_into_a_local_list(counter):
    def fn(x):
        history = []
        fori_loop(0, 2, lambda i, v: callback(history.append, v) or (v + 1,), (x,))
        return history

    with pytest.warns(FallbackWarning, match="itself creates"):
        assert_same(warm(counter.compile(fn, strict=False), torch.zeros(1)), fn(torch.zeros(1)))


def _counted(x):
    return xpcompile.while_loop(
        lambda n, y: y.sum() > 1, lambda n, y: (n + 1, y / 2), (torch.tensor(0), x)
    )[0]


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: int(_counted(x)),
        lambda x: float(xpcompile.scan(lambda n, v: (n + 1, v), torch.tensor(0.0), x)[0]),
        lambda x: xpcompile.fori_loop(
            0, 3, lambda i, n, y: (n + 1, y + n.item()), (torch.tensor(0.0), x)
        ),
    ],
    ids=["while_loop", "scan", "in the body"],
)
@pytest.mark.filterwarnings("ignore::xpcompile.FallbackWarning")
def test_a_carry_that_starts_as_a_literal_is_no_constant(counter, fn):
    compiled = counter.compile(fn, strict=False)
    for scale in (1, 2, 50, 3):
        assert_same(compiled(torch.ones(100) * scale), fn(torch.ones(100) * scale))
