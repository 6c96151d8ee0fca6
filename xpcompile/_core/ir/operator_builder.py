"""A dispatch mode that collects ATen operations into a block.

The tracer subclasses it for real tensors, and the passes for fake ones.
"""

import torch
from torch.utils.weak import WeakIdKeyDictionary

from xpcompile._core.ir.blocks import Node, Value
from xpcompile._core.ir.builder import GraphBuilder
from xpcompile._core.ir.operators import (
    aten,
    by_name,
    is_inexact,
    is_seeded,
    is_view,
    out_of_place,
    packet_of,
    packets,
    written_by,
)
from xpcompile._core.ir.specs import Spec, tensors_in
from xpcompile._core.util import compat
from xpcompile._core.util.aliases import Args, Kwargs
from xpcompile._core.util.compat import Operator
from xpcompile._core.util.containers import transform
from xpcompile._core.util.errors import Failure

_DETACH = aten.detach.default
_STRIDING = frozenset(packets("as_strided as_strided_copy as_strided_scatter"))
_ASYNCHRONOUS = frozenset(packets("_pin_memory is_pinned pin_memory record_stream"))


def _has_absolute_offset(op: Operator, args: Args, kwargs: Kwargs) -> bool:
    """Return whether a call sets a storage offset. A tensor's own offset is not guarded."""
    return (
        packet_of(op) in _STRIDING and by_name(op, args, kwargs).get("storage_offset") is not None
    )


def require_synchronous(op: Operator, args: Args, kwargs: Kwargs) -> None:
    """Raise for pinned memory and streams. A compiler keeps neither them nor their order."""
    if packet_of(op) in _ASYNCHRONOUS or op.namespace == "streams" or kwargs.get("pin_memory"):
        raise Failure("it uses pinned memory or a stream", "Do that around the call.")
    if op in (compat.CAST, aten.copy_.default) and by_name(op, args, kwargs).get("non_blocking"):
        source = args[op is not compat.CAST]
        target = kwargs.get("device") or args[0].device
        if target.type == "cpu" and not getattr(source, "is_cpu", True):
            raise Failure("it copies to the CPU without waiting", "Do that around the call.")


class OperatorBuilder(GraphBuilder, compat.WithoutDynamo, compat.TorchDispatchMode):  # type: ignore[misc]
    """A dispatch mode that sees every ATen operator of this thread while it is entered.

    A subclass calls `prepare` before it runs an operator, and `complete` afterwards.
    """

    def __init__(self, *, needs_grad: bool = False) -> None:
        super().__init__()
        #: Whether gradients will flow through the graph.
        self.needs_grad = needs_grad
        self.values = WeakIdKeyDictionary()

    def is_array(self, value: object) -> bool:
        return isinstance(value, torch.Tensor)

    def spec_of(self, array: torch.Tensor) -> Spec:
        return Spec.of(array)

    def detached(self, tensor: torch.Tensor) -> torch.Tensor | Value:
        """Return `tensor` as an operand for a node added by hand, detached if grad mode is off."""
        return tensor if torch.is_grad_enabled() else self.compute(_DETACH, tensor)

    def prepare(self, op: Operator, args: Args, kwargs: Kwargs) -> Node:
        """Add the node for an operator that is about to run. Raises before any harm is done."""
        written = written_by(op, args, kwargs)
        reshapes = torch.Tag.inplace_view in op.tags
        for value in map(self.writable, written):
            if reshapes and (value in self.homes[value].params or not is_view(out_of_place(op))):
                raise Failure(f"it changes the shape or storage of an array in place, by {op}")
        if (
            _has_absolute_offset(op, args, kwargs)
            and self.value_of(args[0]).base in self.root.params
        ):
            raise Failure(
                "it views an argument at a fixed offset in its storage",
                "Leave out storage_offset, or slice the tensor.",
            )
        if self.needs_grad and not torch.is_grad_enabled():
            args, kwargs = transform(self.without_grad, (args, kwargs))
        node = self.append(out_of_place(op) if reshapes else op, args, kwargs)
        node.writes = [] if reshapes else [self.value_of(tensor) for tensor in written]
        node.effect = is_seeded(op)
        return node

    def complete(self, node: Node, result: object) -> None:
        """Bind what an operator has returned to its node."""
        if node.writes and all(self.values.get(t) in node.writes for t in tensors_in(result)):
            return
        self.bind(node, result)
        if is_view(node.op):
            self.mark_view(node)

    def without_grad(self, leaf: object) -> object:
        """Detach a floating-point tensor, since the graph will have no ``no_grad`` block."""
        if not isinstance(leaf, torch.Tensor) or not is_inexact(leaf.dtype):
            return leaf
        return self.compute(_DETACH, leaf)

    def compute(self, op: Operator, *args: object, **kwargs: object) -> Value:
        result, node = super().compute(op, *args, **kwargs), self.open[-1].nodes[-1]
        if op is _DETACH:
            result.spec = node.args[0].spec
        if is_view(op):
            self.mark_view(node)
        return result
