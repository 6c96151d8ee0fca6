"""Rewrites NumPy's functions in terms of `primitives`, which become the nodes of the graph.

A decomposition gets the arguments of NumPy's function, and raises for any that it does not cover.
The tracer then traces through the function, or makes it a host call. `operands` has what they are
written with.
"""

import numpy as np

from xpcompile._core.util.aliases import Args, Function, Kwargs
from xpcompile._ext.numpy import functions
from xpcompile._ext.numpy.decompositions import (  # noqa: F401  # Each adds to the table.
    assignment,
    indexing,
    others,
    reductions,
    shapes,
    ufuncs,
)
from xpcompile._ext.numpy.decompositions.table import DECOMPOSITIONS, given, with_out


def trace(fn: Function, args: Args, kwargs: Kwargs) -> object:
    """Trace a call as primitives, and return its result. Raises if that cannot be done."""
    kwargs = given(kwargs)
    if type(fn) is np.ufunc and fn.signature and fn.__name__ in ("solve", "solve1"):
        return others.solve_by_signature(*args, **kwargs)
    if type(fn) is np.ufunc:
        return ufuncs.apply(fn, *args, **kwargs)
    if method := functions.ufunc_method(fn):
        return DECOMPOSITIONS[getattr(np.ufunc, method[1])](method[0], *args, **kwargs)
    if fn in DECOMPOSITIONS:
        return DECOMPOSITIONS[fn](*args, **kwargs)
    return with_out(fn, *args, **kwargs)
