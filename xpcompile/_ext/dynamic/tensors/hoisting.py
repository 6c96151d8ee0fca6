"""Hoists nodes on tensors. What the prologue has computed is an input, so no node runs twice."""

from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor

from xpcompile._core.ir import expressions as ex
from xpcompile._core.ir import primitives, torch_ops
from xpcompile._core.ir.blocks import Block, Node, Value, values_in, written_in
from xpcompile._core.ir.operators import is_inexact
from xpcompile._core.ir.printer import to_function
from xpcompile._core.ir.specs import Spec, like
from xpcompile._core.trace.tensors.tracer import TensorTracer
from xpcompile._core.util.aliases import Function
from xpcompile._core.util.containers import transform
from xpcompile._ext.dynamic.hoisting import HoistedNodes, gives_only
from xpcompile._ext.dynamic.tensors import ops


class HoistedTensors(HoistedNodes):
    """The nodes of one trace that the prologue runs before the graph starts."""

    _tracer: TensorTracer

    def _to_function(self, block: Block) -> Function:
        return to_function(replace(block, nodes=list(map(ops.direct, block.nodes))))

    def hand_over(self) -> None:
        """Make inputs of the graph from what the prologue has computed.

        The nodes for that stay, since they say how its sizes follow from others. Nothing reads the
        data of their results, so they are pruned after the trace.
        """
        root = self._tracer.root
        written = written_in(root) if self._known else ()
        fit = {x for x in self._known if x not in written and self._may_be_input(x)}
        root.nodes = [
            new
            for node in root.nodes
            for new in (self._taking_inputs(node) if gives_only(node, fit) else [node])
        ]

    def _taking_inputs(self, node: Node) -> Iterator[Node]:
        unread = {x: Value(x.spec) for x in values_in(node.result)}
        if node.op is primitives.host_call:
            node = replace(node, op=torch_ops.blanks, args=node.args[2:])
        yield replace(node, result=transform(unread.get, node.result))
        for value, sized in unread.items():
            yield Node(ops.shaped_like, (self._input(value), sized), {}, value)

    def _may_be_input(self, value: Value) -> bool:
        spec = value.spec
        if not isinstance(spec, Spec) or value.base is not value or spec.conjugated:
            return False
        is_differentiable = self._tracer.needs_grad and is_inexact(spec.dtype)
        return not is_differentiable and _sample(spec).stride() == spec.strides

    def _input(self, value: Value) -> Value:
        computed, sizes = self._known[value], list[object]()
        self._prologue.add(ex.method(computed, "is_contiguous"))
        for axis, size in enumerate(value.spec.shape):
            actual = ex.item(ex.attribute(computed, "shape"), axis)
            sizes.append(actual if size > 1 else size)
            if size <= 1:  # These change how an operator behaves, so they stay constants.
                self._prologue.add(ex.equal(actual, size))
        return self._inputs.computed(computed, _sample(value.spec), sizes)


def _sample(spec: Spec) -> Tensor:
    return torch_ops.blanks([like(spec)])[0]
