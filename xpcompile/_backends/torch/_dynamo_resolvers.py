"""Answers a library's ``array_namespace`` for Dynamo, which cannot trace all of them.

array-api-compat up to 1.14 collects modules in a set, which stops torch 2.11, and SciPy 1.18 builds
a union of NumPy's types, which stops torch 2.16. A resolver looks only at the types of its
arguments, so it is simply called, with empty tensors.
"""

from contextlib import AbstractContextManager
from types import FunctionType, ModuleType
from typing import Any

import torch

from ..._origin import is_library_scope, is_own_file
from . import _private


def resolving_namespaces() -> AbstractContextManager[None]:
    return _private.intercept(_private.variables.UserFunctionVariable, "call_function", _resolve)


def _is_resolver(fn: Any) -> bool:
    return (
        type(fn) is FunctionType
        and fn.__name__ == "array_namespace"
        and is_library_scope(fn.__globals__)
        and not is_own_file(fn.__code__.co_filename)
    )


def _stand_in(variable: Any) -> Any:
    kind = variable.python_type()
    if issubclass(kind, torch.Tensor):
        return torch.empty(0)
    return kind() if kind in (int, float) else variable.as_python_constant()


def _resolve(call: Any, function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    xp = None
    if _is_resolver(function.fn):
        try:
            xp = function.fn(*map(_stand_in, args), **{k: _stand_in(v) for k, v in kwargs.items()})
        except Exception:  # Tracing it will raise the same, where the function can catch it.
            xp = None
    if not isinstance(xp, ModuleType):
        return call(function, tx, args, kwargs)
    return _private.VariableBuilder(tx, tx.import_source(xp.__name__))(xp)
