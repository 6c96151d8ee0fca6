"""Leaves a call to the plain function where nothing but rounding would decide its outcome.

For constant data, ``x - mean(x)`` is zero or a rounding error, depending on the order of the sum.
Libraries test for that zero, or divide by it, so the last bit decides between NaN, 0 and 1e31. No
better sum mends this: only the plain one gives the plain answer. The graph therefore expects that

- an array is not equal, to rounding, to a sum that is broadcast against it, and has a variance;
- two numbers do not cancel if one comes from a sum, and the sign or size of the rest matters.
"""

import functools
import math

import torch
from torch import Tensor

from xpcompile._core.ir import torch_ops
from xpcompile._core.ir.blocks import Graph, Node, Value, values_in
from xpcompile._core.ir.dataflow import is_float
from xpcompile._core.ir.operators import (
    aten,
    by_name,
    is_operator,
    is_pointwise,
    is_view,
    packet_of,
    packets,
)
from xpcompile._core.ir.specs import is_one
from xpcompile._core.passes.tracing import map_nodes, trace_beside

_SUMS = frozenset(packets("mean nansum sum"))
_PRODUCTS = frozenset(packets("addmm addmv bmm dot mm mv vdot"))
_DIFFERENCES = frozenset(packets("rsub sub"))
_COMPARISONS = frozenset(packets("eq ge gt le lt ne"))
_SPREADS = frozenset(packets("std std_mean var var_mean"))
#: These may give the terms of a sum different weights, or mask some of them.
_WEIGHING = frozenset(packets("div masked_fill mul nan_to_num where"))
_COPIES = frozenset(packets("_to_copy _unsafe_view clone"))
#: These turn a rounding error in their last operand into a large difference.
_MAGNIFYING = frozenset(packets("div log reciprocal rsqrt sgn sign sqrt"))
#: These magnify a rounding error in an operand that is close to 1.
_INVERSES = frozenset(packets("acos acosh asin atanh"))
#: With these, whether the result is zero depends on whether an operand is.
_SCALING = frozenset(packets("abs clamp clamp_min div mul neg pow")) | _COPIES

#: Numbers that agree to this many rounding errors count as equal. Sums in float32 are taken in
#: float64, whereas BLAS may add a long row of float64 in sequence.
_ULPS = {torch.float64: 4096, torch.float32: 16}


def expect_no_cancellation(graph: Graph) -> Graph:
    """Add a check to each node at which the rounding of a sum may decide the outcome."""
    analysis = _Analysis(graph)
    return map_nodes(graph, lambda node: analysis.checked(node) if is_operator(node.op) else [node])


class _Analysis:
    """Finds the values that come from sums, and those that are sensitive to rounding."""

    def __init__(self, graph: Graph) -> None:
        #: The values that are some function of a sum, and no larger than it.
        self._summed: set[Value] = set()
        #: Those of them that are a sum of all of some array, or that divided by a constant.
        self._unweighted: set[Value] = set()
        #: The values for which it matters whether they are exactly zero.
        self._sensitive: set[Value] = set()
        nodes = [node for node in graph.block.all_nodes() if is_operator(node.op)]
        self._makers = {x: node for node in nodes for x in values_in(node.result)}
        for node in nodes:
            self._forward(node)
        for node in reversed(nodes):
            self._backward(node)

    def _forward(self, node: Node) -> None:
        """Note which results of a node come from a sum."""
        packet, operands = packet_of(node.op), list(filter(is_float, node.operands()))
        for result in filter(is_float, values_in(node.result)) if operands else ():
            if packet in _SUMS or packet in _PRODUCTS:
                self._summed.add(result)
                if packet is aten.mean or (
                    packet is aten.sum and self._has_equal_weights(operands[0])
                ):
                    self._unweighted.add(result)
                continue
            summed = [x for x in operands if x in self._summed]
            is_moved = is_view(node.op) or packet in _COPIES
            is_elementwise = is_pointwise(node.op)
            if any(is_moved or (is_elementwise and not _spread_axes(x, result)) for x in summed):
                self._summed.add(result)
                is_scaled = packet is aten.div and not any(map(self._varies, node.args[1:]))
                if (is_moved or is_scaled) and operands[0] in self._unweighted:
                    self._unweighted.add(result)

    def _maker(self, value: Value) -> Node | None:
        """Return the node that has computed a value, looking through views and copies."""
        node = self._makers.get(value.base)
        is_copy = node is not None and packet_of(node.op) in _COPIES
        return self._maker(node.args[0]) if node is not None and is_copy else node

    def _has_equal_weights(self, terms: Value) -> bool:
        maker = self._maker(terms)
        return maker is None or packet_of(maker.op) not in _WEIGHING

    def _varies(self, operand: object) -> bool:
        if not isinstance(operand, Value):
            return False
        maker = self._maker(operand)
        return bool(operand.spec.shape) if maker is None else any(maker.operands())

    def _backward(self, node: Node) -> None:
        """Note which operands of a node are sensitive."""
        packet, operands = packet_of(node.op), list(values_in(node.args))
        if packet in _MAGNIFYING:
            self._sensitive.update(values_in(node.args[:2][-1]))
        if packet in _COMPARISONS and any(map(self._is_zero, node.args)):
            self._sensitive.update(operands)
        passes_on = packet in _SCALING or is_view(node.op)
        if passes_on and not self._sensitive.isdisjoint(values_in(node.result)):
            self._sensitive.update(operands)

    def _is_zero(self, operand: object) -> bool:
        maker = self._makers.get(operand) if isinstance(operand, Value) else None
        if maker is not None and maker.op is aten.full.default:
            operand = maker.args[1]
        return type(operand) in (int, float) and operand == 0

    def checked(self, node: Node) -> list[Node]:
        """Return the node with the checks that it needs."""
        packet, pair = packet_of(node.op), node.args[:2]
        if packet in _SPREADS and is_float(pair[0]):
            rule = functools.partial(_expect_spread, node)
            return [node, *trace_beside(rule, pair[0], next(values_in(node.result)))]
        if packet in _INVERSES and pair[0] in self._summed:
            is_clipped = (maker := self._maker(pair[0])) and "clamp" in str(maker.op)
            return [node] if is_clipped else [*trace_beside(_expect_not_one, pair[0]), node]
        is_pair = len(pair) == 2 and all(isinstance(x, Value) and is_float(x) for x in pair)
        if not (is_pair and (packet in _DIFFERENCES or packet in _COMPARISONS)):
            return [node]
        result = node.writes[0] if node.writes else node.result
        for data, total in (pair, pair[::-1]):
            axes = _spread_axes(total, result)
            is_other_sum = data in self._summed and self._maker(data) is not self._maker(total)
            is_tested = packet in (aten.eq, aten.ne) and is_other_sum
            is_wanted = axes or is_tested or (packet in _DIFFERENCES and result in self._sensitive)
            if total in self._summed and is_wanted and not _spread_axes(data, result):
                rule = functools.partial(_expect_apart, axes, total in self._unweighted)
                return [*trace_beside(rule, data, total), node]
        return [node]


