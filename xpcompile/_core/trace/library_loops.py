"""Finds the functions of libraries whose loops depend on the data, and so need rewriting.

To rewrite all of a library would take long, and would keep its functions from being host calls. So
it runs as it is written, until Python reads from the data inside a loop which that read may end.
"""

import itertools
from collections.abc import Iterable
from types import FrameType

from xpcompile._core.trace.run import Run
from xpcompile._core.util import bytecode
from xpcompile._core.util.errors import Failure, Hint, Suspects
from xpcompile._core.util.origin import stack_of
from xpcompile._core.util.ownership import Owner, is_rewritten, is_trusted, owner_of

#: A loop is unrolled for this many nodes at most. If it cannot be rewritten, a short one may still
#: get a graph for each number of iterations.
_MAX_UNROLLED = 150


class LibraryLoops:
    """Sees the reads of one run, and adds the functions to rewrite to its notes."""

    def __init__(self, run: Run) -> None:
        self._run = run
        #: The graph's size at the first read, by the frame of a loop and the place of the read.
        self._sizes: dict[object, int] = {}

    def note_read(self, frame: FrameType, size: int) -> Failure | None:
        """Note a read in `frame`, after `size` nodes. Return a failure if a loop gets long."""
        run, stack = self._run, self._run.frames(frame)
        libraries = list(itertools.dropwhile(_is_outside_loop, filter(_is_of_library, stack)))
        if not libraries:
            # What a solver's helpers branch on changes from one iteration to the next.
            helpers = list(itertools.takewhile(lambda x: owner_of(x) > Owner.HELPER, stack))
            if run.looping and any(map(_is_rewritten_library, stack[len(helpers) :][:1])):
                self._add(filter(_is_of_library, helpers))
            return None
        self._add(libraries)  # Only rewritten code calls the rewritten form of a method.
        loop = libraries[0]
        key = id(loop), loop.f_code, frame.f_code, frame.f_lasti
        if size - self._sizes.setdefault(key, size) <= _MAX_UNROLLED:
            return None
        cause = f"a loop in {loop.f_code.co_name} depends on the values in an array"
        suspects = Suspects(functions=run.notes.to_rewrite)
        return Failure(cause, "", stack_of(frame, run.entry), Hint.CONTROL_FLOW, suspects)

    def require_fixed_length(self) -> None:
        """Raise a `Failure` if a library's loop or branch needs the length of a selection."""
        run = self._run
        if run.looping and any(map(_is_rewritten_library, run.frames(run.caller()))):
            raise Failure("an array shrinks by a mask from step to step")

    def _add(self, frames: Iterable[FrameType]) -> None:
        self._run.notes.to_rewrite |= {frame.f_code for frame in frames}


def _is_of_library(frame: FrameType) -> bool:
    return owner_of(frame) in (Owner.CHECKOUT, Owner.INSTALLED)


def _is_rewritten_library(frame: FrameType) -> bool:
    return is_rewritten(frame.f_code) and is_trusted(frame.f_globals)


def _is_outside_loop(frame: FrameType) -> bool:
    return frame.f_lineno not in bytecode.lines_in_conditional_loops(frame.f_code)
