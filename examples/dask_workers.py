"""A wrapped SciPy function over the blocks of a Dask array, compiled once in each worker."""

import os

os.environ["SCIPY_ARRAY_API"] = "1"  # SciPy reads it when it is imported, in the workers too.

import sys

import dask.array as da
import numpy as np
import scipy.special
from dask.distributed import Client, LocalCluster

import xpcompile

logsumexp = xpcompile.wrap(scipy.special.logsumexp, numpy="torch", strict=True)


def reduce_block(block, fn):
    return fn(block, axis=1, keepdims=True)


def worker_stats(fn):
    return xpcompile.stats(fn)


def main():
    x = da.random.default_rng(0).normal(size=(40_000, 100), chunks=(1000, 100))
    cluster = LocalCluster(
        n_workers=2, threads_per_worker=1, dashboard_address=None, host="127.0.0.1"
    )
    with cluster, Client(cluster) as client:
        blocks = x.map_blocks(reduce_block, fn=logsumexp, chunks=(1000, 1), meta=np.empty((0, 0)))
        result = blocks.compute()
        workers = client.run(worker_stats, logsumexp).values()

    for i, stats in enumerate(workers):
        print(f"worker {i}: {stats.calls} blocks, {stats.compiles} graph")
    difference = np.max(np.abs(result - reduce_block(x.compute(), scipy.special.logsumexp)))
    print(f"largest difference from SciPy: {difference:.1e}")
    once_each = {stats.compiles for stats in workers if stats.calls > 2} == {1}
    return 0 if difference < 1e-12 and once_each else 1


if __name__ == "__main__":
    sys.exit(main())
