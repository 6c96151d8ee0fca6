"""Tells the structure of a recording from its numbers, so that one graph can serve many.

Library code cannot be traced with symbolic sizes: it hashes them and hands them to NumPy. So each
size is recorded, and the numbers that differ between recordings become inputs of the graph.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from xpcompile._core.containers import transform
from xpcompile._torch.frontends.record.recording import Recording
from xpcompile._torch.ir import primitives
from xpcompile._torch.ir.blocks import Block, Spec, Step, Value, values_in
from xpcompile._torch.ir.expressions import Constant
from xpcompile._torch.ir.graph import Graph
from xpcompile._torch.ir.printer import Printer, Symbol
from xpcompile._torch.passes.scalars import takes_tensor
from xpcompile._torch.runtime.plan import Plan
from xpcompile._torch.runtime.program import Program
from xpcompile._torch.runtime.surroundings import Layout

Number = int | float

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
        args, floats = list(step.args), []
        for i, x in enumerate(step.args):
            is_input = type(x) is float and takes_tensor(step.op, i, dtypes)
            args[i] = fn(x) if is_input else transform(integer, x)
            if is_input and type(args[i]) is Value:
                floats.append(i)
        kwargs = transform(integer, step.kwargs)
        # Dynamo refuses some layouts of an `out` that it can see.
        if floats or "out" in kwargs:
            operands = str(step.op), tuple(floats), tuple(args), kwargs
            return replace(step, op=primitives.operate, args=operands, kwargs={})
        return replace(step, args=tuple(args), kwargs=kwargs)

    return replace(block, steps=list(map(mapped, block.steps)))


def outline(recording: Recording) -> tuple[Hashable, list[Number]]:
    """A recording as its structure and its numbers."""
    numbers: list[Number] = [int(n) for layout in recording.layouts for n in layout.spec.shape]

    def take(number: Number) -> Number:
        numbers.append(number)
        return type(number)(2)

    layouts = []
    for layout in recording.layouts:
        shape, order = tuple(2 for _ in layout.spec.shape), _order(layout.spec)
        layouts.append(layout._replace(spec=layout.spec._replace(shape=shape, strides=order)))
    text = Printer(types=False).write(_map_numbers(recording.graph.block, take)).text()
    is_large = any(math.prod(layout.spec.shape) >= _LARGE for layout in recording.layouts)
    return (text, tuple(layouts), is_large, recording.guards.settings), numbers


def _order(spec: Spec) -> tuple[int, ...]:
    """Nothing for a contiguous tensor, else its axes from the shortest stride to the longest."""
    axes = range(len(spec.shape))
    contiguous = tuple(math.prod(spec.shape[i + 1 :]) for i in axes)
    return () if spec.strides == contiguous else tuple(sorted(axes, key=spec.strides.__getitem__))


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

    def generalise(
        self, graph: Graph, layouts: Sequence[Layout]
    ) -> tuple[Block, list[list[object]]]:
        """A block that takes the leading inputs too, and the shapes of all its parameters."""
        sizes = {i: Symbol(f"n{k}") for k, i in enumerate(self.firsts(int))}
        floats = {i: Value() for i in self.firsts(float)}
        numbers: list[object] = list(self.numbers)
        for i, first in self.inputs.items():
            sign = "" if self.numbers[i] > 0 else "-"
            numbers[i] = floats[first] if first in floats else Symbol(f"{sign}{sizes[first]}")
        each = iter(numbers)
        shapes: list[list[object]] = [[size, 0] for size in sizes.values()]
        shapes += [[] for _ in floats]
        shapes += [[next(each) for _ in layout.spec.shape] for layout in layouts]
        block = _map_numbers(graph.block, lambda _: next(each))
        block.params = [*(Value() for _ in sizes), *floats.values(), *block.params]
        return block, shapes


class Wiring(NamedTuple):
    """How a compiled graph is connected to the leading inputs and those of a recording."""

    #: For each input of the program, ``(position,)`` among those inputs, or a size.
    fed: Sequence[tuple[int] | int]
    #: For each result of the recording, ``(position,)`` likewise, or its position in the program's.
    results: Sequence[tuple[int] | int]

    def plan(self, recording: Recording, leading: Sequence[torch.Tensor], program: Program) -> Plan:
        given = (*map(Constant, leading), *recording.inputs)
        fed = tuple(Constant(x) if isinstance(x, int) else given[x[0]] for x in self.fed)
        outputs = tuple(y if isinstance(y, int) else given[y[0]] for y in self.results)
        order = None if outputs == tuple(range(len(outputs))) else outputs
        return Plan(recording.guards, program, fed, order, recording.result, recording.host_calls)
