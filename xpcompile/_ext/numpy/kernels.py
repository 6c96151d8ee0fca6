"""The operations for which a graph keeps NumPy's or SciPy's own kernel.

Torch's differ in more than rounding: at the edge of their domain, in the digits that they keep, or
in which singular matrices they refuse.
"""

import functools
import sys
from types import FrameType, FunctionType

import numpy as np
import torch
from torch import Tensor

from xpcompile._core.ir.primitives import numpy_kernel
from xpcompile._core.util.aliases import Args, Kwargs

#: For finite operands, torch's versions of these ufuncs of SciPy's agree with them to a few ulps.
LOWERED = ("entr", "erf", "erfinv", "exp2", "expit", "i0e", "i1e", "ndtri", "xlog1py", "xlogy")


def ufunc(name: str, dtype: torch.dtype, *operands: Tensor | complex) -> Tensor:
    """Call the elementwise function with this dotted name, as one node of the graph."""
    # NumPy takes a float for one of the arrays' precision. Some functions need an integer as such.
    tensors = [
        x if isinstance(x, Tensor) else torch.full((), x, dtype=_dtype_for(x, dtype))
        for x in operands
    ]
    result: Tensor = numpy_kernel(name, dtype, torch.broadcast_tensors(*tensors)[0], tensors)
    return result


def _dtype_for(number: complex, result: torch.dtype) -> torch.dtype:
    if isinstance(number, (int, np.integer)):
        return torch.int64
    return torch.complex128 if isinstance(number, complex) else result.to_real()


def linalg(name: str, args: Args, kwargs: Kwargs) -> object:
    """Compute torch's function `name` with NumPy's kernel, or return ``NotImplemented``."""
    name = name.removeprefix("linalg_")
    is_lower = name == "cholesky" and kwargs == {"upper": False}
    is_square = isinstance(a := args[0], Tensor) and a.ndim >= 2 and a.shape[-1] == a.shape[-2]
    if (kwargs and not is_lower) or not is_square or not a.shape[-1]:
        return NotImplemented

    def run(function: str, like: Tensor, dtype: torch.dtype = a.dtype) -> object:
        return numpy_kernel(f"numpy.linalg.{function}", dtype, like, list(args))

    if name in ("cholesky", "inv"):
        return run(name, a)
    if name == "det":
        return run(name, a[..., 0, 0])
    if name == "slogdet":
        sign, log = (
            run("slogdet:0", a[..., 0, 0]),
            run("slogdet:1", a[..., 0, 0], a.dtype.to_real()),
        )
        return vars(torch.return_types)["linalg_slogdet"]((sign, log))
    if name == "solve":
        column = a[..., 0] if args[1].ndim == 1 else a[..., :1]
        return run(name, torch.broadcast_tensors(column, args[1])[0])
    return NotImplemented


def special_function(frame: FrameType) -> str | None:
    """Return the dotted name of the ``scipy.special`` function in `frame`, if it keeps its kernel.

    With its array API support on, SciPy has one wrapper around each ufunc that it has ported.
    """
    if (special := sys.modules.get("scipy.special")) is None or not frame.f_code.co_freevars:
        return None
    names = _wrappers(len(vars(special))).get(id(frame.f_code))
    return names and names.get(id(frame.f_locals.get(frame.f_code.co_freevars[0])))  # type: ignore[return-value]


@functools.lru_cache(1)
def _wrappers(names: int) -> dict[int, dict[int, str]]:
    """Return the names of SciPy's wrappers, by the ids of their code and first closure variable.

    `names` is the size of the module, and only serves to renew the cache when that grows.
    """
    special = vars(sys.modules["scipy.special"])
    closures = {name: x for name, x in special.items() if type(x) is FunctionType and x.__closure__}
    codes = {x.__code__ for x in closures.values() if type(vars(x).get("__wrapped__")) is np.ufunc}
    return {
        id(code): {
            id(x.__closure__[0].cell_contents): f"scipy.special.{name}"  # type: ignore[index]
            for name, x in closures.items()
            if x.__code__ is code and name not in LOWERED
        }
        for code in codes
    }
