"""Skips the costly work behind a side of ``where``, on the calls that choose none of that side.

Code that must not branch on its data computes an answer for rare cases always, as in
``where(isfinite(y), y, log(sum(exp(x))))``.
"""

import collections
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from xpcompile._torch import compat
from xpcompile._torch.ir.blocks import Block, Step, Value, values_in
from xpcompile._torch.ir.operators import aten, packet_of, packets
from xpcompile._torch.passes.repeats import is_pure, written_in
from xpcompile._torch.passes.tracing import expand

_COSTLY = packets("exp expm1 log log1p sin cos tan tanh erf erfc lgamma")
_REDUCTIONS = packets("sum mean prod amax amin")


def skip_unchosen(block: Block) -> Block:
    """Only work that is reduced is skipped. Next to that, a look at the mask costs nothing."""
    written = written_in(block)
    uses = collections.Counter(x for step in block.steps for x in step.operands())
    uses.update(block.results)
    makers = {x.result: x for x in block.steps if isinstance(x.result, Value)}

    def feeding(value: Value, *, is_reduced: bool = False) -> Iterator[tuple[Step, bool]]:
        """The steps that serve only `value`, in order, each with whether it is worth skipping."""
        step = makers.get(value)
        if step and uses[value] == 1 and is_pure(step, written) and step.op is not aten.where.self:
            for x in step.operands():
                yield from feeding(x, is_reduced=is_reduced or packet_of(step.op) in _REDUCTIONS)
            yield step, is_reduced and _is_costly(step)

    new: dict[Step, list[Step]] = {}
    for where in (step for step in block.steps if step.op is aten.where.self):
        mask, *sides = where.args
        for side, chosen_by in zip(sides, (True, False), strict=True):
            behind = dict(feeding(side))
            if any(behind.values()):  # They move to where the mask is known.
                new |= {step: [] for step in behind}
                for step, is_skipped in reversed(behind.items()):
                    steps = _if_any(mask, step, chosen_by=chosen_by) if is_skipped else [step]
                    new[where] = steps + new.get(where, [where])
    return replace(block, steps=[x for step in block.steps for x in new.get(step, [step])])


def _is_costly(step: Step) -> bool:
    return packet_of(step.op) in _COSTLY and all(
        x.spec.shape and x.spec.device.type == "cpu" and x.spec.dtype.is_floating_point
        for x in values_in(step.args)
    )


def _if_any(mask: Value, step: Step, *, chosen_by: bool) -> list[Step]:
    """The step, or zeros if `chosen_by` is nowhere in the mask."""

    def guarded(mask: Tensor, x: Tensor) -> object:
        is_needed = mask.any() if chosen_by else ~mask.all()
        everything = [torch.arange(x.shape[0], device=x.device)]
        return compat.MASKED_READ(step.op(x), is_needed.reshape([1] * x.ndim), everything, 0)

    return expand(replace(step, args=(mask, *step.args)), guarded)
