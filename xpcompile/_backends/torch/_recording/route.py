"""Decides when to record a call, and turns two recordings that agree into a plan."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import torch

from .... import _advice
from ...._errors import Obstacle, summary
from ...._events import Graph, logger
from ...._typing import Args, Kwargs
from ...base import Job
from .. import _program
from .._host import run_with
from .._ir import all_steps
from .._lowering import Lowered
from .._memory import Program
from .._plan import Plan
from .._session import session
from .family import Family, outline
from .recorder import Passing
from .recording import Recording, record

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

    plans: list[Plan] = field(default_factory=list)
    drafts: list[Recording] = field(default_factory=list)
    #: The recordings behind the plans.
    confirmed: list[Recording] = field(default_factory=list)
    calls: int = 0
    recordings: int = 0
    #: Calls since a plan was last made.
    fruitless: int = 0
    #: Recordings that disagreed with another of the same path, or repeated a plan that failed.
    doubts: int = 0
    has_served: bool = False


class RecordingRoute:
    def __init__(self, job: Job) -> None:
        self.job = job
        #: Why Dynamo's route was not taken.
        self.detour: Obstacle | None = None
        self._families: dict[Hashable, Family] = {}
        self._unrepeated = 0
        self._last: Recording | None = None

    def run(
        self, history: History, args: Args, kwargs: Kwargs, after_failure: bool
    ) -> tuple[Any, Obstacle | None]:
        """The result of a call that no plan has served, and what rules out a plan, if anything.

        `after_failure` says that a graph has run for this call, and its flag was false.
        """
        if not self.wants(history):
            return self.job.plain(args, kwargs), None
        self.job.ledger.obstacle = None
        result, outcome = record(self.job, args, kwargs)
        return result, self.learn(history, outcome, args, kwargs, after_failure)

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
        history.recordings += 1
        if isinstance(outcome, Obstacle):
            # What only some data leads to is a failed guard, not a reason to give up.
            is_passing = after_failure or isinstance(outcome, Passing)
            self.job.ledger.obstacle = outcome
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
        detour = self.detour
        if obstacle.stack or detour is None:
            return obstacle
        return Obstacle(obstacle.cause, obstacle.advice, detour.stack)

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
            _advice.for_control_flow(stack) or _advice.KEEP_ARRAY,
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
        if structure != twin_structure and not history.doubts:
            history.doubts += 1  # The first call may have filled a cache.
            history.drafts.append(recording)
            return
        if (structure, repr(numbers)) != (twin_structure, repr(twin_numbers)) or not _agree(
            twin, recording
        ):
            raise self._with_advice(
                Obstacle(
                    "two calls with the same arguments computed with different constants",
                    "Random numbers, clocks and counters belong outside: pass in their values.",
                )
            )
        plan = self._plan(recording, structure, numbers, args, kwargs)
        history.plans = [plan, *history.plans[: _MAX_PLANS - 1]]
        history.confirmed = [recording, *history.confirmed[: _MAX_PLANS - 1]]
        history.fruitless = history.doubts = self._unrepeated = 0

    def _plan(
        self,
        recording: Recording,
        structure: Hashable,
        numbers: list[Any],
        args: Args,
        kwargs: Kwargs,
    ) -> Plan:
        job, options = self.job, self.job.options.torch
        family = self._families.get(structure) or Family()

        def build(graph: Lowered) -> Program:
            account = job.ledger.compiling(
                job.describe(args, kwargs), self._why_again(args, kwargs)
            )
            program = _program.build(graph, options, account)
            operations = sum(1 for _ in all_steps(graph.block))
            names = list(dict.fromkeys(call.name for call in recording.host_calls))
            job.ledger.graph = Graph(
                "recording", operations, _guarded(recording), names, self.detour
            )
            return program

        if family.find(numbers) is None:
            job.ledger.require_room()
            try:
                family.add(
                    recording,
                    numbers,
                    build,
                    repair=_program.needs_repairs(options),
                    dynamic=options.get("dynamic") is not False,
                )
            except Obstacle:
                raise
            except Exception as error:
                raise Obstacle(f"its recording cannot be compiled ({summary(error)})") from error
            self._families[structure] = family
        found = family.find(numbers)
        if found is None:
            raise Obstacle("its graph does not accept the sizes that it was compiled for")
        self._last = recording
        return _assemble(recording, *found)

    def _why_again(self, args: Args, kwargs: Kwargs) -> str:
        changed = self._last and self._last.guards.first_change(args, kwargs)
        return f"{changed} changed" if changed else "the data took another path"


def _twin(history: History, recording: Recording, args: Args, kwargs: Kwargs) -> Recording | None:
    """An earlier recording that started from the same state, and took the same path."""
    for other in (*history.confirmed, *history.drafts):
        if other.path == recording.path and other.guards.hold(args, kwargs) is True:
            return other
    return None


def _guarded(recording: Recording) -> list[str]:
    reads = len(recording.path)
    return [
        *recording.guards.labels,
        *[f"{reads} value{'s' * (reads > 1)} read from the data"] * bool(reads),
    ]


def _agree(a: Recording, b: Recording) -> bool:
    """Whether two recordings of one structure have the same constants."""

    def same(x: Any, y: Any) -> bool:
        if isinstance(x, str) or isinstance(y, str):
            return isinstance(x, str) == isinstance(y, str) and x == y
        return x is y or bool(((x == y) | (x != x) & (y != y)).all())

    return (
        all(map(same, a.feeds, b.feeds))
        and list(map(id, a.strangers)) == list(map(id, b.strangers))
        and all(x.equals(y) for x, y in zip(a.templates, b.templates, strict=True))
    )


def _assemble(recording: Recording, program: Program, leading: list[Any]) -> Plan:
    names: dict[str, Any] = {"program": program, "build": recording.result.compile()}
    inputs: list[str] = []
    for feed in (*leading, *recording.feeds):
        if isinstance(feed, torch.Tensor):
            names[f"k{len(inputs)}"] = feed
            feed = f"k{len(inputs)}"
        inputs.append(str(feed))
    call = f"program({', '.join(inputs)})"
    if recording.host_calls:
        variables = dict.fromkeys(name for t in recording.templates for name in t.variables)
        scope = ", ".join(f"{name!r}: {name}" for name in variables)
        call = f"run_with(calls, {{{scope}}}, program, {', '.join(inputs)})"
        names |= {"run_with": run_with, "calls": recording.host_calls}
    result = recording.result
    if result.source == "t[0]":
        return recording.guards.plan([f"return {call}[0]"], names)
    return recording.guards.plan([f"return build({call}, {', '.join(result.variables)})"], names)
