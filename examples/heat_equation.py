"""A time stepper in plain NumPy, which changes its argument in place, as one compiled loop."""

import sys
import timeit

import numpy as np

import xpcompile


def diffuse(u, rate, steps):
    """Advance the heat equation in place, and return the hottest temperature after each step."""
    hottest = np.empty(steps)
    for t in range(steps):
        u[1:-1, 1:-1] += rate * (
            u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]
        )
        hottest[t] = u.max()
    return hottest


def plate():
    u = np.zeros((128, 128))
    u[48:80, 48:80] = 100.0
    return u


def milliseconds(fn):
    return min(timeit.repeat(lambda: fn(plate(), 0.2, 200), number=1, repeat=5)) * 1e3


def main():
    fast = xpcompile.xp_compile(diffuse, numpy="torch", strict=True)
    for _ in range(3):  # The graph serves the third call.
        ours, theirs = plate(), plate()
        hottest = fast(ours, 0.2, 200)
        np.testing.assert_allclose(hottest, diffuse(theirs, 0.2, 200))
        np.testing.assert_allclose(ours, theirs)

    print(f"The centre has cooled to {hottest[-1]:.1f} degrees.")
    print(f"NumPy {milliseconds(diffuse):.1f} ms, compiled {milliseconds(fast):.1f} ms")
    stats = xpcompile.stats(fast)
    print(f"graphs: {stats.compiles}, compiled calls: {stats.compiled_calls}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
