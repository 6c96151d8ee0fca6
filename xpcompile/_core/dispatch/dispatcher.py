"""The dispatcher, which serves every call of one function on one array library.

A call goes down this list until something serves it:

1. the executable that has served the last call;
2. the other executables that may fit;
3. whatever the `State` of its entry says, which is a plain run or a step of the `Pipeline`.

``when`` only decides whether the caller waits for a compile, and from which call on.
"""

import functools
import threading
import time
from collections.abc import Callable

from xpcompile._core.dispatch.calls import Call, Done, FailedRun, Outcome
from xpcompile._core.dispatch.defaults import with_defaults
from xpcompile._core.dispatch.deferral import Deferral, is_urgent
from xpcompile._core.dispatch.entries import Entry, State
from xpcompile._core.dispatch.frontend import Executable, Frontend, Why, weakly
from xpcompile._core.dispatch.overhead import Overhead
from xpcompile._core.dispatch.pipeline import Pipeline
from xpcompile._core.function import reasons
from xpcompile._core.function.job import Job
from xpcompile._core.function.options import current_mode
from xpcompile._core.function.resolver import library_of
from xpcompile._core.ir.guards import MISS
from xpcompile._core.ir.prologue import Serve
from xpcompile._core.util import interrupts
from xpcompile._core.util.aliases import Args, Kwargs
from xpcompile._core.util.errors import Failure


