"""Computes with dynamic Python floats, which the graph takes as 0-d float64 tensors.

torch has a pass for this, but in 2.11 to 2.16 it can leave a stale value in a cached graph.
"""

from collections.abc import Sequence

import torch

from xpcompile._core.ir import torch_ops
from xpcompile._core.ir.blocks import Graph
from xpcompile._core.ir.operators import aten, find_operator, is_inexact, packets
from xpcompile._core.ir.specs import tensors_in
from xpcompile._core.passes.tracing import expand, map_nodes
from xpcompile._core.util.aliases import Args, Kwargs
from xpcompile._core.util.compat import Operator


def compute_floats_as_tensors(graph: Graph) -> Graph:
    """Turn each `torch_ops.operate` into operators that never read the floats in Python."""
    return map_nodes(graph, lambda x: expand(x, _operate) if x.op is torch_ops.operate else [x])


#: Elementwise operators, their overloads that take scalars, and the one that takes tensors instead.
_TABLE = (
    ("add sub mul div remainder fmod copysign", "Tensor Scalar", "Tensor"),
    ("eq ne lt le gt ge masked_fill fill lerp rsub", "Scalar", "Tensor"),
    ("div", "Tensor_mode Scalar_mode", "Tensor_mode"),
    ("floor_divide", "default Scalar", "default"),
    ("clamp clamp_min clamp_max", "default", "Tensor"),
    ("pow", "Scalar Tensor_Scalar", "Tensor_Tensor"),
)
_ELEMENTWISE: dict[Operator, Operator] = {
    getattr(packet, overload): getattr(packet, on_tensors)
    for names, overloads, on_tensors in _TABLE
    for packet in packets(names)
    for overload in overloads.split()
    if hasattr(packet, overload) and hasattr(packet, on_tensors)
}
#: Operators that fill a tensor, each with the position of the fill value.
_FILLS = {
    aten.scalar_tensor.default: 0,
    aten.full.default: 1,
    aten.full_like.default: 1,
    aten.new_full.default: 2,
}
_WITH_ALPHA, _KEEP_DTYPE = packets("add sub rsub"), packets("masked_fill fill")
_EXACT = (torch.float32, torch.float64, torch.complex64, torch.complex128)


def takes_tensor(op: Operator, position: int, dtypes: list[torch.dtype]) -> bool:
    """Return whether this positional argument of `op` can be a float that a tensor holds."""
    if op in _FILLS:
        return position == _FILLS[op]
    # Half precision computes with its scalars in float32, which a tensor operand would not.
    if op not in _ELEMENTWISE or any(is_inexact(d) and d not in _EXACT for d in dtypes):
        return False
    limit = 2 if op.overloadpacket in _WITH_ALPHA else 3
    return position < limit and (op.overloadpacket not in _KEEP_DTYPE or is_inexact(dtypes[0]))


def _operate(name: str, floats: Sequence[int], args: Args, kwargs: Kwargs) -> object:
    """Do what `torch_ops.operate` does, but keep the floats in their tensors."""
    op = find_operator(name)
    if op in _FILLS:
        position = _FILLS[op]
        like, value = op(*args[:position], 0.0, *args[position + 1 :], **kwargs), args[position]
        if like.dtype not in (torch.float64, torch.complex128, torch.bool):
            # torch refuses a fill value that overflows.
            info = torch.finfo(like.dtype) if is_inexact(like.dtype) else torch.iinfo(like.dtype)
            fits = (value >= info.min) & (value <= info.max)
            torch_ops.expect(fits | value.isinf() if is_inexact(like.dtype) else fits)
        return like.copy_(value)
    first = tensors_in([arg for i, arg in enumerate(args) if i not in floats])[0]
    dtype = torch.result_type(first, 1.0)
    operands, is_clamp = list(args), op.overloadpacket in (aten.clamp, aten.clamp_)
    for i, arg in enumerate(args):
        if i in floats:
            operands[i] = arg.to(device=first.device, dtype=dtype)
        elif is_clamp and type(arg) in (int, float, torch.SymInt):
            operands[i] = first.new_full((), arg, dtype=dtype)
    if op is aten.pow.Tensor_Scalar and not dtype.is_complex:
        # torch takes a root for these exponents, which differs from a power at -inf and -0.0.
        special = (first == -torch.inf) | (first == 0) & (1 / first < 0)
        torch_ops.expect((args[1].abs() != 0.5) | ~special.any())
    return _ELEMENTWISE[op](*operands, **kwargs)
