"""A compiled graph as data: what the worker sends back, and the disk cache holds."""

import functools
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass

from xpcompile._core.backend.session import expect_kernels, session
from xpcompile._core.cache.toolchain import cache_variables
from xpcompile._core.ir.blocks import Block, Graph
from xpcompile._core.runtime import kernels
from xpcompile._core.runtime.program import Program, assemble
from xpcompile._core.trace.fitting import Fitting
from xpcompile._core.util import interrupts
from xpcompile._core.util.advice import TRY_FIRST, ForCaller
from xpcompile._core.util.errors import Failure, Hint, summary


@dataclass(eq=False)
class StoredGraph:
    """A graph's kernels in a form that can be pickled, and the `Fitting` that links them."""

    #: The graph after the passes, and its block with `kernels.Piece`s in place of operators.
    lowered: Graph
    pieces: Block
    fitting: Fitting

    @property
    def needs_inductor(self) -> bool:
        pieces = (x.op for x in self.pieces.all_nodes() if isinstance(x.op, kernels.Piece))
        return any(piece.needs_inductor for piece in pieces)

    @functools.cached_property
    def program(self) -> Program:
        """The function that runs the graph. First use loads the kernels, or raises a `Failure`."""
        expect_kernels()
        try:
            with _workers_cache() if self.needs_inductor else nullcontext():
                return assemble(self.lowered, kernels.join(self.pieces))
        except Exception as error:
            interrupts.reraise(error)
            advice = ForCaller(f"{summary(error)}. {TRY_FIRST}")
            raise Failure(
                "kernels from the worker cannot be loaded", advice, hint=Hint.OUTAGE
            ) from None


@contextmanager
def _workers_cache() -> Iterator[None]:
    """Have this process's Inductor look for kernels where the worker has built them."""
    with session(), ExitStack() as restore:
        for name, folder in cache_variables().items():
            if name in os.environ:
                restore.callback(os.environ.__setitem__, name, os.environ[name])
            else:
                restore.callback(os.environ.pop, name, None)
            os.environ[name] = folder
        yield
