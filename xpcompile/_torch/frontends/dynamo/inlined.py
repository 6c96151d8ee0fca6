"""Control flow inside the user's own ``torch.compile``, whose graph xpcompile's backend never sees.

Each construct goes through the passes on the spot, and becomes one node that any backend can trace.
"""

import operator
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, fx
from torch.multiprocessing.reductions import StorageWeakRef

from xpcompile._core.aliases import Function
from xpcompile._torch import compat
from xpcompile._torch.executors import control, reader
from xpcompile._torch.executors.fx import Export
from xpcompile._torch.ir import primitives
from xpcompile._torch.ir.blocks import FLAG, Block, Step, Value
from xpcompile._torch.ir.gradients import gradient_sources
from xpcompile._torch.ir.graph import Graph
from xpcompile._torch.passes import flag, safety, scalars
from xpcompile._torch.passes.tracing import map_steps
from xpcompile._torch.runtime import host

#: torch does not tell when it drops one of the user's graphs, so what those call has to stay.
_CALLED: list[object] = []


def lower_last_capture(frame: compat.Frame, name: str, calls: Sequence[host.HostCall]) -> None:
    """Have the last ``wrap`` in the graph call its body's lowered form, as the function `name`."""
    graph = frame.graph
    node = graph.find_nodes(op="call_function", target=control.wrap)[-1]
    body, *inputs = node.args
    export, constants = _lowered(reader.read(frame.submodule(body)), host.Link(calls, {}))
    _CALLED.extend(export.opaques)
    # The flag is handed from one construct to the next, which keeps their callbacks in order.
    earlier = [other for other in graph.nodes if "xpcompile_construct" in other.meta]
    with graph.inserting_before(node):
        ok = graph.call_function(operator.getitem, (earlier[-1], 0)) if earlier else None
    node.target = _self_contained(name, export.module, _shared(inputs), constants)
    node.args = ok, *inputs
    node.meta["xpcompile_construct"] = True
    graph.erase_node(body)


def _lowered(graph: Graph, link: host.Link) -> tuple[Export, Sequence[Tensor]]:
    """The graph with the flag as its first input and its first result."""
    ok, block = Value(FLAG), graph.block
    steps = [Step(primitives.expect, (ok,), effect=True), *block.steps]
    graph = replace(graph, block=Block([ok, *block.params], steps, block.results[1:]))
    graph = safety.expect_valid_operands(scalars.compute_floats_as_tensors(graph))
    graph = map_steps(
        flag.gather_expectations(graph),
        lambda step: [replace(step, op=link.perform) if step.op is host.perform else step],
    )
    return Export(graph.block, gradient_sources(graph)), graph.constants


def _shared(inputs: Sequence[fx.Node]) -> set[int]:
    """The inputs that share memory with an earlier one, which torch's operators refuse."""
    examples = [node.meta["example_value"] for node in inputs]
    memory = [
        StorageWeakRef(x.untyped_storage()) if isinstance(x, Tensor) else None for x in examples
    ]
    return {i for i, x in enumerate(memory) if x is not None and x in filter(None, memory[:i])}


def _self_contained(
    name: str, module: fx.GraphModule, shared: set[int], constants: Sequence[Tensor]
) -> Function:
    def construct(ok: Tensor | None, *inputs: Tensor) -> tuple[Tensor, ...]:
        if ok is None:
            ok = torch.ones((), dtype=torch.bool, device="cpu")
        operands = [x.clone() if i in shared else _unless_float(x) for i, x in enumerate(inputs)]
        literals = [torch.ops.aten.lift_fresh_copy(x) for x in constants]
        results: tuple[Tensor, ...] = module(ok, *operands, *literals)
        compat.ASSERT(results[0], str(primitives.Unmet()))
        return results

    construct.__name__ = construct.__qualname__ = name
    return construct


def _unless_float(x: object) -> object:
    if isinstance(x, (float, torch.SymFloat)):
        return torch.ones((), dtype=torch.float64, device="cpu") * x
    return x
