"""One function on one array library, and the interface of what serves its calls."""

from collections.abc import Callable
from dataclasses import dataclass

from xpcompile._core import context
from xpcompile._core.aliases import Args, Function, Kwargs, Namespace
from xpcompile._core.arguments import Parameters, describe
from xpcompile._core.errors import Obstacle
from xpcompile._core.ledger import Ledger
from xpcompile._core.options import Options


@dataclass(frozen=True)
class Job:
    """One function on one library."""

    parameters: Parameters
    xp: Namespace
    #: The function with ``xp`` filled in.
    fn: Function
    options: Options
    ledger: Ledger
    #: Makes the ``xp`` of another library.
    extend: Callable[[Namespace], Namespace]

    def plain(self, args: Args, kwargs: Kwargs, replay: context.Replay | None = None) -> object:
        self.ledger.plain_runs += 1
        outer = context.CURRENT.get()
        token = context.CURRENT.set(
            context.Context(outer.mode, self.xp, outer.engine, replay or outer.replay, outer.link)
        )
        try:
            return self.fn(*args, **kwargs)
        finally:
            context.CURRENT.reset(token)

    def describe(self, args: Args, kwargs: Kwargs) -> dict[str, str]:
        return {name: describe(value) for name, value in self.parameters.named(args, kwargs)}


class Compiler:
    """Runs the calls of a job. This base class runs them all plain, because of `obstacle`."""

    def __init__(self, job: Job, obstacle: Obstacle | None = None) -> None:
        self.job = job
        self._obstacle = obstacle

    def run(self, args: Args, kwargs: Kwargs) -> object:
        assert self._obstacle is not None
        return self.fall_back(self._obstacle, args, kwargs)

    def fall_back(self, obstacle: Obstacle, args: Args, kwargs: Kwargs) -> object:
        # The warning comes last, since a call that raises its own exception is no fallback.
        result = self.job.plain(args, kwargs)
        self.job.ledger.fall_back(obstacle)
        return result
