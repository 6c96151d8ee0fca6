"""Adds dynamic sizes and numbers to a trace on tensors."""

import functools
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from xpcompile._core.dispatch.config import Config
from xpcompile._core.ir import expressions as ex
from xpcompile._core.ir.blocks import Value
from xpcompile._core.ir.expressions import Expression
from xpcompile._core.ir.operators import is_inexact, written_by
from xpcompile._core.ir.specs import Like
from xpcompile._core.runtime.host import SizeOf
from xpcompile._core.state.templates import Invocation
from xpcompile._core.trace.engine import TracingEngine
from xpcompile._core.trace.extension import Extension, Finish, Proceed
from xpcompile._core.trace.interceptor import Interceptor
from xpcompile._core.trace.trace import Trace
from xpcompile._core.util import bytecode
from xpcompile._core.util.aliases import Args, Function, Kwargs
from xpcompile._core.util.compat import Operator
from xpcompile._core.util.errors import Failure
from xpcompile._core.util.origin import Overlay
from xpcompile._core.util.ownership import is_rewritten, is_trusted
from xpcompile._ext.dynamic.integers import ArrayProxy, has_proxies
from xpcompile._ext.dynamic.proxies import NumberProxy, symbol_of
from xpcompile._ext.dynamic.tensors.calls import DynamicCalls
from xpcompile._ext.dynamic.tensors.symbolic import TorchSymbolicTracer


class DynamicExtension(Extension):
    """Gives the function proxies, and connects the tracer's hooks to the symbolic tracer."""

    def __init__(self, config: Config) -> None:
        self.symbolic = TorchSymbolicTracer(config)

    def arguments(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        return self.symbolic.substituted(args, kwargs)

    def attach(self, interceptor: Interceptor, engine: TracingEngine) -> None:
        self._tracer = interceptor.tracer
        self._tracer.clones = self.symbolic.substitution
        self.symbolic.attach(self._tracer)
        self._calls = DynamicCalls(self.symbolic, interceptor.pick)

    def around(self, fn: Function) -> Function:
        return self.symbolic.substitution.around(fn)

    def intercept(self, proceed: Proceed, func: Function, args: Args, kwargs: Kwargs) -> object:
        return self._calls.intercept(proceed, func, args, kwargs)

    def on_operator(self, op: Operator, args: Args, kwargs: Kwargs) -> Finish | None:
        if not self._calls.is_in_call:  # No call is kept for it, so its sizes are baked in.
            self.symbolic.specialize_shapes((args, kwargs))
        integers = self.symbolic.integers
        if any(not is_inexact(x.dtype) for x in written_by(op, args, kwargs)):
            integers.forget()
        return functools.partial(integers.note, op, args, kwargs) if integers.are_enough else None

    def on_call(self, frame: FrameType) -> None:
        # The user's code gets the real `type` if it has no clone, and that tells proxies apart.
        code, is_clone = frame.f_code, isinstance(frame.f_globals, Overlay)
        if not (is_clone or is_rewritten(code) or is_trusted(frame)) and bytecode.loads(
            code, "type"
        ):
            with self._tracer.run.resumed():
                self.symbolic.specialize_all()

    def concrete(self, operand: object) -> object:
        return (
            self.symbolic.specialize_now(operand) if isinstance(operand, NumberProxy) else operand
        )

    def emit(self, item: object, place: Function, emit: Function) -> Expression | None:
        if type(item) is torch.Size and has_proxies(item):
            return ex.call(torch.Size, ex.display(tuple, map(emit, item)))
        if isinstance(item, ArrayProxy) and self._tracer.run.state.fact_of(item):
            return None  # It is an argument.
        with self._tracer.run.resumed():
            return self.symbolic.emit(item, place)

    def hoist(self, call: Invocation, likes: list[Like]) -> list[Value] | None:
        with self._tracer.run.resumed():
            return self.symbolic.hoist(call, likes)

    def result_sizes(self, inputs: list[Any]) -> Mapping[object, tuple[SizeOf, Callable[[], Any]]]:
        found: dict[object, tuple[SizeOf, Callable[[], Any]]] = {}
        with self._tracer.run.resumed():
            shapes = [self.symbolic.shape_of(x) if isinstance(x, Tensor) else () for x in inputs]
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

    def finish(self) -> dict[str, Tensor]:
        if self.symbolic.failure is not None:
            raise self.symbolic.failure.copy()
        return self.symbolic.finish()

    def amend(self, trace: Trace, inputs: list[Tensor]) -> None:
        if trace.settings.autocast or trace.settings.default_device is not None:
            raise Failure("it runs under autocast, or with a default device")
        for name, tensor in self._tracer.run.state.tensors().items():
            if name in trace.guarded:
                axes = self.symbolic.dynamic_axes(tensor)
                trace.guarded[name] = trace.guarded[name].loosened(*axes)
        trace.dynamic = self.symbolic.dynamic_inputs(inputs)

    def close(self) -> None:
        self.symbolic.end()
        vars(self).clear()
