"""Writes a block as an FX graph, whose control flow is ``torch.while_loop`` and ``torch.cond``."""

import operator
from collections.abc import Collection, Sequence

import torch
from torch import fx

from xpcompile._core.backend.opaque import Opaque
from xpcompile._core.ir import primitives
from xpcompile._core.ir.blocks import Block, Node, Value, captures
from xpcompile._core.ir.operators import aten, is_operator
from xpcompile._core.ir.printer import to_function
from xpcompile._core.ir.specs import FLAG, Spec, like
from xpcompile._core.runtime.autograd import with_value
from xpcompile._core.util import compat
from xpcompile._core.util.aliases import Function
from xpcompile._core.util.compat import Operator
from xpcompile._core.util.containers import transform


def runs_in_python(node: Node) -> bool:
    """Return whether a node is control flow or a host call."""
    return not is_operator(node.op) and node.op is not with_value


class Export:
    """A block written as the FX `module`. `tracked` holds every value that may require grad."""

    def __init__(self, block: Block, tracked: Collection[Value]) -> None:
        self.block, self.tracked = block, tracked
        #: Code that is compiled from the module works only while these are alive.
        self.opaques: list[Opaque] = []
        self.module = _FxWriter(self, block).module()

    def example_inputs(self) -> list[object]:
        """Return fake tensors and symbolic sizes as inputs, and note them on the placeholders."""
        with compat.detect_fake_mode():
            examples = [
                x.spec.empty().requires_grad_(x in self.tracked)
                if isinstance(x.spec, Spec)
                else x.spec
                for x in self.block.params
            ]
        for node, example in zip(self.module.graph.nodes, examples, strict=False):
            compat.set_example(node, example)
        return examples


class _FxWriter:
    """Writes one block, which may be a nested one, as an FX module."""

    def __init__(self, export: Export, block: Block) -> None:
        self.export, self.block = export, block
        self.sizes = export.block.sizes
        self.graph = fx.Graph()
        self.root = torch.nn.Module()
        self.nodes = {x: self.graph.placeholder(f"arg{i}") for i, x in enumerate(block.params)}
        tracer = fx.proxy.GraphAppendingTracer(self.graph)
        #: Symbolic sizes, by their text.
        self.proxies = {str(x.spec): fx.Proxy(self.nodes[x], tracer) for x in self.sizes}

    def module(self) -> fx.GraphModule:
        for node in self.block.nodes:
            self._emit(node)
        self.graph.output(transform(self._argument, tuple(self.block.results)))
        return fx.GraphModule(self.root, self.graph)

    def _call(self, fn: Function, *args: object, **kwargs: object) -> fx.Node:
        return self.graph.call_function(fn, *transform(self._argument, (args, kwargs)))

    def _emit(self, node: Node) -> None:
        if not runs_in_python(node):
            self._bind(node.result, self._call(node.op, *node.args, **node.kwargs))
        elif not node.blocks or any(x in self.export.tracked for x in node.operands()):
            self._opaque(node)
        elif node.op is primitives.while_loop:
            self._while_loop(node, *node.args)
        elif node.op is primitives.scan:
            for each in _as_while_loop(node, *node.args):
                self._emit(each)
        else:
            captured = tuple(captures(node.blocks, self.sizes))
            branches = [self._subgraph("cond_branch", x, captured) for x in node.blocks]
            fx_node = self._call(torch.ops.higher_order.cond, node.args[0], *branches, captured)
            self._bind(node.result, fx_node)

    def _while_loop(self, node: Node, body: Block, go: Value, carry: list[Value]) -> None:
        # The body has computed the condition already, so that is carried along.
        captured = tuple(captures([body], self.sizes))
        params = [Value(go.spec), *body.params]
        test = fx.Graph()
        inputs = [test.placeholder(f"arg{i}") for i in range(len(params) + len(captured))]
        test.output(test.call_function(aten.clone.default, (inputs[0],)))
        fx_node = self._call(
            torch.ops.higher_order.while_loop,
            self._install("while_loop_cond", fx.GraphModule({}, test)),
            self._subgraph("while_loop_body", Block(params, body.nodes, body.results), captured),
            (self._call(aten.clone.default, go), *carry),
            captured,
        )
        self._bind([None, *node.result], fx_node)

    def _subgraph(self, name: str, block: Block, captured: Sequence[Value]) -> fx.Node:
        closed = Block([*block.params, *captured], block.nodes, block.results)
        return self._install(name, _FxWriter(self.export, closed).module())

    def _install(self, name: str, module: fx.GraphModule) -> fx.Node:
        name = f"{name}_{len(list(self.root.children()))}"
        self.root.add_module(name, module)
        return self.graph.create_node("get_attr", name)

    def _opaque(self, node: Node) -> None:
        """Emit a node as one operator that runs it in Python, hidden from the backend."""
        alone = Block([], [node], node.result)
        alone.params = captures([alone], self.sizes)
        opaque = Opaque(to_function(alone))
        self.export.opaques.append(opaque)

        def in_python(*args: Sequence[object]) -> object:
            return opaque(*args)  # type: ignore[arg-type]

        in_python.__name__ = node.op.__name__ if node.blocks else "host_call"
        tensors, likes = alone.params[len(self.sizes) :], [like(x.spec) for x in node.result]
        self._bind(node.result, self._call(in_python, self.sizes, tensors, likes))

    def _bind(self, result: object, fx_node: fx.Node) -> None:
        if isinstance(result, Value):
            self.nodes[result] = fx_node
        for i, item in enumerate(result if isinstance(result, (tuple, list)) else ()):
            if item is not None:
                self._bind(item, self.graph.call_function(operator.getitem, (fx_node, i)))

    def _argument(self, leaf: object) -> object:
        """Return the FX node for a value or a symbolic size, and any other leaf as it is."""
        if isinstance(leaf, Value):
            # A view from outside the block is taken again inside: see `free_values`.
            if leaf not in self.nodes and leaf.view is not None:
                self._emit(leaf.view)
            return self.nodes[leaf]
        if not isinstance(leaf, torch.SymInt):
            return leaf
        text = str(leaf)
        if text not in self.proxies:
            self.proxies[text] = eval(text, compat.symbolic_size_functions(), self.proxies)
        return getattr(self.proxies[text], "node", self.proxies[text])


