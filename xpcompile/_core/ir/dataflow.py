"""Finds which floating-point values of a graph depend on which, as gradients flow."""

from collections.abc import Iterable
from typing import TypeAlias

from xpcompile._core.ir import primitives
from xpcompile._core.ir.blocks import Block, Graph, Node, Value, values_in
from xpcompile._core.ir.operators import is_inexact, is_operator, packet_of, packets
from xpcompile._core.ir.specs import Spec

Sources: TypeAlias = dict[Value, frozenset[Value]]

_NO_GRADIENT = packets("detach new_empty new_zeros new_ones new_full")
_NO_GRADIENT += packets("empty_like zeros_like ones_like full_like rand_like randn_like")


def is_float(value: Value) -> bool:
    """Return whether `value` is a tensor of real or complex floating-point numbers."""
    return isinstance(value.spec, Spec) and is_inexact(value.spec.dtype)


def gradient_sources(graph: Graph) -> Sources:
    """Map each value that may require grad to the tracked parameters that it depends on."""
    return sources_among(graph.block, graph.tracked)


def sources_among(block: Block, seeds: Iterable[Value]) -> Sources:
    """Map each seed, and each value that depends on a seed, to the seeds that it depends on."""
    flow = _Flow({seed: frozenset([seed]) for seed in seeds})
    if flow.sources:
        flow.block(block)
    return flow.sources


class _Flow:
    """Propagates `sources` forward through a block, and through loops up to a fixed point."""

    def __init__(self, sources: Sources) -> None:
        self.sources = sources
        self.views: dict[Value, list[Value]] = {}

    def add(self, value: Value, origins: object) -> bool:
        """Add the sources of `origins` to those of `value`, and return whether any is new."""
        known = self.sources.get(value, frozenset())
        more = frozenset().union(*(self.sources.get(x, ()) for x in values_in(origins)))
        if is_float(value) and not more <= known:
            self.sources[value] = known | more
            return True
        return False

    def block(self, block: Block) -> None:
        for node in block.nodes:
            if node.op is primitives.cond:
                for branch in node.blocks:
                    self.block(branch)
                    for result, inner in zip(node.result, branch.results, strict=True):
                        self.add(result, inner)
            elif node.op is primitives.while_loop:
                self.loop(node, node.args[2], [], node.args[0].results[1:])
            elif node.op is primitives.scan:
                self.loop(node, node.args[1], node.args[2], node.args[0].results)
            elif packet_of(node.op) not in _NO_GRADIENT:
                self.operation(node)

    def loop(self, node: Node, carry: list[Value], xs: list[Value], results: list[Value]) -> None:
        (body,) = node.blocks
        carried = body.params[: len(carry)]
        feeds = [
            *zip(body.params, [*carry, *xs], strict=True),
            *zip(carried, results, strict=False),
        ]
        self.block(body)
        while [param for param, value in feeds if self.add(param, value)]:
            self.block(body)
        for i, result in enumerate(node.result):
            self.add(result, [results[i], carried[i : i + 1]])

    def operation(self, node: Node) -> None:
        operands = node.args, node.kwargs
        for result in values_in(node.result):
            self.add(result, operands)
            self.views.setdefault(result.base, []).append(result)
        # A write reaches all views of the memory. Only batch norm's statistics get no gradient.
        for value in () if is_operator(node.op) and "batch_norm" in str(node.op) else node.writes:
            for alias in (value.base, *self.views.get(value.base, ())):
                self.add(alias, operands)
