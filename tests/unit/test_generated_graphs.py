"""The passes for speed together, on generated graphs that repeat nodes and write through views."""

import random

import pytest
import torch
from graphs import run, trace
from support import slow

from xpcompile._core.passes import speedups

pytestmark = pytest.mark.usefixtures("fake_mode")

#: Each takes two 3-by-3 matrices and two constants, and gives a matrix.
ON_MATRICES = [
    lambda a, b, c, d: a + b,
    lambda a, b, c, d: a * c,
    lambda a, b, c, d: a.sin(),
    lambda a, b, c, d: a.clone(),
    lambda a, b, c, d: a.t(),
    lambda a, b, c, d: a.t().reshape(-1).view(3, 3),
    lambda a, b, c, d: a.sort(0).values,
    lambda a, b, c, d: a.sort(1).values[:1].repeat(3, 1),
    lambda a, b, c, d: a.roll(1, 0),
    lambda a, b, c, d: a.roll(-1, 0),
    lambda a, b, c, d: a - b.sum(1, keepdim=True),
    lambda a, b, c, d: a * torch.where(a[0] > 0.5, b.cos().sum(1), a.sin().sum(1)),
    lambda a, b, c, d: torch.empty(3, 3, dtype=a.dtype).copy_(a),
    lambda a, b, c, d: a.add_(1),
    lambda a, b, c, d: (a[1, 2].copy_(d), a)[1],
    lambda a, b, c, d: (a[0].mul_(-1), b)[1],
]
#: These give a constant, or a single number that only looks like one.
ON_CONSTANTS = [
    lambda a, b, c, d: c + d,
    lambda a, b, c, d: c.view(1)[0],
    lambda a, b, c, d: c.mul_(-2),
    lambda a, b, c, d: c.view(1).add_(a[0, 0]).view(()),
    lambda a, b, c, d: torch.full((), 0.5, dtype=a.dtype),
]


def program(seed):
    def fn(_, x):
        rng = random.Random(seed)
        matrices, constants = [x * 1], [torch.ones((), dtype=x.dtype)]
        calls = []
        for _ in range(14):
            op = rng.choice(ON_MATRICES + ON_CONSTANTS)
            calls.append((op, rng.choices(matrices, k=2) + rng.choices(constants, k=2)))
            for op, args in (calls[-1], rng.choice(calls)):
                (matrices if op in ON_MATRICES else constants).append(op(*args))
        return [y * 1 for y in rng.sample(matrices + constants, 12)] + matrices[-2:]

    return fn


@pytest.mark.parametrize("start", [0, *map(slow, range(40, 400, 40))])
def test_results_stay_the_same(start):
    for seed in range(start, start + 40):
        fn, x = program(seed), torch.rand(3, 3, dtype=torch.float64)
        found = run(speedups.quicken(trace(fn, x)), x)
        torch.testing.assert_close(list(found), fn(None, x), msg=f"seed {seed}")
