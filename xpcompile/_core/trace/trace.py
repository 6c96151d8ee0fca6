"""Runs one real call under all the watchers, and keeps what is needed to serve another."""

from __future__ import annotations

import functools
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from xpcompile._core.dispatch.variation import Position
from xpcompile._core.function import context
from xpcompile._core.function.budget import Meter
from xpcompile._core.function.job import Job
from xpcompile._core.function.resolver import library_of
from xpcompile._core.ir import expressions as ex
from xpcompile._core.ir import primitives
from xpcompile._core.ir.blocks import Spec, Value
from xpcompile._core.ir.graph import Graph
from xpcompile._core.ir.guards import Guard
from xpcompile._core.ir.template import Template, hole
from xpcompile._core.passes.memory import tracked_write
from xpcompile._core.runtime.link import Prologue
from xpcompile._core.runtime.surroundings import (
    Layout,
    Settings,
    as_inference_tensor,
    require_ordinary,
)
from xpcompile._core.state.facts import Fact
from xpcompile._core.state.templates import Emitter
from xpcompile._core.state.walk import State, named_by
from xpcompile._core.trace.engine import TracingEngine
from xpcompile._core.trace.failures import as_failure
from xpcompile._core.trace.host_calls import HostCallFinder, Kernels
from xpcompile._core.trace.interceptor import Interceptor
from xpcompile._core.trace.monitor import Monitor
from xpcompile._core.trace.notebook import Notes
from xpcompile._core.trace.tracer import Tracer
from xpcompile._core.util import containers, interrupts
from xpcompile._core.util.aliases import Args, Function, Kwargs
from xpcompile._core.util.clones import Clones
from xpcompile._core.util.errors import Failure
from xpcompile._core.util.warning_filters import warning_filter

if TYPE_CHECKING:
    from xpcompile._ext.dynamic.tensors.inputs import DynamicInputs
    from xpcompile._ext.dynamic.tensors.symbolic import TorchSymbolicTracer

ARGS, KWARGS = ex.Variable("args"), ex.Variable("kwargs")


class Adapter(NamedTuple):
    """Makes a call on tensors stand for one on NumPy arrays."""

    #: A function mode, which is also the `Scalars` of a stage.
    mode: Any
    #: The function that the guards are to look at. The one that runs may be a twin of it.
    fn: Function
    #: Whether the tensors lack something of the real arguments that a library may warn about.
    ignores_warnings: bool
    #: By the id of each tensor that stands for an array: the guards that make one of such an array.
    loads: Mapping[int, Callable[[Fact], Sequence[Guard]]]
    #: As that of `Clones`, if calls from the user's code have to take detours.
    detour: Callable[[Tracer, Function, Function], Function] | None
    kernels: Kernels


@dataclass(eq=False)
class Trace(Notes):
    """A finished recording. It holds none of the caller's arrays or instances."""

    graph: Graph
    prologue: Prologue
    #: The type of each of the inputs.
    layouts: list[Layout]
    epilogue: Template
    #: What the user calls the things that are guarded.
    labels: list[str]
    #: The variables for tensors that only the arguments lead to, so that copies could be passed,
    #: each with its position among the leaves.
    given: Mapping[str, int]
    #: What it has if it is for any size or number.
    dynamic: DynamicInputs | None

    @property
    def positions(self) -> frozenset[Position]:
        """The sizes and numbers among the arguments that it leaves open."""
        return self.dynamic.positions if self.dynamic else frozenset()


