"""Turns a Python loop that fills elements one by one, as along a diagonal, into one operation.

Inductor would make a pass over the whole array for each element, and take minutes to write that.
"""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from xpcompile._core.ir.blocks import Block, Node, Value, bottom_up
from xpcompile._core.ir.operators import aten
from xpcompile._core.passes.tracing import expand
from xpcompile._core.util.compat import CAST

#: Fewer writes than this are left as they are.
_MANY = 8


class _Write(NamedTuple):
    """One write ``array[place] = source``, where `source` is a 0-d tensor or a number."""

    array: Value
    source: object
    place: tuple[int, ...]
    node: Node


def merge_writes(block: Block) -> Block:
    """Replace each long run of writes to evenly spaced elements by one ``index_put_``."""
    return bottom_up(block, _merged)


def _merged(block: Block) -> list[Node]:
    merged: dict[Node, list[Node]] = {}
    for is_simple, stretch in itertools.groupby(block.nodes, _is_simple):
        writes = _writes_in(list(stretch)) if is_simple else []
        if len(writes) >= _MANY and _are_evenly_spaced([x.place for x in writes]):
            merged |= {x.node: [] for x in writes}
            merged[writes[-1].node] = _at_once(writes)
    return [new for node in block.nodes for new in merged.get(node, [node])]


def _is_simple(node: Node) -> bool:
    return node.op in (aten.select.int, CAST) or _is_element_write(node)


def _is_element_write(node: Node) -> bool:
    is_write = node.op in (aten.copy_.default, aten.fill_.Scalar, aten.fill_.Tensor)
    return is_write and not node.args[0].spec.shape


def _writes_in(stretch: list[Node]) -> list[_Write]:
    """Return a stretch's writes, if all put the same thing in one array that it does not read."""
    conversions = {x.result: x.args[0] for x in stretch if x.op is CAST}
    writes = []
    for node in filter(_is_element_write, stretch):
        array, source, *_ = node.args
        if isinstance(source, Value) and conversions.get(source, source).spec == source.spec:
            source = conversions.get(source, source)
        index: tuple[int, ...] = ()
        while array.view and array.view.op is aten.select.int and array.view.args[1] == 0:
            array, _, position = array.view.args
            index = position, *index
        writes.append(_Write(array, source, index, node))
    if not writes or len({(x.array, repr(x.source)) for x in writes}) > 1:
        return []
    array, source, index, _ = writes[0]
    read = [*conversions.values(), *([source] if isinstance(source, Value) else [])]
    is_alone = all(x.base is not array.base for x in read)
    return writes if index and is_alone else []


def _are_evenly_spaced(indices: list[tuple[int, ...]]) -> bool:
    axes = list(zip(*indices, strict=True))
    are_fixed = all(type(i) is int for axis in axes for i in axis)
    return are_fixed and all(len({b - a for a, b in itertools.pairwise(x)}) == 1 for x in axes)


def _at_once(writes: list[_Write]) -> list[Node]:
    first, second = writes[:2]

    def fill(array: Tensor, source: Tensor | complex) -> None:
        counts = torch.arange(len(writes), device=array.device)
        indices = [a + (b - a) * counts for a, b in zip(first.place, second.place, strict=True)]
        array.index_put_(tuple(indices), array.new_empty(()).fill_(source))

    return expand(Node(first.node.op, (first.array, first.source)), fill)
