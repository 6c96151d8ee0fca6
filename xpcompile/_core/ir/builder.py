"""Collects the operations of a call into blocks, whatever the array library."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from xpcompile._core.ir.blocks import Block, Node, Value, values_in
from xpcompile._core.util.aliases import Array, Kwargs
from xpcompile._core.util.containers import transform
from xpcompile._core.util.errors import Failure, Hint

MAX_OPERATIONS = 3000


def too_large() -> Failure:
    return Failure(
        f"its graph would be too large: the limit is {MAX_OPERATIONS} operations",
        "A loop over Python's objects is unrolled. Count with range, or use xpcompile.scan.",
        hint=Hint.CONTROL_FLOW,
    )


class GraphBuilder:
    """Builds a block node by node, and knows which `Value` each array stands for."""

    #: Maps each array to its value, by identity. A subclass provides it.
    values: Any

    def __init__(self) -> None:
        super().__init__()
        self.root = Block()
        #: The stack of blocks that are being built. Nodes go into the last.
        self.open = [self.root]
        #: The block in which each value was made.
        self.homes: dict[Value, Block] = {}
        #: The blocks that may change the arrays around them. Whoever opens one has to turn those
        #: changes into results of the block.
        self.writing_outside: set[Block] = set()
        self.size = 0

    def is_array(self, value: object) -> bool:
        """Return whether `value` is one of the arrays that the graph can have."""
        raise NotImplementedError

    def spec_of(self, array: Array) -> Any:
        """Return the type of an array, with its ``shape`` and its ``strides`` in elements."""
        raise NotImplementedError

    def unknown(self, array: Array) -> Value:
        """Return the value of an array that no traced operation has made. By default, raise."""
        raise Failure("it uses an array whose origin cannot be traced")

    def new_value(self, spec: object, block: Block | None = None) -> Value:
        value = Value(spec)
        self.homes[value] = block or self.open[-1]
        return value

    def define(self, array: Array, block: Block | None = None) -> Value:
        """Let `array` stand for a new value, and return that."""
        value = self.values[array] = self.new_value(self.spec_of(array), block)
        return value

    def add_param(self, array: Array, block: Block) -> Value:
        block.params.append(self.define(array, block))
        return block.params[-1]

    def value_of(self, leaf: object) -> Any:
        """Return the value that an array stands for. Anything else is returned as it is."""
        if not self.is_array(leaf):
            return leaf
        value = self.values.get(leaf) or self.unknown(leaf)
        if self.homes[value] not in self.open:
            raise Failure(
                "an array from inside a loop or branch is used outside it",
                "Return it as part of the carry, or collect it with xpcompile.scan.",
            )
        return value

    def append(self, op: Any, args: Sequence[object], kwargs: Kwargs | None = None) -> Node:
        """Add a node without a result to the current block, with values in the place of arrays."""
        self.size += 1
        if self.size > MAX_OPERATIONS:
            raise too_large()
        node = Node(
            op, transform(self.value_of, tuple(args)), transform(self.value_of, kwargs or {})
        )
        self.open[-1].nodes.append(node)
        return node

    def bind(self, node: Node, result: object) -> None:
        """Let the arrays of `result` stand for the results of `node`."""
        node.result = transform(
            lambda leaf: self.define(leaf) if self.is_array(leaf) else None, result
        )

    def mark_view(self, node: Node) -> None:
        """Mark the results of `node` as views of its first argument."""
        for value in values_in(node.result):
            value.base, value.view = node.args[0].base, node

    def writable(self, array: Array) -> Value:
        """Return the value of `array`, or raise if the current block may not change it."""
        value: Value = self.value_of(array)
        inner = itertools.takewhile(lambda x: x is not self.homes[value.base], self.open[::-1])
        if not self.writing_outside.issuperset(inner):
            raise Failure(
                "a loop or branch changes an array from outside it in place",
                "Pass the array as part of the carry, or return a changed copy.",
            )
        return value

    def compute(self, op: Any, *args: object, **kwargs: object) -> Value:
        """Add a node without running it, and return its result."""
        node = self.append(op, args, kwargs)
        result = node.result = self.new_value(None)
        return result

    @contextmanager
    def inside(self, block: Block) -> Iterator[Block]:
        """Make `block` the current block for the length of the ``with`` statement."""
        self.open.append(block)
        try:
            yield block
        finally:
            self.open.pop()
