"""Makes a trace on tensors stand for a call on NumPy arrays."""

import functools
from collections.abc import Collection, Hashable

from torch import Tensor

from xpcompile._core.ir import primitives
from xpcompile._core.ir.guards import Guard
from xpcompile._core.state.facts import Fact
from xpcompile._core.trace.engine import TracingEngine
from xpcompile._core.trace.extension import Extension
from xpcompile._core.trace.host_calls import Kernels
from xpcompile._core.trace.interceptor import Interceptor
from xpcompile._core.trace.retrace import RealCall
from xpcompile._core.trace.trace import Trace
from xpcompile._core.util.aliases import Function
from xpcompile._core.util.clones import Clones
from xpcompile._ext.numpy import kernels
from xpcompile._ext.numpy.conversion import Converted
from xpcompile._ext.numpy.host_calls import NumpyHostCalls
from xpcompile._ext.numpy.semantics import LENIENT, NumpySemantics
from xpcompile._ext.numpy.tables import TableAccessLog

_KERNELS = Kernels(kernels.special_function, kernels.ufunc)


class NumpyExtension(Extension):
    """Runs the function under NumPy's rules, and has the prologue load each array as a tensor.

    The library functions in `host_calls` run on NumPy. If it is ``None``, calls of library
    functions are not even watched for failures.
    """

    def __init__(
        self, converted: Converted, real: RealCall, host_calls: Collection[Hashable] | None
    ) -> None:
        self._converted, self._real, self._host_calls = converted, real, host_calls
        self.semantics = NumpySemantics(converted.lists)
        #: The library functions in which the trace has failed, innermost first.
        self.failed_callees: list[Hashable] = []

    def attach(self, interceptor: Interceptor, engine: TracingEngine) -> None:
        tracer = interceptor.tracer
        self._state = tracer.run.state
        tracer.run.notes.is_for_numpy, self.semantics.on_result = True, tracer.tolerate
        tracer.append(primitives.for_numpy, ())
        interceptor.host_call_finder.kernels, engine.deliver = _KERNELS, Tensor.numpy
        # A library may warn that a tensor lacks the headings of the real table.
        engine.monitor.ignores_warnings = any(x.ndim == 2 for x in self._converted.tables.values())
        if self._real.trace is not None:  # A library may have other code for NumPy than for torch.
            self._state.libraries.include(self._real.trace.notes.libraries)
        if self._host_calls is not None:
            calls = NumpyHostCalls(
                self._host_calls, self.failed_callees, self._converted, self.semantics
            )
            tracer.clones = tracer.clones or Clones()
            tracer.clones.intercept = functools.partial(calls.around, tracer)

    def around(self, fn: Function) -> Function:
        semantics = self.semantics

        def under_numpy_rules(*args: object, **kwargs: object) -> object:
            with semantics:
                return fn(*args, **kwargs)

        return under_numpy_rules

    def amend(self, trace: Trace, inputs: list[Tensor]) -> None:
        facts = (x for x in self._state.traced_arrays() if id(x.value) in self._converted.origins)
        loads = (guard for fact in facts for guard in self._loading(fact))
        trace.prologue = trace.prologue._replace(python=(*trace.prologue.python, *loads, LENIENT))

    def _loading(self, fact: Fact) -> tuple[Guard, ...]:
        check, load = self._converted.origins[id(fact.value)].loading(fact)
        table, path = self._converted.tables.get(id(fact.value)), self._real.path
        if table is not None and isinstance(path, TableAccessLog):
            return check, path.guard(fact, table), load
        return check, load

    def close(self) -> None:
        self.semantics.on_result = lambda result: None
        del self._state
