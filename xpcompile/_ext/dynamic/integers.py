"""Proxies for small NumPy arrays of dynamic numbers. SciPy broadcasts shapes with such arrays.

Each wraps an array of objects. NumPy's loops for objects use Python's operators, so the proxies in
it trace their own arithmetic and comparisons.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from xpcompile._core.ir import expressions as ex
from xpcompile._core.state.facts import Fact
from xpcompile._core.state.values import Conditions, Placeholder, Values
from xpcompile._core.util.aliases import Args, Array, Function, Kwargs
from xpcompile._core.util.containers import transform, walk
from xpcompile._ext.dynamic.proxies import NumberProxy, symbol_of, value_of

if TYPE_CHECKING:
    from xpcompile._ext.dynamic.symbolic import SymbolicTracer

#: Larger arrays do not hold shapes.
MAX_ITEMS = 64
_OPERATORS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.divide,
    "floordiv": np.floor_divide,
    "mod": np.remainder,
    "pow": np.power,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
_ARITHMETIC = (np.add, np.subtract, np.multiply, np.prod, np.sum)
#: The functions that treat objects as they do integers, and how many leading arguments are data.
_ON_OBJECTS: dict[Function, int] = {
    **dict.fromkeys((np.add, np.subtract, np.multiply, np.maximum, np.minimum, np.array_equal), 2),
    **dict.fromkeys((_OPERATORS[name] for name in ("eq", "ne", "lt", "le", "gt", "ge")), 2),
    **dict.fromkeys((np.all, np.any, np.max, np.min, np.amax, np.amin, np.prod, np.sum), 1),
    **dict.fromkeys((np.array, np.asarray, np.atleast_1d, np.copy, np.delete, np.insert), 1),
}
_METHODS = frozenset("all any copy max min prod sum".split())
_OF_TYPE = frozenset("dtype ndim shape size".split())
CONSTRUCTORS = (np.empty, np.full, np.ones, np.zeros)
#: These do not dispatch on proxies inside a list or tuple, so they need substitutes.
TAKE_SEQUENCES = tuple(_ON_OBJECTS)


class ArrayProxy(Placeholder):
    """A proxy for a small array. Any use that a subclass does not trace specializes all items."""

    _dtype: type
    __class__ = np.ndarray  # type: ignore[assignment]
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, symbolic: SymbolicTracer, items: Array) -> None:
        self._symbolic, self._items = symbolic, items

    def _values(self) -> Array:
        items = self._items
        return np.array([value_of(x) for x in items.flat], self._dtype).reshape(items.shape)

    def _guard(self, fact: Fact, state: Values) -> Conditions:
        state.keep_distinct(fact, np.ndarray)
        for i, item in enumerate(self._items.flat):
            state.add_child(fact, ex.item(fact.variable, i), item, f"{fact.label}[{i}]")
        same_shape = ex.equal(ex.attribute(fact.variable, "shape"), self._items.shape)
        same_dtype = ex.equal(ex.attribute(fact.variable, "dtype"), np.dtype(self._dtype))
        return ex.same(ex.call(type, fact.variable), np.ndarray), same_shape, same_dtype

    def __array__(self, dtype: Any = None, copy: object = None) -> Array:
        """Specialize all items. The result cannot be a view, so both arrays become read-only."""
        values = self._values()
        for number in filter(None, map(symbol_of, self._items.flat)):
            number.symbolic.specialize(number)
        if copy or (dtype is not None and dtype != values.dtype):
            return values.astype(dtype or values.dtype)
        for array in (values, self._items, self._items.base):
            if array is not None:
                array.flags.writeable = False
        return values

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: object, **kwargs: object) -> Any:
        fn = ufunc if method == "__call__" else getattr(ufunc, method)
        return self._symbolic.with_numpy(fn, args, kwargs)

    def __array_function__(self, fn: Function, types: object, args: Args, kwargs: Kwargs) -> Any:
        return self._symbolic.with_numpy(fn, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name in _METHODS:
            return lambda *args, **kwargs: getattr(np, name)(self, *args, **kwargs)
        return getattr(self._values() if name in _OF_TYPE else np.asarray(self), name)

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[object]:
        return (self[i] for i in range(len(self)))

    def __bool__(self) -> bool:
        return bool(self._items)

    def __repr__(self) -> str:
        return repr(np.asarray(self))

    def __str__(self) -> str:
        return str(np.asarray(self))

    def __getitem__(self, index: Any) -> object:
        raise NotImplementedError


class Integers(ArrayProxy):
    """A proxy for an int64 array, whose items may be dynamic."""

    _dtype = np.int64

    def __getitem__(self, index: Any) -> object:
        return _wrapped(self._symbolic, self._items[index])

    def __setitem__(self, index: Any, value: object) -> None:
        items = _objects(self._symbolic, value)
        self._items[index] = np.asarray(value, np.int64).astype(object) if items is None else items


def _add_operators() -> None:
    def methods(ufunc: np.ufunc) -> dict[str, Function]:
        def in_place(self: Integers, other: object) -> Integers:
            # A dry run on the values raises where NumPy would, as for a float result.
            ufunc(self._values(), untraced(other), out=self._values())
            self[...] = ufunc(self, other)
            return self

        return {"": lambda a, b: ufunc(a, b), "r": lambda a, b: ufunc(b, a), "i": in_place}

    for name, ufunc in _OPERATORS.items():
        for prefix, method in methods(ufunc).items():
            if hasattr(np.ndarray, f"__{prefix}{name}__"):
                setattr(ArrayProxy, f"__{prefix}{name}__", method)


_add_operators()


def has_proxies(value: object) -> bool:
    """Return whether there is a proxy in `value`, also inside containers and slices."""
    return any(
        has_proxies((x.start, x.stop, x.step))
        if type(x) is slice
        else isinstance(x, (NumberProxy, ArrayProxy))
        for x in walk(value)
    )


def map_proxies(fn: Function, value: object) -> Any:
    """Return `value` with ``fn(proxy)`` for each proxy that `has_proxies` finds."""

    def replaced(leaf: object) -> object:
        if type(leaf) is slice:
            return slice(*map(replaced, (leaf.start, leaf.stop, leaf.step)))
        return fn(leaf) if isinstance(leaf, (NumberProxy, ArrayProxy)) else leaf

    return transform(replaced, value) if has_proxies(value) else value


def untraced(value: object) -> Any:
    """Return `value` with each proxy in it replaced by its value, without adding a guard."""
    return map_proxies(untraced_value, value)


def untraced_value(leaf: object) -> object:
    """Return the value of a number's or an array's proxy, without adding a guard."""
    return leaf._values() if isinstance(leaf, ArrayProxy) else value_of(leaf)


def made(symbolic: SymbolicTracer, array: Array) -> object:
    """Return a proxy for a new array if a shape may be written into it, and else the array."""
    is_for_shapes = array.dtype == np.int64 and array.ndim and array.size <= MAX_ITEMS
    return Integers(symbolic, array.astype(object)) if is_for_shapes else array


def compute(symbolic: SymbolicTracer, fn: Function, args: Args, kwargs: Kwargs) -> object:
    """Return ``fn(*args, **kwargs)`` with its integers kept dynamic, or `NotImplemented`."""
    if kwargs.get("copy") is not False and args and isinstance(args[0], (tuple, list)):
        kwargs = {k: x for k, x in kwargs.items() if k != "copy"}  # It is copied anyway.
    if fn not in _ON_OBJECTS or not kwargs.keys() <= {"axis", "keepdims", "dtype"}:
        return NotImplemented
    data = [*range(_ON_OBJECTS[fn]), *([2] if fn is np.insert else [])]
    operands = [_objects(symbolic, x) if i in data else x for i, x in enumerate(args)]
    others = [x for i, x in enumerate(args) if i not in data]
    if len(args) <= data[-1] or any(operands[i] is None for i in data):
        return NotImplemented
    if has_proxies((others, kwargs)) or len(others) > 2:
        return NotImplemented
    real = fn(*untraced(args), **kwargs)
    dtype, options = np.asarray(real).dtype, {k: x for k, x in kwargs.items() if k != "dtype"}
    if dtype not in (np.int64, np.bool_) or (fn in (np.array, np.asarray) and others):
        return NotImplemented
    if dtype == np.bool_:
        if fn in (np.array, np.asarray, *_ARITHMETIC):
            return NotImplemented
        np.asarray(fn(*operands, **options), dtype=bool)  # Its comparisons are the guards.
        return real
    result = fn(*operands, **options)
    if fn in _ARITHMETIC:
        for item in result.flat if type(result) is np.ndarray else [result]:
            symbolic.apply(np.int64, item)  # It raises where NumPy's integers would wrap around.
    return _wrapped(symbolic, result)


def broadcast_shapes(*shapes: Any) -> tuple[object, ...]:
    """Return ``np.broadcast_shapes(*shapes)`` with its sizes kept dynamic."""
    real = np.broadcast_shapes(*transform(value_of, shapes))
    result: list[Any] = [1] * len(real)
    for shape in shapes:
        sizes = shape if isinstance(shape, (tuple, list)) else (shape,)
        for i, size in enumerate(sizes, len(real) - len(sizes)):
            if size < 0 or (size != 1 and result[i] != 1 and size != result[i]):
                raise ValueError  # NumPy has accepted these sizes. The comparisons are the guards.
            result[i] = size if result[i] == 1 else result[i]
    return tuple(
        x._xpc.symbolic.apply(int, x) if isinstance(x, NumberProxy) else int(x) for x in result
    )


def _objects(symbolic: SymbolicTracer, value: Any) -> Array | None:
    """Return an object array of Python's integers and proxies, or ``None`` for other data."""
    if type(value) is Integers:
        return value._items
    real = np.asarray(untraced(value))
    if real.size > MAX_ITEMS or (real.size and real.dtype.kind not in "ib"):
        return None
    items = real.astype(np.int64).astype(object)
    leaves = [x for leaf in walk(value) for x in _leaves(leaf)]
    for i, leaf in enumerate(leaves):
        if isinstance(leaf, NumberProxy):
            items[np.unravel_index(i, items.shape)] = symbolic.apply(int, leaf)
    return items


def _leaves(leaf: Any) -> list[object]:
    if isinstance(leaf, NumberProxy):
        return [leaf]
    return list((leaf._items if type(leaf) is Integers else np.asarray(leaf)).flat)


def _wrapped(symbolic: SymbolicTracer, result: Any) -> object:
    if type(result) is np.ndarray:
        return Integers(symbolic, result)
    return symbolic.apply(np.int64, result)


class Floats(ArrayProxy):
    """A proxy for a short parameter vector, as ``minimize`` passes beside tensors or JAX arrays."""

    _dtype = np.float64

    def __getitem__(self, index: Any) -> object:
        found = self._items[index]
        return Floats(self._symbolic, found) if type(found) is np.ndarray else found


def packed(vector: Array, items: Sequence[object]) -> object:
    """Return a proxy for `vector` if some of its `items` are proxies, and else `vector`."""
    number = next(filter(None, map(symbol_of, items)), None)
    if number is None:
        return vector
    return Floats(number.symbolic, np.fromiter(items, object, len(items)))
