"""Keeps the gradients of a compiled graph equal to those of plain autograd.

A compiled backward pass has no derivative of its own, and it treats an unused result as one with
a gradient of zero, which turns an infinite slope into NaN. In both cases the uncompiled graph
runs again under plain autograd.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from xpcompile._core.function import context
from xpcompile._core.runtime import host
from xpcompile._core.runtime.generators import restorer
from xpcompile._core.runtime.surroundings import autocast_off
from xpcompile._core.util import compat, interrupts


class _WithValue(torch.autograd.Function):
    forward = staticmethod(lambda ctx, original, value: value.clone())
    backward = staticmethod(lambda ctx, grad: (grad, None))


def with_value(original: Tensor, value: Tensor) -> object:
    """Return `value`, with its gradient going to `original`. Graphs call this as a node."""
    return _WithValue.apply(original, value)  # type: ignore[no-untyped-call]


def gradients(
    pairs: Sequence[tuple[Tensor, Tensor]], inputs: Sequence[Tensor], **options: bool
) -> list[Tensor | None]:
    """Return the gradients for `inputs`, given pairs of an output and its gradient."""
    if not pairs:
        return [None] * len(inputs)
    outputs, grads = zip(*pairs, strict=True)
    return list(torch.autograd.grad(outputs, inputs, grads, allow_unused=True, **options))


@dataclass
class Differentiable:
    """A compiled graph that gradients flow through."""

    compiled: Callable[..., Sequence[Tensor]]
    uncompiled: Callable[..., Sequence[Tensor]]
    #: For each result, the positions of the inputs that its gradient can reach.
    reach: list[set[int]]
    #: The positions of the inputs that will be overwritten after the call.
    mutated: Sequence[int]
    #: The devices whose random generators it uses.
    random: list[torch.device]

    def __call__(self, *inputs: object) -> Any:
        handover = _Handover(is_shared=sum(map(bool, self.reach)) > 1)
        results = _Compiled.apply(self, handover, *inputs)  # type: ignore[no-untyped-call]
        holder, handover.holder = handover.holder, None
        if not handover.is_shared:
            return results
        return [_Result.apply(y, holder, handover) if y.requires_grad else y for y in results]  # type: ignore[no-untyped-call]


@dataclass
class _Handover:
    """Passes the tensor that holds the tape between `_Compiled` and `_Result`.

    The tape is an attribute of a saved tensor, so that it is freed when autograd frees the graph.
    Several results may each have a backward pass of their own. In that case `is_shared` is true,
    and each result saves the tensor and hands it back through this object.
    """

    is_shared: bool
    holder: Any = None


class _Root(torch.autograd.Function):
    """A scalar whose backward pass sends `grads` to the results.

    If ``torch.autograd.grad`` got them directly, it would import SymPy, which takes half a second.
    """

    @staticmethod
    def forward(ctx: Any, grads: list[Tensor | None], *results: Tensor) -> Tensor:
        ctx.grads = grads
        return torch.zeros((), device="cpu")

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.grads


class _Tape:
    """What the backward pass needs to know about one call."""

    def __init__(self, graph: Differentiable, inputs: Sequence[Any]) -> None:
        self.graph = graph
        self.link = context.CURRENT.get().link
        self.rewind = restorer(graph.random)
        self.inputs = [x.clone() if i in graph.mutated else x for i, x in enumerate(inputs)]
        self.versions = self._versions()
        tracked = set().union(*graph.reach)
        self.leaves = [
            x.detach().requires_grad_(i in tracked) if getattr(x, "requires_grad", False) else x
            for i, x in enumerate(self.inputs)
        ]
        #: For each result, whether a gradient flows back from it, and its gradient in this pass.
        self.flows: list[bool] = []
        self._grads: list[Tensor | None] = []

    def _versions(self) -> list[int]:
        return [compat.version(x) for x in self.inputs if isinstance(x, Tensor)]

    def forward(self) -> list[Tensor]:
        with torch.enable_grad():
            results = self.graph.compiled(*self.leaves)
            self._root = _Root.apply(self._grads, *results)  # type: ignore[no-untyped-call]
        pairs = zip(results, self.graph.reach, strict=True)
        self.flows = [y.requires_grad and bool(reach) for y, reach in pairs]
        return [y.detach() for y in results]

    def backward(self, grads: Sequence[Tensor | None]) -> dict[int, Tensor | None]:
        """Return the gradients by input position, from the compiled pass if possible."""
        given = {i: g for i, g in enumerate(grads) if g is not None and self.flows[i]}
        wanted = sorted(set().union(*(self.graph.reach[i] for i in given)))
        unchanged = self.versions == self._versions()
        if not torch.is_grad_enabled():
            found = self._compiled_backward(given, wanted) if wanted else ()
            if not (unchanged and any(map(_has_nan, found))):
                return dict(zip(wanted, found, strict=True))
        elif not unchanged:
            raise RuntimeError(
                "An input of a compiled function was changed in place before a backward pass "
                "with create_graph=True. Clone it before changing it."
            )
        return dict(zip(wanted, self._plain_backward(given, wanted), strict=True))

    def _compiled_backward(
        self, given: dict[int, Tensor], wanted: list[int]
    ) -> Sequence[Tensor | None]:
        self._grads[:] = map(given.get, range(len(self.flows)))
        leaves = [self.leaves[i] for i in wanted]
        with (
            host.recomputing(self.link),
            compat.configured(compat.functorch_config, compat.AUTOGRAD_SETTINGS),
        ):
            found = torch.autograd.grad(self._root, leaves, retain_graph=True, allow_unused=True)
        self._grads.clear()
        return found

    def _plain_backward(self, given: dict[int, Tensor], wanted: list[int]) -> list[Tensor | None]:
        create_graph = torch.is_grad_enabled()
        resume = restorer(self.graph.random)
        with torch.enable_grad(), host.recomputing(self.link), autocast_off():
            # Views keep the inputs apart when one of them was computed from another.
            inputs = [x.view_as(x) if i in wanted else x for i, x in enumerate(self.inputs)]
            self.rewind()
            results = self.graph.uncompiled(*inputs)
            resume()
            pairs = [(results[i], grad) for i, grad in given.items() if results[i].requires_grad]
            return gradients(pairs, [inputs[i] for i in wanted], create_graph=create_graph)


def _has_nan(grad: Tensor | None) -> bool:
    try:
        return grad is not None and bool(grad.sum().isnan())
    except RuntimeError as error:  # A batch of gradients, under vmap, has no one answer.
        interrupts.reraise(error)
        return False


class _Compiled(torch.autograd.Function):
    """Runs the compiled graph as one node of autograd's graph."""

    @staticmethod
    def forward(
        ctx: Any, graph: Differentiable, handover: _Handover, *inputs: object
    ) -> tuple[Tensor, ...]:
        tape = _Tape(graph, inputs)
        results = tape.forward()
        handover.holder = torch.empty(0)
        vars(handover.holder)["tape"], ctx.handover = tape, handover
        if not handover.is_shared:
            ctx.save_for_backward(handover.holder)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(y for y, e in zip(results, tape.flows, strict=True) if not e))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        handover = ctx.handover
        tape = (handover.holder if handover.is_shared else ctx.saved_tensors[0]).tape
        handover.holder = None
        found = tape.backward(grads)
        return None, None, *(found.get(i) for i in range(len(tape.inputs)))


class _Result(torch.autograd.Function):
    """Passes one of several results through, and keeps the tape alive for its backward pass."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, holder: Tensor, handover: _Handover) -> Tensor:
        ctx.save_for_backward(holder)
        ctx.set_materialize_grads(False)
        ctx.handover = handover
        return result.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None, None]:
        (ctx.handover.holder,) = ctx.saved_tensors
        return grad, None, None
