"""The public exceptions, and `Failure`, which ends an attempt to compile."""

import enum
from collections.abc import Hashable, Sequence
from types import CodeType
from typing import Any, NamedTuple

from xpcompile._core.util.advice import ForCaller
from xpcompile._core.util.origin import Global, Location


class CompileError(RuntimeError):
    """A function cannot be compiled, and strict mode forbids running it plain."""


class FallbackWarning(UserWarning):
    """A function cannot be compiled, so it runs plain. Comes once per function and cause."""


class BranchMismatchError(CompileError, TypeError):
    """The branches of a `cond` return different structures, which only compiling can notice."""


class Hint(enum.Enum):
    """What is known about getting past a `Failure`. `next_config` acts on it."""

    #: Nothing is known, but a less general trace may succeed.
    NONE = enum.auto()
    #: The trace has used up its budget. A later call may have more.
    OUT_OF_TIME = enum.auto()
    #: Another call may succeed as it is, for example on other data.
    OTHER_CALL = enum.auto()
    #: The call has changed Python's state, maybe only to fill a cache once.
    CHANGES_STATE = enum.auto()
    #: The call has issued a warning whatever its data.
    WARNS = enum.auto()
    #: Python's own loops or branches depend on the data.
    CONTROL_FLOW = enum.auto()
    #: Python computes with a number that it has read from an array.
    READS_DATA = enum.auto()
    #: A rewritten function has given another result than the real call, maybe by rounding.
    OTHER_RESULT = enum.auto()
    #: Traces of the same call do not agree.
    UNSTABLE = enum.auto()
    #: Only a caller that waits can get past it, by compiling in its own process or with Dynamo.
    NEEDS_WAITING = enum.auto()
    #: No other way to trace the call can succeed, and each would take long to fail.
    FINAL = enum.auto()
    #: The backend has failed on a valid graph.
    BACKEND = enum.auto()
    #: No function can be compiled just now, so one warning does for all of them.
    OUTAGE = enum.auto()
    #: The function has reached ``max_graphs``.
    NO_ROOM = enum.auto()


class Suspects(NamedTuple):
    """The parts of a call that may be to blame for a `Failure`."""

    #: The dynamic sizes and numbers whose values were needed.
    positions: frozenset[tuple[int | Global, int | None]] = frozenset()
    #: The rewritten loops that might work unrolled.
    loops: frozenset[Hashable] = frozenset()
    #: The functions of libraries whose control flow depends on the data.
    functions: frozenset[CodeType] = frozenset()
    #: The arguments that the call changes in place, by their positions among the leaves.
    arguments: frozenset[int] = frozenset()
    #: Whether arrays that the function captures have been made inputs.
    captured: bool = False
    #: The conversion of NumPy input, such as that of lists, to do otherwise next time.
    conversion: str | None = None
    #: Whether the trace has cut its work short, and so has run on made-up values.
    cut_short: bool = False


class Failure(Exception):
    """Why a call cannot be compiled. The user sees it as a `FallbackWarning` or a `CompileError`.

    Parameters
    ----------
    cause
        Completes "f runs plain because ...".
    advice
        What the user can do about it, as a sentence.
    stack
        Where it was met, outermost frame first.
    hint, suspects
        What xpcompile itself can do about it.
    """

    def __init__(
        self,
        cause: str,
        advice: str = "",
        stack: Sequence[Location] = (),
        hint: Hint = Hint.NONE,
        suspects: Suspects = Suspects(),  # noqa: B008
    ) -> None:
        super().__init__(cause)
        self.cause, self.advice, self.stack = cause, advice, tuple(stack)
        self.hint, self.suspects = hint, suspects

    def copy(self, **changes: Any) -> "Failure":
        """Return a copy without the traceback, which would keep the caller's arrays alive."""
        fields = "cause", "advice", "stack", "hint", "suspects"
        return Failure(**{name: getattr(self, name) for name in fields} | changes)

    def blaming(self, **suspects: Any) -> "Failure":
        """Return a copy with more `Suspects`."""
        return self.copy(suspects=self.suspects._replace(**suspects))


def out_of_time() -> Failure:
    """Return the failure for a trace that has used up its budget."""
    return Failure("tracing it takes long", hint=Hint.OUT_OF_TIME)


def as_failure(error: Exception) -> Failure:
    """Turn an error in xpcompile's own bookkeeping into a failure, so that the call goes on."""
    if isinstance(error, Failure):
        return error.copy()
    return Failure(f"tracing it failed ({summary(error)})")


def summary(error: BaseException) -> str:
    """Return one line of an exception from a compiler, whose messages run to pages."""
    first = next((line.strip() for line in str(error).splitlines() if line.strip()), "")
    return f"{type(error).__name__}: {first[:200]}"


def unloadable(library: str, error: Exception) -> Failure:
    """Return the failure for a compiler that cannot be imported, or lacks a private name."""
    remedy = (
        "Upgrade xpcompile if this version of the library is newer than it, and check that the "
        "compile cache can be written."
    )
    return Failure(
        f"the compiler of {library} cannot be loaded ({summary(error)})",
        ForCaller(remedy),
        hint=Hint.BACKEND,
    )
