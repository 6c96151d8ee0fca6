"""Gives the function itself to ``torch.compile``, and makes of that a way to serve its calls."""

import functools
import itertools
from contextlib import ExitStack
from types import FunctionType

from torch.compiler import is_dynamo_compiling

from xpcompile._core.backend.compilation import Compilation, Stopped, Unreadable
from xpcompile._core.backend.options import TorchOptions
from xpcompile._core.function.job import Job
from xpcompile._core.function.stats import Summary
from xpcompile._core.ir import expressions as ex
from xpcompile._core.ir.guards import MISS, Guard, first_failure, guarded_function
from xpcompile._core.runtime import host, shortcuts
from xpcompile._core.runtime.link import Serve
from xpcompile._core.state.blind_spots import Audit
from xpcompile._core.util import compat
from xpcompile._core.util.aliases import Args, Function, Kwargs
from xpcompile._core.util.errors import Failure
from xpcompile._ext.dynamo import arithmetic, numbers, patience
from xpcompile._ext.dynamo.engine import Reading, comptime, own_reading, readable
from xpcompile._ext.dynamo.substitutes import substitute_resolvers
from xpcompile._ext.loops.prospects import MANY_OPERATIONS, may_loop

#: After this many graphs that each served one value of a float or a list, there are no more.
_MAX_SINGLE_USE = 8
#: An integer such as an axis gets a graph for each of so many further values.
_MAX_INTEGERS = 2
_serials = itertools.count()
#: In the globals of each copy of `entry`, the positions and names of the floats that it gets.
FLOATS: tuple[int | str, ...] = ()


def entry(fn: Function, args: Args, kwargs: Kwargs) -> object:
    """What ``torch.compile`` is called on.

    Each graph gets a copy, so that Dynamo's cache has one entry for it, and xpcompile's own guards
    can decide between two graphs where Dynamo's would not.
    """
    if not is_dynamo_compiling():
        return MISS
    # torch 2.13 puts a changing float that a loop's body meets first in that body, even if it is
    # used outside too. Asking for its type beforehand keeps it outside.
    for key in FLOATS:
        type(args[key] if isinstance(key, int) else kwargs[key])
    comptime(_start)
    result = readable(fn)(*args, **kwargs)
    comptime(_finish)
    return result


def _start(context: object) -> None:
    reading = own_reading()
    assert reading is not None
    reading.start(compat.Frame(context))


def _finish(context: object) -> None:
    reading = own_reading()
    assert reading is not None
    reading.finish(compat.Frame(context))


class DynamoRoute:
    def __init__(self, job: Job, options: TorchOptions) -> None:
        self.job, self.options = job, options
        # Dynamo makes a size dynamic once it has seen two, and keeps that history by this name.
        self.name = f"entry_{next(_serials)}"
        self.needs_mode = False
        self.single_use = 0
        #: What each of its graphs has needed integers that change to be equal to.
        self.integers: set[frozenset[str]] = set()
        #: Whether a number that changes is left to the recording, and whether one has been.
        self.hands_over, self.has_handed_over = True, False
        #: These have to live for as long as their graphs are used.
        self._traces: list[_Trace] = []

    @functools.cached_property
    def may_loop(self) -> bool:
        """Whether the recording may make one loop of what Dynamo has to unroll."""
        return may_loop(self.job.parameters.fn)

    def compile(self, args: Args, kwargs: Kwargs) -> tuple[Serve, object]:
        """What serves calls like this one, and `MISS` or, if it took no graph, the call's result.

        Raises `Unreadable`, or an `Failure` that would stop a recording too.
        """
        substitute_resolvers()
        why = self._traces[-1].why_not(args, kwargs) if self._traces else ""
        try:
            trace = _Trace(self, args, kwargs, why)
        except Unreadable as failure:
            if self.needs_mode or not numbers.is_needed(failure.cause):
                raise
            self.needs_mode = True
            return self.compile(args, kwargs)
        self._traces.append(trace)
        return trace.serve(), vars(trace).pop("result")


