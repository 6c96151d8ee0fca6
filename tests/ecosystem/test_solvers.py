"""SciPy's own solvers compile whole, as they are written."""

import numpy as np
import pytest
import scipy.optimize
import scipy.sparse
import torch
from scipy.integrate import tanhsinh
from scipy.optimize.elementwise import find_minimum, find_root
from scipy.sparse import linalg
from support import (
    Counter,
    assert_as_plain,
    assert_same,
    assert_served,
    auto,
    plain_runs,
    slow,
    warm_in_background,
)

import xpcompile
from xpcompile import FallbackWarning
from xpcompile.testing import assert_compiles

RNG = np.random.default_rng(0)
N = 24
KRYLOV = [linalg.cg, linalg.bicgstab, linalg.cgs, linalg.minres]


def vector(n=N):
    return RNG.normal(size=n)


def dense(n=N):
    factor = RNG.normal(size=(n, n))
    return factor @ factor.T / n + 2 * np.eye(n)


def sparse(n=N, kind=scipy.sparse.csr_array):
    """Each has another number of entries."""
    matrix = dense(n)
    return kind(matrix * (abs(matrix) > 0.15))


def operator(n=N):
    matrix = dense(n)
    return linalg.LinearOperator((n, n), lambda v: matrix @ v, dtype=float)


def check_whole(fn, make_call, *, backend="eager", warm_up=3, graphs=1):
    """After the warm-up, each new call must run one graph and equal the plain call."""
    counter = Counter(backend)
    fast = counter.compile(fn, numpy="torch")
    for i in range(warm_up + 3):
        (args, kwargs), runs, before = make_call(), counter.runs, plain_runs(fast)
        assert_same(fast(*args, **kwargs), fn(*args, **kwargs), 1e-6)
        assert i < warm_up or (counter.runs, plain_runs(fast)) == (runs + 1, before)
    assert len(counter.graphs) == graphs
    return fast


@pytest.mark.parametrize("solver", [*KRYLOV[:2], *map(slow, [*KRYLOV[2:], linalg.tfqmr])])
def test_any_tolerance_and_any_limit(solver):
    """Some calls reach `maxiter`, and so have it as their `info`."""

    def call():
        options = {"rtol": 10 ** -RNG.uniform(4, 10), "maxiter": int(RNG.integers(2, 30))}
        return (dense(), vector(), vector()), options

    check_whole(solver, call)


@pytest.mark.main_path
def test_on_inductor():
    check_whole(linalg.cg, lambda: ((sparse(), vector()), {}), backend="inductor")


@pytest.mark.parametrize("solver", [linalg.cg, *map(slow, KRYLOV[1:])])
@pytest.mark.parametrize("make", [sparse, operator])
def test_other_operators(solver, make):
    def call():
        weights = RNG.uniform(1, 2, N)
        M = linalg.LinearOperator((N, N), lambda v: weights * v)
        return (make(), vector()), {"M": scipy.sparse.diags_array(weights) if make is sparse else M}

    check_whole(solver, call)


@pytest.mark.parametrize("dtype", [complex, slow(np.float32)])
def test_other_dtypes(dtype):
    check_whole(
        linalg.cg, lambda: ((dense().astype(dtype), vector().astype(dtype)), {"rtol": 1e-6})
    )


@pytest.mark.parametrize("make", [dense, sparse])
def test_any_size(make):
    sizes = iter(range(10, 100, 3))
    check_whole(linalg.cg, lambda: ((make(n := next(sizes)), vector(n)), {}), graphs=2)


@pytest.mark.slow
def test_lsqr():
    """Its operator caches its adjoint in a branch, and a helper branches on the data."""
    check_whole(linalg.lsqr, lambda: ((sparse()[:, :10], vector()), {}), warm_up=2)


def test_inside_the_users_own_loop():
    def steps(A, u, count):
        for _ in range(count):
            u, _ = linalg.cg(A, u * 2, rtol=1e-10)
        return u

    check_whole(steps, lambda: ((dense(), vector(), int(RNG.integers(2, 20))), {}))


