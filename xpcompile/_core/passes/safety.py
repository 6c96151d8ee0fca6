"""Makes safe the operations that raise on bad data when plain, but crash or go on when compiled.

Each rule gives an operation harmless arguments, and expects the real ones to be harmless too.
If they are not, the plain function takes over and raises what it raises.
"""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import torch

from xpcompile._core.ir import torch_ops
from xpcompile._core.ir.blocks import Graph, Node
from xpcompile._core.ir.operators import aten, is_inexact, is_mask, packet_of, packets
from xpcompile._core.passes.tracing import expand, map_nodes, trace_beside
from xpcompile._core.util import compat
from xpcompile._core.util.aliases import Kwargs
from xpcompile._core.util.errors import Failure

Expect: TypeAlias = Callable[[torch.Tensor], None]
#: The positional arguments of an operator, which a rule edits in place.
Operands: TypeAlias = list[Any]
Rule: TypeAlias = Callable[[Expect, Operands, Kwargs], None]


def expect_valid_operands(graph: Graph) -> Graph:
    """Apply `RULES`, and turn torch's own checks into expectations."""
    return map_nodes(graph, _made_safe)


def _made_safe(node: Node) -> list[Node]:
    packet = packet_of(node.op)
    if packet is compat.CHECK_LINALG:
        return expand(node, lambda info, *_, **__: torch_ops.expect((info == 0).all()))
    if packet is compat.ASSERT:
        return expand(node, lambda ok, *_: torch_ops.expect(ok.reshape(()) != 0))
    if node.op in (compat.CAST, aten.copy_.default):
        return [*_checks_of_cast(node), node]
    if packet not in RULES:
        return [node]

    def safely(*args: object, **kwargs: object) -> object:
        operands = list(args)
        RULES[packet](torch_ops.expect, operands, kwargs)
        is_same = all(a is b for a, b in zip(args, operands, strict=True))
        return NotImplemented if is_same else node.op(*operands, **kwargs)

    return expand(node, safely)


def _checks_of_cast(node: Node) -> list[Node]:
    """Return the nodes that expect a float to fit the integer dtype that it is cast to.

    C leaves the result undefined if the float is NaN or out of range.
    """
    source, dtype = node.args[len(node.writes)], (node.result or node.writes[0]).spec.dtype
    if not source.spec.dtype.is_floating_point or is_inexact(dtype) or dtype == torch.bool:
        return []
    low, high = float(torch.iinfo(dtype).min - 1), float(torch.iinfo(dtype).max + 1)
    return trace_beside(lambda x: torch_ops.expect(((x > low) & (x < high)).all()), source)


def _in_bounds(expect: Expect, index: torch.Tensor, size: int, *, wraps: bool) -> torch.Tensor:
    """Expect `index` to be in bounds, and return it with 0 wherever it is not."""
    if size == 0 and index.numel() != 0:
        raise Failure("it indexes an empty array")
    position = index.to(torch.int64)
    if wraps:
        position = torch.where(position < 0, position + size, position)
    valid = (position >= 0) & (position < size)
    expect(valid.all())
    return torch.where(valid, position, 0)


def _advanced_index(expect: Expect, args: Operands, kwargs: Kwargs) -> None:
    indices, axis = list(args[1]), 0
    for i, index in enumerate(indices):
        if is_mask(index):
            axis += index.ndim
            continue
        if index is not None:
            indices[i] = _in_bounds(expect, index, args[0].shape[axis], wraps=True)
        axis += 1
    args[1] = indices


def _indexing(position: int, size: Callable[[Operands], int], *, wraps: bool) -> Rule:
    """Return the rule for an operator whose indices, at `position`, must be less than `size`."""

    def rule(expect: Expect, args: Operands, kwargs: Kwargs) -> None:
        args[position] = _in_bounds(expect, args[position], size(args), wraps=wraps)

    return rule


def _length_of_axis(args: Operands) -> int:
    length: int = args[0].shape[args[1]] if args[0].ndim else 1
    return length


def _class_labels(expect: Expect, args: Operands, kwargs: Kwargs) -> None:
    ignored = args[1] == args[4]
    labels = _in_bounds(expect, args[1].masked_fill(ignored, 0), args[0].shape[-1], wraps=False)
    args[1] = torch.where(ignored, args[1], labels)


def _integer_division(expect: Expect, args: Operands, kwargs: Kwargs) -> None:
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


def _variance(expect: Expect, args: Operands, kwargs: Kwargs) -> None:
    x, axes = args[0], args[1] if len(args) > 1 else None
    count = x.numel() if not axes or not x.ndim else math.prod(x.shape[a] for a in axes)
    correction = kwargs.get("correction")
    if count <= (1 if correction is None else correction):
        raise Failure("it takes a variance with no degrees of freedom, which gives a warning")


def _division(expect: Expect, args: Operands, kwargs: Kwargs) -> None:
    if "rounding_mode" in kwargs:
        _integer_division(expect, args, kwargs)


_BY_NAME: dict[str, Rule] = {
    "index index_put": _advanced_index,
    "index_select index_add index_copy index_reduce": _indexing(2, _length_of_axis, wraps=False),
    "gather scatter scatter_add scatter_reduce": _indexing(2, _length_of_axis, wraps=False),
    "index_fill": _indexing(2, _length_of_axis, wraps=True),
    "take put": _indexing(1, lambda args: args[0].numel(), wraps=True),
    "embedding": _indexing(1, lambda args: args[0].shape[0], wraps=False),
    "nll_loss_forward": _class_labels,
    "floor_divide remainder fmod": _integer_division,
    "div": _division,
    "var std var_mean std_mean": _variance,
}
#: The rule for each operator, whatever the overload.
RULES = {packet: rule for names, rule in _BY_NAME.items() for packet in packets(names)}
