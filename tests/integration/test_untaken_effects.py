"""A trace goes into branches that the call does not take. Nothing there may have an effect."""

import argparse
import importlib
import itertools
import sys
import textwrap

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
import torch
from support import auto, plain, slow

from xpcompile import FallbackWarning, wait, xp_compile

pytestmark = [
    pytest.mark.usefixtures("untimed"),
    pytest.mark.filterwarnings("ignore::xpcompile.FallbackWarning"),
]

MODULE = """
import collections, contextlib, functools, io, itertools, logging, pathlib, warnings
import numpy as np, scipy.linalg, torch

{setup}

def halve(x, *, xp):
    while xp.max(x) > 1:
        x = x / 2
    if xp.any(x < 0):
        {effect}
    return x * 2
"""
TIMER = """
log = []
@contextlib.contextmanager
def timed():
    try:
        yield
    finally:
        log.append(0)
"""
FILE = "path = pathlib.Path(__file__ + '.out')"
#: What a module sets up, the effect, and what shows whether that has happened.
EFFECTS = {
    "list": ("log = []", "log.append(0)", "log"),
    "Counter": ("log = collections.Counter()", "log.update('a')", "log"),
    "partial": ("log = []; note = functools.partial(log.append, 0)", "note()", "log"),
    "map": ("log = []", "list(map(log.append, 'a'))", "log"),
    "slot": ("class A: n = 0\na = A()", "object.__setattr__(a, 'n', 1)", "a.n"),
    "iterator": ("ids = itertools.count(); tick = ids.__next__", "tick()", "next(ids)"),
    "text": ("out = io.StringIO()", "out.write('a')", "out.getvalue()"),
    "finally": (TIMER, "with timed(): print()", "log"),
    "view": ("a = np.zeros(2)", "view = a.ravel(); view += 1", "a.any()"),
    "out": ("a = np.zeros(2)", "np.add(a, 1, out=a)", "a.any()"),
    "out by position": ("a = np.zeros(2)", "np.add(a, 1, a)", "a.any()"),
    "out of a method": (
        "class K: a, b = np.zeros(2), np.ones(2)",
        "K.b.cumsum(0, None, K.a)",
        "K.a.any()",
    ),
    "out, a subclass": (
        "class A(np.ndarray): pass\na = np.zeros(2).view(A)",
        "x.cumsum(0, None, a)",
        "a.any()",
    ),
    "no copy": ("a = np.full(1, np.nan)", "np.nan_to_num(a, copy=False)", "a[0] == 0"),
    "overwrite": (
        "a = np.eye(2).T * 4",
        "scipy.linalg.cholesky(a, overwrite_a=True)",
        "a[0, 0] < 4",
    ),
    "torch.save": (FILE, "torch.save(0, path)", "path.exists()"),
    "FileIO": (FILE + "; from io import FileIO", "FileIO(path, 'w').close()", "path.exists()"),
    "log level": ("logger = logging.Logger('a')", "logger.setLevel(10)", "logger.level"),
    "filter": (
        "",
        "warnings.simplefilter('ignore', BytesWarning)",
        "BytesWarning in warnings.filters[0]",
    ),
    "exit": ("", "exit(1)", "False"),
}
ARRAYS = {"torch": torch.tensor, "numpy": np.asarray, "jax": jnp.asarray}


@pytest.mark.parametrize("is_script", [False, slow(True)], ids=["module", "script"])
@pytest.mark.parametrize("library", ARRAYS)
@pytest.mark.parametrize("name", EFFECTS)
def test_no_effect(name, library, is_script, tmp_path, monkeypatch):
    setup, effect, shown = EFFECTS[name]
    source = MODULE.format(setup=textwrap.dedent(setup), effect=effect)
    (tmp_path / "solver.py").write_text(source + "import xpcompile" * is_script)
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("solver")
    del sys.modules["solver"]
    monkeypatch.setitem(sys.modules, "solver", module)
    fast = xp_compile(module.halve) if library == "jax" else auto(module.halve, numpy="torch")
    for _ in range(3):
        assert fast(ARRAYS[library]([4.0, 2.0])).tolist() == [2, 1]
        assert wait(300)
    assert not eval(shown, vars(module))


@pytest.mark.parametrize(
    "effect",
    [
        lambda a, b: np.add(a, 1 if len(b) else 2, a, casting="unsafe"),
        lambda a, b: b.cumsum(0, None, a),
        lambda a, b: b.round(*(0, a)),
        lambda a, b: np.add.accumulate(b, 0, None, a),
        lambda a, b: np.dot(np.eye(2), b, a),
    ],
    ids=["ufunc", "method", "unpacked", "method of a ufunc", "function"],
)
def test_an_output_by_position_in_an_explicit_branch(effect):
    a, b = np.zeros(2), np.ones(2)
    fast = auto(lambda x, xp: xp.cond(xp.any(x < 0), lambda: (effect(a, b), x)[1], lambda: x * 2))
    with pytest.warns(FallbackWarning, match="has NumPy write to an array|a side effect"):
        for _ in range(3):
            fast(torch.ones(2))
    assert not a.any()


def test_a_bound_iterator_advances_once_a_call():
    ids = itertools.count()
    tick = ids.__next__
    fast = auto(lambda x, xp: x * 2 if tick() < 0 or xp.any(x < 0) else x * 3)
    for _ in range(6):
        fast(torch.ones(2))
        assert wait(300)
    assert tick() == 6


def _catching(log):
    try:
        log.append(0)
    except:  # noqa: E722
        log.append(None)


def _counting(state):
    next(state.ids)


@pytest.mark.parametrize(
    ("effect", "make", "count"),
    [
        (_catching, list, lambda log: log.count(0)),
        (_counting, lambda: argparse.Namespace(ids=itertools.count()), lambda x: next(x.ids)),
        (lambda a: np.add.at(a, [0], 1), lambda: np.zeros(1), lambda a: a[0]),
        (lambda total: total.add_(1), lambda: torch.zeros(()), float),
    ],
    ids=["bare except", "iterator", "ufunc.at", "tensor"],
)
def test_an_effect_in_straight_code_on_jax(effect, make, count):
    state = make()
    fast = xp_compile(lambda x, factor: (effect(state), x * factor)[1])
    for k in range(4):
        fast(jnp.ones(2), k + 0.5)
    assert count(state) == 4


def test_a_library_draws_nothing_in_a_branch_on_jax():
    fast = xp_compile(lambda x: x + scipy.stats.norm.rvs() if jnp.any(x < 0) else x * 2)
    draws = []
    for call in (fast, lambda x: plain(fast, x)):
        np.random.seed(0)
        call(jnp.ones(2))
        draws.append(np.random.rand())
    assert draws[0] == draws[1]
