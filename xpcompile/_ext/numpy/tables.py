"""Proxies for the arguments that NumPy code turns into arrays: pandas objects and lists of numbers.

Such a proxy can be converted, and asked for its columns and its size. Pandas' own arithmetic aligns
labels and skips NaN, so a call that uses any of that runs plain. Pandas is never imported here: a
program that has a table has done that.
"""

from __future__ import annotations

import operator
import sys
from collections.abc import Container
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from xpcompile._core.function.arguments import MAX_DEPTH, arrays_in
from xpcompile._core.ir import expressions as ex
from xpcompile._core.state.facts import Fact
from xpcompile._core.state.values import Conditions, Values
from xpcompile._core.util import interrupts
from xpcompile._core.util.advice import ForCaller
from xpcompile._core.util.aliases import Array, Function
from xpcompile._core.util.errors import Failure, Hint, Suspects
from xpcompile._core.util.hooks import unwatched
from xpcompile._ext.numpy import dtypes
from xpcompile._ext.numpy.symbolic import NumpyProxy

if TYPE_CHECKING:
    from xpcompile._ext.numpy.tracer import NumpyTracer

#: The name in ``Config.conversions`` for leaving lists of numbers as they are.
KEEP_LISTS = "lists"
_REMEDY = ForCaller("Pass its .to_numpy() if the labels do not matter.")
_OPERATORS = "add sub mul truediv floordiv mod pow matmul and or xor".split()
_SPECIAL = "abs bool contains delitem eq ge gt invert iter le lt ne neg pos repr setitem".split()
#: A list that repeats its rows may stand for far more numbers than it holds. So many are converted.
_MAX_REPEATED = 2**16


def is_table(value: object) -> bool:
    name, pandas = type(value).__name__, sys.modules.get("pandas")
    return name in ("Series", "DataFrame") and type(value) is getattr(pandas, name, None)


def dtypes_of(table: Any) -> list[Any]:
    return [table.dtype] if table.ndim == 1 else table.dtypes.tolist()


def _headings(table: Any) -> list[object]:
    return [table.name] if table.ndim == 1 else table.columns.tolist()


def _is_numeric(dtype: object) -> bool:
    return isinstance(dtype, np.dtype) and dtypes.is_numeric(dtype)


def has_numbers(table: Any) -> bool:
    return any(map(_is_numeric, dtypes_of(table)))


def lists_among(values: list[Any], conversions: Container[str]) -> list[Any]:
    """Return the arguments that are lists of data, and not more likely axes, a shape or arrays."""
    if KEEP_LISTS in conversions or list not in map(type, values):
        return []
    kinds = "fc" if next(arrays_in(values), None) is not None else "biufc"
    return [x for x in values if type(x) is list and _kind_of_list(x) in kinds]


def _kind_of_list(items: list[object]) -> str:
    first: object = items
    size, is_repeated = 1, False
    for _ in range(MAX_DEPTH):
        if type(first) is list and first:
            size, row, first = size * len(first), first, first[0]
            is_repeated |= type(first) is list and len(row) > 1 and first is row[-1]
    if is_repeated and size > _MAX_REPEATED:
        return "O"
    try:
        return np.asarray(items).dtype.kind if type(first) in (bool, int, float, complex) else "O"
    except ValueError as error:
        interrupts.reraise(error)
        return "O"


@dataclass(eq=False)
class TableState:
    """The state of such a proxy."""

    tracer: NumpyTracer
    value: Any
    #: The proxy for the argument that it is a part of, and how to get from that one to this.
    root: Any = None
    path: tuple[object, ...] = ()
    #: The inputs that have been made of it, and its columns, once they have been asked for.
    inputs: dict[Function, Any] = field(default_factory=dict)
    parts: dict[object, Any] = field(default_factory=dict)


