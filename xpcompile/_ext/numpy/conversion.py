"""Puts tensors in the place of a call's NumPy arrays, over the same memory where that can be.

A call that is recorded gets copies of its containers, with tensors in them. A call that is served
needs none: its guards fetch each array from the real arguments, and then load it.
"""

import copy
import functools
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from xpcompile._core.function.arguments import ATOMS, MAX_DEPTH, arrays_in, too_deep
from xpcompile._core.ir import expressions as ex
from xpcompile._core.ir.guards import Guard
from xpcompile._core.state.facts import Fact, is_instance
from xpcompile._core.util import containers, interrupts
from xpcompile._core.util.advice import ForCaller
from xpcompile._core.util.aliases import Args, Array, DType, Function, Kwargs
from xpcompile._core.util.arrays import MAX_COPY
from xpcompile._core.util.errors import Failure
from xpcompile._ext.numpy.captures import CALLABLES, reaches_arrays, twin_of
from xpcompile._ext.numpy.dtypes import TORCH_DTYPES
from xpcompile._ext.numpy.tables import is_table, table_as_array

#: Arrays are looked for inside this many instances, one within the other.
_MAX_OWNERS = 4
_WRITEABLE, _READ_ONLY = "writeable", "read-only"


class Extras(NamedTuple):
    """Which other arguments become tensors too, beside pandas' tables."""

    lists: bool = True
    numpy_scalars: bool = False
    #: The arrays that functions hold. Otherwise those are constants, guarded by their contents.
    captured: bool = True
    #: The tables that functions and instances hold, until that has been of no use.
    held_tables: bool = True
    #: The names of those attributes that become tensors if they are NumPy's floats.
    attributes: frozenset[str] = frozenset()

    def as_arrays(self, values: list[Any]) -> list[Any]:
        values = [_table_as_array_or_itself(x) if is_table(x) else x for x in values]
        values = _with_lists_as_arrays(values) if self.lists else values
        if self.numpy_scalars:
            return [np.array(x) if isinstance(x, np.number) else x for x in values]
        return values


class Origin(NamedTuple):
    """What a tensor stands for: an array, a table, a list of numbers or a NumPy scalar."""

    kind: type
    dtype: DType
    #: As `_layout_of` gives it.
    layout: object

    def loading(self, fact: Fact) -> tuple[Guard, Guard]:
        """Guards that turn the variable of `fact` into a tensor, if it holds such a thing."""
        given = fact.variable
        conditions = [ex.same(ex.call(type, given), self.kind)]
        if self.kind is np.ndarray and self.layout == _WRITEABLE:
            # Torch raises for strides that it cannot take, and the tensor's dtype is guarded.
            conditions.append(ex.attribute(given, "flags.behaved"))
            source = ex.call(torch.from_numpy, given)
        else:
            source = ex.call(_load, given, self.dtype, self.layout)
        return Guard(fact.label, tuple(conditions)), Guard(fact.label, (), fact.name, source)


