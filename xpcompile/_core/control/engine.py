"""The interface through which control flow is run or traced."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from xpcompile._core.util import containers
from xpcompile._core.util.aliases import Args, Array, Function, Namespace
from xpcompile._core.util.errors import BranchMismatchError, Failure

#: One iteration on flat arrays. `Engine.repeat` and `Engine.scan` say what goes in and out.
Step: TypeAlias = Callable[..., list[Array]]
Branch: TypeAlias = Callable[[], Any]


class Engine:
    """Carries out control flow on flat lists of arrays, by running it or by tracing it."""

    #: The namespace whose arrays it traces.
    xp: Namespace = None
    #: Whether a loop of known length is better expressed as a scan.
    prefers_scan = False

    def __init__(self) -> None:
        self.thread = threading.get_ident()

    def inlined(self, fn: Function) -> Function:
        """Return what to run for a decorated function that is called under this engine."""
        return fn

    def knows(self, value: Array) -> bool:
        """Return whether Python may branch on `value`."""
        return False

    def repeat(self, step: Step, go: Array, carry: list[Array]) -> list[Array] | None:
        """Run ``while go: go, *carry = step(*carry)``, and return the last carry.

        Return ``None`` instead if `step` changes the dtype or shape of a carry.
        """
        raise NotImplementedError

    def choose(self, pred: Array, if_true: Branch, if_false: Branch) -> Any:
        """Return the result of one branch, in the dtypes and shapes that hold those of both."""
        raise NotImplementedError

    def scan(self, step: Step, carry: list[Array], xs: list[Array]) -> list[Array]:
        """Run ``[*carry, *ys] = step(*carry, *x)`` for each row `x` of `xs`, which is not empty.

        Return the last carry, followed by the stacked `ys`.
        """
        raise NotImplementedError

    def expect(self, ok: Array) -> None:
        """Have the call fall back to the plain function if `ok` is false, where there is one."""

    def check(self, ok: Array, message: str, error: type[BaseException]) -> None:
        """Carry out `check`. By default the plain function takes over, and raises or warns."""
        self.expect(ok)

    def callback(self, fn: Function, args: Args) -> None:
        """Have ``fn(*args)`` called with real values, in order with the other callbacks."""
        raise NotImplementedError


def branch_mismatch(structure: containers.Structure, other: object) -> BranchMismatchError:
    """Return the error for branches of `cond` whose results differ in structure."""
    return BranchMismatchError(
        f"The branches of cond return different structures: true_fn {containers.sketch(structure)} "
        f"and false_fn {containers.sketch(containers.flatten(other)[1])}, where * is an array. "
        "Make both return the same."
    )


def match_branches(
    first: object, second: object
) -> tuple[list[Any], list[Any], containers.Structure]:
    """Return the leaves of two branches' results in one order, and their shared structure."""
    leaves, structure = containers.flatten(first)
    others = containers.leaves_like(structure, second)
    if others is None:
        raise branch_mismatch(structure, second)
    return leaves, others, structure


def local_collector(value: object) -> Failure:
    """Return the failure for a callback that uses an object which the function creates."""
    return Failure(
        f"a callback uses a {type(value).__name__} that the function itself creates",
        "Create it outside the function and pass it in, or collect values with scan.",
    )


def unequal_shapes(a: Sequence[int], b: Sequence[int]) -> Failure:
    """Return the failure for branches of `cond` whose shapes do not broadcast."""
    return Failure(
        f"the branches of cond return shapes {tuple(a)} and {tuple(b)}, which do not broadcast",
        "Make both branches return the same shapes.",
    )
