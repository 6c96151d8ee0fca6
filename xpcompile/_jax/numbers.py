"""Follows Python's numbers through a trace. One that meets an array becomes an input."""

import sys
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params

from xpcompile._numbers.follower import Follower
from xpcompile._numbers.stand_ins import Followed, StandIn
from xpcompile._numbers.variation import Position

#: Below this, an integer and its negative fit the 32 bits that JAX may give it.
_MAX_INTEGER = 2**31


class _Number(StandIn):
    """JAX's functions ask for ``__jax_array__``, or else flatten it as a tree."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """JAX itself would read the value of a ``float``, so it is told the truth."""
        is_jax = str(sys._getframe(2).f_globals.get("__name__")).startswith("jax.")
        return _Number if is_jax else type(self._xp.value)

    def __getattr__(self, name: str) -> object:
        number: Any = self._xp
        if name == "__jax_array__":
            return lambda: number.follower.array_for(number)
        if name == "aval":  # It says that a Python number is weakly typed.
            return jax.typeof(number.value)
        raise AttributeError(name)


jax.tree_util.register_pytree_node(
    _Number, lambda number: ([number.__jax_array__()], None), lambda _, leaves: leaves[0]
)


class JaxFollower(Follower):
    """`inputs` are the arrays for some of the script's numbers, by their names."""

    def __init__(self, inputs: Mapping[str, jax.Array]) -> None:
        super().__init__()
        self._inputs = inputs
        #: The numbers that have met an array, and what the latest of them depends on.
        self.wanted: dict[str, Followed] = {}
        self.latest: frozenset[Position] = frozenset()

    def stand_in(self, number: Followed) -> Any:
        return _Number(number)

    def array_for(self, number: Followed) -> jax.Array:
        """A number that is no input yet is a constant, in a trace that only finds the inputs."""
        if not self.active:
            return jnp.asarray(number.value)
        is_integer = isinstance(number.value, (int, np.integer))
        if is_integer and not abs(self.stand_in(number)) < _MAX_INTEGER:
            return jnp.asarray(self.pin(number))
        self.wanted[number.name], self.latest = number, number.origins
        return (
            self._inputs[number.name] if number.name in self._inputs else jnp.asarray(number.value)
        )


def missed_refusals(jaxpr: Jaxpr) -> int:
    """How many operations would accept a traced integer where JAX may refuse a Python one."""
    return sum(
        _may_refuse_integer(x) + sum(map(missed_refusals, jaxprs_in_params(x.params)))
        for x in jaxpr.eqns
    )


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


def float_dtypes(jaxpr: Jaxpr) -> set[object]:
    """The precisions in which it computes with arrays that are no scalars."""
    avals: list[Any] = [x.aval for equation in jaxpr.eqns for x in equation.outvars]
    own = {
        x.dtype for x in avals if getattr(x, "shape", ()) and jnp.issubdtype(x.dtype, jnp.inexact)
    }
    inner = (x for equation in jaxpr.eqns for x in jaxprs_in_params(equation.params))
    return own.union(*map(float_dtypes, inner))
