"""Follows Python's numbers through a trace. One that meets an array becomes an input."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params

from xpcompile._numbers.follower import Follower
from xpcompile._numbers.integers import has_stand_ins
from xpcompile._numbers.stand_ins import Followed, StandIn
from xpcompile._numbers.variation import Position

#: Below this, an integer and its negative fit the 32 bits that JAX may give it.
_MAX_INTEGER = 2**31


#: The parts of JAX whose functions compute with their arguments, rather than pass them on.
_COMPUTING = tuple(f"jax._src.{x}" for x in "array core lax nn numpy random scipy".split())


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_jax(frame: FrameType | None) -> bool:
    return frame is not None and _module(frame).startswith("jax.")


class _Leaf(StandIn):
    """Most of JAX's functions ask for ``__jax_array__``."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """JAX itself would read the value of a ``float``, so it is told the truth."""
        return type(self) if _is_jax(sys._getframe(2)) else type(self._xp.value)

    def __getattr__(self, name: str) -> object:
        number: Any = self._xp
        if name == "__jax_array__":
            return lambda: number.follower.array_for(number)
        if name == "aval":  # It says that a Python number is weakly typed.
            return jax.typeof(number.value)
        raise AttributeError(name)


class _Number(_Leaf):
    """The others flatten it as a tree."""


def _flatten(number: Any) -> tuple[list[Any], None]:
    """Under ``jax.tree.map``, and as an argument that ``vmap`` passes on, it stays a number."""
    frame = first = sys._getframe(1)
    while frame.f_back and _module(frame).startswith(("jax.tree", "jax._src.tree")):
        frame = frame.f_back
    stays = frame is not first and (not _is_jax(frame) or "vmap" in frame.f_code.co_name)
    return [_Leaf(number._xp) if stays else number.__jax_array__()], None


jax.tree_util.register_pytree_node(_Number, _flatten, lambda _, leaves: leaves[0])


@contextmanager
def arrays_at_the_border() -> Iterator[None]:
    """Hand JAX's functions an array for each stand-in, for those that take nothing else."""

    def as_array(value: Any) -> object:
        if type(value) is tuple and has_stand_ins(value):
            return tuple(map(as_array, value))
        return value.__jax_array__() if issubclass(type(value), _Leaf) else value

    def on_event(frame: FrameType, event: str, arg: object) -> None:
        if event == "call" and _module(frame).startswith(_COMPUTING) and not _is_jax(frame.f_back):
            variables = frame.f_locals
            for name in [name for name, x in variables.items() if has_stand_ins(x)]:
                variables[name] = as_array(variables[name])

    with ExitStack() as stack:
        if sys.getprofile() is None:
            stack.callback(sys.setprofile, None)
            sys.setprofile(on_event)
        yield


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
    """How many operations would accept a traced number where JAX may refuse a Python one."""
    return sum(
        _may_refuse(x) + sum(map(missed_refusals, jaxprs_in_params(x.params))) for x in jaxpr.eqns
    )


def _may_refuse(equation: JaxprEqn) -> bool:
    """JAX raises for a number that is a negative exponent of integers, or does not fit a dtype."""
    name = equation.primitive.name
    if name == "shift_right_logical":  # A power of integers, by squaring.
        return True
    last: Any = equation.invars[-1] if equation.invars else None
    if last is None or isinstance(last, Literal) or getattr(last.aval, "shape", None) != ():
        return False
    if name != "convert_element_type":
        return bool(name == "pow" and last.aval.weak_type and last.aval.dtype.kind == "i")
    old, new = last.aval.dtype, np.dtype(equation.params["new_dtype"])
    if old.kind == "i":
        return bool(new.kind == "u" or (new.kind == "i" and new.itemsize < 4))
    return old.kind == "f" and new.kind in "biu"


def float_dtypes(jaxpr: Jaxpr) -> set[object]:
    """The precisions in which it computes with arrays that are no scalars."""
    avals: list[Any] = [x.aval for equation in jaxpr.eqns for x in equation.outvars]
    own = {
        x.dtype for x in avals if getattr(x, "shape", ()) and jnp.issubdtype(x.dtype, jnp.inexact)
    }
    inner = (x for equation in jaxpr.eqns for x in jaxprs_in_params(equation.params))
    return own.union(*map(float_dtypes, inner))
