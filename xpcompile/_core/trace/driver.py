"""Runs one call under a tracer, and makes a `Trace` of it."""

import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np

from xpcompile._core.function import context
from xpcompile._core.function.budget import Meter
from xpcompile._core.function.job import Job
from xpcompile._core.ir import expressions as ex
from xpcompile._core.ir.blocks import Value
from xpcompile._core.ir.guards import Guard
from xpcompile._core.ir.prologue import Prologue
from xpcompile._core.ir.template import Template, hole
from xpcompile._core.state.templates import Emitter
from xpcompile._core.state.walk import PythonState, named_by
from xpcompile._core.trace.engine import TracingEngine
from xpcompile._core.trace.extension import Extension
from xpcompile._core.trace.monitor import Monitor
from xpcompile._core.trace.run import Retrace, Run
from xpcompile._core.trace.trace import Trace
from xpcompile._core.trace.tracer import Tracer
from xpcompile._core.util import interrupts
from xpcompile._core.util.aliases import Args, Array, Kwargs
from xpcompile._core.util.errors import Failure, as_failure
from xpcompile._core.util.warning_filters import warning_filter


def trace_call(
    make_tracing: type["Tracing"],
    job: Job,
    args: Args,
    kwargs: Kwargs,
    meter: Meter,
    *,
    retrace: Retrace | None = None,
    extensions: Sequence[Extension] = (),
    unopened: Collection[int] = (),
) -> tuple[object, Trace | Failure]:
    """Run the call exactly once, and return its result with its trace or a failure.

    After a failure, or once `meter` has run out, the rest of a real call runs plain, whereas a
    retrace ends. `unopened` has the ids of objects that `PythonState` is not to look into.
    """
    for extension in extensions:
        args, kwargs = extension.arguments(args, kwargs)
    is_speculative = any(x.is_speculative for x in extensions)
    state = PythonState(meter=meter, unopened=unopened, is_speculative=is_speculative)
    try:
        with meter.calling():
            state.add_call(job, args, kwargs, retrace and retrace.function)
    except Exception as error:
        interrupts.reraise(error)
        failure = as_failure(error)
    else:
        run = Run(state, sys._getframe(), retrace, is_speculative=is_speculative)
        tracing = make_tracing(job, run, extensions)
        try:
            result = tracing.call(args, kwargs)
            return result, run.failure or tracing.finish(result, args, kwargs)
        finally:
            tracing.close()
    with meter.calling():
        # The walk over Python's state has failed, and the function has not run yet.
        return None if retrace else job.plain(args, kwargs), failure


class Tracing:
    """The parts that watch one run. A subclass creates them for one array library."""

    _tracer: Tracer
    _monitor: Monitor
    _engine: TracingEngine

    def __init__(self, job: Job, run: Run, extensions: Sequence[Extension]) -> None:
        self._job, self._run, self._extensions = job, run, extensions

    def call(self, args: Args, kwargs: Kwargs) -> object:
        """Call the function with all parts watching. A retrace that aborts returns ``None``."""
        job, run, monitor = self._job, self._run, self._monitor
        job.stats.plain_runs += not run.is_retrace
        fn = job.fn
        for extension in self._extensions:
            extension.attach(self._engine)
        for extension in self._extensions:
            fn = extension.around(fn)
        fn = self._tracer.inlined(fn)
        with (
            run.state.meter.calling(),
            context.changed(engine=self._engine, xp=job.xp),
            warning_filter(monitor.on_warning),
            self._hooks(),
            run.running(),
            monitor.protecting(run.state) if run.is_retrace else nullcontext(),
            monitor.watching(),
        ):
            return fn(*args, **kwargs)
        return None

    def _hooks(self) -> AbstractContextManager[None]:
        """Return the context in which the tracer sees the operations of its library."""
        return nullcontext()

    def finish(self, result: object, args: Args, kwargs: Kwargs) -> Trace | Failure:
        """Return the trace of the call that has just returned, or why there is none."""
        self._run.state.meter = Meter()  # So little work remains that it gets no limit.
        try:
            self._require_no_effect()
            return self._trace(self._epilogue(result), args, kwargs)
        except Exception as error:
            interrupts.reraise(error)
            return as_failure(error)

    def _require_no_effect(self) -> None:
        run = self._run
        volatile = run.retrace.volatile if run.retrace else ()
        # A speculative run may read what a callback changes on a path that the real call missed.
        run.notes.volatile += volatile if run.is_speculative else ()
        self._monitor.require_unbroken()
        self._engine.require_pure()
        run.state.forget_changes(volatile)

    def _epilogue(self, result: object) -> Template:
        """Return the template of the call's result, whose arrays become the graph's results."""
        tracer = self._tracer
        outputs = tracer.root.results

        def place(value: Value) -> int:
            if value not in outputs:
                outputs.append(value)
            return outputs.index(value)

        def special(x: object) -> ex.Expression | None:
            if (expression := self._emit_array(x, place)) is not None:
                return expression
            if source := tracer.reads.source_of(x, is_result=x is result):
                return ex.call(type(x), ex.method(hole(place(source)), "item"))
            return tracer.emit_other(x, place, emitter.emit)

        emitter = Emitter(tracer.run.state, special)
        template = Template(emitter.emit(result))
        tracer.reads.guard_others(outputs)
        return template

    def _emit_array(self, x: object, place: Callable[[Value], int]) -> ex.Expression | None:
        """Return the part of the epilogue for an array, or ``None`` to leave it to others."""
        is_new = type(x) is np.ndarray and self._run.state.fact_of(x) is None
        if is_new and any(np.may_share_memory(x, y) for y in self._run.state.arrays()):
            raise Failure("it returns a view of a NumPy array")
        return None

    def _trace(self, epilogue: Template, args: Args, kwargs: Kwargs) -> Trace:
        """Return the trace, given its epilogue and the arguments of the call."""
        raise NotImplementedError

    def _made_inputs(self) -> dict[str, Array]:
        """Have the extensions complete the graph, and return the inputs that they have added."""
        return {name: x for each in self._extensions[::-1] for name, x in each.finish().items()}

    def _prologue(self, settings: tuple[Guard, ...]) -> Prologue:
        """Return the guards on Python's state, and those on the array library's `settings`."""
        state, notes = self._run.state, self._run.notes
        self._monitor.add_settings()
        libraries = tuple(state.library_guards())
        locks = named_by(notes.codes, state.locks)
        if locks and notes.host_calls:
            raise Failure(f"it takes {locks[0].label}, a lock that a call from its graph may need")
        taken = tuple(x.variable for x in locks)
        return Prologue(state.guards(), libraries, settings, locks=taken)

    def _inputs(self, arrays: Mapping[str, Array]) -> list[Array]:
        """Return the array that each parameter of the graph has had, given those of variables."""
        inputs = self._run.notes.inputs
        if any(isinstance(x, ex.Variable) and x.form not in arrays for x in inputs):
            raise Failure("it reads an array that a callback replaces")
        return [arrays[x.form] if isinstance(x, ex.Variable) else x.value for x in inputs]

    def close(self) -> None:
        """Break the cycles among the parts, which would hold the call's arrays for a while."""
        for extension in self._extensions:
            extension.close()
        for part in (self._tracer, self._monitor, self._run.state, self._run):
            vars(part).clear()
        vars(self._engine).update(tracer=None, monitor=None)
