"""The values that Python reads from arrays. The graph holds only while each stays the same."""

from __future__ import annotations

from collections.abc import Container
from types import FrameType
from typing import TYPE_CHECKING

from xpcompile._core.ir import primitives
from xpcompile._core.ir.blocks import Value
from xpcompile._core.trace.library_loops import LibraryLoops
from xpcompile._core.util import advice, bytecode
from xpcompile._core.util.aliases import Array
from xpcompile._core.util.bytecode import Use
from xpcompile._core.util.errors import Failure, Hint
from xpcompile._core.util.origin import stack_of
from xpcompile._core.util.ownership import is_library, is_own_file, is_trusted

if TYPE_CHECKING:
    from xpcompile._core.trace.tracer import Tracer


def holds(x: Array, value: complex) -> None:
    """Check that `x` still has the value that Python read. Graphs call this as a node."""
    x = x.reshape(())
    if isinstance(value, bool):
        primitives.expect(x.bool() if value else ~x.bool())
    elif isinstance(value, (float, complex)):
        # NaN counts as equal to itself, and the reciprocal tells -0.0 from 0.0.
        same = x.isnan() if value != value else x == value
        primitives.expect(same & (1 / x == 1 / x.new_full((), value)) if value == 0 else same)
    else:
        primitives.expect((x.trunc() if x.is_floating_point() else x) == value)


class Reads:
    """Turns each read of one trace into a guard in the graph, or into a failure."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer, self._run = tracer, tracer.run
        self.library_loops = LibraryLoops(tracer.run)
        #: What the user's own code has read, by the place of the read.
        self._outcomes: dict[object, object] = {}
        #: The numbers that go nowhere but into the result: each with a copy of its array, and
        #: whether it is the whole result.
        self._returned: list[tuple[complex, Value, bool]] = []

    def convert(self, array: Array, value: complex, *, is_index: bool) -> None:
        """Note a call such as ``float(array)``. It is guarded, unless only the result gets it."""
        use = Use.COMPUTED_WITH if is_index else self._use(self._run.caller())
        # Small integers and booleans cannot be found again by their identity.
        if use is Use.RETURNED or (use is Use.PACKED and isinstance(value, (float, complex))):
            if copy := self._run.attempt(self._tracer.copy_value, array):
                self._returned.append((value, copy, use is Use.RETURNED))
        else:
            self._run.attempt(self.read, array, value)

    def _use(self, frame: FrameType | None) -> Use:
        """Return what happens to the value that `frame` is reading, there and in its callers."""
        # A rewritten statement returns to the interpreter, which may do anything with the value.
        if self._run.may_be_untaken:
            return Use.COMPUTED_WITH
        uses = set()
        for x in self._run.frames(frame):
            if not is_own_file(x.f_code.co_filename) and Use.COMPUTED_WITH not in uses:
                uses.add(bytecode.use_of_value(x.f_code, x.f_lasti))
        return max(uses, default=Use.COMPUTED_WITH)

    def source_of(self, x: object, *, is_result: bool) -> Value | None:
        """Return the value that a number in the call's result has been read from, if any."""
        copy = next((copy for number, copy, _ in self._returned[::-1] if number is x), None)
        whole = [copy for _, copy, is_whole in self._returned if is_whole]
        return copy if isinstance(x, (float, complex)) or (is_result and whole == [copy]) else None

    def guard_others(self, outputs: Container[Value]) -> None:
        """Guard the numbers that were read for the result, and have not been found in it."""
        for number, copy, _ in self._returned:
            if copy not in outputs:
                self.specialize(copy, number)

    def read(self, array: Array, value: complex) -> None:
        """Guard a `value` that Python has read from an array, unless that is a constant."""
        if not self._tracer.is_constant(array):
            self.decide(
                self._tracer.value_of(array), value, is_input=bool(self._run.state.fact_of(array))
            )

    def decide(self, holder: Value, value: complex, *, is_input: bool = False) -> None:
        """Specialize the graph on `holder` having this value, or note why that is of no use."""
        frame, notes = self._run.caller(), self._run.notes
        is_users = not is_library(frame)
        self.note_branch(frame, value)
        if failure := self.library_loops.note_read(frame, self._tracer.size):
            self._tracer.refuse_loop(failure)
        if is_users or (self._run.is_speculative and not is_trusted(frame)):
            self._require_guardable(holder, value, frame)
        # Another call would hardly have the same float, unless it is a count or a setting.
        is_count = not is_users and isinstance(value, float) and value.is_integer()
        if isinstance(value, (float, complex)) and not is_count and not is_input:
            stack = stack_of(frame, self._run.entry)
            cause = "it computes in Python with the value of an array"
            remedy = advice.for_control_flow(stack) or advice.KEEP_ARRAY
            failure = Failure(cause, remedy, stack, Hint.READS_DATA)
            if isinstance(value, complex):
                raise failure.copy(hint=Hint.NEEDS_WAITING if is_users else Hint.NONE)
            notes.float_read = notes.float_read or failure
        else:
            self.specialize(holder, value)

    def note_branch(self, frame: FrameType, outcome: complex) -> None:
        """Note whether the user's own code may branch on what it has read."""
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
