"""Control flow on JAX arrays that are being traced."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import io_callback

from xpcompile._core.control import carries
from xpcompile._core.control.eager import EagerEngine, fail_unless
from xpcompile._core.control.engine import Branch, Step, match_branches, unequal_shapes
from xpcompile._core.function import context
from xpcompile._core.util import containers
from xpcompile._core.util.aliases import Args, Array, DType, Function
from xpcompile._core.util.errors import Failure
from xpcompile._ext.jax.values import Outline

T = TypeVar("T")
#: The state of a scan: whether every check has passed, and the carry.
_Scanned = tuple[Array, list[Array]]


class _Widens(Exception):
    pass


def is_staging() -> bool:
    """Whether operations are being added to a graph, rather than carried out."""
    return _is_abstract(jax.device_put(np.False_))


def _is_abstract(value: object) -> bool:
    return isinstance(value, jax.core.Tracer) and value.to_concrete_value() is None


class InlineEngine(EagerEngine):
    """For plain calls, which may be under the user's own ``jit``, ``grad`` or ``vmap``."""

    xp = jnp
    prefers_scan = True  # Unlike a while loop, JAX can differentiate it in reverse.
    #: Whether every check so far has passed. Loops and branches carry it along.
    ok: Array = True
    #: Whether the plain function takes over if one has not.
    has_fallback = False

    def knows(self, value: Array) -> bool:
        return not _is_abstract(value)

    def under(self, ok: Array, fn: Callable[..., T], *args: object) -> tuple[Array, T]:
        return ok, fn(*args)

    def resume(self, ok: Array) -> None:
        pass

    def repeat(self, step: Step, go: Array, carry: list[Array]) -> list[Array] | None:
        def body(state: tuple[Array, Array, list[Array]]) -> tuple[Array, Array, list[Array]]:
            ok, (again, *new) = self.under(state[0], step, *state[2])
            if not all(map(carries.same_type, carry, new)):
                raise _Widens
            return ok, again, new

        try:
            ok, _, result = lax.while_loop(lambda s: s[0] & s[1], body, (self.ok, go, carry))
        except _Widens:
            return None
        self.resume(ok)
        return list(result)

    def scan(self, step: Step, carry: list[Array], xs: list[Array]) -> list[Array]:
        if not any(map(_is_abstract, (*carry, *xs))):
            return super().scan(step, carry, xs)

        def body(state: _Scanned, row: list[Array]) -> tuple[_Scanned, list[Array]]:
            ok, results = self.under(state[0], step, *state[1], *row)
            return (ok, results[: len(carry)]), results[len(carry) :]

        (ok, last), ys = lax.scan(body, (self.ok, carry), xs)
        self.resume(ok)
        return [*last, *ys]

    def choose(self, pred: Array, if_true: Branch, if_false: Branch) -> Any:
        samples: list[object] = []

        def sample(branch: Branch) -> None:
            samples.append(containers.map_leaves(_type_of, self.under(self.ok, branch)[1]))

        jax.eval_shape(lambda: sample(if_true))
        jax.eval_shape(lambda: sample(if_false))
        these, those, structure = match_branches(*samples)
        types = list(map(_join, these, those))

        def converted(branch: Branch, ok: Array) -> tuple[Array, list[jax.Array]]:
            ok, result = self.under(ok, branch)
            leaves = containers.leaves_like(structure, result) or []
            pairs = list(zip(leaves, types, strict=True))
            if self.has_fallback and any(_is_widened(x, *kind) for x, kind in pairs):
                ok, _ = self.under(ok, self.expect, jnp.asarray(False))
            return ok, [jnp.broadcast_to(jnp.asarray(x, d), s) for x, (d, s) in pairs]

        branches = (functools.partial(converted, branch) for branch in (if_true, if_false))
        ok, leaves = lax.cond(pred, *branches, self.ok)
        self.resume(ok)
        return containers.unflatten(structure, leaves)

    def check(self, ok: Array, message: str, error: type[BaseException]) -> None:
        self.callback(fail_unless, (ok, message, error))

    def callback(self, fn: Function, args: Args) -> None:
        outline = Outline(())
        build = outline.builder((fn, args), keep=True)
        if not outline.arrays and not is_staging():
            return super().callback(fn, args)

        def deliver(*arrays: Array) -> None:
            fn, args = build([jnp.asarray(x) for x in arrays], ())
            fn(*args)

        if any(map(_is_abstract, outline.arrays)) or is_staging():
            jax.debug.callback(deliver, *outline.arrays, ordered=True)
        else:
            deliver(*(x.to_concrete_value() for x in outline.arrays))


