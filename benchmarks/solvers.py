"""Times SciPy's own solvers, wrapped on default settings, against themselves."""

import functools
import warnings

import numpy as np
import scipy.optimize
import scipy.sparse
from scipy.optimize.elementwise import find_root
from scipy.sparse import linalg
from timing import take_turns, warm_up

import xpcompile

HEADER = "call", "xpcompile", "SciPy", "ratio", "served"
RNG = np.random.default_rng(0)


def _laplacian(rows, columns):
    def line(n):
        return scipy.sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(n, n))

    return scipy.sparse.kronsum(line(rows), line(columns), format="csr")


def _cubic(x, c):
    return x**3 - 2 * x - c


def _slope(x, c):
    return 3 * x**2 - 2


def _calls():
    """Yield the name of each call, its function, its arguments and its keywords."""
    factor = RNG.normal(size=(64, 64))
    systems = {
        "dense, 64 unknowns": factor @ factor.T / 64 + 0.1 * np.eye(64),
        "sparse, 1,000 unknowns": _laplacian(25, 40),
    }
    for solver in (linalg.cg, linalg.bicgstab, linalg.cgs, linalg.minres):
        for name, A in systems.items():
            b = RNG.normal(size=A.shape[0])
            yield f"`{solver.__name__}`, {name}", solver, (A, b), {"rtol": 1e-10}
    large = _laplacian(1000, 1000), RNG.normal(size=10**6)
    yield "`cg`, sparse, a million unknowns, 100 steps", linalg.cg, large, {"maxiter": 100}
    c = RNG.uniform(1, 9, 100)
    yield "`newton`, 100 roots", scipy.optimize.newton, (_cubic, c * 0 + 3, _slope), {"args": (c,)}
    yield "`find_root`, 100 roots", find_root, (_cubic, (c * 0, c * 0 + 5)), {"args": (c,)}


def _solution(result):
    return result[0] if type(result) is tuple else getattr(result, "x", result)


def race():
    """For each call: its name, the seconds wrapped and plain, and whether a graph has served it."""
    warnings.simplefilter("ignore", xpcompile.FallbackWarning)
    for name, fn, args, kwargs in _calls():
        wrapped = xpcompile.wrap(fn)
        xpcompile.clear(wrapped)
        ours, theirs = (functools.partial(x, *args, **kwargs) for x in (wrapped, fn))
        for _ in range(2):
            warm_up(ours)
        served, expected = xpcompile.stats(wrapped).compiled_calls, _solution(theirs())
        np.testing.assert_allclose(
            _solution(ours()), expected, atol=1e-6 * np.max(np.abs(expected))
        )
        is_served = xpcompile.stats(wrapped).compiled_calls > served
        yield name, *take_turns({"ours": ours, "theirs": theirs}).values(), is_served
