"""Lengths that come from the data, or from a tensor of other lengths."""

import numpy as np
import pytest
import scipy.linalg
import scipy.stats
import torch
from support import assert_same, assert_serves_new_calls, auto, on_torch, plain, rand

import xpcompile
from xpcompile._api.decorator import compiled_function_of


def new_size(k):
    return 10 + k * 37 % 101


def _two_groups(x, y):
    group = y > 0
    return scipy.stats.ttest_ind(x[group], x[~group])


@on_torch
@pytest.mark.parametrize("varies", [False, True], ids=["one size", "any size"])
@pytest.mark.parametrize(
    "fn", [lambda x, y: scipy.stats.skew(x[x > 0]), _two_groups], ids=["skew", "ttest_ind"]
)
def test_a_length_from_the_data(library, fn, varies):
    def make_args(k):
        size = 60 + varies * new_size(k)
        return library.normal(k, size), library.normal(100 + k, size)

    library.check(fn, make_args)


@on_torch
@pytest.mark.filterwarnings("ignore")
def test_a_mask_that_selects_next_to_nothing(library):
    fast = library.compile(lambda x: scipy.stats.skew(x[x > 0]), strict=False)
    for k in range(8):
        fast(library.normal(k, 40))
    for count in (0, 1, 2, 3, 40, 1, 0):
        x = library.array(np.where(np.arange(40) < count, 1.0, -1.0)) * abs(library.normal(9, 40))
        assert_same(fast(x), plain(fast, x), 1e-6)


def _changes_what_it_has_masked(x):
    y = x * 2
    first = y[y > 0]
    y -= 1
    return first.cumsum(0), y[y > 0].cumsum(0), y


def _changes_its_positions(x):
    found = torch.stack([x, -x, x * x]).gt(0.5).nonzero()
    found += 1
    return found


def _returns_its_mask(x):
    mask = x.sort().values > 0
    return mask, x[mask].cumsum(0)


def _mask_of_a_selection(x):
    y = x[x > -1].cumsum(0)
    return y[y > y.mean()].flip(0)


def _changes_a_selection_first(x):
    y = x * 1
    y[y < 0] *= -1
    z = y[y > 1]
    z += 1
    return z.round().unique()


def _changes_a_selection_by_another_name(x):
    y = x[x > 0]
    y.detach()[0] = 7
    return y


FROM_DATA = {
    "changes a selection first": _changes_a_selection_first,
    "changes a selection by another name": _changes_a_selection_by_another_name,
    "changes what it has masked": _changes_what_it_has_masked,
    "changes its positions": _changes_its_positions,
    "returns its mask": _returns_its_mask,
    "mask of a selection": _mask_of_a_selection,
    "columns": lambda x: torch.stack([x, x + 1])[:, x > 0].diff(),
    "unique": lambda x: (x * 3).round().unique(return_inverse=True, return_counts=True),
    "repeat": lambda x: x.repeat_interleave((x > 0) + (x > -1) * 2).cumsum(0),
    "count": lambda x: torch.arange(int((x > 0).sum())) * x[0],
    "ties": lambda x: scipy.stats.rankdata((x * 4).round()),
}


@pytest.mark.parametrize("name", FROM_DATA)
def test_nodes_before_the_graph(counter, name):
    fast = counter.compile(FROM_DATA[name])
    assert_serves_new_calls(fast, lambda k: (4 * rand(40 + new_size(k)) - 2,), counter)


@pytest.mark.main_path
def test_nodes_before_the_graph_from_the_worker(cache, untimed):
    fast = auto(lambda x: scipy.stats.rankdata(x[x > 0].round()), numpy="torch")

    def make_args(k):
        xpcompile.wait(300)
        return (np.random.default_rng(k).normal(0, 9, 60 + new_size(k)),)

    assert_serves_new_calls(fast, make_args)


def test_what_leads_to_a_length_runs_once(counter):
    fast = counter.compile(_returns_its_mask)
    assert_serves_new_calls(fast, lambda k: (rand(40 + new_size(k)) - 0.5,), counter)
    with torch.profiler.profile(acc_events=True) as profile:
        fast(rand(33) - 0.5)
    names = [event.name for event in profile.events() if event.cpu_parent is None]
    assert (names.count("aten::sort"), names.count("aten::nonzero")) == (1, 1)


def test_gradients_through_a_selection(counter):
    fast = counter.compile(lambda x: (y := x.exp())[y > 1.5].cumsum(0).sum() * y.sum())
    for k in range(12):
        x = rand(30 + new_size(k)).requires_grad_()
        assert_same(*(torch.autograd.grad(y, x) for y in (fast(x), plain(fast, x))))
    assert counter.runs >= 6


@on_torch
def test_a_mask_that_is_all_true_at_first(library):
    def make_args(k, gaps=0):
        x = np.random.default_rng(k).normal(size=new_size(k))
        x[:gaps] = 99
        return (library.array(x),)

    fast = library.check(lambda x, *, xp: xp.diff(x[x < 50]), make_args, graphs=2)
    assert "nonzero" not in str(library.counter.graphs[-1].graph)
    assert_serves_new_calls(fast, lambda k: make_args(k, k % 5), library.counter)


def _changes_its_shapes(x, *, xp):
    sizes = xp.asarray([x.shape[0], 3])
    first = sizes[:1]
    sizes *= 2
    return xp.zeros(int(first[0]))


FROM_SHAPES = {
    "block_diag": lambda x, *, xp: scipy.linalg.block_diag(x[:, None], xp.stack([x, x])),
    "sums": lambda x, *, xp: xp.ones(int(xp.sum(xp.asarray([[len(x), 2], [1, 5]])[:, 0] * 2 - 1))),
    "product": lambda x, *, xp: xp.ones(int(xp.prod(xp.asarray([len(x) // 9, len(x), 2])))),
}


@pytest.mark.parametrize("library", ["torch", "numpy"], indirect=True)
@pytest.mark.parametrize("name", FROM_SHAPES)
def test_a_length_from_a_tensor_of_lengths(library, name):
    fast = library.check(FROM_SHAPES[name], lambda k: (library.normal(k, 10 + new_size(k)),))
    _, prologue = compiled_function_of(fast).stats.graph.text.split("def numbers")
    assert "hoisted" not in prologue


@pytest.mark.parametrize("library", ["torch"], indirect=True)
@pytest.mark.parametrize(
    "fn",
    [
        _changes_its_shapes,
        lambda x, *, xp: xp.ones(int(xp.sum(xp.asarray([len(x), 2, 7])[: len(x) % 3]))),
        lambda x, *, xp: xp.ones(int(xp.sum(xp.broadcast_arrays(xp.asarray([len(x)]), x)[0]))),
    ],
    ids=["changed", "sliced", "broadcast"],
)
def test_a_tensor_of_lengths_that_is_not_dynamic(library, fn):
    fast = library.compile(fn, strict=False)
    for n in (*range(11, 40, 3), 5, 6, 7, 60):
        assert_same(fast(library.normal(0, n)), plain(fast, library.normal(0, n)))
