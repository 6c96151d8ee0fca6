"""What a dispatcher needs to know about the kind of arrays in a call, and how one is recorded."""

from __future__ import annotations

import functools
from collections.abc import Collection, Hashable
from contextlib import ExitStack, nullcontext
from typing import TYPE_CHECKING, NamedTuple

from xpcompile._core.aliases import Args, Kwargs
from xpcompile._core.arguments import signature_of
from xpcompile._core.budget import Meter
from xpcompile._core.errors import NeedsFirst, NeedsRewriting, Obstacle, OutOfTime
from xpcompile._core.job import Job
from xpcompile._core.paths import Path
from xpcompile._numbers.variation import PINNED, Position
from xpcompile._numbers.vectors import unpacked
from xpcompile._torch.dispatch.rewriter import Rehearse, Request, Rewriter
from xpcompile._torch.frontends.record.obstacles import (
    Passing,
    SideEffect,
    Unprepared,
    UnsettledByUser,
)
from xpcompile._torch.frontends.record.recording import Recording, noting_changes, record
from xpcompile._torch.frontends.record.rehearsal import Start
from xpcompile._torch.frontends.record.route import Call, History
from xpcompile._torch.ir.operators import is_operator

if TYPE_CHECKING:
    from xpcompile._torch.frontends.record.general.follower import TorchFollower


class Watched(NamedTuple):
    """A call that has run once, under watch."""

    result: object
    outcome: Recording | Obstacle


class Calls:
    """Calls on tensors. `numpy_input` has another kind."""

    #: Whether Dynamo may be shown the function.
    are_readable = True

    def __init__(self, job: Job) -> None:
        self.job = job
        #: Whether numbers that Python reads from the data are followed. ``None`` until one is a
        #: float or has changed, since a graph for the very number is quicker.
        self.follows_reads: bool | None = None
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
    ) -> tuple[object, Recording | Obstacle | None]:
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
        is_followed = is_watched and (request.positions or self.follows_reads)
        with path.following() if is_followed else nullcontext():
            result, real = self._real_call((args, kwargs), meter, request, is_watched)

        def rehearse(follower: TorchFollower | None) -> Recording | Obstacle:
            known = None if follower and follower.terms else real
            if follower is None or isinstance(known, Obstacle):
                assert known is not None
                return known
            try:
                recording, own_path = start.rehearse(self.job, follower, known, result, meter)
                if known and (place := path.parting_from(own_path)) is not None:
                    raise Obstacle(PINNED, "", [place])
            except Obstacle as obstacle:
                return obstacle.detached()
            return recording

        return Watched(result, self._best(rehearse, request, is_watched=is_watched))

    def _best(
        self, rehearse: Rehearse, request: Request, *, is_watched: bool
    ) -> Recording | Obstacle:
        as_written = self._most_general(rehearse, request) if is_watched else None
        return self._rewriter.improve(as_written, rehearse, request)

    def _most_general(self, rehearse: Rehearse, request: Request) -> Recording | Obstacle:
        """A recording for the request, else one that follows what is read, else an exact one."""
        exact = functools.cache(lambda: rehearse(None))

        def attempt(positions: frozenset[Position]) -> Recording | Obstacle:
            follows = bool(self.follows_reads)
            outcome = rehearse(_follower(positions, follows)) if positions or follows else exact()
            if self.follows_reads is None and _calls_for_following(outcome, request.history):
                self.follows_reads = True
                return attempt(positions)
            return _usable(outcome)

        if request.positions:
            outcome = attempt(request.positions)
            if isinstance(outcome, OutOfTime):
                return outcome
            if isinstance(outcome, Recording):
                if (pin := request.history.conflict(outcome)) is None:
                    return outcome
                request.refusal = pin.obstacle(), pin.origins
            elif isinstance(_usable(exact()), Recording) and not isinstance(outcome, Passing):
                request.refusal = outcome, request.positions
        outcome = attempt(frozenset())
        if isinstance(outcome, (Recording, OutOfTime, Unprepared)) or not self.follows_reads:
            return outcome
        self.follows_reads = not isinstance(_usable(exact()), Recording)
        is_hopeful = self.follows_reads and isinstance(outcome, NeedsRewriting)
        return outcome if is_hopeful else _usable(exact())


def _follower(positions: frozenset[Position], follows_reads: bool) -> TorchFollower:
    # A job whose sizes and numbers never change does not load it.
    from xpcompile._torch.frontends.record.general.follower import TorchFollower

    return TorchFollower(positions, follows_reads=follows_reads)


def _calls_for_following(outcome: Recording | Obstacle, history: History) -> bool:
    return isinstance(outcome, Recording) and bool(
        outcome.float_read or history.has_read_other_numbers(outcome)
    )


def _usable(outcome: Recording | Obstacle) -> Recording | Obstacle:
    return outcome if isinstance(outcome, Obstacle) else outcome.float_read or outcome


class RecordedCalls(Calls):
    """Calls on tensors as ``when="auto"`` treats them. `explain` tries them this way too."""

    are_readable = False

    def record(self, args: Args, kwargs: Kwargs, meter: Meter, request: Request) -> Watched:
        watched = super().record(args, kwargs, meter, request)
        outcome = watched.outcome
        if isinstance(outcome, SideEffect):
            unsettled = UnsettledByUser(outcome.cause, outcome.advice, outcome.stack)
            return watched._replace(outcome=unsettled)
        if isinstance(outcome, Recording):
            for step in outcome.graph.block.all_steps():
                if is_operator(step.op) and step.op.namespace not in ("aten", "prims", "xpcompile"):
                    cause = f"it uses the operator {step.op}, which the worker does not know"
                    return watched._replace(outcome=NeedsFirst(cause))
        return watched
