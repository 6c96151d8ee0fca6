"""Keeps the gradients of a compiled graph equal to those of plain autograd.

A compiled backward pass has no derivative of its own, and it treats an unused result as one with
a gradient of zero, which turns an infinite slope into NaN. In both cases the uncompiled graph
runs again under plain autograd.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from . import _flow, _host, _private
from ._ir import Block, Spec, Value, values_in
from ._tracer import is_inexact

Tensor = torch.Tensor
aten = torch.ops.aten
Sources: TypeAlias = dict[Value, frozenset[Value]]

SETTINGS = {
    # The backward pass must be compiled under the same settings as the forward one.
    "force_non_lazy_backward_lowering": True,
    # It may run more than once.
    "donated_buffer": False,
}


class _WithValue(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, original: Tensor, value: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def with_value(original: Tensor, value: Tensor) -> Any:
    """A node of a graph: `value`, with the gradient of `original`."""
    return _WithValue.apply(original, value)  # type: ignore[no-untyped-call]


_NO_GRADIENT = tuple(
    getattr(aten, name)
    for name in "detach empty_like zeros_like ones_like full_like rand_like randn_like "
    "new_empty new_zeros new_ones new_full".split()
)


def trace_sources(block: Block, sources: Sources) -> None:
    """Extend `sources`, the tracked inputs that each value's gradient can reach, over a block."""

    def of(values: Any) -> frozenset[Value]:
        return frozenset().union(*(sources.get(value, ()) for value in values_in(values)))

    def add(value: Value, more: frozenset[Value]) -> bool:
        known = sources.get(value, frozenset())
        if isinstance(value.spec, Spec) and is_inexact(value.spec.dtype) and not more <= known:
            sources[value] = known | more
            return True
        return False

    views: dict[Value, list[Value]] = {}
    for step in block.steps:
        if step.op is _flow.cond:
            for branch in step.blocks:
                trace_sources(branch, sources)
                for result, inner in zip(step.result, branch.results, strict=True):
                    add(result, of(inner))
        elif step.blocks:
            (body,) = step.blocks
            results = body.results[step.op is _flow.while_loop :]
            starts = step.args[2] if step.op is _flow.while_loop else [*step.args[1], *step.args[2]]
            carried = len(step.args[2 if step.op is _flow.while_loop else 1])
            feeds = [*zip(body.params, starts, strict=True)]
            feeds += zip(body.params[:carried], results, strict=False)
            while True:
                trace_sources(body, sources)
                if not [param for param, value in feeds if add(param, of(value))]:
                    break
            for i, result in enumerate(step.result):
                add(result, of([results[i], body.params[i] if i < carried else None]))
        elif getattr(step.op, "overloadpacket", None) not in _NO_GRADIENT:
            reach = of((step.args, step.kwargs))
            for result in values_in(step.result):
                add(result, reach)
                views.setdefault(result.base, []).append(result)
            # Batch norm's running statistics are the one exception to this.
            for value in () if "batch_norm" in str(step.op) else step.writes:
                for alias in (value.base, *views.get(value.base, ())):
                    add(alias, reach)


@dataclass
class Differentiable:
    """A compiled graph that gradients flow through."""

    compiled: Callable[..., Sequence[Tensor]]
    uncompiled: Callable[..., Sequence[Tensor]]
    #: For each result, the positions of the inputs that its gradient can reach.
    reach: list[set[int]]
    #: The positions of the inputs that will be overwritten after the call.
    mutated: list[int]
    #: The devices whose random generators it uses.
    random: list[torch.device]

    def __call__(self, *inputs: Any) -> Any:
        return _Compiled.apply(self, *inputs)  # type: ignore[no-untyped-call]


def generator_states(devices: Sequence[torch.device]) -> Callable[[], None]:
    """A function that puts the random generators of `devices` back to where they are now."""
    states = [
        torch.get_rng_state() if d.type == "cpu" else torch.get_device_module(d).get_rng_state(d)
        for d in devices
    ]

    def restore() -> None:
        for device, state in zip(devices, states, strict=True):
            if device.type == "cpu":
                torch.set_rng_state(state)
            else:
                torch.get_device_module(device).set_rng_state(state, device)

    return restore


class _Tape:
    """What the backward pass needs to know about one call."""

    def __init__(self, graph: Differentiable, inputs: Sequence[Any]) -> None:
        self.graph = graph
        self.run = _host.RUN.get()
        self.rewind = generator_states(graph.random)
        self.inputs = [x.clone() if i in graph.mutated else x for i, x in enumerate(inputs)]
        self.versions = self._versions()
        tracked = set().union(*graph.reach)
        self.leaves = [
            x.detach().requires_grad_(i in tracked) if getattr(x, "requires_grad", False) else x
            for i, x in enumerate(self.inputs)
        ]
        self.edges: list[Any] = []

    def _versions(self) -> list[int]:
        return [_private.version(x) for x in self.inputs if isinstance(x, Tensor)]

    def forward(self) -> list[Tensor]:
        with torch.enable_grad():
            results = self.graph.compiled(*self.leaves)
            self.edges = [
                torch.autograd.graph.get_gradient_edge(y) if y.requires_grad and reach else None
                for y, reach in zip(results, self.graph.reach, strict=True)
            ]
        return [y.detach() for y in results]

    def backward(self, grads: Sequence[Tensor | None]) -> dict[int, Tensor | None]:
        given = {i: g for i, g in enumerate(grads) if g is not None and self.edges[i] is not None}
        wanted = sorted(set().union(*(self.graph.reach[i] for i in given)))
        unchanged = self.versions == self._versions()
        if not torch.is_grad_enabled():
            pairs = [(self.edges[i], grad) for i, grad in given.items()]
            with _host.recomputing(self.run), _private.settings(functorch=SETTINGS):
                found = _host.gradients(pairs, [self.leaves[i] for i in wanted], retain_graph=True)
            if not (unchanged and any(map(_has_nan, found))):
                return dict(zip(wanted, found, strict=True))
        elif not unchanged:
            raise RuntimeError(
                "An input of a compiled function was changed in place before a backward pass "
                "with create_graph=True. Clone it before changing it."
            )
        return dict(zip(wanted, self._plain_backward(given, wanted), strict=True))

    def _plain_backward(self, given: dict[int, Tensor], wanted: list[int]) -> Any:
        create_graph = torch.is_grad_enabled()
        resume = generator_states(self.graph.random)
        with torch.enable_grad(), _host.recomputing(self.run), _private.DisableAutocast():
            # Views keep the inputs apart when one of them was computed from another.
            inputs = [x.view_as(x) if i in wanted else x for i, x in enumerate(self.inputs)]
            self.rewind()
            results = self.graph.uncompiled(*inputs)
            resume()
            pairs = [(results[i], grad) for i, grad in given.items() if results[i].requires_grad]
            return _host.gradients(pairs, [inputs[i] for i in wanted], create_graph=create_graph)


def _has_nan(grad: Tensor | None) -> bool:
    if grad is None or _private.is_batched(grad):
        return False
    return bool(grad.sum().isnan())


class _Compiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graph: Differentiable, *inputs: Any) -> tuple[Tensor, ...]:
        tape = _Tape(graph, inputs)
        results = tape.forward()
        # On a saved tensor, the tape is freed when autograd frees the graph, and not before.
        holder = torch.empty(0)
        vars(holder)["tape"] = tape
        ctx.save_for_backward(holder)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(y for y, e in zip(results, tape.edges, strict=True) if not e))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        tape = ctx.saved_tensors[0].tape
        found = tape.backward(grads)
        return None, *(found.get(i) for i in range(len(tape.inputs)))
