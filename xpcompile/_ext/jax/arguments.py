"""Finds the arrays and numbers in a call, which a JAX trace replaces by tracers and proxies."""

import functools
from collections import deque
from collections.abc import Set
from types import FunctionType, MethodType, SimpleNamespace

import jax

from xpcompile._core.state.kinds import PROXY
from xpcompile._core.state.walk import PythonState
from xpcompile._core.util import interrupts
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
