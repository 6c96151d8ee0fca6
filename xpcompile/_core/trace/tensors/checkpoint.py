"""Keeps what a call on tensors starts from, so that it can be retraced."""

from collections.abc import Container, Sequence
from contextlib import ExitStack

import torch
from torch import Tensor

from xpcompile._core.backend.session import expect_kernels
from xpcompile._core.function.job import Job
from xpcompile._core.ir.numbers import SPECIALIZED
from xpcompile._core.ir.specs import Spec, tensors_in
from xpcompile._core.runtime import generators
from xpcompile._core.state.compare import magnitude
from xpcompile._core.state.effects import RANDOM
from xpcompile._core.state.objects import Tree
from xpcompile._core.trace.extension import Extension
from xpcompile._core.trace.retrace import RealCall, raised, require_same, retrace_call
from xpcompile._core.trace.run import Retrace
from xpcompile._core.trace.tensors.driver import TensorTracing
from xpcompile._core.trace.trace import Trace
from xpcompile._core.util import interrupts
from xpcompile._core.util.aliases import Args, Kwargs
from xpcompile._core.util.errors import Failure, Hint, Suspects


class Checkpoint:
    """The arguments and the random state before a call on tensors, so that it can be retraced.

    `copied` has the positions among the leaves of the arguments that the call is known to change.
    """

    def __init__(self, args: Args, kwargs: Kwargs, copied: Container[int]) -> None:
        tree = Tree((args, kwargs))
        leaves = self._leaves = tree.leaves
        tensors = {id(x): x for x in leaves if isinstance(x, Tensor)}
        wanted = {id(x) for i, x in enumerate(leaves) if i in copied}
        self._real = [x for x in tensors.values() if id(x) in wanted and _can_be_copied(x)]
        self._copies = {id(x): Spec.of(x).empty() for x in self._real}
        self._before = [x.clone() for x in self._real]
        new = {i: self._copies[id(x)] for i, x in enumerate(leaves) if id(x) in self._copies}
        self._args, self._kwargs = tree.with_leaves(new)
        self._devices = list({torch.device("cpu"), *(x.device for x in tensors.values())})
        self._rewind = generators.restorer(self._devices)

    def retrace(self, job: Job, extensions: Sequence[Extension], real: RealCall) -> Trace:
        """Trace the call again from here, and check it against `real`. Raises a `Failure`."""
        expect_kernels()
        is_speculative = any(x.is_speculative for x in extensions)
        if is_speculative:  # It may change no argument, and draws only if no other thread can.
            draws, scratch = not generators.others_may_draw(), set[int]()
        else:
            assert real.trace is not None
            self._require_harmless(real.trace)
            draws = bool(generators.drawing_devices(real.trace.graph.block))
            scratch = set(map(id, self._copies.values()))
        for copy, before in zip(self._copies.values(), self._before, strict=True):
            copy.copy_(before)  # A call may be retraced several times.
        retrace = Retrace(real.volatile, scratch, may_draw=draws)
        try:
            with ExitStack() as stack:
                if draws:
                    stack.enter_context(generators.rewinding(self._devices))
                    self._rewind()
                # Pay in advance: it runs to its end, and takes about as long as the real call.
                real.meter.add(real.meter.plain_seconds())
                call = job, self._args, self._kwargs, real.meter
                result, trace, path = retrace_call(TensorTracing, *call, retrace, extensions)
            self._compare(extensions[-1].comparable(result), real.result)
        except Failure:
            raise
        except Exception as error:
            interrupts.reraise(error)
            raise raised(error) from None
        if not is_speculative and (place := real.path.first_divergence(path)) is not None:
            raise Failure(SPECIALIZED, "", [place])
        trace.notes.torch_warned = real.trace is not None and real.trace.notes.torch_warned
        return trace

    def _compare(self, own: tuple[object] | None, real: object) -> None:
        scale = magnitude(tensors_in((self._args, self._kwargs)))
        for result in own or ():
            require_same(result, real, scale)
        require_same(list(self._copies.values()), self._real, scale)

    def _require_harmless(self, real: Trace) -> None:
        """Raise a `Failure` unless the real call's draws and writes can be repeated safely."""
        block = real.graph.block
        drawing = generators.drawing_devices(block)
        if drawing and (generators.others_may_draw() or not set(drawing) <= set(self._devices)):
            raise Failure(*RANDOM)
        written = {x.base for node in block.nodes for x in node.writes}
        pairs = zip(block.params, real.notes.inputs, strict=True)
        positions = frozenset(real.given.get(x.form, -1) for param, x in pairs if param in written)
        if -1 in positions or not all(_can_be_copied(self._leaves[i]) for i in positions):
            raise Failure("it changes a tensor that is no argument")
        if any(id(self._leaves[i]) not in self._copies for i in positions):
            suspects = Suspects(arguments=positions)
            raise Failure("it changes one of its arguments", "", (), Hint.OTHER_CALL, suspects)


def _can_be_copied(x: Tensor) -> bool:
    return not x.requires_grad and (0 not in x.stride() or x.numel() < 2)
