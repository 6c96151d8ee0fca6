"""The passes, in the order in which every graph goes through them."""

from xpcompile._torch.ir.graph import Graph
from xpcompile._torch.passes import flag, masks, memory, numerics, safety, scalars, speedups

PASSES = (
    scalars.compute_floats_as_tensors,
    safety.expect_valid_operands,
    speedups.quicken,
    numerics.repair,
    masks.compare_in_vectors,
    masks.widen_logic,
    flag.gather_expectations,
    memory.set_views_aside,
    memory.work_on_copies,
)
#: These are left out for a backend that is known not to be Inductor.
_FOR_INDUCTOR = speedups.quicken, numerics.repair, masks.compare_in_vectors, masks.widen_logic


def lower(graph: Graph, *, for_inductor: bool) -> Graph:
    for run in PASSES:
        if for_inductor or run not in _FOR_INDUCTOR:
            graph = run(graph)
    return graph
