"""Leaves a call to the plain function where nothing but rounding would decide its outcome.

For constant data, ``x - mean(x)`` is zero or a rounding error, depending on the order of the sum.
Libraries test for that zero, or divide by it, so the last bit decides between NaN, 0 and 1e31. No
better sum mends this: only the plain one gives the plain answer. The graph therefore expects that

- an array is not equal, to rounding, to a sum that is broadcast against it;
- two numbers do not cancel if one comes from a sum, and the sign or size of the rest matters;
- a matrix that the graph has computed is not singular to rounding, where it is factorised.
"""

import functools

import torch
from torch import Tensor

from xpcompile._core.aliases import Function
from xpcompile._torch.ir import primitives
from xpcompile._torch.ir.blocks import Spec, Step, Value, is_one, values_in
from xpcompile._torch.ir.graph import Graph
from xpcompile._torch.ir.operators import (
    aten,
    by_name,
    is_inexact,
    is_operator,
    is_view,
    packet_of,
    packets,
    quick_sum,
)
from xpcompile._torch.passes.tracing import map_steps, trace_beside

_SUMS = frozenset(packets("mean nansum sum"))
_PRODUCTS = frozenset(packets("addmm addmv bmm dot mm mv vdot"))
_DIFFERENCES = frozenset(packets("rsub sub"))
_COMPARISONS = frozenset(packets("eq ge gt le lt ne"))
_SPREADS = frozenset(packets("std std_mean var var_mean"))
_COPIES = frozenset(packets("_to_copy _unsafe_view clone"))
#: These turn a rounding error in their last operand into a large difference.
_MAGNIFYING = frozenset(packets("div log reciprocal rsqrt sgn sign sqrt"))
#: And these pass on whether it is zero.
_SCALING = frozenset(packets("abs clamp clamp_min div mul neg pow")) | _COPIES

#: Numbers that agree to this many rounding errors count as equal. Sums in float32 are taken in
#: float64, whereas BLAS may add a long row of float64 in sequence.
_ULPS = {torch.float64: 4096, torch.float32: 16}
_FEW_ULPS = 64


def expect_no_cancellation(graph: Graph) -> Graph:
    """The pass."""
    analysis = _Analysis(graph)
    return map_steps(graph, lambda step: analysis.checked(step) if is_operator(step.op) else [step])


class _Analysis:
    def __init__(self, graph: Graph) -> None:
        self._is_for_numpy, self._inputs = graph.tolerated is not None, set(graph.block.params)
        #: The values that are some function of a sum, and no larger than it.
        self._summed: set[Value] = set()
        #: Those of them that are a sum without weights, or that divided by a constant.
        self._unweighted: set[Value] = set()
        #: The values of which it matters whether they are zero.
        self._sensitive: set[Value] = set()
        steps = [step for step in graph.block.all_steps() if is_operator(step.op)]
        self._makers = {x: step for step in steps for x in values_in(step.result)}
        for step in steps:
            self._forward(step)
        for step in reversed(steps):
            self._backward(step)

    def _forward(self, step: Step) -> None:
        packet, operands = packet_of(step.op), list(filter(_is_float, step.operands()))
        for result in filter(_is_float, values_in(step.result)) if operands else ():
            if packet in _SUMS or packet in _PRODUCTS:
                self._summed.add(result)
                terms = self._makers.get(operands[0].base)
                if packet in _SUMS and not (terms and packet_of(terms.op) in (aten.mul, aten.div)):
                    self._unweighted.add(result)
                continue
            summed = [x for x in operands if x in self._summed]
            is_moved = is_view(step.op) or packet in _COPIES
            is_elementwise = torch.Tag.pointwise in step.op.tags
            if any(is_moved or (is_elementwise and not _spread_axes(x, result)) for x in summed):
                self._summed.add(result)
                if (is_moved or packet is aten.div) and summed == operands[:1]:
                    self._unweighted.update([result] if summed[0] in self._unweighted else ())

    def _backward(self, step: Step) -> None:
        packet, operands = packet_of(step.op), list(values_in(step.args))
        if packet in _MAGNIFYING:
            self._sensitive.update(values_in(step.args[:2][-1]))
        if packet in _COMPARISONS and any(map(self._is_zero, step.args)):
            self._sensitive.update(operands)
        if (packet in _SCALING or is_view(step.op)) and self._sensitive.intersection(
            values_in(step.result)
        ):
            self._sensitive.update(operands)

    def _is_zero(self, operand: object) -> bool:
        maker = self._makers.get(operand) if isinstance(operand, Value) else None
        if maker is not None and maker.op is aten.full.default:
            operand = maker.args[1]
        return type(operand) in (int, float) and operand == 0

    def checked(self, step: Step) -> list[Step]:
        """Return the step with the checks that it needs."""
        packet, pair = packet_of(step.op), step.args[:2]
        if packet in _SPREADS and self._is_for_numpy:  # Torch's own is 0 for equal values.
            dim = by_name(step.op, step.args, step.kwargs).get("dim")
            return [*trace_beside(functools.partial(_expect_spread, dim), pair[0]), step]
        if (found := _factorisation(step)) is not None:
            rule, values = found
            return (
                [step] if values[1].base in self._inputs else [step, *trace_beside(rule, *values)]
            )
        is_pair = len(pair) == 2 and all(isinstance(x, Value) and _is_float(x) for x in pair)
        if not (is_pair and (packet in _DIFFERENCES or packet in _COMPARISONS)):
            return [step]
        result = step.writes[0] if step.writes else step.result
        for data, total in (pair, pair[::-1]):
            axes = _spread_axes(total, result)
            is_wanted = bool(axes) or (packet in _DIFFERENCES and result in self._sensitive)
            if total in self._summed and is_wanted and not _spread_axes(data, result):
                rule = functools.partial(_expect_apart, axes, total in self._unweighted)
                return [*trace_beside(rule, data, total), step]
        return [step]


