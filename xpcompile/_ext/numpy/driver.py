"""Watches a call on NumPy's arrays, and makes a `Trace` of it."""

from collections.abc import Callable, Sequence
from types import FrameType

import numpy as np

from xpcompile._core.function.job import Job
from xpcompile._core.ir import expressions as ex
from xpcompile._core.ir.blocks import Graph, Value
from xpcompile._core.ir.template import Template
from xpcompile._core.state.kinds import module_of
from xpcompile._core.trace.driver import Tracing
from xpcompile._core.trace.extension import Extension
from xpcompile._core.trace.fitting import structure_of
from xpcompile._core.trace.monitor import Kind, Monitor, Observer
from xpcompile._core.trace.run import Run
from xpcompile._core.trace.trace import Trace
from xpcompile._core.util.aliases import Args, Function, Kwargs
from xpcompile._core.util.arrays import DataProxy
from xpcompile._core.util.errors import Failure
from xpcompile._core.util.ownership import is_own_file, package_of
from xpcompile._ext.numpy.engine import NumpyEngine
from xpcompile._ext.numpy.graph import ArrayGraph
from xpcompile._ext.numpy.printer import structure_text
from xpcompile._ext.numpy.runtime import helper
from xpcompile._ext.numpy.specs import layout_guards
from xpcompile._ext.numpy.threads import Threads

_USES_TORCH = "it uses torch, and its arguments are NumPy's", "Pass it tensors, or leave torch out."


class _NumpyObserver(Observer):
    """Shows Python's calls to the extensions, and refuses torch, whose work no proxy would see."""

    def __init__(self, graph: ArrayGraph) -> None:
        self._graph, self._has_tensors = graph, bool(graph.run.state.tensors())

    def is_array(self, value: object) -> bool:
        return isinstance(value, DataProxy)

    def kind_of(self, frame: FrameType) -> Kind:
        return "python"

    def on_call(self, frame: FrameType, kind: Kind) -> None:
        if self._has_tensors:
            raise Failure(*_USES_TORCH)
        for extension in self._graph.extensions:
            extension.on_call(frame)

    def on_platform_call(self, monitor: Monitor, frame: FrameType) -> bool:
        if package_of(frame.f_globals) != "torch":
            return False
        # xpcompile itself asks whether Dynamo is running, and libraries ask for types.
        caller = frame.f_back and frame.f_back.f_code.co_filename
        if not (is_own_file(caller or "") or frame.f_code.co_name == "__instancecheck__"):
            raise Failure(*_USES_TORCH)
        return True

    def on_builtin(self, function: Function, frame: FrameType, kind: Kind) -> None:
        if module_of(function).partition(".")[0] == "torch":
            raise Failure(*_USES_TORCH)

    def on_return(self, frame: FrameType, result: object) -> None:
        for extension in self._graph.extensions:
            extension.on_return(frame)


class NumpyTracing(Tracing):
    """The parts that watch one run. A real call has no graph, and is only watched for effects."""

    _tracer: ArrayGraph

    def __init__(self, job: Job, run: Run, extensions: Sequence[Extension]) -> None:
        super().__init__(job, run, extensions)
        self._tracer = ArrayGraph(run, extensions)
        self._monitor = Monitor(run, _NumpyObserver(self._tracer))
        self._engine = NumpyEngine(self._tracer, self._monitor)

    def _emit_array(self, x: object, place: Callable[[Value], int]) -> ex.Expression | None:
        if type(x) is np.ndarray and not self._run.is_retrace:
            return ex.Constant(None)
        return super()._emit_array(x, place)

    def _trace(self, epilogue: Template, args: Args, kwargs: Kwargs) -> Trace:
        graph, state, threads = self._tracer, self._run.state, Threads.now()
        made = self._made_inputs()
        prologue = self._prologue(threads.guards())
        traced = graph.tracer.inputs.traced if self._run.is_retrace else {}
        given = {x.name: traced[id(x.value)] for x in state.facts if id(x.value) in traced}
        inputs = self._inputs(given | made)
        graph.drop_superseded()
        layouts = list(map(graph.spec_of, inputs))
        guarded = {name: graph.spec_of(x) for name, x in given.items()}
        notes, labels = self._run.notes, state.labels()
        trace = Trace(
            prologue, Graph(graph.root), epilogue, notes, threads, layouts, guarded, labels, {}
        )
        for extension in self._extensions:
            extension.amend(trace, inputs)
        trace.prologue = trace.prologue._replace(arrays=layout_guards(trace.guarded))
        trace.structure = structure_of(trace, structure_text(graph.root))
        trace.quicken = helper.quicken
        return trace
