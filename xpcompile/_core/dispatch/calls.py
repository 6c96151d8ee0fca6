"""What a dispatcher needs to know about the kind of arrays in a call, and how one is recorded."""

from __future__ import annotations

import functools
from collections.abc import Collection, Hashable
from contextlib import ExitStack, nullcontext
from typing import TYPE_CHECKING, NamedTuple

from xpcompile._core.dispatch.rewriter import Rehearse, Request, Rewriter
from xpcompile._core.dispatch.variation import SPECIALIZED, Position
from xpcompile._core.function.arguments import signature_of
from xpcompile._core.function.budget import Meter
from xpcompile._core.function.job import Job
from xpcompile._core.ir.operators import is_operator
from xpcompile._core.state.paths import Path
from xpcompile._core.trace.failures import Passing, SideEffect, Unprepared, UnsettledByUser
from xpcompile._core.trace.rehearsal import Start
from xpcompile._core.trace.route import Call, History
from xpcompile._core.trace.trace import Trace, noting_changes, record
from xpcompile._core.util.aliases import Args, Kwargs
from xpcompile._core.util.errors import Failure, NeedsFirst, NeedsRewriting, OutOfTime
from xpcompile._ext.dynamic.vectors import unpacked

if TYPE_CHECKING:
    from xpcompile._ext.dynamic.tensors.symbolic import TorchSymbolicTracer


class Watched(NamedTuple):
    """A call that has run once, under watch."""

    result: object
    outcome: Trace | Failure


class Calls:
    """Calls on tensors. `numpy_input` has another kind."""

    #: Whether Dynamo may be shown the function.
    are_readable = True

    def __init__(self, job: Job) -> None:
        self.job = job
        #: Whether numbers that Python reads from the data are followed. ``None`` until one is a
        #: float or has changed, since a graph for the very number is quicker.
        self.dynamic_reads: bool | None = None
        #: As for `Start`.
        self._changed: set[int] = set()
        self._rewriter = Rewriter(job)

    def signature(self, args: Args, kwargs: Kwargs) -> Hashable:
        """A key for the call, or a `Reason` for running it plain."""
        return *kwargs, *map(signature_of, self.values(args, kwargs))

    def values(self, args: Args, kwargs: Kwargs) -> list[object]:
        """The arguments, with the leaves that a recording would see."""
        return unpacked([*args, *kwargs.values()])

    def record(self, args: Args, kwargs: Kwargs, meter: Meter, request: Request) -> Watched:
        """Run the call, under watch unless a rehearsal of its rewritten form is to tell all."""
        is_watched = not self._rewriter.goes_first(request)
        result, outcome = self._run(args, kwargs, meter, request, is_watched=is_watched)
        return Watched(result, self._rewriter.conclude(outcome, request, was_watched=is_watched))

    def _real_call(
        self,
        call: Call,
        meter: Meter,
        request: Request,
        is_watched: bool,
        unopened: Collection[int] = (),
    ) -> tuple[object, Trace | Failure | None]:
        with ExitStack() as stack:
            if self._rewriter.may_call_back:
                request.volatile = stack.enter_context(noting_changes(self.job, call))
            if is_watched:
                return record(self.job, *call, meter=meter, unopened=unopened)
            with meter.calling():
                return self.job.plain(*call), None

    def _run(
        self, args: Args, kwargs: Kwargs, meter: Meter, request: Request, *, is_watched: bool
    ) -> Watched:
        start, path = Start(args, kwargs, self._changed), Path(meter)
        is_followed = is_watched and (request.positions or self.dynamic_reads)
        with path.following() if is_followed else nullcontext():
            result, real = self._real_call((args, kwargs), meter, request, is_watched)

        def rehearse(symbolic: TorchSymbolicTracer | None) -> Trace | Failure:
            known = None if symbolic and symbolic.terms else real
            if symbolic is None or isinstance(known, Failure):
                assert known is not None
                return known
            try:
                trace, own_path = start.rehearse(self.job, symbolic, known, result, meter)
                if known and (place := path.parting_from(own_path)) is not None:
                    raise Failure(SPECIALIZED, "", [place])
            except Failure as failure:
                return failure.detached()
            return trace

        return Watched(result, self._best(rehearse, request, is_watched=is_watched))

    def _best(self, rehearse: Rehearse, request: Request, *, is_watched: bool) -> Trace | Failure:
        as_written = self._most_general(rehearse, request) if is_watched else None
        return self._rewriter.improve(as_written, rehearse, request)

    def _most_general(self, rehearse: Rehearse, request: Request) -> Trace | Failure:
        """A recording for the request, else one that follows what is read, else an exact one."""
        exact = functools.cache(lambda: rehearse(None))

        def attempt(positions: frozenset[Position]) -> Trace | Failure:
            follows = bool(self.dynamic_reads)
            outcome = rehearse(_symbolic(positions, follows)) if positions or follows else exact()
            if self.dynamic_reads is None and _calls_for_following(outcome, request.history):
                self.dynamic_reads = True
                return attempt(positions)
            return _usable(outcome)

        if request.positions:
            outcome = attempt(request.positions)
            if isinstance(outcome, OutOfTime):
                return outcome
            if isinstance(outcome, Trace):
                if (specialize := request.history.conflict(outcome)) is None:
                    return outcome
                request.refusal = specialize.failure(), specialize.origins
            elif isinstance(_usable(exact()), Trace) and not isinstance(outcome, Passing):
                request.refusal = outcome, request.positions
        outcome = attempt(frozenset())
        if isinstance(outcome, (Trace, OutOfTime, Unprepared)) or not self.dynamic_reads:
            return outcome
        self.dynamic_reads = not isinstance(_usable(exact()), Trace)
        is_hopeful = self.dynamic_reads and isinstance(outcome, NeedsRewriting)
        return outcome if is_hopeful else _usable(exact())


def _symbolic(positions: frozenset[Position], dynamic_reads: bool) -> TorchSymbolicTracer:
    # A job whose sizes and numbers never change does not load it.
    from xpcompile._ext.dynamic.tensors.symbolic import TorchSymbolicTracer

    return TorchSymbolicTracer(positions, dynamic_reads=dynamic_reads)


def _calls_for_following(outcome: Trace | Failure, history: History) -> bool:
    return isinstance(outcome, Trace) and bool(
        outcome.float_read or history.has_read_other_numbers(outcome)
    )


def _usable(outcome: Trace | Failure) -> Trace | Failure:
    return outcome if isinstance(outcome, Failure) else outcome.float_read or outcome


class RecordedCalls(Calls):
    """Calls on tensors as ``when="auto"`` treats them. `explain` tries them this way too."""

    are_readable = False

    def record(self, args: Args, kwargs: Kwargs, meter: Meter, request: Request) -> Watched:
        watched = super().record(args, kwargs, meter, request)
        outcome = watched.outcome
        if isinstance(outcome, SideEffect):
            unsettled = UnsettledByUser(outcome.cause, outcome.advice, outcome.stack)
            return watched._replace(outcome=unsettled)
        if isinstance(outcome, Trace):
            for node in outcome.graph.block.all_nodes():
                if is_operator(node.op) and node.op.namespace not in ("aten", "prims", "xpcompile"):
                    cause = f"it uses the operator {node.op}, which the worker does not know"
                    return watched._replace(outcome=NeedsFirst(cause))
        return watched
