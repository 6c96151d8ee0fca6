"""Calls NumPy's and SciPy's own kernels from a graph, where torch has none that is the same."""

import functools
import importlib
import re
from collections.abc import Sequence

import numpy as np

from xpcompile._core.ir.guards import GuardFailure
from xpcompile._core.util import interrupts
from xpcompile._core.util.aliases import Array, DType, Function


def run_numpy(
    source: str, ignored: str, dtype: DType, shape: Sequence[int], operands: Sequence[Array]
) -> Array:
    """Evaluate an expression such as ``numpy.argsort(a0, -1)``, in which ``a0`` is an operand.

    Returns a contiguous array with the bits of the result, which must have this `shape`. If it has
    not, or NumPy raises or would warn of an error that is not `ignored`, raises `GuardFailure`.
    """
    try:
        result = np.asarray(_function(source, ignored, len(operands))(*operands), order="C")
    except Exception as error:  # The plain call takes over, and meets it again.
        interrupts.reraise(error)
        raise GuardFailure from None
    if result.shape != tuple(shape):
        raise GuardFailure
    return result if result.dtype is dtype else result.view(dtype)


def is_sparse_product(source: str) -> bool:
    """Return whether an expression multiplies by a sparse matrix, which works on any data."""
    return source.partition("(")[0].endswith(".sparse.product")


@functools.cache
def _function(source: str, ignored: str, count: int) -> Function:
    modules = set(re.findall(r"\b((?:numpy|operator|scipy|xpcompile)(?:\.\w+)*)\.\w+\(", source))
    scope = {x.partition(".")[0]: importlib.import_module(x.partition(".")[0]) for x in modules}
    for name in (x for x in modules if x.startswith(("scipy", "xpcompile"))):
        importlib.import_module(name)
    function: Function = eval(f"lambda {', '.join(f'a{i}' for i in range(count))}: {source}", scope)
    if source.startswith("scipy.") or is_sparse_product(source):  # SciPy does not heed `errstate`.
        return function
    actions = dict.fromkeys(("under", *ignored.split()), "ignore")
    return np.errstate(all="raise", **actions)(function)  # type: ignore[arg-type]
