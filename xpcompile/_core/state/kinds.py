"""Says which kinds of object, and which functions written in C, hide nothing from the guards.

These are allowlists: if the user's code uses anything else, the call is not compiled.
"""

import functools
import random
import sys
import types
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
import wrapt

from xpcompile._core.util.arrays import has_type
from xpcompile._core.util.errors import Failure

#: The class of a function that `functools.lru_cache` has wrapped.
CACHED = type(functools.cache(int))

#: The base class of wrapt's proxies.
PROXY: type = getattr(wrapt, "BaseObjectProxy", wrapt.ObjectProxy)
#: The packages whose functions in C depend on their arguments alone, or on settings with a getter.
_PURE = frozenset(
    "abc bisect builtins cmath collections contextvars datetime decimal functools heapq itertools "
    "jax jaxlib math numpy operator re scipy sre struct torch typing warnings weakref wrapt".split()
)
#: The built-in functions that see what no guard does: an object's address, or names in a string.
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
#: How many parameters come before ``out``, in the methods of NumPy's arrays and ufuncs.
_BEFORE_OUT = {
    **dict.fromkeys("all any argmax argmin choose dot max min round".split(), 1),
    **dict.fromkeys("clip compress cumprod cumsum mean prod std sum take var".split(), 2),
    "accumulate": 3,
    "reduce": 3,
    "reduceat": 4,
    "trace": 4,
}
_GETTERS = ("get", "is_", "are_", "current_", "main_thread")


def position_of_out(function: Any) -> int:
    """Return where a ufunc or a method of NumPy's takes its output. For others it is very large."""
    if has_type(function, np.ufunc):
        return int(function.nin)
    is_method = type(function) is types.BuiltinMethodType
    if is_method and has_type(function.__self__, (np.ndarray, np.ufunc)):
        return _BEFORE_OUT.get(function.__name__, sys.maxsize)
    return sys.maxsize


def module_of(function: Callable[..., object]) -> str:
    """Return the name of the module that a function or method written in C belongs to."""
    owner = getattr(function, "__self__", None)
    if owner is None or isinstance(owner, ModuleType):
        home = getattr(owner, "__name__", None) or getattr(function, "__module__", None)
        return str(home or getattr(function, "__objclass__", type(function)).__module__)
    cls = owner if isinstance(owner, type) else type(owner)
    return next((base for base in cls.__mro__ if function.__name__ in vars(base)), cls).__module__


def is_pure(function: Callable[..., object]) -> bool:
    """Return whether a callable that is written in C depends on no hidden state."""
    package = module_of(function).lstrip("_").partition(".")[0]
    if package == "builtins":
        return getattr(function, "__qualname__", None) not in UNGUARDABLE
    is_lock_method = is_lock(getattr(function, "__self__", None))
    return package in _PURE or (is_lock_method and function.__name__ in ("__enter__", "__exit__"))


def is_pure_class(cls: type) -> bool:
    """Return whether a new instance of a class written in C depends on the arguments alone."""
    package = cls.__module__.lstrip("_").partition(".")[0]
    return package in (*_PURE, "array", "ml_dtypes", "types")


def is_lock(value: object) -> bool:
    return type(value).__module__ == "_thread" and type(value).__name__ in ("lock", "RLock")


def is_getter(function: object) -> bool:
    """Return whether a function of Python's, NumPy's or torch's may read a setting, by its name."""
    owner = getattr(function, "__self__", None)
    name = str(getattr(function, "__name__", "")).lstrip("_")
    return (owner is None or isinstance(owner, ModuleType)) and name.startswith(_GETTERS)


def is_bound_builtin(value: object) -> bool:
    """Return whether `value` is a bound method that is written in C, such as ``seen.append``."""
    if type(value) is types.MethodWrapperType:
        return True
    return type(value) is types.BuiltinMethodType and hasattr(type(value.__self__), value.__name__)


def is_mutator(function: object) -> bool:
    """Return whether `function` is a bound method written in C that changes its instance."""
    return is_bound_builtin(function) and getattr(function, "__name__", None) in MUTATORS


def not_understood(label: str, value: object) -> Failure:
    """Return the failure for the use of an object whose state cannot be guarded."""
    return Failure(
        f"it uses {label}, a {type(value).__name__} whose state cannot be guarded",
        "Take what is needed out of it beforehand, and pass that in.",
    )


def torch_classes(*names: str) -> tuple[type, ...]:
    """Return some of torch's classes, or none if it is not imported and so has no instances."""
    scope = getattr(sys.modules.get("torch"), "__dict__", {})
    return tuple(scope[name] for name in names if name in scope)


def is_tensor(value: object) -> bool:
    return issubclass(type(value), torch_classes("Tensor"))


def is_generator(value: object) -> bool:
    """Return whether `value` is a generator of random numbers."""
    classes = random.Random, np.random.RandomState, np.random.Generator, *torch_classes("Generator")
    return isinstance(value, classes)


def is_sealed(kind: type) -> bool:
    """Return whether instances of a class are guarded by identity, and never looked into.

    That goes for xpcompile's objects, for torch's operators, which hold only caches, and for JAX's
    objects, which are immutable. Containers among them are looked into all the same.
    """
    package = str(kind.__module__).partition(".")[0]
    if package == "torch":
        return hasattr(kind, "overloadpacket") or hasattr(kind, "overloads")
    if package not in ("jax", "jaxlib", "xpcompile"):
        return False
    return not (issubclass(kind, (functools.partial, tuple)) or hasattr(kind, "tree_flatten"))


# Where the instances of a class keep their fields


_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9


def is_written_in_c(cls: type) -> bool:
    return bool(cls.__flags__ & _IMMUTABLE_TYPE or not cls.__flags__ & _HEAP_TYPE)


@functools.lru_cache(1024)
def _adds_fields(cls: type) -> bool:
    """Return whether a class is written in C, and gives its instances more fields than its base."""
    sizes = {(x.__basicsize__, x.__itemsize__) for x in (cls, cls.__base__ or cls)}
    # Some tools for extensions make classes that have the flags of one written in Python.
    has_members = not vars(cls).keys().isdisjoint(("__slots__", "__dict__", "__weakref__"))
    return len(sizes) > 1 and (is_written_in_c(cls) or not has_members)


def bases_in_c(cls: type) -> set[type]:
    """Return the classes in the MRO that add fields in C, outside any slot or ``__dict__``."""
    return {base for base in cls.__mro__ if _adds_fields(base)}


def slots_of(cls: type) -> list[str]:
    """Return the names of the slots of a class and its bases."""
    classes = [base for base in cls.__mro__ if "__slots__" in vars(base)]
    members = [pair for base in classes for pair in vars(base).items()]
    return [name for name, member in members if type(member) is types.MemberDescriptorType]
