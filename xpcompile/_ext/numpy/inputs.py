"""Puts proxies in the place of a call's NumPy arrays, and has the prologue fetch those.

A call that is traced gets copies of its containers, instances and functions, with proxies in them.
A call that is served needs no copies: its guards fetch each array, and pass it to the graph.
"""

from __future__ import annotations

import functools
from collections.abc import Container
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, Any

import numpy as np

from xpcompile._core.dispatch.config import Config
from xpcompile._core.function.arguments import arrays_in, counts_as_array
from xpcompile._core.ir import expressions as ex
from xpcompile._core.state.facts import Fact, is_instance
from xpcompile._core.state.kinds import is_tensor
from xpcompile._core.state.objects import LeafPlace, Tree, is_container
from xpcompile._core.state.values import Conditions, Values
from xpcompile._core.util import arrays
from xpcompile._core.util.advice import ForCaller
from xpcompile._core.util.aliases import Args, Array, DType, Function, Kwargs
from xpcompile._core.util.errors import Failure, Hint, Suspects
from xpcompile._core.util.ownership import is_own_file, is_trusted, users_function
from xpcompile._ext.numpy import bound_methods, dtypes, sparse, tables
from xpcompile._ext.numpy.specs import ArraySpec
from xpcompile._ext.numpy.symbolic import Allocation

if TYPE_CHECKING:
    from xpcompile._ext.numpy.tracer import NumpyTracer

_WRITEABLE, _READ_ONLY = "writeable", "read-only"
#: The names in ``Config.conversions``. Each leaves something as it is that would get a proxy:
#: an instance's floats, although they differ from one fit to the next,
KEEP_ATTRIBUTES = "attributes"
#: and the pandas objects that functions and instances hold. `tables` has one for lists.
KEEP_CAPTURED_TABLES = "tables"
_CALLABLES = FunctionType, MethodType, functools.partial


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


class ArrayCheckpoint:
    """The data that a call can reach, as it was before the real call, which may change it."""

    def __init__(
        self, fn: Function, args: Args, kwargs: Kwargs, config: Config, floats: ChangingFloats
    ) -> None:
        self.fn, self._names = fn, list(kwargs)
        given = [*args, *kwargs.values()]
        self._lists = set(map(id, tables.lists_among(given, config.conversions)))
        self.tree = Tree((given, fn), self._opens, with_globals=True)
        #: The names for ``Config.conversions`` that would leave something here as it is.
        self.optional = {tables.KEEP_LISTS} if self._lists else set()
        #: The leaves of the tree that get proxies, by their positions.
        self.data = {
            i: leaf
            for i, (leaf, place) in enumerate(zip(self.tree.leaves, self.tree.places, strict=True))
            if self._is_data(leaf, place, config.conversions, floats)
        }
        #: Copies of the arrays that a retrace may change, by id. Of large ones, there are samples.
        self.copies: dict[int, Array] = {}
        self._samples: dict[int, Array] = {}
        room = arrays.MAX_COPY
        for i, x in self.data.items():
            if type(x) is np.ndarray and _may_be_written(x) and id(x) not in self.copies:
                if i in config.copied or _span(x) <= room:
                    self.copies[id(x)] = copy_with_strides(x)
                    room -= _span(x) * (i not in config.copied)
                else:
                    self._samples[i] = arrays.sample(x).copy()

    def _opens(self, value: object) -> bool:
        """Return whether to look for arrays inside a value."""
        if bound_methods.is_product(value):
            return False
        if type(value) in _CALLABLES:
            return type(value) is not FunctionType or _is_users(value)
        if is_instance(value) and not (
            isinstance(value, (tuple, dict, np.ndarray)) or is_tensor(value)
        ):
            is_leaf = tables.is_table(value) or sparse.is_sparse(value)
            held = arrays_in(value, through_objects=True, is_wanted=_may_have_data)
            return not is_leaf and any(True for _ in held)
        return is_container(value) and id(value) not in self._lists

    def _is_data(
        self, value: Any, place: LeafPlace, conversions: Container[str], floats: ChangingFloats
    ) -> bool:
        if isinstance(value, np.ndarray):
            if not place.is_captured:
                _require_traceable(value)
            return type(value) is np.ndarray
        if tables.is_table(value) and place.is_captured:
            if KEEP_CAPTURED_TABLES in conversions:
                return False
            self.optional.add(KEEP_CAPTURED_TABLES)
        if place.attribute is not None and isinstance(value, np.floating):
            if KEEP_ATTRIBUTES in conversions or not floats.has_changed(place.attribute, value):
                return False
            self.optional.add(KEEP_ATTRIBUTES)
            return True
        is_matrix = sparse.is_sparse(value) or bound_methods.is_product(value)
        return is_matrix or tables.is_table(value) or id(value) in self._lists

    @property
    def has_captured(self) -> bool:
        return any(self.tree.places[i].is_captured for i in self.data)

    def changed_without_copy(self) -> frozenset[int]:
        """Return the positions of the large arrays that the real call is seen to have changed."""
        pairs = ((i, arrays.sample(self.data[i]), x) for i, x in self._samples.items())
        return frozenset(i for i, now, before in pairs if not arrays.same_data(now, before))

    def with_leaves(self, new: dict[int, object]) -> tuple[Function, Args, Kwargs]:
        values, fn = self.tree.with_leaves(new)
        count = len(values) - len(self._names)
        return fn, tuple(values[:count]), dict(zip(self._names, values[count:], strict=True))


