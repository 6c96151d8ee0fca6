"""Writes a block as an FX graph."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from . import _private
from ._ir import Block, Step, Value, free_values, transform


def symbols_of(block: Block) -> list[Value]:
    return [param for param in block.params if isinstance(param.spec, (int, torch.SymInt))]


def captures(blocks: Sequence[Block], symbols: Sequence[Value]) -> list[Value]:
    """What nested blocks take after their parameters. Any of them may need any symbolic size."""
    return list(dict.fromkeys([*symbols, *(x for block in blocks for x in free_values(block))]))


def to_module(
    block: Block, symbols: Sequence[Value], captured: Sequence[Value] = ()
) -> fx.GraphModule:
    return _Emitter(symbols).emit(block, captured)


class _Emitter:
    def __init__(self, symbols: Sequence[Value]) -> None:
        self.symbols = symbols
        self.graph = fx.Graph()
        self.root = torch.nn.Module()
        self.nodes: dict[Value, fx.Node] = {}
        self.sizes: dict[Any, Any] = {}

    def emit(self, block: Block, captured: Sequence[Value]) -> fx.GraphModule:
        for i, param in enumerate([*block.params, *captured]):
            self.nodes[param] = self.graph.placeholder(f"arg{i}")
        tracer = fx.proxy.GraphAppendingTracer(self.graph)
        for symbol in self.symbols:
            if isinstance(symbol.spec, torch.SymInt):
                proxy = fx.Proxy(self.nodes[symbol], tracer)
                self.sizes.setdefault(_private.expression(symbol.spec), proxy)
        for step in block.steps:
            self._step(step)
        self.graph.output(tuple(map(self._argument, block.results)))
        return fx.GraphModule(self.root, self.graph)

    def _step(self, step: Step) -> None:
        captured = captures(step.blocks, self.symbols) if step.blocks else []
        args = tuple(
            self._subgraph(step, arg, captured) if isinstance(arg, Block) else arg
            for arg in step.args
        )
        kwargs = {**step.kwargs, "captured": captured} if step.blocks else step.kwargs
        node = self.graph.call_function(step.op, *transform(self._argument, (args, kwargs)))
        self._bind(step.result, node)

    def _subgraph(self, step: Step, block: Block, captured: Sequence[Value]) -> fx.Node:
        name = f"{step.op.__name__}_{len(list(self.root.children()))}"
        self.root.add_module(name, to_module(block, self.symbols, captured))
        return self.graph.create_node("get_attr", name)

    def _bind(self, result: Any, node: fx.Node) -> None:
        if isinstance(result, Value):
            if result in self.nodes:  # Its views have to be made again.
                self.nodes = {x: n for x, n in self.nodes.items() if x.base is not result}
            self.nodes[result] = node
        for i, item in enumerate(result if isinstance(result, (tuple, list)) else ()):
            if item is not None:
                self._bind(item, self.graph.call_function(operator.getitem, (node, i)))

    def _argument(self, leaf: Any) -> Any:
        if isinstance(leaf, Value):
            if leaf not in self.nodes and leaf.view is not None:
                self._step(leaf.view)
            return self.nodes[leaf]
        if isinstance(leaf, torch.SymInt):
            expression = _private.expression(leaf)
            if expression.is_number:
                return int(expression)
            if expression not in self.sizes:
                analysis = _private.PythonReferenceAnalysis
                self.sizes[expression] = _private.sympy_interp(analysis, self.sizes, expression)
            return self.sizes[expression].node
        return leaf
