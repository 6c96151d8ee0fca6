"""Runs one call on tensors under the tracer, and makes a `Trace` of it."""

import sys
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor

from xpcompile._core.function import context
from xpcompile._core.function.budget import Meter
from xpcompile._core.function.job import Job
from xpcompile._core.function.resolver import library_of
from xpcompile._core.ir import expressions as ex
from xpcompile._core.ir.blocks import Graph, Value
from xpcompile._core.ir.prologue import Prologue
from xpcompile._core.ir.specs import Spec
from xpcompile._core.ir.template import Template, hole
from xpcompile._core.passes.memory import tracked_write
from xpcompile._core.runtime.guards import layout_guards, settings_guards
from xpcompile._core.runtime.surroundings import (
    Layout,
    Settings,
    as_inference_tensor,
    require_ordinary,
)
from xpcompile._core.state.objects import Tree
from xpcompile._core.state.templates import Emitter
from xpcompile._core.state.walk import PythonState, named_by
from xpcompile._core.trace.engine import TracingEngine
from xpcompile._core.trace.extension import Extension
from xpcompile._core.trace.fitting import structure_of
from xpcompile._core.trace.host_calls import HostCallFinder
from xpcompile._core.trace.interceptor import Interceptor
from xpcompile._core.trace.monitor import Monitor
from xpcompile._core.trace.run import Retrace, Run
from xpcompile._core.trace.torch_calls import TorchObserver
from xpcompile._core.trace.trace import Notes, Trace
from xpcompile._core.trace.tracer import Tracer
from xpcompile._core.util import interrupts
from xpcompile._core.util.aliases import Args, Kwargs
from xpcompile._core.util.errors import Failure, as_failure
from xpcompile._core.util.warning_filters import warning_filter


