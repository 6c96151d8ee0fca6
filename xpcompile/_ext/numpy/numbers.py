"""Dynamic sizes and numbers in a call on NumPy's arrays."""

from typing import Any

import numpy as np

from xpcompile._core.ir import expressions as ex
from xpcompile._core.ir.blocks import Block, Value
from xpcompile._core.state.templates import Invocation
from xpcompile._core.trace.tracer import Tracer
from xpcompile._core.util.aliases import Args, Array, Function
from xpcompile._core.util.arrays import DataProxy
from xpcompile._ext.dynamic.hoisting import HoistedNodes
from xpcompile._ext.dynamic.inputs import PrologueInputs
from xpcompile._ext.dynamic.sizes import GraphSymbolicTracer
from xpcompile._ext.numpy import nodes
from xpcompile._ext.numpy.graph import ArrayGraph
from xpcompile._ext.numpy.nodes import Operation
from xpcompile._ext.numpy.printer import ArrayPrinter
from xpcompile._ext.numpy.specs import ArraySpec
from xpcompile._ext.numpy.symbolic import is_traced


def _pack(*numbers: float) -> Array:
    return np.array(numbers, np.float64)


def _empty(length: int) -> Array:
    return np.empty((length, 0))


class _ArrayInputs(PrologueInputs):
    """Has the prologue pass its numbers in NumPy's arrays."""

    _tracer: ArrayGraph
    _pack, _empty = staticmethod(_pack), staticmethod(_empty)

    def _item(self, packed: Value, index: int) -> Value:
        op = Operation(f"{nodes.__name__}.get_item")
        return self._tracer.operate(op, (packed, index), {}, ArraySpec.of(np.float64(0)))


class _HoistedArrays(HoistedNodes):
    """Has NumPy run the nodes that lead to a size. The graph runs them too, and checks them."""

    def _to_function(self, block: Block) -> Function:
        return np.errstate(all="ignore")(ArrayPrinter(types=False).write(block).function())


class ArraySymbolicTracer(GraphSymbolicTracer):
    """Traces the sizes of proxies, and the numbers that Python reads from them."""

    def attach(self, tracer: Tracer) -> None:
        super().attach(tracer)
        self.inputs = _ArrayInputs(tracer, self.prologue)
        self.hoisted = _HoistedArrays(tracer, self.prologue, self.inputs)

    def _strides(self, array: ex.Expression, spec: ArraySpec) -> tuple[ex.Expression, int]:
        return ex.attribute(array, "strides"), spec.dtype.itemsize

    def _as_node(self, call: Invocation, results: list[Value]) -> tuple[Function, Args, object]:
        fn, args, _ = call
        return Operation(f"{fn.__module__}.{fn.__name__}"), args, results[0]

    def length(self, value: Any) -> object:
        return type(value).length(value) if isinstance(value, DataProxy) else len(value)

    def read(self, value: Any) -> object:
        is_number = (
            self.active and is_traced(value) and not value.ndim and value.dtype.kind in "bif"
        )
        return value.item() if is_number and self.dynamic_reads else value
