"""Traces ``x[index] = value``, and the functions that change an array in place."""

import functools
import operator
from typing import Any

import numpy as np

from xpcompile._core.util.aliases import Function
from xpcompile._ext.numpy import methods, nodes
from xpcompile._ext.numpy.decompositions.indexing import Index, lone_mask
from xpcompile._ext.numpy.decompositions.table import decomposition
from xpcompile._ext.numpy.operands import call, current, need, promoted, record
from xpcompile._ext.numpy.selections import selection_of
from xpcompile._ext.numpy.symbolic import array_of, is_mask, is_traced, ndim_of, real


def _is_same(a: Any, b: Any) -> bool:
    """Return whether two basic indices are sure to select the same elements."""
    if type(a) is type(b) is slice:
        a, b = (a.start, a.stop, a.step), (b.start, b.stop, b.step)
    if type(a) is type(b) is tuple:
        return len(a) == len(b) and all(map(_is_same, a, b))
    return a is b


@decomposition(operator.setitem)
def _setitem(x: Any, index: Any, value: Any) -> None:
    made = getattr(array_of(value), "made", ())
    if made and made[0] is operator.getitem and made[1] is x and _is_same(made[2], index):
        return  # This ends ``x[index] += y``, which has changed a view.
    is_whole_mask = is_traced(index) and is_mask(index) and ndim_of(index) == x.ndim
    if is_whole_mask and not ndim_of(value) and index.shape == x.shape:
        return _copyto(x, value, "unsafe", index)
    found = lone_mask(x, index)
    if not (found and current().selections.put(x, *found, value)):
        Index(x, index).trace(nodes.set_item, value)


@decomposition(np.copyto)
def _copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    record(np.copyto, dst, src, casting, where)


@decomposition(methods.fill)
def _fill(x: Any, value: Any) -> None:
    _copyto(x, value, "unsafe")


def _mask_like(a: Any, mask: Any) -> Any:
    mask = call(np.asarray, mask, bool)
    return mask if mask.ndim == a.ndim and mask.shape == a.shape else mask.reshape(a.shape)


@decomposition(np.putmask)
def _putmask(a: Any, /, mask: Any, values: Any) -> None:
    values = call(np.asarray, values)
    _copyto(a, values.reshape(() if values.size == 1 else a.shape), "unsafe", _mask_like(a, mask))


@decomposition(np.place)
def _place(arr: Any, mask: Any, vals: Any) -> None:
    mask, vals = _mask_like(arr, mask), call(np.asarray, vals)
    vals = vals if vals.ndim == 1 else vals.ravel()
    count = np.size(real(vals))
    need(count in (1, np.count_nonzero(real(mask))))  # Otherwise NumPy repeats or drops some.
    if selection_of(vals):
        _setitem(arr, mask, vals)
    elif vals.size == 1:
        _copyto(arr, vals[0], "unsafe", mask)
    elif count == np.size(real(arr)) and mask.all():
        _copyto(arr, vals.reshape(arr.shape), "unsafe")
    else:
        _setitem(arr, mask, vals)


@decomposition(methods.set_flat)
def _set_flat(x: Any, index: Any, value: Any) -> None:
    need(real(x).flags.c_contiguous and type(index) is not tuple)
    if ndim_of(value):
        value = call(np.ravel, value)
        need(value.size == x.reshape(-1)[index].size)
    call(operator.setitem, x.reshape(-1), index, value)


@decomposition(np.fill_diagonal)
def _fill_diagonal(a: Any, val: Any, wrap: bool = False) -> None:
    need(a.ndim == 2 and not wrap and ndim_of(val) <= 1)
    need(not ndim_of(val) or call(np.shape, val) == (min(a.shape),))
    record(np.fill_diagonal, a, val)


@decomposition(np.ufunc.at)
def _at(ufunc: np.ufunc, a: Any, indices: Any, b: Any) -> None:
    items = Index(a, indices).items
    need(ufunc is np.add and a.dtype.kind in "if" and promoted(a, b) == a.dtype)
    need(all(isinstance(x, np.ndarray) for x in items))
    record(nodes.add_at, a, b, *items)


def _in_place(fn: Function, x: Any, /, *args: Any, **kwargs: Any) -> None:
    call(np.copyto, x, call(fn, x, *args, **kwargs))


decomposition(methods.sort)(functools.partial(_in_place, np.sort))
decomposition(methods.partition)(functools.partial(_in_place, np.partition))
