"""Finds the changes in place that a graph would not pass on as Python does.

A merged variable, a carry, and a copy that a block has borrowed are new arrays in the graph. In
Python each is the very array that it has come from. That makes no difference until one of two such
arrays is changed, and the other is read afterwards.
"""

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from xpcompile._torch.frontends.record.general import steps
from xpcompile._torch.ir import primitives
from xpcompile._torch.ir.blocks import Block, Step, Value, values_in
from xpcompile._torch.ir.operators import aten

_READ_NO_DATA = (steps.length, steps.note_size, aten.zeros_like.default)


class Conflict(Exception):
    """`changed` is changed in place, and `other` should have changed with it."""

    def __init__(self, changed: Value, other: Value) -> None:
        self.changed, self.other = changed, other


@dataclass
class _Memory:
    """What may be so at some step. All values here own their memory."""

    #: The pairs that are one array in Python, in both orders.
    same: set[tuple[Value, Value]] = field(default_factory=set)
    #: The values that have missed a change, each with the one that has had it.
    stale: dict[Value, Value] = field(default_factory=dict)

    def __or__(self, other: "_Memory") -> "_Memory":
        return _Memory(self.same | other.same, other.stale | self.stale)

    def assigned(self, targets: Sequence[Value], sources: Iterable[Value]) -> "_Memory":
        """After all `targets` have become their `sources` at once. Any others are new arrays."""
        origin = dict(zip(targets, (x.base for x in sources), strict=False))
        heirs: dict[Value, list[Value]] = {}
        for target, source in origin.items():
            heirs.setdefault(source, []).append(target)

        def now(old: Value) -> list[Value]:
            return [*heirs.get(old, ()), *([] if old in targets else [old])]

        pairs = self.same | {(x, x) for x in heirs}
        same = {(c, d) for a, b in pairs for c in now(a) for d in now(b) if c is not d}
        return _Memory(same, {new: x for old, x in self.stale.items() for new in now(old)})


def require_no_conflict(root: Block, merges: Container[Step], results: Iterable[Value]) -> None:
    """`merges` are the steps whose results are their operands in Python. Raises a `Conflict`."""
    analysis = _Analysis(set(root.params), merges)
    analysis.read(analysis.block(root, _Memory()), results)


class _Analysis:
    def __init__(self, inputs: set[Value], merges: Container[Step]) -> None:
        self._inputs, self._merges = inputs, merges

    def read(self, memory: _Memory, values: Iterable[Value]) -> None:
        for value in values:
            if value.base in memory.stale:
                raise Conflict(memory.stale[value.base], value.base)

    def block(self, block: Block, memory: _Memory) -> _Memory:
        for step in block.steps:
            memory = self._merge(step, memory) if step in self._merges else self._step(step, memory)
        return memory

    def _step(self, step: Step, memory: _Memory) -> _Memory:
        if step.op not in _READ_NO_DATA:
            self.read(memory, values_in((step.args, step.kwargs)))
        for block in step.blocks:  # Those of `while_loop` and its like get copies in Python too.
            memory |= self.block(block, memory)
            self.read(memory, block.results)
        missed: Mapping[Value, Value] = {
            b: a for a, b in memory.same if any(a is x.base for x in step.writes)
        }
        for other in self._inputs.intersection(missed):
            raise Conflict(missed[other], other)
        made = [x for x in values_in(step.result) if x.base is x]
        return _Memory(memory.same, memory.stale | dict(missed)).assigned(made, ())

    def _merge(self, step: Step, memory: _Memory) -> _Memory:
        results = list(values_in(step.result))
        if step.op is primitives.cond:
            a, b = (self.block(x, memory).assigned(results, x.results) for x in step.blocks)
            return a | b
        if step.op is not primitives.while_loop:
            ways = [memory.assigned(results, [x]) for x in values_in(step.args[-2:])]
            return ways[0] | ways[-1]
        body, _, carry = step.args
        memory = memory.assigned(body.params, carry)
        while True:
            later = memory | self.block(body, memory).assigned(body.params, body.results[1:])
            if later == memory:
                return memory.assigned(results, body.params)
            memory = later
