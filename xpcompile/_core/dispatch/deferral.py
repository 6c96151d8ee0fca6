"""Puts off loading a compiler, for as long as a function's calls have not paid for that."""

import time
from weakref import WeakKeyDictionary

from xpcompile._core.backend.options import default_backend
from xpcompile._core.function import reasons
from xpcompile._core.function.job import Job
from xpcompile._core.function.options import current_mode
from xpcompile._core.function.reasons import Reason
from xpcompile._core.function.resolver import library_of
from xpcompile._core.function.stats import LINGERING, RunningStats
from xpcompile._core.util import compat
from xpcompile._core.util.aliases import Args, Kwargs
from xpcompile._core.util.origin import code_of

#: Once so many closures or partials in a row have had only a few calls, the next start out plain.
_MANY_IN_A_ROW, _FEW_CALLS = 32, 8
#: For each code object: the stats of its latest function, and how many before that were unused.
_last_made: WeakKeyDictionary[object, tuple[RunningStats, int]] = WeakKeyDictionary()


class Deferral:
    """Runs a function's first calls plain, until it is worth loading the compiler."""

    def __init__(self, job: Job) -> None:
        self._job, self._library, self._seconds = job, library_of(job.xp), 0.0
        self._is_auto = self._library in ("numpy", "torch") and not job.options.waits
        self._throwaways = _count_throwaways(job) if self._is_auto else 0

    def has_budget(self) -> bool:
        """Return whether the call goes by the budget, as far as xpcompile's own options say."""
        return self._is_auto and current_mode() != "strict"

    def reason(self) -> Reason | None:
        """Return why the compiler is not to be loaded for this call, if so."""
        if self._job.options.when == "hot":
            # To compile once the plain calls have cost as much as a compile is never more than
            # twice as slow as the better of never compiling and compiling at once.
            return reasons.NOT_WORTH_COMPILING if self._seconds < self._compile_cost() else None
        if not self.has_budget():
            return None
        # Setting up a compiler takes longer than many a call, and would use up the budget.
        if self._throwaways >= _MANY_IN_A_ROW and self._job.stats.dispatched <= _FEW_CALLS:
            return reasons.MADE_ANEW
        return None

    def plain(self, why: Reason, args: Args, kwargs: Kwargs) -> object:
        """Run a call plain, and count its time."""
        stats, started = self._job.stats, time.perf_counter()
        try:
            result = self._job.plain_because(why, args, kwargs)
        finally:
            self._seconds += time.perf_counter() - started
        if why is reasons.MADE_ANEW and self._throwaways == LINGERING and stats.dispatched == 1:
            stats.warn_of_lingering(why)
        return result

    def _compile_cost(self) -> float:
        """Return the seconds of a compile with a warm disk cache. The first loads Inductor."""
        if self._library == "jax.numpy":
            return 0.1
        return 1.5 if RunningStats.has_compiled_in_call else 4.0


def is_urgent() -> bool:
    """Return whether torch's own switches have a say in even a function's first call."""
    return compat.stance() != ("default", None) or default_backend() != "inductor"


def forget_throwaways() -> None:
    """Let the next functions start afresh, however many before them were hardly used."""
    _last_made.clear()


def _count_throwaways(job: Job) -> int:
    """Return how many functions in a row were made from this one's code, and hardly used."""
    key = code_of(job.parameters.fn) or type(job.parameters.fn)
    last, count = _last_made.get(key, (None, 0))
    is_unused = last is not None and last.dispatched <= _FEW_CALLS and not last.graphs
    count = count + 1 if is_unused else 0
    _last_made[key] = job.stats, count
    return count
