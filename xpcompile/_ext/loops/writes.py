"""Turns a block's changes to the arrays around it into results of that block.

While it is traced, a loop's body or a branch changes such an array in place, as Python does. A
compiler wants pure blocks. So each array becomes one more carry or result, and is written back::

    while ...:                    u2 = while_loop(body, go, [u])
        u[1:-1] += ...     ->     u.copy_(u2)
"""

from xpcompile._core.ir import primitives
from xpcompile._core.ir.blocks import Block, Node, Value, made_in, redirect
from xpcompile._core.util.aliases import Array


def written_outside(node: Node) -> list[Value]:
    """Return the values around a loop or branch whose memory its blocks change."""
    found: list[Value] = []
    for block in node.blocks:
        own = made_in(block)
        found += [x.base for inner in block.nodes for x in inner.writes if x.base not in own]
    return list(dict.fromkeys(found))


def functionalize(block: Block) -> None:
    """Rewrite the loops and branches in a block, innermost first, so that none has `writes`."""
    nodes: list[Node] = []
    for node in block.nodes:
        for inner in node.blocks:
            functionalize(inner)
        nodes.append(node)
        if node.blocks:
            changed, node.writes = node.writes, []
            nodes += [_pass_through(node, outer) for outer in changed]
    block.nodes = nodes


def _pass_through(node: Node, outer: Value) -> Node:
    """Have the node return the new contents of `outer`, and return the node that stores those."""
    for block in node.blocks:
        source, inner = outer, Value(outer.spec)
        if node.op is primitives.while_loop:
            source = Value(outer.spec)
            block.params.append(source)
            node.args = *node.args[:2], [*node.args[2], outer]
        redirect(block, outer, inner)
        block.nodes.insert(0, Node(copy_like, (source, outer), {}, inner))
        block.results.append(inner)
    node.result.append(Value(outer.spec))
    return Node(write_back, (outer, node.result[-1]), writes=[outer])


def copy_like(x: Array, like: Array) -> Array:
    """Return a copy of `x` with its axes in memory as in `like`, so that it has the same views."""
    return x.clone() if like.is_contiguous() else primitives.module_of(x).empty_like(like).copy_(x)


def write_back(target: Array, x: Array) -> None:
    target.copy_(x)
