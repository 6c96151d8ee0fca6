"""Serves the JAX calls of one function.

A number among the arguments is first traced as a constant. Once it changes, it is traced as an
array if the function allows that, so nothing needs marking as static.
"""

import threading
import time
from collections.abc import Hashable, Iterator, Sequence

import jax

from xpcompile._core import context, reasons
from xpcompile._core.aliases import Args, Kwargs
from xpcompile._core.errors import Obstacle
from xpcompile._core.job import Compiler, Job
from xpcompile._core.ledger import SAVING_PER_OPERATION, Summary
from xpcompile._jax import options
from xpcompile._jax.engine import InlineEngine, is_staging
from xpcompile._jax.numbers import fits, is_faithful
from xpcompile._jax.parts import captured_by
from xpcompile._jax.trace import Trace
from xpcompile._jax.values import Arguments

_MAX_KEYS = 256
#: The types of the arrays, and the numbers that are constants.
_Signature = tuple[Hashable, Hashable]


def _signature(given: Arguments, dynamic: Sequence[int]) -> _Signature:
    types = [(x.shape, x.dtype, getattr(x, "weak_type", False)) for x in given.arrays]
    constants = [repr(x) for i, x in enumerate(given.numbers) if i not in dynamic or not fits(x)]
    return (*types, jax.dtypes.canonicalize_dtype(float)), tuple(constants)


class _Family:
    """The graphs for calls that differ only in their arrays and numbers."""

    def __init__(self, job: Job, given: Arguments) -> None:
        #: The positions of the numbers that must be constants.
        self.fixed = set(options.positions(job, given, "static"))
        self.identities = given.identities
        #: By the positions of the numbers that are inputs, and then by signature.
        self.outcomes: dict[tuple[int, ...], dict[_Signature, Trace | Obstacle]] = {}

    def find(self, given: Arguments) -> Trace | Obstacle | None:
        for dynamic, outcomes in list(self.outcomes.items()):
            outcome = outcomes.get(_signature(given, dynamic))
            if outcome is not None:
                return outcome
        return None

    def keep(self, given: Arguments, outcome: Trace | Obstacle) -> None:
        dynamic = outcome.dynamic if isinstance(outcome, Trace) else ()
        outcomes = self.outcomes.setdefault(dynamic, {})
        refused = [key for key, old in outcomes.items() if isinstance(old, Obstacle)]
        if len(refused) >= _MAX_KEYS:
            del outcomes[refused[0]]
        outcomes[_signature(given, dynamic)] = outcome

    def graphs(self, dynamic: tuple[int, ...] | None = None) -> list[tuple[_Signature, Trace]]:
        groups = self.outcomes.values() if dynamic is None else [self.outcomes.get(dynamic, {})]
        return [(key, x) for group in groups for key, x in group.items() if isinstance(x, Trace)]

    def candidates(self, given: Arguments, first: Sequence[float]) -> Iterator[tuple[int, ...]]:
        """Sets of numbers to make inputs, largest first: one that is unfit spoils a whole trace."""
        known = set().union(*self.outcomes)
        changed = {i for i, x in enumerate(given.numbers) if repr(x) != repr(first[i])}
        wanted = {i for i in (known | changed) - self.fixed if fits(given.numbers[i])}
        floats = {i for i in wanted if type(given.numbers[i]) is float}
        sets = [wanted, *(wanted - {i} for i in wanted - known), floats, known & wanted]
        for dynamic in dict.fromkeys(tuple(sorted(each)) for each in sets if each):
            yield dynamic
            self.fixed |= set(dynamic) - known if len(set(dynamic) - known) == 1 else set()


class JaxCompiler(Compiler):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        options.validate(job)
        self._families: dict[Hashable, _Family] = {}
        self._captured = captured_by(job.parameters.fn)
        self._lock = threading.RLock()

    def run(self, args: Args, kwargs: Kwargs) -> object:
        if jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            return self.job.plain_because(reasons.SWITCHED_OFF, args, kwargs)
        try:
            given = Arguments(args, kwargs, self._captured)
        except Obstacle as error:
            obstacle = error.detached()
        else:
            return self._serve(given, args, kwargs)
        return self.job.plain_because(obstacle, args, kwargs)

    def _serve(self, given: Arguments, args: Args, kwargs: Kwargs) -> object:
        if any(isinstance(x, jax.core.Tracer) for x in given.arrays):
            return self._inline(args, kwargs)
        family = self._families.get(given.key)
        graph = family and family.find(given)
        if (not isinstance(graph, Trace) or graph.flagged) and is_staging():
            return self._inline(args, kwargs)
        if not graph:
            with self._lock:
                family = self._family(given)
                graph = family.find(given) or self._compile(family, given)
        if isinstance(graph, Obstacle):
            return self.job.plain_because(graph, args, kwargs)
        holds, result = graph.run(given, given.numbers)
        if not holds:
            return self.job.plain_because(reasons.GUARDS_FAIL, args, kwargs, result)
        ledger = self.job.ledger
        ledger.compiled += 1
        ledger.saved += len(graph.jaxpr.eqns) * SAVING_PER_OPERATION
        return result

    def _inline(self, args: Args, kwargs: Kwargs) -> object:
        with context.changed(engine=InlineEngine() if is_staging() else None):
            return self.job.plain_because(reasons.TRANSFORMED, args, kwargs)

    def _family(self, given: Arguments) -> _Family:
        for key, family in list(self._families.items()):
            is_expired = any(identity.get() is None for identity in family.identities)
            if is_expired or (not family.graphs() and len(self._families) > _MAX_KEYS):
                self.job.ledger.graphs -= len(family.graphs())
                del self._families[key]
        if given.key not in self._families:
            self._families[given.key] = _Family(self.job, given)
        return self._families[given.key]

    def _compile(self, family: _Family, given: Arguments) -> Trace | Obstacle:
        job, args, kwargs = self.job, given.args, given.kwargs
        outcome: Trace | Obstacle
        started = time.perf_counter()
        try:
            job.ledger.require_room()
            graph = self._generalise(family, given) or Trace(job, (), given)
            with job.ledger.compiling(job.describe(args, kwargs), "another object was passed"):
                graph.compile(given)
        except Obstacle as obstacle:
            outcome = obstacle.detached()
        else:
            outcome = graph
            guards = [name for name, _ in job.parameters.named(args, kwargs)]
            callbacks = ["callback"] if graph.has_callbacks else []
            size = len(graph.jaxpr.eqns)
            job.ledger.graph = Summary("jax.jit", size, guards, callbacks, str(graph.jaxpr))
        family.keep(given, outcome)
        job.ledger.saved -= time.perf_counter() - started
        return outcome

    def _generalise(self, family: _Family, given: Arguments) -> Trace | None:
        """A graph that takes the numbers that have changed as inputs, if one can be trusted."""
        types = _signature(given, ())[0]
        statics = sorted(family.graphs(()), key=lambda item: item[0][0] != types)
        for (static_types, _), static in statics[:1]:
            for dynamic in family.candidates(given, static.numbers):
                try:
                    graph = Trace(self.job, dynamic, given)
                except Obstacle:
                    continue
                if is_faithful(graph, static, given, same_types=static_types == types):
                    return graph
        return None
