"""Sums that are as accurate as NumPy's and torch's, which add pairwise. Inductor adds in sequence.

Its error grows with the number of terms: a million equal ones lose five digits of float64.
"""

import math

import torch
from torch import Tensor

#: The most terms to add in sequence. In contiguous memory, a vector's lanes share them.
_RUN, _CONTIGUOUS_RUN = 64, 1024
_LANES = 16
#: Inductor writes out a reduction of up to this many terms, with no loop.
UNROLLED = 7


def is_short(x: Tensor, axes: list[int]) -> bool:
    """Return whether Inductor's own sum is good enough."""
    if not all(isinstance(x.shape[axis], int) for axis in axes):
        return False
    count = math.prod(x.shape[axis] for axis in axes)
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
    """Sum runs of terms, and then the sums of those without further error."""
    if is_short(x, [axis]):
        return x.sum(axis, keepdim=True)
    blocks, rest = _runs(x, axis)
    sums = blocks.sum(axis + 1).flatten(axis, axis + 1)
    are_few = sums.shape[axis] <= _RUN
    total = sums.sum(axis, keepdim=True) if are_few else _by_extraction(sums, [axis])
    return total if rest is None else total + rest.sum(axis, keepdim=True)


def _runs(x: Tensor, axis: int) -> tuple[Tensor, Tensor | None]:
    """Split an axis into three, with runs along the second. Return that and the leftover terms.

    In contiguous memory the runs are interleaved, since to add up a vector's lanes is slow.
    """
    size, lanes = x.shape[axis], _LANES if str(x.stride(axis)) == "1" else 1
    longest = min(_RUN // 2, size // lanes)
    if lanes == 1 and torch.get_num_threads() > 1 and _is_narrow(x):
        # Around an axis that is shorter than a vector, torch 2.13 starts its threads anew for each
        # run. On a busy machine that can take seconds.
        longest = min(longest, UNROLLED)
    # A run that divides the size leaves no rest, which would need a loop of its own.
    run = next((n for n in range(longest, longest // 2, -1) if not size % (n * lanes)), longest)
    whole = size - size % (run * lanes)
    blocks = x.narrow(axis, 0, whole).unflatten(axis, (-1, run, lanes))
    return blocks, x.narrow(axis, whole, size - whole) if whole < size else None


def _is_narrow(x: Tensor) -> bool:
    return any(isinstance(size, int) and 1 < size < _LANES for size in x.shape)


def _by_extraction(x: Tensor, axes: list[int]) -> Tensor:
    """Sum in two passes that need no size. To cut a symbolic size into runs would add guards.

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
