"""Gathers all that a graph expects into one boolean, the flag, which is its first result.

Loops carry the flag and stop when it is false, and no host call is made after that. So a run on
bad data ends soon, does no harm, and can be handed to the plain function.
"""

from dataclasses import replace

from xpcompile._core.ir import primitives, torch_ops
from xpcompile._core.ir.blocks import Block, Graph, Node, Value, pruned
from xpcompile._core.ir.operators import aten
from xpcompile._core.ir.specs import FLAG
from xpcompile._core.runtime import host
from xpcompile._core.util import compat
from xpcompile._core.util.compat import Operator


def gather_expectations(graph: Graph) -> Graph:
    """Replace each ``expect`` by an update of the flag. A graph that needs no flag gets none."""
    block, flagged = graph.block, _sets_flag(graph.block)
    if flagged:
        block = _Threading(block, None).ending_in_flag()
    return replace(graph, block=pruned(block), flagged=flagged)


def _sets_flag(block: Block) -> bool:
    return any(node.op in (torch_ops.expect, primitives.host_call) for node in block.all_nodes())


class _Threading:
    """Threads the flag through one block. `ok` is the flag so far, or ``None`` for true."""

    def __init__(self, block: Block, ok: Value | None) -> None:
        self.block, self.ok = block, ok
        self.nodes: list[Node] = []
        for node in block.nodes:
            self._node(node)

    def _add(self, op: Operator, *args: object, **kwargs: object) -> Value:
        result = Value(FLAG)
        self.nodes.append(Node(op, args, kwargs, result))
        return result

    def _flag(self) -> Value:
        """Return a copy of the flag: the inputs and results of a block may not share memory."""
        if self.ok is None:
            return self._add(aten.full.default, [], True, dtype=FLAG.dtype, device=FLAG.device)
        return self._add(aten.clone.default, self.ok)

    def _and_flag(self, x: Value) -> Value:
        if x.spec.device != FLAG.device:
            x = self._add(compat.CAST, x, device=FLAG.device)
        return x if self.ok is None else self._add(aten.bitwise_and.Tensor, self.ok, x)

    def ending_in_flag(self, *first: Value) -> Block:
        """Return the new block. Its results are `first`, the flag, and the rest of the old ones."""
        flag = self._flag()
        return Block(
            self.block.params, self.nodes, [*first, flag, *self.block.results[len(first) :]]
        )

    def _node(self, node: Node) -> None:
        if node.op is torch_ops.expect:
            self.ok = self._add(aten.clone.default, self._and_flag(node.args[0]))
        elif node.op is primitives.host_call:
            index, inputs, _ = node.args
            self._yielding_flag(replace(node, op=host.perform), index, self._flag(), inputs)
        elif node.op is primitives.while_loop:
            self._while_loop(node, *node.args)
        elif any(map(_sets_flag, node.blocks)) and node.op is primitives.scan:
            body, carry, xs = node.args
            body = self._carrying_flag(body).ending_in_flag()
            self._yielding_flag(node, body, [self._flag(), *carry], xs)
        elif any(map(_sets_flag, node.blocks)):
            branches = [_Threading(branch, self.ok).ending_in_flag() for branch in node.blocks]
            self._yielding_flag(node, node.args[0], *branches)
        else:
            self.nodes.append(node.map_blocks(self._inside))

    def _inside(self, block: Block) -> Block:
        """Rewrite a block that expects nothing. Its loops still must not start on a false flag."""
        return replace(block, nodes=_Threading(block, self.ok).nodes)

    def _carrying_flag(self, body: Block) -> "_Threading":
        ok = Value(FLAG)
        return _Threading(replace(body, params=[ok, *body.params]), ok)

    def _while_loop(self, node: Node, body: Block, go: Value, carry: list[Value]) -> None:
        if _sets_flag(body):
            inner = self._carrying_flag(body)
            body = inner.ending_in_flag(inner._and_flag(body.results[0]))
            self._yielding_flag(node, body, self._and_flag(go), [self._flag(), *carry])
        else:
            go = go if self.ok is None else self._and_flag(go)
            self.nodes.append(replace(node, args=(body, go, carry)))

    def _yielding_flag(self, node: Node, *args: object) -> None:
        """Append the node with new arguments, and take its new first result as the flag."""
        self.ok = Value(FLAG)
        self.nodes.append(replace(node, args=args, result=[self.ok, *node.result]))
