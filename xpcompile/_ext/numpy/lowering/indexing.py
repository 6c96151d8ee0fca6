"""Lowers ``x[index]``, and translates an index to one that selects the same in torch."""

import operator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xpcompile._core.util.arrays import has_type
from xpcompile._core.util.errors import Failure, Hint
from xpcompile._ext.dynamic.integers import has_proxies
from xpcompile._ext.dynamic.proxies import is_data_dependent, symbol_of
from xpcompile._ext.numpy.lowering import operands
from xpcompile._ext.numpy.lowering.operands import axis_in, call, current, integer, is_traced, need
from xpcompile._ext.numpy.lowering.rules import decomposition
from xpcompile._ext.numpy.symbolic import array_of, dtype_of, leaves, ndim_of, real

_INT64 = np.dtype(np.int64)


class Index:
    """An index of NumPy's, as `items` for torch and as `real` ones for the traced call."""

    def __init__(self, index: Any) -> None:
        self._tracer = current()
        self.items: list[Any] = []
        self.real: list[Any] = []
        #: For each slice of fixed length at a position that the data decides: those two.
        self._windows: dict[int, tuple[Tensor, int]] = {}
        #: Whether it has no array in it, so that NumPy gives a view or a scalar.
        self.is_basic = True
        #: Whether the graph has a copy where NumPy has that view.
        self.is_detached = False
        #: The mirror that `apply` has made for a negative step, if any.
        self.mirror: Any = None
        for item in index if has_type(index, tuple) else (index,):
            self._add_slice(item) if type(item) is slice else self._add(item)
        self._put_advanced_first()

    def _add(self, item: Any) -> None:
        value = real(item)
        made: Any
        if item is None or item is Ellipsis:
            made = item
        elif isinstance(value, (bool, np.bool_)) and not is_traced(item):
            made, self.is_basic = bool(item), False
        elif isinstance(value, (int, np.integer)) and not is_traced(item):
            made = integer(item)
            self.is_detached |= is_data_dependent(item)
        else:
            is_mask = operands.is_mask(item)
            need(is_mask or dtype_of(item).kind in "iu" or not np.size(value))
            made = operands.tensor(item, None if is_mask else _INT64)
            if isinstance(value, np.uint64):  # NumPy raises for one that does not fit.
                self._tracer.require(made >= 0)
            self.is_basic &= isinstance(value, np.integer)
            self.is_detached = True
        # In a block that the call may not run, a position may be anything.
        is_made_up = self._tracer.run.speculations and _depends_on_data(item)
        self.items.append(made)
        self.real.append(value * 0 if is_made_up and not operands.is_mask(item) else value)

    def _add_slice(self, item: slice) -> None:
        bounds, tracer = (item.start, item.stop), self._tracer
        step = None if item.step is None else operator.index(item.step)
        length = None
        if any(map(_depends_on_data, bounds)) and not any(x is None for x in bounds):
            length = _difference(item.stop, item.start)
        if length is not None and length > 0 and (step is None or step > 0):
            self._windows[len(self.items)] = operands.tensor(item.start, _INT64), length
            start = 0 if tracer.run.speculations else real(item.start)
            self.items.append(slice(None, None, step))
            self.real.append(slice(start, start + length, step))
            self.is_detached = True
            return
        if tracer.run.looping and any(map(_changes_in_block, bounds)):
            cause = "it takes a slice whose length changes from one iteration to the next"
            tracer.escape(
                Failure(cause, "Take a slice of fixed length, or use a mask.", hint=Hint.FINAL)
            )
        start, stop = (None if x is None else integer(x) for x in bounds)
        self.items.append(slice(start, stop, step))
        self.real.append(real(item))

    def _put_advanced_first(self) -> None:
        """Beside an array, NumPy takes an integer for one. If they stand apart, they go first."""
        items = self.items
        advanced = [i for i, x in enumerate(items) if isinstance(x, Tensor) or x.__class__ is int]
        has_array = any(isinstance(x, Tensor) and x.ndim for x in items)
        need(not (has_array and any(x.__class__ is bool for x in items)))
        if has_array and advanced[-1] - advanced[0] >= len(advanced):
            for i in advanced:
                position = items[i] if isinstance(items[i], Tensor) else operands.tensor(items[i])
                items[i] = torch.atleast_1d(position)

    def apply(self, x: Tensor, mirror: object, *, is_view: bool) -> tuple[Tensor, tuple[Any, ...]]:
        """Return what is left of `x` and of the index, without windows and negative steps.

        If the result `is_view` to NumPy, a flipped copy is kept equal to `x`, as `mirror` is.
        """
        widths, items, flipped = list(map(_axes_taken, self.items)), list(self.items), []
        need(sum(widths) <= x.ndim)
        for i, item in enumerate(items):
            is_from_end = any(before is Ellipsis for before in items[:i])
            axis = x.ndim - sum(widths[i:]) if is_from_end else sum(widths[:i])
            if i in self._windows:
                first, length = self._windows[i]
                self._tracer.require((first >= 0) & (first + length <= x.shape[axis]))
                x = self._tracer.pick(x, axis, first, length)
            elif type(item) is slice and item.step is not None and item.step < 0:
                flipped.append(axis)
                start, stop = (None if end is None else -1 - end for end in (item.start, item.stop))
                items[i] = slice(start, stop, -item.step)
        if flipped and is_view:
            self.mirror, self.is_detached = self._tracer.mirrors.add(x, flipped, mirror), True
            return self.mirror.copy, tuple(items)
        return (x.flip(flipped) if flipped else x), tuple(items)


def _axes_taken(item: object) -> int:
    if isinstance(item, Tensor):
        return item.ndim if item.dtype == torch.bool else 1
    return int(item is not None and item is not Ellipsis and type(item) is not bool)


def _depends_on_data(x: object) -> bool:
    return is_data_dependent(x) or is_traced(x)


def _changes_in_block(x: Any) -> bool:
    """Return whether an integer has been computed inside a loop or a branch."""
    graph = current().graph
    if is_data_dependent(x):
        return graph.homes[x._xp.holder] is not graph.root
    return is_traced(x) and x._xp.home not in (None, graph.root)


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
    tracer, plan, array = current(), Index(index), array_of(x)
    is_element = (
        sum(item.__class__ is not slice for item in plan.items) == ndim_of(x) == len(plan.items)
    )
    is_element = is_element and not any(item is None or item is Ellipsis for item in plan.items)
    is_view = plan.is_basic and not is_element and isinstance(x, np.ndarray)
    need(array or not is_view)
    source = tracer.tensor_of(array) if array and is_view else operands.moved(x)
    source, items = plan.apply(source, array and array.mirror, is_view=is_view)
    result = source[items]
    with tracer.paused():
        expected = real(x)[tuple(plan.real)]
    if not is_view:
        return tracer.result(result, expected, [x])
    fields = {"mirror": plan.mirror} if plan.mirror else {}
    made = operator.getitem, x, index
    return tracer.result(result, expected, [x], is_detached=plan.is_detached, made=made, **fields)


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
