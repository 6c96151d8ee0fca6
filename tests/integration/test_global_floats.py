"""One graph for a float in a global that keeps changing, and no stale answer where none can be."""

import math
import sys
import types

import numpy as np
import pytest
from support import (
    assert_same,
    assert_served,
    assert_serves_new_calls,
    auto,
    on_torch,
    plain,
    warm_in_background,
)

import xpcompile

HELPERS = """
import functools, math, numpy as np, scipy.integrate, xpcompile
RATE, SHIFT, seen = 0.5, 1.0, []
def helper(x): return x * math.exp(-RATE)
def outer(x): return helper(x) + 1
def apply(fn, x): return fn(x)
def step(i, x): return (x * RATE + 1,)
def log(x): seen.append(RATE)
def decorator(fn):
    @functools.wraps(fn)
    def wrapper(*args): return fn(*args)
    return wrapper
decorated, inlined = decorator(outer), xpcompile.xp_compile(outer)
class Model:
    def method(self, x): return x * RATE
    def __call__(self, x): return x * RATE
    def __float__(self): return RATE
    @property
    def rate(self): return RATE
model = Model()
"""


@pytest.fixture
def notebook(monkeypatch, tmp_path):
    """Runs a cell that defines `fn` beside the helpers, and returns the module."""

    def run(cell, name="notebook"):
        module, path = types.ModuleType(name), tmp_path / f"{name}.py"
        monkeypatch.setitem(sys.modules, name, module)
        path.write_text(HELPERS + cell)
        exec(compile(path.read_text(), str(path), "exec"), vars(module))
        return module

    return run


def changing(module, make_args, kind=float):
    """Return `make_args`, which also gives the module's rate a new value each time."""

    def make(k):
        module.RATE = kind(0.3 + k / 41)
        return make_args(k)

    return make


DYNAMIC = {
    "read": "def fn(x): return x * RATE + SHIFT",
    "arithmetic": "def fn(x): return x / math.log(RATE + 1) ** 2, RATE, float(RATE) * 2",
    "branch": "def fn(x): return x * RATE if RATE > 0.1 else x",
    "not on this path": "def fn(x): return x * 2 if SHIFT else x * RATE",
    "comprehension": "def fn(x): return [x * RATE * i for i in (1, 2)]",
    "helper": "def fn(x): return outer(x) * RATE",
    "helper that is passed on": "def fn(x): return apply(outer, x)",
    "helper with a decorator": "def fn(x): return decorated(x) + inlined(x)",
    "partial": "def two(a, x): return a * helper(x)\nfn = functools.partial(two, 2)",
    "fori_loop": "def fn(x, *, xp): return xp.fori_loop(0, 3, step, (x,))",
    "Python's loop": (
        "def fn(x):\n    while abs(x).sum() > RATE:\n        x = helper(x) * RATE / 2\n    return x"
    ),
}


@pytest.mark.parametrize("name", DYNAMIC)
def test_one_graph_serves_all_values(library, notebook, name):
    module = notebook(DYNAMIC[name])
    library.check(module.fn, changing(module, lambda k: (library.normal(k),)), graphs=3)
    assert type(module.RATE) is float


def test_a_numpy_scalar_beside_arguments_that_change(library, notebook):
    module = notebook("def fn(x, s): return x * RATE + s * np.sqrt(RATE)")

    def make_args(k):
        return library.normal(k, 12 if library.name == "jax" else 12 + k), k / 3

    library.check(module.fn, changing(module, make_args, np.float64))


def test_a_helper_that_is_an_argument(library, notebook):
    module = notebook("")
    library.check(module.apply, changing(module, lambda k: (module.outer, library.normal(k))))


def test_a_helper_in_another_module(library, notebook):
    other = notebook("", "other")
    module = notebook("import other\ndef fn(x): return other.outer(x) * RATE")
    library.check(module.fn, changing(other, lambda k: (library.normal(k),)))


def test_a_callback_reads_the_present_value(library, notebook):
    module = notebook("def fn(x):\n    xpcompile.callback(log, x)\n    return x * RATE")
    fast = library.check(module.fn, changing(module, lambda k: (library.normal(k),)))
    module.RATE, module.seen[:] = 7.0, []
    fast(library.normal(0))
    assert module.seen == [7.0] and type(module.seen[0]) is float


