"""Turns whatever NumPy takes for an array, a size or an option into the operand of a node.

That has two steps. `normalised` checks that a node can have an argument, and leaves its proxies in
it, so that NumPy can compute with it. `operand` then puts values of the graph in their place.
"""

import contextvars
import enum
import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from xpcompile._core.ir.blocks import Value
from xpcompile._core.util.aliases import DType, Function
from xpcompile._core.util.arrays import has_type
from xpcompile._core.util.cleanup import Cleanup
from xpcompile._ext.dynamic.arithmetic import MAX_INTEGER
from xpcompile._ext.dynamic.integers import MAX_ITEMS, ArrayProxy
from xpcompile._ext.dynamic.proxies import is_data_dependent, symbol_of
from xpcompile._ext.numpy import dtypes, functions, nodes
from xpcompile._ext.numpy.nodes import Operation
from xpcompile._ext.numpy.primitives import DATA, INDEX, SIZE
from xpcompile._ext.numpy.specs import ArraySpec
from xpcompile._ext.numpy.symbolic import array_of, dtype_of, is_traced, ndim_of, real

if TYPE_CHECKING:
    from xpcompile._ext.numpy.tracer import NumpyTracer

_TRACER: contextvars.ContextVar["NumpyTracer"] = contextvars.ContextVar("tracer")
_NUMBERS = (bool, int, float, complex)
_OPTIONS = (*_NUMBERS, str, type(None), type(...))


class Unsupported(Exception):
    """Raised for a call that cannot become a node."""


@contextmanager
def tracing(tracer: "NumpyTracer") -> Iterator[None]:
    """Have the decompositions work for `tracer` inside the block."""
    with Cleanup(_TRACER.set, _TRACER.get(None)):
        _TRACER.set(tracer)
        yield


def current() -> "NumpyTracer":
    return _TRACER.get()


def call(fn: Function, /, *args: object, **kwargs: object) -> Any:
    """Trace one of NumPy's functions, whether or not there is a proxy among its arguments."""
    return current().call(fn, *args, **kwargs)


def record(fn: Function, /, *args: object, **kwargs: object) -> Any:
    """Trace a primitive as one node, although it may have a decomposition."""
    return current().recorder.record(fn, args, kwargs)


def need(is_covered: object) -> None:
    """Raise `Unsupported` unless this case is covered."""
    if not is_covered:
        raise Unsupported


def promoted(*operands: Any) -> DType:
    """Return the common dtype of some operands, of which Python's numbers count as weak."""
    weak = int, float, complex
    return np.result_type(
        *(x.__class__() if x.__class__ in weak else dtype_of(x) for x in operands)
    )


# Sizes and axes


def integer(x: Any) -> Any:
    """Return an integer, or a proxy for one that is dynamic."""
    if is_traced(x):
        need(x.dtype.kind in "iu" and not x.ndim)
        return call(np.int64, x).item() if current().reads_stay else operator.index(x)
    if symbol_of(x) is not None:
        need(isinstance(x, (int, np.integer)))
        return x._xpc.symbolic.apply(int, x)
    return integer(x[()]) if isinstance(x, ArrayProxy) else operator.index(x)


def axis_in(axis: Any, ndim: int) -> int:
    """Return an axis counted from the start."""
    axis = operator.index(axis)
    need(-ndim <= axis < ndim)
    return int(axis % ndim)


def axes_in(axis: Any, ndim: int) -> Sequence[int]:
    """Return one axis, several or all, counted from the start."""
    if axis is None:
        return range(ndim)
    axes = [axis_in(x, ndim) for x in (axis if has_type(axis, (tuple, list)) else (axis,))]
    need(len(set(axes)) == len(axes))
    return axes


# Arguments


def normalised(x: Any, role: str) -> Any:
    """Return an argument in the form that a node takes for its role. Raises `Unsupported`."""
    if x is None or role == INDEX:  # `Index` has seen to its items.
        return x
    if role == SIZE:
        return tuple(map(integer, x)) if ndim_of(x) else integer(x)
    return _data(x) if role == DATA else _static(x)


def _data(x: Any) -> Any:
    kind = type(x)
    if issubclass(kind, (tuple, list, range)):
        is_long = len(x) > MAX_ITEMS and all(type(y) in _NUMBERS for y in x)
        return _data(np.asarray(x)) if is_long else [_data(y) for y in x]
    if isinstance(x, ArrayProxy):
        return _data(list(x) if x.ndim else x[()])
    if number := symbol_of(x):
        is_exact = not isinstance(x, (int, np.integer)) or abs(int(number.value)) < MAX_INTEGER
        return (
            x
            if is_exact and number.symbolic is current().numbers
            else number.symbolic.specialize(number)
        )
    need(kind in (*_NUMBERS, np.ndarray) or issubclass(kind, np.generic) or array_of(x))
    return x


def _static(x: Any) -> Any:
    if has_type(x, (tuple, list)):
        return (list if type(x) is list else tuple)(map(_static, x))
    if number := symbol_of(x):
        return _static(number.symbolic.specialize(number))
    if isinstance(x, (np.ndarray, np.generic)):
        need(not is_traced(x) and x.dtype.kind in "biuf" and x.size <= MAX_ITEMS)
        return x.tolist()
    if isinstance(x, enum.Enum) and type(x).__module__.startswith("numpy"):  # A mode for `copy`.
        return x.value if type(x.value) is bool else None
    if isinstance(x, np.dtype):
        need(x.metadata is None and x.names is None)
    else:
        need(type(x) in _OPTIONS or x in (*_NUMBERS, np.ndarray) or functions.is_scalar_type(x))
    return x


def operand(x: Any, role: str) -> Any:
    """Return a `normalised` argument with values of the graph for its proxies and its arrays."""
    tracer = current()
    if type(x) in (tuple, list):
        return type(x)(operand(y, role) for y in x)
    if type(x) is slice:
        bounds = {name: operand(getattr(x, name), SIZE) for name in ("start", "stop", "step")}
        return bounds if Value in map(type, bounds.values()) else slice(*bounds.values())
    if symbol_of(x):
        assert tracer.numbers is not None
        is_size = role == SIZE or (role == INDEX and not is_data_dependent(x))
        return tracer.numbers.size_in_graph(x) if is_size else _number(x)
    if is_traced(x):
        return tracer.graph.value_of(x)
    if not isinstance(x, (np.ndarray, np.generic)):
        return x
    if not dtypes.is_numeric((data := real(x)).dtype):
        data = np.arange(data.size).reshape(data.shape)
    return tracer.graph.constant(data) if data.ndim else data.copy()


def _number(x: Any) -> Value:
    """Return a dynamic number as a value that has its class."""
    tracer = current()
    assert tracer.numbers is not None
    parts: Any = (x.real, x.imag) if isinstance(x, complex) else (x,)
    values = [tracer.numbers.value_in_graph(part._xpc) for part in parts]
    op = Operation(f"{nodes.__name__}.number")
    return tracer.graph.operate(op, (x.__class__, *values), {}, ArraySpec.of(real(x)))
