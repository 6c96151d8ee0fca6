"""``torch.while_loop`` and ``torch.cond`` in the user's code compile whole, by the tracer alone."""

import pytest
import torch
from array_api_compat import array_namespace
from support import assert_same, assert_served, assert_whole, plain, rand, served, warm

import xpcompile

pytestmark = [
    pytest.mark.usefixtures("tracer_only"),
    pytest.mark.filterwarnings("ignore:Dynamo detected a call"),  # From the plain call.
]


def halves(x):
    def goes_on(k, v):
        return array_namespace(v).linalg.vector_norm(v) > 0.1

    def step(k, v):
        return k + 1, array_namespace(v).sin(v) / 2

    return torch.while_loop(goes_on, step, (torch.tensor(0), x * 1))


def branches(x):
    return torch.cond(x.sum() > 0, lambda v: array_namespace(v).sin(v), lambda v: v * 2, (x,))


def branches_in_a_loop(x):
    def step(k, v):
        return k + 1, torch.cond(v[0] > 0, lambda u: u - 1, lambda u: u.cos(), (v,))

    return torch.while_loop(lambda k, v: k < 5, step, (torch.tensor(0), x * 1))[1]


def carries_a_dict(x):
    def step(state):
        return ({"k": state["k"] + 1, "v": state["v"] * x.tanh()},)

    init = {"k": torch.tensor(0), "v": x * 1}
    return torch.while_loop(lambda state: state["v"].abs().max() > 0.5, step, (init,))


def counts_in_python(x):
    return torch.while_loop(lambda k, v: k < 3, lambda k, v: (k + 1, v / 2), (0, x * 1))


FUNCTIONS = [halves, branches, branches_in_a_loop, carries_a_dict, counts_in_python]


@pytest.mark.parametrize("fn", FUNCTIONS)
def test_one_graph_serves_any_data(fn, counter):
    fast = counter.compile(fn)
    warm(fast, rand(4))
    for scale in (0.01, -2.0, 2.0):
        assert_whole(counter, fast, scale * rand(4).abs().clamp(max=1))
    assert len(counter.graphs) == 1


@pytest.mark.parametrize("fn", [halves, branches])
def test_on_default_settings(fn, untimed, cache):
    fast = served(fn, rand(4), backend="inductor")
    for scale in (0.01, -9.0, 9.0):
        assert_served(fast, scale * rand(4).abs())
    assert xpcompile.explain(fast, rand(4)).route == "trace"


def test_what_torch_refuses_is_refused_as_when_plain(counter):
    def widens(x):
        return torch.while_loop(lambda v: v.sum() < 9, lambda v: (torch.cat([v, v]),), (x * 1,))

    fast = counter.compile(widens)
    with pytest.raises(Exception) as expected:
        plain(fast, torch.ones(2))
    with pytest.raises(expected.type):
        fast(torch.ones(2))


def test_gradient_through_a_branch(counter):
    fast = counter.compile(branches)
    for sign in (1, 1, 1, -1):
        x = (sign * rand(3).abs()).requires_grad_()
        assert_same(*(torch.autograd.grad(y.sum(), x) for y in (fast(x), plain(fast, x))))
    assert counter.runs == 2


def gains_grad(w):
    step = lambda k, v: (k + 1, v * w)  # noqa: E731
    return torch.while_loop(lambda k, v: k < 3, step, (torch.tensor(0), torch.ones_like(w)))[1]


def transposes(x):
    return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x.T,))


def has_mixed_results(x):
    pair = lambda v: (v.detach() + 1, v * 2)  # noqa: E731
    return torch.cond(x.sum() > 0, pair, pair, (x,))


@pytest.mark.parametrize(
    ("fn", "cause"),
    [(gains_grad, "comes to"), (transposes, "not contiguous"), (has_mixed_results, "only some")],
)
def test_what_a_graph_would_do_otherwise_than_torch(fn, cause, counter):
    with pytest.warns(xpcompile.FallbackWarning, match=cause):
        warm(counter.compile(fn, strict=False), rand(2, 3).requires_grad_())
    assert counter.runs == 0


def test_a_branch_is_told_that_it_is_being_compiled_as_when_plain(counter):
    def fn(x):
        asks = lambda v: v * (2 if torch.compiler.is_compiling() else 3)  # noqa: E731
        return torch.cond(x.sum() > 0, lambda v: v + 1, asks, (x,))

    fast = counter.compile(fn)
    warm(fast, torch.ones(2))
    assert_whole(counter, fast, -torch.ones(2))