class ArrayLike(NumpyProxy):
    """A proxy that gives a traced array when it is converted."""

    _xpc: TableState
    __hash__ = None  # type: ignore[assignment]

    def _guard(self, fact: Fact, state: Values) -> Conditions:
        state.keep_distinct(fact, self.__class__)
        return (ex.same(ex.call(type, fact.variable), self.__class__),)

    @staticmethod
    def _part(whole: ex.Expression, key: object) -> ex.Expression:
        """Return the expression for one step of a `TableState.path`."""
        return ex.item(whole, ex.Constant(key))

    def _refuse(self) -> NoReturn:
        raise NotImplementedError

    def __getattribute__(self, name: str) -> Any:
        if name in ("_xpc", "__class__"):
            return object.__getattribute__(self, name)
        # A property of a sparse matrix would compute with proxies.
        exists = hasattr(self.__class__, name) and not is_table(self._xpc.value)
        if name.startswith("__array_") or not (exists or hasattr(self._xpc.value, name)):
            raise AttributeError(f"{self.__class__.__name__!r} object has no attribute {name!r}")
        return object.__getattribute__(self, name) if hasattr(type(self), name) else _Unusable(self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return as_array(self).__array__(dtype, copy)

    def __len__(self) -> int:
        return operator.index(type(self).length(self))  # type: ignore[arg-type]

    def length(self) -> object:
        return as_array(self).shape[0]


def expression_for(proxy: ArrayLike) -> ex.Expression:
    """Return what the prologue calls the object of a proxy."""
    source = proxy._xpc
    found: ex.Expression = source.tracer.run.state.variable_of(root_of(proxy))
    for key in source.path:
        found = type(proxy)._part(found, key)
    return found


def root_of(proxy: ArrayLike) -> Any:
    return proxy if proxy._xpc.root is None else proxy._xpc.root


@unwatched
def loaded(proxy: ArrayLike, convert: Function) -> Any:
    """Return the traced array for ``convert(value)``. The first time, that becomes an input."""
    source, tracer = proxy._xpc, proxy._xpc.tracer
    if convert not in source.inputs:
        cause = f"it changes the data of a {type(source.value).__name__} in place"
        state, root = tracer.run.state, root_of(proxy)
        with tracer.paused():
            array = source.inputs[convert] = tracer.inputs.input(
                convert(source.value), Failure(cause)
            )
            fact = state.fact_of(root)
            assert fact is not None
            tracer.inputs.add_loading(state, fact, ex.call(convert, expression_for(proxy)), array)
        if tracer.numbers is not None:
            tracer.numbers.add_input(array, root)
    return source.inputs[convert]


def as_array(proxy: ArrayLike) -> Any:
    """Return the traced array for a table or a list."""
    source, tracer = proxy._xpc, proxy._xpc.tracer
    if tracer.has_ended:
        return np.asarray(source.value)
    if np.asarray not in source.inputs:
        with tracer.paused():
            kinds = dtypes_of(source.value) if is_table(source.value) else []
            kinds.append(np.asarray(source.value).dtype)
        if not all(map(_is_numeric, kinds)):
            name = "a pandas object" if is_table(source.value) else "an object"
            tracer.escape(Failure(f"it converts {name} that holds more than plain numbers"))
    return loaded(proxy, np.asarray)


def converted(proxy: ArrayLike) -> Any:
    """Return what ``np.asarray`` gives for a table or a list: a view of its data, or a copy."""
    array = as_array(proxy)
    # From pandas 3 on, only a copy can be written to.
    is_copy = proxy.__class__ is list or (
        array.flags.writeable and sys.modules["pandas"].__version__ >= "3"
    )
    return array.copy("K") if is_copy else array.view()


class _Table(ArrayLike):
    """A proxy for a Series or a DataFrame."""

    def _guard(self, fact: Fact, state: Values) -> Conditions:
        table = self._xpc.value
        aspects = [dtypes_of, *([_headings] if table.ndim == 2 else [])]
        same = (ex.equal(ex.call(x, fact.variable), x(table)) for x in aspects)
        return *ArrayLike._guard(self, fact, state), *same

    def _refuse(self) -> NoReturn:
        cause = "it computes with pandas, whose rules are not those of arrays"
        self._xpc.tracer.escape(Failure(cause, _REMEDY))

    def __getattribute__(self, name: str) -> Any:
        if name in ("_xpc", "__class__"):
            return object.__getattribute__(self, name)
        table = self._xpc.value
        if name in ("columns", "dtype", "dtypes", "ndim"):  # The guards cover these.
            return getattr(table, name)
        is_column = table.ndim == 2 and not hasattr(type(table), name) and name in table.columns
        return self[name] if is_column else ArrayLike.__getattribute__(self, name)

    def __array_ufunc__(self, *args: object, **kwargs: object) -> NoReturn:
        _Table._refuse(self)

    def __getitem__(self, key: Any) -> Any:
        source = self._xpc
        labels = key if type(key) is list else [key]
        if source.value.ndim == 1 or not {*map(type, labels)} <= {str, int}:
            _Table._refuse(self)
        if repr(key) not in source.parts:
            with source.tracer.paused():
                part = source.value[key]
            path = *source.path, labels[:] if type(key) is list else key
            source.parts[repr(key)] = _Table(TableState(source.tracer, part, root_of(self), path))
        return source.parts[repr(key)]

    @property
    def name(self) -> object:
        source = self._xpc
        if not source.path and not source.tracer.has_ended:
            fact = source.tracer.run.state.fact_of(self)
            assert fact is not None
            same = ex.equal(ex.call(_headings, fact.variable), _headings(source.value))
            fact.conditions = *fact.conditions, same
        return source.value.name

    def length(self) -> object:
        table = self._xpc.value
        kinds = dtypes_of(table)
        if len(set(kinds)) == 1:  # It is one array, and so is not copied.
            return as_array(self).shape[0]
        labels = (x for x, kind in zip(table.columns, kinds, strict=True) if _is_numeric(kind))
        return as_array(self[next(labels, None)]).shape[0]

    @property
    def shape(self) -> tuple[object, ...]:
        return _Table.length(self), *self._xpc.value.shape[1:]

    @property
    def size(self) -> object:
        return self.shape[0] * len(dtypes_of(self._xpc.value))  # type: ignore[operator]

    @property
    def values(self) -> Any:
        return converted(self)

    def to_numpy(self, dtype: Any = None, copy: bool = False, **others: object) -> Any:
        if others:
            _Table._refuse(self)
        return self._xpc.tracer.call(np.array, self.values, dtype, copy=copy or None)


class _List(ArrayLike):
    """A proxy for a list of numbers, or of such lists."""

    def _refuse(self) -> NoReturn:
        tracer, suspects = self._xpc.tracer, Suspects(conversion=KEEP_LISTS)
        cause = "it computes with the items of a list"
        tracer.escape(Failure(cause, "", (), Hint.OTHER_CALL, suspects))

    def __getitem__(self, key: object) -> Any:
        source = self._xpc
        if type(key) is not int or type(source.value[key]) is not list:
            _List._refuse(self)
        row = TableState(source.tracer, source.value[key], root_of(self), (*source.path, key))
        return source.parts.setdefault(key, _List(row))


class _Unusable:
    """An attribute that exists, as ``hasattr`` may ask, but that cannot be used."""

    def __init__(self, owner: ArrayLike) -> None:
        object.__setattr__(self, "_xpc", owner)

    def _refuse(self) -> NoReturn:
        owner: ArrayLike = object.__getattribute__(self, "_xpc")
        type(owner)._refuse(owner)

    def __getattribute__(self, name: str) -> NoReturn:
        _Unusable._refuse(self)


def proxy_for(tracer: NumpyTracer, value: object) -> ArrayLike:
    return (_List if type(value) is list else _Table)(TableState(tracer, value))


def _add_methods() -> None:
    refusing: Function = lambda self, *args, **kwargs: type(self)._refuse(self)  # noqa: E731
    operators = [f"{prefix}{name}" for name in _OPERATORS for prefix in ("", "r", "i")]
    for name in (*operators, *_SPECIAL, "setattr"):
        setattr(ArrayLike, f"__{name}__", refusing)
        setattr(_Unusable, f"__{name}__", refusing)
    for name in ("call", "getitem", "len"):
        setattr(_Unusable, f"__{name}__", refusing)


_add_methods()
