"""Traces Python's numbers through a JAX trace. One that meets an array becomes an input."""

import struct
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import FrameType, SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params

from xpcompile._core.function.numbers import is_number
from xpcompile._core.ir.numbers import SPECIALIZED, Position
from xpcompile._core.util import advice
from xpcompile._core.util.aliases import Args
from xpcompile._core.util.errors import Failure
from xpcompile._core.util.hooks import profile_hook
from xpcompile._core.util.origin import stack_of
from xpcompile._ext.dynamic import arithmetic
from xpcompile._ext.dynamic.integers import has_proxies
from xpcompile._ext.dynamic.proxies import NumberProxy, SymbolicNumber, symbol_of
from xpcompile._ext.dynamic.symbolic import SymbolicTracer

#: Below this, an integer and its negative fit the 32 bits that JAX may give it.
_MAX_INTEGER = 2**31
#: How many bits of a float each of the three integers of `_some_bits` has.
_BITS = 22
_SCALING = ("divide", "mul", "multiply", "truediv")
_FUNCTIONS = SimpleNamespace(**vars(jnp), erf=jax.lax.erf, erfc=jax.lax.erfc, lgamma=jax.lax.lgamma)

#: The parts of JAX whose functions compute with their arguments, rather than pass them on.
_COMPUTING = tuple(f"jax._src.{x}" for x in "array core lax nn numpy random scipy".split())


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_jax(frame: FrameType | None) -> bool:
    return frame is not None and _module(frame).startswith("jax.")


class _Leaf(NumberProxy):
    """A number's proxy that has ``__jax_array__``, which most of JAX's functions ask for."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """The number's type, except for JAX, which would read the value of a ``float``."""
        return type(self) if _is_jax(sys._getframe(2)) else type(self._xpc.value)

    def __getattr__(self, name: str) -> object:
        number: Any = self._xpc
        if name == "__jax_array__":
            return lambda: number.symbolic.array_for(number)
        if name == "aval":  # It says that a Python number is weakly typed.
            return jax.typeof(number.value)
        raise AttributeError(name)


class _Number(_Leaf):
    """A proxy that is also a pytree, for those of JAX's functions that flatten their arguments."""


def _flatten(number: Any) -> tuple[list[Any], None]:
    """Flatten a proxy to its array. For ``jax.tree.map`` and ``vmap``, it stays a number."""
    frame = first = sys._getframe(1)
    while frame.f_back and _module(frame).startswith(("jax.tree", "jax._src.tree")):
        frame = frame.f_back
    stays = frame is not first and (not _is_jax(frame) or "vmap" in frame.f_code.co_name)
    return [_Leaf(number._xpc) if stays else number.__jax_array__()], None


jax.tree_util.register_pytree_node(_Number, _flatten, lambda _, leaves: leaves[0])


@contextmanager
def passing_arrays_to_jax() -> Iterator[None]:
    """Replace each proxy by its array as it enters one of JAX's functions.

    Indexing and most of ``jax.lax`` take nothing but arrays and real numbers, and JAX has no public
    way to register another type. So a profile hook assigns to the parameters of the starting frame.
    It passes each event on to the `Monitor`, under which this has to be entered.
    """

    def as_array(value: Any) -> object:
        if type(value) is tuple and has_proxies(value):
            return tuple(map(as_array, value))
        return value.__jax_array__() if issubclass(type(value), _Leaf) else value

    monitor: Any = sys.getprofile()

    def on_event(frame: FrameType, event: str, arg: object) -> None:
        monitor(frame, event, arg)
        if event == "call" and _module(frame).startswith(_COMPUTING) and not _is_jax(frame.f_back):
            variables = frame.f_locals
            for name in [name for name, x in variables.items() if has_proxies(x)]:
                variables[name] = as_array(variables[name])

    with profile_hook(on_event):
        yield


