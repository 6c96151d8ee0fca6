"""Wraps a Python function as one operator, for the nodes that a backend must not look into.

Those are host calls, and control flow that needs gradients: torch 2.11 to 2.16 get those of their
own operators wrong when the initial carry needs none, and when a loop never runs.
"""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from xpcompile._core.function import context
from xpcompile._core.ir.operators import is_real
from xpcompile._core.ir.primitives import Body
from xpcompile._core.ir.specs import Like, Size, like
from xpcompile._core.ir.torch_ops import blanks
from xpcompile._core.runtime import host
from xpcompile._core.runtime.autograd import gradients

#: An operator takes no functions, so a graph names each by a number.
_BY_HANDLE: "weakref.WeakValueDictionary[int, Opaque]" = weakref.WeakValueDictionary()
_handles = itertools.count()


class Opaque:
    """A function of sizes and then tensors, which a compiler sees as one operator.

    Whoever compiles it has to keep it alive. Its gradient comes from running it again under
    autograd.
    """

    def __init__(self, fn: Body) -> None:
        self.fn = fn
        self.handle = next(_handles)
        self.pull_backs: list[Opaque] = []
        _BY_HANDLE[self.handle] = self

    def __call__(
        self, sizes: Sequence[Size], tensors: Sequence[Tensor], likes: Sequence[Like]
    ) -> Sequence[Tensor]:
        if all(map(is_real, tensors)):
            return self.fn(*sizes, *tensors)
        # These blank tensors tell the operator the types of its results.
        empty = blanks(likes)
        results: list[Tensor] = _call(self.handle, list(sizes), list(tensors), empty)
        return results


@torch.library.custom_op("xpcompile::call", mutates_args=())
def _call(
    handle: int, sizes: list[int], tensors: list[Tensor], empty: list[Tensor]
) -> list[Tensor]:
    results = _BY_HANDLE[handle].fn(*sizes, *tensors)
    return [torch.empty_like(x).copy_(y) for x, y in zip(empty, results, strict=True)]


@_call.register_fake
def _(handle: int, sizes: list[int], tensors: list[Tensor], empty: list[Tensor]) -> list[Tensor]:
    return [torch.empty_like(x) for x in empty]


def _save(
    ctx: Any, inputs: tuple[int, list[int], list[Tensor], list[Tensor]], output: object
) -> None:
    ctx.handle, ctx.sizes, tensors, empty = inputs
    ctx.outputs = len(empty)
    ctx.wanted = [i for i, x in enumerate(tensors) if x.requires_grad]
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, grads: list[Tensor | None]) -> tuple[object, ...]:
    forward, saved, wanted = _BY_HANDLE[ctx.handle], ctx.saved_tensors, ctx.wanted
    fn, first, last = forward.fn, len(ctx.sizes), len(ctx.sizes) + len(saved)
    given = {i: g for i, g in enumerate(grads) if g is not None and g.dtype != torch.bool}
    positions = list(given)

    def pull_back(*args: Tensor) -> list[Tensor]:
        # torch calls an operator with autograd off. Leaving inference mode turns it on.
        with torch.inference_mode(False), host.recomputing(context.CURRENT.get().link):
            inputs = [
                x.detach().requires_grad_(i in wanted) for i, x in enumerate(args[first:last])
            ]
            outputs = fn(*args[:first], *inputs)
            # An unused result gets a gradient of zeros here, where plain autograd would skip it.
            pairs = [
                (outputs[i], grad)
                for i, grad in zip(positions, args[last:], strict=True)
                if outputs[i].requires_grad and grad.any()
            ]
            found = zip(wanted, gradients(pairs, [inputs[i] for i in wanted]), strict=True)
            return [torch.zeros_like(inputs[i]) if grad is None else grad for i, grad in found]

    backward = Opaque(pull_back)
    forward.pull_backs.append(backward)
    results = backward(ctx.sizes, [*saved, *given.values()], [like(saved[i]) for i in wanted])
    by_input = dict(zip(wanted, results, strict=True))
    for_tensors = [by_input.get(i) for i in range(len(saved))]
    return None, None if ctx.sizes else [], for_tensors, [None] * ctx.outputs


_call.register_autograd(_backward, setup_context=_save)
