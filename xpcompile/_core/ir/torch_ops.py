"""The operations on tensors that xpcompile adds to ATen's, each defined by what it does."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xpcompile._core.ir.guards import GuardFailure
from xpcompile._core.ir.numpy_kernels import run_numpy
from xpcompile._core.ir.operators import find_operator, is_real
from xpcompile._core.ir.specs import Like
from xpcompile._core.util.aliases import Args, Kwargs


def _expect(ok: Tensor) -> None:
    if not ok:
        raise GuardFailure


# It is an operator so that a trace sees it, wherever it is called from.
torch.library.define("xpcompile::expect", "(Tensor ok) -> ()")
torch.library.impl("xpcompile::expect", "default", _expect)
torch.library.impl("xpcompile::expect", "meta", lambda ok: None)
#: ``expect(ok)`` says that the graph holds only if the 0-d boolean `ok` is true.
expect = torch.ops.xpcompile.expect.default


def apply_by_name(name: str, operands: Sequence[Tensor]) -> object:
    """Call the operator with this name. This implements `eager`."""
    return find_operator(name)(*operands)


# `torch.library.custom_op` would add wrappers that cost more than a small kernel does.
torch.library.define("xpcompile::eager", "(str name, Tensor[] operands) -> Tensor")
torch.library.impl("xpcompile::eager", "default", apply_by_name)

#: ``eager(name, operands)`` runs ATen's own kernel, which a compiler cannot look into.
eager = torch.ops.xpcompile.eager.default


def _send(x: Tensor, device: torch.device) -> Tensor:
    # A fill gets its value with the launch, whereas a copy may wait for the device.
    return torch.full(x.shape, x.item(), dtype=x.dtype, device=device)


def _fetch(scalars: Sequence[Tensor]) -> list[Tensor]:
    early = [x.to("cpu", non_blocking=True) for x in scalars[:-1]]
    last = scalars[-1].cpu()  # This waits for the stream, and so for the other copies too.
    return [*(x.clone() for x in early), last]  # Those are in pinned memory.


torch.library.define("xpcompile::send", "(Tensor x, Device device) -> Tensor")
torch.library.define("xpcompile::fetch", "(Tensor[] scalars) -> Tensor[]")
torch.library.impl("xpcompile::send", "default", _send)
torch.library.impl("xpcompile::fetch", "default", _fetch)
#: ``send(x, device)`` copies a scalar from the CPU without waiting for the device.
send = torch.ops.xpcompile.send.default
#: ``fetch(scalars)`` copies scalars to the CPU, and waits for their device once.
fetch = torch.ops.xpcompile.fetch.default


def _numpy_kernel(
    source: str, ignored: str, dtype: torch.dtype, shape: Sequence[int], operands: Sequence[Tensor]
) -> Tensor:
    arrays = [x.numpy(force=True) for x in operands]
    stored = np.dtype(str(dtype).removeprefix("torch."))
    return torch.from_numpy(run_numpy(source, ignored, stored, shape, arrays))


def _blank(
    source: str, ignored: str, dtype: torch.dtype, shape: Sequence[int], operands: Sequence[Tensor]
) -> Tensor:
    return operands[0].new_empty(shape, dtype=dtype)


torch.library.define(
    "xpcompile::numpy_kernel",
    "(str source, str ignored, ScalarType dtype, SymInt[] shape, Tensor[] operands) -> Tensor",
)
torch.library.impl("xpcompile::numpy_kernel", "cpu", _numpy_kernel)
torch.library.impl("xpcompile::numpy_kernel", "meta", _blank)
#: `run_numpy` as an operator, which a compiler cannot look into.
numpy_kernel = torch.ops.xpcompile.numpy_kernel.default


def pick(x: Tensor, axis: int, position: Tensor, length: int = 1) -> Tensor:
    """Return the view of `x` that keeps `length` positions along an axis, from `position` on."""
    return x.narrow(axis, int(position) if is_real(position) else 0, length)


def mirror(x: Tensor, axes: Sequence[int]) -> Tensor:
    """Stand for the view of `x` with a negative step along `axes`, which torch cannot make."""
    return x.flip(list(axes))


def operate(name: str, floats: Sequence[int], args: Args, kwargs: Kwargs) -> Any:
    """Call an operator. The arguments at the positions `floats` are floats, held in tensors."""
    numbers = {i: float(args[i]) if is_real(args[i]) else 1.0 for i in floats}
    return find_operator(name)(*(numbers.get(i, arg) for i, arg in enumerate(args)), **kwargs)


def blanks(likes: Sequence[Like]) -> list[Tensor]:
    """Return uninitialised contiguous tensors, of which only the types and sizes are used."""
    return [torch.empty(shape, dtype=dtype, device=device) for shape, dtype, device in likes]
