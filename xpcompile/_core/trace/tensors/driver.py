"""Watches a call on tensors, and makes a `Trace` of it."""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from xpcompile._core.function.job import Job
from xpcompile._core.ir import expressions as ex
from xpcompile._core.ir.blocks import Graph, Value
from xpcompile._core.ir.printer import to_text
from xpcompile._core.ir.specs import Spec
from xpcompile._core.ir.template import Template, hole
from xpcompile._core.passes.memory import tracked_write
from xpcompile._core.runtime.guards import in_cpp, layout_guards, settings_guards
from xpcompile._core.runtime.surroundings import (
    Layout,
    Settings,
    as_inference_tensor,
    require_ordinary,
)
from xpcompile._core.state.objects import Tree
from xpcompile._core.state.walk import PythonState
from xpcompile._core.trace.driver import Tracing
from xpcompile._core.trace.extension import Extension
from xpcompile._core.trace.fitting import structure_of
from xpcompile._core.trace.monitor import Monitor
from xpcompile._core.trace.run import Run
from xpcompile._core.trace.tensors.engine import TensorEngine
from xpcompile._core.trace.tensors.host_calls import HostCallFinder
from xpcompile._core.trace.tensors.interceptor import Interceptor
from xpcompile._core.trace.tensors.torch_calls import TorchObserver
from xpcompile._core.trace.tensors.tracer import TensorTracer
from xpcompile._core.trace.trace import Trace
from xpcompile._core.util.aliases import Args, Kwargs
from xpcompile._core.util.errors import Failure


class TensorTracing(Tracing):
    """The parts that watch one run: for operators, torch's Python API, Python and control flow."""

    _tracer: TensorTracer

    def __init__(self, job: Job, run: Run, extensions: Sequence[Extension]) -> None:
        super().__init__(job, run, extensions)
        self._settings, self._types = Settings.now(), _types(run.state)
        needs_grad = self._settings.grad and any(grad for grad, _ in self._types.values())
        self._tracer = TensorTracer(run, extensions, needs_grad=needs_grad)
        self._finder = HostCallFinder(self._tracer, job.parameters.fn)
        self._tracer.interceptor = Interceptor(self._tracer, self._finder)
        self._observer = TorchObserver(self._tracer, self._finder)
        self._monitor = Monitor(run, self._observer)
        self._engine = TensorEngine(self._tracer, self._monitor)

    def _hooks(self) -> AbstractContextManager[None]:
        return self._tracer.tracing()

    def _require_no_effect(self) -> None:
        types = _types(self._run.state)
        super()._require_no_effect()
        retyped = any(self._types.get(name, now) != now for name, now in types.items())
        if retyped or self._settings != Settings.now():
            raise Failure("it changes a setting of torch, or the type of an argument")

    def _emit_array(self, x: object, place: Callable[[Value], int]) -> ex.Expression | None:
        if not isinstance(x, Tensor):
            return super()._emit_array(x, place)
        tracer = self._tracer
        is_new = tracer.run.state.fact_of(x) is None
        if x.requires_grad and not tracer.needs_grad and x.is_leaf == is_new:
            raise Failure("it creates a tensor that requires grad")
        if vars(x) and is_new:
            raise Failure("it sets an attribute on a tensor")
        tracer.aliased.require_own(tracer.value_of(x))
        made = hole(place(tracer.value_of(x)))
        is_marked = is_new and x.is_inference() and not torch.is_inference_mode_enabled()
        return ex.call(as_inference_tensor, made) if is_marked else made

    def _trace(self, epilogue: Template, args: Args, kwargs: Kwargs) -> Trace:
        state, notes, settings = self._run.state, self._run.notes, self._settings
        given, made = _given(state, args, kwargs), self._made_inputs()
        self._observer.add_hooks()
        prologue = self._prologue(settings_guards(settings))
        for tensor in notes.unguarded:
            require_ordinary(tensor)
            if tensor.requires_grad and settings.grad:
                raise Failure("it uses a tensor that requires grad and that cannot be guarded")
        inputs = self._inputs(state.tensors() | made)
        graph, layouts = self._graph(inputs), list(map(Layout.of, inputs))
        guarded = {fact.name: Layout.of(fact.value) for fact in state.traced_arrays()}
        labels = state.labels()
        trace = Trace(prologue, graph, epilogue, notes, settings, layouts, guarded, labels, given)
        for extension in self._extensions:
            extension.amend(trace, inputs)
        trace.prologue = trace.prologue._replace(arrays=layout_guards(trace.guarded))
        trace.structure = structure_of(trace, to_text(graph.block, types=False))
        trace.quicken = functools.partial(in_cpp, tensors=trace.guarded, settings=settings)
        return trace

    def _graph(self, inputs: list[Tensor]) -> Graph:
        self._tracer.drop_superseded()
        block, grad = self._tracer.root, self._settings.grad
        pairs = zip(block.params, inputs, strict=True)
        tracked = frozenset(param for param, x in pairs if x.requires_grad and grad)
        if any(x.base in tracked for node in block.nodes for x in node.writes):
            raise tracked_write()
        return Graph(block, tracked)

    def close(self) -> None:
        for part in (self._finder, self._tracer.interceptor):
            vars(part).clear()
        super().close()


def _types(state: PythonState) -> dict[str, tuple[bool, Spec | None]]:
    """Return what a call must not change about each reachable tensor, by its variable."""
    return {
        name: (x.requires_grad, Spec.of(x) if x.layout == torch.strided else None)
        for name, x in state.tensors().items()
    }


def _given(state: PythonState, args: Args, kwargs: Kwargs) -> dict[str, int]:
    """Return `Trace.given`: the position of each tensor that only one argument leads to."""
    paths, leaves = Counter(map(id, state.tensors().values())), Tree((args, kwargs)).leaves
    positions = {id(x): i for i, x in enumerate(leaves) if paths[id(x)] == 1}
    return {name: positions[id(x)] for name, x in state.tensors().items() if id(x) in positions}
