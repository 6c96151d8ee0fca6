"""A compiled graph that runs on tensors."""

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass

import torch

from xpcompile._core.backend.session import session
from xpcompile._core.cache.stored import StoredGraph
from xpcompile._core.cache.toolchain import cache_variables
from xpcompile._core.ir.blocks import Block, Graph
from xpcompile._core.ir.prologue import Program
from xpcompile._core.runtime import accelerators, kernels
from xpcompile._core.runtime.program import assemble


@dataclass(eq=False, kw_only=True)
class TensorGraph(StoredGraph):
    """A graph on tensors. One that has been compiled for this process has no `pieces`."""

    #: The graph after the passes, and its block with `kernels.Piece`s in place of operators.
    lowered: Graph
    pieces: Block

    @property
    def needs_inductor(self) -> bool:
        pieces = (x.op for x in self.pieces.all_nodes() if isinstance(x.op, kernels.Piece))
        return any(piece.needs_inductor for piece in pieces)

    @property
    def setup_seconds(self) -> float:
        # A device loads each kernel when it first runs it.
        return 2.0 if self._devices else super().setup_seconds

    def timed(self, run: Callable[[], object]) -> tuple[object, float]:
        on_devices: list[float] = []
        with accelerators.timed(self._devices, on_devices):
            result, on_host = super().timed(run)
        return result, max([on_host, *on_devices])

    @functools.cached_property
    def _devices(self) -> set[torch.device]:
        return accelerators.used_by(self.lowered.block)

    def _load(self) -> Program:
        with _workers_cache() if self.needs_inductor else nullcontext():
            return assemble(self.lowered, kernels.join(self.pieces))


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
