"""Loops on nested carries, in terms of an engine's flat ones.

Plain and compiled runs share this code, and Dynamo traces it, so they cannot drift apart.
"""

from __future__ import annotations  # Dynamo would evaluate the inner functions' annotations.

from collections.abc import Sequence
from typing import Any

import numpy as np

from xpcompile._core.control import carries
from xpcompile._core.control.engine import Engine, Step
from xpcompile._core.function import context
from xpcompile._core.function.resolver import library_of
from xpcompile._core.util import containers
from xpcompile._core.util.aliases import Array, Function, Namespace

#: A counter that may be compiled has to be an array. Elsewhere it is an int, since the standard
#: does not let a 0-d array be the index of an assignment.
_ARRAY_COUNTERS = ("jax.numpy", "numpy", "torch")


class Carry:
    """Converts a loop's nested carry to and from a flat list of arrays, starting with `first`."""

    def __init__(self, xp: Namespace, init: object, source: str) -> None:
        leaves, self.structure = containers.flatten(init)
        self.xp, self.source = xp, source
        #: Most carries are a tuple of arrays. A plain loop should not pay for taking that apart.
        self._is_flat = self.structure == containers.flatten((0,) * len(leaves))[1]
        self.names = containers.paths(self.structure, "init")
        arrays = [x for x in leaves if carries.is_array(x) and not getattr(x, "weak_type", False)]
        self.first = [
            carries.copy(xp, carries.as_array(xp, leaf, name, arrays))
            for leaf, name in zip(leaves, self.names, strict=True)
        ]

    def build(self, leaves: Sequence[Array]) -> Any:
        """Return the nested carry that has these leaves."""
        return tuple(leaves) if self._is_flat else containers.unflatten(self.structure, leaves)

    def advance(self, old: Sequence[Array], result: Any) -> list[Array]:
        """Return the leaves of the body's `result`, widened to hold those of `old`."""
        is_alike = self._is_flat and type(result) is tuple and len(result) == len(old)
        if is_alike and all(map(carries.is_ready, old, result)):
            return [carries.copy(self.xp, x) for x in result]
        new = containers.leaves_like(self.structure, result)
        if new is None:
            raise TypeError(
                f"{self.source} must return a carry with the structure of init, "
                f"{containers.sketch(self.structure)}, but returned "
                f"{containers.sketch(containers.flatten(result)[1])}, where * is an array. "
                "Return one value for each; a tuple of one is written `(x,)`."
            )
        return [carries.advance(self.xp, *leaf) for leaf in zip(old, new, self.names, strict=True)]


def _as_tuple(value: object) -> object:
    return tuple(value) if isinstance(value, (tuple, list)) else value


def require_tuple(value: object, name: str) -> tuple[object, ...]:
    if isinstance(value, (tuple, list)):
        return tuple(value)
    raise TypeError(f"{name} must be a tuple, not a {type(value).__name__}. Write `(x,)` for one.")


def _iterate(engine: Engine, step: Step, go: Array, carry: list[Array]) -> Any:
    """Loop in Python while the condition is known, and leave the rest to the engine."""
    while engine.knows(go):
        if not go:
            return carry
        go, *carry = step(*carry)
    result = engine.repeat(step, go, carry)
    if result is not None:
        return result

    # This iteration widens a carry. Widening it beforehand could change what the iteration
    # computes, so it is peeled off the loop.
    def peeled() -> object:
        again, *wider = step(*carry)
        return _iterate(engine, step, again, wider)

    engine.expect(go)  # A loop must not end with types that it has not reached.
    return engine.choose(go, peeled, lambda: carry)


def while_loop(
    engine: Engine, xp: Namespace, cond_fn: Function, body_fn: Function, init: object
) -> Any:
    """Carry out `xpcompile.while_loop` with an engine."""
    carry = Carry(xp, require_tuple(init, "init"), "body_fn")

    def test(leaves: list[Array]) -> Array:
        go = carries.predicate(xp, cond_fn(*carry.build(leaves)), "The result of cond_fn")
        return carries.as_array(xp, go, "cond_fn")

    def step(*old: Array) -> list[Array]:
        new = carry.advance(old, _as_tuple(body_fn(*carry.build(old))))
        return [test(new), *new]

    return carry.build(_iterate(engine, step, test(carry.first), carry.first))


def _bound(xp: Namespace, value: object, name: str) -> int | Array:
    if isinstance(value, int) and not isinstance(value, bool):
        return value
    if isinstance(value, np.integer):
        return int(value)
    if carries.is_array(value) and value.ndim == 0 and xp.isdtype(value.dtype, "integral"):
        return value
    raise TypeError(f"{name} must be an integer or a 0-d integer array, not {value!r}.")


