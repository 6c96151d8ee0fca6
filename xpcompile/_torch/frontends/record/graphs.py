"""Has ``torch.compile`` make a graph of a recording, which the printer writes as Python."""

import functools
import itertools
import math
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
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
from xpcompile._torch.executors import backend, control
from xpcompile._torch.executors.compilation import Compilation, DryRun, Output
from xpcompile._torch.executors.options import TorchOptions
from xpcompile._torch.frontends.record.fitting import REFUSED, Fitting, open_axes
from xpcompile._torch.frontends.record.general import steps
from xpcompile._torch.frontends.record.recording import Recording
from xpcompile._torch.frontends.record.route import Confirmed
from xpcompile._torch.ir import primitives
from xpcompile._torch.ir.blocks import Block, Spec, Step, pruned, values_in
from xpcompile._torch.ir.graph import Graph
from xpcompile._torch.ir.operators import is_operator, packet_of
from xpcompile._torch.ir.printer import Printer
from xpcompile._torch.passes import safety
from xpcompile._torch.runtime import shortcuts
from xpcompile._torch.runtime.plan import Plan
from xpcompile._torch.runtime.program import Program, without_autocast
from xpcompile._torch.runtime.surroundings import Layout, autocast_off

Account = Callable[[], AbstractContextManager[None]]
Build = Callable[[Graph, str | Function, Mapping[str, Any]], Program]

_serials = itertools.count()


class RecordedGraph:
    """A compiled graph, in which the sizes at `axes` are symbolic. Raises an `Obstacle`."""

    def __init__(
        self,
        graph: Graph,
        layouts: Sequence[Layout],
        axes: Sequence[tuple[int, int]],
        options: TorchOptions,
        account: Account,
        build: Build = backend.build,
    ) -> None:
        # Dynamo calls no backend for a function without operations.
        lowered, conditions, sources = Block(), list[str](), dict[str, str]()

        def build_and_note(graph: Graph, *arguments: Any) -> Program:
            nonlocal lowered, conditions, sources
            lowered, program = graph.block, build(graph, *arguments)
            if axes:
                conditions, sources = compat.size_conditions(compat.detect_fake_mode())
            return program

        def spelled(size: object) -> str:
            return re.sub(r"\w+", lambda found: sources.get(found[0], found[0]), str(size))

        options = options._replace(dynamic=False)  # `axes` say what is symbolic.
        self.compilation = Compilation(_entry(graph), options, account, build=build_and_note)
        examples, dry_run = [layout.example() for layout in layouts], DryRun(stops=False)
        for i, axis in axes:
            compat.maybe_mark_dynamic(examples[i], axis)
        with autocast_off():
            results = self.compilation.compile(dry_run, *examples)
        if results is None:
            raise Obstacle(REFUSED)
        positions = {id(example): i for i, example in enumerate(examples)}
        pairs = zip(lowered.params, dry_run.inputs, strict=False)
        self.fitting = Fitting(
            [spelled(param.spec) if type(x) is int else positions[id(x)] for param, x in pairs],
            [y.position if type(y) is Output else (positions[id(y)],) for y in results],
            conditions,
            {name: spelled(size) for name, size in dry_run.sizes.items()},
            sorted(set(map(spelled, _bulks(lowered)))),
        )

    def plan(self, recording: Recording) -> Plan:
        """For a recording that fits."""
        if shortcuts.is_on("frames"):  # The recording's guards imply Dynamo's.
            return self.fitting.plan(recording, without_autocast(self.compilation.program))
        fed, results = range(len(recording.inputs)), range(len(recording.graph.block.results))
        fitting = self.fitting._replace(fed=fed, results=results)
        return fitting.plan(recording, without_autocast(self._through_torch))

    def _through_torch(self, *inputs: object) -> Sequence[torch.Tensor]:
        results: Sequence[torch.Tensor] | None = self.compilation.run(*inputs)
        if results is None:
            raise primitives.Unmet(context.Replay())
        return results


