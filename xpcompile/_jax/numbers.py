"""Decides whether Python numbers may be inputs of a graph, where they are 0-d arrays."""

from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params

from xpcompile._core import context
from xpcompile._core.compare import assert_same
from xpcompile._jax.trace import Trace
from xpcompile._jax.values import Arguments

#: What Python computes otherwise than an array does: it has no overflow, and raises on zero.
_ALWAYS = ("pow", "rem", "shift_left")
_ON_INTEGERS = ("mul", "integer_pow")
_IN_SINGLE_PRECISION = ("add", "sub")


def fits(number: int | float) -> bool:
    """Whether a number survives becoming a 32-bit array."""
    if type(number) is int:
        return abs(number) < 2**30
    return not (0 < abs(number) < 1e-37 or 1e38 < abs(number) < np.inf)


def _may_refuse_integer(equation: JaxprEqn) -> bool:
    """JAX raises for a Python integer that is a negative exponent, or does not fit its dtype."""
    if equation.primitive.name == "shift_right_logical":  # A power of integers, by squaring.
        return True
    last: Any = equation.invars[-1] if equation.invars else None
    if last is None or isinstance(last, Literal) or not getattr(last.aval, "weak_type", False):
        return False
    if last.aval.shape or last.aval.dtype.kind != "i":
        return False
    if equation.primitive.name == "convert_element_type":
        dtype = np.dtype(equation.params["new_dtype"])
        return bool(dtype.kind == "u" or (dtype.kind == "i" and dtype.itemsize < 4))
    return equation.primitive.name == "pow"


def _risky_arithmetic(jaxpr: Jaxpr) -> int:
    """How many operations on nothing but Python's numbers might differ from Python's."""
    count = 0
    for equation in jaxpr.eqns:
        count += sum(map(_risky_arithmetic, jaxprs_in_params(equation.params)))
        operands, name = equation.invars, equation.primitive.name
        avals: list[Any] = [x.aval for x in operands]
        count += _may_refuse_integer(equation)
        if not avals or not all(getattr(x, "weak_type", 0) and not x.shape for x in avals):
            continue
        dtype = avals[0].dtype
        count += (
            name in _ALWAYS
            or (name == "div" and not isinstance(operands[1], Literal))
            or (name in _ON_INTEGERS and (dtype.kind == "i" or equation.params.get("y", 0) < 0))
            or (name in _IN_SINGLE_PRECISION and dtype == np.float32)
        )
    return count


def is_faithful(graph: Trace, static: Trace, given: Arguments, *, same_types: bool) -> bool:
    """Whether `graph` treats its numbers as `static` does, in which they are all constants."""
    if graph.outputs != static.outputs:  # A number that it returns has become an array.
        return False
    used = {id(x) for equation in graph.jaxpr.eqns for x in equation.invars}
    if not used.issuperset(map(id, graph.jaxpr.invars[len(given.arrays) : -1])):
        return False  # Only Python has looked at it, and may have taken it for an array.
    if _risky_arithmetic(graph.jaxpr) > _risky_arithmetic(static.jaxpr):
        return False
    if not same_types or graph.donated or not all(fits(static.numbers[i]) for i in graph.dynamic):
        return True
    # The function may have asked for the type of a number, or put it in a string.
    numbers = [static.numbers[i] if i in graph.dynamic else x for i, x in enumerate(given.numbers)]
    if repr(numbers) != repr(list(static.numbers)):
        return True
    with context.changed(replay=context.Replay(rehearsal=True)):
        actual, expected = jax.block_until_ready([g.run(given, numbers) for g in (graph, static)])
    try:
        assert_same(actual, expected, "the result")
    except AssertionError:
        return False
    return True
