"""A compiled graph as data: what the worker sends back, and the disk cache holds."""

import functools
import io
import math
import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from xpcompile._core.errors import NeedsFirst, summary
from xpcompile._torch.executors.session import expect_kernels
from xpcompile._torch.frontends.record.patterns import Number, Pattern, Wiring
from xpcompile._torch.frontends.record.recording import Recording
from xpcompile._torch.ir.blocks import Block
from xpcompile._torch.ir.graph import Graph
from xpcompile._torch.ir.printer import SIZE_FUNCTIONS, Symbol
from xpcompile._torch.runtime import kernels
from xpcompile._torch.runtime.plan import Plan
from xpcompile._torch.runtime.program import Program, assemble


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        return (Symbol, (str(value),)) if isinstance(value, torch.SymInt) else NotImplemented


@dataclass(eq=False)
class StoredGraph:
    pattern: Pattern
    #: The graph after the passes, and its block with `kernels.Piece`s in place of operators.
    lowered: Graph
    pieces: Block
    #: As in `Wiring`, but a size is an expression. Expressions are as in `compat.size_conditions`.
    fed: Sequence[tuple[int] | str]
    results: Sequence[tuple[int] | int]
    #: What Dynamo's guards would ask of the layouts.
    conditions: Sequence[str]

    def dumps(self) -> bytes:
        data = io.BytesIO()
        _Pickler(data).dump(self)
        return data.getvalue()

    @property
    def needs_inductor(self) -> bool:
        pieces = (x.op for x in self.pieces.all_steps() if isinstance(x.op, kernels.Piece))
        return any(piece.needs_inductor for piece in pieces)

    def fits(self, recording: Recording, numbers: Sequence[Number]) -> bool:
        if not self.pattern.fits(numbers):
            return False
        scope = self._scope(recording, numbers)
        try:
            return all(eval(condition, scope) for condition in self.conditions)
        except (ArithmeticError, LookupError, NameError):
            return False

    def plan(self, recording: Recording, numbers: Sequence[Number]) -> Plan:
        """For a recording that fits, under its settings. Raises an `Obstacle`."""
        scope = self._scope(recording, numbers)
        fed = [eval(x, scope) if isinstance(x, str) else x for x in self.fed]
        leading = self.pattern.leading_inputs(numbers)
        return Wiring(fed, self.results).plan(recording, leading, self._program)

    @functools.cached_property
    def _program(self) -> Program:
        expect_kernels()
        try:
            return assemble(self.lowered, kernels.join(self.pieces))
        except Exception as error:
            raise NeedsFirst(f"its kernels cannot be loaded ({summary(error)})") from None

    def _scope(self, recording: Recording, numbers: Sequence[Number]) -> dict[str, object]:
        specs = [layout.spec for layout in recording.layouts]
        examples = self.pattern.leading_inputs(numbers)
        examples += [torch.empty_strided(x.shape, x.strides, device="meta") for x in specs]
        arguments = {f"a{i}": example for i, example in enumerate(examples)}
        return {"L": arguments, "math": math, "torch": torch, **SIZE_FUNCTIONS}
