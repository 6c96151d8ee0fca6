"""The table of rules, and the two ways to add one."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from xpcompile._core.util.aliases import Args, Function, Kwargs
from xpcompile._ext.numpy.lowering.operands import Unsupported, call, current
from xpcompile._ext.numpy.symbolic import array_of, dtype_of, is_view, leaves, real

F = TypeVar("F", bound=Function)
#: Each takes the arguments of its key, and returns what that is to return.
RULES: dict[Function, Function] = {}
#: NumPy's default for an argument that is to count as not given.
_NO_VALUE = inspect.signature(np.sum).parameters["keepdims"].default


def given(kwargs: Kwargs) -> Kwargs:
    return {name: x for name, x in kwargs.items() if x is not _NO_VALUE}


def decomposition(*functions: Function) -> Callable[[F], F]:
    """Add a rule that is written in NumPy's own terms, and so returns proxies."""

    def add(rule: F) -> F:
        RULES.update(dict.fromkeys(functions, rule))
        return rule

    return add


def primitive(*functions: Function) -> Callable[[F], F]:
    """Add a rule that returns a tensor, or several, with the right values and shapes.

    NumPy's function runs beside it and says the rest, such as the dtype. ``out=`` is seen to.
    """

    def add(rule: F) -> F:
        RULES.update({fn: functools.partial(with_out, fn, rule) for fn in functions})
        return rule

    return add


def with_out(fn: Function, rule: Function, /, *args: Any, out: Any = None, **kwargs: Any) -> Any:
    """Trace a call of `fn` by a rule that returns tensors, and assign the result to `out`."""
    result = apply(fn, rule, args, kwargs)
    if out is None:
        return result
    if out is Ellipsis:
        return call(np.asarray, result)
    (out,) = out if type(out) is tuple else (out,)
    # Into another dtype, NumPy may compute in another dtype too.
    if dtype_of(out) != dtype_of(result) or out.shape != result.shape:
        raise Unsupported
    call(np.copyto, out, result)
    return out


def apply(fn: Function, rule: Function, args: Args, kwargs: Kwargs) -> Any:
    """Return the proxies for what `rule` computes, each like its part of the result of `fn`."""
    tracer, operands = current(), list(leaves((args, kwargs)))
    made = rule(*args, **kwargs)
    with tracer.paused(), np.errstate(all="ignore"):
        expected = fn(*real(args), **real(kwargs))
    if not isinstance(made, Tensor):
        parts = [tracer.result(x, y, operands) for x, y in zip(made, expected, strict=True)]
        return getattr(type(expected), "_make", type(expected))(parts)
    for array in filter(None, map(array_of, operands)):
        if array.tensor is None and is_view(expected, array.value):
            tracer.tensor_of(array)  # The rule has had a copy of this constant.
            return apply(fn, rule, args, kwargs)
    return tracer.result(made, expected, operands)
