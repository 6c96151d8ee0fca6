"""What every call goes through: the search for a plan that serves it, and being recorded."""

import time
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import torch

from xpcompile._core.backend.options import TorchOptions
from xpcompile._core.dispatch.calls import Calls
from xpcompile._core.dispatch.rewriter import Request
from xpcompile._core.dispatch.sites import Site, Sites
from xpcompile._core.dispatch.variation import DATA, Position
from xpcompile._core.function import reasons
from xpcompile._core.function.arguments import arrays_in
from xpcompile._core.function.budget import Meter
from xpcompile._core.function.context import Replay
from xpcompile._core.function.instances import Instance
from xpcompile._core.function.job import Compiler
from xpcompile._core.function.reasons import Reason
from xpcompile._core.ir.guards import MISS
from xpcompile._core.ir.primitives import GuardFailure
from xpcompile._core.runtime.surroundings import require_ordinary, require_ordinary_state
from xpcompile._core.trace.fitting import OPERATOR_SPECIALIZES, Fitting
from xpcompile._core.trace.monitor import require_no_profiler
from xpcompile._core.trace.route import Confirmed, RecordingRoute, Server
from xpcompile._core.trace.trace import Trace
from xpcompile._core.util import compat, interrupts
from xpcompile._core.util.aliases import Args, Kwargs
from xpcompile._core.util.errors import Failure, NoRoom, Outage, OutOfTime, summary

#: Seconds of recording that are not risked again on a signature whose calls raise.
_COSTLY = 0.1

_is_special_call = compat.is_special_call


S = TypeVar("S", bound=Site)


@dataclass
class FailedRun:
    """A graph has run, and its run does not count."""

    server: Server
    error: Exception

    def __post_init__(self) -> None:
        # A traceback would tie the call's arrays into a cycle with the frame that holds the error.
        self.error.__cause__ = self.error.__context__ = self.error.__traceback__ = None

    @property
    def replay(self) -> Replay | None:
        return self.error.replay if isinstance(self.error, GuardFailure) else None


