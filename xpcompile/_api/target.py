"""One function on one array library, until and after the compiler for that has been loaded."""

import functools
import sys
import time

from xpcompile._api.libraries import compiler_for
from xpcompile._core import context, reasons
from xpcompile._core.aliases import Args, Function, Kwargs
from xpcompile._core.job import Compiler, Job
from xpcompile._core.ledger import Ledger
from xpcompile._core.options import current_mode
from xpcompile._core.resolver import library_of

#: Seconds that an import of torch is taken to cost.
_IMPORTING_TORCH = 1.5


class Process:
    """What all functions have done together."""

    #: Seconds of plain NumPy calls that would have gone through torch if it had been imported.
    numpy_seconds = 0.0

    @classmethod
    def stop_putting_off_torch(cls) -> None:
        cls.numpy_seconds = _IMPORTING_TORCH


class Target:
    """`run` is the quickest way to run a call just now."""

    compiler: Compiler | None = None

    def __init__(self, job: Job) -> None:
        self.job, self.fn = job, job.fn
        is_numpy = library_of(job.xp) == "numpy"
        #: Plain NumPy needs no context: it is what control flow assumes anyway.
        self.direct = is_numpy and job.options.numpy == "plain"
        self.run: Function = self._start
        if job.options.when == "hot" and not self.direct:
            self._spent, self._cost, self.run = 0.0, _expected_cost(job), self._until_hot
        elif is_numpy and not self.direct and not job.options.compiles_in_call:
            self.run = self._until_torch_pays

    def _start(self, args: Args, kwargs: Kwargs) -> object:
        # Threads that race here must all end up with the same compiler.
        compiler = vars(self).setdefault("compiler", compiler_for(self.job))
        plain = functools.partial(self.job.plain_because, reasons.NO_COMPILER)
        self.run = compiler.run if compiler else plain
        return self.run(args, kwargs)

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
                Process.numpy_seconds += time.perf_counter() - started


def _expected_cost(job: Job) -> float:
    """Seconds for a compile with a warm disk cache. Most of the first goes to loading Inductor."""
    if job.xp.__name__ == "jax.numpy":
        return 0.1
    return 1.5 if Ledger.has_compiled_in_call else 4.0
