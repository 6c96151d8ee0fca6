"""Connects a compiled graph to the recordings that it serves."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch

from xpcompile._numbers.variation import LARGE, Position
from xpcompile._torch.frontends.record.recording import Recording
from xpcompile._torch.ir import expressions as ex
from xpcompile._torch.ir.guards import Guard
from xpcompile._torch.ir.printer import SIZE_FUNCTIONS, Printer
from xpcompile._torch.runtime.plan import Plan
from xpcompile._torch.runtime.program import Program, for_numpy

if TYPE_CHECKING:
    from xpcompile._torch.frontends.record.general.feeds import Generality

REFUSED = "its graph does not accept the sizes that it was compiled for"
OPERATOR_PINS = "one of its operators needs the very value of a size or number that changes"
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


def outline(recording: Recording) -> Hashable:
    """Equal for recordings that one graph may serve."""
    text = Printer(types=False).write(recording.graph.block).text()
    layouts, settings = recording.layouts, recording.guards.settings
    if recording.general is None:
        return text, tuple(layouts), settings
    loose = [
        layout.loosened(*([type(x) is str for x in part] for part in extent))
        for layout, extent in zip(layouts, recording.general.extents, strict=True)
    ]
    return text, tuple(loose), settings, any(math.prod(x.spec.shape) >= LARGE for x in layouts)


def open_axes(recording: Recording) -> tuple[tuple[int, int], ...]:
    """The sizes that a graph should leave open, as the index of an input and an axis."""
    extents = recording.general.extents if recording.general else ()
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

    def fits(self, recording: Recording) -> bool:
        """For a recording with the `outline` that the graph was compiled for."""
        if (general := recording.general) is None:
            return True
        samples = general.script.samples
        tests = [*self.conditions, *(f"{x} == {name}" for name, x in self.sizes.items())]
        try:
            return all(eval(_spelled(x, general), dict(_SCOPE), samples) for x in tests)
        except (ArithmeticError, LookupError, NameError):
            return False

    def fixed(self, recording: Recording) -> frozenset[Position]:
        """What was left open, but some operator has needed the value of."""
        if (general := recording.general) is None:
            return frozenset()
        found = (_EQUATION.fullmatch(_spelled(x, general)) for x in self.conditions)
        return frozenset().union(*(general.origins.get(x[1], ()) for x in found if x))

    def plan(
        self, recording: Recording, program: Program, admits: Callable[[int], bool] | None = None
    ) -> Plan:
        """A graph for any size serves only the values of `size_class` that `admits` accepts."""
        general, texts = recording.general, list[str]()

        def given(text: str) -> ex.Expression:
            assert general is not None
            texts.append(_spelled(text, general))
            return ex.item(_GIVEN, len(texts) - 1)

        def source(position: int) -> ex.Expression:
            own = recording.inputs[position]
            return given(general.made[own.form]) if general and own.form in general.made else own

        fed = tuple(given(x) if isinstance(x, str) else source(x) for x in self.fed)
        outputs = tuple(y if isinstance(y, int) else source(y[0]) for y in self.results)
        order = None if outputs == tuple(range(len(outputs))) else outputs
        program = for_numpy(program) if recording.guards.loads else program
        parts = program, fed, order, recording.result, recording.host_calls
        if general is None:
            return Plan(recording.guards, *parts)
        guards = [Guard("", (), name, given(name)) for name in _numbers_in(recording, general)]
        if admits is not None:
            bulk = given(f"size_class(max({', '.join([str(_SMALL), '0', *self.bulks])}))")
            guards.append(Guard("the class of sizes", (ex.call(admits, bulk),)))
        conditions = [_spelled(x, general) for x in self.conditions]
        known = {name: _spelled(text, general) for name, text in self.sizes.items()}
        script = general.script.program(known, conditions)
        numbers = script.function(texts, _SCOPE)
        if general.is_discrete:
            numbers = functools.lru_cache(_REMEMBERED)(numbers)
        holds = ex.operation("{} is not None", _GIVEN)
        run = Guard("a size or number", (holds,), _GIVEN.form, ex.call(numbers, *general.arguments))
        return Plan(recording.guards, *parts, (run, *guards), "\n".join(script.source(texts)))


def _numbers_in(recording: Recording, general: Generality) -> Iterator[str]:
    """The numbers of the script that the result and the host calls need."""
    templates = recording.result, *(call.template for call in recording.host_calls)
    names = dict.fromkeys(name for template in templates for name in template.variables)
    return (name for name in names if name in general.script.samples)


def _spelled(text: str, general: Generality) -> str:
    """One of Dynamo's expressions, in the names of the script."""

    def extent(found: re.Match[str]) -> str:
        index, kind, axis = found.groups()
        if kind == "storage_offset":  # Kernels start from the address of the first element.
            return "0"
        return str(general.extents[int(index)][kind == "stride"][int(axis)])

    return _EXTENT.sub(extent, text)
