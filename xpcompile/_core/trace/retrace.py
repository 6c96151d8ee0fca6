"""Runs a call a second time, in silence, for an extension to trace it more generally.

The real call has run already, so no proxy can reach the caller. The retrace counts only if it gives
the same result. It must also take the real call's branches, unless it is speculative and so traces
both sides of some.
"""

from collections.abc import Collection, Sequence
from contextlib import nullcontext
from typing import NamedTuple

from xpcompile._core.function import context
from xpcompile._core.function.budget import Meter
from xpcompile._core.function.job import Job
from xpcompile._core.state.compare import assert_same
from xpcompile._core.state.paths import BranchLog
from xpcompile._core.state.walk import Change
from xpcompile._core.trace.driver import Tracing, trace_call
from xpcompile._core.trace.extension import Extension
from xpcompile._core.trace.run import Retrace
from xpcompile._core.trace.trace import Trace
from xpcompile._core.util import interrupts
from xpcompile._core.util.aliases import Args, Kwargs
from xpcompile._core.util.errors import Failure, Hint, summary
from xpcompile._core.util.origin import places_in
from xpcompile._core.util.warning_filters import warning_filter


class RealCall(NamedTuple):
    """The user's own call, which has run."""

    result: object
    #: Its trace, unless it was not traced or its control flow depends on the data.
    trace: Trace | None
    #: What it has changed in Python's state. Only its callbacks may have done that.
    volatile: Sequence[Change]
    path: BranchLog
    meter: Meter


def retrace_call(
    tracing: type[Tracing],
    job: Job,
    args: Args,
    kwargs: Kwargs,
    meter: Meter,
    retrace: Retrace,
    extensions: Sequence[Extension],
    unopened: Collection[int] = (),
) -> tuple[object, Trace, BranchLog]:
    """Trace a call with its callbacks and warnings hidden, or raise a `Failure`.

    Returns its result, its trace and its branches. Those are not logged if it is speculative.
    """
    path, is_speculative = BranchLog(meter), any(x.is_speculative for x in extensions)
    with (
        context.changed(replay=context.Replay(silent=True)),
        warning_filter(lambda text: True),
        nullcontext() if is_speculative else path.logging(),
    ):
        call = job, args, kwargs, meter
        result, trace = trace_call(
            tracing, *call, retrace=retrace, extensions=extensions, unopened=unopened
        )
    if isinstance(trace, Failure):
        raise trace
    return result, trace, path


def require_same(own: object, real: object, scale: float) -> None:
    """Raise a `Failure` unless a retrace has computed what the real call has, to rounding."""
    try:
        assert_same(own, real, "the result", scale)
    except AssertionError as error:
        interrupts.reraise(error)
        raise Failure("it gives another result when it is traced", hint=Hint.OTHER_RESULT) from None


def raised(error: Exception) -> Failure:
    """Return the failure for an exception that only the retrace has raised."""
    return Failure(f"it raises when it is traced ({summary(error)})", "", places_in(error))
