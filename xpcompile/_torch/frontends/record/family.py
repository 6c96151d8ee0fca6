"""Has ``torch.compile`` make one graph for the recordings that differ only in numbers.

Library code cannot be traced with symbolic sizes: it hashes them and hands them to NumPy. So each
size is recorded, and the numbers that differ between recordings become inputs of the graph. What
is compiled is the Python function that the printer writes of a recording.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from types import FunctionType

import torch

from xpcompile._core import context
from xpcompile._core.aliases import Function
from xpcompile._core.containers import transform
from xpcompile._torch import compat
from xpcompile._torch.executors import control
from xpcompile._torch.executors.compilation import Compilation, DryRun, Output
from xpcompile._torch.executors.options import TorchOptions
from xpcompile._torch.frontends.record.recording import Recording
from xpcompile._torch.ir import primitives
from xpcompile._torch.ir.blocks import Block, Spec, Step, Value, pruned, values_in
from xpcompile._torch.ir.expressions import Constant
from xpcompile._torch.ir.operators import is_operator, packet_of
from xpcompile._torch.ir.printer import Printer, Symbol
from xpcompile._torch.passes import safety
from xpcompile._torch.passes.scalars import takes_tensor
from xpcompile._torch.runtime import shortcuts
from xpcompile._torch.runtime.plan import Plan
from xpcompile._torch.runtime.program import without_autocast
from xpcompile._torch.runtime.surroundings import autocast_off

Number = int | float
Account = Callable[[], AbstractContextManager[None]]
#: Inductor decides from the first size whether to use threads, so small and large stay apart.
_LARGE = 1 << 15
_serials = itertools.count()


def _map_numbers(block: Block, fn: Callable[[Number], object]) -> Block:
    """The block with `fn` applied to each number that could be an input."""

    def integer(leaf: object) -> object:
        if isinstance(leaf, Block):
            return _map_numbers(leaf, fn)
        return fn(leaf) if type(leaf) is int else leaf

    def mapped(step: Step) -> Step:
        dtypes = [x.spec.dtype for x in values_in(step.args) if x.spec] or [torch.float64]
        args, floats = list(step.args), []
        for i, x in enumerate(step.args):
            is_input = type(x) is float and takes_tensor(step.op, i, dtypes)
            args[i] = fn(x) if is_input else transform(integer, x)
            if is_input and type(args[i]) is Value:
                floats.append(i)
        kwargs = transform(integer, step.kwargs)
        # Dynamo refuses some layouts of an `out` that it can see.
        if floats or "out" in kwargs:
            operands = str(step.op), tuple(floats), tuple(args), kwargs
            return replace(step, op=primitives.operate, args=operands, kwargs={})
        return replace(step, args=tuple(args), kwargs=kwargs)

    return replace(block, steps=list(map(mapped, block.steps)))


def outline(recording: Recording) -> tuple[Hashable, list[Number]]:
    """A recording as its structure and its numbers."""
    numbers: list[Number] = [int(n) for layout in recording.layouts for n in layout.spec.shape]

    def take(number: Number) -> Number:
        numbers.append(number)
        return type(number)(2)

    layouts = []
    for layout in recording.layouts:
        shape, order = tuple(2 for _ in layout.spec.shape), _order(layout.spec)
        layouts.append(layout._replace(spec=layout.spec._replace(shape=shape, strides=order)))
    text = Printer(types=False).write(_map_numbers(recording.graph.block, take)).text()
    is_large = any(math.prod(layout.spec.shape) >= _LARGE for layout in recording.layouts)
    return (text, tuple(layouts), is_large, recording.guards.settings), numbers


def _order(spec: Spec) -> tuple[int, ...]:
    """Nothing for a contiguous tensor, else its axes from the shortest stride to the longest."""
    axes = range(len(spec.shape))
    contiguous = tuple(math.prod(spec.shape[i + 1 :]) for i in axes)
    return () if spec.strides == contiguous else tuple(sorted(axes, key=spec.strides.__getitem__))


@dataclass(frozen=True)
class Pattern:
    """Which numbers of a recording are inputs of a graph."""

    numbers: Sequence[Number]
    #: For each number that is an input, the index of the first number that always equals it.
    inputs: dict[int, int]

    @classmethod
    def covering(cls, samples: Sequence[Sequence[Number]]) -> "Pattern":
        """For the last of some lists of numbers, with inputs wherever they have differed."""
        firsts: dict[Hashable, int] = {}
        inputs = {}
        for i, number in enumerate(samples[-1]):
            history = tuple(repr(sample[i]) for sample in samples)
            # A size of 0 or 1 changes how an operator behaves, so it is never symbolic.
            if len(set(history)) > 1 and (type(number) is float or abs(number) > 1):
                inputs[i] = firsts.setdefault(history, i)
        return cls(samples[-1], inputs)

    def firsts(self, kind: type) -> list[int]:
        return [i for i, j in self.inputs.items() if i == j and type(self.numbers[i]) is kind]

    def fits(self, numbers: Sequence[Number]) -> bool:
        for i, (own, number) in enumerate(zip(self.numbers, numbers, strict=True)):
            if repr(number) != repr(numbers[self.inputs[i]] if i in self.inputs else own):
                return False
            if i in self.inputs and type(own) is int and not (abs(number) > 1 and own * number > 0):
                return False
        return True

    def leading_inputs(self, numbers: Sequence[Number]) -> list[torch.Tensor]:
        """An empty tensor as long as each size, and then one that holds each float."""
        sizes = [torch.empty(int(abs(numbers[i])), 0, device="cpu") for i in self.firsts(int)]
        floats = [numbers[i] for i in self.firsts(float)]
        return [*sizes, *(torch.tensor(x, dtype=torch.float64, device="cpu") for x in floats)]

    def generalise(self, recording: Recording) -> tuple[Block, list[list[object]]]:
        """A block that takes the leading inputs too, and the shapes of all its parameters."""
        sizes = {i: Symbol(f"n{k}") for k, i in enumerate(self.firsts(int))}
        floats = {i: Value() for i in self.firsts(float)}
        numbers: list[object] = list(self.numbers)
        for i, first in self.inputs.items():
            sign = "" if self.numbers[i] > 0 else "-"
            numbers[i] = floats[first] if first in floats else Symbol(f"{sign}{sizes[first]}")
        each = iter(numbers)
        shapes: list[list[object]] = [[size, 0] for size in sizes.values()]
        shapes += [[] for _ in floats]
        shapes += [[next(each) for _ in layout.spec.shape] for layout in recording.layouts]
        block = _map_numbers(recording.graph.block, lambda _: next(each))
        block.params = [*(Value() for _ in sizes), *floats.values(), *block.params]
        return block, shapes


class RecordedGraph:
    """A compiled graph, for the recordings whose numbers fit `pattern`. Raises an `Obstacle`."""

    def __init__(
        self, recording: Recording, pattern: Pattern, options: TorchOptions, account: Account
    ) -> None:
        self.pattern = pattern
        entry, shapes = _entry(recording, pattern)
        self.compilation = Compilation(entry, options, account)
        examples = pattern.leading_inputs(pattern.numbers)
        examples += [layout.example() for layout in recording.layouts]
        for example, shape in zip(examples, shapes, strict=True):
            for axis, size in enumerate(shape):
                if isinstance(size, Symbol):
                    compat.maybe_mark_dynamic(example, axis)
        with autocast_off():
            self.compilation.compile(DryRun(stops=False), *examples)

    def plan(self, recording: Recording, numbers: Sequence[Number]) -> Plan | None:
        """``None`` if the graph does not fit the recording. Dynamo's guards have the last word."""
        if not self.pattern.fits(numbers):
            return None
        leading, dry_run = self.pattern.leading_inputs(numbers), DryRun(stops=False)
        examples = [*leading, *(layout.example() for layout in recording.layouts)]
        with autocast_off(), context.changed(link=dry_run):
            results = self.compilation.run(*examples)
        if results is None:
            return None
        inputs = (*map(Constant, leading), *recording.inputs)
        given = {id(example): x for example, x in zip(examples, inputs, strict=True)}
        guards, result, calls = recording.guards, recording.result, recording.host_calls

        def direct() -> Plan:
            """The recording's guards imply Dynamo's, and the dry run has shown what goes where."""
            fed = tuple(Constant(x) if type(x) is int else given[id(x)] for x in dry_run.inputs)
            outputs = tuple(y.position if type(y) is Output else given[id(y)] for y in results)
            order = None if outputs == tuple(range(len(outputs))) else outputs
            program = without_autocast(self.compilation.program)
            return Plan(guards, program, fed, order, result, calls)

        program = without_autocast(self._through_torch)
        indirect = Plan(guards, program, inputs, None, result, calls)
        return shortcuts.attempt("frames", direct) or indirect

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
        primitives.while_loop: control.repeat if recording.graph.tracked else control.while_loop,
        primitives.scan: control.scan,
        primitives.cond: control.cond,
    }
    printer = Printer(types=False, replacements=traceable).write(block, preamble)
    entry = printer.function()
    # Dynamo keeps a history of sizes by the name of a function.
    code = entry.__code__.replace(co_name=f"recording_{next(_serials)}")
    return FunctionType(code, printer.scope.values), shapes
