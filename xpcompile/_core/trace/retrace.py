"""Runs a call a second time, in silence, for an extension to trace it more generally.

The real call has run already, so no proxy can reach the caller. The retrace counts only if it gives
the same result. It must also take the real call's branches, unless it is speculative and so traces
both sides of some.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

from xpcompile._core.function import context
from xpcompile._core.function.budget import Meter
from xpcompile._core.state.paths import BranchLog
from xpcompile._core.state.walk import Change
from xpcompile._core.trace.trace import Trace
from xpcompile._core.util.warning_filters import warning_filter


@contextmanager
def silenced(meter: Meter, *, logs_branches: bool) -> Iterator[BranchLog]:
    """Hide the callbacks and warnings of the call inside, and log its branches if asked to."""
    path = BranchLog(meter)
    with (
        context.changed(replay=context.Replay(silent=True)),
        warning_filter(lambda text: True),
        path.logging() if logs_branches else nullcontext(),
    ):
        yield path


class RealCall(NamedTuple):
    """The user's own call, which has run."""

    result: object
    #: Its trace, unless it was not traced or its control flow depends on the data.
    trace: Trace | None
    #: What it has changed in Python's state. Only its callbacks may have done that.
    volatile: Sequence[Change]
    path: BranchLog
    meter: Meter
