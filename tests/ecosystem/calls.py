"""The lists of public calls of SciPy, scikit-learn and array-api-extra, as functions."""

import importlib
import re
import sys
from pathlib import Path

import numpy as np
import torch
from scipy.spatial import transform

import xpcompile

LIST = Path(__file__).with_name("calls.txt")
LONGER_LIST = Path(__file__).with_name("more_calls.txt")
MARKED_LIST = Path(__file__).with_name("marked_calls.txt")
NAMES = "v", "w", "p", "q", "m", "r3"


def expressions(path):
    return [
        line for line in Path(path).read_text().splitlines() if line and not line.startswith("#")
    ]


def inputs(seed, length=64, rows=8):
    """A tensor for each of `NAMES`."""
    rng = np.random.default_rng(seed)
    vectors = *rng.normal(size=(2, length)), *rng.uniform(0.1, 2, (2, length))
    matrices = rng.normal(size=(rows, 16)), rng.normal(size=(rows + 2, 3))
    return [torch.tensor(x) for x in (*vectors, *matrices)]


def inputs_of_new_size(k):
    """Up to 41, each `k` has a length and a number of rows of its own."""
    return inputs(k, 33 + k * 37 % 101, 5 + k * 7 % 41)


def as_function(expression, names=NAMES):
    scope = {"torch": torch, "xpcompile": xpcompile}
    scope |= {name: getattr(transform, name) for name in transform.__all__}
    for name in re.findall(r"(?:scipy|sklearn|array_api_extra)(?:\.[a-z_]+(?=\.))*", expression):
        importlib.import_module(name)
        package = name.partition(".")[0]
        scope[package] = sys.modules[package]
    return eval(f"lambda {', '.join(names)}: {expression}", scope)
