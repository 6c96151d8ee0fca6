"""The steps around a graph's kernels that NumPy's arrays need beside the core's `adapters`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from xpcompile._core.function.context import Replay
from xpcompile._core.ir.guards import GuardFailure
from xpcompile._core.ir.prologue import Program
from xpcompile._ext.numpy import dtypes


def require_apart(positions: Sequence[int], inputs: Sequence[Any]) -> None:
    """Raise `GuardFailure` if an input at one of `positions` may overlap another input.

    The graph changes copies of those inputs, so the other input would not see the change.
    """
    for i in positions:
        others = (x for j, x in enumerate(inputs) if i != j and type(x) is np.ndarray)
        if any(np.may_share_memory(inputs[i], x) for x in others):
            raise GuardFailure(Replay())


def on_signed(program: Program) -> Program:
    """Return a program that passes on unsigned integers as the signed ones that kernels take."""
    return lambda *inputs: program(
        *(dtypes.stored(x) if type(x) is np.ndarray else x for x in inputs)
    )
