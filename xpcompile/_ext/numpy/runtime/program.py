"""Wraps the kernels of a NumPy call, so that a run equals the plain call or changes nothing."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from xpcompile._core.function.context import Replay
from xpcompile._core.ir.guards import GuardFailure
from xpcompile._core.ir.prologue import Program
from xpcompile._ext.numpy import dtypes


def checking_flag(kernel: Program) -> Program:
    """Return a program that raises `GuardFailure` unless the first result is true, and drops it."""

    def run(*inputs: object) -> Sequence[Any]:
        results = kernel(*inputs)
        if not results[0]:
            raise GuardFailure
        return results[1:]

    return run


def writing_back(program: Program, positions: Sequence[int]) -> Program:
    """Return a program that copies the last results into the inputs at `positions`."""

    def run(*inputs: Any) -> Sequence[Any]:
        require_apart(positions, inputs)
        results = program(*inputs)
        for i, value in zip(positions, results[-len(positions) :], strict=True):
            inputs[i][...] = value
        return results[: -len(positions)]

    return run


def require_apart(positions: Sequence[int], inputs: Sequence[Any]) -> None:
    """Raise `GuardFailure` if an input at one of `positions` may overlap another input.

    The graph changes copies of those inputs, so the other input would not see the change.
    """
    for i in positions:
        others = (x for j, x in enumerate(inputs) if i != j and type(x) is np.ndarray)
        if any(np.may_share_memory(inputs[i], x) for x in others):
            raise GuardFailure(Replay())


def with_constants(program: Program, constants: Sequence[Any], views: Program | None) -> Program:
    """Return a program that passes on the graph's constants too, and then applies `views`."""

    def run(*given: object) -> Sequence[Any]:
        inputs = *given, *constants
        return program(*inputs) if views is None else views(*inputs, *program(*inputs))

    return run


def on_signed(program: Program) -> Program:
    """Return a program that passes on unsigned integers as the signed ones that kernels take."""
    return lambda *inputs: program(
        *(dtypes.stored(x) if type(x) is np.ndarray else x for x in inputs)
    )
