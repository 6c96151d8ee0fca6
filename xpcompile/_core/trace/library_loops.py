"""Finds the functions of libraries whose loops depend on the data, and so need rewriting.

To rewrite all of a library would take long, and would keep its functions from being host calls. So
it runs as it is written, until Python reads from the data inside a loop which that read may end.
"""

import itertools
import traceback
from collections.abc import Iterable
from types import FrameType

from xpcompile._core.trace.run import Run
from xpcompile._core.util import bytecode
from xpcompile._core.util.errors import Failure, Hint, Suspects
from xpcompile._core.util.origin import stack_of
from xpcompile._core.util.ownership import Owner, is_rewritten, is_trusted, owner_of

#: A loop that has read the same value at one place more often than this is not worth unrolling.
_MAX_REPEATS = 3


class LibraryLoops:
    """Sees the reads of one run, and adds the functions to rewrite to its notes."""

    def __init__(self, run: Run) -> None:
        self._run = run
        #: The values that have been read, by the frame of a loop and the place of the read.
        self._values: dict[object, list[object]] = {}

    def note_read(self, frame: FrameType, value: object) -> Failure | None:
        """Note that `frame` has read `value`. Return a failure if no guard on that would hold."""
        run = self._run
        frames = (x for x, _ in traceback.walk_stack(frame))
        stack = list(itertools.takewhile(lambda x: x is not run.entry, frames))
        libraries = list(itertools.dropwhile(_is_outside_loop, filter(_is_of_library, stack)))
        if not libraries:
            # What a solver's helpers branch on changes from one iteration to the next.
            helpers = list(itertools.takewhile(lambda x: owner_of(x) > Owner.HELPER, stack))
            if run.looping and any(map(_is_rewritten_library, stack[len(helpers) :][:1])):
                self._add(filter(_is_of_library, helpers))
            return None
        self._add(libraries)  # Only rewritten code calls the rewritten form of a method.
        loop = libraries[0]
        values = self._values.setdefault((id(loop), loop.f_code, frame.f_code, frame.f_lasti), [])
        values.append(value)
        if value == values[0] and len(values) <= _MAX_REPEATS:
            return None
        cause = f"a loop in {loop.f_code.co_name} depends on the values in an array"
        suspects = Suspects(functions=run.notes.to_rewrite)
        return Failure(cause, "", stack_of(frame, run.entry), Hint.CONTROL_FLOW, suspects)

    def _add(self, frames: Iterable[FrameType]) -> None:
        self._run.notes.to_rewrite |= {frame.f_code for frame in frames}


def _is_of_library(frame: FrameType) -> bool:
    return owner_of(frame) in (Owner.CHECKOUT, Owner.INSTALLED)


def _is_rewritten_library(frame: FrameType) -> bool:
    return is_rewritten(frame.f_code) and is_trusted(frame.f_globals)


def _is_outside_loop(frame: FrameType) -> bool:
    return frame.f_lineno not in bytecode.lines_in_conditional_loops(frame.f_code)
