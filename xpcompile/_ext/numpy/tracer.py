"""Decides how each of NumPy's operations gets into the graph. `NumpyTracer.call` gets them all."""

import functools
import logging
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from xpcompile._core.function.numbers import is_number
from xpcompile._core.ir import primitives as markers
from xpcompile._core.ir.blocks import Block
from xpcompile._core.util import bytecode, interrupts
from xpcompile._core.util.aliases import Args, Function, Kwargs
from xpcompile._core.util.arrays import has_type
from xpcompile._core.util.errors import Failure, Hint, summary
from xpcompile._core.util.hooks import unwatched
from xpcompile._core.util.ownership import is_trusted
from xpcompile._ext.dynamic import integers, nodes
from xpcompile._ext.dynamic.arithmetic import MAX_INTEGER
from xpcompile._ext.dynamic.proxies import is_data_dependent, symbol_of
from xpcompile._ext.dynamic.sizes import GraphSymbolicTracer
from xpcompile._ext.loops.hazards import Hazards
from xpcompile._ext.numpy import decompositions, functions, methods, primitives, tables
from xpcompile._ext.numpy.constants import Constants
from xpcompile._ext.numpy.graph import ArrayGraph
from xpcompile._ext.numpy.host_calls import HostCalls
from xpcompile._ext.numpy.inputs import Inputs
from xpcompile._ext.numpy.operands import need
from xpcompile._ext.numpy.proxies import proxy_for
from xpcompile._ext.numpy.recorder import Recorder
from xpcompile._ext.numpy.runtime import sparse
from xpcompile._ext.numpy.selections import Selections, selection_of
from xpcompile._ext.numpy.symbolic import (
    Allocation,
    NumpyProxy,
    SymbolicArray,
    array_of,
    leaves,
    map_leaves,
    real,
)

logger = logging.getLogger("xpcompile")
#: NumPy's operators reuse a temporary array of this size or more.
_REUSED_BYTES = 2**18


