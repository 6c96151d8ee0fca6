"""Runs xpcompile's control flow on JAX arrays that are being traced."""

import functools
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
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
from xpcompile._core.ir.template import Template
from xpcompile._core.state.objects import Tree
from xpcompile._core.state.templates import callback_template
from xpcompile._core.util import containers
from xpcompile._core.util.aliases import Args, Array, DType, Function, Kwargs
from xpcompile._core.util.errors import Failure
from xpcompile._ext.dynamic.proxies import is_data_dependent
from xpcompile._ext.jax.arguments import is_array, is_tracer, may_hold_arrays

T = TypeVar("T")
#: The state of a scan: whether every check has passed, and the carry.
_Scanned = tuple[Array, list[Array]]


#: A longer container among a callback's arguments is not searched for tracers.
_MAX_SEARCHED = 1024


class _Widens(Exception):
    pass  # Leaves ``lax.while_loop`` when the body changes the type of a carry.


def is_staging() -> bool:
    """Return whether operations are being added to a graph, rather than carried out."""
    return _is_abstract(jax.device_put(np.False_))


def _is_abstract(value: object) -> bool:
    return isinstance(value, jax.core.Tracer) and value.to_concrete_value() is None


@dataclass
class Staged:
    """Counts the callbacks in the user's own trace, which a second run of the call must not add."""

    #: Those of all runs, and those that the present one has come to.
    total: int = 0
    reached: int = 0

    def skips(self) -> bool:
        """Count a callback, and return whether an earlier run has added it."""
        self.reached += 1
        is_there, self.total = self.reached <= self.total, max(self.total, self.reached)
        return is_there


class InlineEngine(EagerEngine):
    """The engine for plain calls, which may be under the user's ``jit``, ``grad`` or ``vmap``."""

    xp = jnp
    prefers_scan = True  # Unlike a while loop, JAX can differentiate it in reverse.
    #: Whether every check so far has passed. Loops and branches carry it along.
    ok: Array = True
    #: Whether the plain function takes over if a check fails.
    has_fallback = False

    def __init__(self, staged: Staged | None = None) -> None:
        super().__init__()
        #: How many loops and branches are open.
        self._depth, self.staged = 0, staged or Staged()

    def knows(self, value: Array) -> bool:
        return not _is_abstract(value)

    def under(self, ok: Array, fn: Callable[..., T], *args: object) -> tuple[Array, T]:
        """Call `fn` with the flag set to `ok`, and return the flag after it and the result."""
        self._depth += 1
        try:
            return ok, fn(*args)
        finally:
            self._depth -= 1

    def resume(self, ok: Array) -> None:
        """Go on with the flag that a loop or branch has returned."""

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
        tree = Tree((fn, args), _may_hold_tracers)
        if not (is_staging() or any(map(_is_abstract, tree.leaves))):
            # It runs at once, so it needs no copy of the objects that it may change.
            tree = Tree((fn, args))
        elif self._depth == 0 and self.staged.skips():
            return None
        traced = {i: x for i, x in enumerate(tree.leaves) if is_tracer(x) or is_data_dependent(x)}
        if not traced and not is_staging():
            return super().callback(fn, args)
        arrays = [x if is_tracer(x) else x._xpc.holder for x in traced.values()]
        converters = {i: jnp.asarray if is_tracer(x) else x.__class__ for i, x in traced.items()}

        def deliver(*values: Array) -> None:
            pairs = zip(converters.items(), values, strict=True)
            fn, args = tree.with_leaves({i: convert(x) for (i, convert), x in pairs})
            fn(*args)

        if any(map(_is_abstract, arrays)) or is_staging():
            jax.debug.callback(deliver, *arrays, ordered=True)
        else:
            deliver(*(x.to_concrete_value() for x in arrays))


INLINE = InlineEngine()


def _may_hold_tracers(value: object) -> bool:
    """Return whether to search a value on every call. A long container only collects results."""
    is_long = isinstance(value, (list, dict, deque)) and len(value) > _MAX_SEARCHED
    return not is_long and may_hold_arrays(value)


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


#: The variables of each running call's prologue, and its replay, by its serial number. This is
#: how callbacks find their call, since JAX may deliver them on other threads.
RUNS: dict[int, tuple[Kwargs, context.Replay]] = {}


class TraceEngine(InlineEngine):
    """The engine for xpcompile's own trace. A failed check clears `ok`, which the graph returns."""

    prefers_scan, has_fallback = False, True

    def __init__(self, serial: Array, emit: Function) -> None:
        """Take the tracer for the run's serial number, and what emits parts of templates."""
        super().__init__()
        self._serial, self._emit = serial, emit
        #: Gives what to run in the place of a function, if proxies call for clones.
        self.clone: Function = lambda fn: fn
        self.flagged = False
        self.callbacks: list[Template] = []

    def under(self, ok: Array, fn: Callable[..., T], *args: object) -> tuple[Array, T]:
        outer, self.ok = self.ok, ok
        try:
            _, result = super().under(ok, fn, *args)
            return self.ok, result
        finally:
            self.ok = outer

    def resume(self, ok: Array) -> None:
        self.ok = ok

    def inlined(self, fn: Function) -> Function:
        clone: Function = self.clone(fn)
        return clone

    def knows(self, value: Array) -> bool:
        return False

    def expect(self, ok: Array) -> None:
        self.flagged = True
        self.ok = self.ok & ok

    def check(self, ok: Array, message: str, error: type[BaseException]) -> None:
        self.expect(ok)

    def callback(self, fn: Function, args: Args) -> None:
        arrays: list[Array] = []
        template = callback_template(
            functools.partial(self._emit, arrays=arrays), fn, args, is_array
        )

        def deliver(ok: Array, serial: Array, *values: Array) -> np.bool_:
            if not np.asarray(ok):
                return np.False_
            variables, replay = RUNS[int(np.asarray(serial))]
            if replay.silent:
                return np.True_
            replay.delivered += 1
            try:
                fn, args, _ = template.build(values, variables)
                fn(*args)
            except BaseException as error:  # JAX would log it, and raise another in its place.
                replay.error = error
                return np.False_
            return np.True_

        self.flagged = True
        self.callbacks.append(template)
        flag = jax.ShapeDtypeStruct((), bool)
        self.ok = io_callback(deliver, flag, self.ok, self._serial, *arrays, ordered=True)
