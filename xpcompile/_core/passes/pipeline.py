"""The passes, in the order in which every graph goes through them."""

from xpcompile._core.ir.blocks import Graph
from xpcompile._core.passes import (
    cancellation,
    flag,
    float_errors,
    history,
    masks,
    memory,
    numerics,
    placement,
    predication,
    safety,
    scalars,
    singularity,
    speedups,
)
from xpcompile._core.runtime import accelerators

PASSES = (
    history.require_independent_results,
    scalars.compute_floats_as_tensors,
    float_errors.expect_no_float_errors,
    cancellation.expect_no_cancellation,
    singularity.expect_regular_matrices,
    safety.expect_valid_operands,
    predication.predicate_branches,
    speedups.quicken,
    numerics.repair,
    masks.compare_in_vectors,
    masks.widen_logic,
    flag.gather_expectations,
    placement.keep_scalars_on_device,
    memory.set_views_aside,
    memory.work_on_copies,
)
#: These are left out for a backend that is known not to be Inductor.
_FOR_INDUCTOR = speedups.quicken, numerics.repair, masks.compare_in_vectors, masks.widen_logic


def lower(graph: Graph, *, for_inductor: bool) -> Graph:
    """Return the graph after all the passes that its backend needs. May raise a `Failure`."""
    skipped: list[object] = []
    if not for_inductor:
        skipped += _FOR_INDUCTOR
        # Without Inductor, a graph for tensors rounds exactly as the plain call does.
        if graph.tolerated is None:
            skipped += cancellation.expect_no_cancellation, singularity.expect_regular_matrices
        # On an accelerator a branch has to wait for its condition, whatever the backend.
        if not accelerators.used_by(graph.block):
            skipped.append(predication.predicate_branches)
    for run in PASSES:
        if run not in skipped:
            graph = run(graph)
    return graph
