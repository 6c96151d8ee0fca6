"""What happened to a function: the counts, warnings and log lines that users see."""

import logging
import os
import sys
import time
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import ClassVar, NamedTuple

from xpcompile._core.function import reasons
from xpcompile._core.function.instances import Instance
from xpcompile._core.function.options import Options
from xpcompile._core.function.reasons import Reason
from xpcompile._core.util import advice, origin
from xpcompile._core.util.aliases import Function
from xpcompile._core.util.errors import CompileError, Failure, FallbackWarning, Hint
from xpcompile._core.util.ownership import is_own_file

logger = logging.getLogger("xpcompile")
if os.environ.get("XPCOMPILE_LOG", "0") not in ("", "0"):
    _handler = logging.StreamHandler()
    _handler.setFormatter(logging.Formatter("xpcompile: %(message)s"))
    logger.addHandler(_handler)
    logger.setLevel(logging.INFO)


#: A function warns once this many calls have run plain for warm-up, failed guards and the like.
LINGERING = 100
#: The seconds of one eager dispatch, which each operation is taken to save if no validation has
#: timed the graph.
SAVING_PER_OPERATION = 1e-6


class _Counts(NamedTuple):
    """The fields of `Stats` that make up its tuple."""

    #: Calls, other than those inlined into another compiled function.
    calls: int
    #: Graphs handed to the backend or the worker.
    compiles: int
    #: Calls that ran plain because of a failure. Warm-up calls and failed guards do not count.
    fallbacks: int
    #: Seconds spent compiling, in the worker too.
    compile_time: float
    #: Why each graph after the first was needed.
    recompiles: tuple[str, ...]


class Stats(_Counts):
    """What a function has done so far: a tuple of five, and three more attributes."""

    #: Calls that a graph has served.
    compiled_calls: int = 0
    #: All other calls, by their reason.
    plain_calls: Mapping[str, int] = MappingProxyType({})
    #: An estimate in seconds, net of warm-up.
    time_saved: float = 0.0

    def __repr__(self) -> str:
        more = "".join(f", {name}={value!r}" for name, value in vars(self).items())
        return f"{super().__repr__()[:-1]}{more})"


@dataclass
class Summary:
    """What `explain` reports about a compiled graph."""

    route: str
    operations: int = 0
    guards: list[str] = field(default_factory=list)
    host_calls: list[str] = field(default_factory=list)
    #: The graph as source code.
    text: str = ""
    has_loop: bool = False
    #: Why the tracer has failed, if Dynamo has read the function instead.
    why_not_traced: Failure | None = None


