"""Traces the loops and branches of rewritten code with ``lax.while_loop`` and ``lax.cond``."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, jaxpr_as_fun, jaxprs_in_params

from xpcompile._core.function.numbers import is_number
from xpcompile._core.trace.monitor import Monitor
from xpcompile._core.util.aliases import Array, Function
from xpcompile._core.util.clones import Clones
from xpcompile._ext.dynamic.proxies import is_data_dependent
from xpcompile._ext.jax.engine import TraceEngine
from xpcompile._ext.jax.numbers import JaxSymbolicTracer
from xpcompile._ext.loops.stage import ArrayType, Leaf, RunPlain, Stage, Traced, Truth

T = TypeVar("T")


class _TracedBlock(NamedTuple):
    """A jaxpr that takes the flag and the parameters, and returns the flag and some leaves."""

    jaxpr: ClosedJaxpr
    #: Each of those leaves with its place among the results, by its id.
    leaves: dict[int, tuple[Leaf, int]]
    #: Whether it may clear the flag. That counts only once it is used, which many blocks never are.
    is_flagged: bool


class JaxStage(Stage):
    """The stage for JAX's arrays. It runs nothing plain, since tracers have no values."""

    symbolic: JaxSymbolicTracer

    def __init__(
        self, engine: TraceEngine, symbolic: JaxSymbolicTracer, clones: Clones, monitor: Monitor
    ) -> None:
        super().__init__(symbolic, clones, monitor)
        self._engine = engine
        #: What is computed in vain may be NaN, which would get into the user's own gradients.
        self._may_speculate = engine.has_fallback
        symbolic.expect = engine.expect

    def type_of(self, value: object) -> ArrayType | None:
        if is_number(value) or not isinstance(value, jax.Array):
            return None
        return ArrayType(str(value.dtype), value.shape, jax.typeof(value).weak_type)

    def truth(self, array: Array) -> Truth:
        return self.symbolic.from_data(True, jnp.reshape(array, ()).astype(bool))

    def expect(self, ok: Truth) -> None:
        self._engine.expect(self._array(ok))

    def blank(self, like: Array, neighbours: Sequence[object]) -> Array:
        is_weak = jax.typeof(like).weak_type
        zero = np.zeros((), like.dtype).item() if is_weak else jnp.zeros((), like.dtype)
        return jnp.full(like.shape, zero)

    def adapted(self, fn: Function, clone: Function) -> Function:
        owner = getattr(fn, "__self__", None)
        if isinstance(owner, jax.core.Tracer) and fn == owner.item and owner.size == 1:
            return lambda: self.symbolic.read(owner.reshape(()))
        return clone

    # Blocks

    def _array(self, leaf: Leaf) -> Array:
        return self.symbolic.holder_for(leaf) if is_number(leaf) else leaf

    def _leaves(self, arrays: Sequence[Array], likes: Sequence[Leaf]) -> list[Leaf]:
        pairs = zip(arrays, likes, strict=True)
        return [self.symbolic.from_data(like, x) if is_number(like) else x for x, like in pairs]

    def trace(
        self,
        fn: Callable[[list[Leaf]], tuple[T, list[Leaf]]],
        params: Sequence[Leaf],
        is_taken: bool,
    ) -> tuple[Any, T]:
        found: list[Any] = []

        def traced(ok: Array, *arrays: Array) -> list[Array]:
            ok, (value, leaves) = self._engine.under(ok, fn, self._leaves(arrays, params))
            leaves = [x for x in leaves if is_data_dependent(x) or not is_number(x)]
            found.extend((value, {id(x): (x, i) for i, x in enumerate(leaves)}))
            return [ok, *map(self._array, leaves)]

        samples = [self._array(x.__class__(0)) if is_number(x) else x for x in params]
        engine = self._engine
        was_flagged, engine.flagged = engine.flagged, False
        jaxpr = jax.make_jaxpr(traced)(np.True_, *samples)
        is_flagged, engine.flagged = engine.flagged, was_flagged
        return _TracedBlock(jaxpr, found[1], is_flagged), found[0]

    def _resume(self, ok: Array, *used: Traced) -> None:
        if any(traced.block.is_flagged for traced in used):
            self._engine.flagged = True
            self._engine.resume(ok)

    def _run(self, traced: Traced, ok: Array, *params: Array) -> list[Array]:
        block: _TracedBlock = traced.block
        count = len(block.jaxpr.in_avals) - 1
        ok, *made = jaxpr_as_fun(block.jaxpr)(ok, *params[:count])
        known = block.leaves
        return [
            ok,
            *(made[known[id(x)][1]] if id(x) in known else self._array(x) for x in traced.results),
        ]

    def choose(
        self, test: Truth, sides: tuple[Traced, Traced], run_plain: RunPlain, *, is_lopsided: bool
    ) -> list[Leaf]:
        pred, flag = self._array(test), jnp.asarray(self._engine.ok, bool)
        if self._may_speculate and all(
            _may_always_run(side.block.jaxpr.jaxpr, is_lopsided) for side in sides
        ):
            these, those = (self._run(side, flag) for side in sides)
            with jax.enable_x64(True):
                ok, *results = (lax.select(pred, *pair) for pair in zip(these, those, strict=True))
        else:
            ok, *results = lax.cond(pred, *(lambda x=x: self._run(x, flag) for x in sides))
        self._resume(ok, *sides)
        return self._leaves(results, sides[0].results)

    def repeat(
        self, step: Traced, go: Truth, carry: Sequence[Leaf], run_plain: RunPlain
    ) -> list[Leaf]:
        start = [jnp.asarray(self._engine.ok, bool), *map(self._array, (go, *carry))]
        ok, _, *results = lax.while_loop(
            lambda state: state[0] & state[1],
            lambda state: self._run(step, state[0], *state[2:]),
            start,
        )
        self._resume(ok, step)
        return self._leaves(results, carry)


def _may_always_run(jaxpr: Jaxpr, may_be_large: bool) -> bool:
    """Return whether running a block in vain is harmless, and cheaper than a branch."""
    return not jaxpr.effects and all(
        x.primitive.name not in ("while", "scan", "cond")
        and (may_be_large or not any(getattr(y.aval, "shape", ()) for y in (*x.invars, *x.outvars)))
        and all(_may_always_run(inner, may_be_large) for inner in jaxprs_in_params(x.params))
        for x in jaxpr.eqns
    )
