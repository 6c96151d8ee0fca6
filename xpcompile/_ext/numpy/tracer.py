"""Decides how each of NumPy's operations gets into the graph. `NumpyTracer.call` gets them all."""

import functools
import logging
import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import numpy as np
from torch import Tensor

from xpcompile._core.function.numbers import is_number
from xpcompile._core.ir.blocks import Block
from xpcompile._core.trace.engine import TracingEngine
from xpcompile._core.trace.interceptor import Interceptor
from xpcompile._core.util import compat, interrupts
from xpcompile._core.util.aliases import Args, Array, Function, Kwargs
from xpcompile._core.util.arrays import has_type
from xpcompile._core.util.errors import Failure, Hint, summary
from xpcompile._core.util.hooks import unwatched
from xpcompile._core.util.ownership import is_trusted
from xpcompile._ext.dynamic import integers
from xpcompile._ext.dynamic.proxies import is_data_dependent, symbol_of
from xpcompile._ext.dynamic.tensors.symbolic import TorchSymbolicTracer
from xpcompile._ext.numpy import functions, lowering, methods, tables
from xpcompile._ext.numpy.constants import Constants
from xpcompile._ext.numpy.host_calls import HostCalls
from xpcompile._ext.numpy.inputs import Inputs
from xpcompile._ext.numpy.lowering import dtypes, operands
from xpcompile._ext.numpy.lowering.operands import Unsupported, need
from xpcompile._ext.numpy.mirrors import Mirrors
from xpcompile._ext.numpy.proxies import proxy_for
from xpcompile._ext.numpy.symbolic import (
    Allocation,
    NumpyProxy,
    SymbolicArray,
    array_of,
    is_view,
    leaves,
    map_leaves,
    real,
)

logger = logging.getLogger("xpcompile")


