"""How often to try the rewritten form of a function."""

from collections.abc import Callable
from types import FunctionType
from typing import TypeVar

from xpcompile._core.util.errors import Failure
from xpcompile._ext.loops.frames import Unrolling
from xpcompile._ext.loops.translation import program_of

T = TypeVar("T")


def with_retries(fn: FunctionType, attempt: Callable[[Unrolling], T]) -> T:
    """The result of the first attempt that succeeds, each with more loops left to Python.

    Raises the `Failure` of the first, or at once one of a special kind.
    """
    program_of(fn)
    unrolling, failures = Unrolling(), []
    while True:
        try:
            return attempt(unrolling)
        except Failure as failure:
            if type(failure) is not Failure:
                raise
            failures.append(failure.detached())
        if not unrolling.widen():
            raise failures[0]
