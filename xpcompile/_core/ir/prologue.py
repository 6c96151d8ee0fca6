"""What a warm call does around its graph, and how that is linked into one Python function.

::

    def serve(args, kwargs):
        v1 = args[0]  # x                               <- the prologue
        if not (check(v1)): return MISS
        t = graph(v1)                                   <- the graph
        return {'mean': t[0]}                           <- the epilogue
"""

import functools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple, TypeAlias

from xpcompile._core.ir import expressions as ex
from xpcompile._core.ir.expressions import Expression, Scope
from xpcompile._core.ir.guards import MISS, Guard, LibraryGuard, first_failure, guarded_function
from xpcompile._core.ir.template import Template
from xpcompile._core.util.aliases import Args, Kwargs
from xpcompile._core.util.origin import Global

#: Takes a call's ``args`` and ``kwargs``. Returns its result or `MISS`, or raises `GuardFailure`.
Serve: TypeAlias = Callable[[Args, Kwargs], Any]


#: Takes a graph's inputs and returns its results, or raises `GuardFailure` with nothing changed.
Program: TypeAlias = Callable[..., Sequence[Any]]


class Prologue(NamedTuple):
    """The guards on all that a trace depends on, other than the data in its arrays."""

    #: The guards on Python's state. They also assign the variables that everything else uses.
    python: tuple[Guard, ...]
    libraries: tuple[LibraryGuard, ...] = ()
    #: The guards on the array library's settings, and on the types of the arrays.
    settings: tuple[Guard, ...] = ()
    arrays: tuple[Guard, ...] = ()
    #: The guards that run a `NumberPrologue`.
    numbers: tuple[Guard, ...] = ()
    #: The variables for the locks that the function takes.
    locks: tuple[Expression, ...] = ()

    def guards(self) -> list[Guard]:
        """Return all of its guards, in the order in which they run."""
        libraries = (x.guard for x in self.libraries)
        return [*self.settings, *self.python, *libraries, *self.arrays, *self.numbers]

    def floats(self) -> list[Global]:
        """Return the globals in which the user's code has found a float."""
        return [guard.float_in for guard in self.python if guard.float_in]

    def first_change(self, args: Args, kwargs: Kwargs) -> str | None:
        """Return the label of the first guard that fails for a call, if any does."""
        failed = first_failure(self.guards(), args=args, kwargs=kwargs)
        return None if failed is None else failed.label


def source_of(prologue: Prologue, run: Expression, epilogue: Template, scope: Scope) -> list[str]:
    """Return the lines of the linked function. `run` gives the arrays that the epilogue takes."""
    body = [f"t = {run.render(scope)}", f"return {epilogue.expression.render(scope)}"]
    return guarded_function(prologue.guards(), body, scope)


def link(prologue: Prologue, run: Expression, epilogue: Template) -> Serve:
    """Return the function that serves calls: the prologue, then `run`, then the epilogue."""
    scope = Scope()
    serve = scope.define(source_of(prologue, run, epilogue, scope))
    if not prologue.locks:
        return serve
    body = [f"return {ex.display(list, prologue.locks).render(scope)}"]
    find_locks = scope.define(guarded_function(prologue.python, body, scope))
    return functools.partial(_holding_locks, find_locks, serve)


def _holding_locks(find_locks: Serve, serve: Serve, args: Args, kwargs: Kwargs) -> object:
    """Serve a call with all its locks held. If one is taken, miss: waiting could deadlock."""
    if (locks := find_locks(args, kwargs)) is MISS:
        return MISS
    with ExitStack() as stack:
        for lock in locks:
            if not lock.acquire(blocking=False):
                return MISS
            stack.callback(lock.release)
        return serve(args, kwargs)
