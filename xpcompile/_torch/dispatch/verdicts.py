"""A recording that waits for its graph to be allowed to serve, and what the trials have found."""

import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field, replace

from xpcompile._core import reasons
from xpcompile._core.errors import Obstacle
from xpcompile._core.reasons import Reason
from xpcompile._torch.dispatch.trial import Timing, Trial
from xpcompile._torch.frontends.record.route import Confirmed, Server
from xpcompile._torch.ir.blocks import Value, values_in
from xpcompile._torch.runtime.plan import Plan, Serve
from xpcompile._torch.runtime.program import Program
from xpcompile._torch.worker.order import Order

#: One timing is noisy, so a graph that is not within this share of the plain time gets more.
_CLEAR_WIN, _MAX_TIMINGS = 0.7, 3
#: The first plain call after loading a graph can take twice as long as usual, or this much longer.
_COLD_START = 2e-3


@dataclass(eq=False)
class Verdict:
    """On one graph, for one class of sizes. It is open until there is a gain or a refusal."""

    name: str
    #: The seconds that the graph saves on a call.
    gain: float | None = None
    refusal: Reason | Obstacle | None = None
    attempts: int = 0
    timings: list[Timing] = field(default_factory=list)

    def weigh(self, timing: Timing, *, is_last: bool) -> None:
        self.timings.append(timing)
        plain, graph = map(min, zip(*self.timings, strict=True))
        if len(self.timings) == 1 and not is_last:
            plain = max(plain / 2, plain - _COLD_START)
            if graph > _CLEAR_WIN * plain:
                return
        elif len(self.timings) < _MAX_TIMINGS and not is_last:
            return
        if graph < plain:
            self.gain = plain - graph
        else:
            self.refusal = reasons.SLOWER


class Candidate:
    _plan: Plan

    def __init__(self, confirmed: Confirmed, order: Order) -> None:
        self.confirmed, self.order = confirmed, order
        self.verdict: Verdict | None = None

    def prepare(self, verdicts: dict[Hashable, Verdict]) -> None:
        """Load the graph, which must fit, and find its verdict. Raises an `Obstacle`."""
        recording = self.confirmed.recording
        self._plan = self.order.graph().plan(recording, self.confirmed.numbers)
        # The inputs alone may be mostly weights, or say nothing of a size that an integer gives.
        block = recording.graph.block
        made = [x for step in block.all_steps() for x in values_in(step.result) if x.base is x]
        key = self.order.name, _size_class(block.params), _size_class(made)
        self.verdict = verdicts.setdefault(key, Verdict(self.order.name))

    def trial(self) -> Trial:
        return Trial(self._serving, self.order.graph().lowered, self._plan.program)

    def server(self) -> Server:
        assert self.verdict is not None and self.verdict.gain is not None
        cost = min(timing.graph for timing in self.verdict.timings)
        return Server(self._serving(self._plan.program), self.verdict.gain, cost, self.order.name)

    def _serving(self, program: Program) -> Serve:
        return self.confirmed.recording.adapt(replace(self._plan, program=program).function())


def _size_class(values: Iterable[Value]) -> int:
    """Within a class, the number of elements varies by a factor of 4 at most."""
    return int(sum(math.prod(x.spec.shape) for x in values if x.spec)).bit_length() // 2
