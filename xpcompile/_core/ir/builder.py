"""A dispatch mode that collects ATen operations into a block.

The tracer subclasses it for real tensors, and the passes for fake ones.
"""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from xpcompile._core.ir.blocks import Block, Node, Value, values_in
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
from xpcompile._core.util.errors import Failure, Hint

MAX_OPERATIONS = 3000
_DETACH = aten.detach.default
_STRIDING = frozenset(packets("as_strided as_strided_copy as_strided_scatter"))


def too_large() -> Failure:
    return Failure(
        f"its graph would be too large: the limit is {MAX_OPERATIONS} operations",
        "A loop over Python's objects is unrolled. Count with range or use xpcompile.scan, and "
        "call a library's iterative solver outside the compiled function.",
        hint=Hint.CONTROL_FLOW,
    )


def _has_absolute_offset(op: Operator, args: Args, kwargs: Kwargs) -> bool:
    """Return whether a call sets a storage offset. A tensor's own offset is not guarded."""
    return (
        packet_of(op) in _STRIDING and by_name(op, args, kwargs).get("storage_offset") is not None
    )


class GraphBuilder(compat.DispatchMode):
    """Builds a block node by node, and knows which `Value` each tensor stands for.

    A subclass calls `prepare` before it runs an operator, and `complete` afterwards.
    """

    def __init__(self, *, needs_grad: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        #: Whether gradients will flow through the graph.
        self.needs_grad = needs_grad
        self.root = Block()
        #: The stack of blocks that are being built. Nodes go into the last.
        self.open = [self.root]
        self.values: Any = WeakIdKeyDictionary()
        #: The block in which each value was made.
        self.homes: dict[Value, Block] = {}
        #: The blocks that may change the arrays around them. Whoever opens one has to turn those
        #: changes into results of the block.
        self.writing_outside: set[Block] = set()
        self.size = 0

    def unknown(self, tensor: torch.Tensor) -> Value:
        """Return the value of a tensor that no traced operation has made. By default, raise."""
        raise Failure("it uses a tensor whose origin cannot be traced")

    def new_value(self, spec: Spec | None, block: Block | None = None) -> Value:
        value = Value(spec)
        self.homes[value] = block or self.open[-1]
        return value

    def define(self, tensor: torch.Tensor, block: Block | None = None) -> Value:
        """Let `tensor` stand for a new value, and return that."""
        value = self.values[tensor] = self.new_value(Spec.of(tensor), block)
        return value

    def add_param(self, tensor: torch.Tensor, block: Block) -> Value:
        block.params.append(self.define(tensor, block))
        return block.params[-1]

    def value_of(self, leaf: object) -> Any:
        """Return the value that a tensor stands for. Anything else is returned as it is."""
        if not isinstance(leaf, torch.Tensor):
            return leaf
        value = self.values.get(leaf) or self.unknown(leaf)
        if self.homes[value] not in self.open:
            raise Failure(
                "an array from inside a loop or branch is used outside it",
                "Return it as part of the carry, or collect it with xpcompile.scan.",
            )
        return value

    def append(self, op: Operator, args: Sequence[object], kwargs: Kwargs | None = None) -> Node:
        """Add a node without a result to the current block, with values in the place of tensors."""
        self.size += 1
        if self.size > MAX_OPERATIONS:
            raise too_large()
        node = Node(
            op, transform(self.value_of, tuple(args)), transform(self.value_of, kwargs or {})
        )
        self.open[-1].nodes.append(node)
        return node

    def bind(self, node: Node, result: object) -> None:
        """Let the tensors of `result` stand for the results of `node`."""
        node.result = transform(
            lambda leaf: self.define(leaf) if isinstance(leaf, torch.Tensor) else None, result
        )

    def detached(self, tensor: torch.Tensor) -> torch.Tensor | Value:
        """Return `tensor` as an operand for a node added by hand, detached if grad mode is off."""
        return tensor if torch.is_grad_enabled() else self.compute(_DETACH, tensor)

    def mark_view(self, node: Node) -> None:
        """Mark the results of `node` as views of its first argument."""
        for value in values_in(node.result):
            value.base, value.view = node.args[0].base, node

    def writable(self, tensor: torch.Tensor) -> Value:
        """Return the value of `tensor`, or raise if the current block may not change it."""
        value: Value = self.value_of(tensor)
        inner = itertools.takewhile(lambda x: x is not self.homes[value.base], self.open[::-1])
        if not self.writing_outside.issuperset(inner):
            raise Failure(
                "a loop or branch changes an array from outside it in place",
                "Pass the array as part of the carry, or return a changed copy.",
            )
        return value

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
        """Add a node without running it, and return its result."""
        node = self.append(op, args, kwargs)
        result = node.result = self.new_value(node.args[0].spec if op is _DETACH else None)
        if is_view(op):
            self.mark_view(node)
        return result

    @contextmanager
    def inside(self, block: Block) -> Iterator[Block]:
        """Make `block` the current block for the length of the ``with`` statement."""
        self.open.append(block)
        try:
            yield block
        finally:
            self.open.pop()
