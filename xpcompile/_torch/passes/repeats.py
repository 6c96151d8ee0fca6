"""Computes once what a graph computes several times, and beforehand what needs no input."""

import math
from collections.abc import Collection
from dataclasses import replace

import torch
from torch import Tensor

from xpcompile._core.containers import transform, walk
from xpcompile._torch import compat
from xpcompile._torch.ir.blocks import Block, Spec, Step, Value, is_one, values_in
from xpcompile._torch.ir.operators import aten, is_operator, is_seeded


def written_in(block: Block) -> set[Value]:
    """The values whose memory some step may change, at any depth."""
    steps = list(block.all_steps())
    written = {x.base for step in steps for x in step.writes}
    for step in reversed(steps):
        may_pass_operand_on = step.op in compat.SILENT_VIEWS or not is_operator(step.op)
        passed_on = values_in((step.result, [inner.params for inner in step.blocks]))
        if may_pass_operand_on and not written.isdisjoint(passed_on):
            written.update(x.base for x in step.operands())
    return written


def is_pure(step: Step, written: Collection[Value]) -> bool:
    """Whether a step gives the same tensors wherever it stands. Some step changes `written`."""
    values = values_in((step.args, step.kwargs, step.result))
    return (
        _is_deterministic(step) and not step.writes and all(x.base not in written for x in values)
    )


def _is_deterministic(step: Step) -> bool:
    is_aten = is_operator(step.op) and step.op.namespace in ("aten", "prims")
    gives_tensors = all(isinstance(x.spec, Spec) for x in values_in(step.result))
    return is_aten and gives_tensors and not (step.effect or is_seeded(step.op))


def share_repeats(block: Block) -> Block:
    """A repeated step becomes a copy of the first one's result, which Inductor leaves out."""
    return _share(block, written_in(block))


def _share(block: Block, written: Collection[Value]) -> Block:
    returned = {x.base for x in block.results}
    firsts: dict[str, Step] = {}
    equals: dict[Value, Value] = {}

    def shared(step: Step) -> list[Step]:
        if not is_pure(step, written):
            return [step.map_blocks(lambda x: _share(x, written)) if step.blocks else step]
        arguments = transform(
            lambda x: equals.get(x, x) if isinstance(x, Value) else x, (step.args, step.kwargs)
        )
        # Unlike `==`, this tells 0.0 from -0.0 and 1 from True. A value prints as its address.
        first = firsts.setdefault(f"{step.op}{arguments}", step)
        pairs = dict(zip(values_in(step.result), values_in(first.result), strict=True))
        equals.update(pairs)
        is_free = any(x.view for x in pairs) or not any(step.operands())
        if first is step or is_free or len(pairs) != 1 or not returned.isdisjoint(pairs):
            return [step]
        return [Step(aten.clone.default, (old,), {}, new) for new, old in pairs.items()]

    return replace(block, steps=[new for step in block.steps for new in shared(step)])


def fold_constants(block: Block) -> Block:
    """Replace arithmetic on single, constant numbers by its results."""
    known: dict[Value, Tensor] = {}

    def folded(step: Step) -> Step:
        operands = list(step.operands())
        is_known = all(x in known and x.base in known for x in operands)
        if not is_known or not _is_on_single_numbers(step):
            for value in step.writes:
                known.pop(value.base, None)
            return step
        args, kwargs = transform(
            lambda x: known[x] if isinstance(x, Value) else x, (step.args, step.kwargs)
        )
        with compat.without_modes():
            result = step.op(*args, **kwargs)
            number = result.item()
        if step.writes:
            return step
        known[step.result] = result
        # Inductor's constants lose the sign of a zero or a NaN.
        is_plain = math.isfinite(number) and str(number) != "-0.0"
        if not is_plain or torch.Tag.pointwise not in step.op.tags:
            return step
        options = {"dtype": result.dtype, "device": result.device}
        return Step(aten.full.default, (list(result.shape), number), options, step.result)

    return replace(block, steps=[folded(step) for step in block.steps])


def _is_on_single_numbers(step: Step) -> bool:
    outputs = [*values_in(step.result), *step.writes]
    has_symbols = any(isinstance(x, torch.SymInt) for x in walk((step.args, step.kwargs)))
    gives_sequence = isinstance(step.result, (list, tuple))
    if not _is_deterministic(step) or has_symbols or gives_sequence or len(outputs) != 1:
        return False
    spec = outputs[0].spec
    is_single = all(map(is_one, spec.shape))
    return is_single and spec.device.type == "cpu" and not spec.dtype.is_complex
