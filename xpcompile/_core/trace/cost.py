"""Keeps a branch that the call does not take from computing anything large while it is traced."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from xpcompile._core.util.errors import Failure

#: So many elements are always affordable. So is a few times the most that the call has needed.
_SMALL, _FACTOR = 2**21, 4
#: A product of matrices does this many multiplications in the time of one unit of work, which is an
#: elementwise operation on one element.
PRODUCTS_PER_UNIT = 16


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

    def admit(self, op: object, work: int, is_bound: bool = False) -> None:
        """Count an operator that is about to run, or raise a `Failure` if it is too large.

        `work` is an estimate, in elementwise operations, which may be a mere upper bound.
        """
        if not self._untaken:
            self._largest = max(self._largest, 0 if is_bound else work)
        elif work > max(_SMALL, _FACTOR * self._largest):
            raise Failure(
                f"a branch that is not taken would compute much, in {op}",
                "Compile the two branches as functions of their own.",
            )


def broadcast_size(shapes: list[tuple[int, ...]]) -> int:
    """Return the number of elements that some shapes broadcast to."""
    try:
        return math.prod(np.broadcast_shapes(*shapes))
    except ValueError:  # The operator is going to raise.
        return 0
