"""Keeps masks in vector registers, while they are made and combined."""

import math

import torch
from torch import Tensor

from xpcompile._core.ir.blocks import Graph, Node, values_in
from xpcompile._core.ir.operators import aten
from xpcompile._core.ir.specs import Spec
from xpcompile._core.passes.tracing import expand, map_nodes

_AND, _OR, _XOR = torch.bitwise_and, torch.bitwise_or, torch.bitwise_xor
_LOGIC = {
    **dict.fromkeys((aten.bitwise_and.Tensor, aten.logical_and.default, aten.mul.Tensor), _AND),
    **dict.fromkeys((aten.bitwise_or.Tensor, aten.logical_or.default), _OR),
    **dict.fromkeys((aten.bitwise_xor.Tensor, aten.logical_xor.default), _XOR),
}
_TESTS = {aten.isnan.default: lambda x: x != x, aten.isinf.default: lambda x: x.abs() == math.inf}
_FLOATS = torch.float32, torch.float64
#: Fewer elements than this fill no vector.
_FEW = 8


def compare_in_vectors(graph: Graph) -> Graph:
    """Turn ``isnan`` and ``isinf`` into comparisons. Inductor would test one lane at a time."""

    def compared(node: Node) -> list[Node]:
        is_slow = node.op in _TESTS and any(_is_vector(node.args[0].spec, x) for x in _FLOATS)
        return expand(node, _TESTS[node.op]) if is_slow else [node]

    return map_nodes(graph, compared)


def widen_logic(graph: Graph) -> Graph:
    """Compute ``&``, ``|`` and ``^`` of masks in 64-bit integers, if the graph has float64.

    Inductor would take 32-bit integers. Torch's vector library converts between those and float64
    masks one lane at a time, but has instructions for 64-bit integers.
    """
    values = (x for node in graph.block.all_nodes() for x in node.operands())
    if not any(_is_vector(x.spec, torch.float64) for x in values):
        return graph

    def widened(node: Node) -> list[Node]:
        if node.op not in _LOGIC or not _is_vector(node.result.spec, torch.bool):
            return [node]
        if [getattr(x.spec, "dtype", None) for x in values_in(node.args)] != [torch.bool] * 2:
            return [node]

        def operation(a: Tensor, b: Tensor) -> Tensor:
            return _LOGIC[node.op](a.long(), b.long()) != 0

        return expand(node, operation)

    return map_nodes(graph, widened)


def _is_vector(spec: object, dtype: torch.dtype) -> bool:
    if not isinstance(spec, Spec) or spec.dtype != dtype or spec.device.type != "cpu":
        return False
    count = math.prod(spec.shape)
    return not isinstance(count, int) or count >= _FEW
