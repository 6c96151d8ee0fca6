"""Rewrites that change no result, but let Inductor write quicker loops for the CPU."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from xpcompile._torch.ir.blocks import Size, Spec, Step, Value, values_in
from xpcompile._torch.ir.graph import Graph
from xpcompile._torch.ir.operators import aten, is_operator
from xpcompile._torch.passes.elements import merge_writes
from xpcompile._torch.passes.numerics.table import stored
from xpcompile._torch.passes.tracing import expand, map_steps
from xpcompile._torch.runtime import sorting

#: With more threads than this, torch sorts many rows sooner than NumPy does with one.
_THREADS_THAT_NUMPY_BEATS = 8


def quicken(graph: Graph) -> Graph:
    if graph.tracked:
        return graph
    graph = replace(graph, block=merge_writes(graph.block))
    blocks = [graph.block, *(block for step in graph.block.all_steps() for block in step.blocks)]
    params = {param for block in blocks for param in block.params}

    used = {x for step in graph.block.all_steps() for x in step.operands()}
    used.update(result for block in blocks for result in block.results)

    def quickened(step: Step) -> list[Step]:
        if not is_operator(step.op) or step.writes:
            return [step]
        if any(x.spec.device.type != "cpu" for x in values_in(step.args)):
            return [step]
        if step.op is aten.roll.default:
            return expand(step, _roll)
        if step.op in (aten.sort.default, aten.sort.stable) and step.result[1] not in used:
            return expand(step, _sorted)
        return _storing_columns(step, params) if torch.Tag.pointwise in step.op.tags else [step]

    return map_steps(graph, quickened)


def _roll(x: Tensor, shifts: Sequence[Size], dims: Sequence[int] = ()) -> object:
    """As two slices, which are copied in vectors. Inductor's own takes a remainder per element."""
    if not x.ndim or (x.ndim > 1 and not dims):
        return NotImplemented
    for axis, shift in zip(dims or [0], shifts, strict=True):
        if not (
            isinstance(shift, int) and shift and statically_known_true(abs(shift) < x.shape[axis])
        ):
            return NotImplemented
        x = torch.cat([aten.slice(x, axis, -shift), aten.slice(x, axis, 0, -shift)], axis)
    return x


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
        if _is_column(x.spec) and not all(map(_is_one, x.spec.shape))
    ]
    if not columns or all(_is_column(x.spec) for x in values_in(step.args)):
        return [step]

    def operation(*args: Tensor, **kwargs: object) -> object:
        return step.op(*(stored(x) if i in columns else x for i, x in enumerate(args)), **kwargs)

    return expand(step, operation)


def _is_column(spec: Spec) -> bool:
    return all(map(_is_one, spec.shape[-1:]))


def _is_one(size: Size) -> bool:
    return isinstance(size, int) and size == 1
