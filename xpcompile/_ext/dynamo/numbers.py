"""Keeps Dynamo from asking for the value of a number that the graph can take as an input.

In torch 2.11 to 2.16, ``x[i]`` with a computed 0-d `i` ends the trace, and ``asarray(c)`` costs a
graph for every `c`. The mode here mends both, though in 2.11 only the first. Dynamo cannot
read all of torch's Python under a mode, so it is entered only for loops and branches.
"""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from xpcompile._core.ir import torch_ops
from xpcompile._core.ir.operators import pick_positions
from xpcompile._core.util.aliases import Args, Function, Kwargs

T = TypeVar("T")


class NumbersAsTensors(TorchFunctionMode):
    """A mode that indexes by a 0-d tensor, and converts a number, without reading the value."""

    def __torch_function__(
        self, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs = kwargs or {}
        if func is Tensor.__getitem__ or func is Tensor.__setitem__:
            x, index = pick_positions(args[0], args[1], torch_ops.pick)
            return func(x, index, *args[2:])
        is_converting = (func is torch.asarray or func is torch.as_tensor) and len(args) == 1
        is_usual = not kwargs.get("requires_grad") and kwargs.get("copy") is not False
        if is_converting and is_usual and type(args[0]) in (int, float):
            return torch.full((), args[0], dtype=kwargs.get("dtype"), device=kwargs.get("device"))
        return func(*args, **kwargs)


def under_mode(fn: Callable[..., T]) -> Callable[..., T]:
    """Return `fn` wrapped in the mode. Call this outside a loop's body, which inherits no mode."""
    with NumbersAsTensors():  # Only after that does Dynamo let a body enter a mode.
        pass

    def run(*args: object, **kwargs: object) -> T:
        with NumbersAsTensors():
            return fn(*args, **kwargs)

    return run