def fori_loop(
    engine: Engine, xp: Namespace, lo: int | Array, hi: int | Array, body_fn: Function, init: object
) -> Any:
    """Carry out `xpcompile.fori_loop` with an engine."""
    lo, hi = _bound(xp, lo, "lo"), _bound(xp, hi, "hi")
    carry = Carry(xp, require_tuple(init, "init"), "body_fn")

    def body(i: Array, old: Sequence[Array]) -> list[Array]:
        return carry.advance(old, _as_tuple(body_fn(i, *carry.build(old))))

    if library_of(xp) not in _ARRAY_COUNTERS:
        state = carry.first
        for i in range(int(lo), int(hi)):
            state = body(i, state)
        return carry.build(state)

    if engine.prefers_scan and type(lo) is int and type(hi) is int and lo < hi:
        last, _ = scan(engine, xp, lambda c, i: (body(i, c), None), carry.first, xp.arange(lo, hi))
        return carry.build(last)

    def step(i: Array, *old: Array) -> list[Array]:
        following = i + 1  # Before the body, which may change `i` in place.
        return [following < hi, following, *body(xp.asarray(i), old)]

    i = carries.copy(xp, carries.as_array(xp, lo, "lo"))
    return carry.build(_iterate(engine, step, i < hi, [i, *carry.first])[1:])


def _length(xs: list[Array], names: list[str]) -> Any:
    """Return the length that the arrays in `xs` share, or raise if there is none."""
    if not xs:
        raise TypeError("xs holds no array. Use fori_loop for a loop over nothing but a count.")
    for x, name in zip(xs, names, strict=True):
        if not carries.is_array(x) or len(x.shape) == 0:
            raise TypeError(f"{name} must be an array with at least one axis to scan along.")
        if x.shape[0] != xs[0].shape[0]:
            raise ValueError(
                f"The arrays in xs must have the same length, but {names[0]} has "
                f"{xs[0].shape[0]} and {name} has {x.shape[0]}."
            )
    return xs[0].shape[0]


def scan(engine: Engine, xp: Namespace, fn: Function, init: object, xs: object) -> tuple[Any, Any]:
    """Carry out `xpcompile.scan` with an engine."""
    carry = Carry(xp, init, "fn")
    inputs, x_structure = containers.flatten(xs)
    length = _length(inputs, containers.paths(x_structure, "xs"))

    def call(old: Sequence[Array], row: Sequence[Array]) -> tuple[list[Array], object]:
        row = [carries.copy(xp, x) for x in row]
        result = fn(carry.build(old), containers.unflatten(x_structure, row))
        if not isinstance(result, tuple) or len(result) != 2:
            raise TypeError("fn must return a pair (carry, y). Use None for no y.")
        new = carry.advance(old, result[0])
        return new, containers.map_leaves(
            lambda y: carries.copy(xp, carries.as_array(xp, y, "y", new)), result[1]
        )

    if length == 0:
        return carry.build(carry.first), _no_rows(xp, call, carry.first, inputs)

    # The first iterations are peeled off, until the carry's types reach a fixed point. They also
    # show the structure of y.
    state, done, rows, is_fixed_point = carry.first, 0, [], False
    while not is_fixed_point and done < length:
        new, y = call(state, [x[done, ...] for x in inputs])
        is_fixed_point = all(carries.same_type(a, b) for a, b in zip(state, new, strict=True))
        state, done = new, done + 1
        rows.append(y)
    structure = containers.flatten(rows[0])[1]
    count = len(state)

    def step(*leaves: Array) -> list[Array]:
        new, y = call(leaves[:count], leaves[count:])
        return [*new, *_leaves_of_y(structure, y)]

    pieces = [[leaf[None, ...] for leaf in _leaves_of_y(structure, y)] for y in rows]
    if done < length:
        results = engine.scan(step, state, [x[done:, ...] for x in inputs])
        state = results[:count]
        pieces.append(results[count:])
    ys = [_join_rows(xp, column) for column in zip(*pieces, strict=True)]
    return carry.build(state), containers.unflatten(structure, ys)


def _leaves_of_y(structure: containers.Structure, y: object) -> list[Array]:
    leaves = containers.leaves_like(structure, y)
    if leaves is None:
        raise TypeError("fn must return a y of the same structure in every iteration.")
    return leaves


def _join_rows(xp: Namespace, pieces: Sequence[Array]) -> Array:
    """Concatenate the pieces of one y, of which the peeled ones may be narrower."""
    dtype, shape = pieces[-1].dtype, tuple(pieces[-1].shape[1:])
    for piece in pieces:
        dtype = carries.promote(xp, dtype, piece.dtype)
    wide = [carries.convert(xp, piece[0, ...], dtype, shape)[None, ...] for piece in pieces[:-1]]
    return xp.concat([*wide, carries.convert(xp, pieces[-1], dtype, pieces[-1].shape)])


def _no_rows(xp: Namespace, call: Function, carry: list[Array], inputs: list[Array]) -> object:
    """Return the empty ys of an empty scan. A silent iteration on ones gives their types."""
    row = [xp.astype(xp.all(x, axis=0), x.dtype) for x in inputs]  # Ones, on the right device.
    with context.changed(engine=None, replay=context.Replay(silent=True, checks=False)):
        _, y = call([carries.copy(xp, leaf) for leaf in carry], row)
    return containers.map_leaves(lambda leaf: leaf[None, ...][:0, ...], y)
