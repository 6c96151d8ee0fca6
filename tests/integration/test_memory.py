"""Warming up computes and copies nothing large that the plain call would not."""

import sys
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import torch
from support import assert_served, auto, run_python, served, warm_in_background

from xpcompile import stats

pytestmark = pytest.mark.usefixtures("untimed")


def peak_mib(work, *args):
    """The most memory that Python and NumPy hold during `work`."""
    tracemalloc.start()
    try:
        work(*args)
        return tracemalloc.get_traced_memory()[1] / 2**20
    finally:
        tracemalloc.stop()


def test_a_broadcast_array_that_would_not_fit_in_memory():
    rows = np.broadcast_to(np.ones(1000), (10**12, 1000))
    assert served(lambda a, xp: xp.sum(a[:2]), rows, numpy="torch")(rows) == 2000


@pytest.mark.parametrize(
    "huge", [np.broadcast_to(1.0, 10**12), torch.ones(1).expand(10**12)], ids=type
)
def test_a_view_of_such_an_array_is_returned(huge):
    fast = auto(lambda x: (x[1:], x[:2] * 2), numpy="torch")
    warm_in_background(fast, huge)
    assert fast(huge)[0].shape == (10**12 - 1,)
    assert stats(fast).compiled_calls


def test_sliding_windows_are_not_copied():
    windows = np.lib.stride_tricks.sliding_window_view(np.arange(20_000.0), 1000)  # As if 145 MiB
    fast = served(lambda a, xp: xp.max(a, axis=1), windows[:2], numpy="torch")
    assert peak_mib(warm_in_background, fast, windows) < 30


def test_the_validation_does_not_copy_a_table():
    table, rows = torch.ones(20_000, 1000, dtype=torch.float64), torch.arange(4)
    fast = served(lambda table, rows: table[rows] * 2, table[:9], rows)
    assert peak_mib(warm_in_background, fast, table, rows) < 30
    assert_served(fast, table, rows)


def test_a_view_of_a_read_only_array_stays_one_after_a_reversed_array():
    reverse = np.arange(6.0).reshape(2, 3)[::-1]
    fast = auto(lambda x, xp: (xp.reshape(x, (-1,)), x * 2), numpy="torch")
    warm_in_background(fast, reverse)
    values = pd.DataFrame(np.arange(6.0).reshape(2, 3), copy=False).to_numpy()
    for _ in range(2):
        flat, _ = warm_in_background(fast, values)
        assert np.shares_memory(flat, values)
        assert not flat.flags.writeable


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_a_branch_that_is_never_taken_is_not_computed():
    source = """
        import pathlib, torch, xpcompile
        from support import auto, remove_timing

        @auto
        def smallest_gap(x, *, xp):
            if xp.all(x[1:] >= x[:-1]):
                return xp.min(x[1:] - x[:-1])
            gaps = xp.abs(x[:, None] - x[None, :])
            return xp.min(xp.where(gaps > 0, gaps, xp.inf))

        def peak():
            return int(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])

        remove_timing()
        x, before = torch.arange(8000, dtype=torch.float64), peak()
        for _ in range(4):
            assert smallest_gap(x) == 1
            xpcompile.wait(300)
        print((peak() - before) // 1024, xpcompile.stats(smallest_gap).compiled_calls)
    """
    grown, compiled_calls = map(int, run_python(source).stdout.split())
    assert grown < 150  # The gaps would take 488 MiB.
    assert compiled_calls
