"""Remembers which `Config` has worked for a function's entries, and why others have not."""

from dataclasses import replace

from xpcompile._core.dispatch.calls import Call
from xpcompile._core.dispatch.config import Config, Retry, next_config
from xpcompile._core.dispatch.entries import Entries, Entry
from xpcompile._core.dispatch.frontend import Frontend
from xpcompile._core.ir.numbers import DATA, Position
from xpcompile._core.util.errors import Failure, Hint


class Retries:
    """Keeps the results of `next_config`, so that no call repeats what an earlier one has tried."""

    def __init__(self, frontend: Frontend, entries: Entries) -> None:
        self._frontend, self._entries, self._stats = frontend, entries, frontend.job.stats
        #: The function-wide part of the last config. New entries start from it.
        self.latest = Config()
        #: Whether Dynamo has failed on a call that the tracer had no dynamic graph for.
        self.is_unreadable = False

    def start(self, entry: Entry, call: Call) -> Config:
        """Return the first config to try on a call of `entry`."""
        frontend = self._frontend
        config, prospects = entry.config or self.latest, frontend.prospects
        # A loop is likely to need rewriting, and is slow to trace as it is written. But a caller
        # that waits has no validation to tell if the rewritten one is slower, so it tries the loop
        # as written first.
        tries_as_written = call.waits and frontend.needs_real_call(self.latest)
        is_likely = entry.config is None and prospects.may_loop and not tries_as_written
        loops = True if is_likely else config.loops
        may_use_dynamo = frontend.has_last_resort and call.waits and not call.failed_run
        return replace(
            config,
            varying=entry.positions,
            loops=loops,
            is_rewritable=prospects.is_rewritable,
            conversions=self.latest.conversions,  # Signatures depend on these.
            dynamo=(config.dynamo or None) if may_use_dynamo else False,
        )

    def may_read_unrepeated(self, config: Config) -> bool:
        """Return whether Dynamo may yet make dynamic what the tracer has had to specialize."""
        return (
            config.dynamo is None and self._stats.specialized is not None and not self.is_unreadable
        )

    def after_failure(self, entry: Entry, config: Config, failure: Failure) -> Retry | None:
        """Return the `next_config` after a failure, and note on `entry` what that gives up."""
        retry = next_config(config, failure)
        if retry is None or retry.is_at_once:
            # Unrolling is a guess, so the failure before that says more. So does the one for
            # which a library's loop has been left as it is.
            is_echo = config.unrolled or (
                failure.suspects.functions and not config.rewrites_libraries
            )
            if config.loops and not is_echo and not config.dynamo:
                entry.why_not_rewritten = failure
        else:
            entry.config, self.latest = retry.config, retry.config.for_other_calls()
        if retry is not None and retry.config.dynamic < config.dynamic:
            entry.why_static = failure
        if retry is not None and retry.config.dynamo:
            entry.why_not_traced = self.to_report(entry, config, failure)
        return retry

    def to_report(self, entry: Entry, config: Config, failure: Failure) -> Failure:
        """Return the failure that tells the user most, where `failure` is the last."""
        if config.dynamo and failure.hint not in (Hint.BACKEND, Hint.OUTAGE, Hint.NO_ROOM):
            return entry.why_not_traced or failure
        is_as_expected = failure.hint is Hint.CONTROL_FLOW and entry.why_not_rewritten
        return is_as_expected or failure

    def note_success(self, entry: Entry, target: Entry, config: Config) -> None:
        """Note that a call of `entry` has been traced with `config`, for the entry `target`."""
        self.latest = config.for_other_calls()
        self._stats.not_rewritten = entry.why_not_rewritten if config.loops is False else None
        if config.dynamo:  # Dynamo finds out for itself what is dynamic.
            entry.config, entry.setbacks = config, 0
            target.why_not_traced = entry.why_not_traced
        elif target is not entry:
            entry.set_back()
            # One call's failure is no reason to give up all of an entry that has served others.
            if entry.why_static and (config.dynamic or not entry.history.has_served):
                self.specialize(entry, config.varying & config.static, entry.why_static)
            target.why_not_rewritten = entry.why_not_rewritten
        target.config = replace(config, static=frozenset(), doubts=0)

    def note_graph(self, entry: Entry, config: Config, specialized: frozenset[Position]) -> None:
        """Share a graph that may serve other signatures, and note what it has specialized."""
        if config.dynamic or config.loops:
            self._entries.share(entry)
        if specialized:
            cause = "one of its operators needs the very value of a size or number that changes"
            self.specialize(entry, specialized, Failure(cause))

    def specialize(self, entry: Entry, positions: frozenset[Position], why: Failure) -> None:
        """Give each value of some sizes and numbers a graph of its own from now on."""
        if entry.variation is not None:
            entry.variation.specialized |= positions
            self._stats.specialized = why
        if DATA in positions:
            self.latest = replace(self.latest, reads=False)
            entry.config = entry.config and replace(entry.config, reads=False)
