"""Keeps views and in-place changes of the inputs out of the graph that a backend gets.

The graph works on copies, and they are written back once its run is known to count. That also
avoids a fault of Inductor in torch 2.11 to 2.16, which can read an input after overwriting it, as
in ``t = a.clone(); a[:] = b; b[:] = t``.
"""

import collections
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from ..._context import Replay
from ._emit import symbols_of, to_module
from ._host import Unmet
from ._ir import Block, Step, Value, prune

aten = torch.ops.aten
Tensor = torch.Tensor
#: Takes the inputs of a graph and returns its results, or raises `Unmet` with nothing changed.
Program: TypeAlias = Callable[..., Sequence[Tensor]]


def work_on_copies(block: Block) -> dict[int, Value]:
    """Give the block new parameters for those that it changes. Returns the copies, by position."""
    written = {value.base for step in block.steps for value in step.writes}
    copies = {i: param for i, param in enumerate(block.params) if param in written}
    for i, copy in copies.items():
        spec = copy.spec
        block.params[i] = Value(block, spec)
        options = {"dtype": spec.dtype, "device": spec.device}
        block.steps = [
            Step(aten.empty_strided.default, (spec.shape, spec.strides), options, copy),
            Step(aten.copy_.default, (copy, block.params[i]), {}, writes=[copy]),
            *block.steps,
        ]
    return copies


def writing_back(program: Program, positions: Sequence[int]) -> Program:
    """For a program whose last results are the new values of the inputs at `positions`."""

    def run(*inputs: Any) -> Sequence[Tensor]:
        if any(_overlap(inputs[i], x) for i in positions for j, x in enumerate(inputs) if i != j):
            raise Unmet(Replay())  # With a replay, no other graph is looked for.
        results = program(*inputs)
        for i, value in zip(positions, results[-len(positions) :], strict=True):
            inputs[i].copy_(value)
        return results[: -len(positions)]

    return run


def _overlap(a: Tensor, b: Any) -> bool:
    if not isinstance(b, Tensor) or not a.numel() or not b.numel():
        return False
    (a_start, a_end), (b_start, b_end) = _extent(a), _extent(b)
    return a_start < b_end and b_start < a_end


def _extent(x: Tensor) -> tuple[int, int]:
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.data_ptr(), x.data_ptr() + (last + 1) * x.element_size()


def set_views_aside(block: Block, *, flagged: bool) -> Program | None:
    """Leave results that share memory with an input or each other out of the graph.

    Returns a function of the inputs and the remaining results that makes them again, as the views
    that they are in the plain call.
    """
    flag, results = block.results[:flagged], block.results[flagged:]
    users = collections.Counter(result.base for result in results)
    shared = {base for base, count in users.items() if count > 1 or base in block.params}
    if not shared:
        return None
    owners = (result.base if result.base in shared else result for result in results)
    kept = [value for value in dict.fromkeys(owners) if value not in block.params]
    block.results = [*flag, *kept]
    prune(block)
    return to_module(Block([*block.params, *kept], [], results), symbols_of(block)).forward


def with_views(program: Program, views: Program) -> Program:
    return lambda *inputs: views(*inputs, *program(*inputs))