class Converted:
    """A call with tensors for its arrays. Raises an `Failure` if torch cannot take one."""

    def __init__(self, fn: Function, args: Args, kwargs: Kwargs, extras: Extras) -> None:
        #: By the id of each tensor.
        self.origins: dict[int, Origin] = {}
        #: The tensors that stand for lists of numbers.
        self.lists: list[Tensor] = []
        #: The arrays behind them, and whether a function has held any of those.
        self.arrays: list[Array] = []
        self.has_captured = False
        #: The tables, by the id of their tensors.
        self.tables: dict[int, Any] = {}
        self.has_held_tables = False
        #: What each instance or function that has been copied was, by the id of the copy.
        self.originals: dict[int, object] = {}
        #: By their names, the attributes that are NumPy's floats.
        self.floats: dict[str, object] = {}
        self._extras = extras
        #: By the id of the original, so that what is there twice stays one thing.
        self._done: dict[int, object] = {}
        given = [*args, *kwargs.values()]
        values = [
            self._convert(x, 0, 0) if x is array else self._tensor(x, array)
            for x, array in zip(given, extras.as_arrays(given), strict=True)
        ]
        self.args = tuple(values[: len(args)])
        self.kwargs = dict(zip(kwargs, values[len(args) :], strict=True))
        self.fn: Any = self._convert(fn, 0, 1) if extras.captured else fn
        self.has_captured |= self.fn is not fn

    def _tensor(self, value: object, array: Array) -> object:
        if id(value) not in self._done:
            tensor = _to_tensor(array)
            self._done[id(value)] = tensor
            self.arrays.append(array)
            self.origins[id(tensor)] = Origin(type(value), array.dtype, _layout_of(array))
            self.lists += [tensor] if type(value) is list else []
            self.tables |= {id(tensor): value} if is_table(value) else {}
        return self._done[id(value)]

    def _convert(self, value: Any, depth: int, owners: int) -> object:
        """`value` itself if it holds no array. `owners` counts the objects around it."""
        if type(value) in ATOMS or id(value) in self._done:
            return self._done.get(id(value), value)
        if isinstance(value, np.ndarray):
            is_label = owners and (value.dtype.kind not in "biufc" or type(value) is not np.ndarray)
            return value if is_label else self._tensor(value, value)
        if depth > MAX_DEPTH:
            raise too_deep()
        may_be_table = owners and self._extras.held_tables and is_table(value)
        if may_be_table and (array := table_as_array(value)) is not None:
            self.has_held_tables = True
            return self._tensor(value, array)
        if type(value) in CALLABLES:
            is_wanted = self._extras.captured and reaches_arrays(value)
            return self._function(value, depth) if is_wanted else value
        if is_instance(value) and not isinstance(value, (tuple, dict)):
            is_wanted = owners <= _MAX_OWNERS and has_arrays(value, in_objects=True)
            return self._instance(value, depth, owners) if is_wanted else value
        keys, old = containers.children(value) or ((), ())
        items = [self._convert(x, depth + 1, owners) for x in old]
        if any(x is not y for x, y in zip(items, old, strict=True)):
            structure = type(value), keys, (None,) * len(items)
            self._done[id(value)] = containers.unflatten(structure, items)
        return self._done.get(id(value), value)

    def _function(self, fn: object, depth: int) -> object:
        self.has_captured = True
        convert = functools.partial(self._convert, depth=depth + 1, owners=1)
        keep = functools.partial(self._done.__setitem__, id(fn))
        keep(clone := twin_of(fn, convert, keep))
        self.originals[id(clone)] = fn
        return clone

    def _instance(self, value: object, depth: int, owners: int) -> object:
        """A fitted estimator, say."""
        kind = type(value)
        is_simple = kind.__new__ is object.__new__ and not hasattr(kind, "__slots__")
        clone = self._done[id(value)] = object.__new__(kind) if is_simple else copy.copy(value)
        self.originals[id(clone)] = value
        owners += not hasattr(kind, "__dataclass_fields__")
        attributes = {name: self._convert(x, depth + 1, owners) for name, x in vars(value).items()}
        floats = {name: x for name, x in attributes.items() if isinstance(x, np.floating)}
        self.floats |= floats
        for name in floats.keys() & self._extras.attributes:
            attributes[name] = self._tensor(floats[name], np.asarray(floats[name]))
        if clone is not value:
            vars(clone).clear()
            vars(clone).update(attributes)
        return clone


def _load(value: object, dtype: DType, layout: object) -> Tensor:
    """For a guard, which fails if this raises."""
    array = _list_as_array(value, False) if type(value) is list else np.asarray(value)
    if array is None or array.dtype != dtype or _layout_of(array) != layout:
        raise TypeError
    return _over_memory(array, layout)


def _to_tensor(array: Array) -> Tensor:
    if type(array) is not np.ndarray:
        cause = f"it gets a {type(array).__name__}, which is a subclass of ndarray"
        raise Failure(cause, ForCaller("Pass a plain array."))
    dtype = array.dtype
    if dtype.kind not in "biufc" or dtype.newbyteorder("=") not in TORCH_DTYPES:
        cause = f"it gets an array of dtype {dtype}, which torch cannot compute with"
        raise Failure(cause, ForCaller("Convert it to float64 or int64 if that is cheap."))
    return _over_memory(array, _layout_of(array))


def _layout_of(array: Array) -> object:
    """Whether torch can use the memory of an array. If not, what decides which views it has."""
    flags, size = array.flags, array.itemsize
    is_forwards = flags.forc or not any(step < 0 or step % size for step in array.strides)
    if is_forwards and flags.aligned and array.dtype.isnative:
        return _WRITEABLE if flags.writeable else _READ_ONLY
    return flags.forc, *(step < 0 for step in array.strides)


def _over_memory(array: Array, layout: object) -> Tensor:
    if layout == _READ_ONLY:
        # Torch would warn. No graph of a NumPy call writes to an input.
        interface = array.__array_interface__
        interface["data"] = interface["data"][0], False
        array = np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))
    elif layout != _WRITEABLE:
        if array.nbytes > MAX_COPY:
            cause = "it gets a large array that is reversed, unaligned or in another byte order"
            raise Failure(cause, ForCaller("Copy it once, with np.ascontiguousarray."))
        array = np.array(array, array.dtype.newbyteorder("="), order="K")
    return torch.from_numpy(array)


def _table_as_array_or_itself(table: object) -> object:
    array = table_as_array(table)
    return table if array is None else array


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
    except ValueError as error:
        interrupts.reraise(error)
        return None
    return array if array.dtype.kind in ("fc" if has_others else "biufc") else None
