"""Operators that sort and search, and that Inductor cannot look into.

NumPy's sort is vectorised, and ten times as quick as torch's.
"""

import torch
from torch import Tensor

DTYPES = torch.float64, torch.float32, torch.int64, torch.int32


def _sorted_rows(x: Tensor) -> Tensor:
    result = x.detach().clone(memory_format=torch.contiguous_format)
    rows = result.numpy()
    # Stability matters only for -0.0 and 0.0. The bits of -0.0 are those of the least integer.
    bits = rows.view(f"i{rows.itemsize}")
    has_negative_zero = (
        rows.dtype.kind == "f" and bits.min(initial=0) == -1 << 8 * rows.itemsize - 1
    )
    rows.sort(kind="stable" if has_negative_zero else None)
    return result


def _like(x: Tensor) -> Tensor:
    return torch.empty_like(x, memory_format=torch.contiguous_format)


torch.library.define("xpcompile::sorted_rows", "(Tensor x) -> Tensor")
torch.library.impl("xpcompile::sorted_rows", "cpu", _sorted_rows)
torch.library.impl("xpcompile::sorted_rows", "meta", _like)
#: ``sorted_rows(x)`` gives the values of a stable, ascending sort along the last axis.
sorted_rows = torch.ops.xpcompile.sorted_rows.default


def _search(rows: Tensor, values: Tensor, right: bool) -> Tensor:
    return torch.searchsorted(rows.contiguous(), values.contiguous(), right=right)


def _positions(rows: Tensor, values: Tensor, right: bool) -> Tensor:
    return values.new_empty(values.shape, dtype=torch.int64)


torch.library.define("xpcompile::search", "(Tensor rows, Tensor values, bool right) -> Tensor")
torch.library.impl("xpcompile::search", "default", _search)
torch.library.impl("xpcompile::search", "meta", _positions)
#: ``search(rows, values, right)`` is ATen's own ``searchsorted``.
search = torch.ops.xpcompile.search.default
