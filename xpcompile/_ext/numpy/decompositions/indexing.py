"""Traces ``x[index]``, with an index of integers, slices and arrays of positions alone."""

import operator
from typing import Any

import numpy as np

from xpcompile._core.util.aliases import Function
from xpcompile._core.util.arrays import has_type
from xpcompile._core.util.errors import Failure, Hint
from xpcompile._ext.dynamic.integers import has_proxies
from xpcompile._ext.dynamic.proxies import is_data_dependent, symbol_of
from xpcompile._ext.numpy import dtypes, nodes
from xpcompile._ext.numpy.decompositions.table import decomposition
from xpcompile._ext.numpy.operands import axis_in, call, current, integer, need
from xpcompile._ext.numpy.symbolic import (
    array_of,
    dtype_of,
    is_mask,
    is_traced,
    leaves,
    ndim_of,
    real,
)


class Index:
    """An index into `x`, as the `items` of a node and as `real` ones for the traced call."""

    def __init__(self, x: Any, index: Any) -> None:
        self._tracer, self.x = current(), x
        self.items: list[Any] = []
        self.real: list[Any] = []
        given = list(index) if has_type(index, tuple) else [index]
        widths = list(map(_axes_taken, given))
        need(sum(widths) <= ndim_of(x))
        for i, item in enumerate(given):
            is_from_end = any(before is Ellipsis for before in given[:i])
            axis = ndim_of(x) - sum(widths[i:]) if is_from_end else sum(widths[:i])
            self._add_slice(item, axis) if type(item) is slice else self._add(item, axis)

    def _append(self, item: Any) -> None:
        # In a block that the call may not run, a position may be anything.
        is_arbitrary = self._tracer.run.speculations and _depends_on_data(item)
        self.items.append(item)
        self.real.append(real(item) * 0 if is_arbitrary else item)

    def _add(self, item: Any, axis: int) -> None:
        value = real(item)
        if item is None or item is Ellipsis:
            self._append(item)
        elif is_mask(item) and not np.ndim(value):
            self._append(bool(item))
        elif isinstance(value, (int, np.integer)) and not is_traced(item):
            self._append(integer(item))
        elif is_mask(item):
            mask = call(np.asarray, item)
            need(call(np.shape, self.x)[axis : axis + mask.ndim] == mask.shape)
            for found in call(np.nonzero, mask):
                self.items.append(found)
                self.real.append(found)
        else:
            need(dtype_of(item).kind in "iu" or not np.size(value))
            if isinstance(value, np.uint64):  # NumPy raises for one that does not fit.
                self._tracer.expect(item < 2**63)
            is_scalar = isinstance(value, np.integer)
            self._append(call(np.int64, item) if is_scalar else call(np.asarray, item, np.intp))

    def _add_slice(self, item: slice, axis: int) -> None:
        bounds, tracer = (item.start, item.stop), self._tracer
        step = None if item.step is None else operator.index(item.step)
        length = None
        if any(map(_depends_on_data, bounds)) and not any(x is None for x in bounds):
            length = _difference(item.stop, item.start)
        if length is not None and length > 0 and (step is None or step > 0):
            start = 0 if tracer.run.speculations else item.start
            args = self.x, item.start, axis, length
            self.x = tracer.recorder.record(nodes.window, args, {}, (self.x, start, axis, length))
            return self._append(slice(None, None, step))
        if tracer.run.looping and any(map(_changes_in_block, bounds)):
            cause = "it takes a slice whose length changes from one iteration to the next"
            tracer.escape(
                Failure(cause, "Take a slice of fixed length, or use a mask.", hint=Hint.FINAL)
            )
        start, stop = (None if x is None else integer(x) for x in bounds)
        return self._append(slice(start, stop, step))

    def trace(self, fn: Function, *value: object) -> Any:
        """Trace `nodes.get_item`, or `nodes.set_item` with a value."""
        args, instead = ((self.x, *value, *items) for items in (self.items, self.real))
        return self._tracer.recorder.record(fn, args, {}, instead)


def _axes_taken(item: object) -> int:
    if item is None or item is Ellipsis:
        return 0
    return ndim_of(item) if type(item) is not slice and is_mask(item) else 1


