"""Control flow inside the user's own ``torch.compile``, whose graph xpcompile's backend never sees.

Each construct goes through the passes on the spot, and becomes one node that any backend can trace.
"""

import operator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx
from torch.multiprocessing.reductions import StorageWeakRef

from xpcompile._core.backend import control, reader
from xpcompile._core.backend.fx import Export
from xpcompile._core.ir import torch_ops
from xpcompile._core.ir.blocks import Block, Graph, Node, Value
from xpcompile._core.ir.dataflow import gradient_sources
from xpcompile._core.ir.specs import FLAG
from xpcompile._core.passes import flag, safety, scalars
from xpcompile._core.passes.tracing import map_nodes
from xpcompile._core.runtime import host
from xpcompile._core.util import compat
from xpcompile._core.util.aliases import Function
from xpcompile._core.util.errors import Failure

#: torch does not tell when it drops one of the user's graphs, so what those call has to stay.
_CALLED: list[object] = []


def lower_last_capture(context: object) -> None:
    """Have the graph's last ``wrap`` call the lowered form of its body. Runs under `comptime`."""
    frame = compat.DynamoFrame(context)
    graph, frame.notes["is_inside"] = frame.graph, False
    node = graph.find_nodes(op="call_function", target=control.wrap)[-1]
    body, *inputs = node.args
    link = host.Link([callback.call for callback in frame.notes.pop("callbacks", ())], {})
    try:
        node.target = _self_contained(_lowered(reader.read(frame.submodule(body)), link), inputs)
    except Failure as failure:
        frame.graph_break(f"xpcompile cannot compile this, because {failure.cause}")
    node.target.__name__ = frame["name"].constant()[0]  # type: ignore[index]
    # The flag is handed from one construct to the next, which keeps their callbacks in order.
    earlier = [other for other in graph.nodes if "xpcompile_construct" in other.meta]
    with graph.inserting_before(node):
        ok = graph.call_function(operator.getitem, (earlier[-1], 0)) if earlier else None
    node.args, node.meta["xpcompile_construct"] = (ok, *inputs), True
    graph.erase_node(body)


def _lowered(graph: Graph, link: host.Link) -> Graph:
    """Return the graph after its passes, with the flag as its first input and its first result."""
    ok, block = Value(FLAG), graph.block
    nodes = [Node(torch_ops.expect, (ok,), effect=True), *block.nodes]
    graph = replace(graph, block=Block([ok, *block.params], nodes, block.results[1:]))
    graph = safety.expect_valid_operands(scalars.compute_floats_as_tensors(graph))
    graph = flag.gather_expectations(graph)
    return map_nodes(graph, lambda x: [replace(x, op=link.perform) if x.op is host.perform else x])


def _self_contained(graph: Graph, nodes: list[fx.Node]) -> Function:
    """Return a function that runs the graph on the values of `nodes`, and asserts its flag."""
    export = Export(graph.block, gradient_sources(graph))
    _CALLED.extend(export.opaques)
    # torch's operators refuse inputs that share memory.
    examples = [compat.example_of(node) for node in nodes]
    tensors = {i: x for i, x in enumerate(examples) if isinstance(x, Tensor)}
    owners = {StorageWeakRef(x.untyped_storage()): i for i, x in tensors.items()}
    shared = tensors.keys() - owners.values()

    def operand(i: int, x: Any) -> object:
        if type(x) in (float, torch.SymFloat):
            return torch.ones((), dtype=torch.float64, device="cpu") * x
        return x.clone() if i in shared else x

    def construct(ok: Tensor | None, *inputs: object) -> object:
        ok = torch.ones((), dtype=torch.bool, device="cpu") if ok is None else ok
        literals = map(torch.ops.aten.lift_fresh_copy, graph.constants)
        results = export.module(ok, *(operand(i, x) for i, x in enumerate(inputs)), *literals)
        compat.ASSERT(results[0], "an index is out of bounds, or an integer is divided by zero")
        return results

    return construct
