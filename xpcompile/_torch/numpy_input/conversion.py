"""Puts tensors in the place of a call's NumPy arrays, over the same memory where that can be."""

import copy
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from xpcompile._core import containers
from xpcompile._core.advice import ForCaller
from xpcompile._core.aliases import Args, Array, Kwargs
from xpcompile._core.arguments import ATOMS, MAX_DEPTH, arrays_in, too_deep
from xpcompile._core.errors import Obstacle
from xpcompile._torch.numpy_input.dtypes import TORCH_DTYPES
from xpcompile._torch.state.facts import is_instance

#: Arrays are looked for inside this many instances, one within the other.
_MAX_OWNERS = 4


class Converted(NamedTuple):
    """A call's arguments, with tensors for its arrays."""

    args: Args
    kwargs: Kwargs
    #: What the tensors do not show of those arrays: their dtypes, and which had to be copied.
    origins: list[object]
    #: The tensors that stand for lists of numbers.
    lists: list[Tensor]


class Extras(NamedTuple):
    """Which other arguments become tensors too."""

    lists: bool = True
    numpy_scalars: bool = False

    def as_arrays(self, values: list[Any]) -> list[Any]:
        values = _with_lists_as_arrays(values) if self.lists else values
        if self.numpy_scalars:
            return [np.array(x) if isinstance(x, np.number) else x for x in values]
        return values


def convert(args: Args, kwargs: Kwargs, extras: Extras) -> Converted:
    """Raises an `Obstacle` for an array that torch cannot take."""
    origins: list[object] = []
    given = [*args, *kwargs.values()]
    arrays = extras.as_arrays(given)
    values = [x if type(x) in ATOMS else _convert(x, origins, 0, 0) for x in arrays]
    lists: list[Tensor] = []
    if arrays is not given:
        others = [i for i, x in enumerate(given) if x is not arrays[i]]
        origins += ([i, type(given[i])] for i in others)
        lists = [values[i] for i in others if type(given[i]) is list]
    keywords = dict(zip(kwargs, values[len(args) :], strict=True)) if kwargs else kwargs
    return Converted(tuple(values[: len(args)]), keywords, origins, lists)


def _convert(value: Any, origins: list[object], depth: int, owners: int) -> Any:
    """`value` itself if it holds no array. `owners` counts the instances around it."""
    if isinstance(value, np.ndarray):
        if owners and value.dtype.kind not in "biufc":
            return value
        tensor, is_copy = _to_tensor(value)
        origins.append((value.dtype, is_copy))
        return tensor
    if depth > MAX_DEPTH:
        raise too_deep()
    kind: Any = type(value)
    before = len(origins)
    if (parts := containers.children(value)) is not None:
        keys, old = parts
        items = [x if type(x) in ATOMS else _convert(x, origins, depth + 1, owners) for x in old]
        if len(origins) == before:
            return value
        if kind is tuple or kind is list:
            return kind(items)
        return containers.unflatten((kind, keys, (None,) * len(items)), items)
    if owners > _MAX_OWNERS or not is_instance(value):
        return value
    attributes = {  # Of a fitted estimator, say.
        name: x if type(x) in ATOMS else _convert(x, origins, depth + 1, owners + 1)
        for name, x in vars(value).items()
    }
    if len(origins) > before:
        is_simple = kind.__new__ is object.__new__ and not hasattr(kind, "__slots__")
        value = object.__new__(kind) if is_simple else copy.copy(value)
        vars(value).update(attributes)
    return value


def _to_tensor(array: Array) -> tuple[Tensor, bool]:
    """A tensor for a NumPy array, and whether it is a copy since torch cannot use that memory."""
    if type(array) is not np.ndarray:
        cause = f"it gets a {type(array).__name__}, which is a subclass of ndarray"
        raise Obstacle(cause, ForCaller("Pass a plain array."))
    dtype, flags = array.dtype, array.flags
    if dtype in TORCH_DTYPES and flags.behaved:
        is_usual = flags.c_contiguous and array.size and 1 not in array.shape
        if is_usual or not any(step < 0 or step % array.itemsize for step in array.strides):
            return torch.from_numpy(array), False
    if dtype.kind not in "biufc" or dtype.newbyteorder("=") not in TORCH_DTYPES:
        cause = f"it gets an array of dtype {dtype}, which torch cannot compute with"
        raise Obstacle(cause, ForCaller("Convert it to float64 or int64 if that is cheap."))
    return torch.from_numpy(np.array(array, dtype.newbyteorder("="), order="K")), True


def _with_lists_as_arrays(values: list[Any]) -> list[Any]:
    if list not in map(type, values):
        return values
    has_others = has_arrays(values)
    arrays = (_list_as_array(x, has_others) if type(x) is list else None for x in values)
    return [x if array is None else array for x, array in zip(values, arrays, strict=True)]


def has_arrays(value: object, *, in_objects: bool = False) -> bool:
    return any(True for _ in arrays_in(value, through_objects=in_objects))


def _list_as_array(items: list[object], has_others: bool) -> Array | None:
    """A list as an array, unless it is more likely to be axes, a shape or a list of arrays."""
    first: object = items
    for _ in range(MAX_DEPTH):
        first = first[0] if type(first) is list and first else first
    if type(first) not in (bool, int, float, complex):
        return None
    try:
        array = np.asarray(items)
    except ValueError:
        return None
    return array if array.dtype.kind in ("fc" if has_others else "biufc") else None
