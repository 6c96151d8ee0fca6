"""Rewrites that change no result, but let Inductor write quicker loops for the CPU."""

import itertools
import math
from dataclasses import replace

import torch
from torch import Tensor

from xpcompile._torch.ir import primitives
from xpcompile._torch.ir.blocks import (
    Block,
    Spec,
    Step,
    Value,
    free_values,
    is_one,
    pruned,
    uses_in,
    values_in,
)
from xpcompile._torch.ir.graph import Graph
from xpcompile._torch.ir.operators import aten, is_operator, is_view, packet_of, packets
from xpcompile._torch.passes.elements import merge_writes
from xpcompile._torch.passes.numerics.table import stored
from xpcompile._torch.passes.repeats import fold_constants, share_repeats
from xpcompile._torch.passes.rolls import slice_rolls
from xpcompile._torch.passes.tracing import expand, map_steps
from xpcompile._torch.passes.unchosen import skip_unchosen
from xpcompile._torch.runtime import sorting

#: With more threads than this, torch sorts many rows sooner than NumPy does with one.
_THREADS_THAT_NUMPY_BEATS = 8
_COSTLY = packets("div exp log mean reciprocal sqrt")
_MANY_ELEMENTS = 4096


def quicken(graph: Graph) -> Graph:
    if graph.tracked:
        return graph
    block = merge_writes(_without_idle_carries(pruned(graph.block)))
    block = pruned(share_repeats(fold_constants(block)))
    graph = replace(graph, block=skip_unchosen(slice_rolls(block)))
    blocks = [graph.block, *(block for step in graph.block.all_steps() for block in step.blocks)]
    params = {param for block in blocks for param in block.params}

    used = {x for step in graph.block.all_steps() for x in step.operands()}
    used.update(result for block in blocks for result in block.results)

    # A mask with a value per row is computed once too.
    expanded = (x.args[0] for x in graph.block.all_steps() if x.op is aten.expand.default)
    spread = {x.base for x in expanded if _is_column(x.spec) and not all(map(is_one, x.spec.shape))}

    costly = _from_costly_steps(graph.block)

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
        return _storing_columns(step, params, costly)

    graph = map_steps(graph, quickened)
    return replace(graph, block=share_repeats(graph.block))


def _without_idle_carries(block: Block) -> Block:
    """Loops without what neither a step nor anything after them reads, such as their condition."""
    used = uses_in(block)

    def trimmed(step: Step) -> Step:
        step = step.map_blocks(_without_idle_carries) if step.blocks else step
        if step.op is not primitives.while_loop:
            return step
        body, go, carry = step.args
        read = set(free_values(replace(body, params=[])))
        is_live = [x in read or y in used for x, y in zip(body.params, step.result, strict=True)]
        if not any(is_live):
            return step
        params, new, carry, results = (
            list(itertools.compress(x, is_live))
            for x in (body.params, body.results[1:], carry, step.result)
        )
        body = Block(params, body.steps, [body.results[0], *new])
        return replace(step, args=(body, go, carry), result=results)

    return replace(block, steps=list(map(trimmed, block.steps)))


def _sorted(x: Tensor, dim: int = -1, descending: bool = False, stable: object = None) -> object:
    """The values alone."""
    is_quicker = x.ndim == 1 or torch.get_num_threads() <= _THREADS_THAT_NUMPY_BEATS
    if descending or not x.ndim or x.dtype not in sorting.DTYPES or not is_quicker:
        return NotImplemented
    return sorting.sorted_rows(x.movedim(dim, -1)).movedim(-1, dim)


def _from_costly_steps(block: Block) -> set[Value]:
    """The values that Inductor may compute by a division or the like wherever they are used."""
    found: set[Value] = set()
    for step in (x for x in block.all_steps() if is_operator(x.op)):
        passes_on = torch.Tag.pointwise in step.op.tags or is_view(step.op)
        if packet_of(step.op) in _COSTLY or (passes_on and not found.isdisjoint(step.operands())):
            found.update(values_in(step.result))
    return found


def _storing_columns(step: Step, params: set[Value], costly: set[Value]) -> list[Step]:
    """Have a value per row computed once, not again for each element of the row.

    Inductor would inline it, square roots and all. For a single number, that matters only if it is
    `costly` and there may be many elements.
    """
    size = math.prod(next(values_in(step.result)).spec.shape)
    singles = costly if not isinstance(size, int) or size >= _MANY_ELEMENTS else ()
    columns = [
        i
        for i, x in enumerate(step.args)
        if isinstance(x, Value) and x.base not in params and x.spec.dtype.is_floating_point
        if _is_column(x.spec) and (x in singles or not all(map(is_one, x.spec.shape)))
    ]
    if not columns or all(_is_column(x.spec) for x in values_in(step.args)):
        return [step]

    def operation(*args: Tensor, **kwargs: object) -> object:
        return step.op(*(stored(x) if i in columns else x for i, x in enumerate(args)), **kwargs)

    return expand(step, operation)


def _is_column(spec: Spec) -> bool:
    return all(map(is_one, spec.shape[-1:]))
