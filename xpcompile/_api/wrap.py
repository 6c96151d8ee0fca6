"""Proxies that send the calls of code which cannot be edited through `xp_compile`."""

import copy
import dataclasses
import enum
import functools
import importlib
import inspect
import uuid
from types import FunctionType, MethodType, ModuleType
from typing import Any, SupportsIndex, TypeVar

import numpy as np
import wrapt

from xpcompile._api import transfer
from xpcompile._api.decorator import compiled_function_of, front, is_resumable
from xpcompile._api.function import CompiledFunction
from xpcompile._api.sharing import compiled_form
from xpcompile._core.function.arguments import ATOMS
from xpcompile._core.function.options import IMPLIED, Options
from xpcompile._core.state.kinds import is_written_in_c
from xpcompile._core.util.aliases import Args, Function, Kwargs
from xpcompile._core.util.clones import clone_function
from xpcompile._core.util.ownership import is_library

T = TypeVar("T")


def wrap(target: T, /, **options: object) -> T:
    """Return a proxy for a module, class, instance or function, whose calls are compiled.

    Submodules, classes, functions and methods are wrapped as they are reached. Other attributes
    pass through, and `target` itself is left as it is. Proxies with the same options share a
    function's graphs and statistics.

    Parameters
    ----------
    target
        What to wrap.
    **options
        The options of `xp_compile`. NumPy input is compiled unless ``numpy="plain"``, though
        strict mode raises for it only if ``numpy="torch"`` is given.

    Examples
    --------
    >>> import numpy as np, scipy.stats, xpcompile
    >>> stats = xpcompile.wrap(scipy.stats)
    >>> stats.zscore(np.asarray([1.0, 3.0]))
    array([-1.,  1.])
    """
    if isinstance(target, tuple(ATOMS)):
        raise TypeError(f"wrap takes a module, class, instance or function, not {target!r}.")
    proxy: T = _proxy(_unwrapped(target), _Functions(Options.parse(options, IMPLIED)))
    return proxy


class _Functions:
    """The compiled functions that a proxy shares with every proxy reached from it."""

    def __init__(self, options: Options, token: str | None = None) -> None:
        self.options = options
        self._token = token
        self.compiled: dict[Function, Function] = {}

    def __reduce__(self) -> tuple[object, ...]:
        self._token = self._token or uuid.uuid4().hex
        return _restore_functions, (self._token, self.options)

    def get(self, fn: Function) -> Function:
        if fn not in self.compiled:
            self.compiled.setdefault(fn, compiled_form(fn, self.options))
        return self.compiled[fn]


def _restore_functions(token: str, options: Options) -> _Functions:
    return transfer.arrive(token, None, lambda: _Functions(options, token))


def _unwrapped(value: object) -> Any:
    return value.__wrapped__ if isinstance(value, _Proxy) else value


def _proxy(target: object, functions: _Functions) -> Any:
    """Return the proxy that suits `target`, or `target` itself if it is not to be wrapped."""
    if is_resumable(target) or (isinstance(target, type) and not _makes_objects(target)):
        return target
    if isinstance(target, type):
        base: type = _ClassProxy
    elif type(target) is FunctionType:
        base = _FunctionProxy
    else:
        base = _CallableProxy if callable(target) else _Proxy
    kind: Any = type(target)
    return _like(base, kind)(target, functions)


def _makes_objects(cls: type) -> bool:
    """Return whether `cls` makes objects to wrap, not values such as arrays, dtypes or errors."""
    is_value = issubclass(cls, (BaseException, enum.Enum)) or hasattr(cls, "__array__")
    return not is_value and not is_written_in_c(cls)


#: Python looks these up on the class, and `collections.abc` goes by whether they are there.
_PROTOCOLS = (
    "__aenter__ __aexit__ __aiter__ __anext__ __await__ __complex__ __contains__ __enter__ "
    "__exit__ __float__ __fspath__ __hash__ __index__ __int__ __iter__ __len__ __next__ "
    "__reversed__"
).split()
#: The protocols, other than those of `copy` and `pickle`, by which an object makes one like itself.
_COPIERS = ("__replace__", "__sklearn_clone__")


@functools.lru_cache(256)
def _like(base: type, kind: type) -> Any:
    """Return a subclass of the proxy class `base` with the name and the protocols of `kind`."""

    def forward(name: str) -> Function:
        return lambda self, *args: getattr(self.__wrapped__, name)(*args)

    offered = {name for name in _PROTOCOLS if getattr(kind, name, None) is not None}
    if hasattr(kind, "__getitem__") or "__iter__" in offered:  # Python has fallbacks on these.
        offered |= {name for name in ("__contains__", "__iter__") if not hasattr(kind, name)}
    members: dict[str, object] = {name: None for name in _PROTOCOLS if hasattr(base, name)}
    members |= {name: getattr(base, name, None) or forward(name) for name in offered}
    if dataclasses.is_dataclass(kind):
        members["__dataclass_fields__"] = kind.__dataclass_fields__
    return type(base)(kind.__name__, (base,), members)


