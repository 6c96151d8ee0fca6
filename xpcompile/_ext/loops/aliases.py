"""Finds the changes in place that a graph would not pass on as Python does.

A merged variable and a carry are new arrays in the graph. In Python each is the very array that it
has come from. That makes no difference until one of two such arrays is changed, and the other is
read afterwards.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, field
from typing import NamedTuple

from xpcompile._core.ir import primitives
from xpcompile._core.ir.blocks import Block, Node, Value, values_in
from xpcompile._core.util.aliases import Array
from xpcompile._ext.dynamic import nodes

_READ_NO_DATA = (primitives.tolerate, primitives.length, nodes.note_size, primitives.zeros_like)


class Conflict(Exception):
    """Raised where `changed` is changed in place, and `other` should have changed with it."""

    def __init__(self, changed: Value, other: Value) -> None:
        self.changed, self.other = changed, other


@dataclass
class _Memory:
    """The aliases that there may be at some node. All values here own their memory."""

    #: For each value, the others that are the same array in Python.
    same: dict[Value, frozenset[Value]] = field(default_factory=dict)
    #: The values that have missed a change, each with the one that has had it.
    stale: dict[Value, Value] = field(default_factory=dict)

    def __or__(self, other: "_Memory") -> "_Memory":
        same = self.same | {a: self.same.get(a, xs) | xs for a, xs in other.same.items()}
        return _Memory(same, other.stale | self.stale)

    def assigned(self, origins: Mapping[Value, Value], ended: Set[Value]) -> "_Memory":
        """Return the state after all keys get their origins at once, and `ended` are gone."""
        gone, heirs = ended | origins.keys(), defaultdict(set)
        for target, source in origins.items():
            heirs[source].add(target)

        def now(olds: Set[Value]) -> Set[Value]:
            return set(olds - gone).union(*(heirs[x] for x in olds & heirs.keys()))

        same: dict[Value, frozenset[Value]] = {}
        for old in self.same.keys() | heirs.keys():
            group = frozenset(now(self.same.get(old, frozenset()) | {old}))
            same |= {new: group - {new} for new in now({old}) if len(group) > 1}
        return _Memory(same, {new: x for old, x in self.stale.items() for new in now({old})})


def require_no_conflict(root: Block, merges: Set[Node], results: Iterable[Value]) -> None:
    """Raise a `Conflict` if there is one. In Python, the results of `merges` are their operands.

    The inputs may miss no change, whether or not they are read.
    """
    analysis = _AliasAnalysis(root, merges)
    analysis.read(analysis.block(root, _Memory()), results)


class Copy(NamedTuple):
    """A merged result that in Python may be an input, or a view of one."""

    result: Value
    #: The input, or ``None`` if the result cannot be compared with it after the last node.
    given: Value | None
    #: If its last merge is a branch: the test, and the outcome by which that leads to `given`.
    test: Value | None
    outcome: bool


def copied_inputs(root: Block, merges: Set[Node], numbers: Set[Value]) -> list[Copy]:
    """Return the results that are copies in the graph, but in Python may be inputs."""
    origins, tests = defaultdict(list), {}
    for node in merges:
        groups = _assignments(node)
        for target, source in (pair for moves in groups for pair in moves):
            origins[target].append(source)
            tests[target] = node.args[0] if len(groups) == 2 else None
    outer = {*root.params, *(x for node in root.nodes for x in values_in(node.result))}
    found = []
    for result in dict.fromkeys(x.base for x in root.results if x not in numbers):
        todo = [(x, True, not i) for i, x in enumerate(origins.get(result, ()))]
        for value, is_complete, outcome in todo:
            if value.base in root.params:
                given = value if is_complete and value in outer else None
                found.append(Copy(result, given, tests[result], outcome))
            is_complete = is_complete and value is value.base
            earlier = ((x, is_complete, outcome) for x in origins.get(value.base, ()))
            todo += [x for x in earlier if x not in todo]
    return found


def expect_different(result: Array, given: Array, test: Array | None, outcome: bool) -> None:
    """Expect a `Copy` to differ from its input, or Python may have returned that very input."""
    differs = ((result != given) & ((result == result) | (given == given))).any()
    primitives.expect(differs if test is None else differs | (~test if outcome else test))


def _assignments(node: Node) -> list[Iterable[tuple[Value, Value]]]:
    """Return each set of values that a merge assigns at once, with where they come from."""
    results = list(values_in(node.result))
    if node.op is primitives.cond:
        return [zip(results, block.results, strict=True) for block in node.blocks]
    if node.op is not primitives.while_loop:
        return [[(results[0], x)] for x in values_in(node.args[-2:])]
    body, _, carry = node.args
    pairs = (body.params, carry), (body.params, body.results[1:]), (results, body.params)
    return [zip(*pair, strict=True) for pair in pairs]


class _AliasAnalysis:
    """Tracks aliases through a graph, node by node, and through loops to a fixed point."""

    def __init__(self, root: Block, merges: Set[Node]) -> None:
        self._pinned = set(root.params)
        self._assignments = {
            x: [{a: b.base for a, b in moves} for moves in _assignments(x)] for x in merges
        }
        # Most values have no link to any that is changed, and tracking them would take long.
        links = defaultdict(list)
        for a, b in (
            pair for groups in self._assignments.values() for x in groups for pair in x.items()
        ):
            links[a].append(b)
            links[b].append(a)
        todo = [x.base for node in root.all_nodes() for x in node.writes]
        self._linked: set[Value] = set()
        for value in todo:
            todo += links.pop(value, ())
            self._linked.add(value)

    def read(self, memory: _Memory, values: Iterable[Value]) -> None:
        for value in values:
            if value.base in memory.stale:
                raise Conflict(memory.stale[value.base], value.base)

    def block(self, block: Block, memory: _Memory) -> _Memory:
        for node in block.nodes:
            memory = (
                self._merge(node, memory) if node in self._assignments else self._node(node, memory)
            )
        return memory

    def _node(self, node: Node, memory: _Memory) -> _Memory:
        if node.op not in _READ_NO_DATA:
            self.read(memory, values_in((node.args, node.kwargs)))
        for block in node.blocks:  # Those of `while_loop` and its like get copies in Python too.
            memory |= self.block(block, memory)
            self.read(memory, block.results)
        missed = {other: x.base for x in node.writes for other in memory.same.get(x.base, ())}
        for other in self._pinned.intersection(missed):
            raise Conflict(missed[other], other)
        return _Memory(memory.same, memory.stale | missed) if missed else memory

    def _assign(self, memory: _Memory, moves: Mapping[Value, Value], *ended: Block) -> _Memory:
        origins = {a: b for a, b in moves.items() if a in self._linked}
        inner = {x for block in ended for node in block.nodes for x in values_in(node.result)}
        return memory.assigned(origins, inner) if origins or inner & self._linked else memory

    def _merge(self, node: Node, memory: _Memory) -> _Memory:
        groups = self._assignments[node]
        if node.op is not primitives.while_loop:
            blocks = node.blocks or [Block()] * len(groups)
            pairs = zip(groups, blocks, strict=True)
            ends = [self._assign(self.block(block, memory), moves, block) for moves, block in pairs]
            return ends[0] | ends[-1]
        (body,), memory = node.blocks, self._assign(memory, groups[0])
        while (later := memory | self._assign(self.block(body, memory), groups[1], body)) != memory:
            memory = later
        return self._assign(memory, groups[2]).assigned({}, set(body.params))
