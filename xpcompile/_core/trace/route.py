"""Decides when to record a call, and finds two recordings that agree."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from xpcompile._core.function import reasons
from xpcompile._core.function.job import Job
from xpcompile._core.function.reasons import Reason
from xpcompile._core.function.resolver import library_of
from xpcompile._core.runtime.link import Serve
from xpcompile._core.trace.failures import Passing, Unsettled
from xpcompile._core.trace.fitting import OPERATOR_SPECIALIZES, outline
from xpcompile._core.trace.trace import Trace
from xpcompile._core.util import advice
from xpcompile._core.util.aliases import Args, Kwargs
from xpcompile._core.util.errors import Failure, NeedsFirst

if TYPE_CHECKING:
    from xpcompile._core.ir.prologue import Specialization

#: The arguments that a recording has seen, on which its guards can be tried.
Call = tuple[Args, Kwargs]

#: Per signature: recordings that wait for a second one, and plans for different paths and states.
_MAX_DRAFTS = 8
MAX_PLANS = 8
_MAX_REFITS = 5
#: A signature gets this many recordings in a row that come to nothing, and then only a few.
_PATIENCE = 24
_RETRY_EVERY = 256
#: A signature is worth two recordings once it has come this often in all, or in a row.
_FREQUENT, _IN_A_ROW = 16, 3


@dataclass(eq=False, slots=True)
class Server:
    """What serves calls from one graph, and the seconds that this is thought to save on each."""

    serve: Serve
    gain: float
    #: The seconds that it takes, where a trial has timed it.
    cost: float = 0.0
    #: The name of the graph in the disk cache, if it is from there.
    name: str = ""


class Confirmed(NamedTuple):
    """A recording that a second one has borne out, with its `outline`."""

    trace: Trace
    structure: Hashable
    #: To say why it needs a graph: the call's arguments, and what else is new about it.
    arguments: Mapping[str, str]
    novelty: str


@dataclass
class History:
    """The recordings of one signature."""

    servers: list[Server] = field(default_factory=list)
    drafts: list[Trace] = field(default_factory=list)
    #: The recordings that have a graph, or are waiting for one.
    confirmed: list[Trace] = field(default_factory=list)
    #: Calls before the first that was recorded.
    skipped: int = 0
    #: Calls from then on that found no graph, since a recording was last confirmed.
    fruitless: int = 0
    #: Recordings that disagreed with another of the same path, or repeated a plan that failed.
    doubts: int = 0
    #: Graphs that were made because one for the same path did not accept some sizes.
    refits: int = 0
    #: Whether the last call changed the state of a library.
    was_unsettled: bool = False
    has_served: bool = False
    #: Whether a costly recording has ended in an exception, and no call has returned since.
    has_raised: bool = False
    #: Why the rewritten function is of no use here, and how often its result has been another.
    not_rewritten: Failure | None = None
    disagreements: int = 0
    #: Why recording is of no use although that is no obstacle, by the switches that were off then.
    excuses: dict[str, Reason] = field(default_factory=dict)

    def excuse(self, why: Reason) -> None:
        self.excuses[advice.switches_to_set()] = why

    def add(self, server: Server) -> None:
        if server not in self.servers:
            self.servers = [server, *self.servers[: MAX_PLANS - 1]]

    def clone(self, trace: Trace, call: Call) -> Trace | None:
        """An earlier recording that started from the same state, and took the same path."""
        alike = (x for x in (*self.confirmed, *self.drafts) if _course(x) == _course(trace))
        return next((x for x in alike if x.prologue.first_change(*call) is None), None)

    def has_read_other_numbers(self, trace: Trace) -> bool:
        """Whether it parts from an earlier recording at a number or size, not at a branch."""
        for other in (*self.confirmed, *self.drafts):
            pairs = zip(trace.path, other.path, strict=False)
            if next((a for a, b in pairs if a != b), "True") not in ("True", "False"):
                return True
        return False

    def conflict(self, trace: Trace) -> Specialization | None:
        """A number that the recording has pinned, and an earlier one to another value."""
        scripts = [x.dynamic.prologue for x in (*self.confirmed, *self.drafts) if x.dynamic]
        specializations = map(trace.dynamic.prologue.conflict, scripts) if trace.dynamic else ()
        return next(filter(None, specializations), None)

    def keep_draft(self, trace: Trace, call: Call) -> Failure | None:
        self.drafts = [*self.drafts[1 - _MAX_DRAFTS :], trace]
        if self.confirmed or len(self.drafts) < _MAX_DRAFTS:
            return None
        before, self.drafts = self.drafts[-2], []
        if (changed := before.prologue.first_change(*call)) is not None:
            cause = f"{changed} is different on every call"
            return Failure(
                cause, advice.ForCaller("Keep it fixed, or pass it as a tensor if it is a number.")
            )
        pairs = zip(trace.path, before.path, trace.reads, strict=False)
        stack = next((read for now, then, read in pairs if now != then), ())
        cause = "what Python reads from its arrays is different on every call"
        return Failure(cause, advice.for_control_flow(stack) or advice.KEEP_ARRAY, stack)

    def repeat(self, trace: Trace, after_failure: bool) -> None:
        """For a recording that has a plan. With no failure, another thread has just made that."""
        self.doubts += after_failure and not self.has_served
        if self.doubts >= 2:
            self.servers = []
            raise Failure(
                "its graph does not hold for the very data that it was recorded on",
                "A loop's body probably calls code that branches on the data.",
                trace.reads[-1] if trace.reads else (),
            )


class RecordingRoute:
    """`gambles` is how many signatures may be recorded at first sight before one of them pays."""

    def __init__(self, job: Job, gambles: int) -> None:
        self.job = job
        #: Why Dynamo's route was not taken.
        self.why_recorded: Failure | None = None
        self._gambles = self._max_gambles = gambles
        #: The signature of the last call that found no graph, and how often in a row it has come.
        self._streak: tuple[History | None, int] = None, 0
        self._last: Trace | None = None

    def objection(self, history: History) -> Reason | None:
        """Count a call that has found no graph, and say why it is not worth recording, if so."""
        if history.excuses and (excuse := history.excuses.get(advice.switches_to_set())):
            return excuse
        if not history.fruitless and not history.confirmed:
            history.skipped += 1
            count = self._streak[1] + 1 if self._streak[0] is history else 1
            self._streak = history, count
            if history.skipped < _FREQUENT and count < _IN_A_ROW:
                if not self._gambles:
                    return reasons.UNREPEATED
                self._gambles -= 1
        history.fruitless += 1
        # A plan takes two recordings, so they come in pairs.
        is_due = history.fruitless <= _PATIENCE or history.fruitless % _RETRY_EVERY < 2
        return None if is_due else reasons.GUARDS_FAIL

    def note_served(self, history: History) -> None:
        if not history.has_served:
            history.has_served = True
            self._gambles = min(self._gambles + 1, self._max_gambles)

    def learn(
        self, history: History, outcome: Trace | Failure, call: Call, after_failure: bool
    ) -> Confirmed | None:
        """Take in what recording a call has given. Raises an `Failure` that rules out a plan.

        `after_failure` says that a graph has run for this call, and its flag was false.
        """
        is_again = history.was_unsettled and isinstance(outcome, Unsettled)
        history.was_unsettled = isinstance(outcome, Unsettled)
        self.job.stats.failure = outcome if isinstance(outcome, Failure) else None
        if isinstance(outcome, Failure):
            if isinstance(outcome, Passing) and not is_again:
                return None
            raise self._with_advice(outcome)
        clone = history.clone(outcome, call)
        if clone is None:
            if failure := history.keep_draft(outcome, call):
                # Dynamo guards only what is read, and a recording all that can be reached.
                is_for_dynamo = library_of(self.job.xp) == "torch" and not failure.stack
                raise NeedsFirst(failure.cause, failure.advice) if is_for_dynamo else failure
        elif clone in history.confirmed and (after_failure or outcome.dynamic is None):
            history.repeat(outcome, after_failure)
        else:
            return self._confirm(history, clone, outcome, call)
        return None

    def accept(self, history: History, trace: Trace) -> None:
        """For a confirmed recording that has a graph now, or is going to."""
        self._last = trace
        history.confirmed = [trace, *history.confirmed[: MAX_PLANS - 1]]
        history.fruitless = history.doubts = 0

    def _with_advice(self, failure: Failure) -> Failure:
        """An obstacle with no place of its own is probably what stopped Dynamo."""
        why = self.why_recorded
        if failure.stack or why is None:
            return failure.detached()
        return Failure(failure.cause, failure.advice, why.stack)

    def _confirm(
        self, history: History, clone: Trace, trace: Trace, call: Call
    ) -> Confirmed | None:
        if trace.torch_warned:
            raise Failure("torch warns about one of its operations on every call")
        # Otherwise the twin has a graph, but some operator in that has branched on a size.
        if clone in history.drafts:
            history.drafts.remove(clone)
        elif (refits := history.refits + 1) > _MAX_REFITS:
            raise Failure(OPERATOR_SPECIALIZES)
        else:
            history.refits = refits
        structure = outline(trace)
        if _essence(clone, outline(clone)) != _essence(trace, structure):
            history.doubts += 1
            if history.doubts == 1:  # The first call may have filled a cache.
                history.drafts.append(trace)
                return None
            cause = "two calls with the same arguments computed with different constants"
            remedy = "Random numbers, clocks and counters belong outside: pass in their values."
            raise self._with_advice(Failure(cause, remedy))
        changed = self._last and self._last.prologue.first_change(*call)
        is_retry = self._last is None or self._last.path == trace.path
        otherwise = "an earlier graph was of no use" if is_retry else "the data took another path"
        novelty = f"{changed} changed" if changed else otherwise
        return Confirmed(trace, structure, self.job.describe(*call), novelty)


def _course(trace: Trace) -> object:
    """What has decided the way that a call took through the function."""
    return trace.path, trace.dynamic and trace.dynamic.prologue.key()


def _essence(trace: Trace, structure: Hashable) -> object:
    """What two recordings of the same call must agree in."""
    older = list(map(id, trace.unguarded))
    return structure, older, trace.inputs, trace.epilogue, trace.host_calls
