"""The nodes for dynamic sizes, and for the numbers that Python has read from the data.

Each such number is a 0-d float64 on the CPU, even an integer. The prologue may run these nodes, and
so they work on NumPy's arrays as well as on tensors.
"""

from typing import Any

import numpy as np

from xpcompile._core.function import context
from xpcompile._core.ir.primitives import expect, module_of
from xpcompile._core.util.aliases import Array
from xpcompile._ext.dynamic import arithmetic


def note_size(name: str, x: Array, axis: int) -> None:
    """Tell the compile in progress which size the prologue calls `name`.

    It is noted at once. Later, torch may express it by a size that the prologue computes from it.
    """
    link: Any = context.CURRENT.get().link
    if hasattr(link, "sizes"):
        link.sizes.setdefault(name, str(x.shape[axis]))


def read_number(x: Array) -> Array:
    number = _on_cpu(x, "float64")
    if "float" not in str(x.dtype):
        expect(abs(number) < arithmetic.MAX_INTEGER)
    return number


def read_truth(x: Array) -> Array:
    return _on_cpu(x, "bool")


def _on_cpu(x: Array, dtype: str) -> Array:
    """Return a copy of an array of one element, as a 0-d one without a gradient."""
    if (xp := module_of(x)) is np:
        return np.array(x, dtype).reshape(())
    return x.detach().reshape(()).to("cpu", getattr(xp, dtype), copy=True)


def same_number(a: Array, b: Array) -> None:
    expect(a == b)


def compute_number(name: str, kind: str, *operands: Array | float) -> Array:
    """Apply Python's operation called `name`, whose result is of the type named `kind`."""
    xp = module_of(next(x for x in operands if type(x) is not float))
    arrays = [
        xp.full((), x, dtype=xp.float64, device="cpu") if type(x) is float else x for x in operands
    ]

    def convert(x: Array, dtype: str) -> Array:
        return x.astype(dtype) if xp is np else x.to(getattr(xp, dtype))

    return arithmetic.compute(xp, convert, expect, (name, kind), arrays)
