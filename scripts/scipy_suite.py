"""Runs some of SciPy's installed tests, with the tested functions behind `xp_compile`.

    ./run scipy [--backend inductor] [--only statistics|solvers] [pytest options]

Those are the torch cases of the statistics, and the tests of the solvers, which take NumPy input.
Each call from a test is repeated, so that the test judges a warm call.
"""

import os

os.environ["SCIPY_ARRAY_API"] = "1"

import argparse
import contextlib
import copy
import functools
import sys
import warnings
from pathlib import Path

import pytest
import scipy.optimize
import scipy.sparse.linalg
import scipy.special
import scipy.stats
import torch
from scipy._lib._array_api import xp_capabilities_table

import xpcompile
from xpcompile._api.decorator import compiled_function_of
from xpcompile._core.function import reasons

SPECIAL = "logsumexp softmax log_softmax"
STATISTICS = (
    "describe gmean hmean pmean kurtosis mode moment skew kstat kstatvar tmean tvar tmin tmax tstd "
    "tsem variation sem zscore gzscore zmap gstd iqr trim_mean median_abs_deviation entropy "
    "differential_entropy circmean circvar circstd"
)
#: By the modules from which the tests import them.
SOLVERS = {
    scipy.sparse.linalg._isolve: "cg bicgstab cgs minres tfqmr",
    scipy.sparse.linalg: "lsqr",
    scipy.optimize._zeros_py: "newton",
    scipy.optimize: "newton fixed_point",
}
FILES = {
    "statistics": {scipy.special: "logsumexp", scipy.stats: "stats morestats variation entropy"},
    "solvers": {
        scipy.sparse.linalg._isolve: "iterative minres lsqr",
        scipy.optimize: "zeros minpack",
    },
}
#: The tests in those files of the solvers, and the classes that test the statistics.
SOLVER_TESTS = "test_iterative test_minres test_lsqr ewton TestFixedPoint preserve_array_shape"
CLASSES = (
    "LogSumExp Softmax Describe GMean HMean PMean Kurtosis TestMode Moments TestSkew Kstat "
    "TrimmedStats Variation TestSEM ZmapZscore GSTD IQR TestTrim MedianAbsDeviation Entropy "
    "CircFuncs"
)


class Plugin:
    def __init__(self, backend):
        self.backend = backend
        self.calls = self.graph_calls = self.depth = 0
        self.tests, self.graph_tests = set(), set()

    def replace(self, module, name):
        original = getattr(module, name)
        compiled = xpcompile.xp_compile(
            original, max_graphs=10_000, torch={"backend": self.backend}
        )
        stats = compiled_function_of(compiled).stats

        @functools.wraps(original)
        def warm(*args, **kwargs):
            if self.depth or not any(
                isinstance(x, torch.Tensor) for x in (*args, *kwargs.values())
            ):
                return original(*args, **kwargs)
            self.depth += 1
            try:
                xpcompile.clear(compiled)
                for _ in range(2):
                    with warnings.catch_warnings(), contextlib.suppress(Exception):
                        warnings.simplefilter("ignore")
                        compiled(*copy.deepcopy(args), **copy.deepcopy(kwargs))
                before = stats.plain_runs
                result = compiled(*args, **kwargs)
                self.count(is_graph=stats.plain_runs == before)
                return result
            finally:
                self.depth -= 1

        setattr(module, name, warm)
        xp_capabilities_table[warm] = xp_capabilities_table[original]

    def replace_solver(self, module, name):
        """A test may count its operator's calls, so only a call without effects is repeated."""
        original = getattr(module, name)
        options = {"numpy": "torch", "max_graphs": 10_000, "torch": {"backend": self.backend}}
        compiled = xpcompile.xp_compile(original, **options)
        stats = compiled_function_of(compiled).stats

        @functools.wraps(original)
        def warm(*args, **kwargs):
            for _ in range(4):
                before, traced = stats.plain_runs, stats.plain_calls[reasons.TRACING.cause]
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore", xpcompile.FallbackWarning)
                    result = compiled(*args, **kwargs)
                if stats.failure or stats.plain_calls[reasons.TRACING.cause] == traced:
                    break
            self.count(is_graph=stats.plain_runs == before)
            return result

        setattr(module, name, warm)

    def count(self, *, is_graph):
        test = os.environ.get("PYTEST_CURRENT_TEST")
        self.calls += 1
        self.graph_calls += is_graph
        self.tests.add(test)
        self.graph_tests.update([test] if is_graph else [])

    def pytest_collection_modifyitems(self, items):
        def is_wanted(item):
            if any(name in item.nodeid for name in SOLVER_TESTS.split()):
                return True
            xp = getattr(item, "callspec", None) and item.callspec.params.get("xp")
            is_torch = getattr(xp, "__name__", "").endswith("torch")
            return is_torch and any(name in item.nodeid for name in CLASSES.split())

        items[:] = filter(is_wanted, items)

    def pytest_terminal_summary(self, terminalreporter):
        terminalreporter.write_line(
            f"{len(self.graph_tests)} of the {len(self.tests)} tests that made a call ran a graph, "
            f"in {self.graph_calls} of {self.calls} calls."
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="inductor")
    parser.add_argument("--only", nargs="+", choices=FILES, default=FILES)
    options, rest = parser.parse_known_args()
    plugin = Plugin(options.backend)
    for module, names in ((scipy.special, SPECIAL), (scipy.stats, STATISTICS)):
        for name in names.split():
            plugin.replace(module, name)
    for module, names in SOLVERS.items():
        for name in names.split():
            plugin.replace_solver(module, name)
    files = [
        str(Path(module.__file__).parent / "tests" / f"test_{name}.py")
        for part in options.only
        for module, names in FILES[part].items()
        for name in names.split()
    ]
    settings = ["-q", "-c", os.devnull, "-p", "no:cacheprovider", "--rootdir", scipy.__path__[0]]
    return pytest.main([*settings, *files, *rest], plugins=[plugin])


if __name__ == "__main__":
    sys.exit(main())
