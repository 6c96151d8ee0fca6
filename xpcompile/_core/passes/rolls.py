"""Turns ``roll`` into slices, which are copied in vectors.

Inductor's own takes a remainder for each element. The rolls of one array along one axis, as in a
stencil, share one copy of it that is extended at both ends.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from xpcompile._core.ir.blocks import Block, Node, Value, bottom_up, values_in, written_in
from xpcompile._core.ir.operators import aten, is_pointwise
from xpcompile._core.passes.tracing import expand


def slice_rolls(block: Block) -> Block:
    """Return the block with slices in place of the rolls that allow it, at any depth."""
    written = written_in(block)
    return bottom_up(block, lambda each: _sliced(each.nodes, written))


def _sliced(nodes: list[Node], written: Collection[Value]) -> list[Node]:
    groups: dict[object, list[Node]] = {}
    for node in filter(_moves, nodes):
        (axis, _), *others = _moves(node)
        is_alone = others or node.args[0].base in written
        groups.setdefault(node if is_alone else (node.args[0], axis), []).append(node)
    for group in groups.values():
        nodes = _replacing(nodes, group)
    return nodes


def _replacing(nodes: list[Node], group: list[Node]) -> list[Node]:
    """Return the nodes with slices in place of a group of rolls."""
    x, moves = group[0].args[0], [move for node in group for move in _moves(node)]
    results, readers = [node.result for node in group], []
    if len(group) > 1 and x.has_spec_of(results[0]):
        readers = [node for node in nodes if _reads_elements(node, x)]
    # If these read the middle of the copy in place of `x`, their loops go through one array less.
    if readers:
        moves.append((moves[0][0], 0))
        results.append(Value(x.spec))
    rolled = _one_after_the_other if len(group) == 1 else _side_by_side
    slices = expand(replace(group[0], result=results), lambda x, *_, **__: rolled(x, moves))
    new: list[Node] = []
    for node in nodes:
        if node in group or node in readers:
            new, slices = [*new, *slices], []
        if node in readers:
            new.append(replace(node, args=tuple(results[-1] if y is x else y for y in node.args)))
        elif node not in group:
            new.append(node)
    return new


def _reads_elements(node: Node, x: Value) -> bool:
    is_new = not node.writes and all(y.base is y for y in values_in(node.result))
    return is_pointwise(node.op) and is_new and any(y is x for y in node.args)


def _moves(node: Node) -> list[tuple[int, int]]:
    """Return the axes and shifts of a roll on the CPU by fixed amounts of less than a full turn.

    The list is empty for any other node.
    """
    if node.op is not aten.roll.default:
        return []
    spec, shifts = node.args[0].spec, node.args[1]
    axes = node.args[2] if len(node.args) > 2 else node.kwargs.get("dims")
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
    """Return several rolls along one axis as slices of one extended copy."""
    axis, shifts = moves[0][0], [shift for _, shift in moves]
    before, after, size = max(0, *shifts), -min(0, *shifts), x.shape[axis]
    parts = x.narrow(axis, size - before, before), x, x.narrow(axis, 0, after)
    extended = torch.cat(parts, axis)
    return [extended.narrow(axis, before - shift, size) for shift in shifts]