@pytest.mark.filterwarnings("ignore::xpcompile.FallbackWarning")
def test_other_values_and_types(library, notebook):
    module = notebook("def fn(x): return x * (1 / RATE if RATE else 3), RATE")
    fast = library.check(module.fn, changing(module, lambda k: (library.normal(k),)))
    for module.RATE in (0.0, -0.0, math.nan, math.inf, 2, None, np.float64(3), 0.25) * 3:
        assert_same(fast(library.normal(0)), module.fn(library.normal(0)))
    del module.RATE
    with pytest.raises(NameError):
        fast(library.normal(0))


@on_torch
def test_in_the_background(library, notebook, untimed, cache):
    module = notebook("def fn(x): return outer(x) * RATE")
    fast, make = auto(module.fn, numpy="torch"), changing(module, lambda k: (library.normal(k),))
    for k in range(3):
        fast(*make(k))
    warm_in_background(fast, *make(3))
    for k in range(4, 10):
        assert_served(fast, *make(k))
    assert xpcompile.stats(fast).compiles == 1


UNSEEN = {
    "its text": "x * len(str(RATE))",
    "method": "model.method(x) + RATE",
    "call of an instance": "model(x) + RATE",
    "property": "x * model.rate + RATE",
    "conversion": "x * float(model) + RATE",
    "helper in a list": "table[0](x) + outer(x)",
    "behind a decorator": "decorated.__wrapped__(x) + RATE",
    "attribute of the module": "x * this.RATE + RATE",
    "computed name": "x * getattr(this, 'RA' + name) + RATE",
    "globals of a function": "x * helper.__globals__['RATE'] + RATE",
    "body of a class": "x * make().rate + RATE",
    "helper for a library": "x * scipy.integrate.quad(outer, 0, 1)[0] + RATE",
    "lambda for a library": "x * scipy.integrate.quad(lambda t: t * RATE, 0, 1)[0] + RATE",
    "method for a library": "x * scipy.integrate.quad(model.method, 0, 1)[0] + RATE",
    "instance for a library": "x * scipy.integrate.quad(model, 0, 1)[0] + RATE",
    "attribute for a library": "x * scipy.integrate.quad(this.outer, 0, 1)[0] + RATE",
    "helper for NumPy": "x * float(np.fromfunction(outer, (3,)).sum()) + RATE",
    "lambda for NumPy": "x * float(np.apply_along_axis(lambda v: v * RATE, 0, np.ones(1))[0])",
    "vectorized": "x * float(np.vectorize(outer)(np.ones(2)).sum()) + RATE",
    "instance for NumPy": "x * float(np.array([model], float)[0]) + RATE",
}
AROUND_UNSEEN = """
import notebook as this
table, name = [helper], "TE"
def make():
    class Local:
        rate = RATE
    return Local
"""


@pytest.mark.filterwarnings("ignore::xpcompile.FallbackWarning")
@pytest.mark.parametrize("name", UNSEEN)
def test_no_answer_is_stale(library, notebook, name):
    module = notebook(f"{AROUND_UNSEEN}def fn(x): return {UNSEEN[name]}")
    fast = library.compile(module.fn, strict=False)
    for k in (0, 1, 2, 3, 3, 3, 3, 4, 5, 6):
        module.RATE = 0.5 + k / 8
        assert_same(fast(library.normal(k)), module.fn(library.normal(k)))


def test_a_value_that_stays_gets_a_graph_although_a_method_reads_it(library, notebook):
    module = notebook("def fn(x): return model.method(x) + RATE")
    fast = library.compile(module.fn)
    for module.RATE in (0.5, 0.6, 0.7):
        fast(library.normal(0))
    assert_serves_new_calls(fast, lambda k: (library.normal(k),), library.counter)


ASSIGNING = {
    "itself": "def fn(x):\n    global RATE\n    RATE *= 2\n    return x * RATE",
    "callback": (
        "def halve(x):\n    global RATE\n    RATE /= 2\n"
        "def fn(x):\n    xpcompile.callback(halve, x)\n    return x * RATE"
    ),
}


@pytest.mark.filterwarnings("ignore::xpcompile.FallbackWarning")
@on_torch
@pytest.mark.parametrize("name", ASSIGNING)
def test_a_global_that_the_call_assigns(library, notebook, name):
    module = notebook(ASSIGNING[name])
    fast = library.compile(module.fn, strict=False)
    for k in range(10):
        module.RATE = 1 + k / 8
        actual = fast(library.normal(k)), module.RATE
        module.RATE = 1 + k / 8
        assert_same(actual, (plain(fast, library.normal(k)), module.RATE))
