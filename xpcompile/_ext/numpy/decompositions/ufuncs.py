"""Takes ``out`` and ``where`` out of the calls of ufuncs, and turns ``+=`` into ``+``."""

import functools
from typing import Any

import numpy as np

from xpcompile._core.ir import primitives as markers
from xpcompile._core.util.aliases import Function
from xpcompile._core.util.arrays import is_finite
from xpcompile._ext.numpy import functions, primitives
from xpcompile._ext.numpy.decompositions.table import DECOMPOSITIONS, decomposition
from xpcompile._ext.numpy.operands import call, current, need, record
from xpcompile._ext.numpy.primitives import OPERATORS
from xpcompile._ext.numpy.selections import selection_of
from xpcompile._ext.numpy.sparse import is_sparse_proxy
from xpcompile._ext.numpy.symbolic import array_of, dtype_of, is_traced, leaves


def apply(fn: Function, /, *args: Any, out: Any = None, where: Any = True, **options: Any) -> Any:
    """Trace a call of a ufunc, or of the operator that stands for one."""
    ufunc = OPERATORS.get(fn, fn)
    inputs, given = args[: ufunc.nin], args[ufunc.nin :] or (out if type(out) is tuple else (out,))
    if ufunc is np.conjugate and is_sparse_proxy(args[0]):
        need(given[0] is None and not options and where is True)
        return args[0].conjugate()
    if ufunc is np.divmod and given[0] is None and not options and where is True:
        return record(np.floor_divide, *inputs), record(np.remainder, *inputs)
    need(options.keys() <= {"casting", "dtype", "order", "subok", "axis"})
    if where is not True:
        need(given[0] is not None and ufunc.nout == 1 and not ufunc.signature)
        # What is left out must cause no error, so it is computed from ones.
        inputs = tuple(
            call(np.where, where, x, dtype_of(x).type(1)) if is_traced(x) else x for x in inputs
        )
    result = record(fn, *inputs, **options)
    if isinstance(result, np.int64):
        array_of(result).made = fn, *inputs  # type: ignore[union-attr]
    if not primitives.is_numpys(ufunc):
        _allow_special(result)
    if all(x is None for x in given):
        return result
    if given[0] is Ellipsis and ufunc.nout == 1:
        return call(np.asarray, result)
    need(len(given) == ufunc.nout == 1 and isinstance(given[0], np.ndarray))
    need(not ufunc.signature or given[0].shape == result.shape)
    call(np.copyto, given[0], result, options.get("casting", "same_kind"), where)
    return given[0]


def _allow_special(results: Any) -> None:
    """Give NaN or an infinity from one of SciPy's ufuncs a path of its own. They do not warn."""
    tracer = current()
    for x in filter(array_of, leaves(results)):
        is_known = tracer.run.has_data and not selection_of(x)
        if is_known and not is_finite(np.asarray(x._xpc.value)):
            tracer.run.note_path("not finite")
            tracer.graph.append(markers.tolerate, (x, "divide over invalid"))


def _in_place(fn: Function, x: Any, y: Any) -> Any:
    return apply(OPERATORS[fn], x, y, out=x)


@decomposition(np.ufunc.outer)
def _outer(ufunc: np.ufunc, a: Any, b: Any, /, **options: Any) -> Any:
    a, b = (call(np.asarray, x) for x in (a, b))
    return call(ufunc, a[(..., *[None] * b.ndim)], b, **options)


DECOMPOSITIONS |= {fn: functools.partial(apply, fn) for fn in OPERATORS}
DECOMPOSITIONS |= {fn: functools.partial(_in_place, x) for fn, x in functions.IN_PLACE.items()}
