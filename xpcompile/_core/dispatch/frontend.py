"""What the dispatcher needs from an array library."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

from xpcompile._core.dispatch.config import Config
from xpcompile._core.dispatch.prospects import Prospects, prospects_of
from xpcompile._core.function.budget import Meter
from xpcompile._core.function.context import Replay
from xpcompile._core.function.floats import GlobalFloats
from xpcompile._core.function.job import Job
from xpcompile._core.function.reasons import Reason
from xpcompile._core.ir.guards import MISS
from xpcompile._core.ir.numbers import Position
from xpcompile._core.ir.prologue import Serve
from xpcompile._core.state.objects import Tree
from xpcompile._core.trace.trace import Confirmed, Trace
from xpcompile._core.util.aliases import Args, Kwargs
from xpcompile._core.util.errors import Failure

if TYPE_CHECKING:
    from xpcompile._core.dispatch.candidates import Candidate

#: Why a call runs plain. Only a `Failure` is a fallback, which warns or raises.
Why: TypeAlias = Reason | Failure


@dataclass(eq=False, slots=True)
class Executable:
    """A compiled graph, linked with a prologue and an epilogue."""

    serve: Serve
    #: The seconds that it is thought to save on each call, and those that it takes, if known.
    gain: float
    cost: float = 0.0
    #: The name of the graph in the disk cache, if it is from there.
    name: str = ""
    #: Whether it covers all paths through the data. If so, no other graph would help when its flag
    #: is false.
    has_all_paths: bool = False
    #: The dynamic sizes and numbers that the compile has specialized on.
    specialized: frozenset[Position] = frozenset()
    #: If it has been validated: what serves a call in its place, to time it, once `untimed` has
    #: been counted down to zero. Otherwise that is negative.
    sample: Callable[[Executable, Args, Kwargs], object] = lambda *call: MISS
    untimed: int = -1

    def run(self, args: Args, kwargs: Kwargs) -> object:
        """Serve a call, and time it if that is due."""
        if untimed := self.untimed:
            self.untimed = untimed - 1
            return self.serve(args, kwargs)
        return self.sample(self, args, kwargs)


class Attempt:
    """Traces one call, under one `Config` after another. The real call runs at most once."""

    #: What the real call has returned, if the attempt has begun by running that.
    result: object = MISS

    def trace(self, config: Config) -> Trace | Executable:
        """Return a trace, or raise a `Failure`.

        JAX and Dynamo need no real call and no second trace, and so return an executable.
        """
        raise NotImplementedError

    def explained(self, failure: Failure) -> Why:
        """Return what to tell the user, when nothing is left to try after `failure`."""
        return failure


class Frontend:
    """Traces and compiles one function for one array library."""

    #: Whether sizes may be dynamic as well as numbers, and the user's ``dynamic`` option.
    has_dynamic_sizes = True
    dynamic: bool | None = None
    #: Whether Dynamo may read the function's source if the tracer fails.
    has_last_resort = False

    def __init__(self, job: Job) -> None:
        self.job, self.global_floats = job, GlobalFloats()
        #: The dispatcher sets this, to hear when the library has dropped all its graphs.
        self.on_reset: Callable[[], None] = lambda: None

    # The state of the library

    def is_bypassed(self) -> bool:
        """Return whether `why_plain` may have a reason. This is the quick test for warm calls."""
        raise NotImplementedError

    def why_plain(self) -> Why | None:
        """Return why no call may run a graph just now, if so."""
        raise NotImplementedError

    def always_waits(self) -> bool:
        """Return whether the library's own settings have calls wait for their graphs."""
        raise NotImplementedError

    def may_compile(self, *, is_new: bool) -> bool:
        """Return whether the library's settings let a call that no graph serves lead to one.

        `is_new` is false if the call may confirm an earlier trace, or a graph has failed on it.
        """
        return True

    # Calls

    def tree(self, args: Args, kwargs: Kwargs, config: Config) -> Tree:
        """Return the arguments, taken apart down to the leaves that a `Position` counts."""
        raise NotImplementedError

    def signature(self, args: Args, kwargs: Kwargs, config: Config) -> Hashable:
        """Return a key that is equal for calls that may share a graph, or a `Reason` for none."""
        raise NotImplementedError

    def mode(self) -> Hashable:
        """Return the library's state that tells entries apart, such as torch's grad mode."""
        return None

    def why_unfit(self, args: Args, kwargs: Kwargs) -> Why | None:
        """Return why this very call cannot be traced, though one with its signature might."""
        return None

    def plain(self, why: Why, args: Args, kwargs: Kwargs, replay: Replay | None) -> object:
        """Run a call plain, and count it."""
        return self.job.plain_because(why, args, kwargs, replay)

    # Tracing and compiling

    @functools.cached_property
    def prospects(self) -> Prospects:
        return prospects_of(self.job.parameters.fn)

    def needs_real_call(self, config: Config) -> bool:
        """Return whether an attempt begins by running the call."""
        return False

    def attempt(
        self, args: Args, kwargs: Kwargs, config: Config, meter: Meter, *, waits: bool
    ) -> Attempt:
        """Begin to trace a call. If the real call raises, so does this."""
        raise NotImplementedError

    def lock(self) -> AbstractContextManager[object]:
        """Return the lock under which a caller waits for a compile."""
        raise NotImplementedError

    def compile(self, confirmed: Confirmed) -> Executable:
        """Compile a trace while the caller waits. Raises a `Failure`."""
        raise NotImplementedError

    def request(self, confirmed: Confirmed, config: Config) -> Candidate:
        """Ask the disk cache or the worker for a trace's graph. Raises a `Failure`."""
        raise NotImplementedError

    def finish_waiting(self) -> None:
        """Do what would be too slow in a call, now that the user has waited for all compiles."""


def weakly(method: Callable[[], None]) -> Callable[[], None]:
    """Return a function that calls a bound method for as long as its instance is alive."""
    reference = weakref.WeakMethod(method)
    return lambda: (reference() or (lambda: None))()
