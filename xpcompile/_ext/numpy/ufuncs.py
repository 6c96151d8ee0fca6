"""Computes torch's elementwise functions in the dtypes that NumPy's ufuncs would pick."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from xpcompile._core.util.aliases import Args, Function
from xpcompile._core.util.errors import Failure
from xpcompile._ext.numpy import dtypes, kernels

_OTHER_NAMES = (
    "sub:subtract mul:multiply div:divide truediv:divide floordiv:floor_divide neg:negative "
    "pos:positive eq:equal ne:not_equal lt:less le:less_equal gt:greater ge:greater_equal "
    "lshift:left_shift rshift:right_shift and:bitwise_and or:bitwise_or xor:bitwise_xor "
    "conj_physical:conjugate mm:matmul mv:matmul bmm:matmul"
)
#: The ufuncs by torch's names for them. Torch's `equal` and `ldexp` mean something else.
_UFUNCS = {
    name: ufunc
    for name, ufunc in vars(np).items()
    if isinstance(ufunc, np.ufunc) and ufunc.nout == 1 and name not in ("equal", "ldexp")
} | {name: getattr(np, x) for name, x in (pair.split(":") for pair in _OTHER_NAMES.split())}

#: What computes a ufunc where torch has no function of its name, or one that differs.
_ON_TENSORS: dict[np.ufunc, Function] = {
    np.equal: torch.eq,
    np.power: torch.pow,
    np.invert: torch.bitwise_not,
    np.left_shift: torch.bitwise_left_shift,
    np.right_shift: torch.bitwise_right_shift,
    np.conjugate: lambda x: x.conj_physical().clone(),
    np.remainder: lambda x, y: (x % y).copysign(y) if x.is_floating_point() else x % y,
    np.positive: torch.clone,
    np.absolute: lambda x: x.clone() if x.dtype == torch.bool else x.abs(),
    np.sign: lambda x: torch.where(x.isnan(), x, x.sgn()) if x.is_floating_point() else x.sgn(),
}
_COMPARISONS = (np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal)
_ARITHMETIC = (np.add, np.subtract, np.multiply, np.divide, np.floor_divide, np.remainder, np.power)

#: Torch's versions of these differ from NumPy's at NaN, at an infinity or at zero.
_KEEP_KERNEL = (np.heaviside,)
#: For complex numbers, only these are known to agree. Any other keeps NumPy's kernel.
_ALIKE_FOR_COMPLEX = (
    *(np.add, np.subtract, np.multiply, np.divide, np.negative, np.positive, np.conjugate),
    *(np.absolute, np.equal, np.not_equal, np.exp, np.isfinite, np.isinf, np.isnan, np.matmul),
)


class Elementwise(NamedTuple):
    """One of torch's functions, such as ``add``, ``add_``, ``__radd__`` or ``__iadd__``."""

    ufunc: np.ufunc
    is_reflected: bool
    is_in_place: bool

    @classmethod
    def named(cls, name: str) -> "Elementwise | None":
        """Return the function that torch has by this name, or ``None`` if it matches no ufunc."""
        stem = name.strip("_")
        if stem in _UFUNCS:
            return cls(_UFUNCS[stem], False, name == f"{stem}_")
        if (name.startswith(("__r", "__i")) or name == "rsub") and stem[1:] in _UFUNCS:
            return cls(_UFUNCS[stem[1:]], stem[0] == "r", stem[0] == "i")
        return None

    def takes(self, args: Args) -> bool:
        kinds = Tensor, int, float, complex, np.number, np.bool_
        return len(args) == self.ufunc.nin and all(isinstance(x, kinds) for x in args)

    def compute(self, args: Args) -> Tensor:
        """Return the result as a new tensor, even for a function that works in place."""
        ufunc, operands = self.ufunc, args[::-1] if self.is_reflected else args
        *loop, wanted = _loop(ufunc, operands)
        values: list[Any] = list(map(dtypes.cast, operands, loop))
        # The tracer sees this read, so the graph checks it on each call.
        if ufunc is np.power and wanted.kind == "i" and torch.as_tensor(values[1] < 0).any():
            raise Failure("it raises an integer to a negative power")
        # torch's other functions take no numbers, or compute with them in another precision.
        count = 1 if ufunc in _COMPARISONS or ufunc in _ARITHMETIC else len(values)
        values[:count] = map(dtypes.as_tensor, values[:count], loop)
        if ufunc in _KEEP_KERNEL or (loop[0].kind == "c" and ufunc not in _ALIKE_FOR_COMPLEX):
            tensors = map(dtypes.as_tensor, values, loop)
            return kernels.ufunc(f"numpy.{ufunc.__name__}", dtypes.to_torch(wanted), *tensors)
        result: Tensor = (_ON_TENSORS.get(ufunc) or getattr(torch, ufunc.__name__))(*values)
        return result.to(dtypes.to_torch(wanted))


def _loop(ufunc: np.ufunc, operands: Args) -> tuple[Any, ...]:
    """Return the dtypes that NumPy would pick for the operands, and then that of the result."""
    kinds = [dtypes.of(x) for x in operands]
    loop = ufunc.resolve_dtypes((*kinds, None))
    if ufunc in _COMPARISONS and all(np.dtype(kind).kind in "biu" for kind in kinds):
        info = np.iinfo(loop[0] if loop[0].kind != "b" else np.uint8)
        fits = all(info.min <= x <= info.max for x in operands if x.__class__ is int)
        if not fits or np.uint64 in loop:  # NumPy compares integers exactly.
            return np.dtype(np.int64), np.dtype(np.int64), loop[2]
    return loop
