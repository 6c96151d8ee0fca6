"""Surrounds a compiled kernel with all that makes its run equal the plain call's, or undoes it."""

from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from typing import Any, TypeAlias

import torch
from torch import Tensor

from xpcompile._core.context import Replay
from xpcompile._torch.ir.blocks import Block, values_in
from xpcompile._torch.ir.gradients import gradient_sources
from xpcompile._torch.ir.graph import Graph
from xpcompile._torch.ir.primitives import Unmet
from xpcompile._torch.ir.printer import to_function
from xpcompile._torch.runtime.autograd import Differentiable, generator_states
from xpcompile._torch.runtime.surroundings import Settings, autocast_off

#: Takes the inputs of a graph and returns its results, or raises `Unmet` with nothing changed.
Program: TypeAlias = Callable[..., Sequence[Tensor]]


def assemble(graph: Graph, kernel: Program) -> Program:
    """The program for a graph that has been through the passes, and compiled into `kernel`."""
    block = graph.block
    random = {
        value.spec.device
        for step in block.all_steps()
        if step.effect and torch.Tag.nondeterministic_seeded in getattr(step.op, "tags", ())
        for value in values_in((step.result, step.writes))
    }
    program = _checking_flag(kernel) if graph.flagged else kernel
    program = without_autocast(program)
    sources = gradient_sources(graph)
    results = block.results[graph.flagged :]
    if any(result in sources for result in results):
        reach = [{block.params.index(x) for x in sources.get(y, ())} for y in results]
        uncompiled = to_function(Block(block.params, block.steps, results))
        program = Differentiable(program, uncompiled, reach, graph.mutated, list(random))
    if random:
        program = _rewinding(program, list(random))
    if graph.mutated:
        program = _writing_back(program, graph.mutated)
    if graph.views is not None:
        program = _with_views(program, to_function(graph.views))
    if graph.conjugated:
        program = _unconjugating(program, graph.conjugated)
    return _with_constants(program, graph.constants) if graph.constants else program


def without_autocast(program: Program) -> Program:
    """`program`, fit for calls with the present autocast settings."""

    def run(*inputs: object) -> Sequence[Tensor]:
        with autocast_off():
            return program(*inputs)

    return run if Settings.now().autocast else program


def _checking_flag(program: Program) -> Program:
    def run(*inputs: object) -> Sequence[Tensor]:
        results = program(*inputs)
        if not results[0]:
            raise Unmet
        return results[1:]

    return run


def _rewinding(program: Program, devices: Sequence[torch.device]) -> Program:
    """The plain call that takes over from a failed run has to draw the same numbers."""

    def run(*inputs: object) -> Sequence[Tensor]:
        with ExitStack() as on_failure:
            on_failure.callback(generator_states(devices))
            results = program(*inputs)
            on_failure.pop_all()
        return results

    return run


def _writing_back(program: Program, positions: Sequence[int]) -> Program:
    """For a program whose last results are the new values of the inputs at `positions`."""

    def run(*inputs: Any) -> Sequence[Tensor]:
        if any(_overlap(inputs[i], x) for i in positions for j, x in enumerate(inputs) if i != j):
            raise Unmet(Replay())
        results = program(*inputs)
        for i, value in zip(positions, results[-len(positions) :], strict=True):
            inputs[i].copy_(value)
        return results[: -len(positions)]

    return run


def _overlap(a: Tensor, b: object) -> bool:
    if not isinstance(b, Tensor) or not a.numel() or not b.numel():
        return False
    (a_start, a_end), (b_start, b_end) = _extent(a), _extent(b)
    return a_start < b_end and b_start < a_end


def _extent(x: Tensor) -> tuple[int, int]:
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.data_ptr(), x.data_ptr() + (last + 1) * x.element_size()


def _with_views(program: Program, views: Program) -> Program:
    return lambda *inputs: views(*inputs, *program(*inputs))


def _unconjugating(program: Program, positions: Collection[int]) -> Program:
    return lambda *inputs: program(
        *(x.conj() if i in positions else x for i, x in enumerate(inputs))
    )


def _with_constants(program: Program, constants: Sequence[Tensor]) -> Program:
    return lambda *inputs: program(*inputs, *constants)
