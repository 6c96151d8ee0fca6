"""Keeps Dynamo from asking for the value of a number that the graph can take as an input.

In torch 2.11 to 2.16, ``x[i]`` with a computed 0-d `i` ends the trace, and ``asarray(c)`` costs a
graph for every `c`. The mode here mends both. Dynamo takes two to three times as long under it, so
it is entered only where it may be needed.
"""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from xpcompile._core.aliases import Args, Function, Kwargs
from xpcompile._torch.executors.reader import name_of
from xpcompile._torch.ir import primitives
from xpcompile._torch.ir.operators import pick_positions

T = TypeVar("T")


class NumbersAsTensors(TorchFunctionMode):
    def __torch_function__(
        self, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs = kwargs or {}
        if func is Tensor.__getitem__ or func is Tensor.__setitem__:
            x, index = pick_positions(args[0], args[1], primitives.pick)
            return func(x, index, *args[2:])
        if (func is torch.asarray or func is torch.as_tensor) and _is_number(args, kwargs):
            return torch.full((), args[0], dtype=kwargs.get("dtype"), device=kwargs.get("device"))
        return func(*args, **kwargs)


def _is_number(args: Args, kwargs: Kwargs) -> bool:
    is_usual = not kwargs.get("requires_grad") and kwargs.get("copy") is not False
    return is_usual and len(args) == 1 and type(args[0]) in (int, float)


def under_mode(fn: Callable[..., T]) -> Callable[..., T]:
    """`fn`, with the mode entered. Call this outside any loop's body."""
    with NumbersAsTensors():  # Only after that does Dynamo let a body enter a mode.
        pass

    def run(*args: object) -> T:
        with NumbersAsTensors():
            return fn(*args)

    return run


def converts_a_symbol(graph: fx.Graph) -> bool:
    """Whether a trace without the mode has fixed a number that the mode would have kept free."""
    return any(
        name_of(node) in ("asarray", "as_tensor")
        and isinstance(first := node.args[0] if node.args else None, fx.Node)
        and isinstance(first.meta.get("example_value"), (torch.SymInt, torch.SymFloat))
        for node in graph.nodes
    )


def has_read_a_position(cause: str) -> bool:
    """Whether this is how a trace without the mode fails at ``x[i]``."""
    return "Could not extract specialized integer" in cause
