"""torch's ``xp`` as a constant, for Dynamo: it runs an import, but cannot look into a cache."""

import torch

from ._xp import extend

xp = extend(torch)
