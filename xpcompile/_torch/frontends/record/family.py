"""Lets recordings that differ only in numbers share a graph.

Library code cannot be traced with symbolic sizes: it hashes them and hands them to NumPy. So each
size is recorded, and the numbers that differ between recordings become inputs of the graph.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import torch

from xpcompile._core.containers import transform
from xpcompile._torch.frontends.record.recording import Recording
from xpcompile._torch.ir import primitives
from xpcompile._torch.ir.blocks import Block, Spec, Step, Value, values_in
from xpcompile._torch.ir.printer import Printer, Symbol
from xpcompile._torch.passes.scalars import takes_tensor

Number: TypeAlias = int | float
#: Inductor decides from the first size whether to use threads, so small and large stay apart.
_LARGE = 1 << 15


def _map_numbers(block: Block, fn: Callable[[Number], object]) -> Block:
    """The block with `fn` applied to each number that could be an input."""

    def integer(leaf: object) -> object:
        if isinstance(leaf, Block):
            return _map_numbers(leaf, fn)
        return fn(leaf) if type(leaf) is int else leaf

    def mapped(step: Step) -> Step:
        dtypes = [x.spec.dtype for x in values_in(step.args) if x.spec] or [torch.float64]
        args = tuple(
            fn(x)
            if type(x) is float and takes_tensor(step.op, i, dtypes)
            else transform(integer, x)
            for i, x in enumerate(step.args)
        )
        kwargs = transform(integer, step.kwargs)
        floats = tuple(
            i for i, x in enumerate(step.args) if type(x) is float and type(args[i]) is Value
        )
        # Dynamo refuses some layouts of an `out` that it can see.
        if floats or "out" in kwargs:
            return replace(
                step, op=primitives.operate, args=(str(step.op), floats, args, kwargs), kwargs={}
            )
        return replace(step, args=args, kwargs=kwargs)

    return replace(block, steps=list(map(mapped, block.steps)))


def outline(recording: Recording) -> tuple[Hashable, list[Number]]:
    """A recording as its structure and its numbers."""
    numbers: list[Number] = []

    def take(number: Number) -> Number:
        numbers.append(number)
        return type(number)(2)

    specs = [layout.spec for layout in recording.layouts]
    layouts = [
        x._replace(
            spec=x.spec._replace(shape=tuple(map(take, x.spec.shape)), strides=_order(x.spec))
        )
        for x in recording.layouts
    ]
    text = Printer(types=False).write(_map_numbers(recording.graph.block, take)).text()
    is_large = any(math.prod(spec.shape) >= _LARGE for spec in specs)
    return (text, tuple(layouts), is_large, recording.guards.settings), numbers


def _order(spec: Spec) -> tuple[int, ...]:
    """Nothing for a contiguous tensor, else its axes from the shortest stride to the longest."""
    contiguous = tuple(math.prod(spec.shape[i + 1 :]) for i in range(len(spec.shape)))
    return (
        ()
        if spec.strides == contiguous
        else tuple(sorted(range(len(contiguous)), key=spec.strides.__getitem__))
    )


@dataclass(frozen=True)
class Pattern:
    """Which numbers of a recording are inputs of a graph."""

    numbers: Sequence[Number]
    #: For each number that is an input, the index of the first number that always equals it.
    inputs: dict[int, int]

    @classmethod
    def covering(cls, samples: Sequence[Sequence[Number]]) -> "Pattern":
        """For the last of some lists of numbers, with inputs wherever they have differed."""
        firsts: dict[Hashable, int] = {}
        inputs = {}
        for i, number in enumerate(samples[-1]):
            history = tuple(repr(sample[i]) for sample in samples)
            # A size of 0 or 1 changes how an operator behaves, so it is never symbolic.
            if len(set(history)) > 1 and (type(number) is float or abs(number) > 1):
                inputs[i] = firsts.setdefault(history, i)
        return cls(samples[-1], inputs)

    def firsts(self, kind: type) -> list[int]:
        return [i for i, j in self.inputs.items() if i == j and type(self.numbers[i]) is kind]

    def fits(self, numbers: Sequence[Number]) -> bool:
        for i, (own, number) in enumerate(zip(self.numbers, numbers, strict=True)):
            if repr(number) != repr(numbers[self.inputs[i]] if i in self.inputs else own):
                return False
            if i in self.inputs and type(own) is int and not (abs(number) > 1 and own * number > 0):
                return False
        return True

    def leading_inputs(self, numbers: Sequence[Number]) -> list[torch.Tensor]:
        """An empty tensor as long as each size, and then one that holds each float."""
        sizes = [torch.empty(int(abs(numbers[i])), 0, device="cpu") for i in self.firsts(int)]
        floats = [numbers[i] for i in self.firsts(float)]
        return [*sizes, *(torch.tensor(x, dtype=torch.float64, device="cpu") for x in floats)]

    def generalise(self, recording: Recording) -> tuple[Block, list[list[object]]]:
        """A block that takes the leading inputs too, and the shapes of all its parameters."""
        sizes = {i: Symbol(f"n{k}") for k, i in enumerate(self.firsts(int))}
        floats = {i: Value() for i in self.firsts(float)}

        def replacements() -> Iterator[object]:
            for i, number in enumerate(self.numbers):
                if i not in self.inputs:
                    yield number
                elif type(number) is float:
                    yield floats[self.inputs[i]]
                else:
                    yield Symbol(f"{'' if number > 0 else '-'}{sizes[self.inputs[i]]}")

        each = replacements()
        shapes: list[list[object]] = [
            *([size, 0] for size in sizes.values()),
            *([] for _ in floats),
        ]
        shapes += [[next(each) for _ in layout.spec.shape] for layout in recording.layouts]
        block = _map_numbers(recording.graph.block, lambda _: next(each))
        block.params = [*(Value() for _ in sizes), *floats.values(), *block.params]
        return block, shapes
