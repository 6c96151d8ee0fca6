"""What Dynamo traces in place of the helpers of the array API that it cannot read.

That covers each copy of array-api-compat and array-api-extra that is loaded, vendored ones too.
Only traces see a substitute: a plain call runs the original.
"""

import importlib
import math
import sys
from types import FunctionType, ModuleType

import torch

from xpcompile._core.function.resolver import resolve_by_list
from xpcompile._core.util.aliases import Function
from xpcompile._core.util.clones import clone_function

_HELPERS = {"array_api_compat", "array_api_extra"}
_done: set[str] = set()


def substitute_resolvers() -> None:
    """Register the substitutes for what has been imported since the last time."""
    copies = [name for name in _new_modules() if name.endswith("array_api_compat")]
    for name in copies:
        wrapped = importlib.import_module(f"{name}.torch")
        original = sys.modules[name].array_namespace
        _substitute(original, _resolver(_with_globals(original), wrapped))
    for name in _new_modules():
        _done.add(name)
        for fn in list(vars(sys.modules[name]).values()):
            if type(fn) is FunctionType and fn.__module__ == name:
                names = fn.__code__.co_names
                if "math" in names and "isnan" in names:
                    _substitute(fn, _with_globals(fn, math=_MATH))


def _new_modules() -> list[str]:
    names = [name for name in list(sys.modules) if "array_api_" in name and name not in _done]
    return [name for name in names if _HELPERS.intersection(name.split(".")) and sys.modules[name]]


def _substitute(original: Function, substitute: Function) -> None:
    try:
        torch.compiler.substitute_in_graph(original, skip_signature_check=True)(substitute)
    except ValueError:  # Somebody else has been there first.
        return


def _with_globals(fn: FunctionType, **names: object) -> FunctionType:
    """Return a clone of `fn`, with `names` changed among its globals."""
    # Given a `__name__`, Dynamo would look for the globals in that module.
    scope = {name: x for name, x in fn.__globals__.items() if name != "__name__"} | names
    return clone_function(fn, scope=scope if names else None)


def _resolver(original: Function, wrapped: ModuleType) -> Function:
    def array_namespace(
        *xs: object, api_version: str | None = None, use_compat: bool | None = None
    ) -> object:
        xp = resolve_by_list(xs, api_version, use_compat, wrapped)
        return original(*xs, api_version=api_version, use_compat=use_compat) if xp is None else xp

    return array_namespace


def _isnan(x: float) -> bool:
    """Replace ``math.isnan``, at which torch 2.11 to 2.16 end the trace of a dynamic number."""
    return x != x


_MATH = ModuleType("math")
vars(_MATH).update(vars(math), isnan=_isnan, __name__=f"{__name__}.math")
