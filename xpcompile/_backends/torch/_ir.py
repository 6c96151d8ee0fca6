"""The graph that both routes produce: ATen operations, with loop bodies as nested blocks.

It is not FX, because a block here may use the values around it, a recording that is thrown away
leaves no generated code behind, and two graphs are cheap to compare.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from . import _private


class Spec(NamedTuple):
    """A tensor without its data. Sizes may be symbolic."""

    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    dtype: torch.dtype
    device: torch.device
    conjugated: bool = False

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Spec":
        return cls(
            tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device, tensor.is_conj()
        )

    def empty(self) -> torch.Tensor:
        """A tensor of this type, but not conjugated."""
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)


class Value:
    """A tensor, or a symbolic size, in a graph."""

    __slots__ = ("base", "block", "spec", "view")

    def __init__(self, block: "Block", spec: Any = None) -> None:
        self.block = block
        self.spec = spec
        #: The value that owns the memory, and the step that made this view of it.
        self.base: Value = self
        self.view: Step | None = None


@dataclass(eq=False)
class Step:
    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    #: A value, a list of values, or ``None``.
    result: Any = None
    writes: list[Value] = field(default_factory=list)
    #: It must run even if nothing uses its result.
    effect: bool = False

    @property
    def blocks(self) -> list["Block"]:
        return [arg for arg in self.args if isinstance(arg, Block)]

    def operands(self) -> Iterator[Value]:
        """The values it uses, those that its blocks use from outside included."""
        yield from values_in((self.args, self.kwargs))
        for block in self.blocks:
            yield from free_values(block)


@dataclass(eq=False)
class Block:
    params: list[Value] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    results: list[Value] = field(default_factory=list)


def walk(value: Any) -> Iterator[Any]:
    """The leaves of an operator's arguments or result."""
    if isinstance(value, (tuple, list)):
        for item in value:
            yield from walk(item)
    elif isinstance(value, dict):
        for item in value.values():
            yield from walk(item)
    else:
        yield value


def transform(fn: Callable[[Any], Any], value: Any) -> Any:
    """An operator's arguments or result, with `fn` applied to each leaf."""
    if isinstance(value, tuple):
        return tuple(transform(fn, item) for item in value)
    if isinstance(value, list):
        return [transform(fn, item) for item in value]
    if isinstance(value, dict):
        return {key: transform(fn, item) for key, item in value.items()}
    return fn(value)


def values_in(value: Any) -> Iterator[Value]:
    return (leaf for leaf in walk(value) if isinstance(leaf, Value))


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in walk(value) if isinstance(leaf, torch.Tensor)]


def all_steps(block: Block) -> Iterator[Step]:
    for step in block.steps:
        yield step
        for inner in step.blocks:
            yield from all_steps(inner)


def free_values(block: Block) -> list[Value]:
    """The values that a block needs from outside.

    A view from outside is made again inside, so only its base counts. That way the inputs of a
    block never share memory, which compilers assume.
    """
    known = set(block.params)
    free = []

    def need(values: Iterable[Value]) -> None:
        for value in values:
            if value not in known:
                known.add(value)
                if value.view is None:
                    free.append(value)
                else:
                    need(value.view.operands())

    for step in block.steps:
        need(step.operands())
        known.update(values_in(step.result))
    need(block.results)
    return free


def prune(block: Block) -> None:
    """Drop the steps that nothing depends on."""
    needed = {*block.params, *block.results, *(value.base for value in block.results)}
    kept = []
    for step in reversed(block.steps):
        for inner in step.blocks:
            prune(inner)
            step.effect = step.effect or any(nested.effect for nested in inner.steps)
        touched = [*values_in(step.result), *(value.base for value in step.writes)]
        if step.effect or not needed.isdisjoint(touched):
            kept.append(step)
            for value in step.operands():
                needed.update((value, value.base))
    block.steps = kept[::-1]


def written_by(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that an operator changes in place."""
    if op is torch.ops.aten.native_batch_norm.default:  # Its schema does not say so.
        return [statistic for statistic in args[3:5] if args[5] and statistic is not None]
    schema = _private.schema(op)
    if not schema.is_mutable:
        return []
    return [
        leaf
        for i, parameter in enumerate(schema.arguments)
        if parameter.alias_info is not None and parameter.alias_info.is_write
        for leaf in walk(args[i] if i < len(args) else kwargs.get(parameter.name))
        if leaf is not None
    ]
