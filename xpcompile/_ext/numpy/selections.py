"""Boolean masks, whose results have a size that depends on the data.

``x[mask]`` is kept as all of `x` together with the mask. Elementwise work, reductions and
``y[mask] = ...`` can be done on that, whatever the number of true entries. Anything else
materialises the selection. The graph is then specialized on that number, unless the prologue can
find it first.
"""

import operator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from xpcompile._core.ir.blocks import Block, Value
from xpcompile._core.util import interrupts
from xpcompile._core.util.aliases import Args, Array, Function, Kwargs
from xpcompile._ext.numpy import functions, methods, nodes, primitives
from xpcompile._ext.numpy.errstate import ignored_errors
from xpcompile._ext.numpy.operands import call, need, record
from xpcompile._ext.numpy.symbolic import ViewCall, array_of, is_view, leaves, ndim_of, real

if TYPE_CHECKING:
    from xpcompile._ext.numpy.tracer import NumpyTracer

#: In the path of a trace, in place of a count: the graph is for masks that are all true.
_ALL = "all"


@dataclass(eq=False)
class ArraySelection:
    """``x[mask]`` in a graph: proxies for all of `x`, and for the vector that selects from it."""

    full: Any
    mask: Any
    #: The axis that is selected from. It counts from the end, so that broadcasting leaves it alone.
    axis: int
    block: Block
    #: The value with the true size, once there is one. Views of the whole selection share it.
    node: Value | None = None


def selection_of(x: object) -> ArraySelection | None:
    """Return what the graph has for a proxy, if it does not know the size of that."""
    selection = (array := array_of(x)) and array.selection
    return selection if selection and selection.node is None else None


class _Misaligned(Exception):
    """Raised for an operand that fits a selection, but not the array that it is from."""


