"""How often to try the rewritten form of a function."""

from collections.abc import Callable
from types import FunctionType
from typing import TypeVar

from xpcompile._control.rewriting.frames import Unrolling
from xpcompile._control.rewriting.translation import program_of
from xpcompile._core.errors import Obstacle

T = TypeVar("T")


def with_retries(fn: FunctionType, attempt: Callable[[Unrolling], T]) -> T:
    """The result of the first attempt that succeeds, each with more loops left to Python.

    Raises the `Obstacle` of the first, or at once one of a special kind.
    """
    program_of(fn)
    unrolling, obstacles = Unrolling(), []
    while True:
        try:
            return attempt(unrolling)
        except Obstacle as obstacle:
            if type(obstacle) is not Obstacle:
                raise
            obstacles.append(obstacle.detached())
        if not unrolling.widen():
            raise obstacles[0]
