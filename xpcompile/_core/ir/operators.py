"""Helpers that inspect ATen's operators and their arguments."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from xpcompile._core.util import compat
from xpcompile._core.util.aliases import Args, Kwargs
from xpcompile._core.util.compat import Operator
from xpcompile._core.util.containers import walk

aten = torch.ops.aten

#: The functions that make a tensor of Python data.
CONSTRUCTORS = ("asarray", "as_tensor", "tensor")
#: The operators that bring such a tensor into a trace.
LITERALS = (aten.lift_fresh.default, aten.lift_fresh_copy.default)


def is_operator(op: object) -> bool:
    """Return whether `op` is an overload of a torch operator, rather than a Python function."""
    return isinstance(op, type(aten.add.Tensor))


@functools.cache
def find_operator(name: str) -> Operator:
    """Return the operator that prints as `name`, such as ``"aten.add.Tensor"``."""
    return functools.reduce(getattr, name.split("."), torch.ops)


def packets(names: str) -> list[Operator]:
    """Return ATen's operators with these names, and their in-place forms, as far as they exist."""
    found = [getattr(aten, name + end, None) for name in names.split() for end in ("", "_")]
    return [packet for packet in found if packet is not None]


def packet_of(op: object) -> object:
    """Return an overload's packet, such as ``aten.add``, or ``None`` for a Python function."""
    return getattr(op, "overloadpacket", None)


def is_view(op: Operator) -> bool:
    return is_operator(op) and bool(op.is_view)


def is_pointwise(op: Operator) -> bool:
    return torch.Tag.pointwise in getattr(op, "tags", ())


def is_quick_elementwise(op: Operator) -> bool:
    """Return whether an operator is elementwise, and its time does not grow with the values.

    That of a special function may, as with the degree of a polynomial.
    """
    is_iterative = str(op).startswith(("aten.special_", "aten.polygamma"))
    return is_pointwise(op) and not is_iterative


def is_seeded(op: Operator) -> bool:
    """Return whether an operator is tagged as using a random generator."""
    return torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())


def draws(op: Operator, args: Args, kwargs: Kwargs) -> bool:
    """Return whether a call draws random numbers. Attention is tagged so even without dropout."""
    if not is_seeded(op):
        return False
    is_attention = any(x.name == "dropout_p" for x in compat.schema(op).arguments)
    return not is_attention or bool(by_name(op, args, kwargs).get("dropout_p"))


def by_name(op: Operator, args: Args, kwargs: Kwargs) -> Kwargs:
    """Return the arguments of an operator's call, by the names in its schema."""
    names = [parameter.name for parameter in compat.schema(op).arguments]
    return dict(zip(names, args, strict=False)) | kwargs


def decomposed(op: Operator, args: Args, kwargs: Kwargs) -> Any:
    """Run an operator that is defined by others, or return `NotImplemented`.

    Autograd does this before a mode sees the operator, but not in inference mode.
    """
    return op.decompose(*args, **kwargs) if op.namespace == "aten" else NotImplemented


def written_by(op: Operator, args: Args, kwargs: Kwargs) -> list[Any]:
    """Return the arguments that an operator changes in place."""
    if op is aten.native_batch_norm.default:  # Its schema does not say so.
        return [statistic for statistic in args[3:5] if args[5] and statistic is not None]
    schema = compat.schema(op)
    if not schema.is_mutable:
        return []
    return [
        leaf
        for i, parameter in enumerate(schema.arguments)
        if parameter.alias_info is not None and parameter.alias_info.is_write
        for leaf in walk(args[i] if i < len(args) else kwargs.get(parameter.name))
        if leaf is not None
    ]


@functools.cache
def out_of_place(op: Operator) -> Operator | None:
    """Return the functional form of an in-place or ``out=`` operator, if it has one."""
    schema = compat.schema(op)
    packet = getattr(aten, schema.name.partition("::")[2].removesuffix("_"), None)
    wanted = [(a.name, str(a.type)) for a in schema.arguments if not a.is_out]
    for name in packet.overloads() if packet and op.namespace == "aten" else ():
        other = compat.schema(getattr(packet, name))
        if not other.is_mutable and [(a.name, str(a.type)) for a in other.arguments] == wanted:
            return getattr(packet, name)
    return None


def is_real(x: object) -> bool:
    """Return whether `x` is an ordinary tensor or parameter, and so not a fake tensor."""
    return type(x) is torch.Tensor or type(x) is torch.nn.Parameter


def is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def quick_sum(x: torch.Tensor) -> torch.Tensor:
    """Return the sum of all elements, for a check. No pass replaces it with a more accurate one."""
    return torch.ops.prims.sum(x, list(range(x.ndim))) if x.ndim else x


def is_mask(index: object) -> bool:
    return isinstance(index, torch.Tensor) and index.dtype in (torch.bool, torch.uint8)


def is_position(index: object) -> bool:
    """Return whether an index is a 0-d integer tensor."""
    return isinstance(index, torch.Tensor) and index.ndim == 0 and index.dtype in _POSITIONS


_POSITIONS = (torch.int8, torch.int16, torch.int32, torch.int64)


def pick_positions(
    x: torch.Tensor,
    index: object,
    pick: Callable[[torch.Tensor, int, Any], torch.Tensor],
    is_position: Callable[[object], bool] = is_position,
) -> tuple[torch.Tensor, object]:
    """Rewrite ``x[index]`` without 0-d integer tensors, whose values torch would read in Python.

    ``pick(x, axis, i)`` must give the slice ``i:i + 1`` of that axis.
    """
    items: list[Any] = list(index) if isinstance(index, tuple) else [index]

    def axes(item: object) -> int:
        if item is None or item is Ellipsis or isinstance(item, bool):
            return 0
        return item.ndim if isinstance(item, torch.Tensor) and is_mask(item) else 1

    axis = 0
    for i, item in enumerate(items):
        if is_position(item) and axis < x.ndim:
            x, items[i] = pick(x, axis, item), 0
        axis += x.ndim - sum([axes(other) for other in items]) if item is Ellipsis else axes(item)
    return x, tuple(items) if isinstance(index, tuple) else items[0]
