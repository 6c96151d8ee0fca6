"""The graph format: it prints, runs, compares and travels."""

import math

import pytest
import torch
from graphs import halving, names, run, trace

from xpcompile._core.backend.fx import Export
from xpcompile._core.ir import torch_ops
from xpcompile._core.ir.blocks import Graph, free_values, pruned
from xpcompile._core.ir.dataflow import gradient_sources
from xpcompile._core.ir.printer import to_text

pytestmark = pytest.mark.usefixtures("fake_mode")
X = torch.tensor([4.0, 2.0], dtype=torch.float64)


def test_prints_as_python():
    assert to_text(trace(lambda _, x: x / x.sum(), X).block).splitlines() == [
        "def graph(a0):",
        "    # a0: float64[2]",
        "    t1 = aten.sum.default(a0)  # float64[]",
        "    t2 = aten.div.Tensor(a0, t1)  # float64[2]",
        "    return (t2,)",
    ]


def test_loop_prints_as_a_nested_function_and_runs():
    graph = trace(halving, X)
    assert "    def block" in to_text(graph.block)
    assert "= while_loop(block" in to_text(graph.block)
    assert run(graph, X)[0].tolist() == [0.5, 0.25]


@pytest.mark.parametrize("value", [math.inf, -math.inf, math.nan, -0.0, 1e-320, complex(-0.0, 2)])
def test_special_numbers_survive_printing(value):
    def fn(_, x):
        return torch.full_like(x, value, dtype=torch.complex128 if value.imag else x.dtype)

    assert repr(run(trace(fn, X), X)[0].tolist()) == repr(fn(None, X).tolist())


def test_operator_with_several_results():
    values, positions = run(trace(lambda _, x: x.sort(), X), X)
    assert (values.tolist(), positions.tolist()) == ([2, 4], [1, 0])


def test_body_captures_the_base_of_a_view():
    def fn(builder, x):
        first, go = x[0], x[0] > 0
        (v,) = builder.open_block([x])
        return builder.close_while_loop(go, [x], first < 0, [v * first])

    graph = trace(fn, X)
    (body,) = graph.block.nodes[-1].blocks
    assert free_values(body) == graph.block.params
    assert run(graph, X)[0].tolist() == [16, 8]


def test_pruning_keeps_effects_and_writes():
    def fn(_, x):
        x.sin()
        torch_ops.expect(x.all())
        x[0].add_(1)
        return x.cos()

    graph = trace(fn, X)
    assert names(Graph(pruned(graph.block))) == ["all", "expect", "select", "add_", "cos"]
    assert names(graph)[0] == "sin"


def test_gradient_sources():
    def fn(builder, a, b):
        go = a[0] > 0
        (v,) = builder.open_block([a])
        looped = builder.close_while_loop(go, [a], v[0] < 0, [v * b])
        return a * 2, a.detach() + torch.zeros_like(b), *looped

    graph = trace(fn, X.clone().requires_grad_(), X.clone().requires_grad_())
    (a, b), sources = graph.block.params, gradient_sources(graph)
    assert [sources.get(result) for result in graph.block.results] == [{a}, None, {a, b}]


@pytest.mark.parametrize("needs_grad", [False, True])
def test_fx_has_torchs_loop_unless_gradients_are_needed(needs_grad):
    x = X.clone().requires_grad_(needs_grad)
    graph = trace(halving, x)
    export = Export(graph.block, gradient_sources(graph))
    targets = [node.target for node in export.module.graph.nodes]
    assert (torch.ops.higher_order.while_loop in targets) is not needs_grad
    assert export.module(x)[0].tolist() == [0.5, 0.25]
