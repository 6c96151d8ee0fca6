"""Turns the ATen operations that run under it into a graph. Both routes build on this."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ..._errors import Obstacle
from ..base import MAX_OPERATIONS, too_large
from . import _private
from ._ir import Block, Step, Value, tensors_in, transform, values_in, written_by

aten = torch.ops.aten


@functools.cache
def out_of_place(op: Any) -> Any:
    """The functional twin of an in-place or ``out=`` operator, if it has one."""
    schema = _private.schema(op)
    packet = getattr(aten, schema.name.partition("::")[2].removesuffix("_"), None)
    wanted = [(a.name, str(a.type)) for a in schema.arguments if not a.is_out]
    for name in packet.overloads() if packet and op.namespace == "aten" else ():
        twin = _private.schema(getattr(packet, name))
        if not twin.is_mutable and [(a.name, str(a.type)) for a in twin.arguments] == wanted:
            return getattr(packet, name)
    return None


class Tracer(_private.DispatchMode):
    def __init__(self, *, needs_grad: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        #: Whether gradients will flow through the graph.
        self.needs_grad = needs_grad
        self.root = Block()
        self.open = [self.root]
        self.values: Any = WeakIdKeyDictionary()
        self.size = 0

    def describe(self, tensor: torch.Tensor) -> Any:
        """What the graph remembers about a tensor."""
        return None

    def unknown(self, tensor: torch.Tensor) -> Value:
        """The value of a tensor that no traced operation has made."""
        raise NotImplementedError

    def define(self, tensor: torch.Tensor, block: Block | None = None) -> Value:
        value = self.values[tensor] = Value(block or self.open[-1], self.describe(tensor))
        return value

    def add_param(self, tensor: torch.Tensor, block: Block) -> Value:
        block.params.append(self.define(tensor, block))
        return block.params[-1]

    def value_of(self, leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        value = self.values.get(leaf) or self.unknown(leaf)
        if value.block not in self.open:
            raise Obstacle(
                "an array from inside a loop or branch is used outside it",
                "Return it as part of the carry, or collect it with xpcompile.scan.",
            )
        return value

    def append(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any] | None = None) -> Step:
        self.size += 1
        if self.size > MAX_OPERATIONS:
            raise too_large()
        step = Step(
            op, transform(self.value_of, tuple(args)), transform(self.value_of, kwargs or {})
        )
        self.open[-1].steps.append(step)
        return step

    def bind(self, step: Step, result: Any) -> None:
        """Let the tensors of `result` stand for the results of `step`."""
        step.result = transform(
            lambda leaf: self.define(leaf) if isinstance(leaf, torch.Tensor) else None, result
        )

    def mark_view(self, step: Step) -> None:
        for value in values_in(step.result):
            value.base, value.view = step.args[0].base, step

    def writable(self, tensor: torch.Tensor) -> Value:
        value: Value = self.value_of(tensor)
        if value.base.block is not self.open[-1]:
            raise Obstacle(
                "a loop or branch changes an array from outside it in place",
                "Pass the array as part of the carry, or return a changed copy.",
            )
        return value

    def prepare(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Step:
        """The step for an operator that is about to run. Raises before any harm is done."""
        written = written_by(op, args, kwargs)
        reshapes = torch.Tag.inplace_view in op.tags
        for value in map(self.writable, written):
            if reshapes and (value in value.block.params or not _is_view(out_of_place(op))):
                raise Obstacle(f"it changes the shape or storage of an array in place, by {op}")
        if self.needs_grad and _private.current_backward() != -1:
            raise Obstacle("it takes a derivative inside a function that is itself differentiated")
        if self.needs_grad and not torch.is_grad_enabled():
            args, kwargs = transform(self._without_grad, (args, kwargs))
        step = self.append(out_of_place(op) if reshapes else op, args, kwargs)
        step.writes = [] if reshapes else [self.value_of(tensor) for tensor in written]
        step.effect = torch.Tag.nondeterministic_seeded in op.tags
        return step

    def complete(self, step: Step, result: Any) -> None:
        """Record what an operator has returned."""
        if step.writes and all(self.values.get(t) in step.writes for t in tensors_in(result)):
            return
        self.bind(step, result)
        if _is_view(step.op):
            self.mark_view(step)

    def _without_grad(self, leaf: Any) -> Any:
        """Stands in for the ``no_grad`` block that the graph will not have."""
        if not isinstance(leaf, torch.Tensor) or not is_inexact(leaf.dtype):
            return leaf
        return self.compute(aten.detach.default, leaf)

    def compute(self, op: Any, *args: Any, **kwargs: Any) -> Value:
        """Add a step without running it."""
        step = self.append(op, args, kwargs)
        result = step.result = Value(self.open[-1])
        if _is_view(op):
            result.spec = step.args[0].spec
            self.mark_view(step)
        return result

    @contextmanager
    def inside(self, block: Block) -> Iterator[Block]:
        self.open.append(block)
        try:
            yield block
        finally:
            self.open.pop()


def _is_view(op: Any) -> bool:
    return _private.is_operator(op) and bool(op.is_view)


def is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def is_mask(index: Any) -> bool:
    return isinstance(index, torch.Tensor) and index.dtype in (torch.bool, torch.uint8)


def is_position(index: Any) -> bool:
    return isinstance(index, torch.Tensor) and index.ndim == 0 and index.dtype in _POSITIONS


_POSITIONS = (torch.int8, torch.int16, torch.int32, torch.int64)


def pick_positions(
    x: torch.Tensor, index: Any, pick: Callable[[torch.Tensor, int, torch.Tensor], torch.Tensor]
) -> tuple[torch.Tensor, Any]:
    """Rewrite ``x[index]`` without 0-d integer tensors, whose values torch would read in Python.

    ``pick(x, axis, i)`` must give the slice ``i:i + 1`` of that axis.
    """
    items = list(index) if isinstance(index, tuple) else [index]

    def axes(item: Any) -> int:
        if item is None or item is Ellipsis or isinstance(item, bool):
            return 0
        return item.ndim if is_mask(item) else 1

    axis = 0
    for i, item in enumerate(items):
        if is_position(item) and axis < x.ndim:
            x, items[i] = pick(x, axis, item), 0
        axis += x.ndim - sum(map(axes, items)) if item is Ellipsis else axes(item)
    return x, tuple(items) if isinstance(index, tuple) else items[0]
