"""Loads the graphs that have come from the worker, and lets those serve that pass validation."""

from __future__ import annotations

import functools
import time
from typing import TYPE_CHECKING, NamedTuple

from xpcompile._core.dispatch.calls import Call, Done, Outcome
from xpcompile._core.dispatch.entries import Entries, Entry
from xpcompile._core.dispatch.frontend import Why
from xpcompile._core.dispatch.history import MAX_PATHS
from xpcompile._core.dispatch.overhead import Overhead
from xpcompile._core.dispatch.retries import Retries
from xpcompile._core.dispatch.timings import QUICK, Timing, ValidationResult
from xpcompile._core.function import reasons
from xpcompile._core.function.job import Job
from xpcompile._core.util import compat, interrupts
from xpcompile._core.util.errors import Failure, Hint

if TYPE_CHECKING:
    from xpcompile._core.dispatch.candidates import Candidate
    from xpcompile._core.dispatch.validation import Validation

#: The seconds for importing Inductor, where a graph cannot be loaded without.
_IMPORTING_INDUCTOR = 3.0


class Subject(NamedTuple):
    """A candidate that fits a call, and its validation's result so far for the call's sizes."""

    entry: Entry
    candidate: Candidate
    result: ValidationResult


class Validator:
    """Takes the candidates of one function from `COMPILING` through `VALIDATING` to `READY`."""

    def __init__(self, job: Job, entries: Entries, retries: Retries, overhead: Overhead) -> None:
        self._job, self._stats = job, job.stats
        self._entries, self._retries, self._overhead = entries, retries, overhead

    # Loading

    def find(self, own: Entry, entry: Entry, call: Call) -> Subject | Why | None:
        """Return what a call can validate, or why it has to run plain meanwhile, if either."""
        for candidate in entry.candidates:
            if why := self._load(own, entry, candidate, call, kernels=False):
                return why
            if result := candidate.result_for(call.args, call.kwargs):
                if result.refusal is None:
                    why = self._load(own, entry, candidate, call, kernels=True)
                return why or Subject(entry, candidate, result)
        return None

    def _load(
        self, own: Entry, entry: Entry, candidate: Candidate, call: Call, *, kernels: bool
    ) -> Why | None:
        """Link a candidate's guards if its graph has come, or after that load its `kernels`.

        Returns why the call has to run plain, if so.
        """
        if candidate.future.is_pending:
            from xpcompile._core.cache import compile_queue

            compile_queue.give_way()
            if candidate.future.is_pending:
                return reasons.COMPILING
        is_done = candidate.is_loaded if kernels else candidate.is_linked
        if is_done or not candidate.has_present_settings():
            return None
        imports = kernels and candidate.future.needs_inductor and not compat.has_loaded_inductor()
        if self._overhead.available() < (_IMPORTING_INDUCTOR if imports else 0):
            return reasons.OVER_BUDGET
        started = time.perf_counter()
        try:
            if kernels:
                candidate.load()
            else:
                specialized = candidate.link(self._stats.name)
        except Failure as error:
            failure = error.copy()
            entry.candidates, entry.history.confirmed, entry.history.unconfirmed = [], [], []
            retry = self._retries.after_failure(entry, candidate.config, failure)
            if retry is None:
                own.give_up(self._retries.to_report(entry, candidate.config, failure))
            entry.config = retry and retry.config
            return own.why_plain or reasons.COMPILING
        finally:
            self._overhead.spend(seconds := time.perf_counter() - started)
            call.started += seconds  # The budget has paid for this, so the backoff must not.
        if not candidate.is_linked:
            return reasons.COMPILING
        if not kernels:
            self._retries.note_graph(entry, candidate.config, specialized)
        return None

    # Validating

    def validate(self, subject: Subject, call: Call) -> Outcome:
        """Run the call plain and the graph beside it, to learn whether the graph may serve."""
        _, candidate, result = subject
        if result.refusal is not None:
            call.refused_by = result
            return result.refusal
        if result.gain is not None:  # The same graph has passed for another trace.
            self._admit(subject)
            return None
        plain = functools.partial(
            self._job.plain_because, reasons.VALIDATING, call.args, call.kwargs
        )
        # The graph has been checked and timed. Beside a quick call, it would distort the timing.
        if result.is_about_quick_calls:
            value, seconds = candidate.graph.timed(plain)
            self._weigh(subject, result.timings[-1]._replace(plain=seconds), is_last=False)
            return Done(value)
        if result.attempts and self._overhead.available() < result.needed:
            return reasons.OVER_BUDGET
        validation = candidate.validation()
        if validation.would_disturb():
            return reasons.SHARED_GENERATOR
        if not validation.admits(call.args, call.kwargs):
            return reasons.GUARDS_FAIL
        with interrupts.from_finalizers():
            result.attempts += 1
            value = validation.time_plain(plain)
            self._judge(subject, validation, call, value)
        return Done(value)

    def _judge(self, subject: Subject, validation: Validation, call: Call, value: object) -> None:
        """Run the graph after the plain call. Weigh its timing, or refuse it if it is wrong."""
        entry, candidate, result = subject
        started, spare = time.perf_counter(), self._overhead.available()
        try:
            timing, failure = validation.judge(call.args, call.kwargs, value, spare), None
        except Failure as error:
            timing, failure = None, error.copy()
        seconds = time.perf_counter() - started
        # The first validation of a graph comes on top of the budget, unless that needs more runs.
        paid = seconds if result.attempts > 1 else validation.extra_seconds
        self._overhead.spend(paid)
        self._stats.saved -= seconds - paid
        if failure is None:
            entry.took_other_path = timing is None
            if timing is None:
                return self._job.tell(reasons.GUARDS_FAIL)
            is_last = self._overhead.available() < seconds and timing.plain >= QUICK
            return self._weigh(subject, timing, is_last=is_last)
        if failure.hint is Hint.OUT_OF_TIME:
            result.needed = 2 * max(spare, seconds)
            return None
        candidate.refuse(failure)
        for other in (entry, *self._entries.drop(lambda x: x.name == candidate.future.name)):
            other.give_up(failure)
        self._retries.specialize(entry, entry.positions, failure)
        self._stats.recount(reasons.VALIDATING, failure)
        return self._job.tell(failure)

    def _weigh(self, subject: Subject, timing: Timing, *, is_last: bool) -> None:
        """Add a timing to the validation's result, and admit the graph if it has won."""
        entry, candidate, result = subject
        self._overhead.earn(timing.plain)
        result.weigh(timing, is_last=is_last)
        candidate.remember(result)
        if result.gain is not None and candidate in entry.candidates:
            self._admit(subject)

    def _admit(self, subject: Subject) -> None:
        """Install a validated graph. It also stays a candidate, for later validations."""
        entry, candidate, result = subject
        self._entries.install(entry, candidate.admit(result), MAX_PATHS)
        self._overhead.note_ready()
