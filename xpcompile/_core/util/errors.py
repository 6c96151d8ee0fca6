"""The public exceptions, and the private ones that end an attempt to compile."""

from collections.abc import Sequence
from typing import Any

from xpcompile._core.util.origin import Location


class CompileError(RuntimeError):
    """A function cannot be compiled, and strict mode forbids running it plain."""


class FallbackWarning(UserWarning):
    """A function cannot be compiled, so it runs plain. Comes once per function and cause."""


class BranchMismatchError(CompileError, TypeError):
    """The branches of a `cond` return different structures, which only compiling can notice."""


class Failure(Exception):
    """Why a call cannot be compiled. Reaches the user as one of the public two.

    Parameters
    ----------
    cause
        Completes "f runs plain because ...".
    advice
        What to do about it, as a sentence.
    stack
        Where it was met, outermost frame first.
    """

    def __init__(self, cause: str, advice: str = "", stack: Sequence[Location] = ()) -> None:
        super().__init__(cause)
        self.cause = cause
        self.advice = advice
        self.stack = tuple(stack)

    def detached(self) -> "Failure":
        """A copy fit to be remembered: a traceback would keep the caller's arrays alive."""
        return type(self)(self.cause, self.advice, self.stack)

    def as_final(self) -> "Failure":
        """A copy that is of no special kind."""
        return Failure(self.cause, self.advice, self.stack)


class OutOfTime(Failure):
    """A recording has used up its budget. A later call may have more."""

    def __init__(self, cause: str = "recording it takes long", *details: Any) -> None:
        super().__init__(cause, *details)


class NeedsFirst(Failure):
    """Only a compile in the calling process, in which Dynamo reads the source, gets past this."""


class NeedsRewriting(Failure):
    """Python's own control flow is in the way, which its rewritten form may get past."""


class Outage(Failure):
    """No function can be compiled just now, so one warning does for all of them."""


class NoRoom(Failure):
    """The function has as many graphs as it may have."""


def summary(error: BaseException) -> str:
    """One line of an exception from a compiler, whose messages run to pages."""
    first = next((line.strip() for line in str(error).splitlines() if line.strip()), "")
    return f"{type(error).__name__}: {first[:200]}"
