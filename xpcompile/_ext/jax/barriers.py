"""Keeps XLA from rewriting pairs of operations by rules that hold for real numbers only.

Its simplifier folds ``log(exp(x))`` to `x`, and ``(x + c) - c`` too. Without that pass, some
kernels take 19 times as long. So a barrier stands between just the two operations of such a pair.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

#: For each operation, those that XLA merges it with when they make its operands.
_MERGED = {
    "log": ("exp", "pow", "integer_pow"),
    "mul": ("exp",),
    "div": ("exp", "pow", "div"),
    "pow": ("exp", "pow"),
    "sqrt": ("mul", "integer_pow", "square"),
}
#: The groups of operations whose constants XLA gathers into one.
_GATHERED = ({"add", "sub"}, {"mul", "div"})


def fenced(value: Any) -> Any:
    """Return a jaxpr with barriers. `value` may also be any parameter of an operation."""
    if type(value) is tuple:
        return tuple(map(fenced, value))
    if isinstance(value, ClosedJaxpr) and value.jaxpr is not value:
        return value.replace(jaxpr=fenced(value.jaxpr))
    if not isinstance(value, Jaxpr):
        return value
    makers: dict[object, JaxprEqn] = {}
    constants = set(value.constvars)

    def is_constant(x: Any) -> bool:
        return isinstance(x, Literal) or x in constants

    equations = []
    for equation in value.eqns:
        operands = list(equation.invars)
        for i, x in enumerate(operands):
            is_merged = (
                not is_constant(x) and x in makers and _merges(makers[x], equation, is_constant)
            )
            if is_merged or (i and is_constant(x) and _divides_sum(equation, makers)):
                equations.append(_barrier(x))
                (operands[i],) = equations[-1].outvars
        params = {name: fenced(x) for name, x in equation.params.items()}
        equations.append(equation.replace(invars=operands, params=params))
        makers |= dict.fromkeys(equation.outvars, equation)
        if all(map(is_constant, equation.invars)):
            constants.update(equation.outvars)
    return value.replace(eqns=equations)


def _merges(first: JaxprEqn, second: JaxprEqn, is_constant: Callable[[Any], bool]) -> bool:
    names = first.primitive.name, second.primitive.name
    has_constants = all(any(map(is_constant, each.invars)) for each in (first, second))
    is_gathered = has_constants and any(group.issuperset(names) for group in _GATHERED)
    is_merged = is_gathered or names[0] in _MERGED.get(names[1], ())
    return is_merged and jnp.issubdtype(first.outvars[0].aval.dtype, jnp.inexact)  # type: ignore[attr-defined]


def _divides_sum(equation: JaxprEqn, makers: dict[object, JaxprEqn]) -> bool:
    """Return whether an equation is the operator ``/`` on a sum.

    XLA multiplies by a constant's reciprocal. So does a plain ``mean``, but not a plain ``/``.
    """
    total, stack = equation.invars[0], equation.source_info.traceback
    if equation.primitive.name != "div" or isinstance(total, Literal) or total not in makers:
        return False
    frames: list[Any] = stack.frames if stack else []
    is_operator = any("truediv" in frame.function_name for frame in frames)
    return is_operator and makers[total].primitive.name == "reduce_sum"


def _barrier(x: Any) -> JaxprEqn:
    example = jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype, weak_type=x.aval.weak_type)
    (equation,) = jax.make_jaxpr(jax.lax.optimization_barrier)(example).eqns
    barrier: JaxprEqn = equation.replace(invars=[x], outvars=[Var(x.aval)])
    return barrier
