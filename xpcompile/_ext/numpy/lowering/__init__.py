"""Lowers NumPy's operations to torch's.

A rule gets the arguments of NumPy's function, and raises for any that it does not cover. The tracer
then traces through the function, or makes it a host call. `rules` says what the two kinds of rule
return, and `operands` has what they are written with.
"""

import numpy as np

from xpcompile._core.util.aliases import Args, Function, Kwargs
from xpcompile._ext.numpy import functions
from xpcompile._ext.numpy.lowering import (  # noqa: F401  # Each adds its rules.
    assignment,
    creation,
    indexing,
    linalg,
    reductions,
    shapes,
    sorting,
    ufuncs,
)
from xpcompile._ext.numpy.lowering.operands import need
from xpcompile._ext.numpy.lowering.rules import RULES, given


def lower(fn: Function, args: Args, kwargs: Kwargs) -> object:
    """Trace a call by its rule, and return the result. Raises if it has none that applies."""
    if type(fn) is np.ufunc and fn.signature and fn.__name__ in ("solve", "solve1"):
        return linalg.solve_by_signature(*args, **kwargs)
    if type(fn) is np.ufunc:
        return ufuncs.call(fn, *args, **given(kwargs))
    if method := functions.ufunc_method(fn):
        fn, args = getattr(np.ufunc, method[1]), (method[0], *args)
    need(fn in RULES)
    return RULES[fn](*args, **given(kwargs))
