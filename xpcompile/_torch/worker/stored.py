"""A compiled graph as data: what the worker sends back, and the disk cache holds."""

import functools
from dataclasses import dataclass

from xpcompile._core.errors import NeedsFirst, summary
from xpcompile._torch.executors.session import expect_kernels
from xpcompile._torch.frontends.record.fitting import Fitting
from xpcompile._torch.ir.blocks import Block
from xpcompile._torch.ir.graph import Graph
from xpcompile._torch.runtime import kernels
from xpcompile._torch.runtime.program import Program, assemble


@dataclass(eq=False)
class StoredGraph:
    #: The graph after the passes, and its block with `kernels.Piece`s in place of operators.
    lowered: Graph
    pieces: Block
    fitting: Fitting

    @property
    def needs_inductor(self) -> bool:
        pieces = (x.op for x in self.pieces.all_steps() if isinstance(x.op, kernels.Piece))
        return any(piece.needs_inductor for piece in pieces)

    @functools.cached_property
    def program(self) -> Program:
        """Raises an `Obstacle`."""
        expect_kernels()
        try:
            return assemble(self.lowered, kernels.join(self.pieces))
        except Exception as error:
            raise NeedsFirst(f"its kernels cannot be loaded ({summary(error)})") from None