class Graphs:
    """The graphs that have been compiled in this process for one function's recordings."""

    def __init__(self, job: Job, options: TorchOptions) -> None:
        self.job, self.options = job, options
        self._by_structure: dict[Hashable, list[RecordedGraph]] = {}

    def find(self, confirmed: Confirmed, why_recorded: Obstacle | None) -> RecordedGraph:
        """Compiles a graph if none fits. Raises an `Obstacle`."""
        recording, ledger = confirmed.recording, self.job.ledger
        family = self._by_structure.setdefault(confirmed.structure, [])
        for graph in family:
            if graph.fitting.fits(recording):
                return graph
        ledger.require_room()
        account = functools.partial(ledger.compiling, confirmed.arguments, confirmed.novelty)
        parts = recording.graph, recording.layouts, open_axes(recording)
        graph = RecordedGraph(*parts, self.options, account)
        if not graph.fitting.fits(recording):
            raise Obstacle(REFUSED)
        family.append(graph)
        names = list(dict.fromkeys(x.name for x in recording.host_calls))
        text = f"{graph.compilation.text}\n\n{graph.plan(recording)}".lstrip()
        guarded, operations = list(recording.labels), graph.compilation.operations
        if reads := len(recording.path):
            guarded.append(f"{reads} {'value' if reads == 1 else 'values'} read from the data")
        if (
            why_recorded
            and recording.is_rewritten
            and any(x.blocks for x in recording.graph.block.steps)
        ):
            why_recorded = Obstacle(why_recorded.cause, "", why_recorded.stack)  # It can stay so.
        ledger.graph = Summary("recording", operations, guarded, names, text, why_recorded)
        return graph


def _bulks(block: Block) -> list[object]:
    made = [x for step in block.all_steps() for x in values_in(step.result) if x.base is x]
    return [math.prod(x.spec.shape) for x in (*block.params, *made) if isinstance(x.spec, Spec)]


def _matters(step: Step) -> bool:
    """Whether a recorded step may do more than compute its result."""
    if not is_operator(step.op):
        return not step.blocks
    schema = compat.schema(step.op)
    return schema.is_mutable or not schema.returns or packet_of(step.op) in safety.RULES


def _entry(graph: Graph) -> FunctionType:
    """The recording as a function that returns ``None`` unless it is being traced."""
    block = pruned(_hiding_out(graph.block), keep=_matters)
    for step in block.all_steps():
        if not (is_operator(step.op) or step.blocks or step.op in (steps.length, *steps.ON_SIZES)):
            torch.compiler.allow_in_graph(step.op)
    preamble = ["if not torch.compiler.is_dynamo_compiling(): return None"]
    # Dynamo can give two of the values that a nested `torch.while_loop` captures the same name.
    inner = (x for step in block.steps for each in step.blocks for x in each.all_steps())
    is_simple = not (graph.tracked or any(x.op is primitives.while_loop for x in inner))
    traceable: dict[Function, Function] = {
        primitives.while_loop: control.while_loop if is_simple else control.repeat,
        primitives.scan: control.scan,
        primitives.cond: control.cond,
    }
    printer = Printer(types=False, replacements=traceable).write(block, preamble)
    entry = printer.function()
    # Dynamo keeps a history of sizes by the name of a function. In torch 2.11, it puts one
    # whose file does not exist in a wrapper, and all of those share one limit on recompiles.
    code = entry.__code__.replace(co_name=f"recording_{next(_serials)}", co_filename=__file__)
    return FunctionType(code, printer.scope.values)


def _hiding_out(block: Block) -> Block:
    """Dynamo refuses some layouts of an ``out`` that it can see."""

    def hidden(step: Step) -> Step:
        if "out" not in step.kwargs:
            return step.map_blocks(_hiding_out)
        operands = str(step.op), (), step.args, step.kwargs
        return replace(step, op=primitives.operate, args=operands, kwargs={})

    return replace(block, steps=list(map(hidden, block.steps)))