def _as_while_loop(node: Node, body: Block, carry: list[Value], xs: list[Value]) -> list[Node]:
    """Return the nodes for a scan as a loop that also carries a counter and the stacked ys."""
    outer: list[Node] = []
    inner: list[Node] = []

    def add(nodes: list[Node], op: Operator, *args: object, **kwargs: object) -> Value:
        nodes.append(Node(op, args, kwargs, Value(FLAG)))  # Only the type of `go` is looked at.
        result: Value = nodes[-1].result
        return result

    count, device = len(carry), xs[0].spec.device
    ys = [y.spec for y in node.result[count:]]
    zeros = [add(outer, aten.zeros.default, y.shape, dtype=y.dtype, device=y.device) for y in ys]
    first = add(outer, aten.zeros.default, [], dtype=torch.int64, device=device)
    i, stacks = Value(), [Value(y) for y in ys]
    row = add(inner, aten.view.default, i, [1])
    for x, param in zip(xs, body.params[count:], strict=True):
        rows = add(inner, aten.index_select.default, x, 0, row)
        inner.append(Node(aten.select.int, (rows, 0, 0), {}, param))
    inner += body.nodes
    pairs = zip(stacks, body.results[count:], strict=True)
    filled = [add(inner, aten.index_put.default, stack, [row], y) for stack, y in pairs]
    following = add(inner, aten.add.Tensor, i, 1)
    again = add(inner, aten.lt.Scalar, following, xs[0].spec.shape[0])
    params = [i, *body.params[:count], *stacks]
    block = Block(params, inner, [again, following, *body.results[:count], *filled])
    args = block, add(outer, aten.eq.Scalar, first, 0), [first, *carry, *zeros]
    return [*outer, Node(primitives.while_loop, args, {}, [None, *node.result])]