class NumpyTracer:
    """Traces the NumPy operations of one retrace, as torch's operations on the proxies' tensors."""

    inputs: Inputs

    def __init__(self) -> None:
        self.has_ended = False
        #: While this is not zero, code is running on real arrays, and must be given no proxy.
        self.native = 0
        #: The memory of each change in place so far.
        self.written: list[Allocation] = []
        #: The blocks that compute with more than single elements.
        self.vectorized: set[Block] = set()
        #: Whether a loop or branch has put an array in C order that was not.
        self.has_changed_layout = False
        #: Gives the truth of a scalar in rewritten code. The stage for that sets it.
        self.truth: Function = bool

    def attach(
        self, interceptor: Interceptor, engine: TracingEngine, numbers: TorchSymbolicTracer | None
    ) -> None:
        """Connect to the tracer of tensors, and to that of dynamic numbers if there is one."""
        self.graph, self.run, self.numbers = engine.tracer, engine.tracer.run, numbers
        self.pick, self._engine = interceptor.pick, engine
        self.constants, self.host_calls = Constants(self), HostCalls(self)
        self.mirrors = Mirrors(self.graph)

    def end(self) -> None:
        """Let go of the trace. A proxy that outlives it acts as its value."""
        vars(self).clear()
        self.has_ended = True

    @property
    def is_active(self) -> bool:
        """Whether it is tracing. If not, as in a loop that runs plain, NumPy does all the work."""
        return not self.has_ended and self.run.active

    @property
    def block(self) -> Block:
        return self.graph.open[-1]

    def new(self, value: object, memory: Allocation, **fields: Any) -> Any:
        """Return a new proxy. `fields` are those of `SymbolicArray`."""
        home = None if memory.is_input and not fields.get("is_view") else self.block
        return proxy_for(SymbolicArray(self, value, memory, home, **fields))

    def tensor_of(self, array: SymbolicArray) -> Tensor:
        """Return the tensor of an array. If that has been a constant, it is traced from now on."""
        if array.tensor is None:
            self.constants.promote(array)
        assert array.tensor is not None
        return array.tensor

    def escape(self, failure: Failure) -> NoReturn:
        """Give up on what is running: make a host call of a function around it, or else fail."""
        if self.has_ended:
            raise TypeError(f"An array from a trace has been kept, and {failure.cause}.")
        self.host_calls.escape(failure)

    # Calls

    @unwatched
    def call(self, fn: Function, /, *args: Any, **kwargs: Any) -> Any:
        """Trace a call of a ufunc, of one of NumPy's functions, or of an operator or a method."""
        if not self.is_active or fn in functions.ABOUT_TYPES:
            return fn(*real(args), **real(kwargs))
        given = list(leaves((args, kwargs)))
        proxies = [x for x in given if has_type(x, NumpyProxy)]
        if self.native and not proxies:
            return fn(*args, **kwargs)
        self.host_calls.check()
        is_traced = any((x := array_of(p)) is None or x.memory.is_traced for p in proxies)
        has_numbers = any(symbol_of(x) or isinstance(x, integers.ArrayProxy) for x in given)
        if has_numbers and not is_traced:
            result = self._on_numbers(fn, args, kwargs)
            if result is not NotImplemented:
                return result
        targets = [array_of(x) for x in functions.outputs(fn, args, kwargs)]
        is_constant = not (is_traced or has_numbers or Constants.is_large(fn, args, kwargs))
        # A change to an array around this block would happen once, and not per iteration.
        if is_constant and all(x is None or x.memory.home is self.block for x in targets):
            self.written += [x.memory for x in targets if x]
            return self.constants.call(fn, args, kwargs)
        for target in filter(None, targets):
            self._writable(target)
        is_vector = any(x.value.size > 1 for x in map(array_of, proxies) if x)
        if is_vector and fn not in (operator.getitem, operator.setitem):
            self.vectorized.update(self.graph.open)
        result = self._trace(fn, args, kwargs, may_specialize=not (is_traced or targets))
        if self.has_changed_layout and functions.may_copy_by_layout(fn, args, kwargs):
            for array in filter(None, map(array_of, (*proxies, result))):
                array.memory.depends_on_layout = True
        return result

    def _on_numbers(self, fn: Function, args: Args, kwargs: Kwargs) -> object:
        """Have the prologue do a call on dynamic numbers or shapes, or return `NotImplemented`."""
        numbers = self.numbers
        if numbers is None or any(map(is_data_dependent, leaves(args))):
            return NotImplemented
        is_scalar = type(fn) is np.ufunc or fn in (np.float64, np.int64)
        if is_scalar and not kwargs and all(map(is_number, args)):
            return numbers.apply(fn, *args)
        is_shape = any(type(x) is integers.Integers for x in leaves(args))
        is_shape = is_shape or (bool(args) and has_type(args[0], (tuple, list)))
        if not is_shape or (fn in functions.UNDISPATCHED and not self.is_called_by_library()):
            return NotImplemented
        args, kwargs = map_leaves(lambda x: real(x) if array_of(x) else x, (args, kwargs))
        return integers.compute(numbers, lowering.ufuncs.OPERATORS.get(fn, fn), args, kwargs)

    def is_called_by_library(self) -> bool:
        return is_trusted(self.run.caller())

    def _trace(self, fn: Function, args: Args, kwargs: Kwargs, *, may_specialize: bool) -> object:
        """Lower a call if a rule can, or else trace through it, or else make it a host call."""
        if not (functions.is_pure(fn) or is_own(fn)):
            self.escape(Failure(f"it calls {functions.full_name(fn)}, which is not traced"))
        try:
            need(np.geterr()["under"] == "ignore")  # A graph checks for all other errors.
            return lowering.lower(
                fn, *map_leaves(functools.partial(_converted, fn), (args, kwargs))
            )
        except Exception as error:  # If it is not the rule's fault, NumPy raises it below.
            interrupts.reraise(error)
            logger.debug("%s is not lowered (%s)", functions.full_name(fn), summary(error))
        if (body := functions.python_form(fn)) is not None:
            return self.host_calls.attempt(fn, body, args, kwargs)
        if may_specialize and not any(map(is_data_dependent, leaves((args, kwargs)))):
            return self.constants.call(fn, args, kwargs)
        return self.host_calls.of_numpy(fn, args, kwargs)

    # For the rules

    def result(self, tensor: Tensor, expected: Any, given: Sequence[object], **fields: Any) -> Any:
        """Return a proxy for a rule's `tensor`, in all respects like NumPy's result, `expected`.

        So no rule has to mind the dtype, the layout, or whether NumPy gives a view or a scalar.
        `given` are the operands.
        """
        arrays = [(x, array) for x in given if (array := array_of(x))]
        with self.paused():
            if tuple(tensor.shape) != np.shape(expected):
                raise Unsupported
        if (same := next((x for x, array in arrays if array.value is expected), None)) is not None:
            return same
        parent = next((array for _, array in arrays if is_view(expected, array.value)), None)
        if any(type(x) is np.ndarray and (x is expected or is_view(expected, x)) for x in given):
            raise Unsupported
        is_aliased = any(self._shares(tensor, array) for _, array in arrays)
        if not isinstance(expected, (np.ndarray, np.generic)):  # An object from an array of them.
            need({*map(type, operands.labels_of(given[0]))} == {str})
            expected = np.str_(expected)
        if not dtypes.is_numeric(expected.dtype):
            fields["labels"] = operands.labels_of(given[0])
        elif tensor.dtype != (dtype := dtypes.to_torch(expected.dtype)):
            tensor, is_aliased = tensor.to(dtype), False
        if parent is not None:
            if not (is_aliased or fields.get("mirror")):
                raise Unsupported
            parent.memory.has_views = True
            fields = {"mirror": parent.mirror} | fields
            fields["is_detached"] = parent.is_detached or fields.get("is_detached", False)
            return self.new(expected, parent.memory, tensor=tensor, is_view=True, **fields)
        tensor = operands.laid_out(tensor.clone() if is_aliased else tensor, expected)
        self.graph.tolerate(tensor)
        return self.over(tensor, expected, fields.get("labels"))

    def over(self, tensor: Tensor, like: Any, labels: Array | None = None) -> Any:
        """Return a proxy for a tensor that owns its memory, with the class and dtype of `like`."""
        with self.paused():
            data = tensor.numpy()
        if labels is not None:
            value = labels[data, ...]
        else:
            value = data.view(like.dtype.newbyteorder("="))
            value.flags.writeable = like.flags.writeable or type(like) is not np.ndarray
        memory = Allocation(is_traced=True)
        if labels is not None:
            memory.unwritable = Failure(f"it writes to an array of {value.dtype}")
        value = value if type(like) is np.ndarray else type(like)(value[()])
        return self.new(
            value,
            memory,
            tensor=tensor,
            labels=labels,
            owns_data=like.base is None and not self.run.is_speculative,
        )

    def _shares(self, tensor: Tensor, array: SymbolicArray) -> bool:
        if array.tensor is None or tensor is array.tensor:
            return tensor is array.tensor
        ours, theirs = self.graph.values.get(tensor), self.graph.values.get(array.tensor)
        return ours is not None and theirs is not None and ours.base is theirs.base

    def is_selection(self, x: object) -> bool:
        """Return whether a mask has selected `x`, and the graph does not know its size."""
        array = array_of(x)
        return (
            array is not None
            and array.tensor is not None
            and array.tensor in self.graph.masks.selections
        )

    def take_over(self, target: Any, result: Any) -> bool:
        """Let a selection without views stand for `result`, since a copy would need its size."""
        array, new = target._xp, result._xp
        if array.memory.has_views or array.home is not self.block:
            return False
        if not (self.is_selection(target) and self.is_selection(result)):
            return False
        if (new.value.dtype, new.value.shape) != (array.value.dtype, array.value.shape):
            return False
        array.value, array.tensor = new.value, new.tensor
        self.written.append(array.memory)
        return True

    def reshape_in_place(self, proxy: Any, shape: object) -> bool:
        """Trace ``proxy.shape = shape`` if the array is new in this block. Return whether it is."""
        array = proxy._xp
        if not self.is_active:
            array.value.shape = real(shape)
            return True
        if array.home is not self.block or self.run.state.fact_of(proxy):
            return False
        # The views of a constant would be made again from the new shape.
        has_views = array.memory.has_views and not array.memory.is_traced
        view = array_of(self.call(methods.reshape, proxy, shape))
        if has_views or view is None or view.memory is not array.memory:
            return False
        array.value, array.tensor, array.made = view.value, view.tensor, ()
        return True

    @property
    def reads_stay(self) -> bool:
        """Whether a number that Python reads from an array stays in the graph."""
        return self.numbers is not None and self.numbers.dynamic_reads

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Run NumPy or torch inside, on the data of the traced call, without tracing that."""
        self.native += 1
        try:
            with self.run.pause(), compat.without_modes():
                yield
        finally:
            self.native -= 1

    def require(self, ok: Tensor) -> None:
        """Leave the call to the plain function unless the 0-d `ok` is true."""
        with self.paused():
            is_false = not self.run.speculations and not ok
        if is_false:
            raise Unsupported
        self._engine.expect(ok)

    def require_true_layout(self, array: SymbolicArray) -> None:
        """Escape if an array may lie otherwise in memory than in the plain call, as carries do."""
        is_unknown = self.is_active and (self.run.is_speculative or self.has_changed_layout)
        if is_unknown and array.value.ndim > 1:
            self.escape(Failure("it depends on the order of an array in memory"))

    @contextmanager
    def writing(self, target: object) -> Iterator[Tensor]:
        """Yield the tensor of an array that is about to be changed in place."""
        array = array_of(target)
        if array is None:
            cause = "it writes traced values to an array that is not traced"
            self.escape(Failure(cause, "Pass that array in, or make it with NumPy's functions."))
        tensor = self._writable(array)
        self.written.append(array.memory)
        yield tensor
        self.mirrors.update(tensor)

    def _writable(self, array: SymbolicArray) -> Tensor:
        if (failure := array.memory.unwritable) is not None:
            if failure.hint is Hint.OTHER_CALL:  # The next call gets a copy to change.
                self.run.stop(failure)
            self.escape(failure)
        if type(array.value) is not np.ndarray or not array.value.flags.writeable:
            self.escape(Failure("it writes to an array that is read-only"))
        return self.tensor_of(array)

    # Python's view of the data

    @unwatched
    def read(self, array: SymbolicArray, name: str) -> Any:
        """Trace a method such as ``__bool__`` or ``item``, which gives Python a number."""
        value = array.value
        if not (array.memory.is_traced and self.is_active):
            return getattr(value, name)()
        self.host_calls.check()
        # NumPy raises for the wrong type or size. Zeros leave the data out of that.
        blank = np.zeros(np.minimum(value.shape, 2).astype(int), value.dtype)
        _READS[name](blank if type(value) is np.ndarray else blank[()])
        if array.labels is not None or (value.dtype == np.uint64 and name != "__bool__"):
            self.escape(Failure(f"it reads an element of an array of {value.dtype} in Python"))
        tensor = self.tensor_of(array)
        if value.ndim:
            tuple(map(operator.index, tensor.shape))  # The size has to stay 1.
        if value.dtype.kind == "u":
            tensor = dtypes.cast(tensor, value.dtype, np.dtype(np.int64))
        return _READS[name](tensor)

    def read_number(self, x: Tensor) -> Any:
        """Return the number in a 0-d tensor, for a use that the caller's bytecode does not show."""
        if not self.reads_stay:
            self.run.stop(
                Failure("it computes in Python with the value of an array", hint=Hint.READS_DATA)
            )
        return x.item()


_READS: dict[str, Function] = {
    **{f"__{kind.__name__}__": kind for kind in (bool, int, float, complex)},
    "__index__": operator.index,
    "item": operator.methodcaller("item"),
}


def is_own(fn: Function) -> bool:
    """Return whether `fn` stands for an operator or a method of a proxy."""
    return getattr(fn, "__module__", None) in ("_operator", methods.__name__)


def _converted(fn: Function, leaf: Any) -> object:
    """Return an array for a list of numbers, and for a table if `fn` only converts it."""
    is_wanted = has_type(leaf, tables.ArrayLike) and (
        fn in functions.CONVERTING or leaf.__class__ is list
    )
    return tables.converted(leaf) if is_wanted else leaf
