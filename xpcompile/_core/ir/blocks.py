"""The parts of a graph: operations on arrays in blocks, with loop bodies as nested blocks.

It is not FX, because a block here may use the values around it, a trace that is thrown away
leaves no generated code behind, and two graphs are cheap to compare.
"""

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from xpcompile._core.util import compat
from xpcompile._core.util.aliases import Array
from xpcompile._core.util.containers import transform, walk


class Value:
    """An array, or a size, in a graph. Passes share the values that they leave alone."""

    __slots__ = ("base", "spec", "view")

    def __init__(self, spec: object = None) -> None:
        #: A `Spec` or a `Size`, or ``None`` if its node was added without being run.
        self.spec: Any = spec
        #: The value that owns the memory, and the node that made this view of it.
        self.base: Value = self
        self.view: Node | None = None

    def has_spec_of(self, other: "Value") -> bool:
        """Return whether the specs are equal. Unlike ``==``, this guards no symbolic size."""
        return repr(self.spec) == repr(other.spec)


@dataclass(eq=False)
class Node:
    """The call ``result = op(*args, **kwargs)``, where `op` is an operator or a Python function."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    #: A value, a sequence of values, or ``None``.
    result: Any = None
    #: The values that it changes in place.
    writes: list[Value] = field(default_factory=list)
    #: Whether it must run even if nothing uses its result.
    effect: bool = False

    @property
    def blocks(self) -> list["Block"]:
        return [arg for arg in self.args if isinstance(arg, Block)]

    def map_blocks(self, fn: Callable[["Block"], "Block"]) -> "Node":
        """Return a copy of the node, with `fn` applied to each of its blocks."""
        return replace(self, args=tuple(fn(x) if isinstance(x, Block) else x for x in self.args))

    def operands(self) -> Iterator[Value]:
        """Yield the values that it uses, including those that its blocks use from outside."""
        yield from values_in((self.args, self.kwargs))
        for block in self.blocks:
            yield from free_values(block)


@dataclass(eq=False)
class Block:
    """A sequence of nodes with parameters and results: a whole graph, a loop's body or a branch."""

    params: list[Value] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    results: list[Value] = field(default_factory=list)
    #: Whether it is a branch that leaves a loop, and so is taken only once.
    is_exit: bool = False

    @property
    def sizes(self) -> list[Value]:
        """The parameters that are integers. Any nested block may need any of them."""
        return [param for param in self.params if not isinstance(param.spec, tuple | None)]

    def all_nodes(self) -> Iterator[Node]:
        """Yield its nodes, and those of the blocks nested in it."""
        for node in self.nodes:
            yield node
            for inner in node.blocks:
                yield from inner.all_nodes()

    def all_blocks(self) -> list["Block"]:
        """Return this block, and those nested in it."""
        return [self, *(inner for node in self.all_nodes() for inner in node.blocks)]

    def is_one_call(self) -> bool:
        """Return whether it only passes its parameters to one node, and returns the results."""
        return [(list(x.args), x.result) for x in self.nodes] == [(self.params, self.results)]

    def allocated(self) -> list[Value]:
        """Return the results of all those nodes that are no views."""
        return [x for node in self.all_nodes() for x in values_in(node.result) if x.base is x]


def values_in(value: object) -> Iterator[Value]:
    return (leaf for leaf in walk(value) if isinstance(leaf, Value))


def substituted(value: object, new: Mapping[Value, object]) -> Any:
    """Return a nest of containers with each `Value` that is a key of `new` replaced."""
    return transform(lambda x: new.get(x, x) if isinstance(x, Value) else x, value)


def bottom_up(block: Block, rewrite: Callable[[Block], list[Node]]) -> Block:
    """Give the block and each one inside it the nodes that `rewrite` returns, innermost first."""
    inner = functools.partial(bottom_up, rewrite=rewrite)
    block = replace(block, nodes=[x.map_blocks(inner) if x.blocks else x for x in block.nodes])
    return replace(block, nodes=rewrite(block))


def free_values(block: Block) -> list[Value]:
    """Return the values that a block needs from outside.

    A view from outside is made again inside, so only its base counts. That way the inputs of a
    block never share memory, which compilers assume.
    """
    known = set(block.params)
    free = []

    def need(values: Iterable[Value]) -> None:
        for value in values:
            if value not in known:
                known.add(value)
                if value.view is None:
                    free.append(value)
                else:
                    need(value.view.operands())

    for node in block.nodes:
        need(node.operands())
        known.update(values_in(node.result))
    need(values_in(block.results))
    return free