def _spread_axes(operand: Value, result: Value) -> list[int]:
    """Return the axes of a result, counted from the end, along which an operand is broadcast."""
    own = operand.spec
    return [
        axis
        for axis in range(-len(result.spec.shape), 0)
        if not is_one(result.spec.shape[axis])
        if -axis > len(own.shape) or is_one(own.shape[axis]) or str(own.strides[axis]) == "0"
    ]


def _tolerance(x: Tensor) -> float:
    return torch.finfo(x.dtype).eps * _ULPS.get(x.dtype, 1)


def _expect_apart(axes: list[int], is_unweighted: bool, data: Tensor, total: Tensor) -> None:
    """Expect `data` not to equal, to rounding, the `total` that is broadcast along `axes`."""
    data, total = torch.broadcast_tensors(data.detach(), total.detach())
    if any(isinstance(n, int) and not n for n in data.shape):
        return
    if axes and not is_unweighted:  # With weights, any two elements may be all that count.
        is_close = (data - total).abs() < _tolerance(data) * total.abs()
        counts = torch.where(is_close, data.real.new_ones(()), 0).sum(axes)
        # In float32, some of many elements are that close by chance.
        chance = 0 if data.real.dtype == torch.float64 else math.prod(data.shape[i] for i in axes)
        torch_ops.expect((64 * counts < 2 * 64 + chance).all())
        return
    # Three elements stand for all. If those mislead, the plain call merely runs.
    first, *others = (_along(data, axes, i) for i in ((0, 1, -1) if axes else (0,)))
    total = _along(total, axes, 0)
    distance = sum(((x - total).abs() for x in others), (first - total).abs())
    _expect_distance(distance / (1 + len(others)), total, data if is_unweighted else None)


def _expect_distance(distance: Tensor, level: Tensor, terms: Tensor | None) -> None:
    """Expect `distance` to be larger than the rounding error of `level`.

    A distance of zero is fine too, if `terms` that are all at that level would add up exactly.
    """
    margin = _tolerance(distance) * level.abs()
    if terms is not None and not level.is_complex():
        margin = torch.where(distance + _last_digits(level, terms) == 0, 0, margin)
    torch_ops.expect(~(distance < margin).any())


def _along(x: Tensor, axes: list[int], index: int) -> Tensor:
    return functools.reduce(lambda y, axis: y.select(axis, index), sorted(axes), x)


def _last_digits(x: Tensor, terms: Tensor) -> Tensor:
    """Return the size of the last digits of `x`.

    It is zero if `x` has so few digits that copies of it add up exactly, in any order.
    """
    count = terms.numel()
    is_few = isinstance(count, int) and count < 2**16
    spare_bits = {torch.float64: 29, torch.float32: 16 if is_few else 0}.get(x.dtype, 0)
    scaled = x * (2.0**spare_bits + 1)  # Veltkamp's splitting rounds those bits away.
    return (scaled - (scaled - x) - x if spare_bits else x).abs()


def _expect_spread(node: Node, x: Tensor, spread: Tensor) -> None:
    """Expect a variance or standard deviation of `x` to be more than a rounding error."""
    dim = by_name(node.op, node.args, node.kwargs).get("dim")
    is_root = packet_of(node.op) in (aten.std, aten.std_mean)
    if x.ndim and x.numel() != 0:
        x, spread = x.detach(), spread.detach()
        first = _along(x, [axis % x.ndim - x.ndim for axis in dim or range(x.ndim)], 0)
        _expect_distance((spread if is_root else spread.sqrt()).reshape(first.shape), first, x)


def _expect_not_one(x: Tensor) -> None:
    torch_ops.expect(~((x.detach().abs() - 1).abs() < _tolerance(x)).any())
