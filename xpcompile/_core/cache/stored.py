"""A compiled graph as data: what the worker sends back, and the disk cache holds."""

import functools
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

from xpcompile._core.backend.options import TorchOptions
from xpcompile._core.backend.session import expect_kernels
from xpcompile._core.ir.blocks import Graph
from xpcompile._core.ir.prologue import Program
from xpcompile._core.trace.fitting import Fitting
from xpcompile._core.util import interrupts
from xpcompile._core.util.advice import TRY_FIRST, ForCaller
from xpcompile._core.util.errors import Failure, Hint, summary

#: Gives the context in which the backend runs, so that the stats can count and time it.
Account = Callable[[], AbstractContextManager[None]]


@dataclass(eq=False, kw_only=True)
class StoredGraph:
    """A graph's kernels, and the `Fitting` that links them. A subclass knows how to load them."""

    fitting: Fitting
    #: The positions of the inputs that it changes, and whether it has a flag.
    mutated: tuple[int, ...]
    flagged: bool
    #: The graph's text and size before the passes, for `explain`.
    text: str = ""
    operations: int = 0

    @property
    def needs_inductor(self) -> bool:
        return False

    @property
    def setup_seconds(self) -> float:
        """How long its very first run may take to set up a library, such as that for FFTs."""
        return 0.05

    @functools.cached_property
    def program(self) -> Program:
        """The function that runs the graph. First use loads the kernels, or raises a `Failure`."""
        expect_kernels()
        try:
            return self._load()
        except Failure:
            raise
        except Exception as error:
            interrupts.reraise(error)
            advice = ForCaller(f"{summary(error)}. {TRY_FIRST}")
            raise Failure(
                "kernels from the worker cannot be loaded", advice, hint=Hint.OUTAGE
            ) from None

    def timed(self, run: Callable[[], object]) -> tuple[object, float]:
        """Return the result of `run`, and the seconds until the graph's devices are done."""
        started = time.perf_counter()
        return run(), time.perf_counter() - started

    def _load(self) -> Program:
        raise NotImplementedError


class Compiler(Protocol):
    """Has ``torch.compile`` compile the graph of a trace. Raises a `Failure`.

    The sizes at `axes` are symbolic. Only if the result `is_portable` can it be pickled.
    """

    def __call__(
        self,
        graph: Graph,
        layouts: Sequence[Any],
        axes: Sequence[tuple[int, int]],
        options: TorchOptions,
        account: Account,
        *,
        is_portable: bool,
    ) -> StoredGraph: ...
