"""Compiled functions in the workers of joblib and Dask, and on Dask's arrays."""

import dask.array as da
import joblib
import numpy as np
import pytest
import scipy.special
import torch
from support import assert_same, plain, rand, run_python, warm

import xpcompile
from xpcompile import fori_loop, xp_compile


@xp_compile(strict=True, torch={"backend": "eager"})
def iterate(x, *, xp):
    return fori_loop(0, 3, lambda i, v: (xp.cos(v) / xp.sum(v * v + 1),), (x,))[0]


@pytest.mark.slow
def test_joblib_with_a_function_that_travels_by_value():
    scale = [2]
    fn = xp_compile(lambda x, xp: xp.sin(x) * scale[0], strict=True, torch={"backend": "eager"})
    x = rand(4)
    with joblib.Parallel(n_jobs=2, batch_size=1) as parallel:
        for scale[0] in (2, 3):
            results = parallel(joblib.delayed(fn)(x) for _ in range(6))
            assert_same(results, [torch.sin(x) * scale[0]] * 6)


def test_joblib_with_a_wrapped_function():
    softmax = xpcompile.wrap(scipy.special.softmax, strict=True, torch={"backend": "eager"})
    x = rand(4)
    count = joblib.delayed(lambda fn: (warm(fn, x), xpcompile.stats(fn).compiles))
    for result in joblib.Parallel(n_jobs=2, batch_size=1)(count(softmax) for _ in range(4)):
        assert_same(result, (plain(softmax, x), 1))


POOLS = {
    "joblib": """
        import joblib
        counts = joblib.Parallel(n_jobs=2)(joblib.delayed(task)(fn) for _ in range(2))
    """,
    "dask": """
        from dask.distributed import Client
        with Client(n_workers=1, host="127.0.0.1", dashboard_address=None) as client:
            counts = list(client.run(task, fn).values())
    """,
}


@pytest.mark.slow
@pytest.mark.parametrize("pool", POOLS)
@pytest.mark.usefixtures("cache")
def test_compiling_in_the_background(pool):
    """Dask's workers are daemons, which `multiprocessing` would not let have children."""
    start = """
        import support, torch, xpcompile

        def task(fn):
            support.remove_timing()
            support.warm_in_background(fn, torch.ones(3))
            support.assert_served(fn, torch.rand(3))
            return xpcompile.stats(fn).compiles

        fn = support.auto(lambda x: x.sin() + 1)
    """
    assert run_python(f"{start}{POOLS[pool]}\n        print(sum(counts))").stdout == "1\n"


def test_dask_arrays_stay_lazy():
    def explode(block):
        raise AssertionError("computed")

    lazy = da.ones(4, chunks=2).map_blocks(explode, meta=np.empty(0))
    assert isinstance(iterate(lazy), da.Array)
    assert_same(iterate(da.ones(4, chunks=2)).compute(), iterate(np.ones(4)))