def trace_call(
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
        tracing = _Tracing(job, run, extensions)
        try:
            result = tracing.call(args, kwargs)
            return result, run.failure or tracing.finish(result, args, kwargs)
        finally:
            tracing.close()
    with meter.calling():
        # The walk over Python's state has failed, and the function has not run yet.
        return None if retrace else job.plain(args, kwargs), failure


class _Tracing:
    """The parts that watch one run: for operators, torch's Python API, Python and control flow."""

    def __init__(self, job: Job, run: Run, extensions: Sequence[Extension]) -> None:
        self._job, self._run, self._extensions = job, run, extensions
        self._settings, self._types = Settings.now(), _types(run.state)
        needs_grad = self._settings.grad and any(grad for grad, _ in self._types.values())
        self._tracer = Tracer(run, extensions, needs_grad=needs_grad)
        self._finder = HostCallFinder(self._tracer, job.parameters.fn)
        self._interceptor = Interceptor(self._tracer, self._finder)
        self._observer = TorchObserver(self._tracer, self._finder)
        self._monitor = Monitor(run, self._observer)
        self._engine = TracingEngine(self._tracer, self._monitor)
        for extension in extensions:
            extension.attach(self._interceptor, self._engine)

    def call(self, args: Args, kwargs: Kwargs) -> object:
        """Call the function with all parts watching. A retrace that aborts returns ``None``."""
        job, run, monitor = self._job, self._run, self._monitor
        job.stats.plain_runs += not run.is_retrace
        fn = job.fn
        for extension in self._extensions:
            fn = extension.around(fn)
        fn = self._tracer.inlined(fn)
        with (
            run.state.meter.calling(),
            context.changed(engine=self._engine, xp=job.xp),
            warning_filter(monitor.on_warning),
            self._tracer.tracing(self._interceptor),
            monitor.protecting(run.state) if run.is_retrace else nullcontext(),
            monitor.watching(),
        ):
            return fn(*args, **kwargs)
        return None

    def finish(self, result: object, args: Args, kwargs: Kwargs) -> Trace | Failure:
        """Return the trace of the call that has just returned, or why there is none."""
        self._run.state.meter = Meter()  # So little work remains that it gets no limit.
        try:
            self._require_no_effect()
            has_graph = self._run.is_retrace or library_of(self._job.xp) == "torch"
            epilogue = _epilogue(result, self._interceptor, has_graph)
            return self._trace(epilogue, _given(self._run.state, args, kwargs))
        except Exception as error:
            interrupts.reraise(error)
            return as_failure(error)

    def _require_no_effect(self) -> None:
        run, state = self._run, self._run.state
        volatile = run.retrace.volatile if run.retrace else ()
        # A speculative run may read what a callback changes on a path that the real call missed.
        run.notes.volatile += volatile if run.is_speculative else ()
        self._monitor.require_unbroken()
        self._engine.require_pure()
        retyped = any(self._types.get(name, now) != now for name, now in _types(state).items())
        if retyped or self._settings != Settings.now():
            raise Failure("it changes a setting of torch, or the type of an argument")
        state.forget_changes(volatile)

    def _trace(self, epilogue: Template, given: Mapping[str, int]) -> Trace:
        state, notes, settings = self._run.state, self._run.notes, self._settings
        made = {name: x for each in self._extensions[::-1] for name, x in each.finish().items()}
        prologue = self._prologue()
        inputs = _inputs(notes, state.tensors() | made, settings.grad)
        graph = self._graph(inputs)
        layouts = [Layout.of(tensor) for tensor in inputs]
        guarded = {fact.name: Layout.of(fact.value) for fact in state.traced_arrays()}
        labels = state.labels()
        trace = Trace(prologue, graph, epilogue, notes, settings, layouts, guarded, labels, given)
        for extension in self._extensions:
            extension.amend(trace, inputs)
        trace.prologue = trace.prologue._replace(arrays=layout_guards(trace.guarded))
        trace.structure = structure_of(trace)
        return trace

    def _prologue(self) -> Prologue:
        state, notes = self._run.state, self._run.notes
        self._monitor.add_settings()
        self._observer.add_hooks()
        libraries = tuple(state.library_guards())
        locks = named_by(notes.codes, state.locks)
        if locks and notes.host_calls:
            raise Failure(f"it takes {locks[0].label}, a lock that a call from its graph may need")
        settings, taken = settings_guards(self._settings), tuple(x.variable for x in locks)
        return Prologue(state.guards(), libraries, settings, locks=taken)

    def _graph(self, inputs: list[Tensor]) -> Graph:
        self._tracer.drop_superseded()
        block, grad = self._tracer.root, self._settings.grad
        pairs = zip(block.params, inputs, strict=True)
        tracked = frozenset(param for param, x in pairs if x.requires_grad and grad)
        if any(x.base in tracked for node in block.nodes for x in node.writes):
            raise tracked_write()
        return Graph(block, tracked)

    def close(self) -> None:
        """Break the cycles among the parts, which would hold the call's arrays for a while."""
        parts = self._tracer, self._finder, self._interceptor, self._monitor, self._run.state
        for part in (*parts, self._run):
            vars(part).clear()
        vars(self._engine).update(tracer=None, monitor=None)
        for extension in self._extensions:
            extension.close()


def _types(state: PythonState) -> dict[str, tuple[bool, Spec | None]]:
    """Return what a call must not change about each reachable tensor, by its variable."""
    return {
        name: (x.requires_grad, Spec.of(x) if x.layout == torch.strided else None)
        for name, x in state.tensors().items()
    }


def _given(state: PythonState, args: Args, kwargs: Kwargs) -> dict[str, int]:
    """Return `Trace.given`: the position of each tensor that only one argument leads to."""
    paths, leaves = (
        Counter(map(id, state.tensors().values())),
        Tree((args, kwargs)).leaves,
    )
    positions = {id(x): i for i, x in enumerate(leaves) if paths[id(x)] == 1}
    return {name: positions[id(x)] for name, x in state.tensors().items() if id(x) in positions}


def _inputs(notes: Notes, tensors: Mapping[str, Tensor], is_grad_enabled: bool) -> list[Tensor]:
    """Return the tensor that each parameter of the graph has had in this call."""
    for tensor in notes.unguarded:
        require_ordinary(tensor)
        if tensor.requires_grad and is_grad_enabled:
            raise Failure("it uses a tensor that requires grad and that cannot be guarded")
    if any(isinstance(x, ex.Variable) and x.form not in tensors for x in notes.inputs):
        raise Failure("it reads an array that a callback replaces")
    return [tensors[x.form] if isinstance(x, ex.Variable) else x.value for x in notes.inputs]


def _epilogue(result: object, interceptor: Interceptor, has_graph: bool) -> Template:
    """Return the template of the call's result, whose tensors become the graph's results."""
    tracer = interceptor.tracer
    outputs = tracer.root.results
    arrays = tracer.run.state.arrays()
    numbers = {id(number): copy for number, copy, _ in interceptor.returned}
    whole = [copy for _, copy, is_result in interceptor.returned if is_result]

    def place(value: Value) -> int:
        if value not in outputs:
            outputs.append(value)
        return outputs.index(value)

    def special(x: object) -> ex.Expression | None:
        if isinstance(x, Tensor):
            is_new = tracer.run.state.fact_of(x) is None
            if x.requires_grad and not tracer.needs_grad and x.is_leaf == is_new:
                raise Failure("it creates a tensor that requires grad")
            if vars(x) and is_new:
                raise Failure("it sets an attribute on a tensor")
            tracer.aliased.require_own(tracer.value_of(x))
            made = hole(place(tracer.value_of(x)))
            is_marked = is_new and x.is_inference() and not torch.is_inference_mode_enabled()
            return ex.call(as_inference_tensor, made) if is_marked else made
        is_array = type(x) is np.ndarray and tracer.run.state.fact_of(x) is None
        if is_array and not has_graph:  # A real call on NumPy is only watched for effects.
            return ex.Constant(None)
        if is_array and any(np.may_share_memory(x, y) for y in arrays):
            raise Failure("it returns a view of a NumPy array")
        copy = numbers.get(id(x))
        if copy and (isinstance(x, (float, complex)) or (x is result and whole == [copy])):
            return ex.call(type(x), ex.method(hole(place(copy)), "item"))
        return tracer.emit_other(x, place, emitter.emit)

    emitter = Emitter(tracer.run.state, special)
    template = Template(emitter.emit(result))
    # A number that was read for the result, and is not found in it, is guarded like any other.
    for number, copy, _ in interceptor.returned:
        if copy not in outputs:
            tracer.reads.specialize(copy, number)
    return template
