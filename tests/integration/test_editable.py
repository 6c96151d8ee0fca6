"""An editable checkout of a library compiles what its installed copy does, and is guarded."""

import importlib
import sys

import pytest
from support import assert_same, assert_whole, rand, warm

LIBRARY = """
import functools
import os
import time

import numpy as np
import torch

OFFSET = 1.0
_tables = {}
LONG = [1.0] * 3000


class Settings:
    scale = 2.0


def _shape(x):
    return x.sin()


def _median(x):
    return torch.asarray(np.median(np.asarray(x)))


def through_numpy(x):
    return x - _median(x * 2)


def _shifted(x):
    top = float(x.max())
    return torch.asarray(np.asarray(x) - top)


def reads_a_float_for_numpy(x):
    return x * _shifted(x * 2)


def reads_a_count(x):
    count = float((~x.isnan()).sum())
    return x.sum() / count


def fills_a_cache(x):
    if "weights" not in _tables:
        _tables["weights"] = [0.25, 0.75]
    if x.isnan().any():
        raise ValueError("x has NaN")
    return x[0] * _tables["weights"][0] + x[1] * _tables["weights"][1]


def times_itself(x, verbose=False):
    start = time.time()
    y = x.cos()
    elapsed = time.time() - start
    if verbose:
        print(elapsed)
    return y


def readable(x):
    return _shape(x) * Settings.scale + OFFSET


def validating(x):
    if x.isnan().any():
        raise ValueError("x has NaN")
    return readable(x)


@functools.cache
def weights(n):
    return torch.ones(n, dtype=torch.float64)


def cached(x):
    return x * weights(5)


def from_a_long_list(x):
    return validating(x) * LONG[5]


def from_the_environment(x):
    return x * (2.0 if os.getenv("LIBRARY_DOUBLES") else 1.0)
"""


@pytest.fixture
def library(folder, tmp_path, monkeypatch):
    name = f"library_{tmp_path.name}"
    package = tmp_path / folder / name
    package.mkdir(parents=True)
    (package / "__init__.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(package.parent)
    yield importlib.import_module(name)
    del sys.modules[name]


@pytest.mark.parametrize("folder", ["site-packages", "checkout"])
@pytest.mark.parametrize(
    "name", ["through_numpy", "reads_a_count", "fills_a_cache", "times_itself", "validating"]
)
def test_compiles_wherever_it_lies(name, library, counter):
    fn = getattr(counter.wrap(library), name)
    for _ in range(3):
        x = rand(5)
        assert_same(fn(x), getattr(library, name)(x))
    assert_whole(counter, fn, rand(5))
    assert len(counter.graphs) == 1


@pytest.mark.parametrize("folder", ["site-packages"])
def test_a_host_call_reads_its_float_again(library, counter, tracer_only):
    fn = counter.wrap(library).reads_a_float_for_numpy
    warm(fn, rand(5))
    assert_whole(counter, fn, rand(5))


CHANGES = {
    "global": lambda library: setattr(library, "OFFSET", 5.0),
    "class attribute": lambda library: setattr(library.Settings, "scale", 5.0),
    "function": lambda library: setattr(library, "_shape", lambda x: x.cos()),
}


@pytest.mark.parametrize("folder", ["checkout"])
@pytest.mark.parametrize("name", ["readable", "validating"])
@pytest.mark.parametrize("change", CHANGES)
def test_checkout_notices_a_change(change, name, library, counter):
    fn, x = getattr(counter.wrap(library), name), rand(5)
    warm(fn, x)
    before = assert_whole(counter, fn, x)
    CHANGES[change](library)
    expected = getattr(library, name)(x)
    assert not expected.equal(before)
    assert_same(fn(x), expected)
    warm(fn, x)
    assert_whole(counter, fn, x)


@pytest.mark.parametrize(
    ("folder", "name", "change"),
    [
        ("checkout", "cached", lambda library, _: library.weights(5).mul_(2)),
        ("checkout", "from_a_long_list", lambda library, _: library.LONG.__setitem__(5, 2.0)),
        ("site-packages", "from_the_environment", lambda _, p: p.setenv("LIBRARY_DOUBLES", "1")),
    ],
)
def test_state_that_is_easy_to_miss(name, change, library, counter, monkeypatch):
    fn, x = getattr(counter.wrap(library), name), rand(5)
    warm(fn, x)
    before = assert_whole(counter, fn, x)
    change(library, monkeypatch)
    assert_same(fn(x), before * 2)
