"""The table of numerical repairs, and a way for them to call ATen's own kernels.

A repair is called with an ATen overload and its arguments. It returns the eager result, built from
operations that Inductor gets right, or `NotImplemented` where the operation needs no help.

The docstring of a repair says what Inductor gets wrong. The versions that it names are those
checked: torch 2.11, 2.13 and 2.16.
"""

import functools
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from xpcompile._core.ir import torch_ops
from xpcompile._core.util.compat import Operator

Repair = TypeVar("Repair", bound=Callable[..., object])
REPAIRS: dict[Operator, Callable[..., object]] = {}

HALVES = torch.float16, torch.bfloat16


def repairs(*ops: Operator) -> Callable[[Repair], Repair]:
    """Return a decorator that registers a function as the repair for each of `ops`."""

    def register(repair: Repair) -> Repair:
        REPAIRS.update({op: functools.partial(repair, op) for op in ops})
        return repair

    return register


def is_cpu_float(x: Tensor) -> bool:
    return x.is_cpu and x.is_floating_point()


def stored(x: Tensor) -> Tensor:
    """Return `x` in memory of its own. Inductor has to store what `as_strided` is called on."""
    x = x * 1  # Unlike a clone, this is not optimised away.
    return x.as_strided(x.shape, x.stride())


# This takes 50 ms, so it is not where the operator is defined: only a compile needs it.
torch.library.register_fake("xpcompile::eager", torch_ops.apply_by_name)


def run_eagerly(op: Operator, *operands: Tensor) -> Tensor:
    """Apply a functional ATen overload so that a compiled graph calls its eager kernel."""
    result: Tensor = torch_ops.eager(str(op), operands)
    return result
