"""Leaves a NumPy call to the plain function wherever NumPy would warn of a floating-point error.

NumPy warns when arithmetic makes an infinity of finite numbers, or NaN of numbers. That may be lost
by the time of the result, as in ``1 / (1 + exp(x))``. So the graph expects each result of
arithmetic to be finite. Most need no check of their own, since the next node passes NaN and
infinity on. Where those are legitimate, as after ``where(mask, x, -inf)``, each node is compared
with its operands instead.
"""

import cmath
import functools
import operator
from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from xpcompile._core.ir import primitives, torch_ops
from xpcompile._core.ir.blocks import Block, Graph, Node, Value, values_in, written_in
from xpcompile._core.ir.dataflow import is_float, sources_among
from xpcompile._core.ir.operators import (
    aten,
    is_operator,
    is_pointwise,
    is_view,
    packet_of,
    packets,
    quick_sum,
)
from xpcompile._core.passes.tracing import trace_beside
from xpcompile._core.util.aliases import Function
from xpcompile._core.util.compat import CAST
from xpcompile._core.util.containers import walk

#: These only choose, move or round numbers, so NumPy never warns in them.
_EXACT = frozenset(
    packets(
        "_conj _unsafe_view abs amax amin aminmax arange cat ceil clamp clamp_max clamp_min clone "
        "complex conj_physical constant_pad_nd copy copysign diag_embed empty empty_like "
        "empty_strided eye fill flip floor fmax fmin full full_like gather index index_put "
        "index_select masked_fill max maximum min minimum nan_to_num neg new_empty new_full "
        "new_ones new_zeros nextafter ones ones_like repeat roll round scalar_tensor scatter sgn "
        "sign sort stack take tril triu trunc where zeros zeros_like"
    )
)
#: If any element of an operand of these is not finite, then some element of the result is not.
_PASSING_ON = frozenset(
    packets(
        "_to_copy _unsafe_view abs add addmm alias bmm cat ceil clone cos detach dot expand flip "
        "floor log log10 log1p log2 mean mm mul mv neg permute roll rsub sin sqrt squeeze stack "
        "sub sum t transpose unsqueeze vdot view"
    )
)
#: From finite operands, these make NaN or an infinity only by overflow.
_OVERFLOWING = frozenset(packets("add addmm bmm dot exp expm1 mm mul mv rsub sub sum vdot"))
#: An infinity from these is a division by zero to NumPy, and from any other an overflow.
_DIVIDING = frozenset(packets("atanh div floor_divide log log10 log1p log2 pow reciprocal rsqrt"))


def expect_no_float_errors(graph: Graph) -> Graph:
    """Add the checks to the graph of a NumPy call. A graph for tensors stays as it is."""
    if graph.tolerated is None:
        return graph
    checker = _Checker(graph.block, graph.tolerated)
    return replace(graph, block=checker.block(graph.block))


class _Checker:
    """Adds the checks to blocks, backwards, so that a later check can cover earlier ones."""

    def __init__(self, root: Block, tolerated: Mapping[Value, str]) -> None:
        nodes = list(root.all_nodes())
        infinite = {x for node in nodes if _has(node, cmath.isinf) for x in values_in(node.result)}
        made = (x for node in nodes for x in _sources(node, tolerated))
        others = {x for x in made if is_float(x)}
        given = {x for x in root.params if x in tolerated}
        # A single number is seldom NaN or a pole, so that is left to the plain call.
        arrays = {x for x in sources_among(root, others) if not x.spec.is_single}
        #: The values that may be NaN or infinite without any warning.
        self._special = sources_among(root, infinite | given | arrays)
        self._tolerated, self._written = tolerated, written_in(root)

    def block(self, block: Block) -> Block:
        nodes: list[Node] = []
        checked: set[Value] = set()  # Some later check fails if one of these is not finite.
        for node in reversed(block.nodes):
            if node.op is primitives.require_finite:
                nodes += self._finite(node.args[0], checked)[::-1]
            elif is_operator(node.op):
                nodes += [node, *self._checks(node, checked)][::-1]
            else:  # No loop or host call may start on data that is to be refused.
                nodes.append(node.map_blocks(self.block))
                checked.clear()
        return replace(block, nodes=nodes[::-1])

    def _checks(self, node: Node, checked: set[Value]) -> list[Node]:
        checks = []
        results = [x for x in values_in(node.result) if is_float(x)]
        for result in results if _is_arithmetic(node) else ():
            if result in self._special:
                rule = functools.partial(_expect_nothing_new, node, self._tolerated.get(result, ""))
                causes = (x for x in node.operands() if is_float(x) and x in self._special)
                checks += trace_beside(rule, result, *causes)
            else:
                checks += self._finite(result, checked)
        if not checked.isdisjoint(results):
            checked.update(x for x in _passed_on(node) if x.base not in self._written)
        return checks

    def _finite(self, value: Value, checked: set[Value]) -> list[Node]:
        if value in checked:
            return []
        checked.add(value)
        return trace_beside(_expect_finite, value)


