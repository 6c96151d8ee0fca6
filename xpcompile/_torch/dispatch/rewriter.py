"""Decides when a call is recorded from its rewritten form, in which Python's loops are loops."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from xpcompile._control.rewriting.prospects import MANY_OPERATIONS, may_call_back, may_loop
from xpcompile._core.errors import NeedsFirst, NeedsRewriting, Obstacle, OutOfTime
from xpcompile._core.job import Job
from xpcompile._core.ownership import users_function
from xpcompile._numbers.variation import Position
from xpcompile._torch.frontends.record.obstacles import Disagrees, Passing
from xpcompile._torch.frontends.record.recording import Recording
from xpcompile._torch.frontends.record.route import History
from xpcompile._torch.ir.primitives import while_loop

if TYPE_CHECKING:
    from xpcompile._torch.frontends.record.general.follower import TorchFollower

#: Records a call once more, for any value of what the follower follows, or else just as it is.
Rehearse = Callable[["TorchFollower | None"], Recording | Obstacle]
#: Rounding can give a rehearsal one step more than the real call, so it may differ this often.
_MAX_DISAGREEMENTS = 2


@dataclass
class Request:
    """Asks for a recording that leaves open the sizes and numbers at `positions`."""

    positions: frozenset[Position]
    #: The earlier recordings of that kind.
    history: History
    #: Why some of them cannot be left open after all, and which.
    refusal: tuple[Obstacle, frozenset[Position]] | None = None
    #: What the real call has changed, as for `Terms`.
    volatile: Sequence[tuple[str, bool]] = ()
    #: Whether a graph has to pass a trial before it serves, and recording has a budget.
    has_trial: bool = False
    #: Why the rewritten form has failed for this call.
    failure: Obstacle | None = None


class Rewriter:
    def __init__(self, job: Job) -> None:
        self._fn = users_function(job.parameters.fn)
        self._has_spares = job.options.torch.get("dynamic") is not False
        self._ledger, self._has_worked = job.ledger, False
        #: Whether a rehearsal has failed that had cut a long loop short.
        self._needs_result = False

    @functools.cached_property
    def _may_loop(self) -> bool:
        return may_loop(self._fn)

    @functools.cached_property
    def may_call_back(self) -> bool:
        return may_call_back(self._fn)

    def goes_first(self, request: Request) -> bool:
        """Whether to leave the real call unwatched. Watching a loop could use up a budget."""
        is_likely = self._has_worked or (request.has_trial and self._may_loop)
        return is_likely and request.history.not_rewritten is None

    def improve(
        self, as_written: Recording | Obstacle | None, rehearse: Rehearse, request: Request
    ) -> Recording | Obstacle:
        """`as_written`, which is ``None`` if the real call was not watched, or something better."""
        if as_written is not None and not self._is_called_for(as_written, request):
            return as_written.as_final() if type(as_written) is NeedsRewriting else as_written
        outcome = request.history.not_rewritten or self._most_general(rehearse, request)
        if isinstance(as_written, Recording) and _loses_identity(outcome):
            outcome = Obstacle("it may return one of its arguments")
        if isinstance(outcome, Recording):
            self._has_worked = True
            return outcome
        request.failure = outcome
        return as_written if isinstance(as_written, (Recording, NeedsFirst)) else outcome

    def conclude(
        self, outcome: Recording | Obstacle, request: Request, *, was_watched: bool
    ) -> Recording | Obstacle:
        """For the last outcome of a call."""
        failure, passing = request.failure, (Passing, OutOfTime)
        is_rewritten = isinstance(outcome, Recording) and outcome.is_rewritten
        if (
            failure is None
            or is_rewritten
            or any(isinstance(x, passing) for x in (failure, outcome))
        ):
            return outcome
        request.history.not_rewritten = self._ledger.not_rewritten = failure
        if was_watched or isinstance(outcome, Recording):
            return outcome
        return Passing(outcome.cause, outcome.advice, outcome.stack)  # It may do as it is written.

    def _is_called_for(self, outcome: Recording | Obstacle, request: Request) -> bool:
        if self._fn is None:
            return False
        if isinstance(outcome, Obstacle):
            is_read = type(outcome) is NeedsFirst and self._may_loop  # Of a float, say.
            return is_read or isinstance(outcome, NeedsRewriting)
        has_numbers = any(axis is None for _, axis in request.positions)
        is_pinned = (
            has_numbers or request.refusal or (outcome.general and outcome.general.script.pins)
        )
        is_large = outcome.graph.operations() > MANY_OPERATIONS
        return outcome.user_branches or (bool(is_pinned or is_large) and self._may_loop)

    def _most_general(self, rehearse: Rehearse, request: Request) -> Recording | Obstacle:
        """For the request and all other numbers, else for this call alone."""
        positions, history = request.positions, request.history
        outcome = self._attempt(rehearse, request, positions, has_spares=self._has_spares)
        if isinstance(outcome, Recording):
            pin = history.conflict(outcome) if positions else None
            request.refusal = pin and (pin.obstacle(), pin.origins)
            if pin is None:
                return outcome
        elif type(outcome) is not Obstacle or not (positions or self._has_spares):
            return outcome
        exact = self._attempt(rehearse, request, frozenset(), has_spares=False)
        if positions and isinstance(outcome, Obstacle) and isinstance(exact, Recording):
            request.refusal = outcome, positions
        return exact

    def _attempt(
        self, rehearse: Rehearse, request: Request, positions: frozenset[Position], has_spares: bool
    ) -> Recording | Obstacle:
        # The rewriter takes as long to import as a recording does, and most functions need none.
        from xpcompile._control.rewriting.attempts import with_retries
        from xpcompile._control.rewriting.frames import Unrolling
        from xpcompile._torch.frontends.record.general.follower import TorchFollower
        from xpcompile._torch.frontends.record.terms import Terms

        def once(unrolling: Unrolling) -> Recording:
            has_trial, history = request.has_trial and not self._needs_result, request.history
            terms = Terms(unrolling, request.volatile, has_trial=has_trial)
            outcome = rehearse(
                TorchFollower(positions, follows_reads=True, has_spares=has_spares, terms=terms)
            )
            if not terms.has_result and not isinstance(outcome, (Recording, OutOfTime)):
                self._needs_result = True
                return once(unrolling)
            if isinstance(outcome, Recording):
                if outcome.float_read is None:
                    return outcome
                outcome = outcome.float_read
            if isinstance(outcome, Disagrees) and history.disagreements < _MAX_DISAGREEMENTS:
                history.disagreements += 1
                raise Passing(outcome.cause, outcome.advice, outcome.stack)
            raise outcome if isinstance(outcome, (Passing, OutOfTime)) else outcome.as_final()

        assert self._fn is not None
        try:
            return with_retries(self._fn, once)
        except Obstacle as obstacle:
            return obstacle.detached()


def _loses_identity(outcome: Recording | Obstacle) -> bool:
    """Whether it cannot return an argument, where a graph for each path could."""
    if isinstance(outcome, Obstacle) or not outcome.may_return_input:
        return False
    return all(step.op is not while_loop for step in outcome.graph.block.all_steps())
