"""Replaces the operations that Inductor computes differently from eager torch."""

from dataclasses import replace

import torch

from xpcompile._core.containers import transform
from xpcompile._torch.ir.blocks import Step, Value, values_in
from xpcompile._torch.ir.dataflow import gradient_sources
from xpcompile._torch.ir.graph import Graph
from xpcompile._torch.ir.operators import is_operator, out_of_place, written_by
from xpcompile._torch.passes.numerics import reductions  # noqa: F401  # It fills the table.
from xpcompile._torch.passes.numerics.elementwise import INDUCTOR_SETTINGS
from xpcompile._torch.passes.numerics.table import REPAIRS
from xpcompile._torch.passes.tracing import expand, map_steps
from xpcompile._torch.runtime.autograd import with_value

__all__ = ["INDUCTOR_SETTINGS", "REPAIRS", "repair"]


def repair(graph: Graph) -> Graph:
    """Apply `REPAIRS`. A repaired operation keeps the gradient of the original."""
    graph = map_steps(graph, _out_of_place)
    differentiable = gradient_sources(graph)

    def repaired(step: Step) -> list[Step]:
        if step.op not in REPAIRS:
            return [step]
        if differentiable.keys().isdisjoint(step.operands()):
            return expand(step, REPAIRS[step.op])
        return _keeping_gradient(step)

    return map_steps(graph, repaired)


def _out_of_place(step: Step) -> list[Step]:
    """``x.expm1_()`` as ``x.copy_(x.expm1())``, so that the tables need only the latter."""
    if len(step.writes) != 1 or not is_operator(step.op) or out_of_place(step.op) not in REPAIRS:
        return [step]

    def copying(*args: object, **kwargs: object) -> object:
        (target,) = written_by(step.op, args, kwargs)
        keywords = {name: x for name, x in kwargs.items() if x is not target}
        return target.copy_(out_of_place(step.op)(*args, **keywords))  # type: ignore[misc]

    return expand(step, copying)


def _keeping_gradient(step: Step) -> list[Step]:
    def anew() -> Step:
        return replace(step, result=transform(lambda x: Value(x.spec), step.result))

    def on_detached(*args: object, **kwargs: object) -> object:
        args, kwargs = transform(
            lambda x: x.detach() if isinstance(x, torch.Tensor) else x, (args, kwargs)
        )
        return REPAIRS[step.op](*args, **kwargs)

    original, exact = anew(), anew()
    steps = expand(exact, on_detached)
    if steps == [exact]:
        return [step]
    triples = zip(*(values_in(x.result) for x in (original, exact, step)), strict=True)
    return [original, *steps, *(Step(with_value, (a, b), {}, result) for a, b, result in triples)]
