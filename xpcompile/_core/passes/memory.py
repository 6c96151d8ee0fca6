"""Keeps views and in-place changes of the inputs out of the graph that a backend gets.

The graph works on copies, and they are written back once its run is known to count. That also
avoids a fault of Inductor in torch 2.11 to 2.16, which can read an input after overwriting it, as
in ``t = a.clone(); a[:] = b; b[:] = t``.
"""

import collections
from dataclasses import replace

from xpcompile._core.ir.blocks import Block, Graph, Node, Value, pruned
from xpcompile._core.ir.dataflow import gradient_sources
from xpcompile._core.ir.operators import aten
from xpcompile._core.util.errors import Failure


def set_views_aside(graph: Graph) -> Graph:
    """Move results that share memory with an input or each other into `Graph.views`."""
    block = graph.block
    flag, results = block.results[: graph.flagged], block.results[graph.flagged :]
    users = collections.Counter(result.base for result in results)
    shared = {base for base, count in users.items() if count > 1 or base in block.params}
    if not shared:
        return graph
    owners = (result.base if result.base in shared else result for result in results)
    kept = [value for value in dict.fromkeys(owners) if value not in block.params]
    views = Block([*block.params, *kept], [], results)
    return replace(graph, block=pruned(replace(block, results=[*flag, *kept])), views=views)


def work_on_copies(graph: Graph) -> Graph:
    """Have the graph change copies of its inputs, and return them after its other results."""
    block, copies = on_copies(graph.block)
    if not gradient_sources(graph).keys().isdisjoint(copies.values()):
        raise tracked_write()
    block.results = [*block.results, *copies.values()]
    return replace(graph, block=block, mutated=tuple(copies))


def tracked_write() -> Failure:
    """Return the failure for an in-place change of an argument that gradients flow through."""
    return Failure(
        "it changes an argument in place, and gradients flow through that",
        "Return the new value instead, or make the whole call under torch.no_grad().",
    )


def on_copies(block: Block) -> tuple[Block, dict[int, Value]]:
    """Return a block that changes copies of its parameters, and those copies by position."""
    written = {value.base for node in block.nodes for value in node.writes}
    copies = {i: param for i, param in enumerate(block.params) if param in written}
    params, nodes = list(block.params), []
    for i, copy in copies.items():
        spec = copy.spec
        params[i] = Value(spec)
        options = {"dtype": spec.dtype, "device": spec.device}
        nodes.append(Node(aten.empty_strided.default, (spec.shape, spec.strides), options, copy))
        nodes.append(Node(aten.copy_.default, (copy, params[i]), writes=[copy]))
    return Block(params, [*nodes, *block.nodes], block.results), copies
