"""Gathers all that a graph expects into one boolean, its first result.

Loops carry the flag and stop when it is false, and no host call is made after that. So a run on
bad data ends soon, does no harm, and can be handed to the plain function.
"""

from dataclasses import replace

from xpcompile._torch import compat
from xpcompile._torch.compat import Operator
from xpcompile._torch.ir import primitives
from xpcompile._torch.ir.blocks import FLAG, Block, Step, Value, pruned
from xpcompile._torch.ir.graph import Graph
from xpcompile._torch.ir.operators import aten
from xpcompile._torch.runtime import host


def gather_expectations(graph: Graph) -> Graph:
    block, flagged = graph.block, _sets_flag(graph.block)
    if flagged:
        block = _Threading(block, None).ending_in_flag()
    return replace(graph, block=pruned(block), flagged=flagged)


def _sets_flag(block: Block) -> bool:
    return any(step.op in (primitives.expect, primitives.host_call) for step in block.all_steps())


class _Threading:
    """Rewrites the steps of one block. `ok` is the flag so far, or ``None`` while it is true."""

    def __init__(self, block: Block, ok: Value | None) -> None:
        self.block, self.ok = block, ok
        self.steps: list[Step] = []
        for step in block.steps:
            self._step(step)

    def _add(self, op: Operator, *args: object, **kwargs: object) -> Value:
        result = Value(FLAG)
        self.steps.append(Step(op, args, kwargs, result))
        return result

    def _flag(self) -> Value:
        """A copy of the flag: the inputs and results of a block may not share memory."""
        if self.ok is None:
            return self._add(aten.full.default, [], True, dtype=FLAG.dtype, device=FLAG.device)
        return self._add(aten.clone.default, self.ok)

    def _and_flag(self, x: Value) -> Value:
        if x.spec.device != FLAG.device:
            x = self._add(compat.CAST, x, device=FLAG.device)
        return x if self.ok is None else self._add(aten.bitwise_and.Tensor, self.ok, x)

    def ending_in_flag(self, *first: Value) -> Block:
        flag = self._flag()
        return Block(
            self.block.params, self.steps, [*first, flag, *self.block.results[len(first) :]]
        )

    def _step(self, step: Step) -> None:
        if step.op is primitives.expect:
            self.ok = self._add(aten.clone.default, self._and_flag(step.args[0]))
        elif step.op is primitives.host_call:
            index, inputs, _ = step.args
            self._yielding_flag(replace(step, op=host.perform), index, self._flag(), inputs)
        elif step.op is primitives.while_loop:
            self._while_loop(step, *step.args)
        elif any(map(_sets_flag, step.blocks)) and step.op is primitives.scan:
            body, carry, xs = step.args
            body = self._carrying_flag(body).ending_in_flag()
            self._yielding_flag(step, body, [self._flag(), *carry], xs)
        elif any(map(_sets_flag, step.blocks)):
            branches = [_Threading(branch, self.ok).ending_in_flag() for branch in step.blocks]
            self._yielding_flag(step, step.args[0], *branches)
        else:
            self.steps.append(step.map_blocks(self._inside))

    def _inside(self, block: Block) -> Block:
        """A block that expects nothing. A loop in it still must not start after a failure."""
        return replace(block, steps=_Threading(block, self.ok).steps)

    def _carrying_flag(self, body: Block) -> "_Threading":
        ok = Value(FLAG)
        return _Threading(replace(body, params=[ok, *body.params]), ok)

    def _while_loop(self, step: Step, body: Block, go: Value, carry: list[Value]) -> None:
        if _sets_flag(body):
            inner = self._carrying_flag(body)
            body = inner.ending_in_flag(inner._and_flag(body.results[0]))
            self._yielding_flag(step, body, self._and_flag(go), [self._flag(), *carry])
        else:
            go = go if self.ok is None else self._and_flag(go)
            self.steps.append(replace(step, args=(body, go, carry)))

    def _yielding_flag(self, step: Step, *args: object) -> None:
        self.ok = Value(FLAG)
        self.steps.append(replace(step, args=args, result=[self.ok, *step.result]))
