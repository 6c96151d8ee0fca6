"""``when="auto"``: calls run plain until a graph is there, and has proved right and quick.

A signature is recorded twice, within the process's `BUDGET`. The recording then waits as a
`_Candidate` while the `GraphCache` gets its graph from the disk cache or the worker. The next call
is a `Validation`, and only after that does the graph serve.
"""

import functools
import threading
import time
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from xpcompile._core.cache.graphs import GraphCache
from xpcompile._core.dispatch.calls import Calls
from xpcompile._core.dispatch.dispatcher import Call, Dispatcher, FailedRun
from xpcompile._core.dispatch.sites import Site
from xpcompile._core.dispatch.validation import Differs, Timing, Validation
from xpcompile._core.dispatch.verdicts import QUICK, Candidate, ValidationResult
from xpcompile._core.function import context, reasons
from xpcompile._core.function.budget import BUDGET, Meter
from xpcompile._core.function.job import Compiler
from xpcompile._core.function.options import current_mode
from xpcompile._core.function.reasons import Reason
from xpcompile._core.runtime.surroundings import Settings
from xpcompile._core.trace.fitting import outline
from xpcompile._core.trace.route import MAX_PLANS, Confirmed, Server
from xpcompile._core.trace.trace import Trace
from xpcompile._core.util import compat, interrupts
from xpcompile._core.util.advice import ForCaller
from xpcompile._core.util.aliases import Args, Kwargs
from xpcompile._core.util.errors import Failure, OutOfTime

#: Seconds that the first recording of a function is expected to take.
_FIRST_RECORDING = 0.02
#: And those for importing Inductor, where a graph cannot be loaded without.
_IMPORTING_INDUCTOR = 3.0
#: After so many seconds of calls that the budget has held up, a function says so.
_LONG_WARM_UP = 5.0
#: To time a call of fewer seconds than this for the budget would slow it much.
_TINY = 2e-5
#: After so many calls, a function can wait a few more to see whether its signatures repeat.
_WELL_USED = 100


@dataclass(eq=False)
class _Site(Site):
    candidates: list[Candidate] = field(default_factory=list)
    #: Whether the last trial was of a graph for another path, so that a recording is due.
    took_other_path: bool = False


