"""Finds the ``xp`` of a call that Dynamo inlines.

The namespaces are made on import, since Dynamo runs an import but cannot look into a cache.
"""

from types import FunctionType

import numpy as np
import torch

from xpcompile._api.namespace import extend
from xpcompile._core.control import carries
from xpcompile._core.util import containers
from xpcompile._core.util.aliases import Function, Namespace
from xpcompile._ext.dynamo.substitutes import substitute_resolvers

substitute_resolvers()

_NUMPY, _TORCH = extend(np), extend(torch)


def namespace(fn: Function, given: Namespace, arguments: object) -> Namespace:
    """Return the extended NumPy or torch for a call, going by `given` or else by its arguments."""
    if given is not None:
        return _NUMPY if given.__name__.endswith("numpy") else _TORCH
    for leaf in containers.flatten(arguments)[0]:
        if not (carries.is_scalar(leaf) or isinstance(leaf, str)):
            return _TORCH
    return _NUMPY if type(fn) is FunctionType else _TORCH
