"""Unmodified SciPy and scikit-learn, compiled, on the breast cancer data."""

import os

os.environ["SCIPY_ARRAY_API"] = "1"  # SciPy reads it when it is imported.

import sys
import timeit

import scipy.stats
import sklearn
import torch
from sklearn.datasets import load_breast_cancer
from sklearn.decomposition import PCA

import xpcompile


def microseconds(call):
    return min(timeit.repeat(call, number=20, repeat=5)) / 20 * 1e6


def main():
    sklearn.set_config(array_api_dispatch=True)
    features, benign = map(torch.asarray, load_breast_cancer(return_X_y=True))
    healthy, ill = features[benign == 1], features[benign == 0]

    stats = xpcompile.wrap(scipy.stats, strict=True)
    pca = xpcompile.wrap(PCA(2, svd_solver="full").fit(features), strict=True)
    calls = {
        "stats.zscore": lambda: stats.zscore(features),
        "stats.skew": lambda: stats.skew(features),
        "stats.ttest_ind": lambda: tuple(stats.ttest_ind(healthy, ill)),
        "PCA.transform": lambda: pca.transform(features),
    }
    for name, call in calls.items():
        for _ in range(3):
            result = call()
        with xpcompile.mode("off"):
            torch.testing.assert_close(result, call())
            plain = microseconds(call)
        print(f"{name:16} plain {plain:6.0f} us, compiled {microseconds(call):6.0f} us")

    test = stats.ttest_ind(healthy, ill)
    print(f"{int((test.pvalue < 0.01).sum())} of 30 features differ between the two groups")
    print(xpcompile.explain(stats.ttest_ind, healthy, ill))
    return 0


if __name__ == "__main__":
    sys.exit(main())
