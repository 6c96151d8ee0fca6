"""One function on one array library, until and after the compiler for that has been loaded."""

import functools
import sys
import time
from weakref import WeakKeyDictionary

from xpcompile._api.libraries import compiler_for
from xpcompile._core.function import context, reasons
from xpcompile._core.function.budget import BUDGET
from xpcompile._core.function.job import Compiler, Job
from xpcompile._core.function.options import current_mode
from xpcompile._core.function.resolver import library_of
from xpcompile._core.function.stats import LINGERING, RunningStats
from xpcompile._core.util.aliases import Args, Function, Kwargs
from xpcompile._core.util.errors import Failure
from xpcompile._core.util.origin import code_of

#: Seconds that an import of torch is taken to cost.
_IMPORTING_TORCH = 1.3
#: Once so many closures or partials in a row have had only a few calls, the next start out plain.
_MANY_IN_A_ROW, _FEW_CALLS = 32, 8
#: By its code: the function that was made last, and how many before it have hardly been used.
_last_made: WeakKeyDictionary[object, tuple[RunningStats, int]] = WeakKeyDictionary()


class Process:
    """What all functions have done together."""

    #: Seconds of plain NumPy calls that would have gone through torch if it had been imported.
    numpy_seconds = 0.0

    @classmethod
    def stop_putting_off(cls) -> None:
        """For a program that has chosen to wait for its graphs."""
        cls.numpy_seconds = _IMPORTING_TORCH
        _last_made.clear()


class Target:
    """`run` is the quickest way to run a call just now."""

    compiler: Compiler | None = None

    def __init__(self, job: Job) -> None:
        self.job, self.fn, self.pace = job, job.fn, job.pace
        library = library_of(job.xp)
        self._is_numpy = is_numpy = library == "numpy"
        #: Plain NumPy needs no context: it is what control flow assumes anyway.
        self.direct = is_numpy and job.options.numpy == "plain"
        self.run: Function = self._start
        if job.options.when == "hot" and not self.direct:
            self._spent, self._cost, self.run = 0.0, _expected_cost(job), self._until_hot
        elif is_numpy and not self.direct and not job.options.compiles_in_call:
            self.run = self._until_torch_pays
        if library in ("numpy", "torch") and not (self.direct or job.options.compiles_in_call):
            self._throwaways = _count_throwaways(job)
            if self._throwaways >= _MANY_IN_A_ROW:
                self._after_reuse, self.run = self.run, self._until_reused

    def rest(self, args: Args, kwargs: Kwargs) -> object:
        """The plain call, while the pace is quiet. It may be tiny, so this does the least."""
        stats, why = self.job.stats, self.pace.why
        stats.plain_calls[why.cause] += 1
        if self._is_numpy:
            stats.plain_runs += 1
            result = self.fn(*args, **kwargs)
        else:
            result = self.job.plain(args, kwargs)
        if isinstance(why, Failure):
            stats.fallbacks += 1
        return result

    def _start(self, args: Args, kwargs: Kwargs) -> object:
        # Threads that race here must all end up with the same compiler.
        compiler = vars(self).setdefault("compiler", compiler_for(self.job))
        if compiler is None:
            self.run = functools.partial(self.job.plain_because, reasons.NO_COMPILER)
        else:
            from xpcompile._api.defaults import with_defaults  # A plain job loads less.

            self.run = with_defaults(self.job, compiler.run)
        return self.run(args, kwargs)

    def _until_reused(self, args: Args, kwargs: Kwargs) -> object:
        # Setting up a compiler takes longer than many a call, and no budget has a say in that.
        stats = self.job.stats
        if stats.dispatched > _FEW_CALLS or current_mode() == "strict":
            self.run = self._after_reuse
            return self.run(args, kwargs)
        result = self.job.plain_because(reasons.MADE_ANEW, args, kwargs)
        if self._throwaways == LINGERING and stats.dispatched == 1:
            stats.warn_of_lingering(reasons.MADE_ANEW)
        return result

    def _until_hot(self, args: Args, kwargs: Kwargs) -> object:
        # Compiling once the plain calls have cost as much as a compile is never more than twice
        # as slow as the better of never compiling and compiling at once.
        if self._spent >= self._cost:
            return self._start(args, kwargs)
        started = time.perf_counter()
        try:
            return self.job.plain_because(reasons.NOT_WORTH_COMPILING, args, kwargs)
        finally:
            self._spent += time.perf_counter() - started

    def _until_torch_pays(self, args: Args, kwargs: Kwargs) -> object:
        is_due = Process.numpy_seconds >= _IMPORTING_TORCH or "torch" in sys.modules
        if is_due or current_mode() == "strict":
            return self._start(args, kwargs)
        started = time.perf_counter()
        try:
            return self.job.plain_because(reasons.NOT_WORTH_IMPORTING, args, kwargs)
        finally:
            if context.CURRENT.get().xp is None:  # Otherwise the call around this one counts it.
                seconds = time.perf_counter() - started
                Process.numpy_seconds += seconds
                BUDGET.earn(seconds)


def _count_throwaways(job: Job) -> int:
    """How many functions with this one's code have just been made, and hardly been used."""
    key = code_of(job.parameters.fn) or type(job.parameters.fn)
    last, count = _last_made.get(key, (None, 0))
    is_unused = last is not None and last.dispatched <= _FEW_CALLS and not last.graphs
    count = count + 1 if is_unused else 0
    _last_made[key] = job.stats, count
    return count


def _expected_cost(job: Job) -> float:
    """Seconds for a compile with a warm disk cache. Most of the first goes to loading Inductor."""
    if job.xp.__name__ == "jax.numpy":
        return 0.1
    return 1.5 if RunningStats.has_compiled_in_call else 4.0
