"""Aliases that say what an ``Any`` stands for."""

from collections.abc import Callable
from typing import Any, TypeAlias

Array: TypeAlias = Any
DType: TypeAlias = Any
Namespace: TypeAlias = Any
Function: TypeAlias = Callable[..., Any]
Args: TypeAlias = tuple[Any, ...]
Kwargs: TypeAlias = dict[str, Any]
