"""Estimates the work of an ATen operator, for the `CostLimit`."""

import math

from xpcompile._core.ir.operators import aten, by_name, is_view, packet_of, packets
from xpcompile._core.ir.specs import tensors_in
from xpcompile._core.trace.cost import PRODUCTS_PER_UNIT, broadcast_size
from xpcompile._core.trace.tensors.masks import is_elementwise
from xpcompile._core.util.aliases import Args, Kwargs
from xpcompile._core.util.compat import Operator
from xpcompile._core.util.containers import walk

#: These take about one unit of work for each element of their operands.
_LINEAR = frozenset(
    packets(
        "addmv all amax amin any argmax argmin cat copy cumprod cumsum dot fill flip gather "
        "index_put linalg_vector_norm logsumexp masked_fill max mean min mv prod roll scatter sort "
        "stack std sum var vdot"
    )
)
_PRODUCTS = frozenset(packets("addmm baddbmm bmm mm"))
#: The parameters that say how large a result is.
_SIZES = ("end", "m", "n", "num_samples", "output_size", "pad", "repeats", "size", "start", "steps")


def work_of(op: Operator, args: Args, kwargs: Kwargs) -> tuple[int, bool]:
    """Return an estimate of an operator's work, and whether that is a mere upper bound."""
    tensors, packet = tensors_in((args, kwargs)), packet_of(op)
    if is_view(op):
        return 0, False
    if packet in _LINEAR:
        return sum(x.numel() for x in tensors), False
    if is_elementwise(op):
        return broadcast_size([x.shape for x in tensors]), False
    if packet in _PRODUCTS:
        a, b = tensors[-2:]
        results = math.prod(a.shape[:-1]) * b.shape[-1]
        return results * (1 + a.shape[-1] // PRODUCTS_PER_UNIT), False
    if op is aten.index.Tensor:
        pairs = zip(args[0].shape, [*args[1], *[None] * args[0].ndim], strict=False)
        kept = math.prod(size for size, index in pairs if index is None)
        return kept * broadcast_size([x.shape for x in tensors[1:]]), False
    given = by_name(op, args, kwargs)
    sizes = (x for name in _SIZES for x in walk(given.get(name)) if type(x) in (int, float))
    scale = math.prod(max(int(min(abs(x), 2**62)), 1) for x in sizes)
    # As for a factorisation, or for all pairs of elements.
    longest = max((size for x in tensors for size in x.shape), default=1)
    return scale * longest * max((x.numel() for x in tensors), default=1), bool(tensors)
