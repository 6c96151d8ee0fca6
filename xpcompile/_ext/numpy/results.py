"""Makes NumPy's arrays and scalars of a graph's outputs, for its result and for its host calls.

The graph returns no views. The epilogue takes them again with NumPy, so that a result shares just
the memory that it does in the plain call.
"""

from typing import Any

import numpy as np

from xpcompile._core.ir import expressions as ex
from xpcompile._core.ir.template import hole
from xpcompile._core.state.values import Placeholder
from xpcompile._core.util.aliases import Array, DType, Function
from xpcompile._ext.numpy import dtypes, nodes, tables
from xpcompile._ext.numpy.symbolic import ViewCall, array_of, leaves
from xpcompile._ext.numpy.tracer import NumpyTracer

#: A result with more elements is not worth a copy, merely so that it owns its memory.
_MAX_COPIED = 8192


class ResultEmitter:
    """Emits the parts of templates that stand for proxies."""

    def __init__(self, tracer: NumpyTracer) -> None:
        self._tracer = tracer
        #: Whether the function has returned, so that what is emitted now is its result.
        self.is_for_caller = False

    def emit(self, proxy: Any, place: Function, emit: Function) -> ex.Expression:
        """Return the expression for a proxy. See `Extension.emit`."""
        tracer, array = self._tracer, array_of(proxy)
        if array is None:
            return tables.expression_for(proxy)
        if self.is_for_caller:
            if fact := tracer.run.state.fact_of(proxy) or tracer.graph.fact_of(proxy):
                return fact.variable
            if array.view is not None and array.labels is None:
                return _viewed(array.view, emit)
        if not array.memory.is_traced:
            constant: ex.Expression = emit(array.value)
            return constant
        value, node = array.value, tracer.graph.value_of(proxy)
        # A host call needs the proxy, from which its results may take their dynamic sizes.
        output = hole(place(node if self.is_for_caller else proxy))
        if array.labels is not None:
            return ex.call(_looked_up, array.labels, output, type(value) is np.ndarray)
        is_stored = value.dtype == dtypes.stored_dtype(value.dtype)
        if type(value) is not np.ndarray:
            scalar = ex.item(output if is_stored else ex.method(output, "view", value.dtype), ())
            is_usual = np.dtype(value.dtype.str).type is type(value)
            return scalar if is_usual else ex.call(type(value), scalar)
        if is_stored and value.flags.writeable:
            return ex.call(_owning, output)
        return ex.call(_converted, output, value.dtype, value.flags.writeable)


def _viewed(call: ViewCall, emit: Function) -> ex.Expression:
    """Return the expression that takes a view again."""

    def argument(x: Any) -> ex.Expression:
        if not any(isinstance(y, (Placeholder, np.ndarray)) for y in leaves(x)):
            return ex.Constant(x)
        if type(x) is slice:
            return ex.call(slice, *map(argument, (x.start, x.stop, x.step)))
        return ex.display(type(x), map(argument, x)) if type(x) in (tuple, list) else emit(x)

    fn, args, kwargs, position = call
    if fn is nodes.get_item:
        return ex.item(emit(args[0]), argument(args[1:]))
    holes = ", ".join(["{}"] * len(args) + [f"{name}={{}}" for name in kwargs])
    made = ex.operation(f"{{}}({holes})", fn, *map(argument, (*args, *kwargs.values())))
    return made if position is None else ex.item(made, position)


# What templates call


def _owning(output: Array) -> Array:
    return output if output.base is None or output.size > _MAX_COPIED else output.copy("K")


def _converted(output: Array, dtype: DType, is_writeable: bool) -> Array:
    array = _owning(output.view(dtype.newbyteorder("=")).astype(dtype, copy=False))
    array.flags.writeable = is_writeable
    return array


def _looked_up(labels: Array, positions: Array, is_array: bool) -> object:
    found = labels[positions, ...]
    return found if is_array else found[()]
