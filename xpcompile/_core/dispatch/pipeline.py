"""The steps that take an entry from one `State` to the next.

::

    trace(call, config)  -> Trace | Failure      COLD -> TRACED, until two traces agree
    compile(trace)       -> a graph              COMPILING; here, or in the worker
    link(trace, graph)   -> Executable
    validate(executable) -> accept | refuse      VALIDATING -> READY; skipped if the caller waits

Each failure goes to `next_config`, and once that has nothing left, the entry is PLAIN.

On default settings, the steps are spread over calls. `Pipeline.trace` traces and requests the
graph. The `Validator` then loads and links it, and installs the executable if that passes.

Throughout, `own` is the entry of the call's signature. `entry` is the one that is being advanced,
which is either `own` or a dynamic entry.
"""

import math
import threading
import time
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from xpcompile._core.dispatch.calls import Call, Done, FailedRun, Outcome
from xpcompile._core.dispatch.config import Config
from xpcompile._core.dispatch.entries import Entries, Entry, State
from xpcompile._core.dispatch.frontend import Attempt, Executable, Frontend, Why
from xpcompile._core.dispatch.history import MAX_PATHS, Admission
from xpcompile._core.dispatch.overhead import Overhead
from xpcompile._core.dispatch.retries import Retries
from xpcompile._core.dispatch.validator import Subject, Validator
from xpcompile._core.function import reasons
from xpcompile._core.function.budget import Meter
from xpcompile._core.function.reasons import Reason
from xpcompile._core.function.resolver import library_of
from xpcompile._core.ir.guards import GuardFailure
from xpcompile._core.ir.numbers import Position
from xpcompile._core.trace.trace import Confirmed, Trace
from xpcompile._core.util import interrupts
from xpcompile._core.util.aliases import Args, Kwargs
from xpcompile._core.util.errors import Failure, Hint, as_failure, summary, unloadable

#: How many signatures may be traced at first sight without having been served since, for a caller
#: that waits and for one that does not.
_MAX_UNPAID_WAITING, _MAX_UNPAID = 16, 4
#: A function that had so many calls before its frontend was loaded traces no signature at first
#: sight. It can wait a few more calls to see which ones repeat.
_WELL_USED = 100
#: If a call raises after this many seconds of tracing, its signature runs plain until one returns.
_COSTLY = 0.1


class NextStep(NamedTuple):
    """The state of `entry` for one call, and what goes with it."""

    state: State
    entry: Entry
    #: Why the call runs plain, in the states `COMPILING` and `PLAIN`.
    why: Why | None = None
    #: What to validate, in the state `VALIDATING`.
    subject: Subject | None = None


