"""The passes, in the order in which every graph goes through them."""

from collections.abc import Callable
from typing import NamedTuple

from xpcompile._torch.ir.graph import Graph
from xpcompile._torch.passes import flag, memory, numerics, safety, scalars, speedups


class Pass(NamedTuple):
    run: Callable[[Graph], Graph]
    #: Whether it only serves Inductor, and is left out for a backend that is known to be another.
    for_inductor: bool = False


PASSES = (
    Pass(scalars.compute_floats_as_tensors),
    Pass(safety.expect_valid_operands),
    Pass(speedups.quicken, for_inductor=True),
    Pass(numerics.repair, for_inductor=True),
    Pass(flag.gather_expectations),
    Pass(memory.set_views_aside),
    Pass(memory.work_on_copies),
)


def lower(graph: Graph, *, for_inductor: bool) -> Graph:
    for each in PASSES:
        if for_inductor or not each.for_inductor:
            graph = each.run(graph)
    return graph
