"""Decides from timings whether a graph is quicker than the plain call, and when to ask again."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from xpcompile._core.function import reasons
from xpcompile._core.function.reasons import Reason
from xpcompile._core.util.errors import Failure

#: One timing is noisy, so a graph that is not within this share of the plain time gets more.
_CLEAR_WIN, _MAX_TIMINGS = 0.7, 3
#: The first plain call after loading a graph can take twice as long as usual, or this much longer.
_COLD_START = 2e-3
#: A validation empties the processor's caches, which can cost its plain call this much as well.
#: A call that is shorter still always seems slower than it is, so only a clear win over it counts.
_COLD_CACHES = 1e-4
#: A plain call that has taken less than this is timed again with no graph beside it.
QUICK = 1e-3
#: On cold caches such a call takes several times as long, whereas the graph is timed warm. Unless
#: the graph needs less than this share, the plain call is timed until it has surely warmed up.
_WIN_OVER_COLD_CALL, _MAX_QUICK_TIMINGS = 0.25, 32
#: A call is much slower than a validation has assumed if it takes this many times as long.
_MUCH_SLOWER = 4
#: So many such calls lead to another validation. Any other call makes up for a part of one.
_SLOW_CALLS, _MAKES_UP = 3, 0.25
#: A graph with masks is validated again once it has served for this many times as long as a
#: validation takes, which is its timings and so many seconds more. Later that happens less often.
_SHARE_FOR_MASKS, _MAX_SHARE_FOR_MASKS, _VALIDATION_SECONDS = 25, 200, 5e-3


class Timing(NamedTuple):
    """The seconds that the plain call and the graph have taken to give the same result."""

    plain: float
    graph: float


@dataclass(eq=False)
class ValidationResult:
    """The validation of one graph on one class of sizes. A `gain` or a `refusal` ends it.

    It starts over if later calls cast doubt on it. Each time that takes twice the evidence, since
    quick and slow calls may just be mixed.
    """

    name: str
    size_class: Hashable = None
    #: The seconds that the graph saves on a call.
    gain: float | None = None
    refusal: Reason | Failure | None = None
    attempts: int = 0
    #: The seconds that the budget must have for another attempt.
    needed: float = 0.0
    timings: list[Timing] = field(default_factory=list)
    #: The seconds that a call should take now: the graph's if it has won, or else the plain call's.
    assumed: float = 0.0
    #: The evidence for starting over, each with how much of it that takes.
    _slow_calls: float = 0.0
    _max_slow_calls: int = _SLOW_CALLS
    _served_seconds: float = 0.0
    _share: int = _SHARE_FOR_MASKS

    @property
    def is_about_quick_calls(self) -> bool:
        return any(timing.plain < QUICK for timing in self.timings)

    def weigh(self, timing: Timing, *, is_last: bool) -> None:
        """Add a timing, and set `gain` or `refusal` if the timings are enough to decide.

        `is_last` forces a decision, for when the budget allows no further timing.
        """
        self.timings.append(timing)
        plain, graph = map(min, zip(*self.timings, strict=True))
        if len(self.timings) == 1 and not is_last:
            plain = max(plain / 2, plain - _COLD_START) - _COLD_CACHES
            if graph > _CLEAR_WIN * plain:
                return
        elif len(self.timings) < _MAX_TIMINGS and not is_last:
            return
        may_be_cold = self.is_about_quick_calls and graph > _WIN_OVER_COLD_CALL * plain
        if graph >= plain * (_CLEAR_WIN if plain < _COLD_CACHES else 1):
            self.refusal, self.assumed = reasons.SLOWER, plain
        elif is_last or not may_be_cold or len(self.timings) >= _MAX_QUICK_TIMINGS:
            self.gain, self.assumed = plain - graph, graph

    def note_call(self, seconds: float) -> bool:
        """Return whether a later call was much slower than assumed. Start over if many were."""
        is_slow = seconds > _MUCH_SLOWER * self.assumed + _COLD_CACHES
        self._slow_calls = max(self._slow_calls + (1 if is_slow else -_MAKES_UP), 0)
        if self._slow_calls >= self._max_slow_calls:
            self._max_slow_calls *= 2
            self._start_over()
        return is_slow

    def note_masked_calls(self, seconds: float) -> None:
        """Count the time that a graph with masks has served, and start over now and then.

        Such a graph works on whole arrays, and the plain call only on what is selected. So the
        graph's own time does not show that the masks have become sparse.
        """
        self._served_seconds += seconds
        cost = _VALIDATION_SECONDS + sum(map(sum, self.timings))
        if self._served_seconds > self._share * cost:
            self._share = min(2 * self._share, _MAX_SHARE_FOR_MASKS)
            self._start_over()

    def _start_over(self) -> None:
        if self.refusal is reasons.SLOWER or (self.refusal is None and self.gain is not None):
            self.gain, self.refusal, self.timings = None, None, []
            self._slow_calls = self._served_seconds = 0.0