class JaxSymbolicTracer(SymbolicTracer):
    """The symbolic tracer for JAX. `inputs` has arrays for some of the prologue's numbers."""

    def __init__(self, inputs: Mapping[str, jax.Array]) -> None:
        super().__init__()
        self._inputs = inputs
        #: The numbers that have met an array, and what the latest of them depends on.
        self.wanted: dict[str, SymbolicNumber] = {}
        self.latest: frozenset[Position] = frozenset()
        #: Gets each condition on data-dependent numbers. Only rewritten code has those.
        self.expect: Callable[[jax.Array], None] | None = None

    def proxy(self, number: SymbolicNumber) -> Any:
        return _Number(number)

    def array_for(self, number: SymbolicNumber) -> jax.Array:
        """Return a number as an array, and note that it has to be an input.

        In the first trace, which only finds the inputs, it is a constant.
        """
        if number.holder is not None:
            return self._weak(number)
        if not self.active:
            return jnp.asarray(number.value)
        self.latest, is_integer = number.origins, isinstance(number.value, (int, np.integer))
        # JAX may cut such an integer to 32 bits as an array, but not as a number.
        if is_integer and not abs(self.proxy(number)) < _MAX_INTEGER:
            self.failure = Failure(SPECIALIZED)
            raise self.failure
        self.wanted[number.name] = number
        return (
            self._inputs[number.name] if number.name in self._inputs else jnp.asarray(number.value)
        )

    # Numbers that depend on the data. They are float64 as in Python, whatever JAX's setting is.

    def from_data(self, value: object, holder: object) -> Any:
        """Use 1 for the value, since a JAX trace has none and only the type matters."""
        return super().from_data(value.__class__(1), holder)  # type: ignore[call-arg]

    def holder_for(self, value: Any) -> jax.Array:
        """Return a number as a 0-d float64 array, or a truth value as a boolean one."""
        number = symbol_of(value)
        if number is not None and number.holder is not None:
            holder: jax.Array = number.holder
            return holder
        if isinstance(value, (bool, np.bool_)):
            return jnp.asarray(value)
        if number is not None and isinstance(value, float) and not _has_doubles():
            parts = [self.array_for(self.apply(_some_bits, value, i)._xpc) for i in range(3)]
            with jax.enable_x64(True):
                bits = sum(x.astype(jnp.int64) << _BITS * i for i, x in enumerate(parts))
                return jax.lax.bitcast_convert_type(bits, jnp.float64)
        if number is not None and isinstance(value, int) and abs(value) >= _MAX_INTEGER:
            value, number = self.specialize(number), None
        array = value if number is None else self.array_for(number)
        with jax.enable_x64(True):
            return jnp.asarray(array, jnp.float64)

    def _weak(self, number: SymbolicNumber) -> jax.Array:
        """Return a data-dependent number as the array that JAX would make of the number itself."""
        like, holder = jnp.asarray(number.value), number.holder
        if like.dtype == jnp.int32 and self.expect is not None and number.least is None:
            with jax.enable_x64(True):
                self.expect(abs(holder) < _MAX_INTEGER)
        return jax.lax.full_like(like, holder)

    def in_graph(self, name: str, kind: str, operands: Args) -> object:
        assert self.expect is not None
        holders = list(map(self.holder_for, operands))
        # XLA would divide through a reciprocal, fuse a product with a sum, and flush to zero.
        is_scaling = name in _SCALING and kind.startswith("float")
        with jax.enable_x64(True):
            holders = jax.lax.optimization_barrier(holders) if is_scaling else holders
            result = arithmetic.compute(_FUNCTIONS, jnp.astype, self.expect, (name, kind), holders)
            if is_scaling:
                self.expect((result != 0) | (holders[0] == 0) | (holders[-1] == 0))
            return jax.lax.optimization_barrier(result) if is_scaling else result

    def decide(self, number: SymbolicNumber) -> None:
        stack = stack_of(sys._getframe())
        cause = "Python needs the value of a number that depends on the data"
        self.failure = Failure(cause, advice.KEEP_ARRAY, stack)
        raise self.failure

    def read(self, value: Any) -> object:
        is_array = not is_number(value) and isinstance(value, jax.core.Tracer)
        if self.expect is None or not is_array or value.ndim or jnp.iscomplexobj(value):
            return value
        sample = np.ones((), value.dtype).item()
        with jax.enable_x64(True):
            holder = value if type(sample) is bool else value.astype(jnp.float64)
            if type(sample) is int:
                self.expect(abs(holder) < arithmetic.MAX_INTEGER)
        return self.from_data(sample, holder)


def _has_doubles() -> bool:
    return bool(jax.dtypes.canonicalize_dtype(float) == np.float64)


def _some_bits(number: float, part: int) -> int:
    """Return one of three integers with a float's bits, since JAX would round it on its way in."""
    return int.from_bytes(struct.pack(">d", number)) >> _BITS * part & (1 << _BITS) - 1


def missed_refusals(jaxpr: Jaxpr, *, is_rewritten: bool) -> int:
    """Count the operations that accept a traced number where JAX may refuse a Python one."""
    inner = (x for equation in jaxpr.eqns for x in jaxprs_in_params(equation.params))
    own = sum(_may_refuse(equation, is_rewritten) for equation in jaxpr.eqns)
    return own + sum(missed_refusals(x, is_rewritten=is_rewritten) for x in inner)


def _may_refuse(equation: JaxprEqn, is_rewritten: bool) -> bool:
    """Return whether JAX might raise if the equation's last operand were a Python number.

    It does for a negative exponent of integers, and for a number that does not fit a dtype.
    """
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
    is_holder = is_rewritten and old == np.float64 and not last.aval.weak_type
    return not is_holder and old.kind == "f" and new.kind in "biu"


def float_dtypes(jaxpr: Jaxpr) -> set[object]:
    """Return the precisions in which a jaxpr computes with arrays other than scalars."""
    avals: list[Any] = [x.aval for equation in jaxpr.eqns for x in equation.outvars]
    own = {
        x.dtype for x in avals if getattr(x, "shape", ()) and jnp.issubdtype(x.dtype, jnp.inexact)
    }
    inner = (x for equation in jaxpr.eqns for x in jaxprs_in_params(equation.params))
    return own.union(*map(float_dtypes, inner))
