"""Prints a table in ``docs/speed.md``: NumPy code as it is written, beside NumPy and Numba."""

import os

os.environ |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}

import copy
import functools

import numba
import numpy as np
from scipy import stats
from timing import take_turns, warm_up

import xpcompile


def stencil(u, steps):
    for _ in range(steps):
        u[1:-1, 1:-1] += 0.2 * (
            u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]
        )
    return u


def n_body_step(position, velocity, mass, dt):
    apart = position[np.newaxis, :, :] - position[:, np.newaxis, :]
    squared = np.sum(apart**2, axis=2) + 0.01
    pull = mass / (squared * np.sqrt(squared))
    velocity += dt * np.sum(apart * pull[:, :, np.newaxis], axis=1)
    position += dt * velocity
    return position


def brusselator(t, y):
    """The right-hand side of a reaction with diffusion along a line."""
    n = y.size // 2
    u, v = y[:n], y[n:]
    rate = np.empty_like(y)
    rate[:n] = 1 + u * u * v - 4 * u
    rate[n:] = 3 * u - u * u * v
    rate[1 : n - 1] += 0.02 * (u[2:] - 2 * u[1:-1] + u[:-2])
    rate[n + 1 : -1] += 0.02 * (v[2:] - 2 * v[1:-1] + v[:-2])
    return rate


def log_posterior(theta, x, y):
    slope, intercept, sigma = theta[0], theta[1], np.exp(theta[2])
    prior = stats.norm.logpdf(slope, 0, 10) + stats.norm.logpdf(intercept, 0, 10)
    prior += stats.gamma.logpdf(sigma, 2.0)
    return prior + np.sum(stats.t.logpdf(y, 4.0, slope * x + intercept, sigma))


def cases():
    """Yield the name, the function and the arguments of each row."""
    rng = np.random.default_rng(0)
    for n in (32, 512):
        yield f"heat stencil, {n} by {n}, 50 steps", stencil, (rng.random((n, n)), 50)
    for n in (16, 512):
        bodies = rng.normal(size=(n, 3)), np.zeros((n, 3)), rng.random(n)
        yield f"N-body step, {n} bodies", n_body_step, (*bodies, 1e-6)
    for n in (100, 100_000):
        yield f"ODE right-hand side, {n:,} values", brusselator, (0.0, rng.random(n))
    data = rng.normal(size=3), rng.normal(size=200), rng.normal(size=200)
    yield "log-posterior of `scipy.stats` densities, 200 values", log_posterior, data


def race(fn, args):
    """Return the seconds of xpcompile, of NumPy, and of Numba unless it refuses the function."""
    runners = {"ours": xpcompile.xp_compile(fn, numpy="torch"), "NumPy": fn}
    try:
        jitted = numba.njit(fn)
        jitted(*copy.deepcopy(args))
        runners["Numba"] = jitted
    except numba.TypingError:
        pass
    expected = fn(*copy.deepcopy(args))
    for runner in runners.values():
        warm_up(functools.partial(runner, *copy.deepcopy(args)))
        np.testing.assert_allclose(runner(*copy.deepcopy(args)), expected, atol=1e-12)
    calls = {name: functools.partial(x, *copy.deepcopy(args)) for name, x in runners.items()}
    return take_turns(calls)


def main():
    print("| work | xpcompile | NumPy | Numba |\n|---|---|---|---|")
    for name, fn, args in cases():
        times = race(fn, args)
        ours = times["ours"]
        peers = (f"{times[x] / ours:.1f}" if x in times else "fails" for x in ("NumPy", "Numba"))
        shown = f"{ours * 1e6:.1f} µs" if ours < 1e-3 else f"{ours * 1e3:.1f} ms"
        print(f"| {name} | {shown} | {' | '.join(peers)} |", flush=True)


if __name__ == "__main__":
    main()