class RunningStats:
    """The live counters of one function. It also issues the function's warnings and errors."""

    #: Whether this process has waited for a compile of any function.
    has_compiled_in_call = False
    #: The cause of each outage that has been warned of since a compile last succeeded.
    outages: ClassVar[set[str]] = set()

    def __init__(self, fn: Function, options: Options) -> None:
        self.name = origin.name_of(fn)
        self.definition = origin.definition_of(fn)
        self.options = options
        #: Calls that went to a dispatcher, and NumPy calls that went straight to the function.
        self.dispatched = self.direct = 0
        self.compiled = self.compiles = self.fallbacks = 0
        self.compile_time = self.saved = 0.0
        #: Calls that ran the function's Python for any reason, inlined ones included.
        self.plain_runs = 0
        self.plain_calls: Counter[str] = Counter()
        self.recompiles: list[str] = []
        self.forget()

    def forget(self) -> None:
        """Forget the graphs and failures, but keep the counts of calls and compiles."""
        self.graphs = 0
        self.graph: Summary | None = None
        self.failure: Failure | None = None
        #: Why a size or number that has changed was specialized, and not made dynamic.
        self.specialized: Failure | None = None
        #: Why no one graph covers all the paths through the user's loops and branches.
        self.not_rewritten: Failure | None = None
        #: What the user has been warned of, by its cause.
        self.warned: dict[str, Failure] = {}
        self._lingering: Counter[Reason] | None = Counter()
        self._arguments: Mapping[str, str] | None = None

    def snapshot(self) -> Stats:
        """Return the present counts, as users see them."""
        calls, causes = self.dispatched + self.direct, tuple(self.recompiles)
        plain = self.plain_calls + Counter({reasons.NO_COMPILER.cause: self.direct})
        plain[reasons.UNFINISHED.cause] = calls - self.compiled - plain.total()
        stats = Stats(calls, self.compiles, self.fallbacks, self.compile_time, causes)
        stats.compiled_calls, stats.plain_calls = self.compiled, dict((+plain).most_common())
        stats.time_saved = self.saved
        return stats

    # Graphs

    def require_room(self) -> None:
        """Raise a `Failure` if the function has reached ``max_graphs``."""
        if self.graphs >= self.options.max_graphs:
            remedy = "Raise max_graphs, or see in xpcompile.stats(fn).recompiles what changes."
            cause = f"it has reached max_graphs={self.options.max_graphs}"
            raise Failure(cause, advice.ForCaller(remedy), hint=Hint.NO_ROOM)

    def count_compile(self, arguments: Mapping[str, str], otherwise: str) -> None:
        """Count and log a compile, whose cause is `otherwise` if no argument has changed."""
        self.require_room()
        cause = self._cause(arguments) or otherwise
        logger.info("compiling %s: %s", self.name, cause)
        if self.compiles:
            self.recompiles.append(cause)
        self.compiles += 1
        self._arguments = arguments

    def uncount_compile(self) -> None:
        """Undo `count_compile`, as when another process has compiled the graph."""
        self.compiles -= 1
        del self.recompiles[max(self.compiles - 1, 0) :]

    def finish(self, seconds: float, *, has_failed: bool) -> None:
        """Count and log the end of a compile."""
        self.compile_time += seconds
        if not has_failed:
            RunningStats.outages.clear()
        outcome = "could not compile" if has_failed else "compiled"
        logger.info("%s %s in %.2f s", outcome, self.name, seconds)

    @contextmanager
    def compiling(self, arguments: Mapping[str, str], otherwise: str) -> Iterator[None]:
        """Count and time a compile that runs in this process, inside the ``with`` block."""
        self.count_compile(arguments, otherwise)
        RunningStats.has_compiled_in_call = True
        started, has_failed = time.perf_counter(), True
        try:
            yield
            has_failed = False
            self.graphs += 1
        finally:
            self.finish(time.perf_counter() - started, has_failed=has_failed)

    def _cause(self, now: Mapping[str, str]) -> str:
        """Say how the arguments differ from those of the last compile."""
        before = self._arguments
        if before is None:
            return "first call since it was cleared" if self.compiles else "first call"
        return "; ".join(
            f"{name} changed from {before.get(name, 'its default')} "
            f"to {now.get(name, 'its default')}"
            for name in {**before, **now}
            if before.get(name) != now.get(name)
        )

    # Plain calls

    def recount(self, counted_as: Reason | Failure, why: Reason | Failure) -> None:
        """Move one plain call to the reason that it has turned out to have."""
        self.plain_calls[counted_as.cause] -= 1
        self.plain_calls[why.cause] += 1

    def tell(self, why: Reason | Failure, instance: Instance | None, *, is_strict: bool) -> None:
        """Report a call that has run plain and returned: raise if strict, or warn if due."""
        is_expected = instance is not None and instance.has_changed(why)
        if is_expected:
            self.recount(why, reasons.CHANGES_INSTANCE)
        if isinstance(why, Failure):
            self.failure = why
            if is_strict:
                raise CompileError(self._message("cannot be compiled", why)) from None
            self.fallbacks += 1
            if not (is_expected or why.cause in self.warned or why.cause in RunningStats.outages):
                if why.hint is Hint.OUTAGE:
                    RunningStats.outages.add(why.cause)
                self._warn("runs plain", why)
        elif why.advice and not is_expected and (lingering := self._lingering) is not None:
            lingering[why] += 1
            if lingering.total() >= max(LINGERING, self.compiled):
                self.warn_of_lingering(lingering.most_common()[0][0])

    def may_warn_of(self, why: Reason) -> bool:
        """Return whether the calls that run plain for a reason still count towards a warning."""
        return bool(why.advice) and self._lingering is not None

    def warn_of_lingering(self, why: Reason) -> None:
        """Warn that the function mostly runs plain, and stop counting towards that warning."""
        self._lingering = None
        stack = self.specialized.stack if self.specialized and why is reasons.UNREPEATED else ()
        self._warn("mostly runs plain", Failure(why.cause, advice.ForCaller(why.advice), stack))

    def _warn(self, outcome: str, failure: Failure) -> None:
        self.warned[failure.cause] = failure.copy()
        message = self._message(outcome, failure)
        logger.info("%s", message)
        warnings.warn(message, FallbackWarning, stacklevel=origin.caller_level())

    def details(self, failure: Failure) -> list[str]:
        """Return the lines that say where a failure was met. The last one says what to do."""
        definition = [self.definition] if self.definition else []
        # The user's line is where it was met, else the definition or the call.
        place = (
            origin.innermost_of_user(failure.stack)
            or origin.innermost_of_user(definition)
            or origin.innermost_of_user(origin.stack_of(sys._getframe()))
            or self.definition
        )
        lines = [f"at {place.quoted}"] if place else []
        foreign = _foreign(failure)
        if foreign and foreign[-1] != place:
            lines.append(f"inside {foreign[-1].quoted}")
        return [*lines, self.remedy(failure)]

    def remedy(self, failure: Failure, *, has_switches: bool = True) -> str:
        """Return the failure's advice, adapted to what the user is able to change.

        Libraries' array API switches matter only for a call that `has_switches`, as on tensors.
        """
        stack = [*filter(None, [self.definition]), *_foreign(failure)]
        remedy = advice.fitted(failure.advice, stack, has_switches=has_switches)
        if failure.hint is Hint.NEEDS_WAITING:
            remedy = f"{advice.FIRST} {remedy}".strip()
        return advice.ForCaller(remedy or advice.EXPLAIN)

    def _message(self, outcome: str, failure: Failure) -> str:
        head = f"{self.name} {outcome} because {failure.cause}."
        return "\n  ".join([head, *self.details(failure)])


def _foreign(failure: Failure) -> list[origin.Location]:
    """Return the stack of a failure, without xpcompile's own frames."""
    return [frame for frame in failure.stack if not is_own_file(frame.filename)]
