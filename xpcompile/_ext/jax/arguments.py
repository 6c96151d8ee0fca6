"""Finds the arrays and numbers in a call, which a JAX trace replaces by tracers and proxies."""

import functools
import weakref
from collections import deque
from collections.abc import Iterable, Set
from types import FunctionType, MethodType, SimpleNamespace

import jax

from xpcompile._core.function.job import Job
from xpcompile._core.state.kinds import PROXY
from xpcompile._core.state.walk import PythonState
from xpcompile._core.util import interrupts
from xpcompile._core.util.advice import ForCaller
from xpcompile._core.util.aliases import Args, Array, Kwargs
from xpcompile._core.util.arrays import fingerprint
from xpcompile._core.util.errors import Failure
from xpcompile._core.util.ownership import Owner, is_installed, owner_of

_CONTAINERS = (tuple, list, dict, deque, SimpleNamespace, MethodType, functools.partial)


def is_tracer(value: object) -> bool:
    return issubclass(type(value), jax.core.Tracer)


def is_array(value: object) -> bool:
    """Return whether `value` is an array of JAX's, traced or not."""
    return not issubclass(type(value), PROXY) and isinstance(value, jax.Array)


def may_hold_arrays(value: object) -> bool:
    """Return whether to look into a value: a container, a closure, or an instance with data."""
    kind = type(value)
    if type(value) is FunctionType:
        return "<locals>" in value.__qualname__ and not is_installed(value)
    is_pytree = issubclass(kind, _CONTAINERS) or hasattr(kind, "tree_flatten")
    return is_pytree or (owner_of(kind) is not Owner.PLATFORM and not issubclass(kind, Set))


def named_objects(fn: object) -> frozenset[int]:
    """Return the ids of the objects that a function can reach without its arguments.

    It could tell one of those from a copy, so no tracer is put inside them.
    """
    state = PythonState(is_array=is_array, follows_libraries=True, makes_guards=False)
    with interrupts.suppress(Exception):  # The trace will report it.
        state.add_function(fn)
    return frozenset(key for key, (x, _) in state.protected.items() if type(x) is not tuple)


#: By its id, each NumPy array that a trace has converted, with a fingerprint of its data then.
_converted: dict[int, tuple["weakref.ref[Array]", bytes]] = {}


def require_unchanged(constants: Iterable[Array]) -> None:
    """Raise if JAX may have given a trace the old data of one of these NumPy arrays.

    JAX caches the conversion of an array to 32 bits by its identity, for as long as a graph lives.
    """
    for array in constants:
        if array.dtype.kind in "iufc" and jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype:
            key, data = id(array), fingerprint(array)
            reference = weakref.ref(array, functools.partial(_converted.pop, key))
            if _converted.setdefault(key, (reference, data))[1] != data:
                cause = "it captures a NumPy array that has been changed in place"
                raise Failure(cause, ForCaller("Pass it as a JAX array."))


def holds_tracers(job: Job, args: Args, kwargs: Kwargs) -> bool:
    """Return whether a call can reach a tracer of the user's, as in a closure under ``grad``."""
    state = PythonState(is_array=is_array, makes_guards=False)
    with interrupts.suppress(Exception):  # The trace will report it.
        state.add_call(job, args, kwargs)
    return any(map(is_tracer, state.tensors().values()))
