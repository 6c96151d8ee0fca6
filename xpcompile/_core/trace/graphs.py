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

from xpcompile._core.backend import backend, control
from xpcompile._core.backend.compilation import Compilation, DryRun, Output
from xpcompile._core.backend.options import TorchOptions
from xpcompile._core.function import context
from xpcompile._core.function.job import Job
from xpcompile._core.function.stats import Summary
from xpcompile._core.ir import primitives
from xpcompile._core.ir.blocks import Block, Node, Spec, pruned, values_in
from xpcompile._core.ir.graph import Graph
from xpcompile._core.ir.operators import is_operator, packet_of
from xpcompile._core.ir.printer import Printer
from xpcompile._core.passes import safety
from xpcompile._core.runtime import shortcuts
from xpcompile._core.runtime.link import Plan
from xpcompile._core.runtime.program import Program, without_autocast
from xpcompile._core.runtime.surroundings import Layout, autocast_off
from xpcompile._core.trace.fitting import REFUSED, Fitting, dynamic_axes
from xpcompile._core.trace.route import Confirmed
from xpcompile._core.trace.trace import Trace
from xpcompile._core.util import compat
from xpcompile._core.util.aliases import Function
from xpcompile._core.util.errors import Failure
from xpcompile._ext.dynamic.tensors import ops

Account = Callable[[], AbstractContextManager[None]]
Build = Callable[[Graph, str | Function, Mapping[str, Any]], Program]

_serials = itertools.count()


class CompiledGraph:
    """A compiled graph, in which the sizes at `axes` are symbolic. Raises an `Failure`."""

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
            raise Failure(REFUSED)
        positions = {id(example): i for i, example in enumerate(examples)}
        pairs = zip(lowered.params, dry_run.inputs, strict=False)
        self.fitting = Fitting(
            [spelled(param.spec) if type(x) is int else positions[id(x)] for param, x in pairs],
            [y.position if type(y) is Output else (positions[id(y)],) for y in results],
            conditions,
            {name: spelled(size) for name, size in dry_run.sizes.items()},
            sorted(set(map(spelled, _bulks(lowered)))),
        )

    def plan(self, trace: Trace) -> Plan:
        """For a recording that fits."""
        if shortcuts.is_on("frames"):  # The recording's guards imply Dynamo's.
            return self.fitting.plan(trace, without_autocast(self.compilation.program))
        fed, results = range(len(trace.inputs)), range(len(trace.graph.block.results))
        fitting = self.fitting._replace(fed=fed, results=results)
        return fitting.plan(trace, without_autocast(self._through_torch))

    def _through_torch(self, *inputs: object) -> Sequence[torch.Tensor]:
        results: Sequence[torch.Tensor] | None = self.compilation.run(*inputs)
        if results is None:
            raise primitives.GuardFailure(context.Replay())
        return results


class Graphs:
    """The graphs that have been compiled in this process for one function's recordings."""

    def __init__(self, job: Job, options: TorchOptions) -> None:
        self.job, self.options = job, options
        self._by_structure: dict[Hashable, list[CompiledGraph]] = {}

    def find(self, confirmed: Confirmed, why_recorded: Failure | None) -> CompiledGraph:
        """Compiles a graph if none fits. Raises an `Failure`."""
        trace, stats = confirmed.trace, self.job.stats
        family = self._by_structure.setdefault(confirmed.structure, [])
        for graph in family:
            if graph.fitting.fits(trace):
                return graph
        stats.require_room()
        account = functools.partial(stats.compiling, confirmed.arguments, confirmed.novelty)
        parts = trace.graph, trace.layouts, dynamic_axes(trace)
        graph = CompiledGraph(*parts, self.options, account)
        if not graph.fitting.fits(trace):
            raise Failure(REFUSED)
        family.append(graph)
        names = list(dict.fromkeys(x.name for x in trace.host_calls))
        text = f"{graph.compilation.text}\n\n{graph.plan(trace)}".lstrip()
        guarded, operations = list(trace.labels), graph.compilation.operations
        if reads := len(trace.path):
            guarded.append(f"{reads} {'value' if reads == 1 else 'values'} read from the data")
        if why_recorded and trace.is_rewritten and any(x.blocks for x in trace.graph.block.nodes):
            why_recorded = Failure(why_recorded.cause, "", why_recorded.stack)  # It can stay so.
        stats.graph = Summary("recording", operations, guarded, names, text, why_recorded)
        return graph


def _bulks(block: Block) -> list[object]:
    made = [x for node in block.all_nodes() for x in values_in(node.result) if x.base is x]
    return [math.prod(x.spec.shape) for x in (*block.params, *made) if isinstance(x.spec, Spec)]


def _matters(node: Node) -> bool:
    """Whether a recorded step may do more than compute its result."""
    if not is_operator(node.op):
        return not node.blocks
    schema = compat.schema(node.op)
    return schema.is_mutable or not schema.returns or packet_of(node.op) in safety.RULES


def _entry(graph: Graph) -> FunctionType:
    """The recording as a function that returns ``None`` unless it is being traced."""
    block = pruned(_hiding_out(graph.block), keep=_matters)
    for node in block.all_nodes():
        if not (is_operator(node.op) or node.blocks or node.op in (ops.length, *ops.ON_SIZES)):
            torch.compiler.allow_in_graph(node.op)
    preamble = ["if not torch.compiler.is_dynamo_compiling(): return None"]
    # Dynamo can give two of the values that a nested `torch.while_loop` captures the same name.
    inner = (x for node in block.nodes for each in node.blocks for x in each.all_nodes())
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

    def hidden(node: Node) -> Node:
        if "out" not in node.kwargs:
            return node.map_blocks(_hiding_out)
        operands = str(node.op), (), node.args, node.kwargs
        return replace(node, op=primitives.operate, args=operands, kwargs={})

    return replace(block, nodes=list(map(hidden, block.nodes)))
