"""The symbolic tracer for tensors."""

from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xpcompile._core.ir import expressions as ex
from xpcompile._core.ir.blocks import Value
from xpcompile._core.ir.expressions import Expression
from xpcompile._core.ir.operators import aten
from xpcompile._core.ir.specs import Spec, tensors_in
from xpcompile._core.state.templates import Invocation
from xpcompile._core.trace.tensors.tracer import TensorTracer
from xpcompile._core.trace.tracer import Tracer
from xpcompile._core.util.aliases import Args, Function
from xpcompile._ext.dynamic.inputs import PrologueInputs
from xpcompile._ext.dynamic.proxies import NumberProxy, SymbolicNumber
from xpcompile._ext.dynamic.sizes import GraphSymbolicTracer
from xpcompile._ext.dynamic.tensors import ops
from xpcompile._ext.dynamic.tensors.hoisting import HoistedTensors
from xpcompile._ext.dynamic.tensors.integers import IntegerTensors


class _Int(NumberProxy, torch.SymInt):
    """An integer's proxy. Torch's argument parser lets a `SymInt` through to a function mode."""

    def __getattr__(self, name: str) -> object:
        if name != "node":
            raise AttributeError(name)
        return SimpleNamespace(is_nested_int=lambda: False)  # `torch.broadcast_shapes` asks.


class _Float(NumberProxy, torch.SymFloat):
    pass  # As for `_Int`.


def _pack(*numbers: float) -> Tensor:
    return torch.from_numpy(np.array(numbers, np.float64))


def _empty(length: int) -> Tensor:
    return torch.empty(length, 0, device="cpu")


class _TensorInputs(PrologueInputs):
    """Has the prologue pass its numbers in tensors on the CPU, whatever the device of the data."""

    _pack, _empty = staticmethod(_pack), staticmethod(_empty)

    def _item(self, packed: Value, index: int) -> Value:
        return self._tracer.compute(aten.select.int, packed, 0, index)


class TorchSymbolicTracer(GraphSymbolicTracer):
    """Gives torch proxies that it takes for symbolic numbers."""

    _shape = torch.Size
    tracer: TensorTracer
    integers: IntegerTensors

    def proxy(self, number: SymbolicNumber) -> Any:
        return (_Int if isinstance(number.value, (int, np.integer)) else _Float)(number)

    def attach(self, tracer: Tracer) -> None:
        super().attach(tracer)
        self.inputs = _TensorInputs(tracer, self.prologue)
        self.hoisted = HoistedTensors(tracer, self.prologue, self.inputs)
        self.integers = IntegerTensors(self.tracer)
        for tensor in {id(x): x for x in tensors_in(self._leaves)}.values():
            self.add_input(tensor, tensor)

    def _strides(self, array: Expression, spec: Spec) -> tuple[Expression, int]:
        return ex.method(array, "stride"), 1

    def _as_node(self, call: Invocation, results: list[Value]) -> tuple[Function, Args, object]:
        return ops.contiguous_results, call, results

    def specialize_shapes(self, value: object) -> None:
        """Make the sizes of all the tensors in `value` static."""
        with self.tracer.run.resumed():
            self.specialized([self.shape_of(x) for x in tensors_in(value)])

    def length(self, value: Any) -> object:
        is_traced = isinstance(value, Tensor) and self.active and value.ndim
        return value.shape[0] if is_traced else len(value)

    def read(self, value: Any) -> object:
        if not (self.active and isinstance(value, Tensor)):
            return value
        is_read = self.dynamic_reads or self.integers.covers([value])
        return value.item() if is_read and not (value.ndim or value.is_complex()) else value
