"""Lets all the proxies of a function use the same graphs, so that those outlive each of them."""

import functools
from types import FunctionType, ModuleType

from xpcompile._api.decorator import compiled_function_of, front, undecorated
from xpcompile._api.function import CompiledFunction
from xpcompile._core.function.job import Shared
from xpcompile._core.function.options import Options
from xpcompile._core.util.aliases import Function
from xpcompile._core.util.ownership import is_library

#: A function keeps its compiled forms for this many sets of options.
_MAX_OPTIONS = 8


def compiled_form(fn: Function, options: Options) -> Function:
    shared, inner = _shared_by(fn), undecorated(fn)
    for compiled in shared:
        function = compiled_function_of(compiled)
        # `functools.wraps` copies the attribute to other functions.
        if function is not None and function.fn == inner and function.options == options:
            return compiled
    compiled = front(CompiledFunction(inner, options))
    shared[:] = [compiled, *shared[: _MAX_OPTIONS - 1]]
    return compiled


def _shared_by(fn: Function) -> Shared:
    """A table would keep a function alive, and with it all that it captures. So only those are in
    one that live for good, and a library's are left untouched. Any other carries its own.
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
