"""What every call goes through: the search for a plan that serves it, and being recorded."""

import time
from collections.abc import Hashable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import torch

from xpcompile._core import advice, reasons
from xpcompile._core.aliases import Args, Kwargs
from xpcompile._core.arguments import arrays_in
from xpcompile._core.budget import Meter
from xpcompile._core.context import Replay
from xpcompile._core.errors import Obstacle, OutOfTime, summary
from xpcompile._core.job import Compiler
from xpcompile._core.reasons import Reason
from xpcompile._torch import compat
from xpcompile._torch.dispatch.calls import Calls
from xpcompile._torch.executors.options import TorchOptions
from xpcompile._torch.frontends.record.monitor import require_no_profiler
from xpcompile._torch.frontends.record.recording import Recording
from xpcompile._torch.frontends.record.route import Confirmed, History, RecordingRoute, Server
from xpcompile._torch.ir.guards import MISS
from xpcompile._torch.ir.primitives import Unmet
from xpcompile._torch.runtime.surroundings import require_ordinary, require_ordinary_state

MAX_SIGNATURES = 256
#: Seconds of recording that are not risked again on a signature whose calls raise.
_COSTLY = 0.1

_is_special_call = compat.is_special_call


@dataclass(eq=False)
class Site:
    """What is known about the calls with one signature."""

    history: History = field(default_factory=History)
    obstacle: Obstacle | None = None
    #: Which of scikit-learn's switches were off when the obstacle was met. They may be on later.
    switches: str = ""

    def give_up(self, obstacle: Obstacle) -> None:
        self.obstacle, self.switches = obstacle, advice.switches_to_set()


S = TypeVar("S", bound=Site)


@dataclass
class Failure:
    """A graph has run, and its run does not count."""

    server: Server
    error: Exception

    def __post_init__(self) -> None:
        # A traceback would tie the call's arrays into a cycle with the frame that holds the error.
        self.error.__cause__ = self.error.__context__ = self.error.__traceback__ = None

    @property
    def replay(self) -> Replay | None:
        return self.error.replay if isinstance(self.error, Unmet) else None


@dataclass(slots=True)
class Call:
    """A call that the latest plan has not served."""

    args: Args
    kwargs: Kwargs
    failure: Failure | None
    started: float = field(default_factory=time.perf_counter)


