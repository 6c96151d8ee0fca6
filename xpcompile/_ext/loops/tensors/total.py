"""Tells the operators that may run in a branch that is not chosen."""

from torch import Tag, Tensor

from xpcompile._core.ir.operators import is_quick_elementwise, is_view, packet_of, packets
from xpcompile._core.passes import safety
from xpcompile._core.trace.tensors import masks
from xpcompile._core.util.compat import Operator

#: Beside the elementwise ones and views: operators that accept any data, and are quick.
_TOTAL = frozenset(
    packets(
        "_to_copy addmm addmv all amax amin any argmax argmin bmm cat clone dot full full_like "
        "linalg_vector_norm logsumexp max mean min mm mv ones ones_like roll scalar_tensor stack "
        "sum vdot zeros zeros_like"
    )
)


def is_total(op: Operator, tensors: list[Tensor]) -> bool:
    """Return whether an operator accepts any data in these tensors, and is quick."""
    packet = packet_of(op)
    is_guarded = packet in safety.RULES and not all(x.is_floating_point() for x in tensors)
    is_pointwise = Tag.pointwise in op.tags
    is_quick = is_quick_elementwise(op) if is_pointwise else masks.is_elementwise(op)
    return (packet in _TOTAL or is_view(op) or is_quick) and not is_guarded
