"""A proxy behaves as its target does."""

import collections.abc as abc
import contextlib
import dataclasses
import enum
import os
import types
import typing

import numpy as np
import pytest
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline

from xpcompile import FallbackWarning, wrap


def test_classes_of_values_are_left_alone():
    wrapped, colour = wrap(np), enum.Enum("Colour", "RED")
    assert wrapped.ones(2, dtype=wrapped.float32).dtype == np.float32
    assert wrapped.dtype("f4") is np.dtype("f4")
    assert wrap(colour)(1) is colour.RED


def test_a_function_binds():
    class Scaler:
        double = wrap(lambda self, x: x * 2)

    assert Scaler().double(3) == Scaler.double(None, 3) == 6


def test_subclasses():
    class Base:
        pass

    class Child(Base):
        pass

    class Grandchild(wrap(Child)):
        pass

    assert issubclass(wrap(Child), Child) and issubclass(wrap(Child), Base)
    assert issubclass(Child, wrap(Base)) and not issubclass(wrap(Base), Child)
    assert Grandchild.__bases__ == (Child,)


class Counting:
    def __iter__(self):
        return self

    def __next__(self):
        return 1


class Sized:
    __hash__ = None

    def __len__(self):
        return 2


PROTOCOLS = (
    *(abc.Iterable, abc.Iterator, abc.Sized, abc.Hashable, abc.Callable, abc.Reversible),
    *(abc.Awaitable, contextlib.AbstractContextManager, os.PathLike),
    *(typing.SupportsIndex, typing.SupportsFloat),
)


@pytest.mark.parametrize(
    "target", [type("Bare", (), {})(), Counting(), Sized(), [1], {1: 2}], ids=type
)
def test_protocols(target):
    def followed(x):
        return [protocol for protocol in PROTOCOLS if isinstance(x, protocol)]

    assert followed(wrap(target)) == followed(target)


def test_the_class_of_a_proxy_passes_for_its_targets():
    settings = wrap(dataclasses.make_dataclass("Settings", ["k"]))(2.0)
    assert dataclasses.asdict(dataclasses.replace(settings, k=3.0)) == {"k": 3.0}
    assert list(make_pipeline(wrap(Ridge())).named_steps) == ["ridge"]


def test_a_library_gets_its_own_objects_back():
    library = types.ModuleType("library")
    exec("def own(): pass\ndef is_own(fn): return fn is own", vars(library))
    wrapped = wrap(library)
    assert wrapped.is_own(wrapped.own) and wrapped.is_own(fn=wrapped.own)


def test_special_methods_reach_the_target():
    assert next(wrap(Counting())) == 1 and 1 in wrap(Counting()) and len(wrap(Sized())) == 2


def test_an_estimator_that_copies_the_warning_filters():
    a = np.random.default_rng(0).normal(size=(50, 6))
    model = RandomForestRegressor(2).fit(a, a[:, 0])
    fast = wrap(model, numpy="torch", torch={"backend": "eager"})
    with pytest.warns(FallbackWarning):
        for row in a[:4]:
            assert fast.predict(row[None]) == model.predict(row[None])
