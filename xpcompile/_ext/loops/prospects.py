"""Whether a function may be worth rewriting. To ask does not load the rewriter."""

from collections.abc import Callable
from types import CodeType

from xpcompile._core.util import bytecode
from xpcompile._core.util.errors import Failure
from xpcompile._core.util.ownership import users_function, with_nested
from xpcompile._ext.loops.effects import reachable

#: A graph with more operations may have a long loop in it, which would compile sooner as one.
MANY_OPERATIONS = 300


def may_loop(fn: object) -> bool:
    """Whether it is the user's, and it or another of theirs has a loop that counts or tests."""
    return _any_within_reach(fn, bytecode.has_open_loop)


def may_call_back(fn: object) -> bool:
    return _any_within_reach(fn, lambda code: bytecode.loads(code, "callback"))


def _any_within_reach(fn: object, test: Callable[[CodeType], bool]) -> bool:
    try:
        reached = [users_function(x) for x, _ in reachable({"": users_function(fn)}).values()]
        return any(test(code) for x in reached if x for code in with_nested(x.__code__))
    except Failure:
        return False
