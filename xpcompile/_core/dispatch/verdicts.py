"""A recording that waits for its graph to be allowed to serve, and what the trials have found."""

import functools
import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import NoReturn

from xpcompile._core.cache.future import GraphFuture
from xpcompile._core.dispatch.validation import Timing, Validation
from xpcompile._core.function import reasons
from xpcompile._core.function.reasons import Reason
from xpcompile._core.ir.blocks import Value, values_in
from xpcompile._core.runtime.link import Plan, Serve
from xpcompile._core.runtime.program import Program
from xpcompile._core.trace.fitting import size_class
from xpcompile._core.trace.route import Confirmed, Server
from xpcompile._core.util.aliases import Args, Kwargs
from xpcompile._core.util.errors import Failure

#: One timing is noisy, so a graph that is not within this share of the plain time gets more.
_CLEAR_WIN, _MAX_TIMINGS = 0.7, 3
#: The first plain call after loading a graph can take twice as long as usual, or this much longer.
_COLD_START = 2e-3
#: A trial empties the processor's caches, which can cost the plain call in it this much as well.
#: A call that is shorter still always seems slower than it is, so only a clear win over it counts.
_COLD_CACHES = 1e-4
#: A plain call that has taken less than this is timed again with no graph beside it.
QUICK = 1e-3
#: On cold caches such a call takes several times as long, whereas the graph is timed warm. Unless
#: the graph needs less than this share, the plain call is timed until it has surely warmed up.
_WIN_OVER_COLD_CALL, _MAX_QUICK_TIMINGS = 0.25, 32


@dataclass(eq=False)
class ValidationResult:
    """On one graph, for one class of sizes. It is open until there is a gain or a refusal."""

    name: str
    #: The seconds that the graph saves on a call.
    gain: float | None = None
    refusal: Reason | Failure | None = None
    attempts: int = 0
    timings: list[Timing] = field(default_factory=list)

    @property
    def is_about_quick_calls(self) -> bool:
        return any(timing.plain < QUICK for timing in self.timings)

    def weigh(self, timing: Timing, *, is_last: bool) -> None:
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


class Candidate:
    """A graph for any size stays a candidate, for the classes of sizes that have not come yet."""

    _plan: Plan

    def __init__(self, confirmed: Confirmed, order: GraphFuture) -> None:
        self.confirmed, self.order = confirmed, order
        self.is_general = confirmed.trace.dynamic is not None
        #: For the sizes of the latest call, once the graph is loaded.
        self.verdict: ValidationResult | None = None
        self._size_class: Hashable = None
        self._admitted: set[Hashable] = set()
        self._server: Server | None = None

    def prepare(self, verdicts: dict[Hashable, ValidationResult]) -> None:
        """Load the graph, which must fit. Raises an `Failure`."""
        trace, graph = self.confirmed.trace, self.order.graph()
        self._verdicts = verdicts
        self._plan = graph.fitting.plan(trace, graph.program, self._note_class)
        self._probe = _serving(self._plan, _stop) if self.is_general else None
        # The inputs alone may be mostly weights, or say nothing of a size that an integer gives.
        block = trace.graph.block
        made = [x for node in block.all_nodes() for x in values_in(node.result) if x.base is x]
        self._note_class((_class_of(block.params), _class_of(made)))

    def _note_class(self, size_class: Hashable) -> bool:
        name, self._size_class = self.order.name, size_class
        self.verdict = self._verdicts.setdefault((name, size_class), ValidationResult(name))
        return True

    def is_for(self, args: Args, kwargs: Kwargs) -> bool:
        """Whether a graph for any size has yet to be admitted for a call. Sets the `verdict`."""
        if self._probe is None:
            return True
        try:
            self._probe(args, kwargs)
        except _Stopped:
            return self._size_class not in self._admitted
        return False

    def trial(self) -> Validation:
        serving = functools.partial(_serving, self._plan)
        return Validation(serving, self.order.graph().lowered, self._plan.program)

    def admit(self) -> Server:
        """What serves the sizes of the `verdict`, beside those that have been admitted before."""
        verdict, graph = self.verdict, self.order.graph()
        assert verdict is not None and verdict.gain is not None
        self._admitted.add(self._size_class)
        if self._server is None:
            trace, plan = self.confirmed.trace, self._plan
            if self.is_general:
                plan = graph.fitting.plan(trace, graph.program, self._admitted.__contains__)
            cost = min(timing.graph for timing in verdict.timings)
            self._server = Server(plan.function(), verdict.gain, cost, self.order.name)
        return self._server


def _serving(plan: Plan, program: Program) -> Serve:
    return plan._replace(program=program).function()


class _Stopped(Exception):
    """The guards have held."""


def _stop(*inputs: object) -> NoReturn:
    raise _Stopped


def _class_of(values: Iterable[Value]) -> int:
    return size_class(sum(math.prod(x.spec.shape) for x in values if x.spec))
