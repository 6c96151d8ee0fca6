"""Checks that the user's code takes the same branches in a retrace as in the real call.

Code in C may take a proxy for something else than its number or array, without any error. To
compare results is not enough, since the other branch may well give the same one on this call's
data.
"""

import functools
import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

from xpcompile._core.function.budget import Meter
from xpcompile._core.util.cleanup import Cleanup
from xpcompile._core.util.errors import Failure, out_of_time
from xpcompile._core.util.hooks import Hook, for_opcodes
from xpcompile._core.util.origin import Location, location_in
from xpcompile._core.util.ownership import is_trusted

#: The seconds that the `Meter` is charged for a call or instruction, and for how many at once.
_PRICE_OF_EVENT, _BATCH = 1e-6, 256


@functools.lru_cache(64)
def _positions(code: CodeType) -> list[Any]:
    return list(code.co_positions())


class BranchLog:
    """Logs each edge from one instruction to the next that the user's functions take."""

    def __init__(self, meter: Meter, limit: float = math.inf) -> None:
        """Make a log that stops after `limit` events, or when the meter's time is up."""
        self._limit = limit
        #: How many of the user's instructions have been logged.
        self.instructions = 0
        self._meter, self._events, self._is_cut_short = meter, 0, False
        self._edges: dict[tuple[CodeType, int, int], Location] = {}
        #: Maps the id of each code that has run to that code, and whether it is the user's.
        self._is_users: dict[int, tuple[CodeType, bool]] = {}
        self._hook: Hook | None = None

    @contextmanager
    def logging(self) -> Iterator[None]:
        """Log what this thread runs inside the block."""
        if sys.gettrace() is not None:  # Leave a debugger's trace function in place.
            yield
            return
        self._hook, release = for_opcodes(self._on_call)
        with Cleanup(self._stop), Cleanup(release):
            sys.settrace(self._hook)
            yield

    def _stop(self) -> None:
        if sys.gettrace() is self._hook:
            sys.settrace(None)

    def _on_call(self, frame: FrameType, event: str, arg: object) -> Any:
        code = frame.f_code
        self._count()
        if id(code) not in self._is_users:
            self._is_users[id(code)] = code, not is_trusted(frame)
        if not self._is_users[id(code)][1]:
            return None
        last, edges = -1, self._edges

        def on_event(frame: FrameType, event: str, arg: object) -> Any:
            nonlocal last
            self._count()
            if event == "opcode":
                self.instructions += 1
                if (edge := (code, last, frame.f_lasti)) not in edges:
                    edges[edge] = location_in(frame, frame.f_lineno)
                last = frame.f_lasti
            return on_event

        frame.f_trace, frame.f_trace_opcodes = on_event, True
        return on_event

    def _count(self) -> None:
        """Count an event, and stop logging once it is of no use: it slows Python some 60 times."""
        self._events += 1
        if self._events % _BATCH:
            return
        try:
            self._meter.charge(_BATCH * _PRICE_OF_EVENT)
        except Failure:
            self._is_cut_short = True
        if not self.is_complete:
            self._stop()

    @property
    def is_complete(self) -> bool:
        """Whether logging has not been stopped early."""
        return not (self._is_cut_short or self._meter.is_abandoned or self._events > self._limit)

    def has_run(self, filename: str, span: tuple[tuple[int, int], tuple[int, int]]) -> bool:
        """Return whether any instruction has run between two (line, column) pairs of a file."""
        for code, offset in {(x[0], x[2]) for x in self._edges if x[0].co_filename == filename}:
            line, last_line, column, last_column = _positions(code)[offset // 2]
            if (
                column is not None
                and span[0] <= (line, column) <= (last_line, last_column) <= span[1]
            ):
                return True
        return False

    def first_divergence(self, other: "BranchLog") -> Location | None:
        """Return where this run has first branched otherwise than `other`, if it has.

        `other` may have more edges, since a trace goes through both branches of a `cond`. Raises a
        `Failure` if either log has run out of time.
        """
        if self._is_cut_short or other._is_cut_short:
            raise out_of_time()
        reached = {edge[:2] for edge in other._edges}
        own = (
            place for x, place in self._edges.items() if x[:2] in reached and x not in other._edges
        )
        return next(own, None)
