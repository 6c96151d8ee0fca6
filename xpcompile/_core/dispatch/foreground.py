"""``when="first"`` and ``"hot"``: the call waits while Dynamo, or a recording, leads to a graph."""

import enum
import functools
import time
import weakref
from contextlib import AbstractContextManager
from dataclasses import dataclass

from xpcompile._core.backend.compilation import Unreadable
from xpcompile._core.backend.session import session
from xpcompile._core.dispatch.dispatcher import Call, Dispatcher, FailedRun
from xpcompile._core.dispatch.sites import Site
from xpcompile._core.function.budget import Meter
from xpcompile._core.function.stats import SAVING_PER_OPERATION
from xpcompile._core.ir.guards import MISS
from xpcompile._core.trace.graphs import Graphs
from xpcompile._core.trace.route import Confirmed, Server
from xpcompile._core.trace.trace import Trace
from xpcompile._core.util import compat, interrupts
from xpcompile._core.util.aliases import Args, Function, Kwargs
from xpcompile._core.util.errors import Failure
from xpcompile._ext.dynamo.route import DynamoRoute

#: A function that Dynamo has read is shown to it until this many signatures have failed.
_MAX_UNREADABLE = 3


class Phase(enum.Enum):
    """What happens to a call that no graph serves. A signature only moves down this list."""

    #: Dynamo reads the function.
    READING = enum.auto()
    #: Dynamo has failed, but maybe only on the function's own exception. Recording will tell.
    UNREADABLE = enum.auto()
    #: The call is recorded, until two recordings agree.
    TRACING = enum.auto()


@dataclass(eq=False)
class _Site(Site):
    phase: Phase = Phase.READING
    #: Whether a graph that Dynamo had just made for such a call has refused it.
    has_missed: bool = False


class Foreground(Dispatcher[_Site]):
    _new_site = _Site
    _gambles = 16
    #: The backend that ``set_stance`` forces.
    _forced: str | Function | None = None

    def _begin(self) -> None:
        super()._begin()
        options = self._options._replace(on_reset=functools.partial(_start_over, weakref.ref(self)))
        if self._forced is not None:
            options = options._replace(backend=self._forced)
        self._dynamo = DynamoRoute(self.job, options)
        self._graphs = Graphs(self.job, options)
        self._unreadable = 0
        #: When the last of Dynamo's graphs was made.
        self._read_at = 0.0

    def start_over(self) -> None:
        """Forget all graphs, which torch has dropped or wants from another backend."""
        self._stats.graphs = 0
        self._begin()

    def _search(
        self, args: Args, kwargs: Kwargs, tried: Server | None, failed_run: FailedRun | None
    ) -> object:
        stance, forced = compat.stance()
        if forced != self._forced and failed_run is None and stance != "force_eager":
            self._forced = forced
            self.start_over()
        return super()._search(args, kwargs, tried, failed_run)

    def _learn(self, site: _Site, call: Call) -> object:
        if call.failed_run is None:
            outcome = self._unfit(call) or self._ask_dynamo(site, call)
            if isinstance(outcome, Failure):
                return self._plain(call, outcome)
            if outcome is not None:
                return self._serve_anew(*outcome, site, call)
        target = self._site_to_record(site, call)
        if objection := self._recording.objection(target.history):
            return self._plain(call, objection)
        with interrupts.from_finalizers():
            result = self._record(site, target, call, Meter())
        if site.phase is Phase.UNREADABLE:  # The call has not raised.
            site.phase = Phase.TRACING
            self._unreadable += 1 if self._read else _MAX_UNREADABLE
        return result

    def _serve_anew(self, server: Server, result: object, site: _Site, call: Call) -> object:
        """Serve a call by the graph that has just been made, unless `result` says that is done."""
        if result is MISS:
            result = self._attempt(server, site, call)
        else:
            self._served(server, site)
        if result is not MISS:
            return result
        if call.failed_run is not None:
            return self._without_plan(site, call)
        # Another thread has made that graph for some other call, or its guards never hold.
        if site.has_missed and site.phase is Phase.READING:
            site.phase = Phase.UNREADABLE
        site.has_missed = True
        return self._search(call.args, call.kwargs, server, None)

    def _ask_dynamo(self, site: _Site, call: Call) -> tuple[Server, object] | Failure | None:
        """A new graph of Dynamo's, with `MISS` or, if compiling has run the call, its result."""
        # The one rule for the route: Dynamo reads whatever it can, and the rest is recorded.
        asks_dynamo = self._calls.are_readable and self._unreadable < _MAX_UNREADABLE
        if site.phase is Phase.READING and not asks_dynamo:
            site.phase = Phase.TRACING
        if site.phase is not Phase.READING:
            return None
        with session():
            # Another thread may have got here first.
            if self._read and self._read_at > call.started:
                return self._read[-1], MISS
            if site.failure is not None or site.phase is not Phase.READING:
                return site.failure
            started = time.perf_counter()
            try:
                self._stats.require_room()
                serve, result = self._dynamo.compile(call.args, call.kwargs)
            except Unreadable as failure:
                site.phase, self._recording.why_recorded = Phase.UNREADABLE, failure.detached()
                return None
            except Failure as failure:
                site.give_up(failure.as_final())
                return site.failure
            finally:
                self._stats.saved -= time.perf_counter() - started
            assert self._stats.graph is not None
            server = Server(serve, self._stats.graph.operations * SAVING_PER_OPERATION)
            self._read, self._read_at = [*self._read, server], time.perf_counter()
            return server, result

    def _adopt(self, site: _Site, confirmed: Confirmed) -> None:
        trace = confirmed.trace
        graph = self._graphs.find(confirmed, self._recording.why_recorded)
        gain = trace.graph.operations() * SAVING_PER_OPERATION
        site.history.add(Server(graph.plan(trace).function(), gain))
        self._check_fit(site, graph.fitting, trace)

    def _take_in(
        self,
        site: _Site,
        outcome: Trace | Failure,
        arguments: tuple[Args, Kwargs],
        after_failure: bool,
    ) -> Failure | None:
        failure = super()._take_in(site, outcome, arguments, after_failure)
        if failure and self._dynamo.hands_over and self._dynamo.has_handed_over:
            # It cannot be recorded, and a graph for each value is better than none.
            self._dynamo.hands_over, self._unreadable, site.phase = False, 0, Phase.READING
            return None
        # Dynamo has had its turn, so it is no use to point to it.
        return failure.as_final() if failure and self._calls.are_readable else failure

    def _recorded(self, site: _Site, meter: Meter, outcome: Trace | Failure | None) -> None:
        self._stats.saved -= meter.cost()

    def _lock(self) -> AbstractContextManager[object]:
        return session()


def _start_over(reference: "weakref.ref[Foreground]") -> None:
    if (dispatcher := reference()) is not None:
        dispatcher.start_over()
