"""Has ``torch.compile`` compile the graph of a trace, which the printer writes as Python."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from types import FunctionType
from typing import Any

import torch

from xpcompile._core.backend import control
from xpcompile._core.backend.compilation import Compilation, DryRun, Output
from xpcompile._core.backend.options import TorchOptions
from xpcompile._core.cache.stored import Account
from xpcompile._core.ir import expressions as ex
from xpcompile._core.ir import primitives, torch_ops
from xpcompile._core.ir.blocks import Block, Graph, Node, pruned
from xpcompile._core.ir.expressions import Expression
from xpcompile._core.ir.operators import is_operator, packet_of
from xpcompile._core.ir.printer import Printer
from xpcompile._core.ir.prologue import Program
from xpcompile._core.ir.specs import Spec
from xpcompile._core.passes import safety
from xpcompile._core.runtime.program import without_autocast
from xpcompile._core.runtime.surroundings import Layout, autocast_off
from xpcompile._core.trace.fitting import REFUSED, Fitting
from xpcompile._core.util import compat
from xpcompile._core.util.aliases import Function
from xpcompile._core.util.clones import clone_function
from xpcompile._core.util.errors import Failure

#: Hands a lowered graph to a backend, with its options, and returns the program.
Build = Callable[[Graph, str | Function, Mapping[str, Any]], Program]

_serials = itertools.count()
#: With these in the place of their names, an expression needs no torch.
_FUNCTIONS: dict[Expression, Expression] = {
    ex.parse(name): ex.Constant(fn) for name, fn in compat.SIZE_FUNCTIONS.items()
}


class CompiledGraph:
    """Compiles a graph when it is created, or raises a `Failure`.

    The sizes at `axes` are symbolic. `program` runs the result, and `fitting` links it with a
    trace.
    """

    def __init__(
        self,
        graph: Graph,
        layouts: Sequence[Layout],
        axes: Sequence[tuple[int, int]],
        options: TorchOptions,
        account: Account,
        build: Build,
    ) -> None:
        # Dynamo calls no backend for a function without operations.
        lowered, conditions, sources = Block(), list[str](), dict[str, str]()

        def build_and_note(graph: Graph, *arguments: Any) -> Program:
            nonlocal lowered, conditions, sources
            lowered, program = graph.block, build(graph, *arguments)
            if axes:
                conditions, sources = compat.size_conditions(compat.detect_fake_mode())
            return program

        def parsed(size: object) -> Expression:
            symbols: dict[Expression, Expression]
            symbols = {ex.Variable(name): ex.parse(text) for name, text in sources.items()}
            return ex.parse(str(size)).substitute(symbols | _FUNCTIONS)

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
        # Dynamo reorders inputs and results, drops unused ones and adds sizes. The dry run shows
        # how.
        self.fitting = Fitting(
            [parsed(param.spec) if type(x) is int else positions[id(x)] for param, x in pairs],
            [y.position if type(y) is Output else (positions[id(y)],) for y in results],
            [ex.parse(text).substitute(_FUNCTIONS) for text in conditions],
            {name: parsed(size) for name, size in dry_run.sizes.items()},
            list(map(parsed, sorted(set(map(str, _elements(lowered)))))),
        )
        self.program = without_autocast(self.compilation.program)


def _elements(block: Block) -> list[object]:
    """Return the number of elements of each tensor that a block gets or allocates."""
    values = (*block.params, *block.allocated())
    return [math.prod(x.spec.shape) for x in values if isinstance(x.spec, Spec)]


def _matters(node: Node) -> bool:
    """Return whether a node may do more than compute its result, and so must not be pruned."""
    if not is_operator(node.op):
        return not node.blocks

    schema = compat.schema(node.op)
    return schema.is_mutable or not schema.returns or packet_of(node.op) in safety.RULES


def _entry(graph: Graph) -> FunctionType:
    """Return the graph as a Python function, which does nothing unless Dynamo is tracing it."""
    block = pruned(_hiding_out(graph.block), _matters)
    for node in block.all_nodes():
        if not (
            is_operator(node.op)
            or node.blocks
            or node.op in (primitives.length, *primitives.ON_SIZES)
        ):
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
    code = entry.__code__.replace(co_name=f"trace_{next(_serials)}", co_filename=__file__)
    return clone_function(entry, code=code)


def _hiding_out(block: Block) -> Block:
    """Hide each ``out`` argument from Dynamo, which refuses some of their layouts."""

    def hidden(node: Node) -> Node:
        if "out" not in node.kwargs:
            return node.map_blocks(_hiding_out)
        operands = str(node.op), (), node.args, node.kwargs
        return replace(node, op=torch_ops.operate, args=operands, kwargs={})

    return replace(block, nodes=list(map(hidden, block.nodes)))
