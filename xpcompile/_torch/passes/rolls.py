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

from xpcompile._torch.ir.blocks import Block, Step, Value
from xpcompile._torch.ir.operators import aten
from xpcompile._torch.passes.tracing import expand


def slice_rolls(block: Block, written: Collection[Value]) -> Block:
    """`written` are the values that the graph changes in place."""
    inner = functools.partial(slice_rolls, written=written)
    steps = [step.map_blocks(inner) if step.blocks else step for step in block.steps]
    groups: dict[object, list[Step]] = {}
    for step in filter(_moves, steps):
        (axis, _), *others = _moves(step)
        is_alone = others or step.args[0].base in written
        groups.setdefault(step if is_alone else (step.args[0], axis), []).append(step)
    new: dict[Step, list[Step]] = {}
    for group in groups.values():
        new |= {step: [] for step in group}
        new[group[0]] = _as_slices(group)
    return replace(block, steps=[x for step in steps for x in new.get(step, [step])])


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


def _as_slices(group: list[Step]) -> list[Step]:
    moves = [move for step in group for move in _moves(step)]
    whole = replace(group[0], result=[step.result for step in group])
    rolled = _one_after_the_other if len(group) == 1 else _side_by_side
    return expand(whole, lambda x, *args, **kwargs: rolled(x, moves))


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
