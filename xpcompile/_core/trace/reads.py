"""The values that Python reads from tensors. The graph holds only while each stays the same."""

from __future__ import annotations

from types import FrameType
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from xpcompile._core.ir import primitives
from xpcompile._core.ir.blocks import Value
from xpcompile._core.ir.operators import aten
from xpcompile._core.util import advice, bytecode
from xpcompile._core.util.aliases import Args, Kwargs
from xpcompile._core.util.compat import Operator
from xpcompile._core.util.errors import Failure, Hint
from xpcompile._core.util.origin import stack_of
from xpcompile._core.util.ownership import is_library, is_trusted

if TYPE_CHECKING:
    from xpcompile._core.trace.tracer import Tracer


def holds(x: Tensor, value: complex) -> None:
    """Check that `x` still has the value that Python read. Graphs call this as a node."""
    x = x.reshape(())
    if isinstance(value, bool):
        primitives.expect(x.bool() if value else ~x.bool())
    elif isinstance(value, (float, complex)):
        # NaN counts as equal to itself, and the reciprocal tells -0.0 from 0.0.
        same = x.isnan() if value != value else x == value
        primitives.expect(same & (1 / x == 1 / torch.full_like(x, value)) if value == 0 else same)
    else:
        primitives.expect((x.trunc() if x.is_floating_point() else x) == value)


class Reads:
    """Turns each read of one trace into a guard in the graph, or into a failure."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer, self._run = tracer, tracer.run
        #: What the user's own code has read, by the place of the read.
        self._outcomes: dict[object, object] = {}

    def read(self, tensor: Tensor, value: complex) -> None:
        """Guard a `value` that Python has read from a tensor, unless that is a constant."""
        if not self._tracer.is_constant(tensor):
            self.decide(
                self._tracer.value_of(tensor), value, is_input=bool(self._run.state.fact_of(tensor))
            )

    def decide(self, holder: Value, value: complex, *, is_input: bool = False) -> None:
        """Specialize the graph on `holder` having this value, or note why that is of no use."""
        frame, notes = self._run.caller(), self._run.notes
        is_users = not is_library(frame)
        self._note_branch(frame, value)
        if is_users or (self._run.is_speculative and not is_trusted(frame)):
            self._require_guardable(holder, value, frame)
        # Another call would hardly have the same float, unless it is a count or a setting.
        is_count = not is_users and isinstance(value, float) and value.is_integer()
        if isinstance(value, (float, complex)) and not is_count and not is_input:
            stack, cause = (
                stack_of(frame, self._run.entry),
                "it computes in Python with the value of an array",
            )
            remedy = advice.for_control_flow(stack) or advice.KEEP_ARRAY
            failure = Failure(cause, remedy, stack, Hint.READS_DATA)
            if isinstance(value, complex):
                raise failure.copy(hint=Hint.NEEDS_WAITING if is_users else Hint.NONE)
            notes.float_read = notes.float_read or failure
        else:
            self.specialize(holder, value)

    def _note_branch(self, frame: FrameType, outcome: complex) -> None:
        self._run.notes.user_branches |= isinstance(outcome, int) and not is_trusted(frame)

    def _require_guardable(self, holder: Value, value: complex, frame: FrameType) -> None:
        """Refuse the reads in the user's code whose guard could hardly ever hold."""
        remedy = advice.for_control_flow(stack_of(frame, self._run.entry))
        if self._run.looping and self._tracer.homes[holder] is not self._tracer.root:
            cause = "the body of a loop reads the value of an array in Python"
            raise Failure(cause, remedy or advice.KEEP_ARRAY, hint=Hint.CONTROL_FLOW)
        code, line = frame.f_code, frame.f_lineno
        repeats = isinstance(value, bool) and line in bytecode.lines_in_loops(code)
        if repeats and self._outcomes.setdefault((id(frame), code, line), value) != value:
            cause = "a Python loop depends on the values in an array"
            raise Failure(cause, remedy or advice.WHILE, hint=Hint.CONTROL_FLOW)

    def specialize(self, value: Value, outcome: object) -> None:
        """Have the graph check that `value` equals `outcome`, and add that to the path."""
        self._tracer.append(holds, (value, outcome))
        self._run.note_path(outcome)

    def compare(self, op: Operator, args: Args, kwargs: Kwargs, outcome: bool) -> None:
        """Guard the outcome of ``torch.equal`` or ``torch.allclose``."""
        if op is aten.allclose.default:
            same = self._tracer.compute(aten.isclose.default, *args, **kwargs)
        elif args[0].shape == args[1].shape:
            same = self._tracer.compute(aten.eq.Tensor, *args)
        else:
            return
        self._note_branch(self._run.caller(), outcome)
        self.specialize(self._tracer.compute(aten.all.default, same), outcome)
