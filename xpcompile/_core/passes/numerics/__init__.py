"""Replaces the operations that Inductor computes differently from eager torch.

Start at `table`, which says what a repair is. The other modules hold the repairs.
"""

from dataclasses import replace

import torch

from xpcompile._core.ir.blocks import Graph, Node, Value, values_in
from xpcompile._core.ir.dataflow import gradient_sources
from xpcompile._core.ir.operators import is_operator, out_of_place, written_by
from xpcompile._core.passes.numerics import reductions, triton  # noqa: F401  # They fill the table.
from xpcompile._core.passes.numerics.elementwise import INDUCTOR_SETTINGS
from xpcompile._core.passes.numerics.table import REPAIRS
from xpcompile._core.passes.tracing import expand, map_nodes
from xpcompile._core.runtime.autograd import with_value
from xpcompile._core.util.containers import transform

__all__ = ["INDUCTOR_SETTINGS", "REPAIRS", "repair"]


def repair(graph: Graph) -> Graph:
    """Apply `REPAIRS`. A repaired operation keeps the gradient of the original."""
    triton.require_no_negative_zero(graph.block)
    graph = map_nodes(graph, _out_of_place)
    differentiable = gradient_sources(graph)

    def repaired(node: Node) -> list[Node]:
        if node.op not in REPAIRS:
            return [node]
        if differentiable.keys().isdisjoint(node.operands()):
            return expand(node, REPAIRS[node.op])
        return _keeping_gradient(node)

    return map_nodes(graph, repaired)


def _out_of_place(node: Node) -> list[Node]:
    """Rewrite ``x.expm1_()`` as ``x.copy_(x.expm1())``, so that only the latter needs a repair."""
    if len(node.writes) != 1 or not is_operator(node.op) or out_of_place(node.op) not in REPAIRS:
        return [node]

    def copying(*args: object, **kwargs: object) -> object:
        (target,) = written_by(node.op, args, kwargs)
        keywords = {name: x for name, x in kwargs.items() if x is not target}
        return target.copy_(out_of_place(node.op)(*args, **keywords))  # type: ignore[misc]

    return expand(node, copying)


def _keeping_gradient(node: Node) -> list[Node]:
    """Return nodes that give the value of the repair, with the gradient of the original node."""

    def anew() -> Node:
        return replace(node, result=transform(lambda x: Value(x.spec), node.result))

    def on_detached(*args: object, **kwargs: object) -> object:
        args, kwargs = transform(
            lambda x: x.detach() if isinstance(x, torch.Tensor) else x, (args, kwargs)
        )
        return REPAIRS[node.op](*args, **kwargs)

    original, exact = anew(), anew()
    nodes = expand(exact, on_detached)
    if nodes == [exact]:
        return [node]
    triples = zip(*(values_in(x.result) for x in (original, exact, node)), strict=True)
    return [original, *nodes, *(Node(with_value, (a, b), {}, result) for a, b, result in triples)]
