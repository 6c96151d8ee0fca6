"""The two things a backend provides: a compiler of calls, and an engine for control flow."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from .. import _context, _tree
from .._arguments import Parameters, describe
from .._config import Options
from .._errors import BranchMismatchError, Obstacle
from .._events import Ledger
from .._typing import Args, Array, Function, Kwargs, Namespace

#: A loop's step on flat arrays. `Engine.repeat` and `Engine.scan` say what goes in and out.
Step: TypeAlias = Callable[..., list[Array]]
Branch: TypeAlias = Callable[[], Any]

MAX_OPERATIONS = 3000


def too_large() -> Obstacle:
    return Obstacle(
        f"its graph would be too large: the limit is {MAX_OPERATIONS} operations",
        "A Python loop is unrolled. Write it with xpcompile.fori_loop, while_loop or scan.",
    )


@dataclass(frozen=True)
class Job:
    """One function on one library."""

    parameters: Parameters
    xp: Namespace
    #: The function with ``xp`` filled in.
    fn: Function
    options: Options
    ledger: Ledger
    #: Makes the ``xp`` of another library.
    extend: Callable[[Namespace], Namespace]

    def plain(self, args: Args, kwargs: Kwargs, replay: _context.Replay | None = None) -> Any:
        self.ledger.plain_runs += 1
        outer = _context.CURRENT.get()
        token = _context.CURRENT.set(
            _context.Context(outer.mode, self.xp, outer.engine, replay or outer.replay)
        )
        try:
            return self.fn(*args, **kwargs)
        finally:
            _context.CURRENT.reset(token)

    def describe(self, args: Args, kwargs: Kwargs) -> dict[str, str]:
        return {name: describe(value) for name, value in self.parameters.named(args, kwargs)}


class Compiler:
    """Runs the calls of a job. This base class runs them all plain, because of `obstacle`."""

    def __init__(self, job: Job, obstacle: Obstacle | None = None) -> None:
        self.job = job
        self._obstacle = obstacle

    def run(self, args: Args, kwargs: Kwargs) -> Any:
        assert self._obstacle is not None
        return self.fall_back(self._obstacle, args, kwargs)

    def fall_back(self, obstacle: Obstacle, args: Args, kwargs: Kwargs) -> Any:
        # The warning comes last, since a call that raises its own exception is no fallback.
        result = self.job.plain(args, kwargs)
        self.job.ledger.fall_back(obstacle)
        return result


class Engine:
    """Carries out control flow on flat lists of arrays, by running it or by tracing it."""

    #: The namespace whose arrays it traces.
    xp: Namespace = None
    #: Whether a loop of known length is better expressed as a scan.
    prefers_scan = False

    def __init__(self) -> None:
        self.thread = threading.get_ident()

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


def branch_mismatch(structure: _tree.Structure, other: Any) -> BranchMismatchError:
    return BranchMismatchError(
        f"The branches of cond return different structures: true_fn {_tree.sketch(structure)} and "
        f"false_fn {_tree.sketch(_tree.flatten(other)[1])}, where * is an array. "
        "Make both return the same."
    )


def match_branches(first: Any, second: Any) -> tuple[list[Any], list[Any], _tree.Structure]:
    """The leaves of two branches' results in one order, and the structure that they share."""
    leaves, structure = _tree.flatten(first)
    others = _tree.leaves_like(structure, second)
    if others is None:
        raise branch_mismatch(structure, second)
    return leaves, others, structure


def local_collector(value: object) -> Obstacle:
    return Obstacle(
        f"a callback uses a {type(value).__name__} that the function itself creates",
        "Create it outside the function and pass it in, or collect values with scan.",
    )


def unequal_shapes(a: Sequence[int], b: Sequence[int]) -> Obstacle:
    return Obstacle(
        f"the branches of cond return shapes {tuple(a)} and {tuple(b)}, which do not broadcast",
        "Make both branches return the same shapes.",
    )
