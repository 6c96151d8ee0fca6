"""Makes small graphs for the unit tests, with no compiler involved."""

import torch

from xpcompile._core.backend.builder import FxBuilder
from xpcompile._core.ir.blocks import Graph
from xpcompile._core.ir.operators import is_operator
from xpcompile._core.ir.printer import to_function, to_text
from xpcompile._core.ir.specs import Spec


def trace(fn, *examples):
    """The graph of ``fn(builder, *examples)``. Needs the `fake_mode` fixture."""
    builder = FxBuilder(needs_grad=any(x.requires_grad for x in examples))
    inputs = [
        builder.untraced(lambda x=x: Spec.of(x).empty().requires_grad_(x.requires_grad))
        for x in examples
    ]
    params = [builder.add_param(x, builder.root) for x in inputs]
    with builder.tracing():
        results = fn(builder, *inputs)
    results = [results] if isinstance(results, torch.Tensor) else results
    builder.root.results = [builder.value_of(result) for result in results]
    tracked = [param for param, x in zip(params, examples, strict=True) if x.requires_grad]
    return Graph(builder.root, frozenset(tracked), tolerated=builder.tolerated)


def halving(builder, x, check=None):
    """Halves `x` until its sum is at most 1. `check` sees each value."""
    go = x.sum() > 1
    (v,) = builder.open_block([x])
    if check is not None:
        check(v)
    v = v / 2
    return builder.close_while_loop(go, [x], v.sum() > 1, [v])


def run(graph, *inputs):
    return to_function(graph.block)(*inputs)


def names(graph):
    """The operators and functions in a graph, at any depth."""
    nodes = graph.block.all_nodes()
    return [str(x.op).split(".")[1] if is_operator(x.op) else x.op.__name__ for x in nodes]


def text(graph):
    """Everything about a graph, in a form that can be compared."""
    return to_text(graph.block), graph.flagged, graph.mutated, graph.views and to_text(graph.views)