@dataclass(slots=True)
class Call:
    """A call that the latest plan has not served."""

    args: Args
    kwargs: Kwargs
    failed_run: FailedRun | None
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
        self._calls, self._stats = calls, calls.job.stats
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
            failed_run = FailedRun(server, error)
        else:
            if result is MISS:
                return self._search(args, kwargs, server, None)
            stats = self._stats
            stats.compiled += 1
            stats.saved += server.gain
            return result
        return self._search(args, kwargs, server, failed_run)

    def _search(
        self, args: Args, kwargs: Kwargs, tried: Server | None, failed_run: FailedRun | None
    ) -> object:
        """Try the plans other than `tried`, which may have ended in `failure`."""
        call = Call(args, kwargs, failed_run)
        if failed_run is not None:
            call.started -= failed_run.server.cost
        if failed_run is None and (compat.stance()[0] == "force_eager" or self._options.disabled):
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

    def _site(self, call: Call) -> S | Reason | Failure:
        """The site of a call, or why no graph may serve it."""
        try:
            signature = self._calls.signature(call.args, call.kwargs)
            if type(signature) is Reason:
                return signature
            site = self._sites.exact((signature, torch.is_grad_enabled()))
            if site.failure is None or self._read or site.history.servers:
                require_ordinary_state()
        except Failure as error:
            return error.detached()
        return site

    def known_failure(self, args: Args, kwargs: Kwargs) -> Failure | None:
        site = self._sites.known((self._calls.signature(args, kwargs), torch.is_grad_enabled()))
        if site and site.failure is not None and not (site.history.servers or self._read):
            return site.failure
        last = self._stats.failure
        return last if isinstance(last, Outage) and not self._stats.compiled else None

    def _site_to_record(self, site: S, call: Call) -> S:
        """The site that a recording of the call would be for: its own, or a general one."""
        if site.history.confirmed:
            return site
        kinds = map(type, (*call.args, *call.kwargs.values()))
        rest = *call.kwargs, *kinds, torch.is_grad_enabled()
        return self._sites.general(self._calls.values(call.args, call.kwargs), rest) or site

    def _specialize(self, site: S, positions: frozenset[Position], why: Failure) -> None:
        """From now on, each value of these sizes and numbers has to get a graph of its own."""
        if site.variation is not None:
            site.variation.specialize(positions)
            self._stats.specialized = why
        if DATA in positions:
            self._calls.dynamic_reads = False

    def _check_fit(self, site: S, fitting: Fitting, trace: Trace) -> None:
        """For a recording that has just got its graph."""
        if site.positions or trace.is_rewritten:  # It may serve other signatures.
            self._sites.note_graph(site)
        if positions := fitting.fixed(trace):
            self._specialize(site, positions, Failure(OPERATOR_SPECIALIZES))

    def _retreats(self, site: S, trace: Trace, failure: Failure) -> bool:
        """After a compile has failed: whether there are less general recordings to try."""
        if trace.dynamic is None or isinstance(failure, (Outage, NoRoom)):
            return False
        if trace.is_rewritten and not site.positions:
            site.history.not_rewritten = failure
        else:
            self._specialize(site, site.positions or frozenset([DATA]), failure)
        site.history.confirmed, site.history.drafts = [], []
        return True

    def _attempt(self, server: Server, site: S, call: Call) -> object:
        """The call's result or `MISS`. A failure is noted in `call`."""
        try:
            result = server.serve(call.args, call.kwargs)
        except Exception as error:
            interrupts.reraise(error)
            call.failed_run = FailedRun(server, error)
            return MISS
        if result is not MISS:
            self._served(server, site)
        return result

    def _served(self, server: Server, site: S) -> None:
        self._latest = server if compat.stance()[1] is None else None
        self._stats.compiled += 1
        self._stats.saved += server.gain
        self._recording.note_served(site.history)

    def _may_go_on(self, call: Call) -> bool:
        """Only a recording has other paths to offer, and only while no callback has run."""
        failed_run = call.failed_run
        return failed_run is None or (
            failed_run.server not in self._read and failed_run.replay is None
        )

    def _without_plan(self, site: S, call: Call) -> object:
        """Serve a call that every plan has refused, or has failed on."""
        failed_run = call.failed_run
        if failed_run is None and site.failure is not None:
            return self._plain(call, site.failure)
        if site.history.has_raised:
            result = self._plain(call, reasons.RAISES)
            site.history.has_raised = False
            return result
        if site.failure is None and self._may_go_on(call) and self._may_compile():
            return self._learn(site, call)
        if failed_run is None:
            return self._plain(call, reasons.SWITCHED_OFF)
        if isinstance(failed_run.error, GuardFailure) or failed_run.server not in self._read:
            return self._plain(call, reasons.GUARDS_FAIL)
        result = self._plain(call, reasons.GUARDS_FAIL)  # If it raises too, the graph was right.
        self._read = [server for server in self._read if server is not failed_run.server]
        cause = f"its compiled graph failed ({summary(failed_run.error)})"
        self._give_up(site, Failure(cause), counted_as=reasons.GUARDS_FAIL)
        return result

    def _may_compile(self) -> bool:
        stance = compat.stance()[0]
        is_first, self._has_run_plain = not self._has_run_plain, True
        return stance != "eager_on_recompile" and not (is_first and stance.endswith("then_compile"))

    def _plain(self, call: Call, why: Reason | Failure) -> object:
        if isinstance(why, Failure):
            self._latest = None
        replay = call.failed_run.replay if call.failed_run else None
        return self.job.plain_because(why, call.args, call.kwargs, replay)

    def _give_up(
        self, site: S, failure: Failure, counted_as: Reason, instance: Instance | None = None
    ) -> None:
        """For a call that has just run plain."""
        site.give_up(failure)
        self._latest = None
        self._stats.recount(counted_as, failure)
        self._stats.tell(failure, instance)

    def _unfit(self, call: Call) -> Failure | None:
        """Why this very call cannot lead to a graph, though another with its signature may."""
        try:
            require_no_profiler()
            for tensor in arrays_in((call.args, call.kwargs)):
                if isinstance(tensor, torch.Tensor):
                    require_ordinary(tensor)
        except Failure as error:
            return error.detached()
        return None

    def _record(self, own: S, site: S, call: Call, meter: Meter) -> object:
        """Run the call under watch, and `_adopt` its recording if an earlier one agrees.

        `own` is the site of its signature, and `site` the one that it is recorded for.
        """
        after_failure = call.failed_run is not None
        reason = reasons.GUARDS_FAIL if after_failure else reasons.TRACING
        self._stats.plain_calls[reason.cause] += 1
        outcome = failure = None
        request = Request(site.positions, site.history, has_trial=self._holds_trials)
        instance = self.job.instance(call.args)
        try:
            arguments = call.args, call.kwargs
            result, outcome = self._calls.record(*arguments, meter, request)
            if request.refusal is not None:
                why, positions = request.refusal
                if positions != site.positions or not site.history.has_served:
                    self._specialize(site, positions, why)
            if not isinstance(outcome, OutOfTime):
                is_for_site = isinstance(outcome, Trace) and outcome.positions
                failure = self._take_in(
                    site if is_for_site else own, outcome, arguments, after_failure
                )
                if failure is not None or not is_for_site:
                    site.set_back()
        finally:
            self._recorded(site, meter, outcome)
            own.history.has_raised = outcome is None and meter.cost() > _COSTLY
        if failure is None:
            self._stats.tell(reason, instance)
        else:
            self._give_up(own, failure, counted_as=reason, instance=instance)
        return result

    def _take_in(
        self,
        site: S,
        outcome: Trace | Failure,
        arguments: tuple[Args, Kwargs],
        after_failure: bool,
    ) -> Failure | None:
        history = site.history
        try:
            with self._lock():
                if confirmed := self._recording.learn(history, outcome, arguments, after_failure):
                    self._accept(site, confirmed)
        except Failure as failure:
            if after_failure and history.doubts < 2:
                return None  # What only some data leads to is a failed guard, and no more.
            if site.positions and not isinstance(failure, (Outage, NoRoom)):
                self._specialize(site, site.positions, failure.detached())
                return None
            return failure.detached()
        return None

    def _accept(self, site: S, confirmed: Confirmed) -> None:
        try:
            self._adopt(site, confirmed)
        except Failure as failure:
            if not self._retreats(site, confirmed.trace, failure.detached()):
                raise
        else:
            self._recording.accept(site.history, confirmed.trace)
            site.setbacks = 0

    def _learn(self, site: S, call: Call) -> object:
        """Serve a call for which a new plan is wanted."""
        raise NotImplementedError

    def _adopt(self, site: S, confirmed: Confirmed) -> None:
        """See to it that a recording gets a plan, or raise an `Failure`."""
        raise NotImplementedError

    def _recorded(self, site: S, meter: Meter, outcome: Trace | Failure | None) -> None:
        """Account for a call that has been watched. There is no outcome if it has raised."""
        raise NotImplementedError

    def _lock(self) -> AbstractContextManager[object]:
        raise NotImplementedError