INLINE = InlineEngine()


def _type_of(leaf: object) -> object:
    if carries.is_scalar(leaf):
        return leaf
    if not carries.is_array(leaf):
        cause = f"a branch of cond returns a {type(leaf).__name__}"
        raise Failure(cause, "Return only arrays and scalars.")
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, weak_type=getattr(leaf, "weak_type", False))


def _is_widened(x: Array, dtype: DType, shape: Sequence[int]) -> bool:
    is_number = carries.is_scalar(x) or getattr(x, "weak_type", False)
    return np.shape(x) != tuple(shape) or not (is_number or x.dtype == dtype)


def _join(a: Array, b: Array) -> tuple[DType, Sequence[int]]:
    shapes = [getattr(x, "shape", ()) for x in (a, b)]
    shape = carries.broadcast(*shapes)
    if shape is None:
        raise unequal_shapes(*shapes)
    return jnp.result_type(a, b), shape


#: The objects and the replay of each running call, by its serial number. This is a call's link to
#: its callbacks, which JAX may deliver on other threads.
RUNS: dict[int, tuple[Sequence[object], context.Replay]] = {}


class TraceEngine(InlineEngine):
    """For xpcompile's own trace. A failed check clears `ok`, which the call looks at afterwards."""

    prefers_scan, has_fallback = False, True

    def __init__(self, run: Array, objects: Sequence[object], clone: Function | None) -> None:
        super().__init__()
        self.run, self.objects, self._twin = run, objects, clone
        #: The followed numbers that callbacks get, as for an `Outline`.
        self.numbers: list[str] = []
        self.flagged = self.has_callbacks = False
        #: The containers that callbacks use, by their id.
        self.collectors: dict[int, object] = {}

    def under(self, ok: Array, fn: Callable[..., T], *args: object) -> tuple[Array, T]:
        outer, self.ok = self.ok, ok
        try:
            result = fn(*args)
            return self.ok, result
        finally:
            self.ok = outer

    def resume(self, ok: Array) -> None:
        self.ok = ok

    def inlined(self, fn: Function) -> Function:
        return self._twin(fn) if self._twin else fn

    def knows(self, value: Array) -> bool:
        return False

    def expect(self, ok: Array) -> None:
        self.flagged = True
        self.ok = self.ok & ok

    def check(self, ok: Array, message: str, error: type[BaseException]) -> None:
        self.expect(ok)

    def callback(self, fn: Function, args: Args) -> None:
        outline = Outline(self.objects, self.numbers)
        build = outline.builder((fn, args), keep=True)

        def deliver(ok: Array, serial: Array, *arrays: Array) -> np.bool_:
            if not np.asarray(ok):
                return np.False_
            objects, replay = RUNS[int(np.asarray(serial))]
            if replay.silent:
                return np.True_
            replay.delivered += 1
            try:
                fn, args = build(arrays, objects)
                fn(*args)
            except BaseException as error:  # JAX would log it, and raise another in its place.
                replay.error = error
                return np.False_
            return np.True_

        self.flagged = self.has_callbacks = True
        self.collectors |= outline.containers
        flag = jax.ShapeDtypeStruct((), bool)
        self.ok = io_callback(deliver, flag, self.ok, self.run, *outline.arrays, ordered=True)
