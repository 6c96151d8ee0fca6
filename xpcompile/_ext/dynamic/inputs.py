"""What the prologue's arithmetic gets from the guards, and the inputs it makes for the graph."""

import math
from typing import Any

from xpcompile._core.ir import expressions as ex
from xpcompile._core.ir.blocks import Value
from xpcompile._core.ir.expressions import Expression
from xpcompile._core.ir.numbers import NumberPrologue
from xpcompile._core.trace.trace import Extent
from xpcompile._core.trace.tracer import Tracer
from xpcompile._core.util.aliases import Array, Function
from xpcompile._ext.dynamic.symbolic import expression_of

#: The variable for the one input that holds all the numbers.
_NUMBERS = "numbers_0"


class PrologueInputs:
    """Connects the prologue's arithmetic to the guards before it, and to the graph after it.

    A subclass says how the arrays of its library are made.
    """

    #: The prologue calls these: for a float64 vector of numbers, and for the shape ``(length, 0)``.
    _pack: Function
    _empty: Function

    def _item(self, packed: Value, index: int) -> Value:
        """Add a node that takes a number out of the vector."""
        raise NotImplementedError

    def __init__(self, tracer: Tracer, prologue: NumberPrologue) -> None:
        self._tracer, self._prologue = tracer, prologue
        #: The definition of each input that the prologue makes, by its variable.
        self.made: dict[str, Expression] = {}
        self._arrays: dict[str, Array] = {}
        self._values: dict[str, Value] = {}
        self._numbers: list[str] = []
        #: The sizes and strides of each input that hoisted nodes compute, by its id.
        self.extents: dict[int, tuple[list[Any], list[Extent]]] = {}

    # Into the prologue

    def parameter(self, name: str, source: Expression) -> Expression:
        """Return the variable of a parameter, for which the guards pass `source`."""
        self._prologue.parameters.setdefault(name, source)
        return ex.Variable(name)

    def variable(self, name: str) -> Expression:
        """Return one of the prologue's own numbers, or one of the guards' variables."""
        is_own = name in self._prologue.samples
        return ex.Variable(name) if is_own else self.parameter(name, ex.Variable(name))

    def input(self, param: Value) -> Expression:
        """Return one of the graph's inputs, as the prologue has it."""
        source = self._tracer.run.notes.inputs[self._tracer.root.params.index(param)]
        if isinstance(source, ex.Constant):
            return source
        return self.made.get(source.form) or self.parameter(source.form, source)

    # Into the graph

    def number(self, name: str) -> Value:
        """Return one of the prologue's numbers as a 0-d float64 array on the CPU."""
        if name not in self._numbers:
            self._numbers.append(name)
        self.made[_NUMBERS] = ex.call(self._pack, *map(ex.Variable, self._numbers))
        with self._tracer.run.pause():
            packed = self._input(_NUMBERS, self._pack(0))
        return self._item(packed, self._numbers.index(name))

    def empty(self, name: str, length: int) -> tuple[Array, Value]:
        """Return an input without elements, whose length is one of the prologue's integers."""
        variable = f"empty_{name}"
        self.made[variable] = ex.call(self._empty, ex.Variable(name))
        with self._tracer.run.pause():
            value = self._input(variable, self._empty(length))
        return self._arrays[variable], value

    def computed(self, definition: Expression, sample: Array, sizes: list[Any]) -> Value:
        """Return an input for a contiguous array like `sample`, which the prologue computes."""
        variable = f"computed_{len(self.extents)}"
        self.made[variable] = definition
        self.extents[id(sample)] = sizes, [_product(sizes[i + 1 :]) for i in range(len(sizes))]
        with self._tracer.run.pause():
            return self._input(variable, sample)

    def _input(self, variable: str, array: Array) -> Value:
        if variable not in self._values:
            self._tracer.run.notes.inputs.append(ex.Variable(variable))
            self._arrays[variable] = array
            self._values[variable] = self._tracer.add_param(array, self._tracer.root)
        return self._values[variable]

    def finish(self) -> dict[str, Array]:
        """Return the inputs that the prologue makes in the traced call, by their variables."""
        if self._numbers:
            packed = self._pack(*(self._prologue.samples[x] for x in self._numbers))
            self._arrays[_NUMBERS] = packed
            self._values[_NUMBERS].spec = self._tracer.spec_of(self._arrays[_NUMBERS])
        return self._arrays


def _product(sizes: list[Any]) -> Extent:
    """Multiply numbers, proxies and expressions. As in a stride, a size of 0 counts as 1."""
    factors = list(map(expression_of, sizes))
    fixed = math.prod(max(x.value, 1) for x in factors if isinstance(x, ex.Constant))
    others = [x for x in factors if not isinstance(x, ex.Constant)]
    return ex.operation("({}" + " * {}" * len(others) + ")", fixed, *others) if others else fixed