class _Trace:
    """One reading of the function, and the compile that follows it."""

    def __init__(self, route: DynamoRoute, args: Args, kwargs: Kwargs, why: str) -> None:
        self.route, self.job, self.limit = route, route.job, ExitStack()
        floats = tuple(key for key, x in (*enumerate(args), *kwargs.items()) if type(x) is float)
        code = entry.__code__.replace(co_name=route.name)
        self.entry = FunctionType(code, globals() | {"FLOATS": floats})
        account = functools.partial(self.job.stats.compiling, self.job.describe(args, kwargs), why)
        self.compilation = done = Compilation(self.entry, route.options, account, self._review)
        with self.limit:
            try:
                reading = Reading(True, (), route.needs_mode, self._watch, self._audit)
                self.result = done.compile(reading, self.job.fn, args, kwargs)
            except Stopped:
                self.result = MISS
        names = ["callback"] if self.calls else []
        self.job.stats.graph = Summary("dynamo", done.operations, self.labels, names, done.text)

    def _watch(self, frame: compat.Frame) -> None:
        self.limit.close()  # Dynamo may start a trace over.
        self.limit.enter_context(patience.limited(frame))

    def _audit(self, frame: compat.Frame) -> None:
        self.limit.close()
        callbacks = frame.notes.get("callbacks", [])
        self.has_side_effects = frame.has_side_effects()
        # Both would happen outside the graph: before a failed check, or after every callback.
        if frame.draws_in_python():
            raise Failure("it draws random numbers in Python")
        if callbacks and self.has_side_effects:
            raise Failure("it has both callbacks and other side effects")
        if frame.returns_generator():  # It would be an iterator over what it yields at once.
            raise Failure("it returns a generator")
        route, size = self.route, sum(len(graph.nodes) for graph in frame.graphs())
        if (
            size > MANY_OPERATIONS
            and route.hands_over
            and not self.has_side_effects
            and route.may_loop
        ):
            route.has_handed_over = True
            raise Failure("Dynamo would unroll a long loop")
        arithmetic.require_exact(frame.graphs(), frame.codes())
        samples = [callback.sample() for callback in callbacks]
        audit = Audit(frame.guarded_values(), frame.codes(), self.job.parameters.names, samples)
        # This module's globals never change, and checking them would cost every call.
        frame.drop_guards({*audit.dropped, *(f"G[{name!r}]" for name in entry.__code__.co_names)})
        local = ex.display(dict, ("fn", self.job.fn, "args", _ARGS, "kwargs", _KWARGS))
        self.guards = [Guard("", (), "L", local), *audit.guards]
        self.labels, self.calls = audit.labels, [callback.call for callback in callbacks]

    def _review(self) -> None:
        """Give up on graphs that each serve one value. A recording can share one among many."""
        route = self.route
        fixed_size, fixed_float, equations = compat.fixed_numbers(compat.detect_fake_mode())
        if fixed_size:
            raise Failure("it needs the value of a size that changes")
        if equations and route.hands_over and not self.has_side_effects:
            route.integers.add(equations)
            if fixed_float or len(route.integers) > _MAX_INTEGERS or route.may_loop:
                route.has_handed_over = True
                raise Failure("it needs the value of a number that changes")
        # A list that the function appends to is guarded by its length.
        route.single_use += self.has_side_effects or fixed_float
        if route.single_use > _MAX_SINGLE_USE:
            raise Failure("it needs the value of a float or a list that keeps changing")

    def serve(self) -> Serve:
        done, fn = self.compilation, self.job.fn
        parts = self.entry, fn, done.callee, done.program, MISS
        direct = shortcuts.attempt("frames", lambda: compat.without_frame_handling(*parts))
        run = direct or functools.partial(done.run, fn)
        if len(self.guards) == 1 and not self.calls:
            return run
        scope = ex.Scope({"G": self.entry.__globals__})
        body = f"return {host.linked(self.calls, run, _ARGS, _KWARGS).render(scope)}"
        return scope.define(guarded_function(self.guards, [body], scope))

    def why_not(self, args: Args, kwargs: Kwargs) -> str:
        local = {"fn": self.job.fn, "args": args, "kwargs": kwargs}
        if words := shortcuts.attempt("frames", lambda: compat.failed_guard(self.entry, local)):
            return f"this no longer held: {words}"
        failed = first_failure(self.guards, G=self.entry.__globals__, **local)
        return f"{failed.label} changed" if failed else "something that it reads has changed"


_ARGS, _KWARGS = ex.Expression("args"), ex.Expression("kwargs")