def _is_arithmetic(node: Node) -> bool:
    """Return whether an operator may turn finite numbers into NaN or an infinity."""
    if node.op is CAST:
        return node.kwargs.get("dtype") in (torch.float16, torch.float32, torch.complex64)
    return not is_view(node.op) and packet_of(node.op) not in _EXACT


def _has(node: Node, test: Function) -> bool:
    """Return whether an operator has a literal float or complex argument that passes `test`."""
    numbers = (x for x in walk((node.args, node.kwargs)) if isinstance(x, (float, complex)))
    return is_operator(node.op) and any(map(test, numbers))


def _sources(node: Node, tolerated: Mapping[Value, str]) -> Iterator[Value]:
    """Yield a node's results that come from a constant NaN, or whose errors ``errstate`` hides."""
    only_overflows = is_operator(node.op) and packet_of(node.op) in _OVERFLOWING
    for x in values_in((node.result, node.writes)):
        is_silenced = x in tolerated and (not only_overflows or "over" in tolerated[x])
        if is_silenced or (_has(node, cmath.isnan) and x not in node.writes):
            yield x


def _passed_on(node: Node) -> Iterator[Value]:
    """Yield the operands whose NaN or infinity would show in the node's result."""
    is_power = node.op is aten.pow.Tensor_Scalar and type(node.args[1]) in (int, float)
    if packet_of(node.op) is aten.div or (is_power and node.args[1] > 0):
        yield from values_in(node.args[0])
    elif packet_of(node.op) in _PASSING_ON and (node.op is not CAST or is_float(node.result)):
        yield from node.operands()


def _expect_finite(x: Tensor) -> None:
    if x.is_complex():  # Inductor writes no kernels for those.
        x = torch.view_as_real(x.resolve_conj())
    total = quick_sum(x.to(torch.promote_types(x.dtype, torch.float32)))
    torch_ops.expect(total.abs() < torch.inf)


def _expect_nothing_new(node: Node, ignored: str, result: Tensor, *operands: Tensor) -> None:
    """Expect NaN or an infinity in `result` only where one of `operands` has the same.

    `operands` are those that may hold such values. `ignored` names the errors that
    ``numpy.errstate`` has silenced.
    """
    is_elementwise = is_pointwise(node.op) or node.op is CAST
    numbers = [x for x in walk(node.args) if isinstance(x, (float, complex))]

    def expect_inherited(is_bad: Function, is_bad_number: Function) -> None:
        if not any(map(is_bad_number, numbers)):
            causes = [is_bad(x) if is_elementwise else is_bad(x).any() for x in operands]
            torch_ops.expect(functools.reduce(operator.or_, causes, ~is_bad(result)).all())

    if "invalid" not in ignored:
        expect_inherited(torch.isnan, cmath.isnan)
    if ("divide" if packet_of(node.op) in _DIVIDING else "over") not in ignored:
        expect_inherited(lambda x: x.abs() == torch.inf, cmath.isinf)
