"""Has ``torch.compile`` make one graph for the recordings that differ only in numbers.

What is compiled is the Python function that the printer writes of a recording.
"""

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from types import FunctionType
from typing import Any

import torch

from xpcompile._core import context
from xpcompile._core.aliases import Function
from xpcompile._core.errors import Obstacle
from xpcompile._core.job import Job
from xpcompile._core.ledger import Summary
from xpcompile._torch import compat
from xpcompile._torch.executors import control
from xpcompile._torch.executors.compilation import Compilation, DryRun, Output, Unreadable
from xpcompile._torch.executors.options import TorchOptions
from xpcompile._torch.frontends.record.patterns import Number, Pattern, Wiring
from xpcompile._torch.frontends.record.recording import Recording
from xpcompile._torch.frontends.record.route import Confirmed
from xpcompile._torch.ir import primitives
from xpcompile._torch.ir.blocks import Step, pruned
from xpcompile._torch.ir.expressions import Constant
from xpcompile._torch.ir.graph import Graph
from xpcompile._torch.ir.operators import is_operator, packet_of
from xpcompile._torch.ir.printer import Printer, Symbol
from xpcompile._torch.passes import safety
from xpcompile._torch.runtime import shortcuts
from xpcompile._torch.runtime.plan import Plan
from xpcompile._torch.runtime.program import without_autocast
from xpcompile._torch.runtime.surroundings import Layout, autocast_off

Account = Callable[[], AbstractContextManager[None]]

_serials = itertools.count()


class RecordedGraph:
    """A compiled graph, for the recordings whose numbers fit `pattern`. Raises an `Obstacle`.

    `more` are further arguments of `Compilation`.
    """

    def __init__(
        self,
        graph: Graph,
        layouts: Sequence[Layout],
        pattern: Pattern,
        options: TorchOptions,
        account: Account,
        **more: Any,
    ) -> None:
        self.pattern = pattern
        entry, shapes = _entry(graph, layouts, pattern)
        options = replace(options, dynamic=False)  # The pattern says what is symbolic.
        self.compilation = Compilation(entry, options, account, **more)
        examples = pattern.leading_inputs(pattern.numbers)
        examples += [layout.example() for layout in layouts]
        for example, shape in zip(examples, shapes, strict=True):
            for axis, size in enumerate(shape):
                if isinstance(size, Symbol):
                    compat.maybe_mark_dynamic(example, axis)
        with autocast_off():
            self.compilation.compile(DryRun(stops=False), *examples)

    def wiring(self, leading: Sequence[torch.Tensor], layouts: Sequence[Layout]) -> Wiring | None:
        """What a dry run shows to go where, or ``None`` if Dynamo's guards refuse the inputs."""
        examples, dry_run = [*leading, *(x.example() for x in layouts)], DryRun(stops=False)
        with autocast_off(), context.changed(link=dry_run):
            results = self.compilation.run(*examples)
        if results is None:
            return None
        positions = {id(example): (i,) for i, example in enumerate(examples)}
        fed = [x if type(x) is int else positions[id(x)] for x in dry_run.inputs]
        return Wiring(fed, [y.position if type(y) is Output else positions[id(y)] for y in results])

    def plan(self, recording: Recording, numbers: Sequence[Number]) -> Plan | None:
        """``None`` if the graph does not fit the recording."""
        if not self.pattern.fits(numbers):
            return None
        leading = self.pattern.leading_inputs(numbers)
        wiring = self.wiring(leading, recording.layouts)
        if wiring is None:
            return None
        if shortcuts.is_on("frames"):  # The recording's guards imply Dynamo's.
            return wiring.plan(recording, leading, without_autocast(self.compilation.program))
        inputs = (*map(Constant, leading), *recording.inputs)
        program = without_autocast(self._through_torch)
        return Plan(recording.guards, program, inputs, None, recording.result, recording.host_calls)

    def _through_torch(self, *inputs: object) -> Sequence[torch.Tensor]:
        results: Sequence[torch.Tensor] | None = self.compilation.run(*inputs)
        if results is None:
            raise primitives.Unmet(context.Replay())
        return results