class Pipeline:
    """Holds the entries of one function, and advances each of them to an executable."""

    def __init__(self, frontend: Frontend, overhead: Overhead) -> None:
        self.frontend, self._overhead = frontend, overhead
        self._job, self._stats = frontend.job, frontend.job.stats
        self.entries, self.admission = Entries(frontend), Admission()
        self._retries = Retries(frontend, self.entries)
        self.validator = Validator(self._job, self.entries, self._retries, overhead)
        self._max_unpaid = 0 if self._stats.dispatched > _WELL_USED else _MAX_UNPAID
        #: The trace that was last compiled. And the function's first trace, for as long as it is
        #: the only one: see `request_only_trace`.
        self._last: Trace | None = None
        self._only: tuple[Confirmed, Config] | None = None
        self._has_traced = False
        #: Guards the entries for the calls that do not wait.
        self._lock = threading.Lock()

    # States

    def entry_of(self, call: Call) -> Entry | Why:
        """Return the entry of a call's signature, or why no graph may serve it."""
        try:
            signature = self.frontend.signature(call.args, call.kwargs, self._retries.latest)
        except Exception as error:  # An argument's own methods may raise anything.
            interrupts.reraise(error)
            return as_failure(error)
        if type(signature) is Reason:
            return signature
        # A caller that waits has a last resort, and no validation. So it has separate entries.
        return self.entries.exact((signature, *self._surroundings(), call.waits))

    def _surroundings(self) -> tuple[Hashable, ...]:
        """Return what tells entries apart, other than the arguments."""
        return self.frontend.mode(), self.frontend.global_floats.changed()

    def next_step(self, own: Entry, call: Call) -> NextStep:
        """Return the state for a call, which is that of its `own` entry or of a dynamic one.

        This also loads a graph that has come back from the worker.
        """
        if own.why_plain is not None:
            return NextStep(State.PLAIN, own, own.why_plain)
        # No call waits for another thread, which may be the one that has made this call.
        if not self._lock.acquire(blocking=False):
            return NextStep(State.COLD if call.waits else State.COMPILING, own, reasons.BUSY)
        try:
            entry = own if own.history.confirmed else self._dynamic_entry(call) or own
            is_trace_due, entry.took_other_path = entry.took_other_path, False
            found = None if is_trace_due else self.validator.find(own, entry, call)
        finally:
            self._lock.release()
        if isinstance(found, Subject):
            return NextStep(State.VALIDATING, entry, subject=found)
        if found is not None:
            return NextStep(State.PLAIN if own.why_plain else State.COMPILING, entry, found)
        if entry.history.unconfirmed:
            return NextStep(State.TRACED, entry)
        return NextStep(State.READY if entry.executables else State.COLD, entry)

    def _dynamic_entry(self, call: Call, static: frozenset[Position] = frozenset()) -> Entry | None:
        """Return the dynamic entry for a call, unless there is none or it is being skipped."""
        args, kwargs, frontend = call.args, call.kwargs, self.frontend
        mode = *kwargs, *map(type, (*args, *kwargs.values())), frontend.mode(), call.waits
        try:
            with (Meter() if call.waits else self._overhead.lookup_meter()).enforced():
                tree = frontend.tree(args, kwargs, self._retries.latest)
            entry = self.entries.dynamic(tree, mode, static)
        except Exception as error:  # The arguments cannot be taken apart, as the trace will report.
            interrupts.reraise(error)
            return None
        if entry is not None and entry.calls_to_skip and not static:
            entry.calls_to_skip -= 1
            return None
        return entry

    def known_failure(self, args: Args, kwargs: Kwargs) -> Failure | None:
        """Return the failure of an earlier call that rules out a graph for this one, if any."""
        key = self.frontend.signature(args, kwargs, self._retries.latest), *self._surroundings()
        for entry in filter(None, (self.entries.known((*key, waits)) for waits in (False, True))):
            if isinstance(entry.why_plain, Failure) and not entry.executables:
                return entry.why_plain
        last = self._stats.failure
        return last if last and last.hint is Hint.OUTAGE and not self._stats.compiled else None

    # Tracing

    def trace(self, own: Entry, entry: Entry, call: Call) -> Outcome:
        """Trace a call for `entry`, if that is worth it, and compile a trace that is confirmed."""
        frontend, history = self.frontend, entry.history
        if own.history.has_raised:
            result = frontend.plain(reasons.RAISES, call.args, call.kwargs, None)
            own.history.has_raised = False
            return Done(result)
        if not frontend.may_compile(is_new=not (history.unconfirmed or call.failed_run)):
            return reasons.GUARDS_FAIL if call.failed_run else reasons.SWITCHED_OFF
        config = self._retries.start(entry, call)
        if not frontend.needs_real_call(config):
            return self._trace_without_call(own, entry, call, config)
        lookup = time.perf_counter() - call.started
        allowance = math.inf if call.waits else self._overhead.available() - lookup
        if allowance < self._overhead.trace_cost:
            return reasons.OVER_BUDGET
        max_unpaid = _MAX_UNPAID_WAITING if call.waits else self._max_unpaid
        not_now = self.admission.why_not(history, max_unpaid)
        if not_now is reasons.UNREPEATED and self._retries.may_read_unrepeated(config):
            return self._read_unrepeated(own, call, replace(config, dynamo=True))
        if why := not_now or frontend.why_unfit(call.args, call.kwargs):
            return why
        if not call.waits:
            self._overhead.spend(time.perf_counter() - call.started)
        with interrupts.from_finalizers(), (meter := Meter(allowance)).enforced():
            return Done(self._trace_real_call(own, entry, call, config, meter))

    def _trace_without_call(self, own: Entry, entry: Entry, call: Call, config: Config) -> Outcome:
        """Compile before the call, as JAX and Dynamo do, so that the new executable serves it."""
        if why := self.frontend.why_unfit(call.args, call.kwargs):
            return why
        if call.has_compiled:  # Another thread has changed something, or the guards never hold.
            own.history.doubts += 1
            if own.history.doubts > 1:
                own.give_up(entry.why_not_traced or Failure("the guards of its graph never hold"))
            return own.why_plain or reasons.GUARDS_FAIL
        with self.frontend.lock():
            if self.entries.version != call.version:
                return None
            meter, call.has_compiled = Meter(), True
            attempt = self.frontend.attempt(call.args, call.kwargs, config, meter, waits=True)
            failure = self._try_configs(own, entry, call, attempt, config)
            self._stats.saved -= meter.cost()
        return None if failure is None else own.why_plain or reasons.TRACING

    def _read_unrepeated(self, own: Entry, call: Call, config: Config) -> Outcome:
        """Try the last resort on calls that never repeat, and that the tracer has no one graph for.

        The tracer can still compile a call that does repeat, so a failure here is no fallback.
        """
        if call.has_compiled or self.frontend.why_unfit(call.args, call.kwargs):
            return reasons.UNREPEATED
        call.has_compiled, own.why_not_traced = True, self._stats.specialized
        attempt = self.frontend.attempt(call.args, call.kwargs, config, Meter(), waits=True)
        try:
            self._accept(attempt.trace(config), own, own, call, config)
        except Failure:
            self._retries.is_unreadable = True
            return reasons.UNREPEATED
        return None

    def _trace_real_call(
        self, own: Entry, entry: Entry, call: Call, config: Config, meter: Meter
    ) -> object:
        """Run the call under the tracer, account for it, and return its result."""
        reason = reasons.GUARDS_FAIL if call.failed_run else reasons.TRACING
        self._stats.plain_calls[reason.cause] += 1
        instance, has_returned, failure = self._job.instance(call.args), False, None
        try:
            attempt = self.frontend.attempt(call.args, call.kwargs, config, meter, waits=call.waits)
            has_returned = True
            failure = self._try_configs(own, entry, call, attempt, config)
        finally:
            own.history.has_raised = not has_returned and meter.cost() > _COSTLY
            is_late = failure is not None and failure.hint is Hint.OUT_OF_TIME
            # To run out of budget does not count against the entry.
            entry.history.fruitless -= is_late
            if call.waits:
                self._stats.saved -= meter.cost()
            else:
                has_trace = has_returned and failure is None
                self._overhead.note_trace(meter, has_trace=has_trace, is_out_of_time=is_late)
        self._stats.failure = failure
        why = own.why_plain if failure and own.why_plain else reason
        self._stats.recount(reason, why)
        self._job.tell(why, instance)
        return attempt.result

    def _try_configs(
        self, own: Entry, entry: Entry, call: Call, attempt: Attempt, config: Config
    ) -> Failure | None:
        """Try one config after another on a call. This is the only loop of retries.

        Returns ``None`` if one succeeds, and otherwise the last failure.
        """
        while True:
            try:
                outcome = attempt.trace(config)
                target = self._target(own, entry, call, config)
                self._accept(outcome, entry, target, call, config)
            except Failure as error:
                failure = error.copy()
            except (ImportError, AttributeError, OSError) as error:
                # Most of the compiler is imported on first use, which is here.
                interrupts.reraise(error)
                failure = unloadable(library_of(self._job.xp), error)
            else:
                self._retries.note_success(entry, target, config)
                return None
            retry = self._retries.after_failure(entry, config, failure)
            if retry is None or not retry.is_at_once:
                break
            config = retry.config

        if failure.hint is not Hint.OUT_OF_TIME:
            entry.set_back()
        # If a graph exists and only some data fail, that counts as a failed guard, and no more.
        if retry is None and (not call.failed_run or entry.history.doubts >= 2):
            entry.executables = [] if call.failed_run else entry.executables
            why = attempt.explained(self._retries.to_report(entry, config, failure))
            own.give_up(self._with_advice(why, call))
        return failure

    def _target(self, own: Entry, entry: Entry, call: Call, config: Config) -> Entry:
        """Return the entry that a trace is for: `entry`, unless `config` made less dynamic."""
        if config.dynamic == entry.positions:
            return entry
        return (self._dynamic_entry(call, config.static) if config.dynamic else None) or own

    def _with_advice(self, why: Why, call: Call) -> Why:
        """Advise ``when="first"`` if, and only if, Dynamo has not been tried and may help."""
        hints = Hint.NEEDS_WAITING, Hint.CHANGES_STATE, Hint.READS_DATA
        if not isinstance(why, Failure) or why.hint not in hints:
            return why
        may_help = self.frontend.has_last_resort and not call.waits
        return why.copy(hint=Hint.NEEDS_WAITING if may_help else Hint.NONE)

    # Compiling

    def _accept(
        self, outcome: Trace | Executable, entry: Entry, target: Entry, call: Call, config: Config
    ) -> None:
        """Add a trace to the history of `target`, and compile it once a second one agrees.

        An executable, from JAX or Dynamo, is installed at once. Raises a `Failure`.
        """
        if isinstance(outcome, Executable):
            if self._stats.graph is not None:
                self._stats.graph.why_not_traced = entry.why_not_traced
            self.entries.share(target)
            return self.entries.install(target, outcome, self._job.options.max_graphs)
        trace, history, args, kwargs = outcome, target.history, call.args, call.kwargs
        with self.frontend.lock() if call.waits else self._lock:
            self.frontend.global_floats.add(trace.prologue.floats())
            history.require_general_enough(trace, config)
            is_confirmed = history.confirms(trace, args, kwargs, has_failed=bool(call.failed_run))
            is_first, self._has_traced, self._only = not self._has_traced, True, None
            if not (is_confirmed or is_first):
                return None
            confirmed = Confirmed(
                trace, self._job.describe(args, kwargs), self._novelty(trace, call)
            )
            try:
                if is_confirmed:
                    self._compile(confirmed, target, config, waits=call.waits)
                elif call.waits:
                    # The graph serves only once the trace is confirmed. But the delay, and any
                    # error of the backend, should come on the first call, where they are expected.
                    self.frontend.compile(confirmed)
                else:
                    self._only = confirmed, config
            except Failure:
                history.unconfirmed = []
                raise
        return None

    def _compile(self, confirmed: Confirmed, entry: Entry, config: Config, *, waits: bool) -> None:
        """Compile a confirmed trace if the caller waits, or else request its graph."""
        if waits:
            executable = self.frontend.compile(confirmed)
            self.entries.install(entry, executable, MAX_PATHS)
            self._retries.note_graph(entry, config, executable.specialized)
        else:
            candidate = self.frontend.request(confirmed, config)
            entry.candidates = [candidate, *entry.candidates[: MAX_PATHS - 1]]
        self._last, entry.setbacks = confirmed.trace, 0
        entry.history.accept(confirmed.trace)

    def request_only_trace(self) -> None:
        """Request the graph of a lone, unconfirmed trace. Users often `wait` after one call."""
        only, self._only = self._only, None
        if only is not None and self._lock.acquire(timeout=1):
            try:
                with suppress(Failure):  # The next call meets it again.
                    self.frontend.request(*only)
            finally:
                self._lock.release()

    def _novelty(self, trace: Trace, call: Call) -> str:
        """Return why a trace needs another graph, for the log if no argument has changed."""
        if self._last and (changed := self._last.prologue.first_change(call.args, call.kwargs)):
            return f"{changed} changed"
        is_same_path = self._last is None or self._last.notes.path == trace.notes.path
        return "an earlier graph was of no use" if is_same_path else "the data took another path"

    def note_plain_success(self, own: Entry, run: FailedRun) -> None:
        """Drop a graph that covers all paths if it has raised where the plain call has not."""
        if run.executable.has_all_paths and not isinstance(run.error, GuardFailure):
            self.entries.drop(lambda x: x is run.executable)
            own.give_up(failure := Failure(f"its compiled graph failed ({summary(run.error)})"))
            self._stats.recount(reasons.GUARDS_FAIL, failure)
            self._job.tell(failure)
