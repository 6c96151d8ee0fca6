"""Runs each primitive on the data of the traced call, and adds it to the graph as one node.

NumPy's own result says all that the node needs to know: its dtype and its order in memory, and
whether it is a scalar, a view or a new array.
"""

import math
import operator
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import numpy as np

from xpcompile._core.ir.blocks import Node, values_in
from xpcompile._core.trace.cost import PRODUCTS_PER_UNIT, broadcast_size
from xpcompile._core.util.aliases import Args, Function, Kwargs
from xpcompile._core.util.arrays import is_finite
from xpcompile._core.util.errors import Failure
from xpcompile._core.util.warning_filters import warning_filter
from xpcompile._ext.numpy import corners, dtypes, functions, nodes, primitives
from xpcompile._ext.numpy.errstate import ignored_errors
from xpcompile._ext.numpy.nodes import Operation
from xpcompile._ext.numpy.operands import Unsupported, need, normalised, operand
from xpcompile._ext.numpy.symbolic import (
    Allocation,
    ViewCall,
    array_of,
    is_view,
    leaves,
    real,
)

if TYPE_CHECKING:
    from xpcompile._ext.numpy.tracer import NumpyTracer

#: The seconds that the `Meter` is charged for tracing one operation.
_PRICE_OF_OPERATION = 2e-4
#: Two traces have to agree, and so have no uninitialised memory.
INITIALISED: dict[Function, Function] = {np.empty: np.zeros, np.empty_like: np.zeros_like}
_PRODUCTS = (np.dot, np.inner, np.matmul, operator.matmul)
#: These may take as long as a factorisation does.
_SUPERLINEAR = (np.einsum, *functions.named("cholesky det inv slogdet solve", np.linalg))
#: These take one pass over their data at most.
_COPYING = primitives.MOVING | {operator.getitem, *nodes.WRITERS, np.imag, np.pad, np.real}
_CHOOSING = (*primitives.MOVING, np.argmax, np.argmin, np.where)


