"""Makes NumPy's arrays and scalars of a graph's tensors, for its results and its host calls."""

from collections import Counter
from typing import Any, TypeAlias

import numpy as np

from xpcompile._core.ir import expressions as ex
from xpcompile._core.ir.template import hole
from xpcompile._core.runtime.array_results import MAX_COPIED
from xpcompile._core.util import containers
from xpcompile._core.util.aliases import Array, DType, Function
from xpcompile._core.util.errors import Failure
from xpcompile._ext.numpy import tables
from xpcompile._ext.numpy.lowering import dtypes
from xpcompile._ext.numpy.symbolic import Allocation, SymbolicArray, array_of
from xpcompile._ext.numpy.tracer import NumpyTracer

#: A graph gives tensors, or arrays with memory of their own.
_Output: TypeAlias = Any


class ResultEmitter:
    """Emits the parts of templates that stand for proxies."""

    def __init__(self, tracer: NumpyTracer) -> None:
        self._tracer = tracer
        #: Whether the function has returned, so that what is emitted now is its result.
        self.is_for_caller = False
        #: The memory that several arrays in the result share.
        self._shared: set[Allocation] = set()
        #: The arrays in the result so far, by their memory.
        self._returned: dict[Allocation, list[SymbolicArray]] = {}

    def note_result(self, result: object) -> None:
        """Say that the function has returned."""
        arrays = set(filter(None, map(array_of, containers.walk(result))))
        users = Counter(x.memory for x in arrays)
        self._shared, self.is_for_caller = {x for x, count in users.items() if count > 1}, True

    def emit(self, proxy: Any, place: Function, emit: Function) -> ex.Expression:
        """Return the expression for a proxy. See `Extension.emit`."""
        tracer, array = self._tracer, array_of(proxy)
        if array is None:
            return tables.expression_for(proxy)
        if self.is_for_caller:
            if fact := tracer.run.state.fact_of(proxy):
                return fact.variable
            self._require_same_sharing(array)
        if not array.memory.is_traced:
            constant: ex.Expression = emit(array.value)
            return constant
        value, tensor = array.value, tracer.tensor_of(array)
        # A host call needs the tensor, from which its results may take their dynamic sizes.
        output = hole(place(tracer.graph.value_of(tensor) if self.is_for_caller else tensor))
        if array.labels is not None:
            return ex.call(_looked_up, array.labels, output, type(value) is np.ndarray)
        if type(value) is not np.ndarray:
            if dtypes.is_stored_signed(value.dtype):
                return ex.item(ex.call(_view, output, value.dtype, True), ())
            return ex.call(type(value), ex.method(output, "item"))
        is_shared = array.is_view or array.memory in self._shared
        if is_shared or not value.flags.writeable or not self.is_for_caller:
            return ex.call(_view, output, value.dtype, value.flags.writeable)
        return ex.call(_array, output, value.dtype)

    def _require_same_sharing(self, array: SymbolicArray) -> None:
        """Raise a `Failure` if a result would not share the memory that it does in NumPy."""
        memory = array.memory
        together = self._returned.setdefault(memory, [])
        together.append(array)
        is_shared = len(set(together)) > 1
        if (is_shared and memory not in self._shared) or (
            (memory.is_input or len(together) > 1)
            and (not memory.is_traced or any(x.is_detached for x in together))
        ):
            cause = "it returns an array whose memory the graph cannot share as NumPy does"
            raise Failure(cause, "Return a copy.")


# What templates call


def _array(output: _Output, dtype: DType) -> Array:
    """Return a new array. A small one is copied merely so that it owns its memory."""
    array = output if type(output) is np.ndarray else output.numpy(force=True)
    if array.dtype != dtype:
        array = array.view(dtype.newbyteorder("=")).astype(dtype, copy=False)
    return array.copy("K") if array.base is not None and array.size <= MAX_COPIED else array


def _view(output: _Output, dtype: DType, is_writeable: bool) -> Array:
    array = output if type(output) is np.ndarray else output.numpy(force=True)
    array = array.view(dtype.newbyteorder("=")).astype(dtype, copy=False)
    if not is_writeable:
        array.flags.writeable = False
    return array


def _looked_up(labels: Array, positions: _Output, is_array: bool) -> object:
    found = labels[np.asarray(positions), ...]
    return found if is_array else found[()]
