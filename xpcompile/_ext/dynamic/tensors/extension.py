"""Adds dynamic sizes and numbers to a trace on tensors."""

import functools

import torch
from torch import Tensor

from xpcompile._core.dispatch.config import Config
from xpcompile._core.ir import expressions as ex
from xpcompile._core.ir.expressions import Expression
from xpcompile._core.ir.operators import is_inexact, written_by
from xpcompile._core.trace.engine import TracingEngine
from xpcompile._core.trace.extension import Finish, Proceed
from xpcompile._core.trace.trace import Trace
from xpcompile._core.util.aliases import Args, Function, Kwargs
from xpcompile._core.util.compat import Operator
from xpcompile._core.util.errors import Failure
from xpcompile._ext.dynamic.extension import DynamicExtension
from xpcompile._ext.dynamic.integers import has_proxies
from xpcompile._ext.dynamic.tensors.calls import DynamicCalls
from xpcompile._ext.dynamic.tensors.symbolic import TorchSymbolicTracer


class DynamicTensors(DynamicExtension):
    """Also intercepts the calls of torch's Python API, and sees its operators."""

    symbolic: TorchSymbolicTracer

    def __init__(self, config: Config) -> None:
        super().__init__(TorchSymbolicTracer(config))

    def attach(self, engine: TracingEngine) -> None:
        super().attach(engine)
        self._calls = DynamicCalls(self.symbolic)

    def intercept(self, proceed: Proceed, func: Function, args: Args, kwargs: Kwargs) -> object:
        return self._calls.intercept(proceed, func, args, kwargs)

    def on_operator(self, op: Operator, args: Args, kwargs: Kwargs) -> Finish | None:
        if not self._calls.is_in_call:  # No call is kept for it, so its sizes are baked in.
            self.symbolic.specialize_shapes((args, kwargs))
        integers = self.symbolic.integers
        if any(not is_inexact(x.dtype) for x in written_by(op, args, kwargs)):
            integers.forget()
        return functools.partial(integers.note, op, args, kwargs) if integers.cover_call else None

    def emit(self, item: object, place: Function, emit: Function) -> Expression | None:
        if type(item) is torch.Size and has_proxies(item):
            return ex.call(torch.Size, ex.display(tuple, map(emit, item)))
        return super().emit(item, place, emit)

    def amend(self, trace: Trace, inputs: list[Tensor]) -> None:
        if trace.settings.autocast:
            raise Failure("it runs under autocast")
        super().amend(trace, inputs)
