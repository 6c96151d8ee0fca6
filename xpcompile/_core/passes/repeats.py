"""Eliminates common subexpressions, and folds constants."""

import math
from collections.abc import Collection
from dataclasses import replace

import torch
from torch import Tensor

from xpcompile._core.ir.blocks import (
    Block,
    Node,
    Value,
    bottom_up,
    substituted,
    values_in,
    written_in,
)
from xpcompile._core.ir.operators import aten, is_operator, is_pointwise, is_seeded
from xpcompile._core.ir.specs import Spec
from xpcompile._core.util import compat
from xpcompile._core.util.containers import walk


def _is_pure(node: Node, written: Collection[Value]) -> bool:
    """Return whether a node gives the same tensors wherever it stands.

    `written` holds the values that some node changes, as `written_in` gives them.
    """
    values = values_in((node.args, node.kwargs, node.result))
    return (
        _is_deterministic(node) and not node.writes and all(x.base not in written for x in values)
    )


def _is_deterministic(node: Node) -> bool:
    is_aten = is_operator(node.op) and node.op.namespace in ("aten", "prims")
    gives_tensors = all(isinstance(x.spec, Spec) for x in values_in(node.result))
    return is_aten and gives_tensors and not (node.effect or is_seeded(node.op))


def share_repeats(block: Block) -> Block:
    """Replace each repeated node by a copy of the first one's result, which Inductor leaves out."""
    written = written_in(block)
    return bottom_up(block, lambda each: _shared(each, written))


def _shared(block: Block, written: Collection[Value]) -> list[Node]:
    returned = {x.base for x in block.results}
    firsts: dict[str, Node] = {}
    equals: dict[Value, Value] = {}

    def shared(node: Node) -> list[Node]:
        if not _is_pure(node, written):
            return [node]
        arguments = substituted((node.args, node.kwargs), equals)
        # Unlike `==`, this tells 0.0 from -0.0 and 1 from True. A value prints as its address.
        first = firsts.setdefault(f"{node.op}{arguments}", node)
        pairs = dict(zip(values_in(node.result), values_in(first.result), strict=True))
        equals.update(pairs)
        is_free = any(x.view for x in pairs) or not any(node.operands())
        if first is node or is_free or len(pairs) != 1 or not returned.isdisjoint(pairs):
            return [node]
        return [Node(aten.clone.default, (old,), {}, new) for new, old in pairs.items()]

    return [new for node in block.nodes for new in shared(node)]


def fold_constants(block: Block) -> Block:
    """Replace arithmetic on single, constant numbers by its results."""
    known: dict[Value, Tensor] = {}

    def folded(node: Node) -> Node:
        is_known = all(x in known and x.base in known for x in node.operands())
        if not is_known or not _is_on_single_numbers(node):
            for value in node.writes:
                known.pop(value.base, None)
            return node
        args, kwargs = substituted((node.args, node.kwargs), known)
        with compat.without_modes():
            result = node.op(*args, **kwargs)
            number = result.item()
        if node.writes:
            return node
        known[node.result] = result
        # Inductor's constants lose the sign of a zero or a NaN.
        is_plain = math.isfinite(number) and str(number) != "-0.0"
        if not is_plain or not is_pointwise(node.op):
            return node
        options = {"dtype": result.dtype, "device": result.device}
        return Node(aten.full.default, (list(result.shape), number), options, node.result)

    return replace(block, nodes=[folded(node) for node in block.nodes])


def _is_on_single_numbers(node: Node) -> bool:
    outputs = [*values_in(node.result), *node.writes]
    has_symbols = any(isinstance(x, torch.SymInt) for x in walk((node.args, node.kwargs)))
    gives_sequence = isinstance(node.result, (list, tuple))
    if not _is_deterministic(node) or has_symbols or gives_sequence or len(outputs) != 1:
        return False
    spec: Spec = outputs[0].spec
    return spec.is_single and spec.device.type == "cpu" and not spec.dtype.is_complex
