"""Compares two results of a call, for validation, for a retrace and for `assert_compiles`."""

import cmath
import functools
from collections.abc import Iterable, Sequence
from types import MethodType
from typing import Any

import numpy as np

from xpcompile._core.function.arguments import has_elements
from xpcompile._core.state.objects import take_apart
from xpcompile._core.util.aliases import Array
from xpcompile._core.util.arrays import sample, to_compare

#: A result may differ by this many times as much as its perturbed runs have differed from it.
_SPREADS = 8


def assert_same(
    actual: object,
    expected: object,
    what: str,
    scale: float = 0.0,
    perturbed: Sequence[object] = (),
) -> None:
    """Assert that types, dtypes and shapes are equal, and that values are equal to rounding.

    `what` names the result in the message. `scale` is the `magnitude` of the inputs, which widens
    the tolerance: where inputs cancel, a result is all rounding error. `perturbed` has what
    `actual` has been for slightly different inputs. Each value may be off by as much as it varies
    among those.
    """
    _Comparison(scale).require_same(actual, expected, what, perturbed)


def is_close(actual: Array, expected: Array, scale: float, digits: float = 0.5) -> bool:
    """Return whether two arrays have one shape and equal values, to the rounding of `expected`.

    `digits` is the share of their digits that must agree. Half allows for a graph that sums in
    another order, whose errors then grow in a loop or under cancellation.
    """
    a, b = _to_numpy(actual), _to_numpy(expected)
    if a.shape != b.shape:
        return False
    if not is_inexact(expected):
        return all(np.array_equal(*pair) for pair in to_compare(a, b))
    is_half = "float16" in str(expected.dtype)
    eps = 2.5e-3 if is_half else float(np.finfo(b.dtype).eps)
    largest = max((_largest(x) for _, x in to_compare(a, b)), default=0.0)
    atol = eps**digits * largest + (4 if is_half else 100) * eps * scale
    with np.errstate(all="ignore"):
        return all(np.allclose(*x, eps**digits, atol, equal_nan=True) for x in to_compare(a, b))


def magnitude(arrays: Iterable[Array]) -> float:
    """Return the largest finite magnitude in the floating-point arrays, sampling large ones."""
    return max((_largest(_to_numpy(sample(x))) for x in arrays if is_inexact(x)), default=0.0)


class _Comparison:
    """A recursive comparison of two results, which may have cycles."""

    def __init__(self, scale: float) -> None:
        self._scale = scale
        self._seen: set[tuple[int, int]] = set()

    def require_same(self, actual: Any, expected: Any, what: str, perturbed: Sequence[Any]) -> None:
        def require(ok: bool, quality: str, a: object, b: object) -> None:
            if not ok:
                raise AssertionError(f"Compiled, {what} has {quality} {a}, but plain it has {b}.")

        def require_value(is_same: bool) -> None:
            require(is_same or _is_within(actual, expected, alike), "the value", actual, expected)

        require(_class_of(actual) == _class_of(expected), "type", type(actual), type(expected))
        alike = [x for x in perturbed if type(x) is type(actual)]
        if has_elements(expected) or isinstance(expected, np.generic):
            for quality in ("dtype", "shape", "device"):
                a, b = (getattr(x, quality, None) for x in (actual, expected))
                require(a == b, quality, a, b)
            require_value(actual is expected or is_close(actual, expected, self._scale))
        elif isinstance(expected, (float, complex)):
            # It may have been computed in single precision.
            both_nan, slack = cmath.isnan(actual) and cmath.isnan(expected), 1e-6 * self._scale
            require_value(both_nan or cmath.isclose(actual, expected, rel_tol=1e-5, abs_tol=slack))
        elif isinstance(expected, int):
            require_value(actual == expected)
        elif isinstance(expected, (str, bytes)):
            require(expected in (actual, *alike), "the value", actual, expected)
        elif actual is not expected and (id(actual), id(expected)) not in self._seen:
            self._seen.add((id(actual), id(expected)))
            a, b, others = _items(actual), _items(expected), list(map(_items, alike))
            require(list(a) == list(b), "the keys", list(a), list(b))
            for key in b:
                self.require_same(a[key], b[key], f"{what}[{key!r}]", [x.get(key) for x in others])


def _class_of(value: object) -> object:
    """Return the class of a value. For a named tuple, which each call may define anew, its name."""
    kind = value.__class__
    is_named_tuple = kind.__bases__ == (tuple,) and hasattr(kind, "_fields")
    return (kind.__module__, kind.__name__, vars(kind).get("_fields")) if is_named_tuple else kind


def _is_within(actual: Any, expected: Any, perturbed: Sequence[Any]) -> bool:
    """Return whether the `perturbed` arrays or numbers stray about as far as `expected` does."""

    def distance(x: Any) -> float:
        pairs = to_compare(*(_to_numpy(y) for y in (actual, x)))
        with np.errstate(all="ignore"):
            gaps = (np.where((a == b) | (a != a) & (b != b), 0, a * 1.0 - b) for a, b in pairs)
            return float(np.max([np.max(np.abs(gap), initial=0) for gap in gaps], initial=0))

    spreads = (distance(x) for x in perturbed if np.shape(x) == np.shape(actual))
    return any(distance(expected) <= _SPREADS * spread < np.inf for spread in spreads)


def _items(value: object) -> dict[object, object]:
    """Return the elements and the attributes of a value, by their positions, keys and names."""
    if (parts := take_apart(value)) is None:
        return {**getattr(value, "__dict__", {})}
    (_, base, keys, attributes), items = parts
    if base in (functools.partial, MethodType):
        return {}
    if base in (set, frozenset):  # Only members that are exact can be paired.
        return dict.fromkeys(sorted(repr(x) for x in items if isinstance(x, (int, str, bytes))))
    names = attributes or ()
    return dict(zip([*(keys or range(len(items) - len(names))), *names], items, strict=True))


def is_inexact(x: Array) -> bool:
    return "float" in str(x.dtype) or "complex" in str(x.dtype)


def _to_numpy(x: Array) -> Array:
    is_half = "float16" in str(getattr(x, "dtype", ""))
    if hasattr(x, "detach"):
        return (x.detach().float() if is_half else x).numpy(force=True)
    return np.asarray(x, np.float32 if is_half else None)


def _largest(x: Array) -> float:
    size = np.abs(x)
    largest = float(np.max(size, initial=0))
    return largest if np.isfinite(largest) else float(np.max(size, initial=0, where=size < np.inf))
