"""Connects a compiled graph to the recordings that it serves."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch

from xpcompile._core.dispatch.variation import LARGE, Position
from xpcompile._core.ir import expressions as ex
from xpcompile._core.ir.guards import Guard
from xpcompile._core.ir.printer import SIZE_FUNCTIONS, Printer
from xpcompile._core.runtime.link import Plan
from xpcompile._core.runtime.program import Program, for_numpy
from xpcompile._core.trace.trace import Trace

if TYPE_CHECKING:
    from xpcompile._ext.dynamic.tensors.inputs import DynamicInputs

REFUSED = "its graph does not accept the sizes that it was compiled for"
OPERATOR_SPECIALIZES = "one of its operators needs the very value of a size or number that changes"
#: What the script's results are kept for, if they depend on sizes and integers alone.
_REMEMBERED = 4096
#: Graphs for any size are judged together up to this many elements.
_SMALL = 4096
_EXTENT = re.compile(r"L\['a(\d+)'\]\.(size|stride|storage_offset)\(\)(?:\[(\d+)\])?")
_EQUATION = re.compile(r"(?:torch.sym_float\()?(\w+)\)? == [\d.]+")
_GIVEN = ex.Variable("given")


def size_class(elements: int) -> int:
    """Within a class, the number of elements varies by a factor of 4 at most."""
    return int(elements).bit_length() // 2


_SCOPE = {"math": math, "torch": torch, "size_class": size_class, **SIZE_FUNCTIONS}


def outline(trace: Trace) -> Hashable:
    """Equal for recordings that one graph may serve."""
    text = Printer(types=False).write(trace.graph.block).text()
    layouts, settings = trace.layouts, trace.prologue.settings
    if trace.dynamic is None:
        return text, tuple(layouts), settings
    loose = [
        layout.loosened(*([type(x) is str for x in part] for part in extent))
        for layout, extent in zip(layouts, trace.dynamic.extents, strict=True)
    ]
    return text, tuple(loose), settings, any(math.prod(x.spec.shape) >= LARGE for x in layouts)


def dynamic_axes(trace: Trace) -> tuple[tuple[int, int], ...]:
    """The sizes that a graph should leave open, as the index of an input and an axis."""
    extents = trace.dynamic.extents if trace.dynamic else ()
    return tuple(
        (i, axis)
        for i, (sizes, _) in enumerate(extents)
        for axis, size in enumerate(sizes)
        if type(size) is str
    )


class Fitting(NamedTuple):
    """What a compile has found out. Its texts are over the inputs: ``L['a0'].size()[1] - 1``."""

    #: For each input of the program, its position among the recording's, or the text of a size.
    fed: Sequence[int | str]
    #: For each result of the recording, ``(position,)`` if it is an input, else its position.
    results: Sequence[tuple[int] | int]
    #: What Dynamo's guards ask of the sizes.
    conditions: Sequence[str] = ()
    #: By its name in the script, each size that Python has asked for.
    sizes: Mapping[str, str] = {}
    #: The numbers of elements of the graph's tensors.
    bulks: Sequence[str] = ()

    def fits(self, trace: Trace) -> bool:
        """For a recording with the `outline` that the graph was compiled for."""
        if (general := trace.dynamic) is None:
            return True
        samples = general.prologue.samples
        tests = [*self.conditions, *(f"{x} == {name}" for name, x in self.sizes.items())]
        try:
            return all(eval(_spelled(x, general), dict(_SCOPE), samples) for x in tests)
        except (ArithmeticError, LookupError, NameError):
            return False

    def fixed(self, trace: Trace) -> frozenset[Position]:
        """What was left open, but some operator has needed the value of."""
        if (general := trace.dynamic) is None:
            return frozenset()
        found = (_EQUATION.fullmatch(_spelled(x, general)) for x in self.conditions)
        return frozenset().union(*(general.origins.get(x[1], ()) for x in found if x))

    def plan(
        self, trace: Trace, program: Program, admits: Callable[[int], bool] | None = None
    ) -> Plan:
        """A graph for any size serves only the values of `size_class` that `admits` accepts."""
        general, texts = trace.dynamic, list[str]()

        def given(text: str) -> ex.Expression:
            assert general is not None
            texts.append(_spelled(text, general))
            return ex.item(_GIVEN, len(texts) - 1)

        def source(position: int) -> ex.Expression:
            own = trace.inputs[position]
            return given(general.made[own.form]) if general and own.form in general.made else own

        fed = tuple(given(x) if isinstance(x, str) else source(x) for x in self.fed)
        outputs = tuple(y if isinstance(y, int) else source(y[0]) for y in self.results)
        order = None if outputs == tuple(range(len(outputs))) else outputs
        program = for_numpy(program) if trace.prologue.loads else program
        parts = program, fed, order, trace.epilogue, trace.host_calls
        if general is None:
            return Plan(trace.prologue, *parts)
        guards = [Guard("", (), name, given(name)) for name in _numbers_in(trace, general)]
        if admits is not None:
            bulk = given(f"size_class(max({', '.join([str(_SMALL), '0', *self.bulks])}))")
            guards.append(Guard("the class of sizes", (ex.call(admits, bulk),)))
        conditions = [_spelled(x, general) for x in self.conditions]
        known = {name: _spelled(text, general) for name, text in self.sizes.items()}
        prologue = general.prologue.program(known, conditions)
        numbers = prologue.function(texts, _SCOPE)
        if general.is_discrete:
            numbers = functools.lru_cache(_REMEMBERED)(numbers)
        holds = ex.operation("{} is not None", _GIVEN)
        run = Guard("a size or number", (holds,), _GIVEN.form, ex.call(numbers, *general.arguments))
        return Plan(trace.prologue, *parts, (run, *guards), "\n".join(prologue.source(texts)))


def _numbers_in(trace: Trace, general: DynamicInputs) -> Iterator[str]:
    """The numbers of the script that the result and the host calls need."""
    templates = trace.epilogue, *(call.template for call in trace.host_calls)
    names = dict.fromkeys(name for template in templates for name in template.variables)
    return (name for name in names if name in general.prologue.samples)


def _spelled(text: str, general: DynamicInputs) -> str:
    """One of Dynamo's expressions, in the names of the script."""

    def extent(found: re.Match[str]) -> str:
        index, kind, axis = found.groups()
        if kind == "storage_offset":  # Kernels start from the address of the first element.
            return "0"
        return str(general.extents[int(index)][kind == "stride"][int(axis)])

    return _EXTENT.sub(extent, text)
