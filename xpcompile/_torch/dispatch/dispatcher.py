"""What every call goes through: the search for a plan that serves it, and being recorded."""

import time
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import torch

from xpcompile._core import interrupts, reasons
from xpcompile._core.aliases import Args, Kwargs
from xpcompile._core.arguments import arrays_in
from xpcompile._core.budget import Meter
from xpcompile._core.context import Replay
from xpcompile._core.errors import NoRoom, Obstacle, Outage, OutOfTime, summary
from xpcompile._core.instances import Instance
from xpcompile._core.job import Compiler
from xpcompile._core.reasons import Reason
from xpcompile._numbers.variation import DATA, Position
from xpcompile._torch import compat
from xpcompile._torch.dispatch.calls import Calls
from xpcompile._torch.dispatch.rewriter import Request
from xpcompile._torch.dispatch.sites import Site, Sites
from xpcompile._torch.executors.options import TorchOptions
from xpcompile._torch.frontends.record.fitting import OPERATOR_PINS, Fitting
from xpcompile._torch.frontends.record.monitor import require_no_profiler
from xpcompile._torch.frontends.record.recording import Recording
from xpcompile._torch.frontends.record.route import Confirmed, RecordingRoute, Server
from xpcompile._torch.ir.guards import MISS
from xpcompile._torch.ir.primitives import Unmet
from xpcompile._torch.runtime.surroundings import require_ordinary, require_ordinary_state

#: Seconds of recording that are not risked again on a signature whose calls raise.
_COSTLY = 0.1

_is_special_call = compat.is_special_call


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
    _holds_trials = False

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
        self._sites = Sites(self._new_site, self._options.dynamic)
        self._latest: Server | None = None

    def run(self, args: Args, kwargs: Kwargs) -> object:
        server = self._latest
        if server is None or _is_special_call():
            return self._search(args, kwargs, None, None)
        try:
            result = server.serve(args, kwargs)
        except Exception as error:
            interrupts.reraise(error)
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
        for general in () if compat.forward_mode_active() else self._sites.serving:
            if (
                result := self._try_each(general.history.servers, general, call, tried)
            ) is not MISS:
                return result
        site = self._site(call)
        if not isinstance(site, Site):
            return self._plain(call, site)
        result = self._try_each([*self._read, *site.history.servers], site, call, tried)
        return self._without_plan(site, call) if result is MISS else result

    def _try_each(self, servers: list[Server], site: S, call: Call, tried: Server | None) -> object:
        for server in servers:
            if server is not tried and self._may_go_on(call):
                result = self._attempt(server, site, call)
                if result is not MISS:
                    return result
        return MISS

    def _site(self, call: Call) -> S | Reason | Obstacle:
        """The site of a call, or why no graph may serve it."""
        try:
            signature = self._calls.signature(call.args, call.kwargs)
            if type(signature) is Reason:
                return signature
            site = self._sites.exact((signature, torch.is_grad_enabled()))
            if site.obstacle is None or self._read or site.history.servers:
                require_ordinary_state()
        except Obstacle as error:
            return error.detached()
        return site

    def known_obstacle(self, args: Args, kwargs: Kwargs) -> Obstacle | None:
        site = self._sites.known((self._calls.signature(args, kwargs), torch.is_grad_enabled()))
        if site and site.obstacle is not None and not (site.history.servers or self._read):
            return site.obstacle
        last = self._ledger.obstacle
        return last if isinstance(last, Outage) and not self._ledger.compiled else None

    def _site_to_record(self, site: S, call: Call) -> S:
        """The site that a recording of the call would be for: its own, or a general one."""
        if site.history.confirmed:
            return site
        kinds = map(type, (*call.args, *call.kwargs.values()))
        rest = *call.kwargs, *kinds, torch.is_grad_enabled()
        return self._sites.general(self._calls.values(call.args, call.kwargs), rest) or site

    def _pin(self, site: S, positions: frozenset[Position], why: Obstacle) -> None:
        """From now on, each value of these sizes and numbers has to get a graph of its own."""
        if site.variation is not None:
            site.variation.pin(positions)
            self._ledger.pinned = why
        if DATA in positions:
            self._calls.follows_reads = False

    def _check_fit(self, site: S, fitting: Fitting, recording: Recording) -> None:
        """For a recording that has just got its graph."""
        if site.positions or recording.is_rewritten:  # It may serve other signatures.
            self._sites.note_graph(site)
        if positions := fitting.fixed(recording):
            self._pin(site, positions, Obstacle(OPERATOR_PINS))

    def _retreats(self, site: S, recording: Recording, obstacle: Obstacle) -> bool:
        """After a compile has failed: whether there are less general recordings to try."""
        if recording.general is None or isinstance(obstacle, (Outage, NoRoom)):
            return False
        if recording.is_rewritten and not site.positions:
            site.history.not_rewritten = obstacle
        else:
            self._pin(site, site.positions or frozenset([DATA]), obstacle)
        site.history.confirmed, site.history.drafts = [], []
        return True

    def _attempt(self, server: Server, site: S, call: Call) -> object:
        """The call's result or `MISS`. A failure is noted in `call`."""
        try:
            result = server.serve(call.args, call.kwargs)
        except Exception as error:
            interrupts.reraise(error)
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

    def _give_up(
        self, site: S, obstacle: Obstacle, counted_as: Reason, instance: Instance | None = None
    ) -> None:
        """For a call that has just run plain."""
        site.give_up(obstacle)
        self._latest = None
        self._ledger.recount(counted_as, obstacle)
        self._ledger.tell(obstacle, instance)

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

    def _record(self, own: S, site: S, call: Call, meter: Meter) -> object:
        """Run the call under watch, and `_adopt` its recording if an earlier one agrees.

        `own` is the site of its signature, and `site` the one that it is recorded for.
        """
        after_failure = call.failure is not None
        reason = reasons.GUARDS_FAIL if after_failure else reasons.RECORDING
        self._ledger.plain_calls[reason.cause] += 1
        outcome = obstacle = None
        request = Request(site.positions, site.history, has_trial=self._holds_trials)
        instance = self.job.instance(call.args)
        try:
            arguments = call.args, call.kwargs
            result, outcome = self._calls.record(*arguments, meter, request)
            if request.refusal is not None:
                why, positions = request.refusal
                if positions != site.positions or not site.history.has_served:
                    self._pin(site, positions, why)
            if not isinstance(outcome, OutOfTime):
                is_for_site = isinstance(outcome, Recording) and outcome.positions
                obstacle = self._take_in(
                    site if is_for_site else own, outcome, arguments, after_failure
                )
                if obstacle is not None or not is_for_site:
                    site.set_back()
        finally:
            self._recorded(site, meter, outcome)
            own.history.has_raised = outcome is None and meter.cost() > _COSTLY
        if obstacle is None:
            self._ledger.tell(reason, instance)
        else:
            self._give_up(own, obstacle, counted_as=reason, instance=instance)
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
                    self._accept(site, confirmed)
        except Obstacle as obstacle:
            if after_failure and history.doubts < 2:
                return None  # What only some data leads to is a failed guard, and no more.
            if site.positions and not isinstance(obstacle, (Outage, NoRoom)):
                self._pin(site, site.positions, obstacle.detached())
                return None
            return obstacle.detached()
        return None

    def _accept(self, site: S, confirmed: Confirmed) -> None:
        try:
            self._adopt(site, confirmed)
        except Obstacle as obstacle:
            if not self._retreats(site, confirmed.recording, obstacle.detached()):
                raise
        else:
            self._recording.accept(site.history, confirmed.recording)
            site.setbacks = 0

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