class Dispatcher(Compiler, Generic[S]):
    """A subclass says how a call that no plan serves leads to one, in `_learn` and `_adopt`."""

    _new_site: type[S]
    #: For `RecordingRoute`.
    _gambles: int

    def __init__(self, calls: Calls) -> None:
        super().__init__(calls.job)
        compat.require_essentials()
        self._calls, self._ledger = calls, calls.job.ledger
        self._options = TorchOptions.parse(self.job.options.torch)
        self._has_run_plain = False
        self._begin()

    def _begin(self) -> None:
        self._recording = RecordingRoute(self.job, self._gambles)
        #: Dynamo's graphs may serve any signature. Those from recordings belong to a `Site`.
        self._read: list[Server] = []
        self._sites: dict[Hashable, S] = {}
        self._latest: Server | None = None

    def run(self, args: Args, kwargs: Kwargs) -> object:
        server = self._latest
        if server is None or _is_special_call():
            return self._search(args, kwargs, None, None)
        try:
            result = server.serve(args, kwargs)
        except Exception as error:
            failure = Failure(server, error)
        else:
            if result is MISS:
                return self._search(args, kwargs, server, None)
            ledger = self._ledger
            ledger.compiled += 1
            ledger.saved += server.gain
            return result
        return self._search(args, kwargs, server, failure)

    def _search(
        self, args: Args, kwargs: Kwargs, tried: Server | None, failure: Failure | None
    ) -> object:
        """Try the plans other than `tried`, which may have ended in `failure`."""
        call = Call(args, kwargs, failure)
        if failure is not None:
            call.started -= failure.server.cost
        if failure is None and (compat.stance()[0] == "force_eager" or self._options.disabled):
            return self._plain(call, reasons.SWITCHED_OFF)
        site = self._site(call)
        if not isinstance(site, Site):
            return self._plain(call, site)
        for server in (*self._read, *site.history.servers):
            if server is not tried and self._may_go_on(call):
                result = self._attempt(server, site, call)
                if result is not MISS:
                    return result
        return self._without_plan(site, call)

    def _site(self, call: Call) -> S | Reason | Obstacle:
        """The site of a call, or why no graph may serve it."""
        try:
            signature = self._calls.signature(call.args, call.kwargs)
            if type(signature) is Reason:
                return signature
            key = signature, torch.is_grad_enabled()
            site = self._sites.get(key)
            if site is None or (site.switches and site.switches != advice.switches_to_set()):
                site = self._add_site(key)
            if site.obstacle is None or self._read or site.history.servers:
                require_ordinary_state()
        except Obstacle as error:
            return error.detached()
        return site

    def _add_site(self, key: Hashable) -> S:
        if len(self._sites) >= MAX_SIGNATURES:  # The oldest go, and first those without a plan.
            oldest = sorted(self._sites.copy().items(), key=lambda x: bool(x[1].history.confirmed))
            for old, _ in oldest[: MAX_SIGNATURES // 4]:
                self._sites.pop(old, None)
        known = self._sites.setdefault(key, self._new_site())
        if known.switches:
            known = self._sites[key] = self._new_site()
        return known

    def _attempt(self, server: Server, site: S, call: Call) -> object:
        """The call's result or `MISS`. A failure is noted in `call`."""
        try:
            result = server.serve(call.args, call.kwargs)
        except Exception as error:
            call.failure = Failure(server, error)
            return MISS
        if result is not MISS:
            self._served(server, site)
        return result

    def _served(self, server: Server, site: S) -> None:
        self._latest = server if compat.stance()[1] is None else None
        self._ledger.compiled += 1
        self._ledger.saved += server.gain
        self._recording.note_served(site.history)

    def _may_go_on(self, call: Call) -> bool:
        """Only a recording has other paths to offer, and only while no callback has run."""
        failure = call.failure
        return failure is None or (failure.server not in self._read and failure.replay is None)

    def _without_plan(self, site: S, call: Call) -> object:
        """Serve a call that every plan has refused, or has failed on."""
        failure = call.failure
        if failure is None and site.obstacle is not None:
            return self._plain(call, site.obstacle)
        if site.history.has_raised:
            result = self._plain(call, reasons.RAISES)
            site.history.has_raised = False
            return result
        if site.obstacle is None and self._may_go_on(call) and self._may_compile():
            return self._learn(site, call)
        if failure is None:
            return self._plain(call, reasons.SWITCHED_OFF)
        if isinstance(failure.error, Unmet) or failure.server not in self._read:
            return self._plain(call, reasons.GUARDS_FAIL)
        result = self._plain(call, reasons.GUARDS_FAIL)  # If it raises too, the graph was right.
        self._read = [server for server in self._read if server is not failure.server]
        cause = f"its compiled graph failed ({summary(failure.error)})"
        self._give_up(site, Obstacle(cause), counted_as=reasons.GUARDS_FAIL)
        return result

    def _may_compile(self) -> bool:
        stance = compat.stance()[0]
        is_first, self._has_run_plain = not self._has_run_plain, True
        return stance != "eager_on_recompile" and not (is_first and stance.endswith("then_compile"))

    def _plain(self, call: Call, why: Reason | Obstacle) -> object:
        if isinstance(why, Obstacle):
            self._latest = None
        replay = call.failure.replay if call.failure else None
        return self.job.plain_because(why, call.args, call.kwargs, replay)

    def _give_up(self, site: S, obstacle: Obstacle, counted_as: Reason) -> None:
        """For a call that has just run plain."""
        site.give_up(obstacle)
        self._latest = None
        self._ledger.plain_calls.update({counted_as.cause: -1, obstacle.cause: 1})
        self._ledger.tell(obstacle)

    def _unfit(self, call: Call) -> Obstacle | None:
        """Why this very call cannot lead to a graph, though another with its signature may."""
        try:
            require_no_profiler()
            for tensor in arrays_in((call.args, call.kwargs)):
                if isinstance(tensor, torch.Tensor):
                    require_ordinary(tensor)
        except Obstacle as error:
            return error.detached()
        return None

    def _record(self, site: S, call: Call, meter: Meter) -> object:
        """Run the call under watch, and `_adopt` its recording if an earlier one agrees."""
        after_failure = call.failure is not None
        reason = reasons.GUARDS_FAIL if after_failure else reasons.RECORDING
        self._ledger.plain_calls[reason.cause] += 1
        outcome = obstacle = None
        try:
            result, outcome, arguments = self._calls.record(call.args, call.kwargs, meter)
            if not isinstance(outcome, OutOfTime):
                obstacle = self._take_in(site, outcome, arguments, after_failure)
        finally:
            self._recorded(site, meter, outcome)
            site.history.has_raised = outcome is None and meter.cost() > _COSTLY
        if obstacle is None:
            self._ledger.tell(reason)
        else:
            self._give_up(site, obstacle, counted_as=reason)
        return result

    def _take_in(
        self,
        site: S,
        outcome: Recording | Obstacle,
        arguments: tuple[Args, Kwargs],
        after_failure: bool,
    ) -> Obstacle | None:
        history = site.history
        try:
            with self._lock():
                if confirmed := self._recording.learn(history, outcome, arguments, after_failure):
                    self._adopt(site, confirmed)
                    self._recording.accept(history, confirmed.recording)
        except Obstacle as obstacle:
            # What only some data leads to is a failed guard, not a reason to give up.
            return None if after_failure and history.doubts < 2 else obstacle.detached()
        return None

    def _learn(self, site: S, call: Call) -> object:
        """Serve a call for which a new plan is wanted."""
        raise NotImplementedError

    def _adopt(self, site: S, confirmed: Confirmed) -> None:
        """See to it that a recording gets a plan, or raise an `Obstacle`."""
        raise NotImplementedError

    def _recorded(self, site: S, meter: Meter, outcome: Recording | Obstacle | None) -> None:
        """Account for a call that has been watched. There is no outcome if it has raised."""
        raise NotImplementedError

    def _lock(self) -> AbstractContextManager[object]:
        raise NotImplementedError
