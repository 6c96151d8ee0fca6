"""Compares the result of a compiled call with that of a plain one."""

import cmath
from collections.abc import Mapping
from typing import Any

import numpy as np

from xpcompile._core.aliases import Array
from xpcompile._core.arguments import counts_as_array


def assert_same(actual: Any, expected: object, what: str, seen: set[int] | None = None) -> None:
    """Types, dtypes and shapes must be equal, and values equal to rounding."""
    seen = set() if seen is None else seen

    def require(ok: bool, quality: str, a: object, b: object) -> None:
        if not ok:
            raise AssertionError(f"Compiled, {what} has {quality} {a}, but plain it has {b}.")

    require(type(actual) is type(expected), "type", type(actual), type(expected))
    if counts_as_array(expected) or isinstance(expected, np.generic):
        for quality in ("dtype", "shape", "device"):
            a, b = (getattr(x, quality, None) for x in (actual, expected))
            require(a == b, quality, a, b)
        require(_close(actual, expected), "the value", actual, expected)
    elif isinstance(expected, (float, complex)):
        both_nan = cmath.isnan(actual) and cmath.isnan(expected)
        same = both_nan or cmath.isclose(actual, expected, rel_tol=1e-5)
        require(same, "the value", actual, expected)
    elif isinstance(expected, (bool, int, str, bytes)):
        require(actual == expected, "the value", actual, expected)
    elif actual is not expected and id(expected) not in seen:
        seen.add(id(expected))
        a, b = _items(actual), _items(expected)
        require(list(a) == list(b), "the keys", list(a), list(b))
        for key in b:
            assert_same(a[key], b[key], f"{what}[{key!r}]", seen)


def _items(value: object) -> dict[object, object]:
    items: dict[object, object] = dict(enumerate(value)) if isinstance(value, (tuple, list)) else {}
    items |= value if isinstance(value, Mapping) else {}
    slots = {name: getattr(value, name, None) for name in getattr(value, "__slots__", ())}
    return {**items, **slots, **getattr(value, "__dict__", {})}


def _close(actual: Array, expected: Array) -> bool:
    name = str(expected.dtype)
    if hasattr(expected, "detach"):
        actual, expected = (
            (x.float() if "bfloat" in name else x).numpy(force=True) for x in (actual, expected)
        )
    a, b = np.asarray(actual), np.asarray(expected)
    if "float" not in name and "complex" not in name:
        return bool(np.array_equal(a, b))
    # Half of the digits: rounding errors grow in a loop, and cancellation magnifies them.
    tolerance = 0.05 if "16" in name else float(np.finfo(b.dtype).eps) ** 0.5
    a, b = (x.astype(np.complex128) for x in (a, b))
    scale = np.max(np.abs(b[np.isfinite(b)]), initial=0)
    atol = tolerance * scale + np.finfo(np.float64).eps
    return bool(np.allclose(a, b, rtol=tolerance, atol=atol, equal_nan=True))