class Selections:
    """Traces the operations that take a mask or an `ArraySelection`."""

    def __init__(self, tracer: "NumpyTracer") -> None:
        self._tracer = tracer

    def select(self, x: Any, mask: Any, first: int, expected: Array) -> Any:
        """Return a proxy for what a mask selects from the axes of `x` that start at `first`."""
        x, last = call(np.asarray, x), first + mask.ndim
        shape = x.shape
        need(shape[first:last] == mask.shape)
        if mask.ndim == x.ndim > 1:
            x = x.ravel()
        elif mask.ndim > 1:
            x = x.reshape(*shape[:first], mask.size, *shape[last:])
        axis, self._tracer.run.notes.has_masks = last - 1 - len(shape), True
        selection = ArraySelection(record(np.copy, x), mask.flatten(), axis, self._tracer.block)
        return self._tracer.new(expected, selection=selection)

    def put(self, x: Any, mask: Any, first: int, values: Any) -> bool:
        """Trace an assignment to what `select` would give. Return whether that was possible."""
        last = first + mask.ndim
        axis, selection = last - 1 - x.ndim, selection_of(values)
        if selection_of(x) or ndim_of(values) > x.ndim - mask.ndim + 1:
            return False
        if not selection and mask.ndim > 1 and ndim_of(values) >= -axis:
            return False
        need(x.shape[first:last] == mask.shape)
        try:
            source = self._aligned(values, mask.ravel(), axis)
        except _Misaligned:
            return False
        if selection and mask.ndim > 1:
            shape, at = source.shape, source.ndim + axis
            source = source.reshape(*shape[:at], *mask.shape, *shape[at + 1 :])
        call(np.copyto, x, source, "unsafe", _along(mask, axis))
        self._tracer.run.notes.has_masks = True
        return True

    def elementwise(self, fn: Function, args: Args, kwargs: Kwargs) -> Any:
        """Trace a call on the whole arrays behind its selections, or return `NotImplemented`."""
        tracer, given = self._tracer, list(leaves((args, kwargs)))
        first = next(filter(None, map(selection_of, given)), None)
        is_write = fn is np.copyto
        is_whole_view = fn is nodes.get_item and all(x is Ellipsis for x in args[1:])
        if first is None or not (is_write or is_whole_view or primitives.is_elementwise(fn)):
            return NotImplemented
        if is_write and getattr(selection_of(args[0]), "block", None) is not tracer.block:
            return NotImplemented
        roles = primitives.roles_of(fn, len(args)) or ""
        if "shape" in kwargs or primitives.SIZE in roles:
            return NotImplemented

        def aligned(x: object, role: str) -> object:
            return self._aligned(x, first.mask, first.axis) if role == primitives.DATA else x

        try:
            whole = list(map(aligned, args, roles))
            keywords = {
                key: aligned(x, primitives.role_of_keyword(key)) for key, x in kwargs.items()
            }
        except _Misaligned:
            return NotImplemented
        if is_write:
            tracer.writable(args[0], is_in_graph=False)
        expected = tracer.recorder.evaluate(fn, args, kwargs)
        for x in filter(selection_of, given):
            if real(x) is expected:
                return x
            if is_view(expected, real(x)):
                return self._view(x, expected, ViewCall(fn, args, kwargs))
        try:
            with np.errstate(all="ignore"):  # NumPy does not compute the entries that are left out.
                full = record(fn, *whole, **keywords)
        except ValueError as error:
            interrupts.reraise(error)
            need(not is_write)
            return NotImplemented
        if is_write:
            return None
        if isinstance(expected, tuple):
            return tuple(self._like(first, fn, x, y) for x, y in zip(full, expected, strict=True))
        if any(array_of(x) and x._xpc.memory is full._xpc.memory for x in leaves(whole)):
            full = full.copy()
        return self._like(first, fn, full, expected)

    def _view(self, x: Any, expected: Array, view: ViewCall) -> Any:
        """Return a proxy for a view of all of a selection, or `NotImplemented` for another view."""
        array = x._xpc
        if (expected.shape, expected.dtype) != (array.value.shape, array.value.dtype):
            return NotImplemented
        array.has_views = True
        return self._tracer.new(expected, array.memory, selection=array.selection, view=view)

    def _like(self, first: ArraySelection, fn: Function, full: Any, expected: Array) -> Any:
        """Return a proxy for the entries of `full` that `first` selects, which must be finite."""
        tracer = self._tracer
        is_arithmetic = fn not in _EXACT and not (
            fn in primitives.CONVERSIONS and full.itemsize >= 8
        )
        if is_arithmetic and full.dtype.kind in "fc" and not ignored_errors():
            tracer.expect(np.all(np.isfinite(full) | ~_along(first.mask, first.axis)))
        selection = ArraySelection(full, first.mask, first.axis, tracer.block)
        return tracer.new(expected, selection=selection)

    def _aligned(self, x: Any, mask: Any, axis: int) -> Any:
        """Return the operand for the whole array, in the place of one for a selection."""
        selection = selection_of(x)
        if selection is None:
            if any(map(selection_of, leaves(x))):
                raise _Misaligned
            if ndim_of(x) >= -axis and call(np.shape, x)[axis] != 1:
                raise _Misaligned
            return x
        if selection.axis != axis or not np.array_equal(real(selection.mask), real(mask)):
            raise _Misaligned
        if selection.mask is not mask:
            self._tracer.expect(np.all(selection.mask == mask))
        return selection.full

    def reduce(self, fn: Function, x: Any, dtype: Any) -> Any:
        """Trace ``np.mean`` or a ufunc's ``reduce`` of a whole selected vector."""
        selection = selection_of(x)
        assert selection is not None
        full, mask = selection.full, selection.mask
        expected = self._tracer.recorder.evaluate(fn, (x,), {"dtype": dtype})
        if fn is np.mean:
            kind = expected.dtype
            need(kind.itemsize > 2)
            return record(np.add.reduce, full, 0, kind, where=mask) / call(kind.type, mask.sum())
        if fn.__self__.identity is not None:  # type: ignore[attr-defined]
            return record(fn, full, 0, dtype, where=mask)
        self._tracer.expect(mask.any())
        return record(fn, np.where(mask, full, full[mask.argmax()]), 0, dtype)

    def materialise(self, x: Any) -> None:
        """Give a selection a value in the graph, with its true size."""
        tracer, selection = self._tracer, x._xpc.selection
        if selection.node is None:
            with tracer.run.resumed(), tracer.graph.inside(selection.block):
                rest = [slice(None)] * (-selection.axis - 1)
                taken = record(
                    nodes.get_item, selection.full, ..., self.find(selection.mask)[0], *rest
                )
            selection.node = taken._xpc.node
        x._xpc.node = selection.node

    def find(self, mask: Any) -> Any:
        """Return the `positions` where a mask is true. Their count is guarded unless hoisted."""
        tracer, found = self._tracer, nodes.positions(real(mask))
        tracer.require_true(mask)
        if hoisted := tracer.graph.hoist((nodes.positions, (mask,), {}), [found]):
            inputs = tracer.new(found, node=hoisted[0])
            return inputs.copy()
        tracer.run.attempt(tracer.graph.reads.library_loops.require_fixed_length)
        count = found.shape[1]
        if count and mask.ndim == 1 and count == real(mask).size:  # As when no value is missing.
            tracer.run.note_path(_ALL)
            return record(nodes.all_positions, mask)
        tracer.run.note_path(count)
        return record(nodes.positions, mask, count)


#: These only choose, move or round numbers, so NumPy never warns in them.
_EXACT = frozenset(
    functions.named(
        "absolute ceil clip copy copysign empty_like floor fmax fmin full_like imag maximum "
        "minimum nan_to_num negative ones_like positive real rint sign trunc where zeros_like"
    )
).union([operator.abs, operator.neg, methods.clip, methods.copy])


def _along(mask: Any, axis: int) -> Any:
    """Return a mask with so many more axes that its last one is at `axis`."""
    return mask[(..., *[None] * (-axis - 1))] if axis < -1 else mask
