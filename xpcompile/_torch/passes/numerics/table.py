"""What numerical repairs are made with: a table, and a way to call ATen's own kernels."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from xpcompile._torch.compat import Operator
from xpcompile._torch.ir.operators import aten

Repair = TypeVar("Repair", bound=Callable[..., object])


class Repairs(dict[Operator, Callable[..., object]]):
    """Replacements for ATen overloads, each called with its overload's arguments."""

    def register(self, *ops: Operator) -> Callable[[Repair], Repair]:
        """Decorate a function that takes the overload, then the overload's arguments."""

        def decorate(repair: Repair) -> Repair:
            self.update({op: functools.partial(repair, op) for op in ops})
            return repair

        return decorate


def is_cpu_float(x: Tensor) -> bool:
    return x.is_cpu and x.is_floating_point()


def _call(name: str, overload: str, operands: Sequence[Tensor]) -> Tensor:
    result: Tensor = getattr(getattr(aten, name), overload)(*operands)
    return result


# `torch.library.custom_op` would add wrappers that cost more than a small kernel does.
torch.library.define("xpcompile_numerics::eager", "(str name, str overload, Tensor[] x) -> Tensor")
torch.library.impl("xpcompile_numerics::eager", "default", _call)
torch.library.register_fake("xpcompile_numerics::eager", _call)


def run_eagerly(op: Operator, *operands: Tensor) -> Tensor:
    """Apply a functional ATen overload so that a compiled graph calls its eager kernel."""
    name, overload = op.__name__.split(".")
    result: Tensor = torch.ops.xpcompile_numerics.eager(name, overload, operands)
    return result
