"""Keeps the search for a graph from slowing down calls that end up running plain.

Looking up a call takes microseconds, which is much for a tiny function, and a graph whose flag
fails has run in vain. Once such waste outweighs what graphs have saved lately, the function
*backs off*: for a while, its calls run plain without a lookup.
"""

from xpcompile._core.function.reasons import UNFINISHED, Reason
from xpcompile._core.util.errors import Failure

#: A backoff lasts this many times as long as the waste before it.
_FACTOR = 30
#: Seconds of waste that are put up with, if no graph has saved more in one call.
_TOLERANCE = 2e-3


class Backoff:
    """Balances one function's wasted time against its savings, and says when to back off."""

    def __init__(self) -> None:
        #: The ``time.perf_counter()`` at which the backoff ends, and the reason given until then.
        self.until = 0.0
        self.why: Reason | Failure = UNFINISHED
        #: This equals `until` if calls need only be counted meanwhile, and is otherwise zero.
        self.quiet_until = 0.0
        self._balance = _TOLERANCE

    def credit(self, calls: int, gain: float) -> None:
        """Add the savings of some calls that a graph has served, `gain` seconds each."""
        ceiling = _TOLERANCE + 4 * gain
        self._balance = max(self._balance, min(self._balance + calls * gain, ceiling))

    def debit(
        self,
        waste: float,
        why: Reason | Failure,
        now: float,
        is_quiet: bool = False,
        excess: float = 0.0,
    ) -> None:
        """Subtract the seconds wasted before a plain call, and back off if they are too many.

        `excess` is how much all functions together have wasted above their share.
        """
        self._balance -= waste
        if self._balance < 0 or excess:
            self.until, self.why, self._balance = now + _FACTOR * max(waste, excess), why, 0.0
            self.quiet_until = self.until if is_quiet else 0.0

    def wake(self) -> None:
        """End the backoff, and start with a fresh balance."""
        self.until, self.quiet_until, self._balance = 0.0, 0.0, _TOLERANCE
