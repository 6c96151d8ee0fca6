"""Public calls of SciPy, scikit-learn and array-api-extra, and how each one compiles.

``python tests/calls.py`` prints the table in ``docs/coverage.md``. Name other lists to try those.
"""

import os

os.environ["SCIPY_ARRAY_API"] = "1"  # SciPy reads it when it is imported.

import importlib
import re
import sys
from pathlib import Path

import numpy as np
import sklearn
import torch

import xpcompile

LIST = Path(__file__).with_name("calls.txt")
LONGER_LIST = Path(__file__).with_name("more_calls.txt")


def expressions(path):
    return [
        line for line in Path(path).read_text().splitlines() if line and not line.startswith("#")
    ]


def inputs(seed):
    """The arguments v, w, p, q, m and r3."""
    rng = np.random.default_rng(seed)
    arrays = *rng.normal(size=(2, 64)), *rng.uniform(0.1, 2, (2, 64))
    return [torch.tensor(x) for x in (*arrays, rng.normal(size=(8, 16)), rng.normal(size=(10, 3)))]


def as_function(expression):
    scope = {"torch": torch}
    for name in re.findall(r"(?:scipy|sklearn|array_api_extra)(?:\.[a-z_]+(?=\.))*", expression):
        importlib.import_module(name)
        package = name.partition(".")[0]
        scope[package] = sys.modules[package]
    return eval(f"lambda v, w, p, q, m, r3: {expression}", scope)


def outcome(expression):
    report = xpcompile.explain(as_function(expression), *inputs(0))
    rows = dict(report._rows)
    if not report.whole:
        return f"plain: {rows['cause']}"
    return report.route + ", with a host call" * ("host calls" in rows)


def main(paths):
    sklearn.set_config(array_api_dispatch=True)
    outcomes = {line: outcome(line) for path in paths for line in expressions(path)}
    print("| call | route |\n|---|---|")
    for expression, text in outcomes.items():
        print(f"| `{expression}` | {text} |")
    whole = sum(not text.startswith("plain") for text in outcomes.values())
    print(f"\n{whole} of {len(outcomes)} compile whole.")


if __name__ == "__main__":
    main(sys.argv[1:] or [LIST])
