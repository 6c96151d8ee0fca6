"""Python's arithmetic on data-dependent numbers, carried out on 0-d arrays.

Each number is stored as a float64, even an integer. The result of a comparison is a boolean.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from xpcompile._core.util.aliases import Array, Function, Namespace

#: Up to here, a float64 holds every integer.
MAX_INTEGER = 2**53
#: The result kind for adding or subtracting 1. It needs no overflow check, since no run counts from
#: 0 to `MAX_INTEGER`.
COUNT = "count"

_OPERATORS = "add sub mul neg abs eq ne lt le gt ge".split()
#: These never raise for Python's floats. Each gets the array library first.
_TOTAL: dict[str, Function] = {
    **{name: lambda xp, *xs, name=name: getattr(operator, name)(*xs) for name in _OPERATORS},
    **dict.fromkeys(("pos", "float", "float64", "item", "conjugate"), lambda xp, x: x * 1),
    "fabs": lambda xp, x: abs(x),
    "bool": lambda xp, x: x != 0,
    "is_integer": lambda xp, x: xp.isfinite(x) & (x == xp.trunc(x)),
    "max": lambda xp, a, b: xp.where(b > a, b, a),  # As Python's, also for NaN.
    "min": lambda xp, a, b: xp.where(b < a, b, a),
}
_TOTAL_NAMESAKES = ("copysign", "isfinite", "isinf", "isnan")
_PARTIAL_NAMESAKES = (
    "acos acosh asin asinh atan atan2 atanh ceil cos cosh divide erf erfc exp exp2 expm1 floor "
    "hypot lgamma log log10 log1p log2 multiply pow round sin sinh sqrt square subtract tan tanh "
    "trunc"
).split()
#: Maps Python's name to the array library's. Where Python raises, these give an infinity or NaN.
_PARTIAL = {
    **{name: name for name in _PARTIAL_NAMESAKES},
    **dict.fromkeys(("int", "int64", "index"), "trunc"),
    "truediv": "divide",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "power": "pow",
}
_BITWISE = ("and_", "or_", "xor")
#: The types that a data-dependent number may have.
DATA_DEPENDENT_TYPES = (bool, int, float, np.bool_, np.int64, np.float64)


def is_exact(fn: Function, operands: Sequence[Any], result: object) -> bool:
    """Return whether `compute` gives Python's result, up to rounding."""
    name = fn.__name__
    integers = [x for x in (*operands, result) if isinstance(x, (int, np.integer))]
    is_builtin = not isinstance(fn, np.ufunc) or getattr(np, name, None) is fn
    return (
        is_builtin
        and name in (*_TOTAL, *_TOTAL_NAMESAKES, *_PARTIAL, *_BITWISE)
        and len(operands) <= (1 if name in ("log", "round") else 2)
        and (name != "hypot" or len(operands) == 2)
        and not (name.startswith("pow") and isinstance(result, np.integer))
        and not (name == "pow" and len(integers) == 2)  # It is a float only for some integers.
        and all(type(x) in DATA_DEPENDENT_TYPES for x in (*operands, result))
        and not (type(result) is np.bool_ and name in ("add", "mul"))
        and all(abs(int(x)) < MAX_INTEGER for x in integers)
    )


def expects(name: str, kind: str) -> bool:
    """Return whether `compute` adds a check, since Python might raise or have another result."""
    return name not in _BITWISE and (name in _PARTIAL or kind.startswith(("int", "float64")))


def compute(
    xp: Namespace,
    convert: Callable[[Array, str], Array],
    expect: Callable[[Array], None],
    operation: tuple[str, str],
    operands: Sequence[Array],
) -> Array:
    """Apply an `operation`, given as Python's names for the function and for its result's type.

    `convert` casts to a dtype that is given by name. `expect` gets each condition that must hold.
    """
    (name, kind), operands = operation, [convert(x, "float64") for x in operands]
    if name in _BITWISE:
        bits = getattr(operator, name)(*(convert(x, "int64") for x in operands))
        return convert(bits, "bool" if kind == "bool" else "float64")
    if name in _TOTAL:
        result = _TOTAL[name](xp, *operands)
    else:
        result = getattr(xp, _PARTIAL.get(name, name))(*operands)
    if name == "mod":  # Python gives even a zero the sign of the divisor.
        result = xp.copysign(result, operands[1])
    if kind.startswith("int"):
        if name == "pow":
            expect(operands[1] >= 0)
            result = xp.round(result)
        expect(abs(result) < MAX_INTEGER)
        return xp.where(result != 0, result, 0.0)  # An integer has no negative zero.
    if expects(name, kind):  # NumPy's scalars warn of any overflow.
        expect(xp.isfinite(result))
    return result
