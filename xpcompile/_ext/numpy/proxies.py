"""The proxies that a function gets in the place of NumPy's arrays and scalars.

Neither is a subclass of NumPy's, whose memory C code would read unseen. So each use comes through a
method here, which hands it to the tracer as a call of one of NumPy's functions.
"""

import functools
import math
import operator
import sys
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np

from xpcompile._core.state.facts import Fact
from xpcompile._core.state.values import Conditions, Values
from xpcompile._core.util import advice, bytecode
from xpcompile._core.util.aliases import Args, Array, Function, Kwargs
from xpcompile._core.util.errors import Failure
from xpcompile._ext.loops.either import Either
from xpcompile._ext.numpy import methods
from xpcompile._ext.numpy.functions import BINARY
from xpcompile._ext.numpy.sparse import is_sparse_proxy
from xpcompile._ext.numpy.symbolic import NumpyProxy, SymbolicArray

#: The attributes that the guards decide.
_OF_TYPE = frozenset("__array_priority__ device dtype itemsize ndim".split())
#: With these, NumPy would read the memory.
_HIDDEN = ("__array_interface__", "__array_struct__", "__buffer__")
_OTHERS = "eq ne lt le gt ge neg pos abs invert getitem".split()


class _ArrayOrScalar(NumpyProxy):
    """What the proxies for arrays and for scalars share."""

    _xpc: SymbolicArray

    def _guard(self, fact: Fact, state: Values) -> Conditions:
        return self._xpc.tracer.inputs.guard(self, fact, state)

    def __getattribute__(self, name: str) -> Any:
        if name in ("_xpc", "__class__"):
            return object.__getattribute__(self, name)
        array = self._xpc
        is_protocol = name in ("__array_ufunc__", "__array_function__")
        if name in _HIDDEN or not (is_protocol or hasattr(type(array.value), name)):
            raise AttributeError(f"{type(array.value).__name__!r} object has no attribute {name!r}")
        if (
            name == "dtype"
            and bytecode.method_loaded((f := sys._getframe(1)).f_code, f.f_lasti, 1) == "type"
        ):
            # This is ``x.dtype.type(y)``, where the class would read a proxy in C.
            return SimpleNamespace(
                type=functools.partial(array.tracer.call, array.value.dtype.type)
            )
        if name in _OF_TYPE:
            return getattr(array.value, name)
        if name in methods.ATTRIBUTES:
            return array.tracer.call(methods.ATTRIBUTES[name], self)
        if name in methods.METHODS:
            return functools.partial(array.tracer.call, methods.METHODS[name], self)
        if hasattr(type(self), name):
            return object.__getattribute__(self, name)
        if callable(getattr(type(array.value), name)):
            cause = f"it calls the method {name} of an array"
            return lambda *args, **kwargs: getattr(_exported(self, cause), name)(*args, **kwargs)
        return getattr(_exported(self, f"it reads the attribute {name} of an array"), name)

    def __setattr__(self, name: str, value: object) -> None:
        if name != "shape" or not self._xpc.tracer.reshape_in_place(self, value):
            _refuse(self, f"it assigns to the attribute {name} of an array")

    # NumPy's protocols

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: object, **kwargs: object) -> Any:
        fn = ufunc if method == "__call__" else getattr(ufunc, method)
        return self._xpc.tracer.call(fn, *args, **kwargs)

    def __array_function__(self, fn: Function, types: object, args: Args, kwargs: Kwargs) -> Any:
        return self._xpc.tracer.call(fn, *args, **kwargs)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(_exported(self, "it hands an array to code in C"), dtype, copy=copy)

    def __array_namespace__(self, *, api_version: str | None = None) -> object:
        return self._xpc.value.__array_namespace__(api_version=api_version)

    # Sizes and layout

    @property
    def shape(self) -> tuple[Any, ...]:
        array = self._xpc
        is_traced = array.memory.is_traced and array.value.ndim and array.tracer.is_active
        return array.tracer.shape_of(self) if is_traced else array.value.shape

    @property
    def size(self) -> Any:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> Any:
        return self.size * self._xpc.value.itemsize

    @property
    def strides(self) -> Any:
        tuple(map(operator.index, self.shape))  # They follow from the sizes.
        self._xpc.tracer.require_true_layout(self._xpc)
        return self._xpc.value.strides

    @property
    def base(self) -> object:
        array = self._xpc
        if array.owns_data:
            return None
        if (
            array.view is not None
            and array.tracer.is_active
            and array.tracer.is_called_by_library()
        ):
            return NotImplemented  # It only asks whether there is one.
        return _exported(self, "it asks for the base of an array").base

    @property
    def flags(self) -> "_Flags":
        return _Flags(self)

    @property
    def flat(self) -> "_Flat":
        return _Flat(self)

    # Reading the data

    def item(self, *index: Any) -> Any:
        if index:
            return (self.flat[index[0]] if len(index) == 1 else self[index]).item()  # type: ignore[index]
        return self._xpc.tracer.read(self, "item")

    def tolist(self) -> Any:
        if not self._xpc.value.ndim:
            return self.item()
        return _known(self, "it converts an array to a list", advice.KEEP_ARRAY).tolist()

    def __round__(self, ndigits: int | None = None) -> Any:
        round(self._xpc.value.dtype.type(0) if self._xpc.value.shape == () else self._xpc.value)
        return int(np.rint(self)) if ndigits is None else np.round(self, ndigits)

    def __repr__(self) -> str:
        return repr(_as_text(self))

    def __str__(self) -> str:
        return str(_as_text(self))

    def __format__(self, spec: str) -> str:
        return format(_as_text(self), spec)

    def __copy__(self) -> Any:
        return self.copy("K")

    def __deepcopy__(self, memo: object) -> Any:
        return self.copy("K")

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _known(self, "it pickles an array").__reduce_ex__(protocol)