class Families:
    """The graphs that have been compiled in this process for one function's recordings."""

    def __init__(self, job: Job, options: TorchOptions) -> None:
        self.job, self.options = job, options
        self._by_structure: dict[Hashable, list[RecordedGraph]] = {}

    def plan(self, confirmed: Confirmed, why_recorded: Obstacle | None) -> Plan:
        """Compiles a graph if none fits. Raises an `Obstacle`."""
        recording, numbers, ledger = confirmed.recording, confirmed.numbers, self.job.ledger
        family = self._by_structure.setdefault(confirmed.structure, [])
        for graph in family:
            if (plan := graph.plan(recording, numbers)) is not None:
                return plan
        ledger.require_room()
        account = functools.partial(ledger.compiling, confirmed.arguments, confirmed.novelty)
        compile_for = functools.partial(RecordedGraph, recording.graph, recording.layouts)
        earlier = [] if self.options.dynamic is False else [x.pattern.numbers for x in family]
        pattern = Pattern.covering([*earlier, numbers])
        try:
            graph = compile_for(pattern, self.options, account)
        except Unreadable:  # Some operator may not take a symbolic size.
            if not pattern.inputs:
                raise
            graph = compile_for(Pattern(numbers, {}), self.options, account)
        family.append(graph)
        plan = graph.plan(recording, numbers)
        if plan is None:
            raise Obstacle("its graph does not accept the sizes that it was compiled for")
        names = list(dict.fromkeys(x.name for x in recording.host_calls))
        text = f"{graph.compilation.text}\n\n{plan}".lstrip()
        guarded, operations = list(recording.labels), graph.compilation.operations
        if reads := len(recording.path):
            guarded.append(f"{reads} {'value' if reads == 1 else 'values'} read from the data")
        ledger.graph = Summary("recording", operations, guarded, names, text, why_recorded)
        return plan


def _matters(step: Step) -> bool:
    """Whether a recorded step may do more than compute its result."""
    if not is_operator(step.op):
        return not step.blocks
    schema = compat.schema(step.op)
    return schema.is_mutable or not schema.returns or packet_of(step.op) in safety.RULES


def _entry(
    graph: Graph, layouts: Sequence[Layout], pattern: Pattern
) -> tuple[FunctionType, list[list[object]]]:
    """The recording as a function that returns ``None`` unless it is being traced."""
    block, shapes = pattern.generalise(graph, layouts)
    block = pruned(block, keep=_matters)
    for step in block.all_steps():
        if not is_operator(step.op) and not step.blocks:
            torch.compiler.allow_in_graph(step.op)
    preamble = ["if not torch.compiler.is_dynamo_compiling(): return None"]
    known: set[str] = set()
    for i, shape in enumerate(shapes):
        for axis, size in enumerate(shape):
            if isinstance(size, Symbol):  # Comparing two sizes tells Dynamo that they are one.
                length = f"a{i}.shape[{axis}]"
                check = f"if {length} != {size}: return None"
                preamble.append(check if size in known else f"{size} = {length}")
                known.add(size)
    traceable: dict[Function, Function] = {
        primitives.while_loop: control.repeat if graph.tracked else control.while_loop,
        primitives.scan: control.scan,
        primitives.cond: control.cond,
    }
    printer = Printer(types=False, replacements=traceable).write(block, preamble)
    entry = printer.function()
    # Dynamo keeps a history of sizes by the name of a function. In torch 2.11, it puts one
    # whose file does not exist in a wrapper, and all of those share one limit on recompiles.
    code = entry.__code__.replace(co_name=f"recording_{next(_serials)}", co_filename=__file__)
    return FunctionType(code, printer.scope.values), shapes
