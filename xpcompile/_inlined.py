"""The ``xp`` of a call that Dynamo inlines. Dynamo runs an import, but cannot look into a cache."""

from types import FunctionType
from typing import Any

import numpy as np
import torch

from . import _carry, _tree
from ._typing import Function, Namespace
from ._xp import extend

_NUMPY, _TORCH = extend(np), extend(torch)


def namespace(fn: Function, given: Namespace, arguments: Any) -> Namespace:
    if given is not None:
        return _NUMPY if given.__name__.endswith("numpy") else _TORCH
    for leaf in _tree.flatten(arguments)[0]:
        if not (_carry.is_scalar(leaf) or isinstance(leaf, str)):
            return _TORCH
    return _NUMPY if type(fn) is FunctionType else _TORCH
