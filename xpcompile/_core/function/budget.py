"""How much time ``when="auto"`` may spend on anything but running the user's calls.

A job may take 1.2 times its plain time plus 0.5 s. The rates here leave a part of that for loading
xpcompile, looking up each call, and sharing a core with the worker.
"""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from xpcompile._core.function import pending
from xpcompile._core.util.cleanup import Cleanup
from xpcompile._core.util.errors import out_of_time

#: Seconds that are there from the start, and that come back while the program does other things.
_RESERVE = 0.25
_REFILL_RATE = 0.04
#: What each second of plain calls adds, without limit, and what it adds beside a busy worker.
_EARNING_RATE, _RATE_BESIDE_WORKER = 0.14, 0.06
#: What each second adds that graphs are estimated to have saved.
_SAVING_RATE = 0.5
#: The share of the time that all functions together may waste on looking for a graph that they do
#: not have, and the seconds that are put up with on top of that.
_WASTE_RATE, _TOLERATED_WASTE = 0.03, 0.02
#: A walk looks at the clock once in so many steps, so a short one is never stopped.
_BATCH = 512


class Budget:
    """The seconds that may be spent on tracing and loading, shared by a process's functions."""

    def __init__(self) -> None:
        self._seconds = _RESERVE
        self._wasted = 0.0
        #: How many functions the job has set up.
        self.functions = 0
        self._updated = time.perf_counter()

    def available(self) -> float:
        """Return the seconds that are left, which are negative after an overrun."""
        excess = self.waste(0.0)
        return self._seconds - excess

    def waste(self, seconds: float) -> float:
        """Count a lookup that had no graph to find. Return the seconds of too much waste by now."""
        now = time.perf_counter()
        passed, self._updated = now - self._updated, now
        self._seconds = max(self._seconds, min(self._seconds + _REFILL_RATE * passed, _RESERVE))
        self._wasted = max(self._wasted - _WASTE_RATE * passed, 0.0) + seconds
        return max(self._wasted - _TOLERATED_WASTE, 0.0)

    def earn(self, plain_seconds: float) -> None:
        """Add a share of the time that plain calls have taken."""
        rate = _EARNING_RATE if pending.is_idle() else _RATE_BESIDE_WORKER
        self._seconds += rate * plain_seconds

    def save(self, seconds: float) -> None:
        """Add a share of the time that graphs have saved."""
        self._seconds += _SAVING_RATE * seconds

    def spend(self, seconds: float) -> None:
        self._seconds -= seconds

    def refill(self, seconds: float = _RESERVE) -> None:
        """Top up to `seconds`, for a program that has chosen to wait and so starts a new job."""
        self._seconds, self._wasted, self.functions = max(self._seconds, seconds), 0.0, 0


BUDGET = Budget()


class Meter:
    """Estimates the overhead of tracing one call, and limits it to `allowance` seconds.

    The clock cannot tell overhead from the call's own work, its imports or a garbage collection. So
    the parts of the tracer also `charge` a generous price for each thing that they see, and the
    lesser of the two figures counts.
    """

    def __init__(self, allowance: float = math.inf) -> None:
        self.allowance = allowance
        self._created = self._since = time.perf_counter()
        #: The cost up to `_since`, and what has been charged after it if a call is running.
        self._base = 0.0
        self._charged: float | None = None
        #: Whether the trace has been given up, so that there is no point in watching the rest.
        self.is_abandoned = False

    @contextmanager
    def calling(self) -> Iterator[None]:
        """Mark where the user's call runs. Outside of this block, all time counts as overhead."""
        self._checkpoint(0.0)
        try:
            yield
        finally:
            self._checkpoint(None)

    @contextmanager
    def enforced(self) -> Iterator[None]:
        """Have `require_time` go by this meter inside the block, except in the user's call."""
        with Cleanup(_ENFORCED.set, _ENFORCED.get()):
            _ENFORCED.set(self)
            yield

    @property
    def is_calling(self) -> bool:
        return self._charged is not None

    def _checkpoint(self, charged: float | None) -> None:
        self._base, self._since, self._charged = self.cost(), time.perf_counter(), charged

    def charge(self, seconds: float) -> None:
        """Count work that has been done. Raise a `Failure` if the allowance is exceeded."""
        if self._charged is not None:
            self._charged += seconds
        self.require(0.0)

    def charge_all(self) -> None:
        """Count the whole time of the running call, which is not the user's own."""
        self.charge(math.inf)

    def plain_seconds(self) -> float:
        """Return the estimated time of the user's own call."""
        return time.perf_counter() - self._created - self.cost()

    def add(self, seconds: float) -> None:
        """Count work that is about to be done and will not be charged. Raise if it is too much."""
        self.require(seconds)
        self._base += seconds

    def require(self, upcoming: float) -> None:
        """Raise a `Failure` unless the allowance has room for `upcoming` more seconds."""
        if self.cost() + upcoming > self.allowance:
            raise out_of_time()

    def cost(self) -> float:
        """Return the estimated overhead so far, in seconds."""
        seconds = time.perf_counter() - self._since
        return self._base + (seconds if self._charged is None else min(seconds, self._charged))


_ENFORCED: ContextVar[Meter | None] = ContextVar("xpcompile meter", default=None)


def require_time(steps: int) -> None:
    """Let a walk that has taken so many steps go on, or raise a `Failure` if its time is up."""
    if steps % _BATCH == _BATCH - 1 and (meter := _ENFORCED.get()) and not meter.is_calling:
        meter.require(0.0)
