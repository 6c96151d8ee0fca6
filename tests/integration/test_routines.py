"""Whole routines, written as a user would write them, on Inductor and JAX against NumPy."""

import jax
import numpy as np
import pytest
import torch
from support import slow

import xpcompile
from xpcompile import check, cond, fori_loop, while_loop, xp_compile

jax.config.update("jax_enable_x64", True)


def kmeans(points, k, steps=10, *, xp):
    check(xp.all(xp.isfinite(points)), "points must be finite")

    def step(i, centres, labels):
        distances = xp.sum((points[:, None, :] - centres[None, :, :]) ** 2, axis=-1)
        labels = xp.argmin(distances, axis=1)
        members = xp.astype(labels[:, None] == xp.arange(k), points.dtype)
        counts = xp.sum(members, axis=0)[:, None]
        return xp.where(counts > 0, members.T @ points / xp.clip(counts, 1), centres), labels

    return fori_loop(0, steps, step, (points[:k, :], 0))


def kepler(mean, eccentricity, tol=1e-12, *, xp):
    """Newton's method over a batch."""

    def residual(angle):
        return angle - eccentricity * xp.sin(angle) - mean

    def step(k, angle):
        return k + 1, angle - residual(angle) / (1 - eccentricity * xp.cos(angle))

    return while_loop(lambda k, a: xp.any(xp.abs(residual(a)) > tol) & (k < 50), step, (0, mean))


def integrate(y, end, tol=1e-5, *, xp):
    """Heun's method with an adaptive step, on a pendulum."""

    def slope(y):
        return xp.stack([y[1], -xp.sin(y[0])])

    def step(t, h, state):
        h = xp.minimum(h, end - t)
        euler = state["y"] + h * slope(state["y"])
        heun = (state["y"] + euler + h * slope(euler)) / 2
        error = xp.linalg.vector_norm(heun - euler)
        t, state = cond(
            error <= tol,
            lambda: (t + h, {**state, "y": heun}),
            lambda: (t, {**state, "rejected": state["rejected"] + 1}),
        )
        return t, h * xp.clip(0.9 * xp.sqrt(tol / error), 0.2, 5.0), state

    _, _, state = while_loop(lambda t, *_: t < end, step, (0.0, 0.1, {"y": y, "rejected": 0}))
    return state["y"], state["rejected"]


@pytest.mark.parametrize("convert", [torch.asarray, jax.numpy.asarray], ids=["torch", "jax"])
@pytest.mark.parametrize(
    ("routine", "shape", "option"),
    [slow(kmeans, (50, 2), 3), (kepler, 20, 0.5), (integrate, 2, 1.0)],
)
def test_routine(routine, shape, option, convert):
    fn, rng = xp_compile(routine, strict=True), np.random.default_rng(0)
    for _ in range(2):
        x = rng.normal(size=shape)
        for actual, expected in zip(fn(convert(x), option), fn(x, option), strict=True):
            np.testing.assert_allclose(actual, expected, rtol=1e-9, strict=True)
    assert xpcompile.stats(fn).compiles == 1
