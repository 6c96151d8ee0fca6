"""Which kinds of object, and which functions written in C, hide nothing from the guards.

These are lists of what is understood. The user's code may not use anything else in a graph.
"""

import functools
import types
from collections.abc import Callable
from types import ModuleType

from xpcompile._core.util.errors import Failure

#: The class of a function with a cache.
CACHED = type(functools.cache(int))
#: The packages whose functions in C depend on their arguments alone, or on settings with a getter.
_PURE = frozenset(
    "abc bisect builtins cmath collections contextvars datetime decimal functools heapq itertools "
    "jax jaxlib math numpy operator re scipy sre struct torch typing warnings weakref wrapt".split()
)
#: The built-in functions that see what no guard does: where an object lies, or names in a string.
UNGUARDABLE = frozenset({"__import__", "eval", "exec", "globals", "hash", "id"})
#: The methods of containers, NumPy's arrays and context variables that change them.
MUTATORS = frozenset(
    "__delattr__ __delitem__ __setattr__ __setitem__ add append appendleft byteswap clear "
    "difference_update discard extend extendleft fill insert intersection_update move_to_end "
    "partition pop popitem popleft put remove reset resize reverse rotate set setdefault setfield "
    "setflags sort subtract symmetric_difference_update update cache_clear".split()
)
#: The functions of NumPy that change their first argument.
NUMPY_WRITERS = ("at", "copyto", "fill_diagonal", "place", "put", "put_along_axis", "putmask")
_GETTERS = ("get", "is_", "are_", "current_")


def module_of(function: Callable[..., object]) -> str:
    """The module that a function or method written in C belongs to."""
    owner = getattr(function, "__self__", None)
    if owner is None or isinstance(owner, ModuleType):
        home = getattr(owner, "__name__", None) or getattr(function, "__module__", None)
        return str(home or getattr(function, "__objclass__", type(function)).__module__)
    cls = owner if isinstance(owner, type) else type(owner)
    return next((base for base in cls.__mro__ if function.__name__ in vars(base)), cls).__module__


def is_pure(function: Callable[..., object]) -> bool:
    """Whether a callable that is written in C keeps no state out of sight."""
    package = module_of(function).lstrip("_").partition(".")[0]
    if package == "builtins":
        return getattr(function, "__qualname__", None) not in UNGUARDABLE
    is_lock_method = is_lock(getattr(function, "__self__", None))
    return package in _PURE or (is_lock_method and function.__name__ in ("__enter__", "__exit__"))


def is_pure_class(cls: type) -> bool:
    """Whether making an instance of a class that is written in C depends on the arguments alone."""
    package = cls.__module__.lstrip("_").partition(".")[0]
    return package in (*_PURE, "array", "ml_dtypes", "types")


def is_lock(value: object) -> bool:
    return type(value).__module__ == "_thread" and type(value).__name__ in ("lock", "RLock")


def is_getter(function: object) -> bool:
    """Whether a function of Python's, NumPy's or torch's may be one that reads a setting."""
    owner = getattr(function, "__self__", None)
    name = str(getattr(function, "__name__", "")).lstrip("_")
    return (owner is None or isinstance(owner, ModuleType)) and name.startswith(_GETTERS)


def is_bound_builtin(value: object) -> bool:
    """Whether `value` is a method written in C with its instance, such as ``seen.append``."""
    if type(value) is types.MethodWrapperType:
        return True
    return type(value) is types.BuiltinMethodType and hasattr(type(value.__self__), value.__name__)


def is_mutator(function: object) -> bool:
    """Whether `function` is a method written in C that changes its instance."""
    return is_bound_builtin(function) and getattr(function, "__name__", None) in MUTATORS


def not_understood(label: str, value: object) -> Failure:
    return Failure(
        f"it uses {label}, a {type(value).__name__} whose state cannot be guarded",
        "Take what is needed out of it beforehand, and pass that in.",
    )
