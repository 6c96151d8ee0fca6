"""Decides from the timings of a validation whether a graph is quicker than the plain call."""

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


class Timing(NamedTuple):
    """The seconds that the plain call and the graph have taken to give the same result."""

    plain: float
    graph: float


@dataclass(eq=False)
class ValidationResult:
    """The validation of one graph on one class of sizes. A `gain` or a `refusal` ends it."""

    name: str
    size_class: Hashable = None
    #: The seconds that the graph saves on a call.
    gain: float | None = None
    refusal: Reason | Failure | None = None
    attempts: int = 0
    timings: list[Timing] = field(default_factory=list)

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
            self.refusal = reasons.SLOWER
        elif is_last or not may_be_cold or len(self.timings) >= _MAX_QUICK_TIMINGS:
            self.gain = plain - graph
