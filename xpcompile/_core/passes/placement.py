"""Moves a graph's scalars to the accelerator that its data is on.

A trace has its flag, its conditions and Python's numbers on the CPU. Each copy from a device to
there makes the host wait. So a scalar that depends on the device's data is computed on the device,
and those among the results are fetched together. One that depends only on the host stays there,
where it can be checked for nothing, and is sent to the device if that needs it.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import torch

from xpcompile._core.ir import primitives, torch_ops
from xpcompile._core.ir.blocks import Block, Graph, Node, Value, made_in, pruned, values_in
from xpcompile._core.ir.dataflow import gradient_sources
from xpcompile._core.ir.operators import (
    aten,
    is_operator,
    is_pointwise,
    is_view,
    packet_of,
    packets,
)
from xpcompile._core.ir.specs import FLAG, Spec
from xpcompile._core.passes.numerics.table import HALVES
from xpcompile._core.runtime import accelerators, host
from xpcompile._core.util import compat
from xpcompile._core.util.containers import transform

#: Beside elementwise operators and views, these mean the same wherever their scalars are.
_ANYWHERE = frozenset(
    packets(
        "_to_copy all any clone copy_ empty empty_like empty_strided fill floor_divide full "
        "full_like index index_put masked_fill new_empty new_full ones ones_like scalar_tensor "
        "zeros zeros_like"
    )
)

# As for `torch_ops.eager`, only a compile needs these.
torch.library.register_fake("xpcompile::send", lambda x, device: torch.empty_like(x, device=device))
torch.library.register_fake(
    "xpcompile::fetch", lambda scalars: [torch.empty_like(x, device="cpu") for x in scalars]
)


def keep_scalars_on_device(graph: Graph) -> Graph:
    """Move the scalars, by changing their specs. With several devices, the CPU stays the hub."""
    devices = accelerators.used_by(graph.block)
    for device in devices:
        accelerators.require_float64(device)
    if len(devices) != 1:
        return graph
    return replace(graph, block=pruned(_Placement(graph, *devices).placed()))


def _is_on_host(value: Value) -> bool:
    return isinstance(value.spec, Spec) and value.spec.device == FLAG.device


def _is_scalar(value: Value) -> bool:
    return isinstance(value.spec, Spec) and value.spec.is_single


def _outputs(node: Node) -> list[Value]:
    return [*values_in(node.result), *node.writes]


def _runs_anywhere(node: Node) -> bool:
    """Return whether a node gives the same result with its scalars on the device."""
    if not is_operator(node.op) or node.effect:
        return False
    if is_view(node.op) or packet_of(node.op) in _ANYWHERE:
        return True
    # Half precision computes with a scalar from the host in float32.
    dtypes = {getattr(x.spec, "dtype", None) for x in values_in((node.args, node.result))}
    return is_pointwise(node.op) and dtypes.isdisjoint(HALVES)


class _Placement:
    """Decides which scalars move, and then adds the copies that are still needed."""

    def __init__(self, graph: Graph, device: torch.device) -> None:
        self._root, self._device = graph.block, device
        self._tracked = gradient_sources(graph)
        #: The values whose memory has to stay on the host, and those whose memory moves.
        self._fixed = {*graph.block.params, *self._tracked}
        self._moved: set[Value] = set()
        self._makers = {x: node for node in self._root.all_nodes() for x in values_in(node.result)}
        self._written = {x.base for node in self._root.all_nodes() for x in node.writes}
        #: For each value on the host: the new nodes of its block so far, and its copy.
        self._homes: dict[Value, list[Node]] = {}
        self._sent: dict[Value, Value] = {}

    def placed(self) -> Block:
        self._fix()
        while self._spread(self._root, is_on_device=False):
            pass
        block = self._block(self._root)
        fetched = {x: Value(x.spec) for x in block.results if x.base in self._moved}
        for value in made_in(self._root):
            if value.base in self._moved:
                value.spec = value.spec._replace(device=self._device)
        if fetched:
            block.nodes.append(Node(torch_ops.fetch, ([*fetched],), {}, [*fetched.values()]))
        return replace(block, results=[fetched.get(x, x) for x in block.results])

    # Which scalars move

    def _fix(self) -> None:
        """Keep on the host what only that can compute, and the results that share memory."""
        for node in self._root.all_nodes():
            outputs = _outputs(node)[node.op is host.perform :]  # That passes the flag on.
            on_host = filter(_is_on_host, values_in((node.args, node.kwargs)))
            can_be_sent = all(_is_scalar(x) and x not in self._tracked for x in on_host)
            may_move = _runs_anywhere(node) and can_be_sent and len(outputs) == 1
            if not (node.blocks or may_move or is_view(node.op)):
                self._fixed.update(x.base for x in outputs)
            if node.op is primitives.scan:  # Its rows stay where their arrays are.
                self._fixed.update(node.args[0].params[len(node.args[1]) :])
        shared = Counter(x.base for x in set(self._root.results))
        self._fixed.update(x for x, count in shared.items() if count > 1)
        self._fixed.update(x.base for x in self._root.results if not _is_scalar(x))

    def _is_on_device(self, value: Value) -> bool:
        return isinstance(value.spec, Spec) and (
            value.base in self._moved or not _is_on_host(value)
        )

    def _spread(self, block: Block, *, is_on_device: bool) -> bool:
        """Move what depends on the device, or is inside a loop that does. Return if that is new."""
        count = len(self._moved)
        for node in block.nodes:
            moves = is_on_device or any(map(self._is_on_device, node.operands()))
            if node.op in (primitives.while_loop, primitives.cond):
                # If the host can decide by itself, only what the device computes has to move.
                moves = is_on_device or any(map(self._is_on_device, _conditions(node)))
            for inner in node.blocks:
                self._spread(inner, is_on_device=moves and node.op is not primitives.cond)
            for group, sources in _groups(node):
                is_fit = all(_is_scalar(x.base) and x.base not in self._fixed for x in group)
                if is_fit and (moves or any(map(self._is_on_device, sources))):
                    self._moved.update(x.base for x in group if _is_on_host(x))
        return len(self._moved) > count

    # The copies

    def _block(self, block: Block) -> Block:
        nodes: list[Node] = []
        self._homes |= dict.fromkeys(block.params, nodes)
        for node in block.nodes:
            nodes.append(self._node(node, nodes))
            self._homes |= dict.fromkeys(values_in(node.result), nodes)
        return replace(block, nodes=nodes)

    def _node(self, node: Node, nodes: list[Node]) -> Node:
        """Return a node with its operands where it needs them. The copies go into `nodes`."""
        if node.blocks:
            return self._control(node.map_blocks(self._block), nodes)
        if node.op is host.perform:
            index, ok, inputs = node.args
            ok = self._like(node.result[0], ok, nodes)
            return replace(node, args=(index, ok, [self._as_traced(x, nodes) for x in inputs]))
        on_device = _runs_anywhere(node) and all(map(self._is_on_device, _outputs(node)))
        place = self._on_device if on_device else self._as_traced

        def operand(x: object) -> object:
            return place(x, nodes) if isinstance(x, Value) else x

        args, kwargs = transform(operand, (node.args, node.kwargs))
        names = [x.name for x in compat.schema(node.op).arguments] if on_device else []
        if "device" in names:
            kwargs["device"] = self._device
        return replace(node, args=args, kwargs=kwargs)

    def _control(self, node: Node, nodes: list[Node]) -> Node:
        """Give each carry, and each result of a block, the device of the result that it is for."""
        if node.op is primitives.cond:
            for block in node.blocks:
                block.results = self._returned(node.result, block.results, block)
            return node
        body, args = node.args[0], list(node.args)
        position = 2 if node.op is primitives.while_loop else 1
        pairs = zip(node.result, args[position], strict=False)
        args[position] = [self._like(result, x, nodes, is_own=True) for result, x in pairs]
        likes = node.result
        if node.op is primitives.while_loop:
            go = max(_conditions(node), key=self._is_on_device)
            likes, args[1] = [go, *likes], self._like(go, args[1], nodes)
        else:
            args[2] = [self._as_traced(x, nodes) for x in args[2]]
        body.results = self._returned(likes, body.results, body)
        return replace(node, args=tuple(args))

    def _returned(self, likes: list[Value], results: list[Value], block: Block) -> list[Value]:
        pairs = zip(likes, results, strict=True)
        return [self._like(like, x, block.nodes, is_own=True) for like, x in pairs]

    def _like(self, like: Value, x: Value, nodes: list[Node], *, is_own: bool = False) -> Value:
        """Return `x` where `like` is. If it `is_own`, no other node gets the same copy."""
        if not self._is_on_device(like):
            return self._as_traced(x, nodes)
        return self._on_device(x, nodes, is_own=is_own)

    def _as_traced(self, x: Value, nodes: list[Node]) -> Value:
        if x.base not in self._moved:
            return x
        nodes.append(Node(compat.CAST, (x,), {"device": FLAG.device}, Value(x.spec)))
        copy: Value = nodes[-1].result
        return copy

    def _on_device(self, x: Value, nodes: list[Node], *, is_own: bool = False) -> Value:
        """Return a scalar on the device. One from outside a loop is sent once, before that."""
        if not _is_scalar(x) or self._is_on_device(x) or x in self._tracked:
            return x
        is_shared = not is_own and x.base not in self._written
        if is_shared and x in self._sent:
            return self._sent[x]
        copy, maker = Value(x.spec._replace(device=self._device)), self._makers.get(x)
        if maker and maker.op is aten.full.default and x not in self._written:
            node = replace(maker, kwargs=maker.kwargs | {"device": self._device}, result=copy)
        else:
            node = Node(torch_ops.send, (x, self._device), {}, copy)
        (nodes if is_own else self._homes[x.base]).append(node)
        if is_shared:
            self._sent[x] = copy
        return copy


def _conditions(node: Node) -> list[Value]:
    """Return what the host reads to run a ``while_loop`` or a ``cond``."""
    if node.op is primitives.cond:
        return [node.args[0]]
    return [node.args[1], node.args[0].results[0]]


def _groups(node: Node) -> Iterator[tuple[list[Value], list[Value]]]:
    """Yield the values that a node defines and that move together, with what they are set from."""
    if node.op is primitives.cond:
        for result, *sources in zip(node.result, *(x.results for x in node.blocks), strict=True):
            yield [result], sources
    elif node.blocks:
        is_while = node.op is primitives.while_loop
        body, carry = node.args[0], node.args[1 + is_while]
        parts = node.result, body.params, carry, body.results[is_while:]
        for result, param, *sources in zip(*parts, strict=False):
            yield [result, param], [result, param, *sources]
    elif node.op is host.perform:
        yield node.result[:1], []
    else:
        yield _outputs(node), []
