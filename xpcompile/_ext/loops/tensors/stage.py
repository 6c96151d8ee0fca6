"""The stage for tensors."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from xpcompile._core.function.numbers import is_number
from xpcompile._core.ir import torch_ops
from xpcompile._core.ir.blocks import Node, Value
from xpcompile._core.ir.operators import aten, is_inexact
from xpcompile._core.ir.specs import FLAG, Spec
from xpcompile._core.trace.tensors.tracer import TensorTracer
from xpcompile._core.util import compat
from xpcompile._ext.dynamic.tensors import ops
from xpcompile._ext.loops.graph_stage import GraphStage
from xpcompile._ext.loops.stage import (
    ArrayType,
    Leaf,
    Traced,
)


class TorchStage(GraphStage):
    """Adds loops and branches to a graph of ATen's operators."""

    _tracer: TensorTracer

    def type_of(self, value: object) -> ArrayType | None:
        if not isinstance(value, Tensor):
            return None
        with self.run.pause():
            return ArrayType(
                str(value.dtype).removeprefix("torch."), tuple(value.shape), value.device
            )

    def is_mutable(self, value: object) -> bool:
        return isinstance(value, Tensor)

    def on_write(self, array: Tensor, value: Value) -> None:
        tracer = self._tracer
        if self._undo and tracer.homes[value.base] is not tracer.open[-1]:
            tracer.lost_constants[tracer.homes[value.base]] += tracer.is_constant(array)
            tracer.vary(value)
        super().on_write(array, value)

    def _zeros(self, like: Tensor) -> Value:
        options = {"dtype": like.dtype, "device": like.device}
        return self._tracer.compute(aten.full.default, list(like.shape), 0, **options)

    def _number(self, number: bool | float) -> Value:
        options = {"dtype": _spec_of(number).dtype, "device": FLAG.device}
        return self._tracer.compute(aten.full.default, [], float(number), **options)

    def _saved(self, array: Tensor) -> Callable[[], object]:
        with compat.without_modes():
            target, before = array.detach(), array.detach().clone()

        def restore() -> None:
            with compat.without_modes():
                target.copy_(before)

        return restore

    def _leaf(self, sample: Leaf, value: Value) -> Leaf:
        if is_number(sample):
            value.spec = _spec_of(sample)
        return super()._leaf(sample, value)

    def _may_always_run(self, side: Traced, may_be_large: bool) -> bool:
        """What is computed in vain may be NaN, which must not get into the gradients."""
        tracer = self._tracer
        tensors = [x for x in side.results if isinstance(x, Tensor)] if tracer.needs_grad else []
        with self.run.pause():
            values = [tracer.values.get(x) for x in tensors if is_inexact(x.dtype)]
        is_differentiated = any(tracer.homes.get(value) is side.block for value in values)
        return not is_differentiated and super()._may_always_run(side, may_be_large)

    def _is_operation(self, node: Node) -> bool:
        is_call = node.op in (ops.call, ops.same_shape, torch_ops.operate)
        return is_call or getattr(node.op, "namespace", "") == "aten"


def _spec_of(number: Leaf) -> Spec:
    return FLAG if isinstance(number, (bool, np.bool_)) else FLAG._replace(dtype=torch.float64)
