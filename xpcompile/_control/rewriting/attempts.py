"""When a function is worth rewriting, and how often to try."""

from collections.abc import Callable
from types import CodeType, FunctionType
from typing import TypeVar

from xpcompile._control.rewriting.effects import reachable
from xpcompile._control.rewriting.frames import Outcomes, Unrolling
from xpcompile._control.rewriting.translation import program_of
from xpcompile._core import bytecode
from xpcompile._core.errors import Obstacle
from xpcompile._core.origin import Location, users_function
from xpcompile._core.paths import Path

T = TypeVar("T")
#: A graph with more operations may have a long loop in it, which would compile sooner as one.
MANY_OPERATIONS = 300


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


def may_loop(fn: object) -> bool:
    """Whether it is the user's, and it or another of theirs has a loop that counts or tests."""
    return _any_within_reach(fn, bytecode.has_open_loop)


def may_call_back(fn: object) -> bool:
    return _any_within_reach(fn, lambda code: bytecode.loads(code, "callback"))


def other_branch(outcomes: Outcomes, path: Path) -> Location | None:
    """A test that the data has had no say in, and where the real call has gone the other way."""
    for (filename, site), seen in outcomes.items():
        if seen in ({True}, {False}):
            taken, other = site[1:] if True in seen else site[:0:-1]
            is_missed = path.is_whole and path.has_been(filename, site.test)
            is_missed = is_missed and taken is not None and not path.has_been(filename, taken)
            if path.has_been(filename, other) if other else is_missed:
                return Location(filename, site.test[0][0])
    return None


def _any_within_reach(fn: object, test: Callable[[CodeType], bool]) -> bool:
    try:
        reached = [users_function(x) for x, _ in reachable({"": users_function(fn)}).values()]
        return any(test(code) for x in reached if x for code in bytecode.with_nested(x.__code__))
    except Obstacle:
        return False