class Recorder:
    """Adds the nodes of one trace."""

    def __init__(self, tracer: "NumpyTracer") -> None:
        self._tracer, self._graph = tracer, tracer.graph

    def record(self, fn: Function, args: Args, kwargs: Kwargs, instead: Args | None = None) -> Any:
        """Trace a call of a primitive, and return its result with proxies in it.

        NumPy runs on the arguments `instead`, if given. Raises `Unsupported`, or what NumPy does.
        """
        tracer = self._tracer
        roles, name = primitives.roles_of(fn, len(args)), primitives.dotted_name(fn)
        if roles is None or name is None:
            raise Unsupported
        args = tuple(map(normalised, args, roles))
        kwargs = {key: normalised(x, primitives.role_of_keyword(key)) for key, x in kwargs.items()}
        given = [x for x in leaves((args, kwargs)) if isinstance(x, (np.ndarray, np.generic))]
        is_moved = fn in primitives.MOVING and bool(args) and args[0] is next(iter(given), None)
        need(all(dtypes.is_numeric(x.dtype) for x in given[is_moved:]))
        if (result := tracer.selections.elementwise(fn, args, kwargs)) is not NotImplemented:
            return result
        work = _work(fn, args, roles, given)
        tracer.run.attempt(self._admit, fn, work)
        is_writer = fn in nodes.WRITERS
        writes = [tracer.writable(args[0])] if is_writer else []
        expected, is_made_up = self._evaluate(fn, instead or args, kwargs, work)
        for x in given:
            if real(x) is expected and array_of(x):
                return x
        call = ViewCall(fn, args, kwargs)
        items = [] if is_writer else list(expected) if isinstance(expected, tuple) else [expected]
        proxies = [self._proxy(y, call, given, is_single=y is expected) for y in items]
        for x in (args[0],) if is_writer else proxies:
            x._xpc.memory.is_made_up = is_made_up
        op = Operation(name, ignored_errors(), self._keeps_kernel(fn, given))
        node = self._node(op, call, roles, proxies)
        node.writes = writes
        self._note_hazards(fn, node, given, proxies)
        if isinstance(expected, tuple):
            return getattr(type(expected), "_make", tuple)(proxies)
        node.result = node.result[0] if proxies else None
        return next(iter(proxies), None)

    def evaluate(self, fn: Function, args: Args, kwargs: Kwargs) -> Any:
        """Return what NumPy gives for a call on the data of the proxies, or on a corner of it."""
        return self._evaluate(fn, args, kwargs, 0)[0]

    def _evaluate(self, fn: Function, args: Args, kwargs: Kwargs, work: int) -> tuple[Any, bool]:
        """Return the result of `evaluate`, and whether its values are made up.

        `work` is an estimate in elementwise operations, if there may be more of those than data.
        """
        tracer, run = self._tracer, np.zeros if fn is np.ndarray else INITIALISED.get(fn, fn)
        is_made_up = tracer.has_made_up((args, kwargs))
        args, kwargs = real((args, kwargs))
        size = max((x.size for x in leaves((args, kwargs)) if type(x) is np.ndarray), default=0)
        # Once values are made up, only their corners are worth anything, and no warning is.
        is_cut = tracer.may_cut and (is_made_up or max(work, size) >= corners.LARGE)
        silence = warning_filter(lambda text: True) if is_cut else nullcontext()
        with tracer.paused(), silence, np.errstate(all="ignore"):  # The graph checks for those.
            if is_cut and (result := corners.evaluate(run, args, kwargs)) is not NotImplemented:
                tracer.run.notes.is_cut_short = True
                return result, True
            if size >= corners.LARGE and fn not in _COPYING:
                tracer.require_time_of_call()
            return run(*args, **kwargs), is_made_up

    def _admit(self, fn: Function, work: int) -> None:
        """Charge for an operation, and fail if it is too large for a branch that is not taken."""
        self._tracer.run.state.meter.charge(_PRICE_OF_OPERATION)
        self._graph.cost.admit(functions.full_name(fn), work, fn in _SUPERLINEAR)

    def _proxy(self, value: Any, call: ViewCall, given: list[Any], *, is_single: bool) -> Any:
        """Return a proxy for one of NumPy's results, which has no value in the graph yet."""
        tracer, labels = self._tracer, None
        if given and not dtypes.is_numeric(given[0].dtype):
            source = array_of(given[0])
            labels = source.labels if source else None
            labels = real(given[0]).flatten() if labels is None else labels
            if not isinstance(value, (np.ndarray, np.generic)):  # An object from an array of them.
                need({*map(type, labels)} == {str})
                value = np.str_(value)
            need(type(value) is not np.ndarray or value.dtype == given[0].dtype)
        else:
            need(type(value) is np.ndarray or isinstance(value, np.generic))
            need(dtypes.is_numeric(value.dtype))
        parent = next((x for x in given if real(x) is value or is_view(value, real(x))), None)
        if parent is None or type(value) is not np.ndarray:
            memory = Allocation(is_traced=True)
            if labels is not None:
                memory.unwritable = Failure(f"it writes to an array of {value.dtype}")
            owns_data = value.base is None and not tracer.run.is_speculative
            return tracer.new(value, memory, labels=labels, owns_data=owns_data)
        need(array_of(parent) and is_single and any(parent is x for x in call.args[:2]))
        self._graph.value_of(parent)  # If it has been a constant, it is traced from now on.
        parent._xpc.has_views = True
        return tracer.new(value, parent._xpc.memory, view=call, labels=parent._xpc.labels)

    def _node(self, op: Operation, call: ViewCall, roles: str, results: list[Any]) -> Node:
        graph = self._graph
        args = tuple(map(operand, call.args, roles))
        kwargs = {
            key: operand(x, primitives.role_of_keyword(key)) for key, x in call.kwargs.items()
        }
        node: Node | None = graph.run.attempt(graph.append, op, ())
        assert node is not None
        node.args, node.kwargs, node.result = args, kwargs, list(map(graph.define, results))
        if results and results[0]._xpc.view is not None:
            node.result[0].base, node.result[0].view = next(values_in(args)).base, node
        return node

    def _keeps_kernel(self, fn: Function, given: list[Any]) -> bool:
        """Give one of SciPy's ufuncs a path of its own for operands that are not finite."""
        run = self._tracer.run
        if type(fn) is not np.ufunc or primitives.is_numpys(fn) or not run.has_data:
            return False
        if all(is_finite(np.asarray(real(x))) for x in given):
            return False
        run.note_path("not finite")
        return True

    def _note_hazards(self, fn: Function, node: Node, given: list[Any], results: list[Any]) -> None:
        if (hazards := self._tracer.hazards) is None:
            return
        # An index or a cast may be out of range, and integers may overflow or divide by zero.
        is_cast = fn in primitives.CONVERSIONS and any(x.dtype.kind == "f" for x in given)
        has_integers = any(x.dtype.kind in "iu" for x in results) and (
            is_cast or fn not in _CHOOSING
        )
        has_index = fn in (nodes.get_item, nodes.window) and any(
            x.spec for x in values_in(node.args[1:])
        )
        is_total = primitives.is_total(fn) and not (has_integers or has_index)
        hazards.on_operation(is_total=is_total, is_large=any(x.ndim for x in given))


def _work(fn: Function, args: Args, roles: str, given: list[Any]) -> int:
    """Estimate the work of a call, in elementwise operations."""
    shapes = [np.shape(real(x)) for x in given]
    work: int = max(map(math.prod, shapes), default=1)
    if primitives.is_elementwise(fn):
        return broadcast_size(shapes)
    if fn in _PRODUCTS and len(shapes) == 2 and all(shapes):
        inner = max(shapes[0][-1], 1)
        results = math.prod(shapes[0]) * math.prod(shapes[1]) // inner**2
        return results * (1 + inner // PRODUCTS_PER_UNIT)
    if fn is nodes.get_item:  # Without an array in the index, it is a view.
        return (
            broadcast_size(shapes[1:]) * math.prod(shapes[0][len(shapes) - 1 :]) * any(shapes[1:])
        )
    if fn in _SUPERLINEAR:
        return work * max((size for shape in shapes for size in shape), default=1)
    if fn not in primitives.MOVING or fn is np.repeat:
        sizes = leaves([x for x, role in zip(args, roles, strict=True) if role == primitives.SIZE])
        work *= math.prod(max(abs(real(x) or 1), 1) for x in sizes)
    return work
