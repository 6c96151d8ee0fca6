"""Keeps the time that one function spends on tracing, loading and lookups within the budget."""

import time
from collections.abc import Callable
from weakref import WeakValueDictionary

from xpcompile._core.dispatch.backoff import Backoff
from xpcompile._core.dispatch.frontend import Why
from xpcompile._core.dispatch.timings import QUICK
from xpcompile._core.function import context, reasons
from xpcompile._core.function.budget import BUDGET, Meter
from xpcompile._core.function.job import Job
from xpcompile._core.util.errors import Failure

#: The seconds that the first trace of a function is expected to take.
_FIRST_TRACE = 0.02
#: Once so many functions have been set up, more are only while the budget has these seconds. Each
#: costs a little even if it is never set up, and those that have begun should get their graphs.
_MANY, _KEPT_BACK = 8, 0.15
#: Imports that take longer than this come once, and must leave enough for the first traces.
_MAX_SET_UP = 0.1
#: After so many seconds of calls that the budget has held up, a function says so.
_LONG_WARM_UP = 5.0
#: The seconds of counting and timing a plain call, which are not measured themselves.
_BOOKKEEPING = 1e-5
#: A trace may take this many times as long as the one before.
_MARGIN = 1.25


class Overhead:
    """The account of one function with the process's `BUDGET`, and its `Backoff`.

    It is for calls that do not wait. A caller that waits has chosen to lose time.
    """

    def __init__(self, job: Job) -> None:
        self._job, self._stats, self.backoff = job, job.stats, Backoff()
        #: What the next trace is expected to cost, in seconds.
        self.trace_cost = _FIRST_TRACE
        #: The count of compiled calls at the last `credit`, and the gain of the latest executable.
        self._credited, self._gain = 0, 0.0
        self._seconds_over_budget = 0.0
        #: The calls of a quiet backoff that have yet to earn. And when the last timed call has
        #: ended, with its seconds.
        self.quiet_calls, self._last_timed = 0, (0.0, 0.0)

    # Gains

    def note_served(self, gain: float) -> None:
        """Note that an executable with this gain serves the next calls."""
        self.credit()
        self._gain = gain

    def note_ready(self) -> None:
        """Note a new executable, which the next call should find."""
        _SERVING[id(self)] = self
        self.backoff.wake()

    def credit(self) -> None:
        """Credit what graphs have saved since the last time. Warm calls only count."""
        calls, self._credited = self._stats.compiled - self._credited, self._stats.compiled
        self.backoff.credit(calls, self._gain)
        BUDGET.save(calls * self._gain)

    def earn(self, plain_seconds: float) -> None:
        """Add a share of a plain call's time to the budget."""
        if context.CURRENT.get().xp is None:  # Otherwise the call around this one counts it.
            BUDGET.earn(plain_seconds)

    # Costs

    def available(self) -> float:
        """Return the seconds that are left in the budget."""
        for reference in _SERVING.valuerefs():
            if (overhead := reference()) is not None:
                overhead.credit()
        return BUDGET.available()

    def may_set_up(self) -> bool:
        """Return whether the budget has enough to set up a frontend, and to trace a call."""
        return self.available() >= (self.trace_cost if BUDGET.functions < _MANY else _KEPT_BACK)

    def note_set_up(self, seconds: float) -> None:
        """Pay for setting up a frontend."""
        BUDGET.functions += 1
        self.spend(min(seconds, _MAX_SET_UP))

    def lookup_meter(self) -> Meter:
        """Return a meter that stops a walk over the arguments, if no trace could be paid for."""
        return Meter(max(BUDGET.available(), _FIRST_TRACE))

    def spend(self, seconds: float) -> None:
        BUDGET.spend(seconds)
        self._stats.saved -= seconds

    def note_trace(self, meter: Meter, *, has_trace: bool, is_out_of_time: bool) -> None:
        """Pay for a traced call, and learn what the next one will cost."""
        cost = meter.cost()
        self.spend(cost)
        self.earn(meter.plain_seconds())
        if is_out_of_time:  # With doubling, all failed attempts cost less than the last one.
            self.trace_cost = 2 * max(meter.allowance, self.trace_cost)
        elif has_trace:  # A trace that is stopped just short of its end is all wasted.
            self.trace_cost = _MARGIN * min(cost, meter.allowance)

    def refill(self) -> None:
        """Let the next trace go ahead, for a program that has chosen to wait."""
        BUDGET.refill(2 * self.trace_cost)

    # Plain calls

    def run_plain(self, plain: Callable[[Why], object], why: Why, since: float) -> object:
        """Return ``plain(why)``, and charge the time from `since` until it starts as waste."""
        if why is reasons.OVER_BUDGET and self._seconds_over_budget > _LONG_WARM_UP:
            why = reasons.LONG_WARM_UP
        started = time.perf_counter()
        try:
            return plain(why)
        finally:
            ended, waste = time.perf_counter(), started - since + _BOOKKEEPING
            seconds = ended - started + self._quiet_seconds(since, ended - started)
            self._last_timed = ended, ended - started
            if why is reasons.OVER_BUDGET:
                self._seconds_over_budget += seconds
            self._stats.saved -= waste
            self.credit()
            is_quiet = self._may_skip_bookkeeping(why, ended - started)
            # Each function may waste a little, and there may be thousands.
            excess = 0.0 if self._stats.compiled else BUDGET.waste(waste)
            self.backoff.debit(waste, self._for_later_calls(why), ended, is_quiet, excess)
            self.earn(seconds)

    def _quiet_seconds(self, now: float, seconds: float) -> float:
        """Estimate the time of the calls since the last timed one, given that of the next."""
        (then, before), calls, self.quiet_calls = self._last_timed, self.quiet_calls, 0
        return min(calls * min(before, seconds), max(now - then, 0.0))

    def _for_later_calls(self, why: Why) -> Why:
        """Return the reason to give for the calls that run plain during a backoff."""
        is_lasting = isinstance(why, Failure) or why is reasons.SLOWER
        has_others = self._stats.compiled or not self._stats.warned.keys() <= {why.cause}
        return reasons.BACKING_OFF if is_lasting and has_others else why

    def _may_skip_bookkeeping(self, why: Why, seconds: float) -> bool:
        """Return whether later plain calls may skip timing and warnings."""
        if why is reasons.SLOWER:
            return True
        # The reason for a library's method depends on what the call does to its instance.
        if seconds >= QUICK or self._job.is_library_method:
            return False
        if isinstance(why, Failure):
            return why.cause in self._stats.warned
        return not (self._job.options.strict or self._stats.may_warn_of(why))


#: The accounts of the functions that have an executable.
_SERVING: WeakValueDictionary[int, Overhead] = WeakValueDictionary()
