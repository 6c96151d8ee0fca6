"""For a library's own tests: keep its functions whole, and right."""

import cmath
from collections.abc import Mapping
from typing import Any

import numpy as np

from . import _context
from ._arguments import counts_as_array
from ._explain import Trial
from ._typing import Function

__all__ = ["assert_compiles"]


def assert_compiles(fn: Function, /, *args: Any, **kwargs: Any) -> None:
    """Raise ``AssertionError`` unless ``fn(*args, **kwargs)`` is whole and equals the plain call.

    Results and changes to the arguments are compared: types, dtypes and shapes exactly, and values
    to rounding. The calls run on copies of the arguments, with the function's own backend.

    Examples
    --------
    >>> import torch, xpcompile.testing
    >>> double = xpcompile.xp_compile(lambda x: 2 * x, torch={"backend": "eager"})
    >>> xpcompile.testing.assert_compiles(double, torch.ones(3))
    """
    __tracebackhide__ = True
    trial = Trial(fn, args, kwargs)
    trial.warm_up()
    if not trial.whole:
        raise AssertionError(str(trial.report()))
    compiled_arguments, plain_arguments = trial.arguments(), trial.arguments()
    actual = trial.run(*compiled_arguments)
    with _context.changed(mode="off"):
        expected = trial.job.plain(*plain_arguments, _context.Replay(rehearsal=True))
    _assert_same(actual, expected, "the result", set())
    named = trial.runtime.parameters.named
    for (name, a), (_, b) in zip(named(*compiled_arguments), named(*plain_arguments), strict=True):
        _assert_same(a, b, f"the argument {name}", set())


def _assert_same(actual: Any, expected: Any, what: str, seen: set[int]) -> None:
    def require(ok: bool, quality: str, a: Any, b: Any) -> None:
        if not ok:
            raise AssertionError(f"Compiled, {what} has {quality} {a}, but plain it has {b}.")

    require(type(actual) is type(expected), "type", type(actual), type(expected))
    if counts_as_array(expected) or isinstance(expected, np.generic):
        for quality in ("dtype", "shape", "device"):
            a, b = (getattr(x, quality, None) for x in (actual, expected))
            require(a == b, quality, a, b)
        require(_close(actual, expected), "the value", actual, expected)
    elif isinstance(expected, (float, complex)):
        same = cmath.isclose(actual, expected, rel_tol=1e-5) or (
            cmath.isnan(actual) and cmath.isnan(expected)
        )
        require(same, "the value", actual, expected)
    elif isinstance(expected, (bool, int, str, bytes)):
        require(actual == expected, "the value", actual, expected)
    elif actual is not expected and id(expected) not in seen:
        seen.add(id(expected))
        a, b = _items(actual), _items(expected)
        require(list(a) == list(b), "the keys", list(a), list(b))
        for key in b:
            _assert_same(a[key], b[key], f"{what}[{key!r}]", seen)


def _items(value: Any) -> dict[Any, Any]:
    items = dict(enumerate(value)) if isinstance(value, (tuple, list)) else {}
    items |= value if isinstance(value, Mapping) else {}
    slots = {name: getattr(value, name, None) for name in getattr(value, "__slots__", ())}
    return {**items, **slots, **getattr(value, "__dict__", {})}


def _close(actual: Any, expected: Any) -> bool:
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
    return bool(
        np.allclose(
            a, b, rtol=tolerance, atol=tolerance * scale + np.finfo(np.float64).eps, equal_nan=True
        )
    )
