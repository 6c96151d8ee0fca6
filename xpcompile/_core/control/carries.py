"""The rules for the values that control flow carries, shared by plain and compiled runs."""

from collections.abc import Sequence
from typing import Any, TypeGuard

from xpcompile._core.util.aliases import Array, DType, Namespace

_SCALAR_RANKS = ((bool, 0), (int, 1), (float, 2), (complex, 3))
_KINDS = ("bool", "integral", "real floating", "complex floating")


def is_scalar(value: object) -> bool:
    """Return whether `value` is a Python number, or a proxy with a number's ``__class__``."""
    return value.__class__ in (bool, int, float, complex)


def is_array(value: object) -> TypeGuard[Array]:
    return not is_scalar(value) and hasattr(value, "dtype") and hasattr(value, "shape")


def copy(xp: Namespace, x: Array) -> Array:
    """Return a contiguous copy of `x`, or `x` itself if it is immutable."""
    if hasattr(x, "detach"):
        return x.clone(memory_format=xp.contiguous_format)
    return x if hasattr(x, "at") else xp.asarray(x, copy=True)  # JAX arrays are immutable.


def _rank(xp: Namespace, dtype: DType) -> int:
    """Return the position of a dtype's kind in `_KINDS`."""
    for rank, kind in enumerate(_KINDS):
        if xp.isdtype(dtype, kind):
            return rank
    return 2  # Extension dtypes are floats, such as bfloat16 in NumPy.


def promote(xp: Namespace, a: DType, b: DType) -> DType:
    """Return the dtype that holds both. An integer yields to any float, on every library."""
    if a == b:
        return a
    rank_a, rank_b = _rank(xp, a), _rank(xp, b)
    if rank_a != rank_b and min(rank_a, rank_b) < 2:
        return a if rank_a > rank_b else b
    return xp.result_type(a, b)


def broadcast(a: Sequence[int], b: Sequence[int]) -> tuple[int, ...] | None:
    """Return the shape that two shapes broadcast to, or ``None`` if they do not."""
    if len(a) < len(b):
        a, b = b, a
    shape = list(a[: len(a) - len(b)])
    for m, n in zip(a[len(a) - len(b) :], b, strict=True):
        if m != n and m != 1 and n != 1:
            return None
        shape.append(n if m == 1 else m)
    return tuple(shape)


def same_type(a: Array, b: Array) -> bool:
    """Return whether two arrays have the same dtype and shape."""
    return bool(a.dtype == b.dtype and len(a.shape) == len(b.shape) and a.shape == b.shape)


def is_ready(old: Array, new: Array) -> bool:
    """Return whether `new` can be the next value of a carry as it is."""
    return type(new) is type(old) and not hasattr(new, "weak_type") and same_type(old, new)


def convert(xp: Namespace, x: Array, dtype: DType, shape: Sequence[int]) -> Array:
    """Cast `x` to `dtype`, and broadcast it to `shape`."""
    return xp.broadcast_to(x if x.dtype == dtype else xp.astype(x, dtype), tuple(shape))


def as_array(xp: Namespace, value: Any, name: str, neighbours: Sequence[Array] = ()) -> Array:
    """Return a leaf as an array. A Python float takes the precision of floating `neighbours`."""
    # JAX traces a Python scalar as a weakly typed array.
    weak = is_array(value) and getattr(value, "weak_type", False) and value.ndim == 0
    if is_array(value) and not weak:
        return value if hasattr(value, "detach") else xp.asarray(value)
    if not weak and not is_scalar(value):
        raise TypeError(
            f"{name} is a {type(value).__name__}, but only arrays, Python scalars and containers "
            "of them can be carried. Let the functions capture it instead."
        )
    rank = (
        _rank(xp, value.dtype)
        if weak
        else next(r for t, r in _SCALAR_RANKS if isinstance(value, t))
    )
    dtype = None
    if rank >= 2:
        for other in neighbours:
            if _rank(xp, other.dtype) >= 2:
                real = other.dtype if _rank(xp, other.dtype) == 2 else xp.real(other).dtype
                dtype = real if dtype is None else promote(xp, dtype, real)
        if rank == 3 and dtype is not None:
            dtype = promote(xp, dtype, xp.complex64)
    return xp.full((), value, dtype=dtype)


def advance(xp: Namespace, old: Array, new: object, name: str) -> Array:
    """Return the next value of a carry: `new`, in a dtype and shape that also hold `old`."""
    new = as_array(xp, new, name, [old])
    if not same_type(old, new):
        shape = broadcast(old.shape, new.shape)
        if shape is None:
            raise ValueError(
                f"The carry {name} changes shape from {tuple(old.shape)} to {tuple(new.shape)}. "
                "A carry may only broadcast: start it at its full size and write into it."
            )
        new = convert(xp, new, promote(xp, old.dtype, new.dtype), shape)
    return copy(xp, new)


def predicate(xp: Namespace, value: object, name: str) -> Array:
    """Return `value` as a Python bool or a 0-d boolean array, or raise if it is not one boolean."""
    if type(value) is bool:
        return value
    if not is_array(value):
        raise TypeError(f"{name} must be one boolean, not a {type(value).__name__}.")
    if any(size != 1 for size in value.shape):
        raise ValueError(
            f"{name} must be one boolean, a scalar, not an array of shape {tuple(value.shape)}. "
            "Reduce it with xp.all or xp.any."
        )
    if value.dtype != xp.bool:
        raise TypeError(
            f"{name} must be one boolean, not a number. Compare it with something, as in `x > 0`."
        )
    return xp.reshape(value, ()) if len(value.shape) else value
