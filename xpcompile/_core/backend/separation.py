"""Keeps the results of a graph in memory of their own.

Inductor in torch 2.13 drops copies that are needed. ``y.clone(), y.clone()`` gives one
tensor twice, and ``x.clone().expand(x.shape).clone()`` gives the input, so a change reaches both.
"""

import operator
from typing import Any

from torch import fx

from xpcompile._core.ir.operators import aten, is_view
from xpcompile._core.util import compat


class SeparateResults(compat.InductorPass):  # type: ignore[misc]
    """A pass that runs after Inductor's own, and puts back the copies that were needed."""

    def uuid(self) -> str:
        return f"{__name__} 2"  # It is part of the keys of Inductor's cache.

    def __call__(self, graph: fx.Graph) -> None:
        output = graph.output_node()
        if not isinstance(output.args[0], (tuple, list)):
            return
        results: list[Any] = list(output.args[0])
        # A backward pass may pass a gradient on as it is.
        inputs = graph.find_nodes(op="placeholder")
        owners = {node for node in inputs if not compat.is_gradient(node)}
        # Outputs that the user does not see are saved for the backward pass, which only reads.
        for i in compat.visible_outputs(output, len(results)):
            if isinstance(results[i], fx.Node) and hasattr(compat.example_of(results[i]), "stride"):
                *views, owner = _lineage(results[i])
                if owner in owners:
                    with graph.inserting_before(output):
                        results[i] = _on_copy(graph, owner, views)
                owners.add(owner)
        output.args = (tuple(results),)


def _lineage(node: Any) -> list[fx.Node]:
    """Return a node, what it is a view of, and so on up to the node that owns the memory."""
    maker = node.args[0] if node.target is operator.getitem else node
    shares = is_view(maker.target) or str(maker.target) in compat.SILENT_VIEWS
    return [node, *(_lineage(node.args[0]) if shares else ())]


def _on_copy(graph: fx.Graph, owner: fx.Node, views: list[fx.Node]) -> fx.Node:
    """Add a copy of `owner`, take the same `views` of that, and return the outermost."""
    node = graph.call_function(aten.clone.default, (owner,))
    for view in reversed(views):
        copied = graph.node_copy(view)
        copied.replace_input_with(view.all_input_nodes[0], node)
        node = copied
    return node
