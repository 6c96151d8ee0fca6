"""Lets a pass write a node's replacement as ordinary torch code, traced on fake tensors."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeVar

import torch

from xpcompile._core.ir.blocks import Graph, Node, Value, bottom_up, substituted, values_in
from xpcompile._core.ir.operator_builder import OperatorBuilder, require_synchronous
from xpcompile._core.ir.operators import aten, decomposed, is_mask, packets
from xpcompile._core.ir.specs import tensors_in
from xpcompile._core.util import compat
from xpcompile._core.util.aliases import Args, Function, Kwargs
from xpcompile._core.util.compat import Operator
from xpcompile._core.util.errors import Failure

T = TypeVar("T")

_SIZE_QUERIES = packets(
    "sym_size sym_stride sym_numel sym_storage_offset sym_is_contiguous is_contiguous dim size "
    "stride numel is_same_size is_non_overlapping_and_dense is_strides_like_format"
)


class FakeTracer(OperatorBuilder):
    """A tracer that works on the fake tensors of the compile in progress."""

    def __init__(self, *, needs_grad: bool = False) -> None:
        super().__init__(needs_grad=needs_grad)
        self.fake_mode = compat.detect_fake_mode()

    @contextmanager
    def tracing(self) -> Iterator[None]:
        with self.fake_mode, compat.python_dispatcher(), self:
            yield

    def untraced(self, make: Callable[[], T]) -> T:
        """Call `make` on fake tensors, without adding its operations to the graph."""
        with compat.without_modes(), self.fake_mode:
            return make()

    def __torch_dispatch__(
        self, op: Operator, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs = kwargs or {}
        if op.namespace == "prim" or op.overloadpacket in _SIZE_QUERIES:
            return op(*args, **kwargs)
        require_synchronous(op, args, kwargs)
        with self:
            result = self.substitute(op, args, kwargs)
        return self.add_node(op, args, kwargs) if result is NotImplemented else result

    def substitute(self, op: Operator, args: Args, kwargs: Kwargs) -> object:
        """Trace other operators in place of this one, or return `NotImplemented`."""
        return decomposed(op, args, kwargs)

    def add_node(self, op: Operator, args: Args, kwargs: Kwargs) -> object:
        """Run an operator, and add its node to the graph."""
        is_ragged = torch.Tag.dynamic_output_shape in op.tags and kwargs.get("output_size") is None
        if op is aten.index.Tensor:
            is_ragged = any(map(is_mask, args[1]))
        if is_ragged or torch.Tag.data_dependent_output in op.tags:
            raise Failure(f"the result of {op} depends on the data in a way that Python can see")
        node = self.prepare(op, args, kwargs)
        if node.effect and self.needs_grad and len(self.open) > 1:
            raise Failure("it draws random numbers in a loop or branch that is differentiated")
        result = op(*args, **kwargs)
        self.complete(node, result)
        node.effect = node.effect or not (node.writes or tensors_in(result))
        return result


def map_nodes(graph: Graph, fn: Callable[[Node], list[Node]]) -> Graph:
    """Return the graph with each node, at any depth, replaced by those that `fn` returns."""
    block = bottom_up(graph.block, lambda each: [new for node in each.nodes for new in fn(node)])
    return replace(graph, block=block)


def trace_beside(fn: Function, *operands: Value) -> list[Node]:
    """Return the nodes of ``fn(*operands)``, a check that returns nothing."""
    return expand(Node(fn, operands), fn)


def expand(node: Node, fn: Function) -> list[Node]:
    """Return the nodes of ``fn(*node.args, **node.kwargs)``, which end in the results of `node`.

    If `fn` returns `NotImplemented`, the node stays. For example, ``expand(node, lambda x: x * x)``
    turns ``t1 = square(a0)`` into ``t1 = mul(a0, a0)``.
    """
    tracer = FakeTracer()
    fakes = {}
    for value in dict.fromkeys(values_in((node.args, node.kwargs))):
        fakes[value] = tracer.untraced(value.spec.empty)
        tracer.values[fakes[value]] = value
        tracer.homes[value] = tracer.homes[value.base] = tracer.root
    args, kwargs = substituted((node.args, node.kwargs), fakes)
    renamed: dict[Value, Value] = {}
    with tracer.tracing():
        result = fn(*args, **kwargs)
        if result is NotImplemented:
            return [node]
        for old, tensor in zip(values_in(node.result), tensors_in(result), strict=False):
            new = tracer.value_of(tensor)
            # Later nodes count on the layout, and on the memory being the result's own.
            is_own = new.base is new and new not in fakes and new not in renamed
            if not is_own or not new.has_spec_of(old):
                new = tracer.value_of(old.spec.empty().copy_(tensor))
            renamed[new] = old
    for value in tracer.homes.keys() - fakes.keys():
        value.base = renamed.get(value.base, value.base)
    for x in tracer.root.nodes:
        parts = x.args, x.kwargs, x.result, x.writes
        x.args, x.kwargs, x.result, x.writes = substituted(parts, renamed)
    return tracer.root.nodes