def _is_float(value: Value) -> bool:
    return isinstance(value.spec, Spec) and is_inexact(value.spec.dtype)


def _spread_axes(operand: Value, result: Value) -> list[int]:
    """The axes of a result, counted from the end, along which an operand is broadcast."""
    own = operand.spec
    return [
        axis
        for axis in range(-len(result.spec.shape), 0)
        if not is_one(result.spec.shape[axis])
        if -axis > len(own.shape) or is_one(own.shape[axis]) or str(own.strides[axis]) == "0"
    ]


def _expect_apart(axes: list[int], is_unweighted: bool, data: Tensor, total: Tensor) -> None:
    """Three elements stand for all along `axes`. If those mislead, the plain call merely runs."""
    data, total = torch.broadcast_tensors(data.detach(), total.detach())
    if any(isinstance(n, int) and not n for n in data.shape):
        return
    first, *others = (_along(data, axes, i) for i in ((0, 1, -1) if axes else (0,)))
    total = _along(total, axes, 0)
    distance = sum(((x - total).abs() for x in others), (first - total).abs())
    tolerance = torch.finfo(distance.dtype).eps * _ULPS.get(distance.dtype, 1)
    margin = tolerance * (1 + len(others)) * total.abs()
    if is_unweighted and not total.is_complex():
        margin = torch.where(distance + _last_digits(total, data) == 0, 0, margin)
    primitives.expect(~(distance < margin).any())


def _along(x: Tensor, axes: list[int], index: int) -> Tensor:
    return functools.reduce(lambda y, axis: y.select(axis, index), sorted(axes), x)


def _last_digits(x: Tensor, terms: Tensor) -> Tensor:
    """This is zero if a number has so few digits that copies of it add up exactly, in any order."""
    count = terms.numel()
    is_few = isinstance(count, int) and count < 2**16
    spare_bits = {torch.float64: 29, torch.float32: 16 if is_few else 0}.get(x.dtype, 0)
    scaled = x * (2.0**spare_bits + 1)  # Veltkamp's splitting rounds those bits away.
    return (scaled - (scaled - x) - x if spare_bits else x).abs()


def _expect_spread(dim: list[int] | None, x: Tensor) -> None:
    axes = [axis % x.ndim - x.ndim for axis in dim or range(x.ndim)] if x.ndim else []
    if (axes := [axis for axis in axes if not is_one(x.shape[axis])]) and x.numel() != 0:
        first = functools.reduce(lambda y, axis: y.narrow(axis, 0, 1), axes, x)
        _expect_apart(axes, True, x, first)


# Singular matrices


def _factorisation(step: Step) -> tuple[Function, list[Value]] | None:
    """The check for one, and what that takes: the first result, the matrix and any right side."""
    if step.op is primitives.numpy_kernel:
        name, operands = step.args[0].rpartition(".")[2], step.args[-1]
    else:
        name = step.op.overloadpacket.__name__.strip("_").removeprefix("linalg_")
        name, operands = name.removesuffix("_ex"), list(values_in(step.args))
    if name not in ("cholesky", "inv", "solve"):
        return None
    rule: Function = _expect_pivots if name == "cholesky" else _expect_bounded
    return rule, [next(values_in(step.result)), *operands]


def _expect_pivots(factor: Tensor, matrix: Tensor) -> None:
    roots, diagonal = (x.detach().diagonal(dim1=-2, dim2=-1).abs() for x in (factor, matrix))
    primitives.expect((roots * roots >= _FEW_ULPS * torch.finfo(matrix.dtype).eps * diagonal).all())


def _expect_bounded(solution: Tensor, *system: Tensor) -> None:
    """Each of these is measured by the sum of its absolute values, and an identity by 1."""
    x, a, *b = (quick_sum(y.detach().abs()) for y in (solution, *system))
    primitives.expect(~(x * a * torch.finfo(solution.dtype).eps > (b[0] if b else 1)))
