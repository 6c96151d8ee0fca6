"""The proxy that a function gets in the place of a dynamic number.

It is no subclass of `int` or `float`, whose value C code would read unseen. So each use comes
through a method here, which either tells the symbolic tracer what has been computed, or specializes
the number. `isinstance` takes it for the number itself, and `substitution` handles `type`.
"""

from __future__ import annotations

import math
import operator
import sys
from typing import TYPE_CHECKING, Any

import numpy as np

from xpcompile._core.function.numbers import is_number
from xpcompile._core.ir import expressions as ex
from xpcompile._core.ir.numbers import Position
from xpcompile._core.state.facts import Fact
from xpcompile._core.state.values import Conditions, Placeholder, Values
from xpcompile._core.util import bytecode
from xpcompile._core.util.aliases import Args, Function, Kwargs

if TYPE_CHECKING:
    from xpcompile._ext.dynamic.symbolic import SymbolicTracer

#: The attributes of a NumPy scalar that depend only on its type.
_OF_TYPE = frozenset("dtype imag itemsize nbytes ndim shape size".split())
_PURE_METHODS = frozenset("bit_count bit_length conjugate is_integer item".split())
_PARTS = {name: operator.attrgetter(name) for name in ("real", "imag")}
_PREDICATES = ("isfinite", "isinf", "isnan")
_NUMPY_PROTOCOLS = ("__array__", "__array_function__", "__array_ufunc__")
_OWN = frozenset({"__class__", "_xpc", *_NUMPY_PROTOCOLS})

#: The symbol of each binary operator, by the name of its method.
BINARY = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "truediv": "/",
    "floordiv": "//",
    "mod": "%",
    "pow": "**",
    "lshift": "<<",
    "rshift": ">>",
    "and": "&",
    "or": "|",
    "xor": "^",
    "eq": "==",
    "ne": "!=",
    "lt": "<",
    "le": "<=",
    "gt": ">",
    "ge": ">=",
}
_OTHERS: dict[str, Function] = {
    **{name: getattr(operator, name) for name in ("neg", "pos", "invert")},
    **{name: getattr(math, name) for name in ("floor", "ceil", "trunc")},
    "abs": abs,
    "round": round,
    "bool": bool,
}
#: Python insists that these return a concrete value.
_SPECIALIZING: dict[str, Function] = {
    **{kind.__name__: kind for kind in (int, complex, str, repr, format)},
    "index": operator.index,
    "reduce_ex": lambda value, protocol: (type(value), (value,)),
}


class SymbolicNumber:
    """The state of a proxy, which is kept apart so that the proxy shows only a number's attributes.

    `value` is the number in the traced call. `origins` are the positions that it may depend on.
    """

    def __init__(
        self, symbolic: SymbolicTracer, value: Any, name: str, origins: frozenset[Position]
    ) -> None:
        self.symbolic, self.value, self.origins = symbolic, value, origins
        #: Its name in the prologue.
        self.name = name
        #: The function and the operands that it has come from.
        self.made: tuple[Any, ...] = ()
        #: The graph's value for it, if it is data-dependent. Then it has no name.
        self.holder: Any = None
        #: A lower bound, if it is the counter of a loop.
        self.least: int | None = None


class NumberProxy(Placeholder):
    """A proxy for a dynamic number. `_add_methods` gives it its operators."""

    _xpc: SymbolicNumber

    def __init__(self, number: SymbolicNumber) -> None:
        self._xpc = number

    def _guard(self, fact: Fact, state: Values) -> Conditions:
        # Any guards on its value are in the `NumberPrologue`.
        return (ex.same(ex.call(type, fact.variable), self.__class__),)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._xpc.value)

    def __getattribute__(self, name: str) -> Any:
        if name in _OWN:
            return object.__getattribute__(self, name)
        number = self._xpc
        real = getattr(number.value, name)
        if name in vars(NumberProxy):
            return object.__getattribute__(self, name)
        if name.startswith("__array"):  # NumPy would read the memory of one of its scalars.
            raise AttributeError(name)
        if name in _PARTS and isinstance(number.value, complex):
            return number.symbolic.apply(_PARTS[name], self)
        if name in ("real", "numerator"):
            return self
        if name in _PURE_METHODS:
            return lambda: number.symbolic.apply(getattr(type(number.value), name), self)
        if name not in _OF_TYPE:
            number.symbolic.specialize(number)
        return real

    def __float__(self) -> float:
        """Specialize the number, unless uncloned code is only asking ``math.isnan`` or its like."""
        number, frame = self._xpc, sys._getframe(1)
        name, attribute = bytecode.unary_callee(frame.f_code, frame.f_lasti) or ("", "")
        if attribute not in _PREDICATES or dict.get(frame.f_globals, name) is not math:
            return float(number.symbolic.specialize(number))
        bool(number.symbolic.apply(getattr(math, attribute), self))
        return float(number.value)

    def __hash__(self) -> int:
        return self._xpc.symbolic.hash(self._xpc)

    def __array__(self, dtype: Any = None, copy: object = None) -> Any:
        return np.array(self._xpc.symbolic.specialize(self._xpc), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: object, **kwargs: object) -> Any:
        fn = ufunc if method == "__call__" else getattr(ufunc, method)
        return self._xpc.symbolic.with_numpy(fn, args, kwargs)

    def __array_function__(self, fn: Function, types: object, args: Args, kwargs: Kwargs) -> Any:
        return self._xpc.symbolic.with_numpy(fn, args, kwargs)


def symbol_of(value: object) -> SymbolicNumber | None:
    return value._xpc if isinstance(value, NumberProxy) else None


def is_data_dependent(value: object) -> bool:
    """Return whether `value` is a proxy for a number that depends on the data."""
    return isinstance(value, NumberProxy) and value._xpc.holder is not None


def value_of(value: Any) -> Any:
    """Return the value of a proxy without adding a guard, or else `value` itself."""
    return value._xpc.value if isinstance(value, NumberProxy) else value


def is_plain_number(value: object) -> bool:
    """Return whether it is Python's or NumPy's number. A subclass may have its own arithmetic."""
    kind = type(value_of(value))
    return is_number(value) and kind.__module__ in ("builtins", "numpy")


def _binary(fn: Function, *, is_reflected: bool) -> Function:
    def method(self: NumberProxy, other: object) -> object:
        operands = (other, self) if is_reflected else (self, other)
        return self._xpc.symbolic.apply(fn, *operands) if is_number(other) else NotImplemented

    return method


def _tracing(fn: Function) -> Function:
    return lambda self, *args: self._xpc.symbolic.apply(fn, self, *args)


def _specializing(fn: Function) -> Function:
    def method(self: NumberProxy, *args: object) -> object:
        result = fn(self._xpc.value, *args)  # If it raises, it has asked only for the type.
        self._xpc.symbolic.specialize(self._xpc)
        return result

    return method


def _add_methods() -> None:
    binary = {name: getattr(operator, f"__{name}__") for name in BINARY} | {"divmod": divmod}
    for name, fn in binary.items():
        setattr(NumberProxy, f"__{name}__", _binary(fn, is_reflected=False))
        if hasattr(int, f"__r{name}__"):
            setattr(NumberProxy, f"__r{name}__", _binary(fn, is_reflected=True))
    for table, make in ((_OTHERS, _tracing), (_SPECIALIZING, _specializing)):
        for name, fn in table.items():
            setattr(NumberProxy, f"__{name}__", make(fn))


_add_methods()