class NumpyTracer:
    """Traces the NumPy operations of one retrace, which its proxies hand to it.

    If it `may_cut`, large operations run only on `corners` of their operands. If it
    `may_rewrite`, another retrace can rewrite a library's loop that this one fails on.
    """

    inputs: Inputs

    def __init__(self, *, may_cut: bool, may_rewrite: bool) -> None:
        self.has_ended, self.may_cut, self.may_rewrite = False, may_cut, may_rewrite
        #: While this is not zero, code is running on real arrays, and must be given no proxy.
        self.native = 0
        #: The memory of each change in place so far.
        self.written: list[Allocation] = []
        #: The blocks that compute with more than single elements.
        self.vectorized: set[Block] = set()
        #: Whether a loop or branch has put an array in C order that was not.
        self.has_changed_layout = False
        #: The stage for rewritten code sets these. `truth` gives that of a scalar in such code.
        self.truth: Function = bool
        self.hazards: Hazards | None = None

    def attach(self, graph: ArrayGraph, numbers: GraphSymbolicTracer | None) -> None:
        """Connect to the graph, and to the tracer of dynamic numbers if there is one."""
        self.graph, self.run, self.numbers, graph.tracer = graph, graph.run, numbers, self
        self.constants, self.host_calls = Constants(self), HostCalls(self)
        self.recorder, self.selections = Recorder(self), Selections(self)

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

    def new(self, value: object, memory: Allocation | None = None, **fields: Any) -> Any:
        """Return a new proxy. `fields` are those of `SymbolicArray`.

        Without `memory`, it is a new traced array, which may come from any work so far.
        """
        memory = memory or Allocation(is_traced=True, is_made_up=self.run.notes.is_cut_short)
        home = None if memory.is_input and not fields.get("view") else self.block
        return proxy_for(SymbolicArray(self, value, memory, home, **fields))

    @unwatched
    def shape_of(self, proxy: Any) -> tuple[Any, ...]:
        """Return the shape of a traced array, with a proxy for each size that may be dynamic."""
        if selection_of(proxy):
            frame = self.run.caller()
            if bytecode.compares_with_empty_tuple(frame.f_code, frame.f_lasti):
                return real(proxy).shape  # type: ignore[no-any-return]
            self.run.attempt(self.graph.value_of, proxy)
        if self.numbers is None:
            return real(proxy).shape  # type: ignore[no-any-return]
        shape: Any = self.run.attempt(self.numbers.shape_of, proxy)
        self.numbers.note_set_of_shapes(self.run.caller(), shape)
        return tuple(shape)

    def escape(self, failure: Failure) -> NoReturn:
        """Give up on what is running: make a host call of a function around it, or else fail."""
        if self.has_ended:
            raise TypeError(f"An array from a trace has been kept, and {failure.cause}.")
        self.host_calls.escape(failure)

    # Large data

    def has_made_up(self, values: object) -> bool:
        """Return whether any of some nested arguments comes from work that has been cut short."""
        return self.run.notes.is_cut_short and any(
            array.memory.is_made_up if (array := array_of(x)) else is_data_dependent(x)
            for x in leaves(values)
        )

    def require_true(self, values: object) -> None:
        """Stop unless arguments have their true values, since more than a truth depends on them."""
        if self.may_cut and self.has_made_up(values):
            self.run.stop(Failure("it needs the true values of a large array"))

    def require_time_of_call(self) -> None:
        """Stop unless there is time to repeat the whole call, as what comes next may amount to."""
        if self.may_cut:  # Otherwise that has been paid in advance.
            meter = self.run.state.meter
            self.run.attempt(meter.require, meter.plain_seconds())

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
            self._require_writable(target)
        is_vector = any(x.value.size > 1 for x in map(array_of, proxies) if x)
        if is_vector and fn not in (operator.getitem, operator.setitem):
            self.vectorized.update(self.graph.open)
        result = self._trace(fn, args, kwargs, may_specialize=not (is_traced or targets))
        if fn in primitives.OPERATORS and fn is not operator.matmul:
            self._require_certain_order(args, result)
        if self.has_changed_layout and functions.may_copy_by_layout(fn, args, kwargs):
            for array in filter(None, map(array_of, (*proxies, result))):
                array.memory.depends_on_layout = True
        return result

    def _require_certain_order(self, operands: Args, result: Any) -> None:
        """Escape if an operator's result may lie otherwise in memory in the plain call.

        There NumPy writes it over a large operand that nothing else refers to, as the product in
        ``2 * a + b``. It then has the order of that operand. A proxy cannot tell if that is so.
        """
        if (made := array_of(result)) is None or made.value.ndim < 2:
            return
        for array in filter(None, map(array_of, operands)):
            x, y = array.value, made.value
            may_be_reused = array.view is None and not array.memory.is_input
            if may_be_reused and (x.shape, x.dtype) == (y.shape, y.dtype):
                steps = zip(x.shape, x.strides, y.strides, strict=True)
                is_other_order = any(size > 1 and a != b for size, a, b in steps)
                if is_other_order and result.size * y.itemsize >= _REUSED_BYTES:
                    cause = "it combines large arrays that have different orders in memory"
                    self.escape(Failure(cause, "Use a ufunc such as np.add for that operator."))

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
        return integers.compute(numbers, primitives.OPERATORS.get(fn, fn), args, kwargs)

    def is_called_by_library(self) -> bool:
        return is_trusted(self.run.caller())

    def _trace(self, fn: Function, args: Args, kwargs: Kwargs, *, may_specialize: bool) -> object:
        """Trace a call as primitives, or else trace through it, or else make it a host call."""
        if not (functions.is_pure(fn) or is_own(fn)):
            self.escape(Failure(f"it calls {functions.full_name(fn)}, which is not traced"))
        try:
            need(np.geterr()["under"] == "ignore")  # A graph checks for all other errors.
            return decompositions.trace(
                fn, *map_leaves(functools.partial(_converted, fn), (args, kwargs))
            )
        except Exception as error:  # If it is NumPy's own, that raises it again below.
            interrupts.reraise(error)
            logger.debug("%s is no node (%s)", functions.full_name(fn), summary(error))
        if (body := functions.python_form(fn)) is not None:
            return self.host_calls.attempt(fn, body, args, kwargs)
        if may_specialize and not any(map(is_data_dependent, leaves((args, kwargs)))):
            return self.constants.call(fn, args, kwargs)
        return self.host_calls.of_numpy(fn, args, kwargs)

    # For the decompositions

    def reshape_in_place(self, proxy: Any, shape: object) -> bool:
        """Trace ``proxy.shape = shape`` if the array is new in this block. Return whether it is."""
        array = proxy._xpc
        if not self.is_active:
            array.value.shape = real(shape)
            return True
        if array.home is not self.block or self.run.state.fact_of(proxy):
            return False
        has_views = array.has_views  # They would be made again from the new shape.
        view = array_of(self.call(methods.reshape, proxy, shape))
        if has_views or view is None or view.memory is not array.memory:
            return False
        if view.view is not None:  # It becomes a view of what it has been.
            before = proxy_for(replace(array))
            array.view = view.view._replace(args=(before, *view.view.args[1:]))
        array.value, array.node, array.selection, array.made = view.value, view.node, None, ()
        return True

    @property
    def reads_stay(self) -> bool:
        """Whether a number that Python reads from an array stays in the graph."""
        return self.numbers is not None and self.numbers.dynamic_reads

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Run NumPy inside, on the data of the traced call, without tracing that."""
        self.native += 1
        try:
            with self.run.pause():
                yield
        finally:
            self.native -= 1

    def expect(self, ok: Any) -> None:
        """Leave the call to the plain function unless the boolean scalar `ok` is true."""
        need(not self.run.has_data or real(ok))
        self.graph.append(markers.expect, (ok,))

    def require_true_layout(self, array: SymbolicArray) -> None:
        """Escape if an array may lie otherwise in memory than in the plain call, as carries do."""
        is_unknown = self.is_active and (self.run.is_speculative or self.has_changed_layout)
        if is_unknown and array.value.ndim > 1:
            self.escape(Failure("it depends on the order of an array in memory"))

    def writable(self, target: object, *, is_in_graph: bool = True) -> Any:
        """Note that an array is about to be changed in place, and return its value in the graph."""
        array = array_of(target)
        if array is None:
            cause = "it writes traced values to an array that is not traced"
            self.escape(Failure(cause, "Pass that array in, or make it with NumPy's functions."))
        self._require_writable(array)
        self.written.append(array.memory)
        return self.run.attempt(self.graph.writable, target) if is_in_graph else None

    def _require_writable(self, array: SymbolicArray) -> None:
        if (failure := array.memory.unwritable) is not None:
            if failure.hint is Hint.OTHER_CALL:  # The next call gets a copy to change.
                self.run.stop(failure)
            self.escape(failure)
        if type(array.value) is not np.ndarray or not array.value.flags.writeable:
            self.escape(Failure("it writes to an array that is read-only"))

    # Python's view of the data

    @unwatched
    def read(self, proxy: Any, name: str) -> Any:
        """Trace a method such as ``__bool__`` or ``item``, which gives Python a number."""
        array, value = proxy._xpc, proxy._xpc.value
        if not (array.memory.is_traced and self.is_active):
            return getattr(value, name)()
        self.host_calls.check()
        # NumPy raises for the wrong type or size. Zeros leave the data out of that.
        blank = np.zeros(np.minimum(value.shape, 2).astype(int), value.dtype)
        _READS[name](blank if type(value) is np.ndarray else blank[()])
        if array.labels is not None or (value.dtype == np.uint64 and name != "__bool__"):
            self.escape(Failure(f"it reads an element of an array of {value.dtype} in Python"))
        tuple(map(operator.index, proxy.shape))  # The size has to stay 1.
        if value.dtype.kind == "u" and name != "__bool__":
            proxy = self.call(np.asarray, proxy, np.int64)
        number = _READS[name](value)
        is_exact = type(number) is float or (type(number) is int and abs(number) < MAX_INTEGER)
        if name == "item" and is_exact and self.numbers is not None and self.reads_stay:
            holder = self.run.attempt(self.graph.compute, nodes.read_number, proxy)
            return self.numbers.from_data(number, holder)
        reads = len(self.run.notes.path)
        self.graph.reads.convert(proxy, number, is_index=name == "__index__")
        if type(number) is not bool and len(self.run.notes.path) > reads:
            self.require_true(proxy)
        return number

    def read_number(self, x: Any) -> Any:
        """Return the number in a scalar, for a use that the caller's bytecode does not show."""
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
    return getattr(fn, "__module__", None) in ("_operator", methods.__name__, sparse.__name__)


def _converted(fn: Function, leaf: Any) -> object:
    """Return an array for a list of numbers, and for a table if `fn` only converts it."""
    is_wanted = has_type(leaf, tables.ArrayLike) and (
        fn in functions.CONVERTING or leaf.__class__ is list
    )
    return tables.converted(leaf) if is_wanted else leaf