def record(
    job: Job,
    args: Args,
    kwargs: Kwargs,
    adapter: Adapter | None = None,
    original: Trace | None = None,
    meter: Meter | None = None,
    symbolic: TorchSymbolicTracer | None = None,
    unopened: Collection[int] = (),
    scratch: Collection[int] = (),
) -> tuple[object, Trace | Failure]:
    """The result of the call, which runs exactly once, and its recording or what prevented one.

    A rehearsal has the real call as `original`. That of a NumPy call has an `adapter`, and that
    for a general recording has a `symbolic`.
    Once `meter` has run out, the rest of the call runs unwatched. The objects whose ids are
    `unopened` are the caller's to watch. Of its inputs, a rehearsal may change only the copies
    whose ids are in `scratch`.
    """
    meter = meter or Meter()
    if symbolic is not None:
        args, kwargs = symbolic.substituted(args, kwargs)
    with meter.calling():
        is_blind = bool(symbolic and symbolic.terms)
        blank = State(meter=meter, loaded=adapter.loads if adapter else unopened, is_blind=is_blind)
        state = _reachable_state(job, (args, kwargs), blank, adapter)
    if isinstance(state, Failure):
        if original is not None or symbolic is not None:
            return None, state
        with meter.calling():
            return job.plain(args, kwargs), state
    settings, types = Settings.now(), _types(state)
    needs_grad = settings.grad and any(grad for grad, _ in types.values())
    interceptor = _watchers(job, state, symbolic, needs_grad=needs_grad)
    tracer, host_call_finder = interceptor.tracer, interceptor.host_call_finder
    tracer.is_retrace = original is not None or symbolic is not None
    tracer.scratch = scratch
    if adapter is not None:
        tracer.is_for_numpy, adapter.mode.on_result = True, tracer.tolerate
        tracer.append(primitives.for_numpy, ())
        host_call_finder.kernels = adapter.kernels
    if adapter is not None and adapter.detour is not None:
        tracer.clones = tracer.clones or Clones()
        tracer.clones.detour = functools.partial(adapter.detour, tracer)
    monitor = Monitor(host_call_finder)
    monitor.ignores_warnings = adapter is not None and adapter.ignores_warnings
    engine = TracingEngine(monitor, Tensor.numpy if adapter else Tensor.detach)
    job.stats.plain_runs += original is None and symbolic is None
    volatile, stage = original.volatile if original else [], None
    if symbolic and symbolic.terms:
        from xpcompile._ext.loops.tensors.stage import TorchStage

        volatile = list(symbolic.terms.volatile)
        stage = TorchStage(engine, adapter and adapter.mode)
    fn = functools.partial(stage.call, job.fn) if stage else tracer.inlined(job.fn)
    result = None  # A rehearsal that meets an obstacle may have none.
    try:
        with (
            meter.calling(),
            context.changed(engine=engine, xp=job.xp),
            warning_filter(monitor.on_warning),
            tracer.watching(interceptor),
            adapter.mode if adapter else nullcontext(),
            monitor.protecting(state) if tracer.is_retrace else nullcontext(),
            monitor.watching(),
        ):
            result = fn(*args, **kwargs)
        if failure := tracer.failure or (symbolic and symbolic.failure):
            return result, failure.detached()
        try:
            state.meter = Meter()  # What remains is little, and the rest is paid for.
            tracer.notes.volatile += volatile if stage else []
            monitor.require_unbroken()
            engine.require_pure()
            retyped = any(types.get(name, now) != now for name, now in _types(state).items())
            if retyped or settings != Settings.now():
                raise Failure("it changes a setting of torch, or the type of an argument")
            is_rebound = dict(volatile)
            for fact in [fact for fact in state.facts if fact.label in is_rebound]:
                state.forget(fact, is_rebound[fact.label])
            template = _template(result, interceptor, library_of(job.xp) == "torch")
            if stage is not None:
                stage.finish()
            monitor.add_settings()
            if adapter and original:  # A library may have other code for NumPy than for torch.
                state.libraries.include(original.libraries)
            libraries, tracer.notes.libraries = state.library_guards(), state.libraries.read
            guards = _guards(state, (args, kwargs), settings, symbolic, adapter)
            guards = guards._replace(locks=_locks(tracer), libraries=tuple(libraries))
            return result, _finish(tracer, guards, template, _given(state, args, kwargs), symbolic)
        except Exception as error:
            interrupts.reraise(error)
            return result, as_failure(error).detached()
    finally:
        # These refer to each other, and would hold the call's arrays until a collection.
        for part in (tracer, host_call_finder, interceptor, monitor, state):
            vars(part).clear()
        vars(engine).update(tracer=None, monitor=None)
        if symbolic is not None:
            symbolic.end()


