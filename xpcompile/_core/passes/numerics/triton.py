"""Repairs for what Inductor's Triton kernels compute differently from eager torch on a GPU.

The docstring of each repair says what Triton gets wrong. They were checked on torch 2.11.
"""

from typing import Any

import torch
from torch import Tensor

from xpcompile._core.ir.blocks import Block
from xpcompile._core.ir.operators import aten, is_inexact, packet_of, packets
from xpcompile._core.passes.numerics.elementwise import Operand, promoted
from xpcompile._core.passes.numerics.table import repairs, run_eagerly
from xpcompile._core.runtime import accelerators, sorting
from xpcompile._core.util.compat import Operator
from xpcompile._core.util.errors import Failure

_SORTS = packets("argsort msort sort")


def triton_settings(block: Block, *, autotunes: bool) -> dict[str, object]:
    """Return Inductor's settings for a block that has tensors on a GPU. The user may autotune."""
    settings: dict[str, object] = {
        # Triton otherwise divides float32 only approximately, and flushes subnormal numbers.
        "eager_numerics.division_rounding": True,
        "eager_numerics.disable_ftz": True,
        # Inductor would time variants of each kernel on its first run. That waits for every
        # stream, and the order of a sum would depend on which one wins.
        "deterministic": not autotunes,
        "triton.autotune_pointwise": autotunes,
    }
    # Triton's sort orders ties otherwise than ATen's. It exists only as a persistent reduction.
    if any(packet_of(node.op) in _SORTS for node in block.all_nodes()):
        settings["triton.persistent_reductions"] = False
    return settings


def require_no_negative_zero(block: Block) -> None:
    """Raise a `Failure` for the constant -0.0 on a GPU, which Triton makes +0 before torch 2.13."""
    if torch.__version__ >= "2.13" or not accelerators.used_by(block):
        return
    for node in block.all_nodes():
        if any(str(x) == "-0.0" for x in (*node.args, *node.kwargs.values()) if type(x) is float):
            raise Failure("it uses the constant -0.0 on a GPU", "Upgrade to torch 2.13.")


def _is_on_cpu(*operands: object) -> bool:
    return all(x.is_cpu for x in operands if isinstance(x, Tensor))


def _overloads(*packets: Any) -> list[Operator]:
    """Return the overloads for tensors and numbers, without those that take ``out=``."""
    names = "Tensor", "Scalar", "Tensor_Scalar", "Scalar_Tensor"
    return [getattr(x, name) for x in packets for name in names if name in x.overloads()]


@repairs(*_overloads(aten.bitwise_left_shift, aten.__lshift__, aten.__ilshift__))
@repairs(*_overloads(aten.bitwise_right_shift, aten.__rshift__, aten.__irshift__))
def _shift(op: Operator, x: Any, count: Operand) -> object:
    """Eager shifts everything out for a count that is negative or too large. Triton does not."""
    if _is_on_cpu(x, count) or (type(count) is int and 0 <= count < 8 * x.dtype.itemsize):
        return NotImplemented
    is_left = "lshift" in str(op) or "left" in str(op)
    shift = aten.bitwise_left_shift if is_left else aten.bitwise_right_shift
    result = run_eagerly(shift.Tensor, *promoted(x, count))
    return x.copy_(result) if op.overloadpacket in (aten.__ilshift__, aten.__irshift__) else result


@repairs(aten.neg.default)
def _neg(op: Operator, x: Tensor) -> object:
    """Triton computes `0 - x`, which is +0 for +0."""
    return NotImplemented if x.is_cpu or not x.is_floating_point() else x * -1


@repairs(aten.signbit.default)
def _signbit(op: Operator, x: Tensor) -> object:
    """Except in float32, Triton tests `x < 0`, which is false for -0."""
    if x.is_cpu or not x.is_floating_point():
        return NotImplemented
    return torch.ones_like(x).copysign(x) < 0


@repairs(aten.i0.default, aten.special_i1.default, aten.hardsigmoid.default, aten.hardswish.default)
def _unary(op: Operator, x: Tensor) -> object:
    """Eager's Bessel functions give NaN at infinity, and the others take 1/6 in float32."""
    return NotImplemented if x.is_cpu else run_eagerly(op, x)


@repairs(*_overloads(aten.searchsorted, aten.bucketize))
def _search(op: Operator, a: Any, b: Any, **options: Any) -> object:
    """Triton's search places NaN first, and eager's last."""
    rows, values = (b, a) if op.overloadpacket is aten.bucketize else (a, b)
    dtype = torch.result_type(rows, values)
    if rows.is_cpu or not dtype.is_floating_point:
        return NotImplemented
    if not isinstance(values, Tensor):
        values = aten.scalar_tensor(values, dtype=dtype, device=rows.device)
    if (sorter := options.get("sorter")) is not None:
        rows = rows.gather(-1, sorter)
    is_right = bool(options.get("right")) or options.get("side") == "right"
    positions = sorting.search(rows, values, is_right)
    return positions.int() if options.get("out_int32") else positions


@repairs(*(getattr(aten.linspace, x) for x in aten.linspace.overloads() if "out" not in x))
def _linspace(op: Operator, *args: object, **kwargs: Any) -> object:
    """For integers, eager on a GPU rounds the steps in a way of its own."""
    result = op(*args, **kwargs)
    if not result.is_cpu and not is_inexact(result.dtype):
        raise Failure("it calls linspace for integers on a GPU", "Use arange.")
    return NotImplemented


@repairs(aten.grid_sampler_2d.default, aten.max_pool2d_with_indices.default)
@repairs(aten.nll_loss_forward.default, aten.soft_margin_loss.default)
def _refuse(op: Operator, x: Tensor, *args: object, **kwargs: object) -> object:
    """These differ on NaN, infinities or weights that add up to 0, and have no simple repair."""
    if x.is_cpu or (op is aten.nll_loss_forward.default and args[1] is None):
        return NotImplemented
    raise Failure(f"it calls {op.overloadpacket}, which Inductor computes otherwise on a GPU")
