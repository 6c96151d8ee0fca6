"""How much time ``when="auto"`` may spend on anything but running the user's calls.

A job may take 1.2 times its plain time plus 0.5 s. The rates here use up about half of that, and
leave the rest for loading xpcompile, looking up each call, and sharing a core with the worker.
"""

import math
import time

from xpcompile._core.errors import OutOfTime

#: Seconds that are there from the start, and that come back while the program does other things.
_RESERVE = 0.25
_REFILL_RATE = 0.04
#: What each second of plain calls adds, without limit.
_EARNING_RATE = 0.08


class Budget:
    """Seconds, shared by all the functions of a process."""

    def __init__(self) -> None:
        self._seconds = _RESERVE
        self._updated = time.perf_counter()

    def available(self) -> float:
        now = time.perf_counter()
        refilled = min(self._seconds + _REFILL_RATE * (now - self._updated), _RESERVE)
        self._seconds, self._updated = max(self._seconds, refilled), now
        return self._seconds

    def earn(self, plain_seconds: float) -> None:
        self._seconds += _EARNING_RATE * plain_seconds

    def spend(self, seconds: float) -> None:
        self._seconds -= seconds

    def refill(self) -> None:
        """For a program that has chosen to wait, and so starts a new job after that."""
        self._seconds = max(self._seconds, _RESERVE)


BUDGET = Budget()


class Meter:
    """Estimates what watching one call adds to it, which may be `allowance` seconds at most.

    The clock cannot tell that from the call's own work, its imports or a garbage collection. So the
    watchers also `charge` a generous price for each thing that they see, and the lesser counts.
    """

    def __init__(self, allowance: float = math.inf) -> None:
        self.allowance = allowance
        self._started = time.perf_counter()
        self._charged = 0.0
        #: The cost up to the end of the call, and the time of that. What follows is all cost.
        self._end: tuple[float, float] | None = None

    def charge(self, seconds: float) -> None:
        """For work that has been done. Raises `OutOfTime`."""
        self._charged += seconds
        if self._charged > self.allowance:
            self.require(0.0)

    def require(self, upcoming: float) -> None:
        """Raise `OutOfTime` unless there is room for so many more seconds."""
        if self.cost() + upcoming > self.allowance:
            raise OutOfTime

    def end_call(self) -> None:
        self._end = self._end or (self.cost(), time.perf_counter())

    def elapsed(self) -> float:
        return time.perf_counter() - self._started

    def cost(self) -> float:
        if self._end is None:
            return min(self.elapsed(), self._charged)
        return self._end[0] + time.perf_counter() - self._end[1]
