"""Indexes a tensor as NumPy would index the array that it stands for."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from xpcompile._core.ir.specs import tensors_in
from xpcompile._ext.numpy import dtypes


def select(x: Tensor, index: object) -> tuple[Tensor, bool]:
    """Return ``x[index]``, and whether NumPy gives a scalar for that. A scalar is a copy."""
    x, items = _forwards(x, _translated(index))
    result = x[items]
    is_element = result.ndim == 0 and not any(item is Ellipsis for item in items)
    is_copy = is_element or any(isinstance(item, Tensor) and not item.ndim for item in items)
    return (result.clone() if is_copy else result), is_element


def assign(x: Tensor, index: object, value: Any) -> None:
    """Do ``x[index] = value``. NumPy casts the value, and reads all of it before it writes."""
    if isinstance(value, Tensor):
        value = value.to(x.dtype, copy=True)
    elif isinstance(value, (list, tuple)):
        value = torch.tensor(value, dtype=x.dtype)
    else:
        value = dtypes.cast(value, dtypes.of(x))
    x[_translated(index)] = value


def _forwards(x: Tensor, items: tuple[Any, ...]) -> tuple[Tensor, tuple[Any, ...]]:
    """Return a flipped copy and an index without negative steps, which torch does not take."""
    widths, forwards = list(map(_axes_taken, items)), list(items)
    for i, item in enumerate(items):
        if type(item) is slice and item.step is not None and item.step < 0:
            is_from_end = any(before is Ellipsis for before in items[:i])
            x = x.flip(-sum(widths[i:]) if is_from_end else sum(widths[:i]))
            start, stop = (None if end is None else -1 - end for end in (item.start, item.stop))
            forwards[i] = slice(start, stop, -item.step)
    return x, tuple(forwards)


def _axes_taken(item: object) -> int:
    if isinstance(item, Tensor):
        return item.ndim if item.dtype == torch.bool else 1
    return int(item is not None and item is not Ellipsis and type(item) is not bool)


def _translated(index: object) -> tuple[Any, ...]:
    """Return an index that selects in torch what `index` selects in NumPy."""
    items = [_item(item) for item in (index if isinstance(index, tuple) else (index,))]
    # Beside an array, NumPy takes an integer for one too. If they stand apart, their axes go first.
    advanced = [
        i for i, item in enumerate(items) if isinstance(item, Tensor) or item.__class__ is int
    ]
    has_array = any(item.ndim for item in tensors_in(items))
    if has_array and advanced[-1] - advanced[0] >= len(advanced):
        for i in advanced:
            items[i] = torch.atleast_1d(torch.as_tensor(items[i]))
    return tuple(items)


def _item(item: object) -> object:
    if isinstance(item, (np.integer, np.bool_)):
        return item.item()
    if isinstance(item, (list, tuple, range)):  # torch would take a nested list for a tuple.
        item = torch.tensor(item, dtype=None if len(item) else torch.int64)
    if isinstance(item, Tensor) and item.dtype != torch.bool:  # To torch, bytes are a mask.
        return item.long()
    return item