class TracedScalar(_ArrayOrScalar):
    """A proxy for one of NumPy's scalars, such as the ``np.float64`` that a sum gives."""

    __iter__ = None

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        labels = self._xpc.labels
        return str if labels is not None and labels.dtype.hasobject else type(self._xpc.value)

    def __hash__(self) -> int:
        return hash(_known(self, "it puts an element in a set, or looks one up in a dict"))


class TracedArray(_ArrayOrScalar):
    """A proxy for an ``ndarray``."""

    __hash__ = None  # type: ignore[assignment]

    def length(self) -> object:
        return self.shape[0] if self._xpc.value.ndim else len(self._xpc.value)

    def __len__(self) -> int:
        return operator.index(TracedArray.length(self))  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(len(self)))  # type: ignore[index]

    def __contains__(self, item: object) -> bool:
        return bool(np.any(self == item))

    def __setitem__(self, index: object, value: object) -> None:
        self._xpc.tracer.call(operator.setitem, self, index, value)


def proxy_for(array: SymbolicArray) -> Any:
    return (TracedArray if type(array.value) is np.ndarray else TracedScalar)(array)


class _Flags:
    """The ``flags`` of a proxy, which can only be read."""

    _proxy: _ArrayOrScalar

    def __init__(self, proxy: _ArrayOrScalar) -> None:
        vars(self)["_proxy"] = proxy

    def __getattr__(self, name: str) -> object:
        array = self._proxy._xpc
        if name.lower() in ("owndata", "o"):
            _known(self._proxy, "it asks whether an array owns its memory")
        elif name.lower() not in ("writeable", "w", "aligned", "a"):
            array.tracer.require_true_layout(array)
        return array.value.flags[name] if name.isupper() else getattr(array.value.flags, name)

    __getitem__ = __getattr__

    def __setattr__(self, name: str, value: object) -> None:
        _refuse(self._proxy, "it sets the flags of an array")

    __setitem__ = __setattr__


class _Flat:
    """The ``flat`` of a proxy."""

    def __init__(self, proxy: Any) -> None:
        self._proxy = proxy

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(len(self)))

    def __len__(self) -> int:
        return operator.index(self._proxy.size)

    def __getitem__(self, index: object) -> Any:
        return self._proxy.ravel()[index].copy()

    def __setitem__(self, index: object, value: Any) -> None:
        # NumPy repeats values that are too few, whereas this would raise.
        self._proxy._xpc.tracer.call(methods.set_flat, self._proxy, index, value)


def _refuse(proxy: _ArrayOrScalar, cause: str, remedy: str = "") -> NoReturn:
    proxy._xpc.tracer.escape(Failure(cause, remedy))


def _known(proxy: _ArrayOrScalar, cause: str, remedy: str = "") -> Any:
    """Return the value of a constant. For a traced array, end the trace with this `cause`."""
    array = proxy._xpc
    if array.memory.is_traced and array.tracer.is_active:
        _refuse(proxy, cause, remedy)
    return array.value


def _as_text(proxy: _ArrayOrScalar) -> Any:
    return _known(proxy, "it turns an array into text", advice.CALLBACK)


def _exported(proxy: _ArrayOrScalar, cause: str) -> Any:
    """Return the value of a constant, for code that may keep it or change it."""
    _known(proxy, cause)
    array = proxy._xpc
    return array.tracer.constants.export(array) if array.tracer.is_active else array.value


def _takes_over(other: object) -> bool:
    """Return whether NumPy leaves an operator to the other operand."""
    has_opted_out = getattr(type(other), "__array_ufunc__", ...) is None
    return has_opted_out or type(other) is Either or is_sparse_proxy(other)


def _add_methods() -> None:
    def calling(fn: Function, step: int = 1) -> Function:
        def method(self: _ArrayOrScalar, *others: object) -> object:
            if fn is not operator.getitem and any(map(_takes_over, others)):
                return NotImplemented
            return self._xpc.tracer.call(fn, *(self, *others)[::step])

        return method

    def reading(name: str) -> Function:
        return lambda self: self._xpc.tracer.read(self, name)

    for name in (*BINARY, *_OTHERS):
        setattr(_ArrayOrScalar, f"__{name}__", calling(getattr(operator, f"__{name}__")))
    for name in BINARY:
        setattr(_ArrayOrScalar, f"__r{name}__", calling(getattr(operator, f"__{name}__"), -1))
        setattr(TracedArray, f"__i{name}__", calling(getattr(operator, f"__i{name}__")))
    for name, step in (("__divmod__", 1), ("__rdivmod__", -1)):
        setattr(_ArrayOrScalar, name, calling(np.divmod, step))
    for name in ("__bool__", "__int__", "__index__", "__float__", "__complex__"):
        setattr(_ArrayOrScalar, name, reading(name))


_add_methods()