def _watchers(
    job: Job, state: State, symbolic: TorchSymbolicTracer | None, *, needs_grad: bool
) -> Interceptor:
    """Those that follow numbers are imported on first use, since many jobs need none."""
    entry = sys._getframe(1)
    if symbolic is None:
        tracer = Tracer(state, entry, needs_grad=needs_grad)
        return Interceptor(tracer, HostCallFinder(tracer, job.parameters.fn))
    if symbolic.terms:
        from xpcompile._ext.loops.tensors import extension as watchers

        rewriting = watchers.RewritingRecorder(state, entry, symbolic, needs_grad=needs_grad)
        return watchers.RewritingInterceptor(
            rewriting, HostCallFinder(rewriting, job.parameters.fn)
        )
    from xpcompile._ext.dynamic.tensors import extension as following

    general = following.GeneralRecorder(state, entry, symbolic, needs_grad=needs_grad)
    return following.GeneralInterceptor(general, HostCallFinder(general, job.parameters.fn))


@contextmanager
def noting_changes(job: Job, call: tuple[Args, Kwargs]) -> Iterator[list[tuple[str, bool]]]:
    """For a real call that is not watched: what it changes, as in `Notes.volatile`."""
    changes: list[tuple[str, bool]] = []
    state = _reachable_state(job, call, State(), None)
    yield changes
    if isinstance(state, State):
        changes += [(fact.label, fact.is_rebound()) for fact in state.changes()]


def _reachable_state(
    job: Job, call: tuple[Args, Kwargs], state: State, adapter: Adapter | None
) -> State | Failure:
    (args, kwargs), fn = call, job.parameters.fn
    try:
        for i, (label, value) in enumerate(job.parameters.named(args, kwargs)):
            source = ex.item(ARGS, i) if i < len(args) else ex.item(KWARGS, label)
            state.add(source, value, label)
        state.add(ex.Constant(adapter.fn if adapter else fn), fn, "")
    except Exception as error:
        interrupts.reraise(error)
        return as_failure(error).detached()
    return state


def _types(state: State) -> dict[str, tuple[bool, Spec | None]]:
    return {
        name: (x.requires_grad, Spec.of(x) if x.layout == torch.strided else None)
        for name, x in state.tensors().items()
    }


def _given(state: State, args: Args, kwargs: Kwargs) -> dict[str, int]:
    paths, leaves = (
        Counter(map(id, state.tensors().values())),
        containers.flatten((args, kwargs))[0],
    )
    positions = {id(x): i for i, x in enumerate(leaves) if paths[id(x)] == 1}
    return {name: positions[id(x)] for name, x in state.tensors().items() if id(x) in positions}


def _guards(
    state: State,
    call: tuple[Args, Kwargs],
    settings: Settings,
    symbolic: TorchSymbolicTracer | None,
    adapter: Adapter | None,
) -> Prologue:
    args, kwargs = call
    shape = ex.equal(ex.call(len, ARGS), len(args)), ex.equal(ex.call(list, KWARGS), list(kwargs))
    python = Guard("the number of arguments", shape), *state.guards()
    # A tensor that has come up before is guarded as being that one.
    firsts = [x for x in state.facts if isinstance(x.value, Tensor) and not x.conditions]
    layouts = {x.name: Layout.of(x.value) for x in firsts}
    if symbolic is not None:
        if settings.autocast or settings.default_device is not None:
            raise Failure("it runs under autocast, or with a default device")
        layouts = {
            x.name: layouts[x.name].loosened(*symbolic.dynamic_axes(x.value)) for x in firsts
        }
    ways = adapter.loads if adapter else {}
    loads = (guard for x in firsts if id(x.value) in ways for guard in ways[id(x.value)](x))
    return Prologue(python, tuple(layouts.items()), settings, tuple(loads))


