"""Hands a recording to ``torch.compile``, as the Python function that the printer writes of it."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from types import FunctionType

import torch

from xpcompile._core import context
from xpcompile._core.aliases import Function
from xpcompile._torch import compat
from xpcompile._torch.executors import control
from xpcompile._torch.executors.compilation import Compilation, DryRun, Output
from xpcompile._torch.executors.options import TorchOptions
from xpcompile._torch.frontends.record.family import Number, Pattern
from xpcompile._torch.frontends.record.recording import Recording
from xpcompile._torch.ir import primitives
from xpcompile._torch.ir.blocks import Step, pruned
from xpcompile._torch.ir.expressions import Constant, Expression
from xpcompile._torch.ir.operators import is_operator, packet_of
from xpcompile._torch.ir.printer import Printer, Symbol
from xpcompile._torch.passes import safety
from xpcompile._torch.runtime import shortcuts
from xpcompile._torch.runtime.plan import Plan
from xpcompile._torch.runtime.program import Program, without_autocast
from xpcompile._torch.runtime.surroundings import autocast_off

_serials = itertools.count()


class RecordedGraph:
    """A compiled graph, for the recordings whose numbers fit `pattern`. Raises an `Obstacle`."""

    def __init__(
        self,
        recording: Recording,
        pattern: Pattern,
        options: TorchOptions,
        account: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self.pattern = pattern
        entry, shapes = _entry(recording, pattern)
        self.compilation = Compilation(entry, options, account)
        examples = self._examples(recording, pattern.leading_inputs(pattern.numbers))
        for example, shape in zip(examples, shapes, strict=True):
            for axis, size in enumerate(shape):
                if isinstance(size, Symbol):
                    compat.maybe_mark_dynamic(example, axis)
        with autocast_off():
            self.compilation.compile(DryRun(stops=False), *examples)

    def _examples(self, recording: Recording, leading: list[torch.Tensor]) -> list[torch.Tensor]:
        return [*leading, *(layout.example() for layout in recording.layouts)]

    def plan(self, recording: Recording, numbers: Sequence[Number]) -> Plan | None:
        """``None`` if the graph does not serve the recording. Dynamo's guards have the last word."""
        if not self.pattern.fits(numbers):
            return None
        leading, dry_run = self.pattern.leading_inputs(numbers), DryRun(stops=False)
        examples = self._examples(recording, leading)
        with autocast_off(), context.changed(link=dry_run):
            results = self.compilation.run(*examples)
        if results is None:
            return None
        inputs: list[Expression] = [*map(Constant, leading), *recording.inputs]
        given = {id(example): x for example, x in zip(examples, inputs, strict=True)}

        def plan(
            program: Program,
            inputs: Sequence[Expression],
            outputs: tuple[int | Expression, ...] | None,
        ) -> Plan:
            program = without_autocast(program)
            return Plan(
                recording.guards,
                program,
                (*inputs,),
                outputs,
                recording.result,
                recording.host_calls,
            )

        def direct() -> Plan:
            """The recording's guards imply Dynamo's, and the dry run has shown what goes where."""
            fed = [Constant(x) if type(x) is int else given[id(x)] for x in dry_run.inputs]
            outputs = tuple(y.position if type(y) is Output else given[id(y)] for y in results)
            is_in_order = outputs == tuple(range(len(outputs)))
            return plan(self.compilation.program, fed, None if is_in_order else outputs)

        return shortcuts.attempt("frames", direct) or plan(self._through_torch, inputs, None)

    def _through_torch(self, *inputs: object) -> Sequence[torch.Tensor]:
        results: Sequence[torch.Tensor] | None = self.compilation.run(*inputs)
        if results is None:
            raise primitives.Unmet(context.Replay())
        return results


def _matters(step: Step) -> bool:
    """Whether a recorded step may do more than compute its result."""
    if not is_operator(step.op):
        return not step.blocks
    schema = compat.schema(step.op)
    return schema.is_mutable or not schema.returns or packet_of(step.op) in safety.RULES


def _entry(recording: Recording, pattern: Pattern) -> tuple[FunctionType, list[list[object]]]:
    """The recording as a function that returns ``None`` unless it is being traced."""
    block, shapes = pattern.generalise(recording)
    block = pruned(block, keep=_matters)
    for step in block.all_steps():
        if not is_operator(step.op) and not step.blocks:
            torch.compiler.allow_in_graph(step.op)  # type: ignore[no-untyped-call]
    preamble = ["if not torch.compiler.is_dynamo_compiling(): return None"]
    known: set[str] = set()
    for i, shape in enumerate(shapes):
        for axis, size in enumerate(shape):
            if isinstance(size, Symbol):  # Comparing two sizes tells Dynamo that they are one.
                length = f"a{i}.shape[{axis}]"
                preamble.append(
                    f"if {length} != {size}: return None" if size in known else f"{size} = {length}"
                )
                known.add(size)
    traceable: dict[Function, Function] = {
        primitives.while_loop: control.repeat if recording.graph.tracked else control.while_loop,
        primitives.scan: control.scan,
        primitives.cond: control.cond,
    }
    printer = Printer(types=False, replacements=traceable).write(block, preamble)
    entry = printer.function()
    # Dynamo keeps a history of sizes by the name of a function.
    code = entry.__code__.replace(co_name=f"recording_{next(_serials)}")
    return FunctionType(code, printer.scope.values), shapes
