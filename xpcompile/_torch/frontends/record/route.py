"""Decides when to record a call, and turns two recordings that agree into a plan."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace

from xpcompile._core import advice
from xpcompile._core.aliases import Args, Kwargs
from xpcompile._core.errors import Obstacle
from xpcompile._core.job import Job
from xpcompile._core.ledger import Summary, logger
from xpcompile._torch.executors.compilation import Unreadable
from xpcompile._torch.executors.options import TorchOptions
from xpcompile._torch.executors.session import session
from xpcompile._torch.frontends.record.family import Number, Pattern, outline
from xpcompile._torch.frontends.record.handover import RecordedGraph
from xpcompile._torch.frontends.record.obstacles import Passing, Unsettled
from xpcompile._torch.frontends.record.recording import Recording
from xpcompile._torch.runtime.plan import Plan, Serve

#: Per signature: recordings that wait for a second one, and plans for different paths and states.
_MAX_DRAFTS = 8
_MAX_PLANS = 8
#: A signature gets this many recordings in a row that come to nothing, and then only a few.
_PATIENCE = 24
_RETRY_EVERY = 256
#: After this many new signatures without a plan, a signature's first call is not recorded.
_MAX_UNREPEATED = 64


@dataclass
class History:
    """The recordings of one signature."""

    plans: list[Serve] = field(default_factory=list)
    drafts: list[Recording] = field(default_factory=list)
    #: The recordings behind the plans.
    confirmed: list[Recording] = field(default_factory=list)
    calls: int = 0
    #: Calls since a plan was last made.
    fruitless: int = 0
    #: Recordings that disagreed with another of the same path, or repeated a plan that failed.
    doubts: int = 0
    #: Whether the last call changed the state of a library.
    was_unsettled: bool = False
    has_served: bool = False


class RecordingRoute:
    def __init__(self, job: Job, options: TorchOptions) -> None:
        self.job, self.options = job, options
        #: Why Dynamo's route was not taken.
        self.why_recorded: Obstacle | None = None
        self._families: dict[Hashable, list[RecordedGraph]] = {}
        self._unrepeated = 0
        self._last: Recording | None = None

    def wants(self, history: History) -> bool:
        """Count a call, and say whether it is worth recording."""
        history.calls += 1
        history.fruitless += 1
        if history.calls == 1:
            self._unrepeated += 1
            if self._unrepeated == _MAX_UNREPEATED + 1:
                logger.info(
                    "%s runs plain: its sizes or numbers never repeat", self.job.ledger.name
                )
            return self._unrepeated <= _MAX_UNREPEATED
        # A plan takes two recordings, so they come in pairs.
        return history.fruitless <= _PATIENCE or history.fruitless % _RETRY_EVERY < 2

    def learn(
        self,
        history: History,
        outcome: Recording | Obstacle,
        args: Args,
        kwargs: Kwargs,
        after_failure: bool,
    ) -> Obstacle | None:
        """Take in what recording a call has given. Returns what rules out a plan, if anything.

        `after_failure` says that a graph has run for this call, and its flag was false.
        """
        is_again = history.was_unsettled and isinstance(outcome, Unsettled)
        history.was_unsettled = isinstance(outcome, Unsettled)
        self.job.ledger.obstacle = outcome if isinstance(outcome, Obstacle) else None
        if isinstance(outcome, Obstacle):
            # What only some data leads to is a failed guard, not a reason to give up.
            is_passing = after_failure or (isinstance(outcome, Passing) and not is_again)
            return None if is_passing else self._with_advice(outcome)
        try:
            with session():
                twin = _twin(history, outcome, args, kwargs)
                if twin is None:
                    return self._keep_draft(history, outcome, args, kwargs)
                self._confirm(history, twin, outcome, args, kwargs, after_failure)
        except Obstacle as obstacle:
            return None if after_failure and history.doubts < 2 else obstacle.detached()
        return None

    def _with_advice(self, obstacle: Obstacle) -> Obstacle:
        """An obstacle with no place of its own is probably what stopped Dynamo."""
        why = self.why_recorded
        if obstacle.stack or why is None:
            return obstacle
        return Obstacle(obstacle.cause, obstacle.advice, why.stack)

    def _keep_draft(
        self, history: History, recording: Recording, args: Args, kwargs: Kwargs
    ) -> Obstacle | None:
        history.drafts = [*history.drafts[1 - _MAX_DRAFTS :], recording]
        if history.plans or len(history.drafts) < _MAX_DRAFTS:
            return None
        before = history.drafts[-2]
        changed = before.guards.first_change(args, kwargs)
        history.drafts = []
        if changed is not None:
            return Obstacle(
                f"{changed} is different on every call", "Pass what changes as a tensor."
            )
        pairs = zip(recording.path, before.path, recording.reads, strict=False)
        stack = next((read for now, then, read in pairs if now != then), ())
        return Obstacle(
            "what Python reads from its arrays is different on every call",
            advice.for_control_flow(stack) or advice.KEEP_ARRAY,
            stack,
        )

    def _confirm(
        self,
        history: History,
        twin: Recording,
        recording: Recording,
        args: Args,
        kwargs: Kwargs,
        after_failure: bool,
    ) -> None:
        if any(twin is other for other in history.confirmed):
            # With no failure, another thread has just made that plan.
            history.doubts += after_failure and not history.has_served
            if history.doubts >= 2:
                history.plans = []
                raise Obstacle(
                    "its graph does not hold for the very data that it was recorded on",
                    "A loop's body probably calls code that branches on the data.",
                    recording.reads[-1] if recording.reads else (),
                )
            return
        if recording.torch_warned:
            raise Obstacle("torch warns about one of its operations on every call")
        structure, numbers = outline(recording)
        twin_structure, twin_numbers = outline(twin)
        history.drafts = [draft for draft in history.drafts if draft is not twin]
        if (structure, repr(numbers)) != (twin_structure, repr(twin_numbers)) or not _agree(
            twin, recording
        ):
            history.doubts += 1
            if history.doubts == 1:  # The first call may have filled a cache.
                history.drafts.append(recording)
                return
            raise self._with_advice(
                Obstacle(
                    "two calls with the same arguments computed with different constants",
                    "Random numbers, clocks and counters belong outside: pass in their values.",
                )
            )
        plan = self._plan(recording, structure, numbers, args, kwargs)
        self._last = recording
        history.plans = [recording.adapt(plan.function()), *history.plans[: _MAX_PLANS - 1]]
        history.confirmed = [recording, *history.confirmed[: _MAX_PLANS - 1]]
        history.fruitless = history.doubts = self._unrepeated = 0

    def _plan(
        self,
        recording: Recording,
        structure: Hashable,
        numbers: list[Number],
        args: Args,
        kwargs: Kwargs,
    ) -> Plan:
        family = self._families.setdefault(structure, [])
        for graph in family:
            if (plan := graph.plan(recording, numbers)) is not None:
                return plan
        ledger = self.job.ledger
        ledger.require_room()
        described, why = self.job.describe(args, kwargs), self._why_again(args, kwargs)
        options = replace(self.options, dynamic=False)  # The pattern says what is symbolic.

        def compiled(pattern: Pattern) -> RecordedGraph:
            return RecordedGraph(
                recording, pattern, options, lambda: ledger.compiling(described, why)
            )

        earlier = [] if self.options.dynamic is False else [x.pattern.numbers for x in family]
        pattern = Pattern.covering([*earlier, numbers])
        try:
            graph = compiled(pattern)
        except Unreadable:
            if not pattern.inputs:
                raise
            graph = compiled(Pattern(numbers, {}))  # Some operator cannot take a symbolic size.
        family.append(graph)
        plan = graph.plan(recording, numbers)
        if plan is None:
            raise Obstacle("its graph does not accept the sizes that it was compiled for")
        names = list(dict.fromkeys(call.name for call in recording.host_calls))
        text = f"{graph.compilation.text}\n\n{plan}".lstrip()
        operations = graph.compilation.operations
        ledger.graph = Summary(
            "recording", operations, _guarded(recording), names, text, self.why_recorded
        )
        return plan

    def _why_again(self, args: Args, kwargs: Kwargs) -> str:
        changed = self._last and self._last.guards.first_change(args, kwargs)
        return f"{changed} changed" if changed else "the data took another path"


def _twin(history: History, recording: Recording, args: Args, kwargs: Kwargs) -> Recording | None:
    """An earlier recording that started from the same state, and took the same path."""
    for other in (*history.confirmed, *history.drafts):
        if other.path == recording.path and other.guards.first_change(args, kwargs) is None:
            return other
    return None


def _guarded(recording: Recording) -> list[str]:
    reads = len(recording.path)
    counted = "1 value" if reads == 1 else f"{reads} values"
    return [*recording.labels, f"{counted} read from the data"] if reads else recording.labels


def _agree(a: Recording, b: Recording) -> bool:
    """Whether two recordings of one structure have the same constants."""
    return list(map(id, a.unguarded)) == list(map(id, b.unguarded)) and (
        a.inputs,
        a.result,
        a.host_calls,
    ) == (b.inputs, b.result, b.host_calls)
