"""Runs a call a second time, with stand-ins for its sizes and numbers, to record it for any.

The real call has run already, and has shown that it has no effects. So no stand-in can reach the
caller. The rehearsal counts only if it takes the same branches, and gives the same result.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from xpcompile._core.backend.session import expect_kernels
from xpcompile._core.dispatch.variation import with_leaves
from xpcompile._core.function import context
from xpcompile._core.function.budget import Meter
from xpcompile._core.function.job import Job
from xpcompile._core.ir.blocks import Spec, tensors_in
from xpcompile._core.runtime import generators
from xpcompile._core.state.compare import assert_same, magnitude
from xpcompile._core.state.effects import RANDOM
from xpcompile._core.state.paths import Path
from xpcompile._core.trace.failures import Disagrees, Unprepared
from xpcompile._core.trace.trace import Trace, record
from xpcompile._core.util import containers, interrupts
from xpcompile._core.util.aliases import Args, Kwargs
from xpcompile._core.util.errors import Failure, summary
from xpcompile._core.util.origin import places_in
from xpcompile._core.util.warning_filters import warning_filter

if TYPE_CHECKING:
    from xpcompile._ext.dynamic.tensors.symbolic import TorchSymbolicTracer

SILENT = context.Replay(silent=True)


@contextmanager
def rehearsing(meter: Meter, symbolic: TorchSymbolicTracer | None) -> Iterator[Path]:
    """Silence the call inside, and see which branches it takes, unless it is rewritten."""
    # Once it has started, it runs to its end, and about as long as the real call.
    meter.add(meter.elapsed() - meter.cost())
    expect_kernels()
    path = Path(meter)
    with (
        context.changed(replay=SILENT),
        warning_filter(lambda text: True),
        nullcontext() if symbolic and symbolic.terms else path.following(),
    ):
        yield path


class Start:
    """How things stand before a call on tensors.

    `changed` has the positions among the leaves of those arguments that calls are known to change,
    which are copied. A rehearsal adds any that it finds missing.
    """

    def __init__(self, args: Args, kwargs: Kwargs, changed: set[int]) -> None:
        leaves = self._leaves = containers.flatten((args, kwargs))[0]
        tensors = {id(x): x for x in leaves if isinstance(x, Tensor)}
        wanted = {id(x) for i, x in enumerate(leaves) if i in changed}
        self._changed = changed
        self._real = [x for x in tensors.values() if id(x) in wanted and _can_be_copied(x)]
        self._copies = {id(x): Spec.of(x).empty() for x in self._real}
        self._before = [x.clone() for x in self._real]
        new = {i: self._copies[id(x)] for i, x in enumerate(leaves) if id(x) in self._copies}
        self.args, self.kwargs = with_leaves((args, kwargs), new)
        self._devices = list({torch.device("cpu"), *(x.device for x in tensors.values())})
        self._rewind = generators.generator_states(self._devices)

    def rehearse(
        self,
        job: Job,
        symbolic: TorchSymbolicTracer,
        real: Trace | None,
        result: object,
        meter: Meter,
    ) -> tuple[Trace, Path]:
        """Rewritten code needs no recording of the `real` call. Raises an `Failure`."""
        if (terms := symbolic.terms) is not None:
            draws = terms.may_draw = not generators.others_may_draw()
        else:
            assert real is not None
            self._require_harmless(real)
            draws = bool(generators.drawing_devices(real.graph.block))
        for copy, before in zip(self._copies.values(), self._before, strict=True):
            copy.copy_(before)  # A call may be rehearsed several times.
        try:
            with ExitStack() as stack:
                if draws:
                    stack.enter_context(generators.rewinding(self._devices))
                    self._rewind()
                with rehearsing(meter, symbolic) as path:
                    scratch = () if terms else set(map(id, self._copies.values()))
                    own, outcome = record(
                        job, self.args, self.kwargs, None, real, meter, symbolic, scratch=scratch
                    )
            if isinstance(outcome, Failure):
                raise outcome
            scale = magnitude(tensors_in((self.args, self.kwargs)))
            if terms is None:
                assert_same(own, result, "the result", scale)
            elif terms.has_result:
                from xpcompile._ext.loops.values import chosen

                assert_same(chosen(own), result, "the result", scale)
            assert_same(list(self._copies.values()), self._real, "an argument", scale)
        except Failure:
            raise
        except Exception as error:
            interrupts.reraise(error)
            kind = Disagrees if type(error) is AssertionError else Failure
            cause = f"it does not run on stand-ins ({summary(error)})"
            raise kind(cause, "", places_in(error)) from None
        outcome.torch_warned = real is not None and real.torch_warned
        return outcome, path

    def _require_harmless(self, real: Trace) -> None:
        block = real.graph.block
        drawing = generators.drawing_devices(block)
        if drawing and (generators.others_may_draw() or not set(drawing) <= set(self._devices)):
            raise Failure(*RANDOM)
        written = {x.base for node in block.nodes for x in node.writes}
        sources = [
            x.form for param, x in zip(block.params, real.inputs, strict=True) if param in written
        ]
        positions = {real.given.get(x, -1) for x in sources}
        if -1 in positions or not all(_can_be_copied(self._leaves[i]) for i in positions):
            raise Failure("it changes a tensor that is no argument")
        if any(id(self._leaves[i]) not in self._copies for i in positions):
            self._changed |= positions
            raise Unprepared("it changes one of its arguments")


def _can_be_copied(x: Tensor) -> bool:
    return not x.requires_grad and (0 not in x.stride() or x.numel() < 2)
