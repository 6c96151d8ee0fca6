"""Finds the branches that are safe to run where they are not chosen, and can be a ``where``."""

import sys

import torch
from torch import Tensor

from xpcompile._core.ir import primitives
from xpcompile._core.ir.blocks import Block, Node, Value
from xpcompile._core.ir.operators import is_view, packet_of, packets
from xpcompile._core.passes import safety
from xpcompile._core.trace import masks
from xpcompile._core.trace.tracer import Tracer
from xpcompile._core.util.compat import Operator
from xpcompile._core.util.origin import Location, stack_of
from xpcompile._ext.dynamic import arithmetic
from xpcompile._ext.dynamic.tensors import ops

#: Beside the elementwise ones and views: operators that accept any data, and are quick.
_TOTAL = frozenset(
    packets(
        "_to_copy addmm addmv all amax amin any argmax argmin bmm cat clone dot full full_like "
        "linalg_vector_norm logsumexp max mean min mm mv ones ones_like roll scalar_tensor stack "
        "sum vdot zeros zeros_like"
    )
)


class Hazards:
    """Notes which blocks of a trace write in place, may fail on bad data, or compute on arrays."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        #: Where each value that owns its memory was last changed in place.
        self.written: dict[Value, list[Location]] = {}
        #: The blocks that may not run unless they are chosen, and those with more than scalars.
        self.delicate: set[Block] = set()
        self.large: set[Block] = set()

    def on_write(self, value: Value) -> None:
        self.written[value.base] = stack_of(sys._getframe(), self._tracer.run.entry)
        self.delicate.add(self._tracer.open[-1])

    def on_operator(self, op: Operator, tensors: list[Tensor]) -> None:
        packet, block = packet_of(op), self._tracer.open[-1]
        is_total = packet in _TOTAL or is_view(op) or masks.is_elementwise(op)
        is_guarded = packet in safety.RULES and not all(x.is_floating_point() for x in tensors)
        if is_guarded or not is_total:
            self.delicate.add(block)
        if any(x.ndim for x in tensors):
            self.large.add(block)


def may_always_run(node: Node) -> bool:
    """Return whether a node is safe to run on any data, given that its block is not `delicate`."""
    if node.op is ops.compute_number:
        return not arithmetic.expects(*node.args[:2])
    return node.op in _HARMLESS or getattr(node.op, "namespace", "") == "aten"


def select(test: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Choose between the results of a ``cond`` whose branches have both been computed."""
    return torch.where(test, a, b).contiguous()


_HARMLESS = (
    *(select, ops.call, ops.read_truth, ops.same_shape, ops.note_size, primitives.length),
    *(*primitives.ON_SIZES, primitives.operate, primitives.tolerate),
)
