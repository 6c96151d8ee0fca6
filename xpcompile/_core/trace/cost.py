"""Keeps a branch that the call does not take from computing anything large while it is traced."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from xpcompile._core.ir.operators import aten, by_name, is_view, packet_of, packets
from xpcompile._core.ir.specs import tensors_in
from xpcompile._core.trace.masks import is_elementwise
from xpcompile._core.util.aliases import Args, Kwargs
from xpcompile._core.util.compat import Operator
from xpcompile._core.util.containers import walk
from xpcompile._core.util.errors import Failure

#: So many elements are always affordable. So is a few times the most that the call has needed.
_SMALL, _FACTOR = 2**21, 4
#: A product of matrices does this many multiplications in the time of one unit of work, which is an
#: elementwise operation on one element.
_PRODUCTS_PER_UNIT = 16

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


class CostLimit:
    """Limits each operator in an untaken branch, by the largest one that the call has needed."""

    def __init__(self) -> None:
        self._largest = 0
        #: How many of the open branches the call does not take.
        self._untaken = 0

    @contextmanager
    def branch(self, is_taken: bool) -> Iterator[None]:
        """Mark the tracing of a branch, which the call may or may not take."""
        self._untaken += not is_taken
        try:
            yield
        finally:
            self._untaken -= not is_taken

    def admit(self, op: Operator, args: Args, kwargs: Kwargs) -> None:
        """Count an operator that is about to run, or raise a `Failure` if it is too large."""
        work, is_bound = _work(op, args, kwargs)
        if not self._untaken:
            self._largest = max(self._largest, 0 if is_bound else work)
        elif work > max(_SMALL, _FACTOR * self._largest):
            raise Failure(
                f"a branch that is not taken would compute much, in {op}",
                "Compile the two branches as functions of their own.",
            )


def _work(op: Operator, args: Args, kwargs: Kwargs) -> tuple[int, bool]:
    """Return an estimate of an operator's work, and whether that is a mere upper bound."""
    tensors, packet = tensors_in((args, kwargs)), packet_of(op)
    if is_view(op):
        return 0, False
    if packet in _LINEAR:
        return sum(x.numel() for x in tensors), False
    if is_elementwise(op):
        return _broadcast([x.shape for x in tensors]), False
    if packet in _PRODUCTS:
        a, b = tensors[-2:]
        results = math.prod(a.shape[:-1]) * b.shape[-1]
        return results * (1 + a.shape[-1] // _PRODUCTS_PER_UNIT), False
    if op is aten.index.Tensor:
        pairs = zip(args[0].shape, [*args[1], *[None] * args[0].ndim], strict=False)
        kept = math.prod(size for size, index in pairs if index is None)
        return kept * _broadcast([x.shape for x in tensors[1:]]), False
    given = by_name(op, args, kwargs)
    sizes = (x for name in _SIZES for x in walk(given.get(name)) if type(x) in (int, float))
    scale = math.prod(max(int(min(abs(x), 2**62)), 1) for x in sizes)
    # As for a factorisation, or for all pairs of elements.
    longest = max((size for x in tensors for size in x.shape), default=1)
    return scale * longest * max((x.numel() for x in tensors), default=1), bool(tensors)


def _broadcast(shapes: list[tuple[int, ...]]) -> int:
    try:
        return math.prod(np.broadcast_shapes(*shapes))
    except ValueError:  # The operator is going to raise.
        return 0
