"""Sums that are as accurate as NumPy's and torch's, which add pairwise. Inductor adds in sequence.

Its error grows with the number of terms: a million equal ones lose five digits of float64.
"""

import torch
from torch import Tensor

#: So many terms are added in sequence. Along contiguous memory, each lane of a vector takes a part.
_RUN, _CONTIGUOUS_RUN = 64, 256


def is_short(x: Tensor, axes: list[int]) -> bool:
    """Return whether Inductor's own sum is good enough."""
    count = 1
    for axis in axes:
        if not isinstance(x.shape[axis], int):
            return False
        count *= x.shape[axis]
    is_contiguous = x.dtype == torch.float64 and any(str(x.stride(i)) == "1" for i in axes)
    return count <= (_CONTIGUOUS_RUN if is_contiguous else _RUN)


def accurate_sum(x: Tensor, axes: list[int]) -> Tensor:
    """Return ``x.sum(axes, keepdim=True)``, for non-negative axes."""
    if is_short(x, axes):
        return x.sum(axes, keepdim=True)
    if x.dtype != torch.float64:
        return x.double().sum(axes, keepdim=True).to(x.dtype)
    if not all(isinstance(x.shape[axis], int) for axis in axes):
        return _by_extraction(x, axes)
    for axis in sorted(axes, reverse=True):
        x = _in_blocks(x, axis)
    return x


def _in_blocks(x: Tensor, axis: int) -> Tensor:
    """Sum runs of terms, and then the sums of those."""
    if is_short(x, [axis]):
        return x.sum(axis, keepdim=True)
    size, longest = x.shape[axis], _CONTIGUOUS_RUN if str(x.stride(axis)) == "1" else _RUN
    # A run that divides the size leaves no rest, which would need a loop of its own.
    run = next((n for n in range(longest, longest // 4, -8) if not size % n), longest)
    whole = size - size % run
    total = _in_blocks(x.narrow(axis, 0, whole).unflatten(axis, (-1, run)).sum(axis + 1), axis)
    return (
        total + x.narrow(axis, whole, size - whole).sum(axis, keepdim=True)
        if whole < size
        else total
    )


def _by_extraction(x: Tensor, axes: list[int]) -> Tensor:
    """For any size, since to cut that into runs would add guards.

    Each term is split at the last digit of a bound on all partial sums. The upper parts then add up
    without any error, and the lower ones are too small for theirs to matter. That is the first step
    of Rump, Ogita and Oishi's AccSum.
    """
    bound = 4 * x.abs().sum(axes, keepdim=True)
    is_finite = bound < torch.inf
    bound = torch.where(is_finite, bound, 0)
    upper = (bound + x) - bound
    rest = (x - upper).sum(axes, keepdim=True)
    return upper.sum(axes, keepdim=True) + torch.where(is_finite, rest, 0)
