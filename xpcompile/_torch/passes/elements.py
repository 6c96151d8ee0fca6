"""Turns a Python loop that fills elements one by one, as along a diagonal, into one operation.

Inductor would make a pass over the whole array for each element, and take minutes to write that.
"""

import itertools
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from xpcompile._torch.compat import CAST
from xpcompile._torch.ir.blocks import Block, Step, Value
from xpcompile._torch.ir.operators import aten
from xpcompile._torch.passes.tracing import expand

_MANY = 8


class _Write(NamedTuple):
    """``array[place] = source``, where `source` is a 0-d tensor or a number."""

    array: Value
    source: object
    place: tuple[int, ...]
    step: Step


def merge_writes(block: Block) -> Block:
    steps = [step.map_blocks(merge_writes) if step.blocks else step for step in block.steps]
    merged: dict[Step, list[Step]] = {}
    for is_simple, stretch in itertools.groupby(steps, _is_simple):
        writes = _writes_in(list(stretch)) if is_simple else []
        if len(writes) >= _MANY and _are_evenly_spaced([x.place for x in writes]):
            merged |= {x.step: [] for x in writes}
            merged[writes[-1].step] = _at_once(writes)
    return replace(block, steps=[new for step in steps for new in merged.get(step, [step])])


def _is_simple(step: Step) -> bool:
    return step.op in (aten.select.int, CAST) or _is_element_write(step)


def _is_element_write(step: Step) -> bool:
    is_write = step.op in (aten.copy_.default, aten.fill_.Scalar, aten.fill_.Tensor)
    return is_write and not step.args[0].spec.shape


def _writes_in(stretch: list[Step]) -> list[_Write]:
    """Its writes, if all put the same thing in one array, which nothing in between reads."""
    conversions = {x.result: x.args[0] for x in stretch if x.op is CAST}
    writes = []
    for step in filter(_is_element_write, stretch):
        array, source, *_ = step.args
        if isinstance(source, Value) and conversions.get(source, source).spec == source.spec:
            source = conversions.get(source, source)
        index: tuple[int, ...] = ()
        while array.view and array.view.op is aten.select.int and array.view.args[1] == 0:
            array, _, position = array.view.args
            index = position, *index
        writes.append(_Write(array, source, index, step))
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


def _at_once(writes: list[_Write]) -> list[Step]:
    first, second = writes[:2]

    def fill(array: Tensor, source: Tensor | complex) -> None:
        counts = torch.arange(len(writes), device=array.device)
        indices = [a + (b - a) * counts for a, b in zip(first.place, second.place, strict=True)]
        array.index_put_(tuple(indices), array.new_empty(()).fill_(source))

    return expand(Step(first.step.op, (first.array, first.source)), fill)