class Inputs:
    """The call that one retrace makes: `fn`, `args` and `kwargs`, with proxies in them."""

    def __init__(self, tracer: NumpyTracer, checkpoint: ArrayCheckpoint, *, captured: bool) -> None:
        self._tracer, self._checkpoint = tracer, checkpoint
        #: The proxy for each input of the graph, by the id of its state. The walk over Python's
        #: objects gives that state a variable, and does not look into it.
        self.traced: dict[int, Any] = {}
        #: Each proxy with what it stands for, by the id of the latter.
        self.proxies: dict[int, tuple[Any, Any]] = {}
        new = {}
        for i, value in checkpoint.data.items():
            is_captured = checkpoint.tree.places[i].is_captured
            if captured or not is_captured:
                new[i] = self._proxy(value, i, is_captured)
        self.fn, self.args, self.kwargs = checkpoint.with_leaves(new)
        #: The original of each object that has been copied, by the id of the copy.
        self.originals, checkpoint.tree.originals = checkpoint.tree.originals, {}

    def _proxy(self, value: Any, position: int, is_captured: bool) -> object:
        if id(value) not in self.proxies:
            self.proxies[id(value)] = self._new_proxy(value, position, is_captured), value
        return self.proxies[id(value)][0]

    def _new_proxy(self, value: Any, position: int, is_captured: bool) -> object:
        tracer = self._tracer
        if bound_methods.is_product(value):
            owner = self._proxy(value.__self__, position, is_captured)
            return bound_methods.proxy_for(value, owner)
        if not isinstance(value, (np.ndarray, np.generic)):
            return (sparse if sparse.is_sparse(value) else tables).proxy_for(tracer, value)
        if is_captured and not dtypes.is_numeric(
            value.dtype
        ):  # Such as the labels of an estimator.
            cause = f"it changes an array of {value.dtype} in place"
            return tracer.new(value, Allocation(False, is_input=True, unwritable=Failure(cause)))
        if id(value) in self._checkpoint.copies:
            copy = copy_with_strides(self._checkpoint.copies[id(value)])
            return self.input(copy, None)
        if type(value) is np.ndarray and _may_be_written(value):
            suspects = Suspects(arguments=self._checkpoint.changed_without_copy() | {position})
            failure = Failure(
                "it changes an argument that has not been copied", "", (), Hint.OTHER_CALL, suspects
            )
        else:
            failure = Failure(
                "it changes an array in place that is reversed, unaligned or overlaps itself",
                ForCaller("Pass a copy."),
            )
        return self.input(value, failure)

    def input(self, value: Any, unwritable: Failure | None) -> Any:
        """Return the proxy for an input of the graph."""
        layout = ArraySpec.of(_usable(np.asarray(value)))._replace(kind=type(value))
        memory = Allocation(is_traced=True, is_input=True, unwritable=unwritable)
        proxy = self._tracer.new(value, memory, layout=layout)
        self.traced[id(proxy._xpc)] = proxy
        return proxy

    def changed(self) -> list[tuple[Any, Array]]:
        """Return the proxy and the caller's array for each input that has been written to.

        Raises a `Failure` if another input has missed such a change, since each is a copy.
        """
        written = set(self._tracer.written)
        pairs = [(p, x) for p, x in self.proxies.values() if type(x) is np.ndarray]
        changed = [(p, x) for p, x in pairs if p._xpc.memory in written]
        if any(x is not y and np.may_share_memory(x, y) for _, x in changed for _, y in pairs):
            cause = "it changes an array in place that may overlap another"
            raise Failure(cause, ForCaller("Pass the whole array, and slice it inside."))
        return changed

    def guard(self, proxy: Any, fact: Fact, state: Values) -> Conditions:
        """Return the conditions for the array of a proxy, and have the guards fetch the input."""
        array, given = proxy._xpc, fact.variable
        if not state.makes_guards:
            return ()
        state.keep_distinct(fact, Inputs)  # The array may be reached without a proxy too.
        if array.layout is None:  # A constant, which is guarded by its contents.
            state.add_child(fact, given, array.value, fact.label)
            return ()
        conditions = [ex.same(ex.call(type, given), type(array.value))]
        layout = layout_of(np.asarray(array.value))
        if type(array.value) is np.ndarray and layout in (_WRITEABLE, _READ_ONLY):
            # The guards on its layout see to the strides and the byte order.
            flags = "{0}.behaved" if layout == _WRITEABLE else "{0}.aligned and not {0}.writeable"
            conditions.append(ex.operation(flags, ex.attribute(given, "flags")))
            state.add_child(fact, given, array, fact.label)
        else:
            self.add_loading(state, fact, given, proxy)
        return tuple(conditions)

    def add_loading(self, state: Values, fact: Fact, source: ex.Expression, proxy: Any) -> None:
        """Have the guards load `source`, which must be like the array of `proxy`, as an input."""
        value = np.asarray(proxy._xpc.value)
        loaded = ex.call(_load, source, value.dtype, layout_of(value))
        state.add_child(fact, loaded, proxy._xpc, fact.label)


