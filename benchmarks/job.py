"""One whole job in this process: ``job.py JOB CONTESTANT`` prints its seconds and a checksum.

The clock starts once SciPy, scikit-learn and the job's own array library are imported, so each
contestant pays for its own import. Set ``SCIPY_ARRAY_API=1`` for a job on tensors, and for
torch.compile and JAX, which need the array API.
"""

import functools
import gc
import os
import sys
import time
import warnings

import numpy as np
import scipy.integrate
import scipy.sparse.linalg
import scipy.special
import scipy.stats
import sklearn
from scipy.optimize.elementwise import find_root
from sklearn.decomposition import PCA
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

RNG = np.random.default_rng(0)

# A job yields its functions, each with the arguments of its calls or with a program that makes
# them. Only the calls are timed.


def three_functions(count):
    x = RNG.normal(size=(8, 16))
    for fn in (scipy.stats.zscore, scipy.stats.skew, scipy.special.logsumexp):
        yield functools.partial(fn, axis=-1), [(x,)] * count


def newton_sqrt(a, *, xp, loop):
    def far(x):
        return xp.max(xp.abs(x * x - a) / a) > 1e-12

    return loop(far, lambda x: ((x + a / x) / 2,), (a,))[0]


def solver():
    yield newton_sqrt, [(RNG.uniform(1, 1e6, 256),) for _ in range(5000)]


def python_sqrt(a):
    x = a
    while (abs(x * x - a) / a).max() > 1e-12:
        x = (x + a / x) / 2
    return x


def python_solver():
    yield python_sqrt, [(RNG.uniform(1, 1e6, 256),) for _ in range(5000)]


def lorenz96(t, x):
    return (np.roll(x, -1) - np.roll(x, 2)) * np.roll(x, 1) - x + 8.0


def ode():
    start = 8 + 0.01 * RNG.normal(size=40)

    def solve(fn):  # The system is chaotic, so only its first steps can be compared.
        return [scipy.integrate.solve_ivp(fn, (0, 400), start, rtol=1e-8, t_eval=[1.0]).y]

    yield lorenz96, solve


def bootstrap():
    sample = RNG.normal(size=10_000)

    def interval(fn):
        options = {"batch": 600, "vectorized": True, "rng": 0}
        return scipy.stats.bootstrap((sample,), fn, **options).confidence_interval

    yield scipy.stats.skew, interval


def resamples(count):
    sample = RNG.normal(size=500)
    yield scipy.stats.skew, [(RNG.choice(sample, 500),) for _ in range(count)]


def pipeline():
    x = RNG.normal(size=(40_000, 20))
    model = make_pipeline(StandardScaler(), PCA(5, svd_solver="full"), Ridge(solver="svd"))
    yield model.fit(x, x[:, 0]).predict, [(row[None],) for row in x]


def groups():
    samples = [(RNG.normal(size=n),) for n in RNG.integers(20, 2001, 20_000)]
    yield scipy.stats.zscore, samples
    yield scipy.stats.sem, samples


def many_functions():
    x = RNG.normal(size=100)
    for i in range(1000):
        yield eval(f"lambda x: (x * x * {i} + x).sum() / abs(x).max()"), [(x,)] * 20


def floats(count):
    x = RNG.uniform(0.1, 2, 200)
    yield scipy.stats.boxcox_llf, [(power, x) for power in np.linspace(-2, 2, count).tolist()]


def roots():
    def solve(c):
        return find_root(lambda x, c: x**3 - 2 * x - c, (c * 0, c * 0 + 5), args=(c,)).x

    yield solve, [(RNG.uniform(1, 9, 100),) for _ in range(8)]


def linear_systems():
    factor = RNG.normal(size=(64, 64))
    A = factor @ factor.T / 64 + 0.1 * np.eye(64)

    def solve(A, b):
        return scipy.sparse.linalg.cg(A, b, rtol=1e-10)[0]

    yield solve, [(A, b) for b in RNG.normal(size=(50_000, 64))]


