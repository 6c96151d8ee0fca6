"""Computes evenly spaced floats by NumPy's formulas, since the last bit decides at a bin's edge.

Each function takes the arguments of torch's, and returns ``None`` to leave the call to torch.
"""

import math
from typing import Any

import torch
from torch import Tensor

from xpcompile._core.util.aliases import Function


def _linspace(start: Any, end: Any, steps: Any, **options: Any) -> Tensor | None:
    dtype = options.get("dtype") or torch.float64
    ends = [torch.as_tensor(x, dtype=torch.float64) for x in (start, end) if _is_real(x)]
    if len(ends) < 2 or steps < 2 or dtype.is_complex:
        return None
    positions = torch.arange(steps, dtype=torch.float64)
    last = positions[-1]
    grid = torch.where(
        positions == last, ends[1], positions * ((ends[1] - ends[0]) / last) + ends[0]
    )
    return (grid if dtype.is_floating_point else grid.floor()).to(dtype)


def _arange(*args: Any, **options: Any) -> Tensor | None:
    if len(args) < 2 or options.get("dtype") not in (None, torch.float64):
        return None
    start, stop, step = (*args, 1)[:3]
    if not any(isinstance(x, float) and not x.is_integer() for x in (start, step)):
        return None  # Any formula is exact.
    start, stop, step = float(start), float(stop), float(step)
    count = max(math.ceil((stop - start) / step), 0)
    return torch.arange(count, dtype=torch.float64) * ((start + step) - start) + start


def _is_real(x: object) -> bool:
    return not (x.is_complex() or x.ndim if isinstance(x, Tensor) else isinstance(x, complex))


BY_NAME: dict[str, Function] = {"arange": _arange, "linspace": _linspace}
