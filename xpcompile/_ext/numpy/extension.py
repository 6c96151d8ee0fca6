"""Hooks the tracer of NumPy's operations into a retrace."""

import itertools
from collections.abc import Iterator
from types import FrameType

import numpy as np

from xpcompile._core.ir import expressions as ex
from xpcompile._core.ir import primitives
from xpcompile._core.ir.guards import Guard
from xpcompile._core.trace.engine import TracingEngine
from xpcompile._core.trace.extension import Extension
from xpcompile._core.trace.trace import Notes, Trace
from xpcompile._core.util.aliases import Array, Function, Namespace
from xpcompile._core.util.arrays import has_type
from xpcompile._core.util.clones import Clones
from xpcompile._core.util.errors import Failure
from xpcompile._ext.dynamic.sizes import GraphSymbolicTracer
from xpcompile._ext.numpy import functions, leaks, operands, sparse
from xpcompile._ext.numpy.errstate import same_errstate
from xpcompile._ext.numpy.graph import ArrayGraph
from xpcompile._ext.numpy.results import ResultEmitter
from xpcompile._ext.numpy.substitution import Substitutes
from xpcompile._ext.numpy.symbolic import NumpyProxy
from xpcompile._ext.numpy.tracer import NumpyTracer


class NumpyExtension(Extension):
    """Runs a function on proxies. It goes on top of the extensions for sizes and for loops."""

    def __init__(
        self, tracer: NumpyTracer, xp: Namespace, numbers: GraphSymbolicTracer | None
    ) -> None:
        self._tracer, self._xp, self._results = tracer, xp, ResultEmitter(tracer)
        self._numbers, self._notes = numbers, Notes()
        #: The proxy and the caller's array for each input that the trace has changed.
        self.changed: list[tuple[object, object]] = []

    def attach(self, engine: TracingEngine) -> None:
        tracer, graph, numbers = self._tracer, engine.tracer, self._numbers
        assert isinstance(graph, ArrayGraph)
        self._named, self._facts = graph.run.state.libraries.read, graph.run.state.facts
        self._notes = graph.run.notes
        graph.append(primitives.for_numpy, ())
        graph.clones = graph.clones or Clones()
        tracer.attach(graph, numbers)
        self._substitutes = Substitutes(tracer, graph.clones)
        if numbers is not None:
            numbers.call_numpy = tracer.call
            for proxy, given in tracer.inputs.proxies.values():
                if type(given) is np.ndarray and proxy._xpc.layout is not None:
                    numbers.add_input(proxy, proxy)

    def around(self, fn: Function) -> Function:
        inner = self._tracer.graph.inlined(fn)

        def on_proxies(*args: object, **kwargs: object) -> object:
            if (tracer := self._tracer).may_cut:
                tracer.run.attempt(tracer.run.state.meter.charge_all)
            with operands.tracing(self._tracer), self._substitutes.installed(self._xp):
                result = inner(*args, **kwargs)
            self._results.is_for_caller = True
            return result

        return on_proxies

    def on_call(self, frame: FrameType) -> None:
        self._substitutes.on_call(frame)

    def on_return(self, frame: FrameType) -> None:
        self._substitutes.on_return(frame)

    def emit(self, item: object, place: Function, emit: Function) -> ex.Expression | None:
        if functions.ufunc_method(item):
            return ex.Constant(item)
        if not has_type(item, NumpyProxy):
            return None
        with operands.tracing(self._tracer):  # A constant or a selection may join the graph.
            return self._results.emit(item, place, emit)

    def amend(self, trace: Trace, inputs: list[Array]) -> None:
        state, self.changed = self._tracer.run.state, self._tracer.inputs.changed()
        facts = {fact.name for fact in state.facts}
        templates = (call.template for call in trace.notes.host_calls)
        if self.changed and any(facts.intersection(x.variables) for x in templates):
            # The graph changes copies, which an object that it passes on does not have.
            raise Failure("it changes an argument in place, and hands an object to a host call")
        guards = (
            Guard("which arrays are the same", tuple(self._apart_from_constants())),
            same_errstate(),
        )
        trace.prologue = trace.prologue._replace(python=(*trace.prologue.python, *guards))

    def _apart_from_constants(self) -> Iterator[ex.Expression]:
        """Yield conditions that keep the inputs from being arrays that have had no proxy."""
        state, changed = self._tracer.run.state, {id(proxy) for proxy, _ in self.changed}
        others = [x for x in state.arrays() if state.fact_of(x)]
        matrices = [x for x, y in self._tracer.inputs.proxies.values() if sparse.is_sparse(y)]
        for pair in itertools.product(matrices, (proxy for proxy, _ in self.changed)):
            if all(map(state.fact_of, pair)):
                yield ex.operation(
                    "not {}", ex.call(sparse.overlaps, *map(state.variable_of, pair))
                )
        for proxy, given in self._tracer.inputs.proxies.values():
            for other in others if type(given) is np.ndarray and state.fact_of(proxy) else ():
                both = state.variable_of(proxy), state.variable_of(other)
                if id(proxy) in changed:
                    yield ex.operation("not {}", ex.call(np.may_share_memory, *both))
                elif given is not other and (given.dtype, given.shape) == (
                    other.dtype,
                    other.shape,
                ):
                    yield ex.operation("{} is not {}", *both)

    def diagnose(self, failure: Failure) -> Failure:
        return failure.blaming(cut_short=self._notes.is_cut_short)

    def close(self) -> None:
        self._tracer.end()
        leaks.remove_proxies(self._named, (x.value for x in self._facts if x.of_library))
        kept = self.changed, self._notes
        vars(self).clear()
        self.changed, self._notes = kept
