"""Computes, before a graph starts, a size that depends on the data."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from xpcompile._core.aliases import Function
from xpcompile._torch.ir import primitives
from xpcompile._torch.ir.blocks import Block, Step, Value, free_values, pruned
from xpcompile._torch.ir.printer import to_function
from xpcompile._torch.runtime.host import HostCall


class Prelude:
    """Runs some steps one by one. It takes the values of `variables`, and then of `params`."""

    def __init__(self, block: Block, calls: Sequence[HostCall], reduce: Function) -> None:
        self.params, self._reduce, named = free_values(block), reduce, Value(None)
        #: What the host calls among the steps need of the guards and the script.
        self.variables: list[str] = []

        def runnable(step: Step) -> Step:
            if step.op is not primitives.host_call:
                return step
            call, inputs = calls[step.args[0]], step.args[1]
            self.variables += (x for x in call.template.variables if x not in self.variables)
            return replace(step, op=call.perform, args=(inputs, named))

        steps = list(map(runnable, block.steps))
        self._run = to_function(Block([named, *self.params], steps, block.results))

    @classmethod
    def of(
        cls, root: Block, source: Value, calls: Sequence[HostCall], reduce: Function
    ) -> "Prelude | None":
        """For ``reduce(source)``, unless a step that leads to it must not run twice."""
        block = pruned(Block([], root.steps, [source]))
        inputs = free_values(block)
        for step in block.steps:
            if step.blocks or step.effect or any(x.base in inputs for x in step.writes):
                return None
        return cls(block, calls, reduce)

    def __call__(self, *values: object) -> int:
        named = dict(zip(self.variables, values, strict=False))
        results: Sequence[Tensor] = self._run(named, *values[len(named) :])
        return int(self._reduce(*results))
