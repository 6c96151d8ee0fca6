"""Tells the operators that may run in a branch that is not chosen."""

from torch import Tensor

from xpcompile._core.ir.operators import is_pointwise, is_quick_elementwise, is_view, packet_of
from xpcompile._core.passes import predication, safety
from xpcompile._core.trace.tensors import masks
from xpcompile._core.util.compat import Operator


def is_total(op: Operator, tensors: list[Tensor]) -> bool:
    """Return whether an operator accepts any data in these tensors, and is quick."""
    packet = packet_of(op)
    is_guarded = packet in safety.RULES and not all(x.is_floating_point() for x in tensors)
    is_quick = is_quick_elementwise(op) if is_pointwise(op) else masks.is_elementwise(op)
    return (packet in predication.TOTAL or is_view(op) or is_quick) and not is_guarded
