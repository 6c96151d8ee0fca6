"""The list-based namespace resolver."""

from typing import Any

import array_api_compat

from ._context import under_dynamo
from ._typing import Namespace


def array_namespace(
    *xs: Any, api_version: str | None = None, use_compat: bool | None = None
) -> Namespace:
    """The array API namespace of `xs`, found in a way that ``torch.compile`` can trace.

    Parameters, results and errors are those of ``array_api_compat.array_namespace``.

    Examples
    --------
    >>> import numpy as np, xpcompile
    >>> xpcompile.array_namespace(np.ones(3), 2.0, None).__name__
    'array_api_compat.numpy'
    """
    if under_dynamo() and use_compat in (None, True, False) and _only_tensors(xs):
        import torch
        from array_api_compat import torch as compat

        if use_compat is False:
            return torch
        if api_version is None or api_version == compat.__array_api_version__:
            return compat
    return array_api_compat.array_namespace(*xs, api_version=api_version, use_compat=use_compat)


def _only_tensors(xs: tuple[Any, ...]) -> bool:
    """Whether `xs` holds tensors and no other array. Uses no set and no cache, unlike compat."""
    import torch

    arrays = [x for x in xs if x is not None and type(x) not in (bool, int, float, complex)]
    return len(arrays) > 0 and all(isinstance(x, torch.Tensor) for x in arrays)


def library_of(xp: Namespace) -> str:
    """``"torch"`` for torch, for array-api-compat's torch and for a vendored copy of that."""
    return str(xp.__name__).rpartition("array_api_compat.")[2]
