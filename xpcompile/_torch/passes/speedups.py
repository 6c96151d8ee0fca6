"""Rewrites that change no result, but let Inductor write quicker loops for the CPU."""

from dataclasses import replace

import torch
from torch import Tensor

from xpcompile._torch.ir.blocks import Spec, Step, Value, is_one, pruned, values_in
from xpcompile._torch.ir.graph import Graph
from xpcompile._torch.ir.operators import aten, is_operator
from xpcompile._torch.passes.elements import merge_writes
from xpcompile._torch.passes.numerics.table import stored
from xpcompile._torch.passes.repeats import fold_constants, share_repeats
from xpcompile._torch.passes.rolls import slice_rolls
from xpcompile._torch.passes.tracing import expand, map_steps
from xpcompile._torch.passes.unchosen import skip_unchosen
from xpcompile._torch.runtime import sorting

#: With more threads than this, torch sorts many rows sooner than NumPy does with one.
_THREADS_THAT_NUMPY_BEATS = 8


def quicken(graph: Graph) -> Graph:
    if graph.tracked:
        return graph
    block = pruned(share_repeats(fold_constants(merge_writes(graph.block))))
    graph = replace(graph, block=skip_unchosen(slice_rolls(block)))
    blocks = [graph.block, *(block for step in graph.block.all_steps() for block in step.blocks)]
    params = {param for block in blocks for param in block.params}

    used = {x for step in graph.block.all_steps() for x in step.operands()}
    used.update(result for block in blocks for result in block.results)

    # A mask with a value per row is computed once too.
    expanded = (x.args[0] for x in graph.block.all_steps() if x.op is aten.expand.default)
    spread = {x.base for x in expanded if _is_column(x.spec) and not all(map(is_one, x.spec.shape))}

    def quickened(step: Step) -> list[Step]:
        if not is_operator(step.op) or step.writes:
            return [step]
        if any(x.spec.device.type != "cpu" for x in values_in(step.args)):
            return [step]
        if step.op in (aten.sort.default, aten.sort.stable) and step.result[1] not in used:
            return expand(step, _sorted)
        if torch.Tag.pointwise not in step.op.tags:
            return [step]
        if step.result in spread and step.result.spec.dtype == torch.bool:
            return expand(step, lambda *args, **kwargs: stored(step.op(*args, **kwargs)) != 0)
        return _storing_columns(step, params)

    graph = map_steps(graph, quickened)
    return replace(graph, block=share_repeats(graph.block))


def _sorted(x: Tensor, dim: int = -1, descending: bool = False, stable: object = None) -> object:
    """The values alone."""
    is_quicker = x.ndim == 1 or torch.get_num_threads() <= _THREADS_THAT_NUMPY_BEATS
    if descending or not x.ndim or x.dtype not in sorting.DTYPES or not is_quicker:
        return NotImplemented
    return sorting.sorted_rows(x.movedim(dim, -1)).movedim(-1, dim)


def _storing_columns(step: Step, params: set[Value]) -> list[Step]:
    """Have a value per row computed once, not again for each element of the row.

    Inductor would inline it, square roots and all.
    """
    columns = [
        i
        for i, x in enumerate(step.args)
        if isinstance(x, Value) and x.base not in params and x.spec.dtype.is_floating_point
        if _is_column(x.spec) and not all(map(is_one, x.spec.shape))
    ]
    if not columns or all(_is_column(x.spec) for x in values_in(step.args)):
        return [step]

    def operation(*args: Tensor, **kwargs: object) -> object:
        return step.op(*(stored(x) if i in columns else x for i, x in enumerate(args)), **kwargs)

    return expand(step, operation)


def _is_column(spec: Spec) -> bool:
    return all(map(is_one, spec.shape[-1:]))
