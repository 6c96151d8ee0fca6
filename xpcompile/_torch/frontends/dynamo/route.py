"""Gives the function itself to ``torch.compile``, and makes of that a way to serve its calls."""

import builtins
import itertools
from contextlib import ExitStack
from types import FunctionType
from typing import Any

import torch

from xpcompile._core.aliases import Args, Function, Kwargs
from xpcompile._core.errors import Obstacle
from xpcompile._core.job import Job
from xpcompile._core.ledger import Summary
from xpcompile._torch import compat
from xpcompile._torch.executors.compilation import Compilation, Stopped, Unreadable
from xpcompile._torch.executors.options import TorchOptions
from xpcompile._torch.frontends.dynamo import engine, numbers, patience
from xpcompile._torch.frontends.dynamo.substitutes import substitute_resolvers
from xpcompile._torch.ir import guards
from xpcompile._torch.ir.expressions import Local, Scope, Variable, call
from xpcompile._torch.ir.guards import MISS, Guard
from xpcompile._torch.runtime import host, shortcuts
from xpcompile._torch.runtime.plan import Serve
from xpcompile._torch.state.blind_spots import Audit

#: After this many graphs that each served one value of a float or a list, there are no more.
_MAX_SINGLE_USE = 8
_serials = itertools.count()

#: What ``torch.compile`` is called on. Each graph gets a copy, so that Dynamo's cache has one entry
#: for it, and xpcompile's own guards can decide between two graphs where Dynamo's would not.
_ENTRY = """
def entry(fn, args, kwargs):
    if not is_dynamo_compiling():
        return MISS
    {floats}
    with {mode}():
        result = fn(*args, **kwargs)
    comptime(finish)
    return result
"""


class DynamoRoute:
    def __init__(self, job: Job, options: TorchOptions) -> None:
        self.job, self.options = job, options
        # Dynamo makes a size dynamic once it has seen two, and keeps that history by this name.
        self._name = f"entry_{next(_serials)}"
        self._needs_mode = False
        self._single_use = 0
        #: These have to live for as long as their graphs are used.
        self._traces: list[_Trace] = []

    def compile(self, args: Args, kwargs: Kwargs) -> tuple[Serve, object]:
        """What serves calls like this one, and `MISS` or, if it took no graph, the call's result.

        Raises `Unreadable`, or an `Obstacle` that would stop a recording too.
        """
        substitute_resolvers()
        trace = _Trace(self, args, kwargs)
        try:
            result = trace.compile(args, kwargs)
        except Unreadable as obstacle:
            is_curable = trace.reading.needs_mode or numbers.has_read_a_position(obstacle.cause)
            if self._needs_mode or not is_curable:
                raise
            self._needs_mode = True
            return self.compile(args, kwargs)
        self._traces.append(trace)
        callbacks = ["callback"] if trace.calls else []
        done = trace.compilation
        self.job.ledger.graph = Summary(
            "dynamo", done.operations, trace.labels, callbacks, done.text
        )
        return trace.serve(), result

    def require_reusable(self, has_side_effects: bool) -> None:
        """Give up on graphs that each serve one value. A recording can share one among many."""
        fixed_size, fixed_float = compat.fixed_numbers(compat.detect_fake_mode())
        if fixed_size:
            raise Obstacle("it needs the value of a size that changes")
        # A list that the function appends to is guarded by its length.
        self._single_use += has_side_effects or fixed_float
        if self._single_use > _MAX_SINGLE_USE:
            raise Obstacle(
                "it needs the value of a float, or of a side effect, that keeps changing"
            )

    def why_again(self, args: Args, kwargs: Kwargs) -> str:
        return self._traces[-1].why_not(args, kwargs) if self._traces else ""


