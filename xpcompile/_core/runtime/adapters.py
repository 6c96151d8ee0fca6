"""The steps around a graph's kernels that are the same for tensors and for NumPy's arrays."""

from collections.abc import Callable, Sequence
from typing import Any

from xpcompile._core.ir.guards import GuardFailure
from xpcompile._core.ir.prologue import Program
from xpcompile._core.util.aliases import Array


def checking_flag(kernel: Program) -> Program:
    """Return a program that raises `GuardFailure` unless the first result is true, and drops it."""

    def run(*inputs: object) -> Sequence[Array]:
        results = kernel(*inputs)
        if not results[0]:
            raise GuardFailure
        return results[1:]

    return run


def writing_back(
    program: Program,
    positions: Sequence[int],
    require_apart: Callable[[Sequence[int], Sequence[Any]], None],
    assign: Callable[[Array, Array], object],
) -> Program:
    """Return a program that assigns the last results to the inputs at `positions`."""

    def run(*inputs: Any) -> Sequence[Array]:
        require_apart(positions, inputs)
        results = program(*inputs)
        for i, value in zip(positions, results[-len(positions) :], strict=True):
            assign(inputs[i], value)
        return results[: -len(positions)]

    return run


def with_constants(program: Program, constants: Sequence[Array], views: Program | None) -> Program:
    """Return a program that passes on the graph's constants too, and then applies `views`."""

    def run(*given: object) -> Sequence[Array]:
        inputs = *given, *constants
        return program(*inputs) if views is None else views(*inputs, *program(*inputs))

    return run if constants or views else program
