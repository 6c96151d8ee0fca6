"""Turns ``roll`` into slices, which are copied in vectors.

Inductor's own takes a remainder for each element. The rolls of one array along one axis, as in a
stencil, share one copy of it that is extended at both ends.
"""

import functools
from collections.abc import Collection, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from xpcompile._torch.ir.blocks import Block, Step, Value, values_in
from xpcompile._torch.ir.operators import aten, is_operator
from xpcompile._torch.passes.repeats import written_in
from xpcompile._torch.passes.tracing import expand


def slice_rolls(block: Block) -> Block:
    return _slice(block, written_in(block))


def _slice(block: Block, written: Collection[Value]) -> Block:
    inner = functools.partial(_slice, written=written)
    steps = [step.map_blocks(inner) if step.blocks else step for step in block.steps]
    groups: dict[object, list[Step]] = {}
    for step in filter(_moves, steps):
        (axis, _), *others = _moves(step)
        is_alone = others or step.args[0].base in written
        groups.setdefault(step if is_alone else (step.args[0], axis), []).append(step)
    for group in groups.values():
        steps = _replacing(steps, group)
    return replace(block, steps=steps)


def _replacing(steps: list[Step], group: list[Step]) -> list[Step]:
    """The steps with slices in place of a group of rolls."""
    x, moves = group[0].args[0], [move for step in group for move in _moves(step)]
    results, readers = [step.result for step in group], []
    if len(group) > 1 and repr(x.spec) == repr(results[0].spec):
        readers = [step for step in steps if _reads_elements(step, x)]
    if readers:  # With the middle of the copy, their loops go through one array less.
        moves.append((moves[0][0], 0))
        results.append(Value(x.spec))
    rolled = _one_after_the_other if len(group) == 1 else _side_by_side
    slices = expand(replace(group[0], result=results), lambda x, *_, **__: rolled(x, moves))
    new: list[Step] = []
    for step in steps:
        if step in group or step in readers:
            new, slices = [*new, *slices], []
        if step in readers:
            new.append(replace(step, args=tuple(results[-1] if y is x else y for y in step.args)))
        elif step not in group:
            new.append(step)
    return new


def _reads_elements(step: Step, x: Value) -> bool:
    is_pointwise = is_operator(step.op) and torch.Tag.pointwise in step.op.tags
    is_new = not step.writes and all(y.base is y for y in values_in(step.result))
    return is_pointwise and is_new and any(y is x for y in step.args)


def _moves(step: Step) -> list[tuple[int, int]]:
    """Each axis with its shift, for a roll on the CPU by fixed amounts of less than a full turn."""
    if step.op is not aten.roll.default:
        return []
    spec, shifts = step.args[0].spec, step.args[1]
    axes = step.args[2] if len(step.args) > 2 else step.kwargs.get("dims")
    if spec.device.type != "cpu" or not spec.shape or (len(spec.shape) > 1 and not axes):
        return []
    moves = [(x % len(spec.shape), k) for x, k in zip(axes or [0], shifts, strict=True)]
    fits = (
        isinstance(k, int) and k and statically_known_true(abs(k) < spec.shape[x]) for x, k in moves
    )
    return moves if all(fits) else []


def _one_after_the_other(x: Tensor, moves: Sequence[tuple[int, int]]) -> list[Tensor]:
    for axis, shift in moves:
        x = torch.cat([aten.slice(x, axis, -shift), aten.slice(x, axis, 0, -shift)], axis)
    return [x]


def _side_by_side(x: Tensor, moves: Sequence[tuple[int, int]]) -> list[Tensor]:
    axis, shifts = moves[0][0], [shift for _, shift in moves]
    before, after, size = max(0, *shifts), -min(0, *shifts), x.shape[axis]
    parts = x.narrow(axis, size - before, before), x, x.narrow(axis, 0, after)
    extended = torch.cat(parts, axis)
    return [extended.narrow(axis, before - shift, size) for shift in shifts]
