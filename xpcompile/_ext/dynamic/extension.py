"""Adds dynamic sizes and numbers to a trace."""

import functools
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any

from xpcompile._core.ir.blocks import Value
from xpcompile._core.ir.expressions import Expression
from xpcompile._core.runtime.host import SizeOf
from xpcompile._core.state.templates import Invocation
from xpcompile._core.trace.engine import TracingEngine
from xpcompile._core.trace.extension import Extension
from xpcompile._core.trace.trace import Trace
from xpcompile._core.util import bytecode
from xpcompile._core.util.aliases import Args, Array, Function, Kwargs
from xpcompile._core.util.origin import Overlay
from xpcompile._core.util.ownership import is_rewritten, is_trusted
from xpcompile._ext.dynamic.integers import ArrayProxy
from xpcompile._ext.dynamic.proxies import NumberProxy, symbol_of
from xpcompile._ext.dynamic.sizes import GraphSymbolicTracer


class DynamicExtension(Extension):
    """Gives the function proxies, and connects the tracer's hooks to the symbolic tracer."""

    def __init__(self, symbolic: GraphSymbolicTracer) -> None:
        self.symbolic = symbolic

    def arguments(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        return self.symbolic.substituted(args, kwargs)

    def attach(self, engine: TracingEngine) -> None:
        self._tracer = engine.tracer
        self._tracer.clones = self.symbolic.substitution
        self.symbolic.attach(self._tracer)

    def around(self, fn: Function) -> Function:
        return self.symbolic.substitution.around(fn)

    def on_call(self, frame: FrameType) -> None:
        # The user's code gets the real `type` if it has no clone, and that tells proxies apart.
        code, is_clone = frame.f_code, isinstance(frame.f_globals, Overlay)
        has_real_type = not (is_clone or is_rewritten(code) or is_trusted(frame))
        if has_real_type and bytecode.loads(code, "type"):
            with self._tracer.run.resumed():
                self.symbolic.specialize_all()

    def concrete(self, operand: object) -> object:
        is_proxy = isinstance(operand, NumberProxy)
        return self.symbolic.specialize_now(operand) if is_proxy else operand

    def emit(self, item: object, place: Function, emit: Function) -> Expression | None:
        if isinstance(item, ArrayProxy) and self._tracer.run.state.fact_of(item):
            return None  # It is an argument.
        with self._tracer.run.resumed():
            return self.symbolic.emit(item, place)

    def hoist(self, call: Invocation, samples: list[Array]) -> list[Value] | None:
        with self._tracer.run.resumed():
            return self.symbolic.hoist(call, samples)

    def result_sizes(self, inputs: list[Any]) -> Mapping[object, tuple[SizeOf, Callable[[], Any]]]:
        found: dict[object, tuple[SizeOf, Callable[[], Any]]] = {}
        with self._tracer.run.resumed():
            shapes = [self.symbolic.shape_of(x) if self._tracer.is_array(x) else () for x in inputs]
        for i, shape in enumerate(shapes):
            for axis, size in enumerate(shape):
                if (number := symbol_of(size)) is not None:
                    in_graph = functools.partial(self._size_in_graph, size)
                    found.setdefault(number.value, (SizeOf(i, axis), in_graph))
        return found

    def _size_in_graph(self, size: object) -> Value | int:
        with self._tracer.run.resumed():
            return self.symbolic.size_in_graph(size)

    def checkpoint(self) -> Callable[[], None]:
        made = self.symbolic.prologue.specializations
        return functools.partial(made.__delitem__, slice(len(made), None))

    def finish(self) -> dict[str, Array]:
        if self.symbolic.failure is not None:
            raise self.symbolic.failure.copy()
        return self.symbolic.finish()

    def amend(self, trace: Trace, inputs: list[Array]) -> None:
        for fact in self._tracer.run.state.facts:
            if fact.name in trace.guarded:
                axes = self.symbolic.dynamic_axes(fact)
                trace.guarded[fact.name] = trace.guarded[fact.name].loosened(*axes)
        trace.dynamic = self.symbolic.dynamic_inputs(inputs)

    def close(self) -> None:
        self.symbolic.end()
        vars(self).clear()
