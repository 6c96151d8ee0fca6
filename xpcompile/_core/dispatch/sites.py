"""What is known about each kind of call to one function.

Every signature has a site. Once calls turn up that differ only in sizes or numbers, they also
share a *general* site, whose recordings leave open what has differed.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from xpcompile._core.dispatch.variation import Position, Variation, split
from xpcompile._core.trace.route import History
from xpcompile._core.util import advice
from xpcompile._core.util.errors import Failure

MAX_SIGNATURES = 256
_MAX_GENERAL = 32


@dataclass(eq=False)
class Site:
    history: History = field(default_factory=History)
    failure: Failure | None = None
    #: Which of scikit-learn's switches were off when the obstacle was met. They may be on later.
    switches: str = ""
    #: For a general site: what it leaves open, and among which calls.
    positions: frozenset[Position] = frozenset()
    variation: Variation | None = None
    #: How many of its calls in a row have met an obstacle, and how many more are to pass it by.
    setbacks: int = 0
    resting: int = 0

    def give_up(self, failure: Failure) -> None:
        self.failure, self.switches = failure, advice.switches_to_set()

    def set_back(self) -> None:
        """An obstacle may be for some sizes only, so the site tries again ever more rarely."""
        self.setbacks += 1
        self.resting = 2**self.setbacks if self.setbacks > 2 else 0


S = TypeVar("S", bound=Site)


class Sites(Generic[S]):
    """`dynamic` is the option of ``torch.compile``."""

    def __init__(self, new: Callable[[], S], dynamic: bool | None) -> None:
        self._new, self._dynamic = new, dynamic
        self._exact: dict[Hashable, S] = {}
        self._general: dict[Hashable, S] = {}
        self._variations: dict[Hashable, Variation] = {}
        #: The sites that have had a graph for any size or number.
        self.serving: list[S] = []

    def all(self) -> list[S]:
        return [*self._exact.copy().values(), *self._general.copy().values()]

    def known(self, key: Hashable) -> S | None:
        site = self._exact.get(key)
        is_outdated = site and site.switches and site.switches != advice.switches_to_set()
        return None if is_outdated else site

    def exact(self, key: Hashable) -> S:
        if (site := self.known(key)) is None:
            if key in self._exact:
                self._exact[key] = self._new()
            site = self._add(self._exact, key)
        return site

    def general(self, values: list[object], rest: Hashable) -> S | None:
        """The general site for some arguments, if any. `rest` is what else tells calls apart."""
        if self._dynamic is False:
            return None
        outline, numbers = split(values)
        variation = self._variations.get((outline, rest))
        if variation is None:
            if len(self._variations) >= MAX_SIGNATURES:
                self._variations.clear()
            variation = Variation(numbers, all_vary=bool(self._dynamic))
            self._variations[outline, rest] = variation
        if not (positions := variation.followed(numbers)):
            return None
        key = outline, rest, positions, *(x for at, x in numbers.items() if at not in positions)
        site = self._general.get(key) or self._add(self._general, key)
        site.positions, site.variation = positions, variation
        site.resting -= 1
        return site if site.resting < 0 else None

    def note_graph(self, site: S) -> None:
        if site not in self.serving:
            self.serving = [site, *self.serving[: _MAX_GENERAL - 1]]

    def _add(self, sites: dict[Hashable, S], key: Hashable) -> S:
        if len(sites) >= MAX_SIGNATURES:  # The oldest go, and first those without a plan.
            oldest = sorted(sites.copy().items(), key=lambda x: bool(x[1].history.confirmed))
            for old, _ in oldest[: MAX_SIGNATURES // 4]:
                sites.pop(old, None)
        return sites.setdefault(key, self._new())
