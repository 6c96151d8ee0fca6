"""Rewrites that change no result, but let Inductor write quicker loops for the CPU."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from xpcompile._torch.ir.blocks import Size, Spec, Step, Value, values_in
from xpcompile._torch.ir.graph import Graph
from xpcompile._torch.ir.operators import aten, is_operator
from xpcompile._torch.passes.numerics.table import stored
from xpcompile._torch.passes.tracing import expand, map_steps


def quicken(graph: Graph) -> Graph:
    blocks = [graph.block, *(block for step in graph.block.all_steps() for block in step.blocks)]
    params = {param for block in blocks for param in block.params}

    def quickened(step: Step) -> list[Step]:
        if not is_operator(step.op) or step.writes:
            return [step]
        if any(x.spec.device.type != "cpu" for x in values_in(step.args)):
            return [step]
        if step.op is aten.roll.default:
            return expand(step, _roll)
        return _storing_columns(step, params) if torch.Tag.pointwise in step.op.tags else [step]

    return graph if graph.tracked else map_steps(graph, quickened)


def _roll(x: Tensor, shifts: Sequence[Size], dims: Sequence[int] = ()) -> object:
    """As two slices, which are copied in vectors. Inductor's own takes a remainder per element."""
    if len(shifts) != 1 or not isinstance(shifts[0], int) or (x.ndim != 1 and len(dims) != 1):
        return NotImplemented
    axis, shift = dims[0] if dims else 0, shifts[0]
    if not shift or not x.ndim or not statically_known_true(abs(shift) < x.shape[axis]):
        return NotImplemented
    return torch.cat([aten.slice(x, axis, -shift), aten.slice(x, axis, 0, -shift)], axis)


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
