"""The interface through which control flow is run or traced."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from xpcompile._core.util import containers
from xpcompile._core.util.aliases import Args, Array, Function, Namespace
from xpcompile._core.util.errors import BranchMismatchError, Failure

#: A loop's step on flat arrays. `Engine.repeat` and `Engine.scan` say what goes in and out.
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
        """What to run for a compiled function that is called under this engine."""
        return fn

    def knows(self, value: Array) -> bool:
        """Whether Python may branch on `value`."""
        return False

    def repeat(self, step: Step, go: Array, carry: list[Array]) -> list[Array] | None:
        """``while go: go, *carry = step(*carry)``, or ``None`` if `step` changes a carry's type."""
        raise NotImplementedError

    def choose(self, pred: Array, if_true: Branch, if_false: Branch) -> Any:
        """The result of one branch, in the dtypes and shapes that hold those of both."""
        raise NotImplementedError

    def scan(self, step: Step, carry: list[Array], xs: list[Array]) -> list[Array]:
        """``[*carry, *ys] = step(*carry, *x)`` for each `x` of one or more, with `ys` stacked."""
        raise NotImplementedError

    def expect(self, ok: Array) -> None:
        """Leave the call to the plain function if `ok` is false, where there is one to go to."""

    def check(self, ok: Array, message: str, error: type[BaseException]) -> None:
        """The plain function takes over, and so raises or warns exactly as it would have."""
        self.expect(ok)

    def callback(self, fn: Function, args: Args) -> None:
        raise NotImplementedError


def branch_mismatch(structure: containers.Structure, other: object) -> BranchMismatchError:
    return BranchMismatchError(
        f"The branches of cond return different structures: true_fn {containers.sketch(structure)} "
        f"and false_fn {containers.sketch(containers.flatten(other)[1])}, where * is an array. "
        "Make both return the same."
    )


def match_branches(
    first: object, second: object
) -> tuple[list[Any], list[Any], containers.Structure]:
    """The leaves of two branches' results in one order, and the structure that they share."""
    leaves, structure = containers.flatten(first)
    others = containers.leaves_like(structure, second)
    if others is None:
        raise branch_mismatch(structure, second)
    return leaves, others, structure


def local_collector(value: object) -> Failure:
    return Failure(
        f"a callback uses a {type(value).__name__} that the function itself creates",
        "Create it outside the function and pass it in, or collect values with scan.",
    )


def unequal_shapes(a: Sequence[int], b: Sequence[int]) -> Failure:
    return Failure(
        f"the branches of cond return shapes {tuple(a)} and {tuple(b)}, which do not broadcast",
        "Make both branches return the same shapes.",
    )
