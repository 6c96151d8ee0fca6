"""Refuses a graph in which one differentiable result is computed from another.

To autograd, each result of a compiled call depends on its inputs alone. So ``y.retain_grad()``, a
hook on `y` and ``autograd.grad(loss, y)`` would miss the gradient that comes from `loss`.
"""

from collections.abc import Sequence

from xpcompile._core.ir import primitives
from xpcompile._core.ir.blocks import Block, Graph, Value, values_in
from xpcompile._core.ir.dataflow import gradient_sources, sources_among
from xpcompile._core.ir.operators import aten
from xpcompile._core.util.errors import Failure


def require_independent_results(graph: Graph) -> Graph:
    """Return the graph as it is, or raise a `Failure` if one such result feeds another."""
    tracked, block = gradient_sources(graph), graph.block
    results = [x for x in block.results if x in tracked and x.base not in block.params]
    if len(results) > 1 and _one_feeds_another(block, results):
        raise Failure(
            "one of its results is computed from another, and gradients flow through both",
            "Detach the one whose gradient is not needed, or compile the two parts apart.",
        )
    return graph


def _one_feeds_another(block: Block, values: Sequence[Value]) -> bool:
    owners = {x.base for x in values}
    sources = sources_among(block, {*values, *owners})
    if any(x.base is not value.base for value in values for x in sources[value]):
        return True
    originals = {_original(block, x) for x in values}
    for node in (x for x in block.nodes if x.blocks):
        positions = [i for i, x in enumerate(values_in(node.result)) if x in originals]
        for inner in node.blocks if len(positions) > 1 else ():
            results = inner.results[node.op is primitives.while_loop :]
            made = [_original(inner, results[i]) for i in positions]
            if _one_feeds_another(inner, [x for x in made if x not in inner.params]):
                return True
    return False


def _original(block: Block, value: Value) -> Value:
    """Return the value that `value` is a copy of. Loops and branches copy all that passes."""
    for node in reversed(block.nodes):
        if node.result is value and node.op in (aten.clone.default, aten.expand.default):
            value = node.args[0]
    return value
