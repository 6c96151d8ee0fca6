"""Lets all the proxies of a function share its graphs, which so outlive any one proxy."""

import functools
from types import FunctionType, ModuleType

from xpcompile._api.decorator import compiled_function_of, front, unbind, undecorated
from xpcompile._api.function import CompiledFunction
from xpcompile._core.function.job import Shared
from xpcompile._core.function.options import Options
from xpcompile._core.util.aliases import Function
from xpcompile._core.util.ownership import is_library, is_trusted

#: A function keeps its compiled forms for this many sets of options.
_MAX_OPTIONS = 8


def compiled_form(fn: Function, options: Options) -> Function:
    """Return `fn` compiled with `options`, reusing an earlier result if there is one."""
    shared, inner = _shared_by(fn), undecorated(fn)
    for compiled in shared:
        function = compiled_function_of(compiled)
        # `functools.wraps` copies the attribute to other functions.
        if function is not None and function.fn == inner and function.options == options:
            return compiled
    compiled = front(CompiledFunction(inner, options, _has_own_xp(fn)))
    shared[:] = [compiled, *shared[: _MAX_OPTIONS - 1]]
    return compiled


def _has_own_xp(fn: Function) -> bool:
    """Return whether `fn` is an undecorated function of a package, and so expects no injection."""
    fn = unbind(fn, (), {})[0]
    return type(fn) is FunctionType and is_trusted(fn) and not compiled_function_of(fn)


def _shared_by(fn: Function) -> Shared:
    """Return the list in which the compiled forms of `fn` are kept.

    A global table would keep a function alive, with all that it captures. So the table only has
    those that live for good, which also leaves a library's functions untouched. Any other function
    carries its list as an attribute.
    """
    if type(fn) is FunctionType:
        is_lasting = is_library(fn) and "<" not in fn.__qualname__ and not compiled_function_of(fn)
    else:
        is_lasting = not isinstance(fn, functools.partial)
    if is_lasting:
        owner = getattr(fn, "__self__", None)
        return _lasting(fn) if owner is None or isinstance(owner, (type, ModuleType)) else Shared()
    if type(vars(fn).get(Shared.ATTRIBUTE)) is not Shared:
        vars(fn)[Shared.ATTRIBUTE] = Shared()
    shared: Shared = vars(fn)[Shared.ATTRIBUTE]
    return shared


@functools.lru_cache(1024)
def _lasting(fn: Function) -> Shared:
    return Shared()
