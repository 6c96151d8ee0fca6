"""Validates a graph on tensors, which may draw random numbers."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from xpcompile._core.cache.stored import StoredGraph
from xpcompile._core.cache.stored_tensors import TensorGraph
from xpcompile._core.dispatch.timings import Timing
from xpcompile._core.dispatch.validation import Validation, wrong_answer
from xpcompile._core.ir.prologue import Program, Serve
from xpcompile._core.ir.specs import Spec
from xpcompile._core.runtime import generators
from xpcompile._core.runtime.program import require_apart
from xpcompile._core.util.aliases import Args, Kwargs


class TensorValidation(Validation):
    """Runs the graph from the random state that the plain call has started from."""

    def __init__(
        self, serving: Callable[[Program], Serve], graph: StoredGraph, data: Sequence[int]
    ) -> None:
        super().__init__(serving, graph, data)
        assert isinstance(graph, TensorGraph)
        self._random = generators.drawing_devices(graph.lowered.block)

    def would_disturb(self) -> bool:
        return bool(self._random) and generators.others_may_draw()

    def admits(self, args: Args, kwargs: Kwargs) -> bool:
        self._restore = generators.restorer(self._random)
        return super().admits(args, kwargs)

    def judge(self, args: Args, kwargs: Kwargs, expected: object, spare: float) -> Timing | None:
        self._drawn = generators.states_of(self._random)
        with generators.rewinding(self._random):
            return super().judge(args, kwargs, expected, spare)

    def _require_same_effects(self) -> None:
        if not all(map(torch.equal, self._drawn, generators.states_of(self._random))):
            raise wrong_answer("it draws other random numbers")

    def _copy(self, x: Tensor) -> Tensor:
        return Spec.of(x).empty().copy_(x.detach())

    def _require_apart(self, inputs: Sequence[Any]) -> None:
        require_apart(self._mutated, inputs)

    def _plain_input(self, position: int) -> Tensor:
        return self._real[position].detach()  # type: ignore[no-any-return]

    def _rewind(self) -> None:
        self._restore()
