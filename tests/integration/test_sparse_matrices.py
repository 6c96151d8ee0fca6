"""Products with SciPy's sparse matrices are part of a graph on NumPy input."""

import gc
import weakref

import numpy as np
import pytest
import scipy.sparse
from scipy.sparse.linalg import LinearOperator
from support import assert_as_plain, assert_served, warm

from xpcompile import FallbackWarning

RNG = np.random.default_rng(0)


def matrix(kind="csr_array", dtype=float):
    values = RNG.normal(size=(7, 5)) * (RNG.random((7, 5)) < 0.5) * 9
    return getattr(scipy.sparse, kind)((values * (1 + 2j if dtype is complex else 1)).astype(dtype))


def check(counter, fn, make_args):
    fast = counter.compile(fn, numpy="torch")
    for _ in range(2):
        fast(*make_args())
    for _ in range(3):
        assert_served(fast, *make_args())
    assert len(counter.graphs) == 1
    return fast


@pytest.mark.parametrize("form", ["csr", "csc", "coo", "dia", "bsr", "lil"])
def test_one_graph_serves_any_entries(counter, form):
    def fn(A, x, block):
        y = A @ x
        return np.tanh(y) @ A, A.T.dot(y + 1), (A @ block).sum(0), A.diagonal() * 2, A.shape

    check(
        counter, fn, lambda: (matrix(f"{form}_array"), RNG.normal(size=5), RNG.normal(size=(5, 3)))
    )


@pytest.mark.parametrize("dtype", [int, np.float32, complex])
def test_other_dtypes_and_layouts(counter, dtype):
    def fn(A, x):
        return np.conj(A).T @ (A * x[::2]) + 1, A * x[::2].astype(A.dtype)[:, None]

    check(counter, fn, lambda: (matrix("csr_matrix", dtype), RNG.normal(size=10)))


def test_a_captured_matrix_may_change(counter):
    A = matrix()
    fast = check(counter, lambda x: abs(A @ x), lambda: (RNG.normal(size=5),))
    A.data *= 2
    assert_served(fast, RNG.normal(size=5))
    A = matrix()
    assert_served(fast, RNG.normal(size=5))


def test_a_change_to_its_data_is_seen(counter):
    def fn(A, data, x):
        data *= 2
        return A @ x + 1

    def call(is_shared):
        A = scipy.sparse.eye_array(5, format="csr")
        return fast(A, A.data if is_shared else np.ones(5), np.ones(5))[0]

    fast = counter.compile(fn, numpy="torch")
    assert [call(is_shared) for is_shared in (False, False, False, True)] == [2, 2, 2, 3]
    assert counter.runs == 1


@pytest.mark.parametrize("use", [lambda A, x: (A * x).sum(), lambda A, x: A.toarray() @ x])
def test_any_other_use_runs_plain(counter, use):
    with pytest.warns(FallbackWarning, match="a sparse matrix for more than products"):
        A, x = matrix(), RNG.normal(size=5)
        assert warm(counter.compile(use, numpy="torch", strict=False), A, x) == pytest.approx(
            use(A, x)
        )


def test_a_wrong_shape_raises(counter):
    fast = check(counter, lambda A, x: A @ x + 1, lambda: (matrix(), RNG.normal(size=5)))
    assert assert_as_plain(fast, matrix()[:, :4], RNG.normal(size=5))[0] == "ValueError"


def test_no_matrix_is_kept(counter):
    fast, A = counter.compile(lambda A, x: A @ x + 1, numpy="torch"), matrix()
    warm(fast, A, np.ones(5))
    reference = weakref.ref(A)
    del A
    gc.collect()
    assert (reference(), counter.runs) == (None, 1)


@pytest.mark.filterwarnings("ignore::xpcompile.FallbackWarning")
def test_a_diagonal_that_is_a_view_stays_one(counter):
    def mending(A, x):
        diagonal = A.diagonal()
        diagonal[diagonal == 0] = 1
        return x / diagonal

    mend = counter.compile(mending, numpy="torch", strict=False)
    take = counter.compile(lambda A, x: (A.diagonal(), x + 1), numpy="torch", strict=False)
    for first in (1.0, 1.0, 1.0, 1.0, 0.0):
        A = scipy.sparse.diags_array([first, 2.0, 3.0])
        mend(A, np.ones(3))
        assert A.diagonal()[0] == 1
        assert np.shares_memory(take(A, np.ones(3))[0], A.data)


@pytest.mark.parametrize("name", ["dot", "__matmul__"])
@pytest.mark.parametrize("convert", [lambda A: A, lambda A: A.toarray()])
def test_a_bound_product_takes_any_matrix(counter, convert, name):
    def operator():
        return LinearOperator((7, 5), getattr(convert(matrix()), name), dtype=float)

    check(counter, lambda A, x: A.matvec(x) + 1, lambda: (operator(), RNG.normal(size=5)))


def test_a_matrix_multiplies_from_either_side(counter):
    check(counter, lambda A, x: (A * x) * A, lambda: (matrix("csr_matrix"), RNG.normal(size=5)))


@pytest.mark.filterwarnings("ignore::xpcompile.FallbackWarning")
def test_a_patched_product_is_seen(counter, monkeypatch):
    fast = counter.compile(lambda A, x: A @ x + 1, numpy="torch", strict=False)
    warm(fast, A := matrix(), np.ones(5))
    monkeypatch.setattr(type(A), "_matmul_vector", lambda self, x: x * 7, raising=False)
    assert warm(fast, A, np.ones(5)).tolist() == [8] * 5
