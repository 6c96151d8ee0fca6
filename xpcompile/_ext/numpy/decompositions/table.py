"""The table of decompositions."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from xpcompile._core.util.aliases import Function, Kwargs
from xpcompile._ext.numpy.operands import call, need, record
from xpcompile._ext.numpy.symbolic import dtype_of

F = TypeVar("F", bound=Function)

#: Each takes the arguments of its key, and returns what that is to return.
DECOMPOSITIONS: dict[Function, Function] = {}
#: NumPy's default for an argument that is to count as not given.
_NO_VALUE = inspect.signature(np.sum).parameters["keepdims"].default


def given(kwargs: Kwargs) -> Kwargs:
    return {name: x for name, x in kwargs.items() if x is not _NO_VALUE}


def decomposition(*functions: Function) -> Callable[[F], F]:
    """Add the decomposition of some functions."""

    def add(rule: F) -> F:
        DECOMPOSITIONS.update(dict.fromkeys(functions, rule))
        return rule

    return add


def with_out(fn: Function, /, *args: Any, out: Any = None, **kwargs: Any) -> Any:
    """Trace a call of a primitive, and assign the result to `out`."""
    return assigned(out, record(fn, *args, **kwargs))


def assigned(out: Any, result: Any) -> Any:
    """Return what a function gives for its `result`, if it has been asked to put that in `out`."""
    if out is None:
        return result
    if out is Ellipsis:
        return call(np.asarray, result)
    (out,) = out if type(out) is tuple else (out,)
    # Into another dtype, NumPy may compute in another dtype too.
    need(dtype_of(out) == dtype_of(result) and out.shape == result.shape)
    call(np.copyto, out, result)
    return out
