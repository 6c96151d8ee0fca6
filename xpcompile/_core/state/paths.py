"""Sees whether the user's code takes the same branches in a rehearsal as it has in the real call.

A tensor answers ``isinstance(x, float)``, ``x.size`` or ``x.dtype == "uint8"`` otherwise than an
array does, without any error. The other branch may well agree on the data of the rehearsal.
The same goes for a stand-in and its number.
"""

import functools
import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

from xpcompile._core.function.budget import Meter
from xpcompile._core.util.errors import Failure, out_of_time
from xpcompile._core.util.origin import Location
from xpcompile._core.util.ownership import is_trusted

#: For the `Meter`, which hears of calls and instructions in batches.
_PRICE_OF_EVENT, _BATCH = 1e-6, 256


@functools.lru_cache(64)
def _positions(code: CodeType) -> list[Any]:
    return list(code.co_positions())


class BranchLog:
    """The steps from one instruction to the next that the user's functions have taken."""

    def __init__(self, meter: Meter, limit: float = math.inf) -> None:
        """It stops following after `limit` events."""
        self._limit = limit
        self._meter, self._events, self._is_cut_short = meter, 0, False
        self._steps: dict[tuple[CodeType, int, int], Location] = {}
        #: By the id of each code that has run: that code, and whether it is the user's.
        self._is_users: dict[int, tuple[CodeType, bool]] = {}

    @contextmanager
    def following(self) -> Iterator[None]:
        if sys.gettrace() is not None:  # A debugger keeps its place.
            yield
            return
        sys._getframe().f_trace_opcodes = True  # Python 3.12 has to be told beforehand.
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            if sys.gettrace() == self._on_call:
                sys.settrace(None)

    def _on_call(self, frame: FrameType, event: str, arg: object) -> Any:
        code = frame.f_code
        self._count()
        if id(code) not in self._is_users:
            self._is_users[id(code)] = code, not is_trusted(frame)
        if not self._is_users[id(code)][1]:
            return None
        last, steps = -1, self._steps

        def on_step(frame: FrameType, event: str, arg: object) -> Any:
            nonlocal last
            self._count()
            if event == "opcode":
                if (step := (code, last, frame.f_lasti)) not in steps:
                    steps[step] = Location(code.co_filename, frame.f_lineno)
                last = frame.f_lasti
            return on_step

        frame.f_trace, frame.f_trace_opcodes = on_step, True
        return on_step

    def _count(self) -> None:
        """Following makes Python some 60 times slower, so it ends with the recording."""
        self._events += 1
        if self._events % _BATCH:
            return
        try:
            self._meter.charge(_BATCH * _PRICE_OF_EVENT)
        except Failure:
            self._is_cut_short = True
        if not self.is_whole and sys.gettrace() == self._on_call:
            sys.settrace(None)

    @property
    def is_whole(self) -> bool:
        return not (self._is_cut_short or self._meter.is_abandoned or self._events > self._limit)

    def has_been(self, filename: str, span: tuple[tuple[int, int], tuple[int, int]]) -> bool:
        """Whether it has run anything from one line and column up to another."""
        for code, offset in {(x[0], x[2]) for x in self._steps if x[0].co_filename == filename}:
            line, last_line, column, last_column = _positions(code)[offset // 2]
            if (
                column is not None
                and span[0] <= (line, column) <= (last_line, last_column) <= span[1]
            ):
                return True
        return False

    def is_all_in_libraries(self) -> bool:
        return bool(self._is_users) and not any(x for _, x in self._is_users.values())

    def parting_from(self, other: "BranchLog") -> Location | None:
        """Where it has taken a step that `other` has not. Raises a `Failure` if it cannot tell.

        `other` may have more, since a recording goes through both branches of a `cond`.
        """
        if self._is_cut_short or other._is_cut_short:
            raise out_of_time()
        reached = {step[:2] for step in other._steps}
        own = (
            place for x, place in self._steps.items() if x[:2] in reached and x not in other._steps
        )
        return next(own, None)
