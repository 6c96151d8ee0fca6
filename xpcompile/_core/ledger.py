"""What happened to a function: the counts, warnings and log lines that users see."""

import logging
import os
import sys
import time
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from xpcompile._core import origin
from xpcompile._core.aliases import Function
from xpcompile._core.errors import CompileError, FallbackWarning, Obstacle
from xpcompile._core.options import Options, current_mode

logger = logging.getLogger("xpcompile")
if os.environ.get("XPCOMPILE_LOG", "0") not in ("", "0"):
    _handler = logging.StreamHandler()
    _handler.setFormatter(logging.Formatter("xpcompile: %(message)s"))
    logger.addHandler(_handler)
    logger.setLevel(logging.INFO)


class Stats(NamedTuple):
    """What a function has done so far."""

    #: Calls, other than those inlined into another compiled function.
    calls: int
    #: Graphs handed to the backend.
    compiles: int
    #: Calls that ran plain because of an obstacle. Warm-up calls and failed guards do not count.
    fallbacks: int
    #: Seconds spent compiling.
    compile_time: float
    #: Why each graph after the first was needed.
    recompiles: tuple[str, ...]


@dataclass
class Summary:
    """What `explain` reports about a compiled graph."""

    route: str
    operations: int = 0
    guards: list[str] = field(default_factory=list)
    host_calls: list[str] = field(default_factory=list)
    #: The graph as source code.
    text: str = ""
    #: What kept Dynamo from reading the function, if it was recorded instead.
    why_recorded: Obstacle | None = None


class Ledger:
    """The running account of one function."""

    def __init__(self, fn: Function, options: Options) -> None:
        self.name = origin.name_of(fn)
        self.definition = origin.definition_of(fn)
        self.options = options
        self.calls = self.compiles = self.fallbacks = 0
        self.compile_time = 0.0
        #: Calls that ran the function's Python for any reason, recordings included.
        self.plain_runs = 0
        self.recompiles: list[str] = []
        self.forget()

    def forget(self) -> None:
        """Start over as far as graphs and obstacles go. The counts are history, and stay."""
        self.graphs = 0
        self.graph: Summary | None = None
        self.obstacle: Obstacle | None = None
        self._warned: set[str] = set()
        self._arguments: Mapping[str, str] | None = None

    def stats(self) -> Stats:
        causes = tuple(self.recompiles)
        return Stats(self.calls, self.compiles, self.fallbacks, self.compile_time, causes)

    def require_room(self) -> None:
        if self.graphs >= self.options.max_graphs:
            raise Obstacle(
                f"it has reached max_graphs={self.options.max_graphs}",
                "Raise max_graphs, or see in xpcompile.stats(fn).recompiles what keeps changing.",
            )

    @contextmanager
    def compiling(self, arguments: Mapping[str, str], otherwise: str) -> Iterator[None]:
        """Account for one graph, whose cause is `otherwise` if no argument has changed."""
        self.require_room()
        cause = self._cause(arguments) or otherwise
        logger.info("compiling %s: %s", self.name, cause)
        if self.compiles:
            self.recompiles.append(cause)
        self.compiles += 1
        started = time.perf_counter()
        outcome = "could not compile"
        try:
            yield
            outcome = "compiled"
            self.graphs += 1
            self._arguments = arguments
        finally:
            seconds = time.perf_counter() - started
            self.compile_time += seconds
            logger.info("%s %s in %.2f s", outcome, self.name, seconds)

    def _cause(self, now: Mapping[str, str]) -> str:
        before = self._arguments
        if before is None:
            return "first call since it was cleared" if self.compiles else "first call"
        return "; ".join(
            f"{name} changed from {before.get(name, 'its default')} "
            f"to {now.get(name, 'its default')}"
            for name in {**before, **now}
            if before.get(name) != now.get(name)
        )

    def fall_back(self, obstacle: Obstacle) -> None:
        """Account for a call that runs plain: raise if strict, else warn once per cause."""
        self.obstacle = obstacle
        if self.options.strict or current_mode() == "strict":
            raise CompileError(self._message("cannot be compiled", obstacle)) from None
        self.fallbacks += 1
        if obstacle.cause not in self._warned:
            self._warned.add(obstacle.cause)
            message = self._message("runs plain", obstacle)
            logger.info("%s", message)
            warnings.warn(message, FallbackWarning, stacklevel=origin.caller_level())

    def details(self, obstacle: Obstacle) -> list[str]:
        """The lines that say where an obstacle was met, and what to do."""
        # The user's line is where it was met, else the definition or the call.
        place = (
            origin.innermost_of_user(obstacle.stack)
            or origin.innermost_of_user([self.definition] if self.definition else [])
            or origin.innermost_of_user(origin.stack_of(sys._getframe()))
            or self.definition
        )
        lines = [f"at {place.quoted}"] if place else []
        foreign = [frame for frame in obstacle.stack if not origin.is_own_file(frame.filename)]
        if foreign and foreign[-1] != place:
            lines.append(f"inside {foreign[-1].quoted}")
        return [*lines, obstacle.advice or "xpcompile.explain(fn, *args) tells more."]

    def _message(self, verdict: str, obstacle: Obstacle) -> str:
        head = f"{self.name} {verdict} because {obstacle.cause}."
        return "\n  ".join([head, *self.details(obstacle)])