class Dispatcher:
    """Serves each call with an executable or a plain run. Calls enter at `run`.

    `load` returns the frontend for the job's library, or the reason why there is none.
    """

    def __init__(self, job: Job, load: Callable[[Job], Frontend | Why]) -> None:
        self.job, self.fn, self._stats, self._load = job, job.fn, job.stats, load
        self._is_numpy = library_of(job.xp) == "numpy"
        #: Whether calls go straight to the function. On NumPy they need no context, since control
        #: flow assumes NumPy by default.
        self.is_direct = self._is_numpy and job.options.numpy == "plain"
        self._overhead, self._deferral = Overhead(job), None if self.is_direct else Deferral(job)
        self.backoff = self._overhead.backoff
        #: Serves a call. It is `_start` until the frontend has been loaded, and then `_serve`.
        self.run: Serve = self._start
        self.frontend: Frontend | None = None
        #: The executable that has served the last call, and is tried first.
        self._latest: Executable | None = None
        self._loading = threading.RLock()

    # Loading

    def _start(self, args: Args, kwargs: Kwargs) -> object:
        """Run a call plain if loading the frontend is not yet worth it, or else load that."""
        if self._deferral and (why := self._deferral.reason()):
            return self._deferral.plain(why, args, kwargs)
        started, job = time.perf_counter(), self.job
        is_paid = self._deferral is not None and self._deferral.has_budget()
        if is_paid and not self._overhead.may_set_up() and not is_urgent():
            plain = functools.partial(job.plain_because, args=args, kwargs=kwargs)
            return self._overhead.run_plain(plain, reasons.OVER_BUDGET, started)
        self.load()
        if is_paid:
            self._overhead.note_set_up(time.perf_counter() - started)
        self.backoff.wake()
        return self.run(args, kwargs)

    def load(self) -> None:
        """Load the frontend and point `run` at it, unless that has been done."""
        with self._loading:
            if self.run != self._start:
                return
            loaded = self._load(self.job)
            if not isinstance(loaded, Frontend):
                self.run = functools.partial(self.job.plain_because, loaded)
                return
            loaded.on_reset = weakly(self.reset)
            self.frontend, self._is_bypassed = loaded, loaded.is_bypassed
            self._pipeline = Pipeline(loaded, self._overhead)
            has_loop = loaded.prospects.may_loop
            self.run = with_defaults(self.job, self._serve) if has_loop else self._serve

    def reset(self) -> None:
        """Forget all graphs, because the array library has dropped them or changed its backend."""
        self._stats.graphs, self._latest = 0, None
        self._pipeline = Pipeline(self._pipeline.frontend, self._overhead)

    # Calls

    def _serve(self, args: Args, kwargs: Kwargs) -> object:
        """Try the latest executable. This is all that a warm call goes through."""
        executable = self._latest
        if executable is None or self._is_bypassed():
            return self._dispatch(Call(args, kwargs))
        try:
            if untimed := executable.untimed:  # This is `Executable.run`, without a call.
                executable.untimed = untimed - 1
                result = executable.serve(args, kwargs)
            else:
                result = executable.sample(executable, args, kwargs)
        except Exception as error:
            interrupts.reraise(error)
            failed_run = FailedRun(executable, error)
        else:
            if result is MISS:
                return self._dispatch(Call(args, kwargs, executable))
            stats = self._stats
            stats.compiled += 1
            stats.saved += executable.gain
            return result
        # The graph's own time counts as wasted too.
        started = time.perf_counter() - executable.cost
        return self._dispatch(Call(args, kwargs, executable, failed_run, started))

    def _dispatch(self, call: Call) -> object:
        """Serve a call that the latest executable has missed: look for another, or advance."""
        frontend, options = self._pipeline.frontend, self.job.options
        is_strict = options.strict or current_mode() == "strict"
        call.waits = options.waits or (is_strict and not options.when) or frontend.always_waits()
        # During a backoff, the call runs plain without a lookup.
        if not (call.waits or is_strict or call.failed_run) and call.started < self.backoff.until:
            result = self.job.plain_because(self.backoff.why, call.args, call.kwargs)
            self._overhead.earn(time.perf_counter() - call.started)
            return result
        if call.failed_run is None and (why := frontend.why_plain()):
            return self._plain(call, why)

        pipeline = self._pipeline
        call.version = pipeline.entries.version
        if (result := self._lookup(pipeline.entries.shared, call)) is not MISS:
            return result
        entry = pipeline.entry_of(call)
        if not isinstance(entry, Entry):
            return self._plain(call, entry)
        if (
            entry not in pipeline.entries.shared
            and (result := self._lookup([entry], call)) is not MISS
        ):
            return result

        with interrupts.Recovery():
            outcome = self._advance(entry, call)
        if isinstance(outcome, Done):
            return outcome.result
        if outcome is None:  # There is a new executable.
            return self._dispatch(call)
        started = time.perf_counter()
        result = self._plain(call, outcome)
        if call.refused_by is not None:
            call.refused_by.note_call(time.perf_counter() - started)
        if call.failed_run is not None:
            pipeline.note_plain_success(entry, call.failed_run)
        return result

    def _lookup(self, entries: list[Entry], call: Call) -> object:
        """Return the result of the first executable that serves the call, or `MISS`."""
        for entry in entries:
            for executable in entry.executables:
                if executable is call.tried or not call.may_try_another():
                    continue
                try:
                    result = executable.run(call.args, call.kwargs)
                except Exception as error:
                    interrupts.reraise(error)
                    call.failed_run, result = FailedRun(executable, error), MISS
                if result is not MISS:
                    self._overhead.note_served(executable.gain)
                    self._pipeline.admission.note_served(entry.history)
                    self._latest = None if self._is_bypassed() else executable
                    self._stats.compiled += 1
                    self._stats.saved += executable.gain
                    return result
        return MISS

    def _advance(self, own: Entry, call: Call) -> Outcome:
        """Take the next step for a call that no executable has served. `own` is its entry."""
        pipeline = self._pipeline
        if call.failed_run and (own.why_plain or not call.may_try_another()):
            return reasons.GUARDS_FAIL
        step = pipeline.next_step(own, call)
        match step.state:
            case State.COLD | State.TRACED | State.READY:
                outcome = pipeline.trace(own, step.entry, call)
            case State.VALIDATING:
                assert step.subject is not None
                outcome = pipeline.validator.validate(step.subject, call)
            case State.COMPILING | State.PLAIN:
                outcome = step.why
        if step.entry.why_plain or own.why_plain:  # The latest executable may be what was wrong.
            self._latest = None
        return outcome

    def _plain(self, call: Call, why: Why) -> object:
        """Run a call plain. Unless it waits, charge the time that it has lost to the backoff."""
        frontend = self._pipeline.frontend
        replay = call.failed_run.replay if call.failed_run else None

        def plain(why: Why) -> object:
            return frontend.plain(why, call.args, call.kwargs, replay)

        if call.waits:
            return plain(why)
        self._latest = None  # `_serve` does not time its misses, whereas `_dispatch` does.
        return self._overhead.run_plain(plain, why, call.started)

    def run_quietly(self, args: Args, kwargs: Kwargs) -> object:
        """Run a call plain during a backoff, and only count it, since it may be tiny."""
        stats, why = self._stats, self.backoff.why
        stats.plain_calls[why.cause] += 1
        self._overhead.quiet_calls += 1
        if self._is_numpy:
            stats.plain_runs += 1
            result = self.fn(*args, **kwargs)
        else:
            result = self.job.plain(args, kwargs)
        if isinstance(why, Failure):
            stats.fallbacks += 1
        return result

    # For `explain` and `wait`

    def known_failure(self, args: Args, kwargs: Kwargs) -> Failure | None:
        """Return the failure of an earlier call that rules out a graph for this one, if any."""
        return self._pipeline.known_failure(args, kwargs) if self.frontend else None

    def start_waiting(self) -> None:
        """End the backoff and request a lone trace's graph, since the user is about to wait."""
        self.backoff.wake()
        if self.frontend is not None:
            self._pipeline.request_only_trace()

    def finish_waiting(self) -> None:
        """Do what would be too slow in a call, now that no compile is pending."""
        if self.frontend is not None:
            self.frontend.finish_waiting()
            if not all(x.executables or x.why_plain for x in self._pipeline.entries.all()):
                self._overhead.refill()