class _Trace:
    """One reading of the function."""

    def __init__(self, route: DynamoRoute, args: Args, kwargs: Kwargs) -> None:
        self.route, self.job = route, route.job
        self.reading = engine.Reading(True, has_mode=route._needs_mode, finish=self._audit)
        self.guards: list[Guard] = []
        self.calls: list[host.HostCall] = []
        self.labels: list[str] = []
        self._has_side_effects = False
        self._limit = ExitStack()
        described, why = self.job.describe(args, kwargs), route.why_again(args, kwargs)
        self.compilation = Compilation(
            _entry(route._name, args, kwargs, route._needs_mode),
            route.options,
            lambda: self.job.ledger.compiling(described, why),
            lambda: route.require_reusable(self._has_side_effects),
        )

    def compile(self, args: Args, kwargs: Kwargs) -> object:
        with self._limit:
            self._limit.enter_context(patience.limited())
            try:
                result = self.compilation.compile(self.reading, self.job.fn, args, kwargs)
            except Stopped:
                return MISS
        return result

    def _audit(self, frame: compat.Frame) -> None:
        self._limit.close()
        callbacks = engine.callbacks_of(frame)
        # Both would happen outside the graph: before a failed check, or after every callback.
        if frame.draws_in_python():
            raise Obstacle("it draws random numbers in Python")
        self._has_side_effects = frame.has_side_effects()
        if callbacks and self._has_side_effects:
            raise Obstacle("it has both callbacks and other side effects")
        samples = [callback.sample() for callback in callbacks]
        audit = Audit(frame.guarded_values(), frame.codes(), self.job.parameters.names, samples)
        frame.drop_guards(audit.dropped)
        self.guards, self.labels = audit.guards, audit.labels
        self.calls = [callback.call for callback in callbacks]

    def serve(self) -> Serve:
        done, fn = self.compilation, self.job.fn
        run: Serve = shortcuts.attempt(
            "frames",
            lambda: compat.without_frame_handling(done.entry, fn, done.callee, done.program, MISS),
        ) or (lambda args, kwargs: done.run(fn, args, kwargs))
        if not self.guards and not self.calls:
            return run
        served = call(run, Local("args"), Local("kwargs"))
        if self.calls:
            link = call(host.Link, self.calls, call(_variables, Variable("L"), Variable("G")))
            served = call(host.run_linked, link, run, Local("args"), Local("kwargs"))
        scope = Scope({"G": done.entry.__globals__})
        return scope.define(
            guards.guarded_function(self._all_guards(), [f"return {served.render(scope)}"], scope)
        )

    def _all_guards(self) -> list[Guard]:
        local = call(_locals, self.job.fn, Local("args"), Local("kwargs"))
        return [Guard("", (), "L", local), *self.guards]

    def why_not(self, args: Args, kwargs: Kwargs) -> str:
        entry = self.compilation.entry
        failed = guards.first_failure(
            self._all_guards(), args=args, kwargs=kwargs, G=entry.__globals__
        )
        reason = shortcuts.attempt(
            "frames", lambda: compat.failed_guard(entry, _locals(self.job.fn, args, kwargs))
        )
        if reason:
            return f"this no longer held: {reason}"
        return f"{failed.label} changed" if failed else "something that it reads has changed"


def _locals(fn: Function, args: Args, kwargs: Kwargs) -> dict[str, object]:
    return {"fn": fn, "args": args, "kwargs": kwargs}


def _variables(local: object, scope: object) -> dict[str, object]:
    return {"L": local, "G": scope}


def _entry(name: str, args: Args, kwargs: Kwargs, has_mode: bool) -> FunctionType:
    # torch 2.13 puts a changing float that a body meets first in that body, even if it is used
    # outside too. Asking for its type beforehand keeps it outside.
    floats = [f"type(args[{i}])" for i, x in enumerate(args) if type(x) is float]
    floats += [f"type(kwargs[{key!r}])" for key, x in kwargs.items() if type(x) is float]
    source = _ENTRY.format(floats="; ".join(floats), mode="mode").replace(
        "def entry", f"def {name}"
    )
    if not has_mode:
        source = source.replace("with mode():\n        ", "")
    scope: dict[str, Any] = {
        "__name__": __name__,
        "__builtins__": builtins,
        "is_dynamo_compiling": torch.compiler.is_dynamo_compiling,
        "MISS": MISS,
        "comptime": compat.comptime,
        "mode": numbers.NumbersAsTensors,
        "finish": _finish,
    }
    exec(compile(source, __file__, "exec"), scope)
    entry: FunctionType = scope.pop(name)
    return entry


def _finish(context: object) -> None:
    engine.note_need_of_mode(context)
    reading = engine.own_reading()
    assert reading is not None
    reading.finish(compat.Frame(context))
