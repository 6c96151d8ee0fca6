"""Computes both sides of a cheap branch and selects the results, so that they share one kernel.

A branch cuts the code around it into several kernels, each of which has to be launched and given
its buffers. That takes as long as an iteration of a small solver, which may have five exits.
"""

import math

import torch
from torch import Tensor

from xpcompile._core.ir import primitives, torch_ops
from xpcompile._core.ir.blocks import Block, Graph, Node, Value, values_in
from xpcompile._core.ir.numpy_kernels import is_sparse_product
from xpcompile._core.ir.operators import (
    aten,
    find_operator,
    is_operator,
    is_quick_elementwise,
    is_view,
    packet_of,
    packets,
)
from xpcompile._core.ir.specs import Spec, is_one
from xpcompile._core.passes.tracing import expand, map_nodes, trace_beside
from xpcompile._core.util import compat

#: Beside elementwise operators and views, these accept any data, and take one pass over it.
_ONE_PASS = frozenset(
    packets(
        "_to_copy all amax amin any cat clone dot full full_like mean mv ones ones_like "
        "scalar_tensor stack sum vdot zeros zeros_like"
    )
)
#: These accept any data too, and may take a few passes or make a larger result.
TOTAL = _ONE_PASS.union(
    packets("addmm addmv argmax argmin bmm linalg_vector_norm logsumexp max min mm roll")
)
#: In a graph that `safety` has seen to, there are more of each kind.
_LINEAR = _ONE_PASS.union(
    packets("_unsafe_view copy_ empty_like empty_strided new_empty_strided"), [torch.ops.prims.sum]
)
_TOTAL = TOTAL.union(
    packets(
        "_softmax arange constant_pad_nd cumsum flip floor_divide gather index index_copy "
        "index_select masked_fill prod sort"
    )
)
#: The elements that a side may work on in vain: on each run, or else once for a whole loop.
_ALWAYS_CHEAP, _CHEAP_ONCE = 2**15, 2**21
#: With larger results, to select among them takes longer than a branch.
_MAX_RESULT = 2**14


def predicate_branches(graph: Graph) -> Graph:
    """Replace each ``cond`` that is cheap enough. What runs in vain must not get into gradients."""
    return graph if graph.tracked else map_nodes(graph, _predicated)


def _predicated(node: Node) -> list[Node]:
    if node.op is not primitives.cond or not _is_worth_it(node):
        return [node]
    test, if_true, if_false = node.args
    nodes: list[Node] = []
    for side, rule in ((if_true, _expect_if), (if_false, _expect_unless)):
        for inner in side.nodes:
            is_check = inner.op is torch_ops.expect
            nodes += trace_beside(rule, test, *inner.args) if is_check else [inner]
    for *pair, result in zip(if_true.results, if_false.results, node.result, strict=True):
        nodes += expand(Node(torch.where, (test, *pair), result=result), torch.where)
    return nodes


def _expect_if(test: Tensor, ok: Tensor) -> None:
    torch_ops.expect(ok | ~test)


def _expect_unless(test: Tensor, ok: Tensor) -> None:
    torch_ops.expect(ok | test)


def _is_worth_it(node: Node) -> bool:
    """Return whether little is wasted. A side runs in vain whenever the other one is taken."""
    first, second = node.blocks
    return all(_elements(x) <= _MAX_RESULT for x in node.result) and all(
        _work(side) <= (_CHEAP_ONCE if other.is_exit else _ALWAYS_CHEAP)
        for side, other in ((first, second), (second, first))
    )


def _work(block: Block) -> float:
    """Return the elements that a block works on, which is infinite unless it may run in vain."""
    return sum(work_in_vain(node) if _is_linear(node) else math.inf for node in block.nodes)


def work_in_vain(node: Node) -> float:
    """Return the size of a node's largest array, or infinity if it may raise or have an effect."""
    if is_view(node.op):
        return 0
    op = find_operator(node.args[0]) if node.op is torch_ops.eager else node.op
    is_total = not node.effect and (is_quick_elementwise(op) or packet_of(op) in _TOTAL)
    if not (is_total or _is_linear(node)):
        return math.inf
    return max(map(_elements, values_in((node.args, node.result))), default=1)


def _is_linear(node: Node) -> bool:
    """Return whether a node is quick on any data, and has no effect but on its block's arrays."""
    if node.op is torch_ops.numpy_kernel:
        return is_sparse_product(node.args[0])
    if node.op is torch_ops.expect or is_view(node.op):
        return True
    if not is_operator(node.op) or node.effect:
        return False
    if node.op is aten.mm.default:
        return is_one(node.result.spec.shape[1])
    return is_quick_elementwise(node.op) or packet_of(node.op) in _LINEAR


def _elements(value: Value) -> float:
    """Return the size of a real tensor in the traced call, and infinity for a complex one."""
    spec = value.spec
    if not isinstance(spec, Spec):  # It is a size.
        return 1
    return math.inf if spec.dtype.is_complex else math.prod(map(compat.size_hint, spec.shape))
