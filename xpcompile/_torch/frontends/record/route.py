"""Decides when to record a call, and turns two recordings that agree into a plan."""

import functools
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
from xpcompile._torch.frontends.record.family import Number, Pattern, RecordedGraph, outline
from xpcompile._torch.frontends.record.obstacles import Passing, Unsettled
from xpcompile._torch.frontends.record.recording import Recording
from xpcompile._torch.runtime.plan import Plan, Serve

Call = tuple[Args, Kwargs]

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

    def twin(self, recording: Recording, call: Call) -> Recording | None:
        """An earlier recording that started from the same state, and took the same path."""
        alike = (x for x in (*self.confirmed, *self.drafts) if x.path == recording.path)
        return next((x for x in alike if x.guards.first_change(*call) is None), None)

    def keep_draft(self, recording: Recording, call: Call) -> Obstacle | None:
        self.drafts = [*self.drafts[1 - _MAX_DRAFTS :], recording]
        if self.plans or len(self.drafts) < _MAX_DRAFTS:
            return None
        before, self.drafts = self.drafts[-2], []
        if (changed := before.guards.first_change(*call)) is not None:
            cause = f"{changed} is different on every call"
            return Obstacle(cause, "Pass what changes as a tensor.")
        pairs = zip(recording.path, before.path, recording.reads, strict=False)
        stack = next((read for now, then, read in pairs if now != then), ())
        cause = "what Python reads from its arrays is different on every call"
        return Obstacle(cause, advice.for_control_flow(stack) or advice.KEEP_ARRAY, stack)

    def repeat(self, recording: Recording, after_failure: bool) -> None:
        """For a recording that has a plan. With no failure, another thread has just made that."""
        self.doubts += after_failure and not self.has_served
        if self.doubts >= 2:
            self.plans = []
            raise Obstacle(
                "its graph does not hold for the very data that it was recorded on",
                "A loop's body probably calls code that branches on the data.",
                recording.reads[-1] if recording.reads else (),
            )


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
                name = self.job.ledger.name
                logger.info("%s runs plain: its sizes or numbers never repeat", name)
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
        call = args, kwargs
        try:
            with session():
                twin = history.twin(outcome, call)
                if twin is None:
                    return history.keep_draft(outcome, call)
                if twin in history.confirmed:
                    history.repeat(outcome, after_failure)
                else:
                    self._confirm(history, twin, outcome, call)
        except Obstacle as obstacle:
            return None if after_failure and history.doubts < 2 else obstacle.detached()
        return None

    def _with_advice(self, obstacle: Obstacle) -> Obstacle:
        """An obstacle with no place of its own is probably what stopped Dynamo."""
        why = self.why_recorded
        if obstacle.stack or why is None:
            return obstacle
        return Obstacle(obstacle.cause, obstacle.advice, why.stack)

    def _confirm(self, history: History, twin: Recording, recording: Recording, call: Call) -> None:
        if recording.torch_warned:
            raise Obstacle("torch warns about one of its operations on every call")
        history.drafts.remove(twin)
        structure, numbers = outline(recording)
        if _essence(twin, *outline(twin)) != _essence(recording, structure, numbers):
            history.doubts += 1
            if history.doubts == 1:  # The first call may have filled a cache.
                history.drafts.append(recording)
                return
            cause = "two calls with the same arguments computed with different constants"
            remedy = "Random numbers, clocks and counters belong outside: pass in their values."
            raise self._with_advice(Obstacle(cause, remedy))
        plan = self._plan(recording, self._families.setdefault(structure, []), numbers, call)
        self._last = recording
        history.plans = [recording.adapt(plan.function()), *history.plans[: _MAX_PLANS - 1]]
        history.confirmed = [recording, *history.confirmed[: _MAX_PLANS - 1]]
        history.fruitless = history.doubts = self._unrepeated = 0

    def _plan(
        self, recording: Recording, family: list[RecordedGraph], numbers: list[Number], call: Call
    ) -> Plan:
        for graph in family:
            if (plan := graph.plan(recording, numbers)) is not None:
                return plan
        ledger = self.job.ledger
        ledger.require_room()
        changed = self._last and self._last.guards.first_change(*call)
        why = f"{changed} changed" if changed else "the data took another path"
        account = functools.partial(ledger.compiling, self.job.describe(*call), why)
        options = replace(self.options, dynamic=False)  # The pattern says what is symbolic.
        earlier = [] if self.options.dynamic is False else [x.pattern.numbers for x in family]
        pattern = Pattern.covering([*earlier, numbers])
        try:
            graph = RecordedGraph(recording, pattern, options, account)
        except Unreadable:  # Some operator may not take a symbolic size.
            if not pattern.inputs:
                raise
            graph = RecordedGraph(recording, Pattern(numbers, {}), options, account)
        family.append(graph)
        plan = graph.plan(recording, numbers)
        if plan is None:
            raise Obstacle("its graph does not accept the sizes that it was compiled for")
        names = list(dict.fromkeys(x.name for x in recording.host_calls))
        text = f"{graph.compilation.text}\n\n{plan}".lstrip()
        guarded, operations = list(recording.labels), graph.compilation.operations
        if reads := len(recording.path):
            guarded.append(f"{reads} {'value' if reads == 1 else 'values'} read from the data")
        ledger.graph = Summary("recording", operations, guarded, names, text, self.why_recorded)
        return plan


def _essence(recording: Recording, structure: Hashable, numbers: list[Number]) -> object:
    """What two recordings of the same call must agree in."""
    older = list(map(id, recording.unguarded))
    return structure, repr(numbers), older, recording.inputs, recording.result, recording.host_calls
