"""Decides when a call is recorded from its rewritten form, in which Python's loops are loops."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from xpcompile._core.dispatch.variation import Position
from xpcompile._core.function.job import Job
from xpcompile._core.ir.primitives import while_loop
from xpcompile._core.trace.failures import Disagrees, Passing
from xpcompile._core.trace.route import History
from xpcompile._core.trace.trace import Trace
from xpcompile._core.util.errors import Failure, NeedsFirst, NeedsRewriting, OutOfTime
from xpcompile._core.util.ownership import users_function
from xpcompile._ext.loops.prospects import MANY_OPERATIONS, may_call_back, may_loop

if TYPE_CHECKING:
    from xpcompile._ext.dynamic.tensors.symbolic import TorchSymbolicTracer

#: Records a call once more, for any value of what the follower follows, or else just as it is.
Rehearse = Callable[["TorchSymbolicTracer | None"], Trace | Failure]
#: Rounding can give a rehearsal one step more than the real call, so it may differ this often.
_MAX_DISAGREEMENTS = 2


@dataclass
class Request:
    """Asks for a recording that leaves open the sizes and numbers at `positions`."""

    positions: frozenset[Position]
    #: The earlier recordings of that kind.
    history: History
    #: Why some of them cannot be left open after all, and which.
    refusal: tuple[Failure, frozenset[Position]] | None = None
    #: What the real call has changed, as for `Terms`.
    volatile: Sequence[tuple[str, bool]] = ()
    #: Whether a graph has to pass a trial before it serves, and recording has a budget.
    has_trial: bool = False
    #: Why the rewritten form has failed for this call.
    failed_run: Failure | None = None


class Rewriter:
    def __init__(self, job: Job) -> None:
        self._fn = users_function(job.parameters.fn)
        self._all_numbers = job.options.torch.get("dynamic") is not False
        self._stats, self._has_worked = job.stats, False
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
        self, as_written: Trace | Failure | None, rehearse: Rehearse, request: Request
    ) -> Trace | Failure:
        """`as_written`, which is ``None`` if the real call was not watched, or something better."""
        if as_written is not None and not self._is_called_for(as_written, request):
            return as_written.as_final() if type(as_written) is NeedsRewriting else as_written
        outcome = request.history.not_rewritten or self._most_general(rehearse, request)
        if isinstance(as_written, Trace) and _loses_identity(outcome):
            outcome = Failure("it may return one of its arguments")
        if isinstance(outcome, Trace):
            self._has_worked = True
            return outcome
        request.failed_run = outcome
        return as_written if isinstance(as_written, (Trace, NeedsFirst)) else outcome

    def conclude(
        self, outcome: Trace | Failure, request: Request, *, was_watched: bool
    ) -> Trace | Failure:
        """For the last outcome of a call."""
        failed_run, passing = request.failed_run, (Passing, OutOfTime)
        is_rewritten = isinstance(outcome, Trace) and outcome.is_rewritten
        if (
            failed_run is None
            or is_rewritten
            or any(isinstance(x, passing) for x in (failed_run, outcome))
        ):
            return outcome
        request.history.not_rewritten = self._stats.not_rewritten = failed_run
        if was_watched or isinstance(outcome, Trace):
            return outcome
        return Passing(outcome.cause, outcome.advice, outcome.stack)  # It may do as it is written.

    def _is_called_for(self, outcome: Trace | Failure, request: Request) -> bool:
        if self._fn is None:
            return False
        if isinstance(outcome, Failure):
            is_read = type(outcome) is NeedsFirst and self._may_loop  # Of a float, say.
            return is_read or isinstance(outcome, NeedsRewriting)
        has_numbers = any(axis is None for _, axis in request.positions)
        is_pinned = (
            has_numbers
            or request.refusal
            or (outcome.dynamic and outcome.dynamic.prologue.specializations)
        )
        is_large = outcome.graph.operations() > MANY_OPERATIONS
        return outcome.user_branches or (bool(is_pinned or is_large) and self._may_loop)

    def _most_general(self, rehearse: Rehearse, request: Request) -> Trace | Failure:
        """For the request and all other numbers, else for this call alone."""
        positions, history = request.positions, request.history
        outcome = self._attempt(rehearse, request, positions, all_numbers=self._all_numbers)
        if isinstance(outcome, Trace):
            specialize = history.conflict(outcome) if positions else None
            request.refusal = specialize and (specialize.failure(), specialize.origins)
            if specialize is None:
                return outcome
        elif type(outcome) is not Failure or not (positions or self._all_numbers):
            return outcome
        exact = self._attempt(rehearse, request, frozenset(), all_numbers=False)
        if positions and isinstance(outcome, Failure) and isinstance(exact, Trace):
            request.refusal = outcome, positions
        return exact

    def _attempt(
        self,
        rehearse: Rehearse,
        request: Request,
        positions: frozenset[Position],
        all_numbers: bool,
    ) -> Trace | Failure:
        # The rewriter takes as long to import as a recording does, and most functions need none.
        from xpcompile._core.trace.terms import Terms
        from xpcompile._ext.dynamic.tensors.symbolic import TorchSymbolicTracer
        from xpcompile._ext.loops.attempts import with_retries
        from xpcompile._ext.loops.frames import Unrolling

        def once(unrolling: Unrolling) -> Trace:
            has_trial, history = request.has_trial and not self._needs_result, request.history
            terms = Terms(unrolling, request.volatile, has_trial=has_trial)
            outcome = rehearse(
                TorchSymbolicTracer(
                    positions, dynamic_reads=True, all_numbers=all_numbers, terms=terms
                )
            )
            if not terms.has_result and not isinstance(outcome, (Trace, OutOfTime)):
                self._needs_result = True
                return once(unrolling)
            if isinstance(outcome, Trace):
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
        except Failure as failure:
            return failure.detached()


def _loses_identity(outcome: Trace | Failure) -> bool:
    """Whether it cannot return an argument, where a graph for each path could."""
    if isinstance(outcome, Failure) or not outcome.may_return_input:
        return False
    return all(node.op is not while_loop for node in outcome.graph.block.all_nodes())
