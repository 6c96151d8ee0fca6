"""Has a loop write rows into a large carry in place, as in ``trajectory[t] = u``.

A compiled body is pure, and so would copy the whole array in each iteration. Instead the body is
cut at each such write, and that is made between the pieces.
"""

import math
from dataclasses import replace

from torch import Tensor

from xpcompile._core.ir.blocks import Block, Node, Value, redirect
from xpcompile._core.ir.operators import aten
from xpcompile._core.ir.primitives import Body, while_loop
from xpcompile._core.util import compat

#: To copy an array of fewer bytes takes less time than to cut the body.
_LARGE = 2**18


def write_rows(x: Tensor, axis: int, positions: Tensor, rows: Tensor) -> None:
    x.index_copy_(axis, positions, rows)


def in_place(loop: Node) -> Node:
    """Return a ``while_loop`` with `write_rows` for the carries that suit that."""
    body, owned = loop.args[0], []
    for i, (param, result) in enumerate(zip(body.params, body.results[1:], strict=True)):
        size = math.prod(map(compat.size_hint, param.spec.shape)) * param.spec.dtype.itemsize
        copies = _copies_between(body, param, result) if size >= _LARGE else None
        if copies and (writes := _row_writes(body, [param, *copies])):
            nodes = [
                Node(write_rows, node.args, writes=node.writes, effect=True)
                if node in writes
                else replace(node)
                for node in body.nodes
                if not (node.op is aten.clone.default and node.result in copies)
            ]
            body = Block(body.params, nodes, list(body.results))
            for copy in copies:
                redirect(body, copy, param)
            owned.append(i)
    return replace(loop, op=loop_on_copies, args=(body, *loop.args[1:], owned)) if owned else loop


def loop_on_copies(body: Body, go: Tensor, carry: list[Tensor], owned: list[int]) -> object:
    """Run a loop whose body changes the carries at the positions `owned`."""
    return while_loop(body, go, [x.clone() if i in owned else x for i, x in enumerate(carry)])


def _copies_between(body: Block, param: Value, result: Value) -> list[Value] | None:
    """Return the values on the way, if `result` is a copy of a copy, and so on, of `param`."""
    sources = {x.result: x.args[0] for x in body.nodes if x.op is aten.clone.default}
    copies: list[Value] = []
    while result in sources and result.has_spec_of(param):
        copies.insert(0, result)
        result = sources[result]
    return copies if result is param else None


def _row_writes(body: Block, versions: list[Value]) -> list[Node]:
    """Return the writes to some copies of an array, if those can all be one array.

    Each write has to put rows into the latest copy, and no earlier copy may be read after it.
    """
    writes: list[Node] = []
    latest, outdated = 0, set[Value]()
    for node in body.nodes:
        if any(x.base in outdated for x in node.operands()):
            return []
        if node.op is aten.clone.default and node.result in versions:
            latest = versions.index(node.result)
        elif any(x.base in versions for x in node.writes):
            if node.op is not aten.index_copy_.default or node.args[0] is not versions[latest]:
                return []
            writes.append(node)
            outdated.update(versions[:latest])
    is_shared = sum(x.base in versions for x in body.results) > 1
    return [] if is_shared else writes
