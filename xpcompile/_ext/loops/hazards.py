"""Finds the branches that are safe to run where they are not chosen, and can be a ``where``."""

import sys

import numpy as np

from xpcompile._core.ir import primitives
from xpcompile._core.ir.blocks import Block, Node, Value
from xpcompile._core.trace.tracer import Tracer
from xpcompile._core.util.aliases import Array
from xpcompile._core.util.origin import Location, stack_of
from xpcompile._ext.dynamic import arithmetic, nodes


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

    def on_operation(self, *, is_total: bool, is_large: bool) -> None:
        """Note an operation of the array library. One that `is_total` is quick on any data."""
        if not is_total:
            self.delicate.add(self._tracer.open[-1])
        if is_large:
            self.large.add(self._tracer.open[-1])


def is_harmless(node: Node) -> bool:
    """Return whether a node that is no operation of the array library may run on any data."""
    if node.op is nodes.compute_number:
        return not arithmetic.expects(*node.args[:2])
    return node.op in _HARMLESS


def select(test: Array, a: Array, b: Array) -> Array:
    """Choose between the results of a ``cond`` whose branches have both been computed."""
    xp = primitives.module_of(test)
    return np.where(test, a, b) if xp is np else xp.where(test, a, b).contiguous()


_HARMLESS = (
    *(select, nodes.read_truth, nodes.note_size, primitives.length, *primitives.ON_SIZES),
    *(primitives.zeros_like, primitives.tolerate),
)
