"""Guards say what must hold of a call's arguments and global state for a graph to serve it.

::

    v1 = args[0]  # x
    v2 = _dict_3.get('SCALE', _object_4)  # SCALE
    if not (type(v2) is float and v2 == 2.0): return MISS
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from xpcompile._core.function.context import Replay
from xpcompile._core.ir.expressions import Expression, Scope
from xpcompile._core.util import interrupts
from xpcompile._core.util.origin import Global

#: What guarded code returns for a call that it does not serve. Nothing has run.
MISS = object()


class Guard(NamedTuple):
    """Conditions to test, after an optional ``variable = source`` that later guards can use too."""

    #: What the user calls the thing that is guarded.
    label: str
    conditions: tuple[Expression, ...]
    variable: str = "_"
    source: Expression | None = None
    #: The global that `source` reads, if it is a float that the user's code names.
    float_in: Global | None = None

    def lines(self, scope: Scope) -> Iterator[str]:
        """Yield the guard as lines of Python."""
        if self.source is not None:
            comment = f"  # {self.label}" if self.label and self.label.isprintable() else ""
            yield f"{self.variable} = {self.source.render(scope)}{comment}"
        if self.conditions:
            test = " and ".join(condition.render(scope) for condition in self.conditions)
            yield f"if not ({test}): return MISS"


class LibraryGuard(NamedTuple):
    """A guard on a library's state, which does not depend on the call's arguments."""

    guard: Guard
    #: The dict on whose items alone the guard depends, if there is one.
    scope: dict[Any, Any] | None


def guarded_function(guards: Iterable[Guard], body: Iterable[str], scope: Scope) -> list[str]:
    """Return the lines of ``serve(args, kwargs)``, which goes on to `body` if the guards hold."""
    scope.values.update(MISS=MISS, reraise=interrupts.reraise)
    checks = [f"        {line}" for guard in guards for line in guard.lines(scope)]
    # What a guard looks at may be gone, or have become something else entirely.
    handler = ["    except Exception as error:", "        reraise(error)", "        return MISS"]
    checks = ["    try:", *checks, *handler]
    return ["def serve(args, kwargs):", *checks, *(f"    {line}" for line in body)]


def holds(guard: Guard, variables: dict[str, object]) -> bool:
    """Return whether a guard holds, and add its variable to `variables`."""
    try:
        variables[guard.variable] = guard.source and guard.source.evaluate(variables)
        return all(condition.evaluate(variables) for condition in guard.conditions)
    except Exception as error:  # As in `guarded_function`, the guard has failed.
        interrupts.reraise(error)
        return False


def first_failure(guards: Iterable[Guard], **variables: object) -> Guard | None:
    """Return the first guard that fails, given the `variables` that they start from."""
    return next((guard for guard in guards if not holds(guard, variables)), None)


class GuardFailure(Exception):
    """Raised when a run of a graph does not count, so that the plain function has to take over.

    `replay` says which callbacks have been delivered. With one, no other graph may be tried first.
    """

    def __init__(self, replay: Replay | None = None) -> None:
        super().__init__("the graph does not hold for this data")
        self.replay = replay