def _locks(tracer: Tracer) -> tuple[ex.Expression, ...]:
    locks = named_by(tracer.notes.codes, tracer.state.locks)
    if locks and tracer.notes.host_calls:
        raise Failure(f"it takes {locks[0].label}, a lock that a call from its graph may need")
    return tuple(fact.variable for fact in locks)


def _finish(
    tracer: Tracer,
    guards: Prologue,
    template: Template,
    given: Mapping[str, int],
    symbolic: TorchSymbolicTracer | None,
) -> Trace:
    notes, tensors, grad = tracer.notes, tracer.state.tensors(), guards.settings.grad
    tensors |= symbolic.finish() if symbolic else {}
    for tensor in notes.unguarded:
        require_ordinary(tensor)
        if tensor.requires_grad and grad:
            raise Failure("it uses a tensor that requires grad and that cannot be guarded")
    if any(isinstance(x, ex.Variable) and x.form not in tensors for x in notes.inputs):
        raise Failure("it reads an array that a callback replaces")
    fed = [tensors[x.form] if isinstance(x, ex.Variable) else x.value for x in notes.inputs]
    tracer.drop_superseded()
    pairs = zip(tracer.root.params, fed, strict=True)
    graph = Graph(tracer.root, frozenset(param for param, x in pairs if x.requires_grad and grad))
    if any(x.base in graph.tracked for node in graph.block.nodes for x in node.writes):
        raise tracked_write()
    layouts = [Layout.of(tensor) for tensor in fed]
    general, labels = symbolic.dynamic_inputs(fed) if symbolic else None, tracer.state.labels()
    return Trace(graph, guards, layouts, template, labels, given, general, **vars(notes))


def _template(result: object, interceptor: Interceptor, is_on_tensors: bool) -> Template:
    """The template of the call's result. Its tensors become the results of the graph."""
    tracer = interceptor.tracer
    outputs = tracer.root.results
    arrays = tracer.state.arrays()
    numbers = {id(number): copy for number, copy, _ in interceptor.returned}
    whole = [copy for _, copy, is_result in interceptor.returned if is_result]

    def place(value: Value) -> int:
        if value not in outputs:
            outputs.append(value)
        return outputs.index(value)

    def special(x: object) -> ex.Expression | None:
        if isinstance(x, Tensor):
            is_new = tracer.state.fact_of(x) is None
            if x.requires_grad and not tracer.needs_grad and x.is_leaf == is_new:
                raise Failure("it creates a tensor that requires grad")
            if vars(x) and is_new:
                raise Failure("it sets an attribute on a tensor")
            tracer.aliased.require_own(tracer.value_of(x))
            made = hole(place(tracer.value_of(x)))
            is_marked = is_new and x.is_inference() and not torch.is_inference_mode_enabled()
            return ex.call(as_inference_tensor, made) if is_marked else made
        is_array = type(x) is np.ndarray and tracer.state.fact_of(x) is None
        if is_array and not is_on_tensors:  # The call is only watched.
            return ex.Constant(None)
        if is_array and any(np.may_share_memory(x, y) for y in arrays):
            raise Failure("it returns a view of a NumPy array")
        copy = numbers.get(id(x))
        if copy and (isinstance(x, (float, complex)) or (x is result and whole == [copy])):
            return ex.call(type(x), ex.method(hole(place(copy)), "item"))
        return tracer.emit_special(x, place, emitter.emit)

    emitter = Emitter(tracer.state, special)
    template = Template(emitter.emit(result))
    for number, copy, _ in interceptor.returned:
        if copy not in outputs:
            tracer.specialize(copy, number)
    return template