def _is_users(fn: FunctionType) -> bool:
    return not (is_trusted(fn) or is_own_file(fn.__code__.co_filename))


def _may_have_data(value: object) -> bool:
    """Return whether `value` is an array, or a function of the user's, which may capture one."""
    fn = users_function(value)
    is_data = counts_as_array(value) or bound_methods.is_product(value)
    return is_data or (fn is not None and _is_users(fn))


def _require_traceable(array: Array) -> None:
    if type(array) is not np.ndarray:
        cause = f"it gets a {type(array).__name__}, which is a subclass of ndarray"
        raise Failure(cause, ForCaller("Pass a plain array."))
    if not dtypes.is_numeric(array.dtype):
        cause = f"it gets an array of dtype {array.dtype}, which torch cannot compute with"
        raise Failure(cause, ForCaller("Convert it to float64 or int64 if that is cheap."))


def _span(array: Array) -> int:
    """Return the bytes from the first element of an array with no negative stride to its last."""
    steps = zip(array.shape, array.strides, strict=True)
    return int(sum(max(size - 1, 0) * abs(stride) for size, stride in steps) + array.itemsize)


def _may_be_written(array: Array) -> bool:
    is_apart = array.flags.forc or (0 not in array.strides and _span(array) >= array.nbytes)
    return bool(dtypes.is_numeric(array.dtype) and is_apart and layout_of(array) == _WRITEABLE)


def copy_with_strides(array: Array) -> Array:
    if array.flags.forc and (copy := array.copy("K")).strides == array.strides:
        return copy
    memory = np.empty(_span(array) // array.itemsize, array.dtype)
    strides = [abs(stride) for stride in array.strides]  # That of a single row may be negative.
    copy = np.ndarray(array.shape, array.dtype, memory, strides=strides)
    copy[...] = array
    return copy


def _load(value: object, dtype: DType, layout: object) -> Array:
    """Return a value as an input. Raises for another dtype or layout, which fails the guard."""
    array = np.asarray(value)
    if array.dtype != dtype or layout_of(array) != layout:
        raise TypeError
    return array if layout in (_WRITEABLE, _READ_ONLY) else _usable(array)


def layout_of(array: Array) -> object:
    """Return `_WRITEABLE` or `_READ_ONLY` if a kernel can use the memory of an array.

    If not, return what decides which views NumPy can take of it: its contiguity, and the signs of
    its strides.
    """
    flags, size = array.flags, array.itemsize
    is_forwards = not any(step < 0 or step % size for step in array.strides)
    if is_forwards and flags.aligned and array.dtype.isnative:
        return _WRITEABLE if flags.writeable else _READ_ONLY
    return flags.forc, flags.writeable, *(step < 0 for step in array.strides)


def _usable(array: Array) -> Array:
    """Return an array, or a copy if a kernel cannot use its memory."""
    if layout_of(array) in (_WRITEABLE, _READ_ONLY):
        return array
    if array.nbytes > arrays.MAX_COPY:
        cause = "it gets a large array that is reversed, unaligned or in another byte order"
        raise Failure(cause, ForCaller("Copy it once, with np.ascontiguousarray."))
    return np.array(array, array.dtype.newbyteorder("="), order="K")
