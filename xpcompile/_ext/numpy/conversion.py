"""Puts tensors in the place of a call's NumPy arrays, over the same memory where that can be.

A call that is traced gets copies of its containers, instances and functions, with tensors in them.
A call that is served needs no copies: its guards fetch each array, and then load it as a tensor.
"""

import functools
from collections.abc import Container
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from xpcompile._core.dispatch.config import Config
from xpcompile._core.function.arguments import MAX_DEPTH, arrays_in
from xpcompile._core.ir import expressions as ex
from xpcompile._core.ir.guards import Guard
from xpcompile._core.state.facts import Fact, is_instance
from xpcompile._core.state.objects import LeafPlace, Tree, is_container
from xpcompile._core.util import interrupts
from xpcompile._core.util.advice import ForCaller
from xpcompile._core.util.aliases import Args, Array, DType, Function, Kwargs
from xpcompile._core.util.arrays import MAX_COPY
from xpcompile._core.util.errors import Failure
from xpcompile._core.util.ownership import is_own_file, is_trusted
from xpcompile._ext.numpy.dtypes import TORCH_DTYPES
from xpcompile._ext.numpy.tables import is_table, table_as_array

_WRITEABLE, _READ_ONLY = "writeable", "read-only"


#: The names in ``Config.conversions``. Each switches one conversion from its default:
#: lists of numbers stay lists,
KEEP_LISTS = "lists"
#: NumPy's scalars among the arguments become tensors,
CONVERT_SCALARS = "scalars"
#: an instance's floats stay constants although they differ from one fit to the next,
KEEP_ATTRIBUTES = "attributes"
#: and the pandas objects that functions and instances hold stay what they are.
KEEP_CAPTURED_TABLES = "tables"

_CALLABLES = FunctionType, MethodType, functools.partial


def as_arrays(values: list[Any], conversions: Container[str]) -> list[Any]:
    """Return some arguments, with an array for each one that stands for an array."""
    values = [_table_as_array_or_itself(x) if is_table(x) else x for x in values]
    values = values if KEEP_LISTS in conversions else _with_lists_as_arrays(values)
    if CONVERT_SCALARS in conversions:
        return [np.array(x) if isinstance(x, np.number) else x for x in values]
    return values


class ChangingFloats:
    """Finds the attributes whose floats differ between calls, as after a fit. Those are data."""

    def __init__(self) -> None:
        self._first: dict[str, object] = {}
        self._changed: set[str] = set()

    def has_changed(self, name: str, value: object) -> bool:
        """Note an attribute's value, and return whether it has ever differed from the first."""
        if self._first.setdefault(name, value) != value:
            self._changed.add(name)
        return name in self._changed


class Origin(NamedTuple):
    """The value that a tensor stands for: an array, a table, a list of numbers or a scalar."""

    kind: type
    dtype: DType
    #: The result of `_layout_of` for its array.
    layout: object

    def loading(self, fact: Fact) -> tuple[Guard, Guard]:
        """Return guards that check the variable of `fact`, and then load it as a tensor."""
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
    """A call with tensors for its arrays. Raises a `Failure` if torch cannot take one."""

    def __init__(
        self, fn: Function, args: Args, kwargs: Kwargs, config: Config, floats: ChangingFloats
    ) -> None:
        self._config, self._floats = config, floats
        #: What each tensor stands for, by its id.
        self.origins: dict[int, Origin] = {}
        #: The tensors that stand for lists of numbers, and the arrays behind all tensors.
        self.lists: list[Tensor] = []
        self.arrays: list[Array] = []
        #: The pandas objects, by the id of their tensors.
        self.tables: dict[int, Any] = {}
        #: The names for ``Config.conversions`` that would leave something here unconverted.
        self.optional: set[str] = set()
        #: The tensors by the id of their originals, so that an array that is there twice stays one.
        self._tensors: dict[int, Tensor] = {}

        given = [*args, *kwargs.values()]
        pairs = zip(given, as_arrays(given, config.conversions), strict=True)
        values = [x if x is array else self._tensor(x, array) for x, array in pairs]
        tree = Tree((values, fn if config.captured else None), self._opens, with_globals=True)
        leaves = map(self._leaf, tree.leaves, tree.places)
        values, clone = tree.with_leaves(dict(enumerate(leaves)))
        self.fn: Function = clone if config.captured else fn
        self.args = tuple(values[: len(args)])
        self.kwargs = dict(zip(kwargs, values[len(args) :], strict=True))
        #: The original of each object that has been copied, by the id of the copy.
        self.originals = tree.originals
        #: Whether a function has captured any of the arrays.
        self.has_captured = self.fn is not fn or any(
            type(x) in _CALLABLES for x in tree.originals.values()
        )

    def _opens(self, value: object) -> bool:
        """Return whether to look for arrays inside a value."""
        if type(value) in _CALLABLES:
            is_users = type(value) is not FunctionType or not (
                is_trusted(value) or is_own_file(value.__code__.co_filename)
            )
            return self._config.captured and is_users
        if is_instance(value) and not isinstance(value, (tuple, dict, Tensor, np.ndarray)):
            return not is_table(value) and has_arrays(value, in_objects=True)
        return is_container(value)

    def _leaf(self, value: Any, place: LeafPlace) -> object:
        """Return a tensor for a leaf that is to be converted, and any other leaf as it is."""
        conversions = self._config.conversions
        if isinstance(value, np.ndarray):
            # An estimator keeps its labels in an array too, which may be of strings.
            is_numeric = value.dtype.kind in "biufc" and type(value) is np.ndarray
            return self._tensor(value, value) if is_numeric or not place.is_captured else value
        is_captured_table = place.is_captured and is_table(value)
        if is_captured_table and KEEP_CAPTURED_TABLES not in conversions:
            if (array := table_as_array(value)) is not None:
                self.optional.add(KEEP_CAPTURED_TABLES)
                return self._tensor(value, array)
        elif (
            place.attribute is not None
            and isinstance(value, np.floating)
            and KEEP_ATTRIBUTES not in conversions
            and self._floats.has_changed(place.attribute, value)
        ):
            self.optional.add(KEEP_ATTRIBUTES)
            return self._tensor(value, np.asarray(value))
        return value

    def _tensor(self, value: object, array: Array) -> Tensor:
        if id(value) not in self._tensors:
            tensor = self._tensors[id(value)] = _to_tensor(array)
            self.arrays.append(array)
            self.origins[id(tensor)] = Origin(type(value), array.dtype, _layout_of(array))
            self.lists += [tensor] if type(value) is list else []
            self.tables |= {id(tensor): value} if is_table(value) else {}
        return self._tensors[id(value)]


def _load(value: object, dtype: DType, layout: object) -> Tensor:
    """Return a value as a tensor. Raises for another dtype or layout, which fails the guard."""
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
    """Return `_WRITEABLE` or `_READ_ONLY` if torch can use the memory of an array.

    If not, return what decides which views NumPy can take of it: its contiguity, and the signs of
    its strides.
    """
    flags, size = array.flags, array.itemsize
    is_forwards = flags.forc or not any(step < 0 or step % size for step in array.strides)
    if is_forwards and flags.aligned and array.dtype.isnative:
        return _WRITEABLE if flags.writeable else _READ_ONLY
    return flags.forc, *(step < 0 for step in array.strides)


def _over_memory(array: Array, layout: object) -> Tensor:
    """Return a tensor over the memory of an array, or over a copy if torch cannot use that."""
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
    """Return a list as an array, or ``None`` if it is more likely axes, a shape or arrays."""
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