def test_special_cases_are_as_when_plain(counter):
    fast = counter.compile(linalg.bicgstab, numpy="torch", strict=False)
    for _ in range(3):
        fast(dense(), vector())
    rotation, first = np.kron(np.eye(N // 2), [[0.0, 1], [-1, 0]]), np.eye(N)[0].copy()
    assert assert_served(fast, rotation, first)[1] == -11  # A breakdown.
    for A, b in [(dense(), np.zeros(N)), (np.eye(N), vector()), (dense(), vector() * np.nan)]:
        assert_as_plain(fast, A, b)
    assert assert_as_plain(fast, dense(), vector(N - 1))[0] == "ValueError"


@pytest.mark.slow
def test_an_error_from_the_data(counter):
    fast = counter.compile(lambda A, b, M: linalg.minres(A, b, M=M), numpy="torch", strict=False)
    for _ in range(3):
        fast(dense(), vector(), np.eye(N))
    assert_served(fast, dense(), vector(), dense())
    assert assert_as_plain(fast, dense(), vector(), -dense()) == (
        "ValueError",
        "indefinite preconditioner",
    )


def test_a_callback_sees_each_iterate_once(counter):
    fast = counter.compile(linalg.cg, numpy="torch", strict=False)
    for _ in range(3):
        fast(dense(), vector())
    with pytest.warns(FallbackWarning, match="side effect"):
        for _ in range(4):
            A, b, ours, theirs = dense(), vector(), [], []
            fast(A, b, callback=lambda x, seen=ours: seen.append(x.copy()))
            linalg.cg(A, b, callback=lambda x, seen=theirs: seen.append(x.copy()))
            assert_same(ours, theirs)
    assert_served(fast, dense(), vector())


def cubic(x, c):
    return x**3 - c


DERIVATIVES = {"fprime": lambda x, c: 3 * x**2, "fprime2": lambda x, c: 6 * x}


@pytest.mark.parametrize("order", [0, 1, 2])
def test_newton(order):
    def call():
        options = dict(list(DERIVATIVES.items())[:order])
        return (cubic, RNG.uniform(1, 3, N)), {"args": (RNG.uniform(1, 9, N),), **options}

    check_whole(scipy.optimize.newton, call)


def test_newtons_full_output_and_failures(counter):
    def solve(start, c, maxiter):
        options = {"args": (c,), "maxiter": maxiter, "full_output": True}
        return scipy.optimize.newton(cubic, start, DERIVATIVES["fprime"], **options)

    fast, c = counter.compile(solve, numpy="torch", strict=False), RNG.uniform(1, 9, N)
    for _ in range(3):
        result = fast(c, c, 50)
    assert counter.runs == 1
    assert_same(result._asdict(), solve(c, c, 50)._asdict())
    as_dict = lambda *args: fast(*args)._asdict()  # noqa: E731
    assert assert_as_plain(as_dict, c + 9, c, 2)[0] == "RuntimeError"
    assert assert_as_plain(as_dict, c * (c > 3), c, 50)["zero_der"].any()


@pytest.mark.parametrize("method", ["del2", "iteration"])
def test_fixed_point(method):
    def shrink(x, c):
        return np.sqrt(c / (x + 1))

    def call():
        return (shrink, RNG.uniform(1, 3, N)), {"args": (RNG.uniform(1, 9, N),), "method": method}

    check_whole(scipy.optimize.fixed_point, call)


def roots(c, *, xp):
    return find_root(cubic, (c * 0, c + 2), args=(c,))


def minima(c, *, xp):
    return find_minimum(lambda x, c: xp.cosh(x - c), (c - 9, c + 1, c + 8), args=(c,))


def integrals(c, *, xp):
    return tanhsinh(lambda x: xp.exp(-x * x), c * 0, c)


@pytest.mark.parametrize("array", [np.asarray, torch.asarray])
@pytest.mark.parametrize("fn", [roots, slow(minima), slow(integrals)])
def test_arrays_that_shrink_say_so_and_compile_nothing(fn, array, counter):
    fast = counter.compile(fn, numpy="torch", strict=False)
    with pytest.warns(
        FallbackWarning, match="shrinks by a mask|changes the list|the body of a loop reads"
    ) as caught:
        for _ in range(12):
            c = array(RNG.uniform(1, 9, N))
            with xpcompile.mode("off"):
                expected = fast(c)
            assert_same(dict(fast(c)), dict(expected))
    assert (len(caught), counter.graphs) == (1, [])


def test_a_solver_that_cannot_be_rewritten_is_a_host_call(counter):
    def fn(A, b):
        return np.tanh(linalg.gmres(A, b * 2)[0]) + 1

    check_whole(fn, lambda: ((dense(), vector()), {}))


def ill_conditioned():
    basis, _ = np.linalg.qr(RNG.normal(size=(N, N)))
    return basis * np.logspace(0, 7, N) @ basis.T


def test_validation_keeps_a_graph_that_magnifies_rounding(untimed):
    fast, A, b = auto(linalg.cg, numpy="torch"), ill_conditioned(), vector()
    warm_in_background(fast, A, b, maxiter=40)
    (x, _), (expected, _) = fast(A, b, maxiter=40), linalg.cg(A, b, maxiter=40)
    assert xpcompile.stats(fast).compiled_calls == 1
    assert np.abs(x - expected).max() > 1e-7 * np.abs(expected).max()


def test_assert_compiles_allows_for_a_loop_that_magnifies_rounding(counter):
    fast = counter.compile(linalg.cg, numpy="torch")
    assert_compiles(fast, ill_conditioned(), vector(), maxiter=40)


def test_validation_drops_a_graph_that_is_wrong(untimed, monkeypatch):
    from xpcompile._core.ir import numpy_kernels
    from xpcompile._ext.numpy.runtime import sparse as kernel

    fast, A, b, product = auto(linalg.cg, numpy="torch"), sparse(), vector(), kernel.product
    for _ in range(2):
        fast(A, b)
    assert xpcompile.wait(300)
    numpy_kernels._function.cache_clear()
    monkeypatch.setattr(kernel, "product", lambda *args: product(*args) * (1 + 1e-6))
    with pytest.warns(FallbackWarning, match="another answer"):
        assert_same(fast(A, b), linalg.cg(A, b))
    fast(A, b)
    assert xpcompile.stats(fast).compiled_calls == 0
