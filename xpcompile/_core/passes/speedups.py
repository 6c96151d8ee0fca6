"""Rewrites that change no result, but let Inductor write quicker loops for the CPU."""

import itertools
import math
from dataclasses import replace

import torch
from torch import Tensor

from xpcompile._core.ir import primitives
from xpcompile._core.ir.blocks import (
    Block,
    Graph,
    Node,
    Value,
    free_values,
    pruned,
    uses_in,
    values_in,
)
from xpcompile._core.ir.operators import (
    aten,
    is_operator,
    is_pointwise,
    is_view,
    packet_of,
    packets,
)
from xpcompile._core.ir.specs import Spec, is_one
from xpcompile._core.passes.elements import merge_writes
from xpcompile._core.passes.numerics.table import stored
from xpcompile._core.passes.repeats import fold_constants, share_repeats
from xpcompile._core.passes.rolls import slice_rolls
from xpcompile._core.passes.tracing import expand, map_nodes
from xpcompile._core.runtime import sorting

#: With more threads than this, torch sorts many rows sooner than NumPy does with one.
_THREADS_THAT_NUMPY_BEATS = 8
_COSTLY = packets("div exp log mean reciprocal sqrt")
_MANY_ELEMENTS = 4096


def quicken(graph: Graph) -> Graph:
    """Apply all of these rewrites, unless the graph needs gradients."""
    if graph.tracked:
        return graph
    block = merge_writes(_without_idle_carries(pruned(graph.block)))
    block = pruned(share_repeats(fold_constants(block)))
    graph = replace(graph, block=slice_rolls(block))
    blocks = graph.block.all_blocks()
    params = {param for block in blocks for param in block.params}
    used = {x for node in graph.block.all_nodes() for x in node.operands()}
    used.update(result for block in blocks for result in block.results)
    # A mask with a value per row is computed once too.
    expanded = (x.args[0] for x in graph.block.all_nodes() if x.op is aten.expand.default)
    spread = {x.base for x in expanded if _is_column(x.spec) and not x.spec.is_single}
    costly = _from_costly_nodes(graph.block)

    def quickened(node: Node) -> list[Node]:
        if not is_operator(node.op) or node.writes:
            return [node]
        if any(x.spec.device.type != "cpu" for x in values_in(node.args)):
            return [node]
        if node.op in (aten.sort.default, aten.sort.stable) and node.result[1] not in used:
            return expand(node, _sorted)
        if not is_pointwise(node.op):
            return [node]
        if node.result in spread and node.result.spec.dtype == torch.bool:
            return expand(node, lambda *args, **kwargs: stored(node.op(*args, **kwargs)) != 0)
        return _storing_columns(node, params, costly)

    graph = map_nodes(graph, quickened)
    return replace(graph, block=share_repeats(graph.block))


def _without_idle_carries(block: Block) -> Block:
    """Drop each carry that neither its loop's body nor a later node reads, such as a condition."""
    used = uses_in(block)

    def trimmed(node: Node) -> Node:
        node = node.map_blocks(_without_idle_carries) if node.blocks else node
        if node.op is not primitives.while_loop:
            return node
        body, go, carry = node.args
        read = set(free_values(replace(body, params=[])))
        is_live = [x in read or y in used for x, y in zip(body.params, node.result, strict=True)]
        if not any(is_live):
            return node
        params, new, carry, results = (
            list(itertools.compress(x, is_live))
            for x in (body.params, body.results[1:], carry, node.result)
        )
        body = Block(params, body.nodes, [body.results[0], *new])
        return replace(node, args=(body, go, carry), result=results)

    return replace(block, nodes=list(map(trimmed, block.nodes)))


def _sorted(x: Tensor, dim: int = -1, descending: bool = False, stable: object = None) -> object:
    """Return the sorted values alone, by NumPy's kernel, or `NotImplemented` to keep torch's."""
    is_quicker = x.ndim == 1 or torch.get_num_threads() <= _THREADS_THAT_NUMPY_BEATS
    if descending or not x.ndim or x.dtype not in sorting.DTYPES or not is_quicker:
        return NotImplemented
    return sorting.sorted_rows(x.movedim(dim, -1)).movedim(-1, dim)


def _from_costly_nodes(block: Block) -> set[Value]:
    """Return the values that Inductor may recompute by a division or the like at each use."""
    found: set[Value] = set()
    for node in (x for x in block.all_nodes() if is_operator(x.op)):
        passes_on = is_pointwise(node.op) or is_view(node.op)
        if packet_of(node.op) in _COSTLY or (passes_on and not found.isdisjoint(node.operands())):
            found.update(values_in(node.result))
    return found


def _storing_columns(node: Node, params: set[Value], costly: set[Value]) -> list[Node]:
    """Have a value per row computed once, not again for each element of the row.

    Inductor would inline it, square roots and all. For a single number, that matters only if it is
    `costly` and there may be many elements.
    """
    size = math.prod(next(values_in(node.result)).spec.shape)
    singles = costly if not isinstance(size, int) or size >= _MANY_ELEMENTS else ()
    columns = [
        i
        for i, x in enumerate(node.args)
        if isinstance(x, Value) and x.base not in params and x.spec.dtype.is_floating_point
        if _is_column(x.spec) and (x in singles or not x.spec.is_single)
    ]
    if not columns or all(_is_column(x.spec) for x in values_in(node.args)):
        return [node]

    def operation(*args: Tensor, **kwargs: object) -> object:
        return node.op(*(stored(x) if i in columns else x for i, x in enumerate(args)), **kwargs)

    return expand(node, operation)


def _is_column(spec: Spec) -> bool:
    return all(map(is_one, spec.shape[-1:]))