def uses_in(block: Block) -> Counter[Value]:
    """Count how often the nodes and the results of a block use the memory of each value."""
    operands = (x for node in block.nodes for x in node.operands())
    return Counter(x.base for x in (*operands, *block.results))


def written_in(block: Block) -> set[Value]:
    """Return the values whose memory some node may change, at any depth."""
    nodes = list(block.all_nodes())
    written = {x.base for node in nodes for x in node.writes}
    for node in reversed(nodes):
        is_operator = hasattr(node.op, "overloadpacket")
        may_pass_operand_on = not is_operator or str(node.op) in compat.SILENT_VIEWS
        passed_on = values_in((node.result, [inner.params for inner in node.blocks]))
        if may_pass_operand_on and not written.isdisjoint(passed_on):
            written.update(x.base for x in node.operands())
    return written


def captures(blocks: Iterable[Block], sizes: Iterable[Value]) -> list[Value]:
    """Return the extra parameters that `blocks` need to become functions of their own."""
    return list(dict.fromkeys([*sizes, *(x for block in blocks for x in free_values(block))]))


def pruned(block: Block, keep: Callable[[Node], bool] = lambda node: False) -> Block:
    """Return the block without the nodes that nothing depends on, other than those to `keep`."""
    needed = {*block.params, *block.results, *(value.base for value in values_in(block.results))}
    kept = []
    for node in reversed(block.nodes):
        if node.blocks:
            node = node.map_blocks(functools.partial(pruned, keep=keep))
            node.effect = any(x.effect or keep(x) for inner in node.blocks for x in inner.nodes)
        touched = [*values_in(node.result), *(value.base for value in node.writes)]
        if node.effect or keep(node) or not needed.isdisjoint(touched):
            kept.append(node)
            for value in node.operands():
                needed.update((value, value.base))
    return Block(list(block.params), kept[::-1], list(block.results))


def redirect(block: Block, outer: Value, inner: Value) -> None:
    """Change a block to use `inner` for `outer`. Views from outside the block are made again."""
    own, new, remade = made_in(block), {outer: inner}, list[Node]()

    def renamed(value: object) -> object:
        if isinstance(value, Value) and value.base is outer and value not in new:
            assert value.view is not None
            view = replace(value.view, args=transform(renamed, value.view.args))
            view.result = transform(lambda x: x and Value(x.spec), view.result)
            for old, made in zip(values_in(value.view.result), values_in(view.result), strict=True):
                new[old], made.base, made.view = made, inner, view
            remade.append(view)
        return new.get(value, value) if isinstance(value, Value) else value

    for value in own - {outer}:
        value.base = inner if value.base is outer else value.base
    for each in block.all_blocks():
        for node in each.nodes:
            node.args, node.kwargs, node.writes = transform(
                renamed, (node.args, node.kwargs, node.writes)
            )
        each.results = transform(renamed, each.results)
    block.nodes[:0] = remade


def made_in(block: Block) -> set[Value]:
    """Return the parameters and the nodes' results of a block, at any depth."""
    params = [x.params for x in block.all_blocks()]
    return set(values_in([params, [node.result for node in block.all_nodes()]]))


# Whole graphs


@dataclass(frozen=True, eq=False)
class Graph:
    """A block, and what is known about its inputs and results."""

    block: Block
    #: The parameters that require grad.
    tracked: frozenset[Value] = frozenset()
    #: Real tensors for the last parameters.
    constants: tuple[Array, ...] = ()
    #: The positions of the inputs that are lazy conjugates. The graph takes what they are views of.
    conjugated: tuple[int, ...] = ()
    #: The values that `primitives.tolerate` has marked, or ``None`` if the call is not on NumPy.
    tolerated: Mapping[Value, str] | None = None
    #: Whether the first result is the flag, which says whether the others count.
    flagged: bool = False
    #: The positions of the inputs whose new values are the last results.
    mutated: tuple[int, ...] = ()
    #: If some of the call's results are views, this makes them from the inputs and the results.
    views: Block | None = None

    def operations(self) -> int:
        """Return the number of nodes, including nested ones."""
        return sum(1 for _ in self.block.all_nodes())
