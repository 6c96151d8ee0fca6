"""Lets Dynamo trace the list-based resolver in place of array-api-compat's, or a vendored copy's.

Up to 1.14 those collect modules in a set, which torch 2.11 cannot trace. The substitution goes
through a public hook, applies only inside a trace, and gives the same result.
"""

import importlib
import sys
from types import ModuleType
from typing import Any

import torch

from ..._namespace import only_tensors

_SUFFIX = "array_api_compat.common._helpers"
_done: set[str] = set()


def substitute_resolvers() -> None:
    for name in [
        name for name in list(sys.modules) if name.endswith(_SUFFIX) and name not in _done
    ]:
        _done.add(name)
        try:
            _substitute(sys.modules[name], name.removesuffix(".common._helpers"))
        except (AttributeError, ImportError, TypeError, ValueError):
            continue  # A copy unlike those known: Dynamo traces it as it is.


def _substitute(helpers: ModuleType, package: str) -> None:
    compat = importlib.import_module(f"{package}.torch")

    def array_namespace(
        *xs: Any, api_version: str | None = None, use_compat: bool | None = None
    ) -> ModuleType:
        if only_tensors(xs) and api_version in (None, compat.__array_api_version__):
            if use_compat is None or use_compat is True:
                return compat
            if use_compat is False:
                return torch
        # The plain call knows what to raise, and no `except` in the caller can catch this.
        torch.compiler.disable(only_tensors)(xs)
        raise AssertionError

    torch.compiler.substitute_in_graph(helpers.array_namespace)(array_namespace)
