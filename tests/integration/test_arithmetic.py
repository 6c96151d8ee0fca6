"""Faults of Inductor and of Dynamo's arithmetic, and a slice of ``./run sweep``."""

import re
import subprocess
import sys

import pytest
import torch
from support import ROOT, assert_same

from xpcompile import FallbackWarning, xp_compile


def test_what_inductor_gets_wrong():
    def fn(a, small, x, e, xp):
        flags = xp.astype(xp.astype(xp.arange(6) % 3, xp.bool), xp.float64)
        return xp.argmax(xp.abs(a.T)), xp.min(small), flags, torch.ldexp(x, e)

    a, small = torch.tensor([[1.0, 2, 3], [-9, 5, 6]]), torch.arange(100, 140, dtype=torch.uint8)
    args = a, small, torch.ones(2), torch.tensor([150.0, 2.0], dtype=torch.float64)
    fast = xp_compile(fn, strict=True)
    assert_same(fast(*args), xp_compile(fn, torch={"disable": True})(*args))


def test_signed_integers_wrap_around():
    def fn(x):
        return x + 1 > x, x * 2 // 2

    x = torch.tensor([2**31 - 1], dtype=torch.int32)
    assert_same(xp_compile(fn, strict=True)(x), fn(x))


def test_interpolated_bytes_run_plain():
    def fn(x):
        return torch.nn.functional.interpolate(x, (5, 5), mode="bilinear")

    x = torch.randint(0, 256, (1, 3, 4, 4), dtype=torch.uint8)
    fast = xp_compile(fn, when="first")
    with pytest.warns(FallbackWarning, match="interpolates integers"):
        assert all(fast(x).equal(fn(x)) for _ in range(3))


def test_a_size_that_is_rounded(counter):
    fast = counter.compile(lambda x: x.sum() * 0 + round(x.shape[0], -1))
    assert [fast(torch.ones(n)).item() for n in (12, 26, 37)] == [10, 30, 40]


@pytest.mark.parametrize(
    ("fn", "x"),
    [
        (lambda x: x.masked_fill(x > 3, -200), torch.arange(8, dtype=torch.int8)),
        (lambda x: torch.logcumsumexp(x, 0), torch.arange(2)),
        (lambda x: torch.full_like(x, 300), torch.arange(8, dtype=torch.int8)),
    ],
)
def test_what_a_kernel_refuses(fn, x):
    fast = xp_compile(fn, when="first")
    for _ in range(3):
        with pytest.raises(RuntimeError):
            fast(x)


@pytest.mark.slow
def test_a_slice_of_the_sweep():
    """In a process of its own, since importing torch's list of operators changes its settings."""
    command = [sys.executable, ROOT / "scripts" / "sweep.py", "--pick", "4", "--samples", "1"]
    done = subprocess.run([*command, "--jobs", "1"], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    assert sum(map(int, re.findall(r"(\d+) same", done.stdout))) >= 20
