"""Python floats that change from call to call. The graph takes them as 0-d float64 tensors.

torch has a pass for this, but in 2.11 to 2.16 it can leave a stale value in a cached graph.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch

from ._ir import tensors_in
from ._tracer import is_inexact

aten = torch.ops.aten


class Float:
    """A float among the arguments of an operator, whose value is in `tensor`."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor


def _overloads(names: str, *kinds: str) -> list[Any]:
    packets = [getattr(aten, name + end, None) for name in names.split() for end in ("", "_")]
    return [getattr(packet, kind) for packet in packets for kind in kinds if hasattr(packet, kind)]


#: Elementwise operators, each with the overload that takes tensors in place of its scalars.
_ELEMENTWISE: dict[Any, Any] = {
    op: getattr(op.overloadpacket, kind)
    for ops, kind in (
        (_overloads("add sub mul div remainder fmod copysign", "Tensor", "Scalar"), "Tensor"),
        (_overloads("eq ne lt le gt ge masked_fill fill", "Scalar"), "Tensor"),
        (_overloads("div", "Tensor_mode", "Scalar_mode"), "Tensor_mode"),
        (_overloads("floor_divide", "default", "Scalar"), "default"),
        (_overloads("clamp clamp_min clamp_max", "default"), "Tensor"),
        (_overloads("lerp", "Scalar"), "Tensor"),
    )
    for op in ops
    if hasattr(op.overloadpacket, kind)
}
_ELEMENTWISE[aten.rsub.Scalar] = aten.rsub.Tensor
_ELEMENTWISE[aten.pow.Scalar] = _ELEMENTWISE[aten.pow.Tensor_Scalar] = aten.pow.Tensor_Tensor
#: Operators that fill a tensor, each with the position of the fill value.
_FILLS = {
    aten.scalar_tensor.default: 0,
    aten.full.default: 1,
    aten.full_like.default: 1,
    aten.new_full.default: 2,
}
_EXACT = (torch.float32, torch.float64, torch.complex64, torch.complex128)


def takes_tensor(op: Any, position: int, dtypes: list[torch.dtype]) -> bool:
    """Whether `apply` can feed a float to this positional argument of `op`."""
    if op in _FILLS:
        return position == _FILLS[op]
    # Half precision computes with its scalars in float32, which a tensor operand would not.
    if op not in _ELEMENTWISE or any(is_inexact(d) and d not in _EXACT for d in dtypes):
        return False
    limit = 2 if op.overloadpacket in _WITH_ALPHA else 3
    return position < limit and (op.overloadpacket not in _KEEP_DTYPE or is_inexact(dtypes[0]))


_WITH_ALPHA = (aten.add, aten.add_, aten.sub, aten.sub_, aten.rsub)
_KEEP_DTYPE = (aten.masked_fill, aten.masked_fill_, aten.fill, aten.fill_)


def apply(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], expect: Any) -> Any:
    """``op(*args, **kwargs)``, where some of `args` are `Float`."""
    if op in _FILLS:
        position = _FILLS[op]
        like = op(*args[:position], 0.0, *args[position + 1 :], **kwargs)
        value = args[position].tensor
        if like.dtype not in (torch.float64, torch.complex128, torch.bool):
            # torch refuses a fill value that overflows.
            info = torch.finfo(like.dtype) if is_inexact(like.dtype) else torch.iinfo(like.dtype)
            expect(
                (value >= info.min) & (value <= info.max) | value.isinf() & is_inexact(like.dtype)
            )
        return like.copy_(value)
    first = tensors_in(args)[0]
    dtype = torch.result_type(first, 1.0)

    def operand(arg: Any) -> Any:
        if isinstance(arg, Float):
            return arg.tensor.to(device=first.device, dtype=dtype)
        is_bound = op.overloadpacket in (aten.clamp, aten.clamp_) and arg is not None
        if is_bound and not isinstance(arg, torch.Tensor):
            return first.new_full((), arg, dtype=dtype)
        return arg

    if op is aten.pow.Tensor_Scalar and not dtype.is_complex:
        # torch takes a root for these exponents, which differs from a power at -inf and -0.0.
        special = (first == -torch.inf) | (first == 0) & (1 / first < 0)
        expect((args[1].tensor.abs() != 0.5) | ~special.any())
    return _ELEMENTWISE[op](*map(operand, args), **kwargs)


def _larger(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return torch.where(b > a, b, a)  # Python's max, NaN and all.


def _smaller(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return torch.where(b < a, b, a)


#: Python's arithmetic on floats, by the name that it has in Dynamo's graphs.
TOTAL: dict[str, Callable[..., torch.Tensor]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "abs": torch.abs,
    "pos": torch.clone,
    "sym_float": torch.clone,
    "float": torch.clone,
    "max": _larger,
    "min": _smaller,
    "sym_max": _larger,
    "sym_min": _smaller,
}
#: The same, for what raises in Python where a tensor would get an infinity or NaN.
PARTIAL: dict[str, Callable[..., torch.Tensor]] = {
    "truediv": torch.div,
    "pow": torch.pow,
    **{
        prefix + name: getattr(torch, name)
        for name in "sqrt exp log log2 sin cos tan sinh cosh tanh asin acos atan".split()
        for prefix in ("", "sym_", "_sym_")
    },
}
