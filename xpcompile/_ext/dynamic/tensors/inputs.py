"""What a script gets from the guards, and the inputs that it makes for the graph."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xpcompile._core.dispatch.variation import Position
from xpcompile._core.ir import expressions as ex
from xpcompile._core.ir.blocks import Spec, Value
from xpcompile._core.ir.operators import aten
from xpcompile._core.ir.prologue import NumberPrologue
from xpcompile._core.trace.notebook import Notebook
from xpcompile._ext.dynamic.proxies import symbol_of

#: The variable for the one input that holds all the numbers.
_NUMBERS = "numbers_0"


@dataclass(eq=False)
class DynamicInputs:
    """What a recording for any size or number has beside its graph."""

    positions: frozenset[Position]
    prologue: NumberPrologue
    #: What the guards pass for each of the script's parameters.
    arguments: list[ex.Expression]
    #: The sizes and strides of each input of the graph, as numbers or as the script's names.
    extents: list[tuple[tuple[int | str, ...], tuple[int | str, ...]]]
    #: The text that makes each input that is no argument, by the variable for it.
    made: dict[str, str]
    #: What each name among `extents` may depend on.
    origins: dict[str, frozenset[Position]]
    #: Whether the script gets only sizes and integers, so that its results are worth keeping.
    is_discrete: bool


class PrologueInputs:
    """`sources` has what the guards pass for the parameters that the script has so far."""

    def __init__(
        self, tracer: Notebook, prologue: NumberPrologue, sources: dict[str, ex.Variable]
    ) -> None:
        self._tracer, self._prologue = tracer, prologue
        self._sources: dict[str, ex.Expression] = dict(sources)
        #: By its variable, the text that makes each input.
        self.texts: dict[str, str] = {}
        self._tensors: dict[str, Tensor] = {}
        self._values: dict[str, Value] = {}
        self._numbers: list[str] = []
        #: By the id of an input that the script computes: its sizes and strides, as texts.
        self.extents: dict[int, tuple[list[Any], list[int | str]]] = {}

    # Into the script

    def parameter(self, name: str, source: ex.Expression) -> str:
        if name not in self._sources:
            self._prologue.parameters.append(name)
            self._sources[name] = source
        return name

    def emit_variable(self, name: str) -> str:
        return name if name in self._prologue.samples else self.parameter(name, ex.Variable(name))

    def emit_input(self, param: Value) -> str:
        source = self._tracer.notes.inputs[self._tracer.root.params.index(param)]
        if isinstance(source, ex.Constant):
            return self._prologue.emit(source.value)
        return self.texts.get(source.form) or self.parameter(source.form, source)

    def arguments(self) -> list[ex.Expression]:
        return [self._sources[name] for name in self._prologue.parameters]

    # Into the graph

    def number(self, name: str) -> Value:
        """One of the script's numbers as a 0-d float64 tensor on the CPU."""
        if name not in self._numbers:
            self._numbers.append(name)
        self.texts[_NUMBERS] = f"{self._prologue.emit(_pack)}({', '.join(self._numbers)})"
        with self._tracer.pause():
            packed = self._input(_NUMBERS, _pack(0))
        return self._tracer.compute(aten.select.int, packed, 0, self._numbers.index(name))

    def empty(self, name: str, length: int) -> tuple[Tensor, Value]:
        """A tensor without elements, whose length is one of the script's integers."""
        variable = f"empty_{name}"
        self.texts[variable] = f"{self._prologue.emit(_empty)}({name})"
        with self._tracer.pause():
            value = self._input(variable, _empty(length))
        return self._tensors[variable], value

    def computed(self, text: str, sample: Tensor, sizes: list[Any]) -> Value:
        """What the script has as a contiguous tensor like `sample`."""
        variable = f"computed_{len(self.extents)}"
        self.texts[variable] = text
        self.extents[id(sample)] = sizes, [_product(sizes[i + 1 :]) for i in range(len(sizes))]
        with self._tracer.pause():
            return self._input(variable, sample)

    def _input(self, variable: str, tensor: Tensor) -> Value:
        if variable not in self._values:
            self._tracer.notes.inputs.append(ex.Variable(variable))
            self._tensors[variable] = tensor
            self._values[variable] = self._tracer.add_param(tensor, self._tracer.root)
        return self._values[variable]

    def finish(self) -> dict[str, Tensor]:
        """The inputs that the script makes in the recorded call, by their variables."""
        if self._numbers:
            self._tensors[_NUMBERS] = _pack(*(self._prologue.samples[x] for x in self._numbers))
            self._values[_NUMBERS].spec = Spec.of(self._tensors[_NUMBERS])
        return self._tensors


def _product(sizes: list[Any]) -> int | str:
    """Of numbers, stand-ins and texts. As in a stride, a size of 0 counts as 1."""
    factors = [x._xp.name if symbol_of(x) else x for x in sizes]
    fixed = math.prod(max(x, 1) for x in factors if not isinstance(x, str))
    names = [x for x in factors if isinstance(x, str)]
    return f"({fixed} * {' * '.join(names)})" if names else fixed


def _empty(length: int) -> Tensor:
    return torch.empty(length, 0, device="cpu")


def _pack(*numbers: float) -> Tensor:
    return torch.from_numpy(np.array(numbers, np.float64))