def lone_mask(x: Any, index: Any) -> tuple[Any, int] | None:
    """Return a traced mask and its first axis, if the rest of the index selects everything."""
    items = list(index) if has_type(index, tuple) else [index]
    rest = [i for i, y in enumerate(items) if y is not Ellipsis and not _is_whole(y)]
    if len(rest) != 1 or not is_traced(mask := items[rest[0]]) or not is_mask(mask):
        return None
    before, after = items[: rest[0]], items[rest[0] + 1 :]
    is_from_end = any(y is Ellipsis for y in before)
    first = ndim_of(x) - mask.ndim - len(after) if is_from_end else len(before)
    fits = mask.ndim and dtypes.is_numeric(dtype_of(x)) and 0 <= first <= ndim_of(x) - mask.ndim
    return (mask, first) if fits and sum(map(_axes_taken, items)) <= ndim_of(x) else None


def _is_whole(item: object) -> bool:
    return type(item) is slice and item.start is item.stop is item.step is None


def _depends_on_data(x: object) -> bool:
    return is_data_dependent(x) or is_traced(x)


def _changes_in_block(x: Any) -> bool:
    """Return whether an integer has been computed inside a loop or a branch."""
    graph = current().graph
    if is_data_dependent(x):
        return graph.homes[x._xpc.holder] is not graph.root
    return is_traced(x) and x._xpc.home not in (None, graph.root)


def _difference(a: object, b: object) -> int | None:
    """Return ``a - b`` if the data has no say in it, as for ``i + k`` and ``i``."""
    terms = _combined(_terms(a), _terms(b), -1)
    constant = terms.pop(None, 0)
    return None if any(terms.values()) else operator.index(constant)


def _terms(x: Any) -> dict[object, Any]:
    """Return an integer as a sum: a factor for each unknown, and a constant under ``None``."""
    if not _depends_on_data(x):
        return {None: x}
    state: Any = symbol_of(x) or array_of(x)
    fn, *parts = state.made or (None,)
    if fn in (operator.add, operator.sub, np.add, np.subtract):
        sign = 1 if fn in (operator.add, np.add) else -1
        return _combined(_terms(parts[0]), _terms(parts[1]), sign)
    if fn in (operator.mul, np.multiply) and not all(map(_depends_on_data, parts)):
        unknown, factor = parts if _depends_on_data(parts[0]) else parts[::-1]
        return _combined({}, _terms(unknown), operator.index(factor))
    return {state: 1}


def _combined(a: dict[object, Any], b: dict[object, Any], factor: int) -> dict[object, Any]:
    return {key: a.get(key, 0) + factor * b.get(key, 0) for key in a.keys() | b.keys()}


@decomposition(operator.getitem)
def _getitem(x: Any, index: Any) -> Any:
    tracer = current()
    if found := lone_mask(x, index):
        expected = tracer.recorder.evaluate(operator.getitem, (x, index), {})
        return tracer.selections.select(x, *found, expected)
    result = Index(x, index).trace(nodes.get_item)
    if result is not x and result._xpc.view is not None:
        result._xpc.made = operator.getitem, x, index
    return result


@decomposition(np.nonzero)
def _nonzero(a: Any) -> Any:
    need(ndim_of(a))
    found = current().selections.find(call(np.asarray, a, bool))
    return tuple(found[i] for i in range(ndim_of(a)))


@decomposition(np.take)
def _take(a: Any, indices: Any, axis: Any = None, out: Any = None, mode: str = "raise") -> Any:
    need(out is None)
    a, axis = (
        (call(np.ravel, a), 0) if axis is None else (call(np.asarray, a), axis_in(axis, ndim_of(a)))
    )
    indices = call(np.asarray, indices, np.intp)
    if mode != "raise":
        size = a.shape[axis]
        indices = call(
            np.asarray, indices % size if mode == "wrap" else call(np.clip, indices, 0, size - 1)
        )
    taken = call(operator.getitem, a, (*[slice(None)] * axis, indices))
    return call(np.asarray, taken, order="C") if taken.ndim > 1 else taken


@decomposition(np.extract)
def _extract(condition: Any, arr: Any) -> Any:
    mask, arr = call(np.asarray, condition, bool), call(np.asarray, arr)
    need(np.shape(real(mask)) == np.shape(real(arr)) and arr.ndim)
    return call(operator.getitem, arr, mask)


@decomposition(np.delete)
def _delete(arr: Any, obj: Any, axis: Any = None) -> Any:
    need(not any(map(_depends_on_data, leaves(obj))))
    arr, axis = (call(np.ravel, arr), 0) if axis is None else (call(np.asarray, arr), axis)
    need(not has_proxies(list(leaves(obj))))
    kept = np.delete(np.arange(operator.index(arr.shape[axis])), real(obj))
    return _take(arr, kept, axis)
