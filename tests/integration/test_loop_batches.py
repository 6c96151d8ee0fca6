"""A loop on an accelerator runs several steps for each read of its condition. Here the CPU does."""

import pytest
import torch
from support import assert_served

import xpcompile
from xpcompile._core.backend import batching
from xpcompile._core.runtime import kernels


@pytest.fixture
def reads(monkeypatch):
    """Forces the batches, and lists the steps that each run of a loop has launched."""
    launched, loop = [], kernels.loop_in_batches

    def counting(body, *inputs):
        steps = []
        launched.append(steps)
        return loop(lambda *xs: steps.append(xs) or body(*xs), *inputs)

    monkeypatch.setattr(batching, "is_read_slow", lambda condition: True)
    monkeypatch.setattr(kernels, "loop_in_batches", counting)
    return launched


def descend(x, tolerance):
    """A step in vain would change the result, and would soon index out of bounds."""
    table, position = (
        torch.linspace(0.5, 0.9, 24, dtype=x.dtype),
        torch.zeros((), dtype=torch.int64),
    )
    for steps in range(100):
        if x.abs().max() < tolerance or position == 24:
            return x, steps
        x, position = torch.sin(x) * table[position], position + 1
    return x, -1


def test_results_and_steps_are_exactly_those_of_reading_at_each_step(reads, monkeypatch):
    x = torch.rand(19, dtype=torch.float64)
    tolerances = [0.9 * 0.6**k for k in range(20)]

    def results():
        fast = xpcompile.xp_compile(descend, strict=True)
        for tolerance in tolerances[3:9]:
            fast(x, tolerance)
        reads.clear()
        return [assert_served(fast, x, tolerance) for tolerance in tolerances]

    batched, launched = results(), list(map(len, reads))
    monkeypatch.setattr(batching, "is_read_slow", lambda condition: False)
    stepwise = results()
    assert not reads
    torch.testing.assert_close(batched, stepwise, rtol=0, atol=0)
    assert set(launched) <= {0, 1, 3, 7, 15, 23, 31}
    assert len({steps for _, steps in batched}) > 10
    assert batched[-1][1] == 24


def drawing(x):
    while x.sum() > 1:
        x = x * torch.rand_like(x)
    return x


def factorizing(x):
    while x.sum() > 1:
        x = torch.linalg.eigvalsh(torch.diag(x)) / 2
    return x


@pytest.mark.parametrize("fn", [drawing, factorizing])
def test_a_step_that_has_an_effect_or_may_raise_never_runs_in_vain(fn, reads):
    fast = xpcompile.xp_compile(fn, strict=True)
    for k in range(4):
        fast(torch.full((4,), 9.0 + k))
    assert xpcompile.stats(fast).compiled_calls
    assert not reads
