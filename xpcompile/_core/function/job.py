"""One function on one array library, and how its plain calls are run and counted."""

import functools
from dataclasses import dataclass
from types import FunctionType

from xpcompile._core.function import context, reasons
from xpcompile._core.function.arguments import Parameters, describe
from xpcompile._core.function.instances import Instance
from xpcompile._core.function.options import IMPLIED, Options, current_mode
from xpcompile._core.function.reasons import Reason
from xpcompile._core.function.resolver import library_of
from xpcompile._core.function.stats import RunningStats
from xpcompile._core.util.aliases import Args, Function, Kwargs, Namespace
from xpcompile._core.util.errors import Failure
from xpcompile._core.util.ownership import is_library


@dataclass(frozen=True)
class Job:
    """One function on one array library, with all that its dispatcher needs to know of it."""

    parameters: Parameters
    xp: Namespace
    #: The function with ``xp`` filled in.
    fn: Function
    options: Options
    stats: RunningStats

    @functools.cached_property
    def _usual_context(self) -> context.Context:
        return context.Context(xp=self.xp)

    @functools.cached_property
    def is_library_method(self) -> bool:
        fn = self.parameters.fn
        return type(fn) is FunctionType and self.parameters.names[:1] == ["self"] and is_library(fn)

    def instance(self, args: Args) -> Instance | None:
        """Snapshot the instance of a library's method, before a call that is about to run plain."""
        return Instance(args[0]) if self.is_library_method and args else None

    def plain(self, args: Args, kwargs: Kwargs, replay: context.Replay | None = None) -> object:
        """Run the function's own Python, with this job's namespace in the context."""
        self.stats.plain_runs += 1
        outer = context.CURRENT.get()
        if outer is context.DEFAULT and replay is None:
            inner = self._usual_context
        else:
            replay = replay or outer.replay
            inner = context.Context(outer.mode, self.xp, outer.engine, replay, outer.link)
        try:
            context.CURRENT.set(inner)  # With a token, a signal could come before the `try`.
            fn = self.fn if outer.engine is None else outer.engine.inlined(self.fn)
            return fn(*args, **kwargs)
        finally:
            context.CURRENT.set(outer)

    def plain_because(
        self,
        why: Reason | Failure,
        args: Args,
        kwargs: Kwargs,
        replay: context.Replay | None = None,
    ) -> object:
        """Run the call plain, count it under `why`, and warn or raise if that is due."""
        self.stats.plain_calls[why.cause] += 1
        instance = None if why is reasons.SWITCHED_OFF else self.instance(args)
        result = self.plain(args, kwargs, replay)
        # Last, since a call that raises its own exception is no fallback.
        self.tell(why, instance)
        return result

    def tell(self, why: Reason | Failure, instance: Instance | None = None) -> None:
        """Report a call that has run plain and returned: raise if strict, or warn if due."""
        is_exempt = self.options.numpy == IMPLIED and library_of(self.xp) == "numpy"
        is_strict = not is_exempt and (self.options.strict or current_mode() == "strict")
        self.stats.tell(why, instance, is_strict=is_strict)

    def describe(self, args: Args, kwargs: Kwargs) -> dict[str, str]:
        """Describe each argument in a few words, by the name of its parameter."""
        return {name: describe(value) for name, value in self.parameters.named(args, kwargs)}


class Shared(list[Function]):
    """The compiled forms of a function that `wrap` has made, for as long as that function lives."""

    ATTRIBUTE = "__xpcompile__"

    def __reduce__(self) -> tuple[object, ...]:
        return tuple, ()  # A function that is pickled by value does not take them along.
