"""Links a compiled graph with the prologue and the epilogue of each trace that it serves."""

import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

from xpcompile._core.ir import expressions as ex
from xpcompile._core.ir.expressions import Expression
from xpcompile._core.ir.guards import Guard
from xpcompile._core.ir.numbers import LARGE, Position
from xpcompile._core.ir.prologue import Program, Prologue, Serve, link, source_of
from xpcompile._core.ir.template import hole
from xpcompile._core.runtime import host, shortcuts
from xpcompile._core.trace.trace import DynamicInputs, Trace

REFUSED = "its graph does not accept the sizes that it was compiled for"

#: Dynamic graphs are validated together up to this many elements.
_SMALL = 4096


def size_class(*elements: int) -> int:
    """Return the class of the largest of some sizes. Within one, they vary by a factor of 4."""
    return int(max(elements)).bit_length() // 2


def structure_of(trace: Trace, text: str) -> Hashable:
    """Return a value that is equal for the traces that one compiled graph may serve.

    `text` is that of its graph, without any size that may be dynamic.
    """
    layouts = trace.layouts
    if trace.dynamic is None:
        return text, tuple(layouts), trace.settings
    loose = [
        layout.loosened(*([isinstance(x, Expression) for x in part] for part in extent))
        for layout, extent in zip(layouts, trace.dynamic.extents, strict=True)
    ]
    is_large = any(math.prod(x.spec.shape) >= LARGE for x in layouts)
    return text, tuple(loose), trace.settings, is_large


def dynamic_axes(trace: Trace) -> tuple[tuple[int, int], ...]:
    """Return the sizes that are dynamic, each as the index of an input and an axis."""
    extents = trace.dynamic.extents if trace.dynamic else ()
    return tuple(
        (i, axis)
        for i, (sizes, _) in enumerate(extents)
        for axis, size in enumerate(sizes)
        if isinstance(size, Expression)
    )


class Fitting(NamedTuple):
    """How a compiled program's inputs, results and sizes correspond to those of its trace.

    Its expressions are Dynamo's, such as ``L['a0'].size()[1] - 1``.
    """

    #: For each input of the program, its position among those of the trace, or else a size.
    inputs: Sequence[int | Expression]
    #: For each result of the trace, ``(position,)`` if it is an input, else its position.
    results: Sequence[tuple[int] | int]
    #: What Dynamo's guards ask of the sizes.
    conditions: Sequence[Expression] = ()
    #: Each size that Python has asked for, by its name in the prologue.
    sizes: Mapping[str, Expression] = {}
    #: The numbers of elements of the graph's tensors.
    elements: Sequence[Expression] = ()

    def fits(self, trace: Trace) -> bool:
        """Return whether the graph holds for the sizes of a trace with the same structure."""
        if trace.dynamic is None:
            return True
        names, samples = _names_in(trace.dynamic), trace.dynamic.prologue.samples
        try:
            tests = (x.substitute(names).evaluate(samples) for x in self.conditions)
            sizes = ((x.substitute(names).evaluate(samples), n) for n, x in self.sizes.items())
            return all(tests) and all(size == samples[name] for size, name in sizes)
        except (ArithmeticError, LookupError, NameError):
            return False

    def specialized(self, trace: Trace) -> frozenset[Position]:
        """Return the dynamic sizes and numbers that the compile has specialized on."""
        if trace.dynamic is None:
            return frozenset()
        names, found = _names_in(trace.dynamic), set[Position]()
        for condition in self.conditions:
            if condition.form == "{0} == {1}" and isinstance(condition.operands[1], ex.Constant):
                size = condition.operands[0]
                size = size.operands[1] if size.operands[:1] == (_AS_FLOAT,) else size
                found.update(trace.dynamic.origins.get(size.substitute(names).form, ()))
        return frozenset(found)

    def link(
        self, trace: Trace, program: Program, admits: Callable[[int], bool] | None = None
    ) -> Serve:
        """Return the function that a warm call runs: prologue, `program` and epilogue.

        A dynamic graph serves only the calls whose `size_class` `admits` accepts. The settings of
        the trace must be the present ones.
        """
        prologue, run, _ = self._parts(trace, program, admits)
        quicker = functools.partial(trace.quicken, prologue)
        return link(shortcuts.attempt("guards", quicker) or prologue, run, trace.epilogue)

    def source(self, trace: Trace, program: Program) -> str:
        """Return the function of `link` as Python, for people to read."""
        prologue, run, numbers = self._parts(trace, program, None)
        lines = source_of(prologue, run, trace.epilogue, ex.Scope({"graph": program}))
        return "\n".join([numbers, "", *lines]).lstrip()

    def _parts(
        self, trace: Trace, program: Program, admits: Callable[[int], bool] | None
    ) -> tuple[Prologue, Expression, str]:
        """Return the whole prologue, the call of the graph, and the source of the arithmetic."""
        notes, dynamic = trace.notes, trace.dynamic
        sizes = {f"size_{i}": x for i, x in enumerate(self.inputs) if isinstance(x, Expression)}
        inputs = [
            notes.inputs[x] if isinstance(x, int) else ex.Variable(f"size_{i}")
            for i, x in enumerate(self.inputs)
        ]
        run = host.linked(notes.host_calls, program, *inputs)
        if list(self.results) != list(range(len(self.results))):
            # The graph returns each tensor once, and no input.
            picked = (hole(y) if isinstance(y, int) else notes.inputs[y[0]] for y in self.results)
            run = ex.operation("(t := {}, {})[1]", run, ex.display(tuple, picked))
        if dynamic is None:
            return trace.prologue, run, ""

        names = _names_in(dynamic)
        templates = trace.epilogue, *(call.template for call in notes.host_calls)
        needed = [*run.variables(), *(name for x in templates for name in x.variables)]
        wanted = {name: x.substitute(names) for name, x in sizes.items()}
        wanted |= {name: dynamic.made[name] for name in needed if name in dynamic.made}
        wanted |= {name: ex.Variable(name) for name in needed if name in dynamic.prologue.samples}
        admission = []
        if admits is not None:
            elements = (x.substitute(names) for x in self.elements)
            wanted[_SIZE_CLASS.form] = ex.call(size_class, _SMALL, *elements)
            admission = [Guard("the class of sizes", (ex.call(admits, _SIZE_CLASS),))]
        guards, source = dynamic.prologue.link(
            wanted,
            {name: x.substitute(names) for name, x in self.sizes.items()},
            (x.substitute(names) for x in self.conditions),
            is_cached=dynamic.is_discrete,
        )
        return trace.prologue._replace(numbers=(*guards, *admission)), run, source


_AS_FLOAT, _SIZE_CLASS = ex.Constant(float), ex.Variable("size_class_0")


def _names_in(dynamic: DynamicInputs) -> dict[Expression, Expression]:
    """Return what each name in Dynamo's expressions is in terms of the trace's prologue."""
    names: dict[str, object] = {"math": math}
    for i, (sizes, strides) in enumerate(dynamic.extents):
        names |= {f"L['a{i}'].size()[{axis}]": x for axis, x in enumerate(sizes)}
        names |= {f"L['a{i}'].stride()[{axis}]": x for axis, x in enumerate(strides)}
        names[f"L['a{i}'].storage_offset()"] = 0  # Kernels get the address of the first element.
    return {ex.parse(text): ex.of(x) for text, x in names.items()}
