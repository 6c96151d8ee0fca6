"""The graph of a call on NumPy's arrays, and the value that each proxy stands for in it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from xpcompile._core.ir import primitives
from xpcompile._core.ir.blocks import Node, Value
from xpcompile._core.ir.expressions import Constant
from xpcompile._core.state.facts import Fact
from xpcompile._core.trace.extension import Extension
from xpcompile._core.trace.run import Run
from xpcompile._core.trace.tracer import Tracer
from xpcompile._core.util import arrays
from xpcompile._core.util.aliases import Args, Array, Kwargs
from xpcompile._core.util.errors import Failure
from xpcompile._ext.numpy import corners, dtypes
from xpcompile._ext.numpy.nodes import Operation
from xpcompile._ext.numpy.specs import ArraySpec
from xpcompile._ext.numpy.symbolic import array_of, is_traced, real

if TYPE_CHECKING:
    from xpcompile._ext.numpy.tracer import NumpyTracer


class _ValuesOfProxies:
    """Maps proxies to their values in the graph, which they hold themselves."""

    def get(self, x: object) -> Value | None:
        return array.node if (array := array_of(x)) else None

    def __setitem__(self, x: object, value: Value) -> None:
        if array := array_of(x):
            array.node = value


class ArrayGraph(Tracer):
    """Builds the graph of one run. A real call has no proxies, and so leaves it empty."""

    is_for_numpy = True
    #: What hands it the operations of a retrace.
    tracer: "NumpyTracer"

    def __init__(self, run: Run, extensions: Sequence[Extension]) -> None:
        super().__init__(run, extensions)
        self.values = _ValuesOfProxies()

    def is_array(self, value: object) -> bool:
        return array_of(value) is not None or issubclass(type(value), (np.ndarray, np.generic))

    def spec_of(self, array: Array) -> ArraySpec:
        state = array_of(array)
        return (state and state.layout) or ArraySpec.of(real(array))

    def fact_of(self, array: Array) -> Fact | None:
        return self.run.state.fact_of(state) if (state := array_of(array)) else None

    def is_constant(self, array: Array) -> bool:
        return not is_traced(array)

    def refuse_loop(self, failure: Failure) -> NoReturn:
        """Unless it may yet be rewritten, the function that loops can be a host call."""
        if not self.tracer.may_rewrite:
            self.tracer.escape(failure)
        raise failure

    def unknown(self, array: Array) -> Value:
        """Return the value of an input, of a selection with its true size, or of a constant."""
        if (state := array_of(array)) is None:
            return self.constant(array)
        if fact := self.fact_of(array):
            self.run.notes.inputs.append(fact.variable)
            self._note_special(self.add_param(array, self.root), state.value)
        elif state.selection is not None:
            self.tracer.selections.materialise(array)
        else:
            self.tracer.constants.promote(state)
        assert state.node is not None
        return state.node

    def _note_special(self, param: Value, data: Array) -> None:
        """Give a call with NaN or an infinity in an input a path of its own.

        The graph for finite data then needs fewer checks.
        """
        if self.tracer.may_cut and data.size >= corners.LARGE:
            data = arrays.sample(data)
            self.run.notes.is_cut_short = True
        if not arrays.is_finite(np.asarray(data)):
            self.root.nodes.append(Node(primitives.tolerate, (param, "")))
            self.run.note_path("not finite")

    def constant(self, data: Array) -> Value:
        """Return a new value with the present data of a real array or scalar."""
        if not dtypes.is_numeric(data.dtype):
            raise Failure(f"it passes an array of {data.dtype} to a loop or branch")
        spec = ArraySpec.of(data.copy("K") if 0 in data.strides else data)
        if not data.ndim:
            return self.operate(Operation("numpy.asarray"), (data.copy(),), {}, spec)
        if _is_uniform(data):
            fill = data.flat[0] if data.size else 0
            return self.operate(Operation("numpy.full"), (data.shape, fill, spec.dtype), {}, spec)
        if data.nbytes > arrays.MAX_COPY:
            cause = "it makes a large array of other data, which a graph would copy"
            raise Failure(cause, "Make it once, outside the function.")
        own = np.array(data, spec.dtype, order="K")
        self.run.notes.inputs.append(Constant(own))
        param = self.add_param(own, self.root)
        self._note_special(param, own)
        return self.operate(Operation("numpy.copy"), (param,), {}, param.spec)

    def operate(self, op: Operation, args: Args, kwargs: Kwargs, spec: ArraySpec) -> Value:
        """Add a node whose operands are values and literals already, and return its result."""
        node = self.append(op, ())
        node.args, node.kwargs = args, kwargs
        result = node.result = self.new_value(spec)
        return result

    def copy(self, array: Array) -> Any:
        data = real(array)
        if not dtypes.is_numeric(data.dtype):
            raise Failure(f"it passes an array of {data.dtype} to a loop or branch")
        if type(data) is np.ndarray:
            data, model = np.array(data, order="C"), data
            data.flags.writeable = model.flags.writeable
        owns_data = real(array).base is None and not self.run.is_speculative
        return self.tracer.new(data, owns_data=owns_data)

    def copy_value(self, array: Array) -> Value:
        value = self.value_of(array)
        return self.operate(Operation("numpy.copy"), (value,), {}, value.spec)


def _is_uniform(array: Array) -> bool:
    """Return whether all elements of an array have the same bits."""
    first = array.flat[:1].tobytes()
    return all(x.tobytes() == first * x.size for x in arrays.chunks(array))
