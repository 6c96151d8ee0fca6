"""What a package meets when it adopts the decorator, and its users when they patch it."""

import dataclasses
import importlib
import os
import sys
import textwrap
import types
from unittest import mock

import array_api_compat
import numpy as np
import pytest
import scipy.fft
import scipy.stats
import torch
from support import assert_as_plain, assert_served, auto, rand, served, warm_in_background

from xpcompile import FallbackWarning, xp_compile

pytestmark = pytest.mark.usefixtures("untimed")

MODULES = {
    "__init__": """
        __version__ = "1.0"
        from . import core
    """,
    "core": """
        from xpcompile import xp_compile
        from . import tables

        GRAVITY, LIMITS = 9.81, {"largest": 50.0}

        @xp_compile(when="auto", torch={"backend": "eager"})
        def weight(mass, *, xp):
            return _clipped(tables.scaled(mass) * GRAVITY, xp)

        def _clipped(x, xp):
            return xp.clip(x, max=LIMITS["largest"])
    """,
    "tables": """
        import functools, os

        UNIT = 1.0

        class Settings:
            factor = 1.0

        settings = Settings()

        @functools.cache
        def offset():
            return float(os.environ.get("AN_OFFSET", 0))

        def scaled(x):
            return x * UNIT * settings.factor + offset()
    """,
}


@pytest.fixture(params=["site-packages", "checkout"])
def package(request, tmp_path, monkeypatch):
    (folder := tmp_path / request.param / "adopter").mkdir(parents=True)
    for name, source in MODULES.items():
        (folder / f"{name}.py").write_text(textwrap.dedent(source))
    monkeypatch.syspath_prepend(folder.parent)
    yield importlib.import_module("adopter")
    for name in ("adopter", "adopter.core", "adopter.tables"):
        del sys.modules[name]


def _refill_cache(package):
    with mock.patch.dict(os.environ, AN_OFFSET="1"):
        package.tables.offset.cache_clear()
        package.tables.offset()


CHANGES = {
    "a default of a class": lambda package: setattr(package.tables.settings, "factor", 2.0),
    "a cached setting": _refill_cache,
    "its own global": lambda package: setattr(package.core, "GRAVITY", 1.62),
    "a helper's dict": lambda package: package.core.LIMITS.update(largest=1.0),
    "another module's global": lambda package: setattr(package.tables, "UNIT", 2.0),
    "another module's function": lambda package: setattr(package.tables, "scaled", torch.neg),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_decorated_function_sees_a_change_to(name, package):
    weight, mass = package.core.weight, torch.ones(3)
    warm_in_background(weight, mass)
    before = assert_served(weight, mass)
    CHANGES[name](package)
    assert not assert_as_plain(weight, mass).equal(before)
    warm_in_background(weight, mass)
    assert_served(weight, mass)


def test_the_rest_of_a_library_compiles_once_a_module_uses_the_decorator(monkeypatch):
    module = types.ModuleType("scipy.new")
    module.xp_compile = xp_compile
    monkeypatch.setitem(sys.modules, "scipy.new", module)
    assert_served(served(scipy.stats.ttest_ind, *rand(2, 30)), *rand(2, 30))


@pytest.mark.parametrize("target", ["scipy.stats.zscore", "scipy.stats._stats_py.zmap"])
def test_a_patched_function_of_a_library(target):
    x = rand(30)
    fast = served(lambda x: scipy.stats.zscore(x), x)
    with mock.patch(target, lambda x, *args, **options: x * 0):
        assert not assert_as_plain(fast, x).any()
    assert assert_as_plain(fast, x).all()


def test_a_backend_that_a_library_keeps_in_c():
    class Zeros:
        __ua_domain__ = "numpy.scipy.fft"

        @staticmethod
        def __ua_function__(method, args, kwargs):
            return args[0] * 0j

    x = rand(8)
    fast = served(lambda x: scipy.fft.fft(x) * 2, x)
    with scipy.fft.set_backend(Zeros):
        assert not assert_as_plain(fast, x).any()
    assert assert_as_plain(fast, x).all()


@pytest.mark.parametrize("ones", [np.ones, torch.ones])
def test_an_argument_with_a_namespace_and_no_dtype(ones):
    @dataclasses.dataclass
    class Window:
        weights: object

        def __array_namespace__(self, **options):
            return array_api_compat.array_namespace(self.weights, use_compat=False)

    weigh = auto(lambda x, window: x * window.weights, numpy="torch")
    for factor in range(5):
        assert assert_as_plain(weigh, ones(3), Window(ones(3) * factor))[0] == factor


def test_a_result_that_is_a_string_with_attributes():
    class Name(str):
        __slots__ = ("__dict__",)

    @auto
    def named(x):
        name = Name("twice")
        name.values = x * 2
        return name

    with pytest.warns(FallbackWarning):
        values = [float(named(torch.tensor(float(i))).values) for i in range(5)]
    assert values == [0, 2, 4, 6, 8]


@pytest.mark.filterwarnings("ignore:Dynamo detected a call")  # From the plain loop.
def test_torchs_while_loop_compiles_by_default(untimed, cache):
    def root(a, *, xp):
        def goes_on(x):
            return array_api_compat.array_namespace(x).linalg.vector_norm(x * x - a) > 1e-9

        return torch.while_loop(goes_on, lambda x: ((x + a / x) / 2,), (xp.ones_like(a),))[0]

    assert_served(served(root, rand(2).abs()), rand(2).abs() * 50)