class Background(Dispatcher[_Site]):
    """`foreground` makes the dispatcher for when a mode or stance implies ``when="first"``."""

    _new_site = _Site
    _gambles = 4
    _holds_trials = True

    def __init__(self, calls: Calls, foreground: Callable[[], Compiler] | None) -> None:
        if calls.job.stats.dispatched > _WELL_USED:
            self._gambles = 0
        super().__init__(calls)
        self._foreground = foreground and functools.cache(foreground)
        self._catalogue = GraphCache(self.job, self._options)
        self._verdicts: dict[Hashable, ValidationResult] = {}
        self._pace = self.job.pace
        #: The calls served, when the pace was last told, and what the latest of them has saved.
        self._credited, self._gain = 0, 0.0
        self._recording_cost = _FIRST_RECORDING
        self._seconds_over_budget = 0.0
        #: What the function's only signature has been called with, in words.
        self._first_arguments: dict[str, str] = {}
        self._learning = threading.Lock()

    def _search(
        self, args: Args, kwargs: Kwargs, tried: Server | None, failed_run: FailedRun | None
    ) -> object:
        if failed_run is None:
            if current_mode() == "strict" or self.job.options.strict or _stance_asks_to_wait():
                if self._foreground is not None:
                    return self._foreground().run(args, kwargs)
            elif (now := time.perf_counter()) < self._pace.rests_until:
                result = self.job.plain_because(self._pace.why, args, kwargs)
                self._earn(time.perf_counter() - now)
                return result
        return super()._search(args, kwargs, tried, failed_run)

    def _served(self, server: Server, site: _Site) -> None:
        self._credit()
        self._gain = server.gain
        super()._served(server, site)

    def _credit(self) -> None:
        calls, self._credited = self._stats.compiled - self._credited, self._stats.compiled
        self._pace.credit(calls, self._gain)
        BUDGET.save(calls * self._gain)

    def _plain(self, call: Call, why: Reason | Failure) -> object:
        self._latest = None  # From now on the clock sees what a plan wastes.
        if why is reasons.OVER_BUDGET and self._seconds_over_budget > _LONG_WARM_UP:
            why = reasons.LONG_WARM_UP
        started = time.perf_counter()
        try:
            return super()._plain(call, why)
        finally:
            ended, waste = time.perf_counter(), started - call.started
            if why is reasons.OVER_BUDGET:
                self._seconds_over_budget += ended - started
            self._stats.saved -= waste
            self._credit()
            is_settled = self._is_settled(why, ended - started)
            self._pace.debit(waste, self._for_any_call(why), ended, is_settled)
            self._earn(ended - started)

    def _for_any_call(self, why: Reason | Failure) -> Reason | Failure:
        """The reason to give for the calls that are not looked at, after one that had `why`."""
        is_lasting = isinstance(why, Failure) or why is reasons.SLOWER
        has_others = self._stats.compiled or not self._stats.warned.keys() <= {why.cause}
        return reasons.BACKING_OFF if is_lasting and has_others else why

    def _is_settled(self, why: Reason | Failure, seconds: float) -> bool:
        """Whether more calls like this one have nothing to tell the user, or the budget."""
        # The reason for a library's method depends on what the call does to its instance.
        if not isinstance(why, Failure) or self.job.is_library_method:
            return why is reasons.SLOWER or (why is reasons.COMPILING and seconds < _TINY)
        return seconds < QUICK and why.cause in self._stats.warned

    def _earn(self, seconds: float) -> None:
        if context.CURRENT.get().xp is None:  # Otherwise the call around this one counts it.
            BUDGET.earn(seconds)

    def _spend(self, call: Call, seconds: float) -> None:
        BUDGET.spend(seconds)
        self._stats.saved -= seconds
        call.started += seconds  # It is paid for, and so no waste.

    def _learn(self, site: _Site, call: Call) -> object:
        # No call waits for another thread, which may be the one that has made this call.
        if not self._learning.acquire(blocking=False):
            return self._plain(call, reasons.OVER_BUDGET)
        try:
            target = self._site_to_record(site, call)
            step = self._next_step(site, target, call)
        finally:
            self._learning.release()
        if isinstance(step, Failure):
            site.give_up(step)
        if isinstance(step, (Reason, Failure)):
            return self._plain(call, step)
        with interrupts.from_finalizers():
            return step()

    def _next_step(
        self, own: _Site, site: _Site, call: Call
    ) -> Reason | Failure | Callable[[], object]:
        """Why the call just runs plain, or what else to do. The sites are as for `_record`."""
        if site.took_other_path:
            site.took_other_path = False
        else:
            for candidate in site.candidates:
                if (step := self._advance(candidate, site, call)) is not None:
                    return step
        if self._recording_cost > (allowance := _available()):
            return reasons.OVER_BUDGET
        if objection := self._recording.objection(site.history):
            return objection
        if failure := self._unfit(call):
            return functools.partial(self._plain, call, failure)
        if len(self._sites.all()) == 1:
            self._first_arguments = self.job.describe(call.args, call.kwargs)
        return lambda: self._record(own, site, call, Meter(allowance))

    def _advance(
        self, candidate: Candidate, site: _Site, call: Call
    ) -> Reason | Failure | Callable[[], object] | None:
        """The next step towards the candidate serving, or ``None`` if it is not for this call."""
        if candidate.order.is_pending:
            return reasons.COMPILING
        if candidate.verdict is not None and not candidate.is_for(call.args, call.kwargs):
            return None
        verdict = candidate.verdict
        if verdict is not None and verdict.refusal is not None:
            return verdict.refusal
        if candidate.confirmed.trace.prologue.settings != Settings.now():
            return None
        needs_import = candidate.order.needs_inductor and not compat.has_loaded_inductor()
        is_free = verdict is not None and (not verdict.attempts or verdict.is_about_quick_calls)
        if not is_free and _available() < (_IMPORTING_INDUCTOR if needs_import else 0):
            return reasons.OVER_BUDGET
        started = time.perf_counter()
        try:
            return self._try(candidate, site, call)
        except Failure as failure:
            if not self._retreats(site, candidate.confirmed.trace, failure.detached()):
                return failure.detached()
            site.candidates = []
            return reasons.COMPILING
        finally:
            self._spend(call, time.perf_counter() - started)

    def _try(
        self, candidate: Candidate, site: _Site, call: Call
    ) -> Reason | Failure | Callable[[], object] | None:
        if candidate.verdict is None:
            candidate.order = self._catalogue.load(candidate.confirmed)
            if candidate.order.is_pending:  # The graph that it waited for does not fit.
                return reasons.COMPILING
            candidate.prepare(self._verdicts)
            self._check_fit(site, candidate.order.graph().fitting, candidate.confirmed.trace)
            if not candidate.is_for(call.args, call.kwargs):
                return None
        verdict = candidate.verdict
        assert verdict is not None
        if verdict.refusal is not None:
            return verdict.refusal
        if verdict.gain is not None:
            self._install(candidate, site)
            return lambda: self._search(call.args, call.kwargs, None, call.failed_run)
        if verdict.is_about_quick_calls:
            return functools.partial(self._time_alone, verdict, candidate, site, call)
        trial = candidate.trial()
        if trial.would_disturb():
            return reasons.SHARED_GENERATOR
        if not trial.admits(call.args, call.kwargs):
            return None
        return functools.partial(self._hold, trial, candidate, site, call)

    def _install(self, candidate: Candidate, site: _Site) -> None:
        if not candidate.is_general:
            site.candidates = [other for other in site.candidates if other is not candidate]
        site.history.add(candidate.admit())
        _SERVING[id(self)] = self
        self._pace.wake()

    def _hold(self, trial: Validation, candidate: Candidate, site: _Site, call: Call) -> object:
        """Run the call plain, and the graph beside it."""
        verdict = candidate.verdict
        assert verdict is not None
        verdict.attempts += 1
        plain = functools.partial(
            self.job.plain_because, reasons.VALIDATING, call.args, call.kwargs
        )
        result = trial.time_plain(plain)
        started = time.perf_counter()
        try:
            timing = trial.judge(call.args, call.kwargs, result)
        except Differs as difference:
            failure = _wrong(str(difference))
        else:
            seconds = time.perf_counter() - started
            self._stats.saved -= seconds
            # The first trial of a graph comes on top of the budget.
            BUDGET.spend(seconds if verdict.attempts > 1 else 0.0)
            site.took_other_path = timing is None
            if timing is None:
                self._stats.tell(reasons.GUARDS_FAIL)
            else:
                is_last = BUDGET.available() < seconds and timing.plain >= QUICK
                self._weigh(timing, verdict, candidate, site, is_last=is_last)
            return result
        self._drop(candidate.order.name, failure)
        self._specialize(site, site.positions, failure)
        self._give_up(site, failure, counted_as=reasons.VALIDATING)
        return result

    def _time_alone(
        self, verdict: ValidationResult, candidate: Candidate, site: _Site, call: Call
    ) -> object:
        started = time.perf_counter()
        result = self.job.plain_because(reasons.VALIDATING, call.args, call.kwargs)
        timing = verdict.timings[-1]._replace(plain=time.perf_counter() - started)
        self._weigh(timing, verdict, candidate, site, is_last=False)
        return result

    def _weigh(
        self,
        timing: Timing,
        verdict: ValidationResult,
        candidate: Candidate,
        site: _Site,
        *,
        is_last: bool,
    ) -> None:
        self._earn(timing.plain)
        verdict.weigh(timing, is_last=is_last)
        is_current = verdict is candidate.verdict and candidate in site.candidates
        if verdict.gain is not None and is_current:
            self._install(candidate, site)

    def _drop(self, name: str, failure: Failure) -> None:
        """Stop using a graph, for the sizes too on which it has passed."""
        self._catalogue.refuse(name, failure)
        for verdict in list(self._verdicts.values()):
            if verdict.name == name:
                verdict.refusal = failure
        for site in self._sites.all():
            if any(server.name == name for server in site.history.servers):
                site.history.servers = [x for x in site.history.servers if x.name != name]
                site.give_up(failure)

    def _adopt(self, site: _Site, confirmed: Confirmed) -> None:
        candidate = Candidate(confirmed, self._catalogue.future(confirmed))
        site.candidates = [candidate, *site.candidates[: MAX_PLANS - 1]]

    def _recorded(self, site: _Site, meter: Meter, outcome: Trace | Failure | None) -> None:
        cost = meter.cost()
        BUDGET.spend(cost)
        self._stats.saved -= cost
        self._earn(meter.elapsed() - cost)
        if isinstance(outcome, OutOfTime):  # Doubling keeps the attempts in vain below the last.
            site.history.fruitless -= 1
            self._recording_cost = 2 * max(meter.allowance, self._recording_cost)
        elif isinstance(outcome, Trace):
            self._recording_cost = min(cost, meter.allowance)

    def _lock(self) -> AbstractContextManager[object]:
        return self._learning

    def start_waiting(self) -> None:
        """One call and a wait are the usual way to warm up, so that one recording is enough."""
        self._pace.wake()
        sites = self._sites.all()
        if len(sites) != 1 or sites[0].history.confirmed or sites[0].failure:
            return
        for draft in sites[0].history.drafts[-1:]:
            if self._learning.acquire(timeout=1):
                with ExitStack() as stack, suppress(Failure):  # The next call meets it again.
                    stack.callback(self._learning.release)
                    arguments, novelty = self._first_arguments, "its state or its path changed"
                    self._catalogue.future(Confirmed(draft, outline(draft), arguments, novelty))

    def finish_waiting(self) -> None:
        self._catalogue.import_what_is_needed()
        if not all(site.history.servers or site.failure for site in self._sites.all()):
            BUDGET.refill(2 * self._recording_cost)  # It may take more than there usually is.


#: Those that have a graph. A warm call has no time to tell the budget what it saves.
_SERVING: WeakValueDictionary[int, Background] = WeakValueDictionary()


def _available() -> float:
    for reference in _SERVING.valuerefs():
        if (dispatcher := reference()) is not None:
            dispatcher._credit()
    return BUDGET.available()


def _stance_asks_to_wait() -> bool:
    stance, forced = compat.stance()
    return forced is not None or stance == "fail_on_recompile"


def _wrong(difference: str) -> Failure:
    detail = " ".join(difference.split())[:300].rstrip(".")
    remedy = f"In its trial: {detail}. Rounding can do that, if the function magnifies it."
    return Failure("its graph gives another answer than the plain call", ForCaller(remedy))
