"""Lowers ``x[index] = value``, and the functions that change an array in place."""

import operator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xpcompile._core.util.aliases import DType
from xpcompile._ext.numpy import methods
from xpcompile._ext.numpy.lowering import operands
from xpcompile._ext.numpy.lowering.indexing import Index
from xpcompile._ext.numpy.lowering.operands import call, current, is_traced, is_weak, need, tensor
from xpcompile._ext.numpy.lowering.rules import decomposition
from xpcompile._ext.numpy.symbolic import array_of, dtype_of, ndim_of, real


def _source(value: Any, target: Any, dtype: DType) -> Tensor:
    """Return the tensor for a value that is assigned. NumPy reads all of it before it writes."""
    x, array = tensor(value, dtype), array_of(value)
    is_narrowed = dtype.kind in "iu" and not np.can_cast(dtype_of(value), dtype)
    if is_narrowed and is_traced(value) and isinstance(value, np.integer):  # It raises, or wraps.
        info, wide = np.iinfo(dtype), tensor(value, np.float64)
        current().require((wide >= float(info.min)) & (wide <= float(info.max)))
    return x.clone() if array is not None and array.memory is target._xp.memory else x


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
    is_whole_mask = is_traced(index) and operands.is_mask(index) and ndim_of(index) == x.ndim
    if is_whole_mask and not ndim_of(value) and index.shape == x.shape:
        return _copyto(x, value, "unsafe", index)
    tracer, plan, source = current(), Index(index), _source(value, x, x.dtype)
    with tracer.writing(x) as target:
        target, items = plan.apply(target, x._xp.mirror, is_view=True)
        target[items] = source
        if plan.mirror is not None:
            tracer.mirrors.update(target)
            plan.mirror = None


@decomposition(np.copyto)
def _copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    dtype = dtype_of(dst)
    need(
        np.can_cast(operands.promoted(dst, src) if is_weak(src) else dtype_of(src), dtype, casting)
    )
    with current().writing(dst) as target:
        source = _source(src, dst, dtype)
        while source.ndim > target.ndim:
            source = source.squeeze(0)
        target.copy_(source if where is True else torch.where(tensor(where), source, target))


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
    if current().is_selection(vals):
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
    with current().writing(a) as target:
        source, diagonal = _source(val, a, a.dtype), target.diagonal()
        need(not source.ndim or source.shape == diagonal.shape)
        diagonal.copy_(source)


@decomposition(np.ufunc.at)
def _at(ufunc: np.ufunc, a: Any, indices: Any, b: Any) -> None:
    plan = Index(indices)
    is_positions = all(isinstance(x, Tensor) and x.dtype == torch.int64 for x in plan.items)
    need(ufunc is np.add and is_positions and a.dtype.kind in "ifc")
    need(operands.promoted(a, b) == a.dtype)
    with current().writing(a) as target:
        target.index_put_(tuple(plan.items), _source(b, a, a.dtype), accumulate=True)
