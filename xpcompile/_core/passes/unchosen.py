"""Skips the costly work behind a side of ``where``, on the calls that choose none of that side.

Code that must not branch on its data computes an answer for rare cases always, as in
``where(isfinite(y), y, log(sum(exp(x))))``.
"""

import collections
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from xpcompile._core.ir.blocks import Block, Node, Value, values_in
from xpcompile._core.ir.operators import aten, packet_of, packets
from xpcompile._core.passes.repeats import is_pure, written_in
from xpcompile._core.passes.tracing import expand
from xpcompile._core.util import compat

_COSTLY = packets("exp expm1 log log1p sin cos tan tanh erf erfc lgamma")
_REDUCTIONS = packets("sum mean prod amax amin")


def skip_unchosen(block: Block) -> Block:
    """Only work that is reduced is skipped. Next to that, a look at the mask costs nothing."""
    written = written_in(block)
    uses = collections.Counter(x for node in block.nodes for x in node.operands())
    uses.update(block.results)
    makers = {x.result: x for x in block.nodes if isinstance(x.result, Value)}

    def feeding(value: Value, *, is_reduced: bool = False) -> Iterator[tuple[Node, bool]]:
        """The steps that serve only `value`, in order, each with whether it is worth skipping."""
        node = makers.get(value)
        if node and uses[value] == 1 and is_pure(node, written) and node.op is not aten.where.self:
            for x in node.operands():
                yield from feeding(x, is_reduced=is_reduced or packet_of(node.op) in _REDUCTIONS)
            yield node, is_reduced and _is_costly(node)

    new: dict[Node, list[Node]] = {}
    for where in (node for node in block.nodes if node.op is aten.where.self):
        mask, *sides = where.args
        for side, chosen_by in zip(sides, (True, False), strict=True):
            behind = dict(feeding(side))
            if any(behind.values()):  # They move to where the mask is known.
                new |= {node: [] for node in behind}
                for node, is_skipped in reversed(behind.items()):
                    nodes = _if_any(mask, node, chosen_by=chosen_by) if is_skipped else [node]
                    new[where] = nodes + new.get(where, [where])
    return replace(block, nodes=[x for node in block.nodes for x in new.get(node, [node])])


def _is_costly(node: Node) -> bool:
    return packet_of(node.op) in _COSTLY and all(
        x.spec.shape and x.spec.device.type == "cpu" and x.spec.dtype.is_floating_point
        for x in values_in(node.args)
    )


def _if_any(mask: Value, node: Node, *, chosen_by: bool) -> list[Node]:
    """The step, or zeros if `chosen_by` is nowhere in the mask."""

    def guarded(mask: Tensor, x: Tensor) -> object:
        is_needed = mask.any() if chosen_by else ~mask.all()
        everything = [torch.arange(x.shape[0], device=x.device)]
        return compat.MASKED_READ(node.op(x), is_needed.reshape([1] * x.ndim), everything, 0)

    return expand(replace(node, args=(mask, *node.args)), guarded)
