"""Operations that raise on bad data when plain, but crash or carry on when compiled.

Each rule gives an operation harmless arguments, and expects the real ones to be harmless too.
If they are not, the plain function takes over and raises what it raises.
"""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import torch

from ..._errors import Obstacle
from ._tracer import is_inexact, is_mask

aten = torch.ops.aten
Expect: TypeAlias = Callable[[torch.Tensor], None]
Rule: TypeAlias = Callable[[Expect, list[Any], dict[str, Any]], None]


def in_bounds(expect: Expect, index: torch.Tensor, size: Any, *, wraps: bool) -> torch.Tensor:
    if size == 0 and index.numel() != 0:
        raise Obstacle("it indexes an empty array")
    position = index.to(torch.int64)
    if wraps:
        position = torch.where(position < 0, position + size, position)
    valid = (position >= 0) & (position < size)
    expect(valid.all())
    return torch.where(valid, position, 0)


def _advanced_index(expect: Expect, args: list[Any], kwargs: dict[str, Any]) -> None:
    indices, axis = list(args[1]), 0
    for i, index in enumerate(indices):
        if is_mask(index):
            axis += index.ndim
            continue
        if index is not None:
            indices[i] = in_bounds(expect, index, args[0].shape[axis], wraps=True)
        axis += 1
    args[1] = indices


def _along_axis(*, wraps: bool) -> Rule:
    def rule(expect: Expect, args: list[Any], kwargs: dict[str, Any]) -> None:
        size = args[0].shape[args[1]] if args[0].ndim else 1
        args[2] = in_bounds(expect, args[2], size, wraps=wraps)

    return rule


def _take(expect: Expect, args: list[Any], kwargs: dict[str, Any]) -> None:
    args[1] = in_bounds(expect, args[1], args[0].numel(), wraps=True)


def _embedding(expect: Expect, args: list[Any], kwargs: dict[str, Any]) -> None:
    args[1] = in_bounds(expect, args[1], args[0].shape[0], wraps=False)


def _class_labels(expect: Expect, args: list[Any], kwargs: dict[str, Any]) -> None:
    ignored = args[1] == args[4]
    labels = in_bounds(expect, args[1].masked_fill(ignored, 0), args[0].shape[-1], wraps=False)
    args[1] = torch.where(ignored, args[1], labels)


def _integer_division(expect: Expect, args: list[Any], kwargs: dict[str, Any]) -> None:
    a, b = args[:2]
    dtype = torch.result_type(a, b)
    if is_inexact(dtype) or dtype == torch.bool or kwargs.get("rounding_mode", "floor") is None:
        return
    if isinstance(b, int) and b not in (0, -1):
        return
    divisor = b.to(dtype) if isinstance(b, torch.Tensor) else a.new_full((), b, dtype=dtype)
    valid = divisor != 0
    if dtype.is_signed:  # The processor traps on this overflow as it does on zero.
        valid = valid & ((divisor != -1) | (a != torch.iinfo(dtype).min))
    expect(valid.all())
    args[1] = torch.where(valid, divisor, 1)


def _true_division(expect: Expect, args: list[Any], kwargs: dict[str, Any]) -> None:
    if "rounding_mode" in kwargs:
        _integer_division(expect, args, kwargs)


def _variance(expect: Expect, args: list[Any], kwargs: dict[str, Any]) -> None:
    x, axes = args[0], args[1] if len(args) > 1 else None
    count = x.numel() if not axes or not x.ndim else math.prod(x.shape[a] for a in axes)
    correction = kwargs.get("correction")
    if count <= (1 if correction is None else correction):
        raise Obstacle("torch warns that a variance has no degrees of freedom")


def _each(names: str, rule: Rule) -> dict[Any, Rule]:
    packets = [getattr(aten, name + end, None) for name in names.split() for end in ("", "_")]
    return {packet: rule for packet in packets if packet is not None}


#: By operator, whatever the overload. A rule edits the positional arguments in place.
RULES: dict[Any, Rule] = {
    **_each("index index_put", _advanced_index),
    **_each("index_select index_add index_copy index_reduce", _along_axis(wraps=False)),
    **_each("gather scatter scatter_add scatter_reduce", _along_axis(wraps=False)),
    **_each("index_fill", _along_axis(wraps=True)),
    **_each("take put", _take),
    **_each("embedding", _embedding),
    **_each("nll_loss_forward", _class_labels),
    **_each("floor_divide remainder fmod", _integer_division),
    **_each("div", _true_division),
    **_each("var std var_mean std_mean", _variance),
}
