"""Decides which calls are worth tracing, and finds two traces that agree.

One trace cannot show that a library has no hidden state, such as a counter or a clock. So a graph
serves only once a second call, with the same state and the same path, has given the same trace.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from xpcompile._core.dispatch.config import Config
from xpcompile._core.function import reasons
from xpcompile._core.function.reasons import Reason
from xpcompile._core.trace.trace import Trace
from xpcompile._core.util import advice
from xpcompile._core.util.aliases import Args, Kwargs
from xpcompile._core.util.errors import Failure, Hint
from xpcompile._core.util.origin import Location

#: An entry keeps this many traces that wait for a second one, and this many paths through the data.
_MAX_UNCONFIRMED = MAX_PATHS = 8
#: How many graphs a path may need for sizes on which some operator branches.
_MAX_REFITS = 5
#: An entry gets this many traces in a row that lead to no graph, and then a pair per so many calls.
_PATIENCE, _RETRY_EVERY = 24, 256
#: A signature is worth two traces once it has come this often in all, or in a row.
_FREQUENT, _IN_A_ROW = 16, 3


@dataclass(eq=False)
class History:
    """The traces of one entry."""

    unconfirmed: list[Trace] = field(default_factory=list)
    #: The traces that have a graph, or are waiting for one.
    confirmed: list[Trace] = field(default_factory=list)
    #: The number of calls before the first that was traced.
    skipped: int = 0
    #: The number of later calls that have found no graph, since a trace was last confirmed.
    fruitless: int = 0
    #: How many traces disagreed with another of their path, or had a graph that failed on them.
    doubts: int = 0
    #: How many graphs were made because one for the same path did not accept some sizes.
    refits: int = 0
    has_served: bool = False
    #: Whether a costly trace has ended in an exception, and no call has returned since.
    has_raised: bool = False

    def require_general_enough(self, trace: Trace, config: Config) -> None:
        """Raise a `Failure` if earlier traces show that every call would need its own graph."""
        earlier = *self.confirmed, *self.unconfirmed
        if config.reads is None and not config.loops:
            for path in (x.notes.path for x in earlier):
                pairs = zip(trace.notes.path, path, strict=False)
                # A branch has only two outcomes, but a number or a size may have any.
                if next((a for a, b in pairs if a != b), "True") not in ("True", "False"):
                    cause = "it reads a number or a size that depends on the data"
                    raise Failure(cause, hint=Hint.READS_DATA)
        if trace.dynamic and config.dynamic:
            for other in (x.dynamic.prologue for x in earlier if x.dynamic):
                if conflict := trace.dynamic.prologue.conflict(other):
                    raise conflict.failure()

    def confirms(self, trace: Trace, args: Args, kwargs: Kwargs, *, has_failed: bool) -> bool:
        """Add a call's trace, and return whether it agrees with an earlier one and needs a graph.

        `has_failed` says that a graph has run for the call, and its flag was false. Raises a
        `Failure` if traces are not going to agree.
        """
        alike = (
            x for x in (*self.confirmed, *self.unconfirmed) if _path_key(x) == _path_key(trace)
        )
        earlier = next((x for x in alike if x.prologue.first_change(args, kwargs) is None), None)
        if earlier is None:
            self._keep(trace, args, kwargs)
            return False
        if earlier in self.confirmed and trace.notes.is_cut_short:
            # Its graph has not served this call, whose true values may take another path.
            raise Failure("its path has been guessed wrong").blaming(cut_short=True)
        if earlier in self.confirmed and (has_failed or trace.dynamic is None):
            self._repeat(trace, has_failed=has_failed)
            return False
        if trace.notes.torch_warned:
            raise _unstable("torch warns about one of its operations on every call")
        if earlier in self.unconfirmed:
            self.unconfirmed.remove(earlier)
        elif self.refits < _MAX_REFITS:  # It has a graph, in which an operator branches on a size.
            self.refits += 1
        else:
            raise Failure("its operators take another course for almost every size")
        if _agreement_key(earlier) == _agreement_key(trace):
            return True
        self.doubts += 1
        if self.doubts > 1:  # The first call may have filled a cache.
            cause = "two calls with the same arguments computed with different constants"
            remedy = "Random numbers, clocks and counters belong outside: pass in their values."
            raise _unstable(cause, remedy)
        self.unconfirmed.append(trace)
        return False

    def accept(self, trace: Trace) -> None:
        """Note a confirmed trace that has a graph now, or is going to."""
        self.confirmed = [trace, *self.confirmed[: MAX_PATHS - 1]]
        self.fruitless = self.doubts = 0

    def _keep(self, trace: Trace, args: Args, kwargs: Kwargs) -> None:
        """Keep a trace that is like no other. Raise a `Failure` if there have been too many."""
        self.unconfirmed = [*self.unconfirmed[1 - _MAX_UNCONFIRMED :], trace]
        if self.confirmed or len(self.unconfirmed) < _MAX_UNCONFIRMED:
            return
        before, self.unconfirmed = self.unconfirmed[-2], []
        if (changed := before.prologue.first_change(args, kwargs)) is not None:
            remedy = advice.ForCaller("Keep it fixed, or pass it as an array if it is a number.")
            # Dynamo guards only what is read, and the tracer all that can be reached.
            raise Failure(f"{changed} is different on every call", remedy, hint=Hint.NEEDS_WAITING)
        pairs = zip(trace.notes.path, before.notes.path, trace.notes.reads, strict=False)
        stack = next((read for now, then, read in pairs if now != then), ())
        cause = "what Python reads from its arrays is different on every call"
        raise _unstable(cause, advice.for_control_flow(stack) or advice.KEEP_ARRAY, stack)

    def _repeat(self, trace: Trace, *, has_failed: bool) -> None:
        """Handle a trace that has a graph: either that has failed, or another thread made it."""
        self.doubts += has_failed and not self.has_served
        if self.doubts >= 2:
            raise _unstable(
                "its graph does not hold for the very data that it was traced on",
                "A loop's body probably calls code that branches on the data.",
                trace.notes.reads[-1] if trace.notes.reads else (),
            )


def _unstable(cause: str, remedy: str = "", stack: Sequence[Location] = ()) -> Failure:
    return Failure(cause, remedy, stack, Hint.UNSTABLE)


def _path_key(trace: Trace) -> object:
    """Return a value that is equal for the traces that took the same path through the function."""
    return trace.notes.path, trace.dynamic and trace.dynamic.prologue.key()


def _agreement_key(trace: Trace) -> object:
    """Return what two traces of the same call must agree in."""
    notes, older = trace.notes, list(map(id, trace.notes.unguarded))
    return trace.structure, older, notes.inputs, trace.epilogue, notes.host_calls


class Admission:
    """Keeps a function whose signatures never repeat from being traced on every call."""

    def __init__(self) -> None:
        #: How many signatures have been traced at first sight, and have not been served since.
        self._unpaid = 0
        #: The history of the last call that found no graph, and how often in a row it has come.
        self._streak: tuple[History | None, int] = None, 0

    def why_not(self, history: History, max_unpaid: int) -> Reason | None:
        """Count a call that has found no graph, and return why it is not to be traced, if so."""
        if not history.fruitless and not history.confirmed:
            history.skipped += 1
            count = self._streak[1] + 1 if self._streak[0] is history else 1
            self._streak = history, count
            if history.skipped < _FREQUENT and count < _IN_A_ROW:
                if self._unpaid >= max_unpaid:
                    return reasons.UNREPEATED
                self._unpaid += 1
        history.fruitless += 1
        # A graph takes two traces, so they come in pairs.
        is_due = history.fruitless <= _PATIENCE or history.fruitless % _RETRY_EVERY < 2
        return None if is_due else reasons.GUARDS_FAIL

    def note_served(self, history: History) -> None:
        """Note that an entry has been served, which lets one more be traced at first sight."""
        if not history.has_served:
            history.has_served, self._unpaid = True, max(self._unpaid - 1, 0)