def quartiles():
    yield scipy.stats.iqr, [(RNG.normal(size=100_000),)] * 2000


_THREE = "calls each of zscore, skew and logsumexp, 8 by 16"
#: By description: the job, and whether it is on tensors.
JOBS = {
    f"5,000 {_THREE}": (lambda: three_functions(5000), False),
    "22,000 calls each of those": (lambda: three_functions(22_000), False),
    "55,000 calls each of those": (lambda: three_functions(55_000), False),
    "a scikit-learn pipeline on 40,000 single rows": (pipeline, False),
    "solve_ivp on Lorenz 96, 40 variables": (ode, False),
    "50,000 calls of SciPy's cg, 64 unknowns": (linear_systems, False),
    "bootstrap of skew, n = 10,000": (bootstrap, False),
    "zscore and sem of 20,000 groups of 20 to 2,000 values": (groups, False),
    "boxcox_llf for 12,000 floats": (lambda: floats(12_000), False),
    "2,000 calls of iqr, n = 100,000": (quartiles, False),
    "1,000 resamples of skew, n = 500": (lambda: resamples(1000), False),
    "1,000 small functions, 20 calls each": (many_functions, False),
    f"tensors: 5,000 {_THREE}": (lambda: three_functions(5000), True),
    "tensors: 5,000 solves with while_loop, n = 256": (solver, True),
    "tensors: 5,000 solves with a Python loop, n = 256": (python_solver, True),
    "tensors: 8 calls of find_root": (roots, True),
}


def with_xpcompile(fn):
    import xpcompile

    if fn is newton_sqrt:
        return xpcompile.xp_compile(functools.partial(fn, loop=xpcompile.while_loop))
    return xpcompile.wrap(fn, numpy="torch")


def with_torch_compile(fn):
    import torch

    if fn is newton_sqrt:
        fn = functools.partial(fn, xp=torch, loop=torch.while_loop)
    return torch.compile(fn)


def with_jit(fn):
    import jax

    def loop(test, body, carry):
        return jax.lax.while_loop(lambda c: test(*c), lambda c: body(*c), carry)

    jax.config.update("jax_enable_x64", True)
    return jax.jit(functools.partial(fn, xp=jax.numpy, loop=loop) if fn is newton_sqrt else fn)


def with_numba(fn):
    import numba

    return numba.njit(fn, cache=True)


def plain(fn):
    return python_sqrt if fn is newton_sqrt else fn


CONTESTANTS = {
    "plain": plain,
    "xpcompile": with_xpcompile,
    "torch.compile": with_torch_compile,
    "jax.jit": with_jit,
    "Numba": with_numba,
}


def converter(contestant):
    """What makes this contestant's arrays for a job on tensors."""
    if contestant == "jax.jit":
        import jax

        jax.config.update("jax_enable_x64", True)
        return jax.numpy.asarray
    import torch

    return torch.from_numpy


def main(description, contestant):
    job, is_on_tensors = JOBS[description]
    sklearn.set_config(array_api_dispatch="SCIPY_ARRAY_API" in os.environ)
    warnings.simplefilter("ignore")
    work = list(job())
    if is_on_tensors:
        convert = converter(contestant)
        work = [(fn, [tuple(map(convert, args)) for args in calls]) for fn, calls in work]
    gc.collect()  # Otherwise chance decides who pays for collecting what the imports have made.
    started, results = time.perf_counter(), []
    for fn, calls in work:
        fn = CONTESTANTS[contestant](fn)
        results += calls(fn) if callable(calls) else [fn(*args) for args in calls]
    np.asarray(results[-1])  # JAX computes in the background.
    seconds = time.perf_counter() - started
    print(seconds, sum(float(np.abs(np.asarray(y)).sum()) for y in results))


if __name__ == "__main__":
    main(*sys.argv[1:])
