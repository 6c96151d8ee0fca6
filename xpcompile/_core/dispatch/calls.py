"""A call on its way through the dispatcher, and what may come of it."""

import time
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from xpcompile._core.dispatch.frontend import Executable, Why
from xpcompile._core.dispatch.timings import ValidationResult
from xpcompile._core.function.context import Replay
from xpcompile._core.ir.guards import GuardFailure
from xpcompile._core.util.aliases import Args, Kwargs


@dataclass
class FailedRun:
    """A run of a graph that does not count, since its flag was false or it has raised."""

    executable: Executable
    error: Exception

    def __post_init__(self) -> None:
        # A traceback would tie the call's arrays into a cycle with the frame that holds the error.
        self.error.__cause__ = self.error.__context__ = self.error.__traceback__ = None

    @property
    def replay(self) -> Replay | None:
        """The callbacks that the run has delivered, which the plain call has to skip."""
        return self.error.replay if isinstance(self.error, GuardFailure) else None


@dataclass(slots=True)
class Call:
    """A call that the latest executable has not served."""

    args: Args
    kwargs: Kwargs
    #: The latest executable, if it has been tried.
    tried: Executable | None = None
    failed_run: FailedRun | None = None
    #: The ``time.perf_counter()`` from which its time counts as overhead.
    started: float = field(default_factory=time.perf_counter)
    #: Whether it waits for a compile.
    waits: bool = False
    #: The `Entries.version` when its lookup began, and whether it has compiled a graph itself.
    version: int = 0
    has_compiled: bool = False
    #: The validation whose refusal has it run plain, and which has to hear how long that takes.
    refused_by: ValidationResult | None = None

    def may_try_another(self) -> bool:
        """Return whether another graph may run for this call.

        After a failed run, that needs a path which the graph did not cover. And the run must have
        delivered no callback, which would be delivered twice.
        """
        run = self.failed_run
        return run is None or not (run.executable.has_all_paths or run.replay)


class Done(NamedTuple):
    """The result of a call that a step of the pipeline has run."""

    result: object


#: What a step of the pipeline gives: the call's result, why it is to run plain, or ``None`` if
#: there is a new executable to look up.
Outcome: TypeAlias = Done | Why | None