class _Proxy(wrapt.ObjectProxy):  # type: ignore[misc]
    """Forwards to an object, and wraps its functions and classes as they are accessed."""

    def __init__(self, target: object, functions: _Functions) -> None:
        super().__init__(target)
        self._self_functions = functions
        self._self_members: dict[str, _Proxy] = {}

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_self_"):
            raise AttributeError(name)
        target = self.__wrapped__
        value = getattr(target, name)
        member = self._self_members.get(name)
        if member is not None:
            old = member.__wrapped__
            if old is value or (isinstance(value, MethodType) and old == value):
                return member
        if name in _COPIERS and not isinstance(target, type):
            return lambda *args, **kwargs: _proxy(value(*args, **kwargs), self._self_functions)
        if name.startswith("__") or not _is_wrapped_on_access(target, value):
            return value
        member = _proxy(value, self._self_functions)
        if isinstance(member, _Proxy):
            self._self_members[name] = member
        return member

    def _unwrap_arguments(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        """Replace each proxy that comes from the same `wrap` with its target."""

        def unwrap(x: Any) -> object:
            is_ours = isinstance(x, _Proxy) and x._self_functions is self._self_functions
            return x.__wrapped__ if is_ours else x

        return tuple(map(unwrap, args)), {name: unwrap(x) for name, x in kwargs.items()}

    def __repr__(self) -> str:
        return f"wrap({self.__wrapped__!r})"

    def __copy__(self) -> object:
        return self._copied(copy.copy)

    def __deepcopy__(self, memo: dict[int, object]) -> object:
        return self._copied(functools.partial(copy.deepcopy, memo=memo))

    def _copied(self, clone: Function) -> object:
        if isinstance(self.__wrapped__, ModuleType):
            return self
        return _proxy(clone(self.__wrapped__), self._self_functions)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        target = self.__wrapped__
        if isinstance(target, ModuleType):
            return _restore_module, (target.__name__, self._self_functions)
        return _proxy, (target, self._self_functions)


def _is_wrapped_on_access(owner: object, value: object) -> bool:
    if isinstance(value, (ModuleType, type)):
        return isinstance(owner, ModuleType)
    return inspect.isroutine(value) or isinstance(value, (np.ufunc, functools.partial))


def _restore_module(name: str, functions: _Functions) -> object:
    return _proxy(importlib.import_module(name), functions)


class _CallableProxy(_Proxy):
    """A proxy whose calls go to the compiled form of its target."""

    def __init__(self, target: Function, functions: _Functions) -> None:
        super().__init__(target, functions)
        # A method is compiled as its function, so that instances share graphs and none is kept.
        cls: Any = type(target)
        call = inspect.getattr_static(cls, "__call__", None)
        if inspect.isfunction(call):
            target = MethodType(_call_of(cls, call), target)
        if isinstance(target, MethodType):
            self._self_call: Function = MethodType(functions.get(target.__func__), target.__self__)
        else:
            self._self_call = functions.get(target)

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        call = self._self_call
        for value in (*args, *kwargs.values()) if kwargs else args:
            if issubclass(type(value), _Proxy):
                args, kwargs = self._unwrap_arguments(args, kwargs)
                break
        result = call(*args, **kwargs)
        if type(call) is MethodType and result is call.__self__:  # As `fit` returns.
            return _proxy(result, self._self_functions)
        return result


@functools.lru_cache(256)
def _call_of(cls: Any, call: FunctionType) -> FunctionType:
    """Return the ``__call__`` to compile for `cls`: a clone, if it inherits a library's.

    All of ``nn.Module`` share one ``__call__``. A clone gives a class its own name and stats.
    """
    if "__call__" in vars(cls) or compiled_function_of(call) or not is_library(call):
        return call
    own = clone_function(call)
    own.__qualname__ = f"{cls.__qualname__}.__call__"
    return own


def _of_compiled(name: str) -> property:
    return property(lambda self: getattr(self._self_call, name))


class _FunctionProxy(_CallableProxy):
    """A proxy for a Python function.

    cloudpickle and Dynamo take it for a function, so it shows them the code of the compiled one.
    """

    __code__, __globals__, __closure__, __defaults__, __kwdefaults__ = map(
        _of_compiled, ("__code__", "__globals__", "__closure__", "__defaults__", "__kwdefaults__")
    )

    def __get__(self, instance: object, owner: type | None = None) -> object:
        return self if instance is None else MethodType(self, instance)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        return _restore_function, (self.__wrapped__, compiled_function_of(self._self_call))


def _restore_function(target: Function, function: CompiledFunction) -> object:
    functions = _Functions(function.options)
    functions.compiled[target] = front(function)
    return _proxy(target, functions)


class _ClassProxy(_Proxy):
    """A proxy for a class, which wraps the instances that it creates."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self)  # `help` would hand anything that claims to be a class to `type` itself.

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        args, kwargs = self._unwrap_arguments(args, kwargs)
        return _proxy(self.__wrapped__(*args, **kwargs), self._self_functions)

    @property
    def __bases__(self) -> tuple[type]:
        return (self.__wrapped__,)  # `issubclass` follows these, if it does not get a real class.

    def __instancecheck__(self, instance: object) -> bool:
        return isinstance(instance, self.__wrapped__)

    def __subclasscheck__(self, subclass: type) -> bool:
        return issubclass(_unwrapped(subclass), self.__wrapped__)
