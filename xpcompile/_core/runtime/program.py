"""Wraps a compiled kernel so that a run either equals the plain call, or changes nothing."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from xpcompile._core.function.context import Replay
from xpcompile._core.ir.blocks import Block, Graph
from xpcompile._core.ir.dataflow import gradient_sources
from xpcompile._core.ir.guards import GuardFailure
from xpcompile._core.ir.printer import to_function
from xpcompile._core.ir.prologue import Program
from xpcompile._core.ir.specs import span
from xpcompile._core.runtime.adapters import checking_flag, with_constants, writing_back
from xpcompile._core.runtime.generators import drawing_devices, others_may_draw, restorer
from xpcompile._core.runtime.surroundings import Settings, autocast_off


def assemble(graph: Graph, kernel: Program) -> Program:
    """Return the program for a graph that has been through the passes, given its `kernel`."""
    block, sources = graph.block, gradient_sources(graph)
    random = drawing_devices(block)
    program = without_autocast(checking_flag(kernel) if graph.flagged else kernel)
    results = block.results[graph.flagged :]
    if any(result in sources for result in results):
        from xpcompile._core.runtime.autograd import Differentiable  # Few jobs need it.

        reach = [{block.params.index(x) for x in sources.get(y, ())} for y in results]
        uncompiled = to_function(Block(block.params, block.nodes, results))
        program = Differentiable(program, uncompiled, reach, graph.mutated, random)
    if random and (graph.flagged or graph.tracked):
        program = partial(_rewinding, program, random)
    if graph.mutated:
        program = writing_back(program, graph.mutated, require_apart, Tensor.copy_)
    views = to_function(graph.views) if graph.views else None
    program = with_constants(program, graph.constants, views)
    return partial(_conjugating, program, graph.conjugated) if graph.conjugated else program


def without_autocast(program: Program) -> Program:
    """Return `program`, wrapped to run with autocast off if autocast is on at present."""

    def run(*inputs: object) -> Sequence[Tensor]:
        with autocast_off():
            return program(*inputs)

    return run if Settings.now().autocast else program


def _rewinding(program: Program, devices: list[torch.device], *inputs: object) -> Sequence[Tensor]:
    """Run `program`. If it fails, rewind the generators for the plain call that takes over."""
    if others_may_draw():  # What they draw in the meantime would come a second time.
        raise GuardFailure(Replay())
    with ExitStack() as on_failure:
        on_failure.callback(restorer(devices))
        results = program(*inputs)
        on_failure.pop_all()
    return results


def require_apart(positions: Sequence[int], inputs: Sequence[Any]) -> None:
    """Raise `GuardFailure` if an input at one of `positions` overlaps another input.

    The graph changes copies of those inputs, so the other input would not see the change.
    """
    if any(_overlap(inputs[i], x) for i in positions for j, x in enumerate(inputs) if i != j):
        raise GuardFailure(Replay())


def _overlap(a: Tensor, b: object) -> bool:
    def end(x: Tensor) -> int:
        return x.data_ptr() + span(x) * x.element_size()

    if not isinstance(b, Tensor) or not a.numel() or not b.numel():
        return False
    return a.data_ptr() < end(b) and b.data_ptr() < end(a)


def _conjugating(program: Program, positions: Sequence[int], *inputs: Any) -> Sequence[Tensor]:
    """Run `program` on what the lazy conjugates at `positions` are views of."""
    return program(*[x.conj() if i in positions else x for i, x in enumerate(inputs)])
