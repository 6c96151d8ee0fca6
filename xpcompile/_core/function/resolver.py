"""Finds the namespace of arrays with lists alone, so that Dynamo can trace it."""

from collections.abc import Sequence
from types import ModuleType

import array_api_compat

from xpcompile._core.function.context import under_dynamo
from xpcompile._core.util.aliases import Namespace


def array_namespace(
    *xs: object, api_version: str | None = None, use_compat: bool | None = None
) -> Namespace:
    """Return the array API namespace of `xs`, found in a way that ``torch.compile`` can trace.

    Parameters, results and errors are those of ``array_api_compat.array_namespace``.

    Examples
    --------
    >>> import numpy as np, xpcompile
    >>> xpcompile.array_namespace(np.ones(3), 2.0, None).__name__
    'array_api_compat.numpy'
    """
    if under_dynamo():
        from array_api_compat import torch as wrapped

        xp = resolve_by_list(xs, api_version, use_compat, wrapped)
        if xp is not None:
            return xp
    return array_api_compat.array_namespace(*xs, api_version=api_version, use_compat=use_compat)


def resolve_by_list(
    xs: Sequence[object], api_version: str | None, use_compat: bool | None, wrapped: ModuleType
) -> ModuleType | None:
    """Return the namespace of tensors and scalars, or ``None`` to leave it to array-api-compat.

    array-api-compat collects namespaces in a set and caches them, and Dynamo can read neither.
    `wrapped` is the torch namespace of the copy of array-api-compat that is being asked.
    """
    import torch

    arrays = [x for x in xs if x is not None and type(x) not in (bool, int, float, complex)]
    if len(arrays) == 0 or not all(isinstance(x, torch.Tensor) for x in arrays):
        return None
    if api_version is not None and api_version != wrapped.__array_api_version__:
        return None
    if use_compat is None or use_compat is True:
        return wrapped
    return torch if use_compat is False else None


def library_of(xp: Namespace) -> str:
    """Return the name of a namespace's library.

    That is ``"torch"`` for torch, for array-api-compat's torch and for a vendored copy of that.
    """
    return str(xp.__name__).rpartition("array_api_compat.")[2]
