"""Serves the JAX calls of one function.

A number among the arguments is first traced as a constant. Once it changes, it is followed as
far as the function allows, so nothing needs marking as static.
"""

import functools
import threading
import time
from collections.abc import Hashable, Sequence
from contextlib import suppress
from numbers import Integral
from types import FunctionType

import jax

from xpcompile._control.rewriting.attempts import with_retries
from xpcompile._control.rewriting.frames import Unrolling
from xpcompile._control.rewriting.prospects import MANY_OPERATIONS, may_loop
from xpcompile._core import context, reasons
from xpcompile._core.aliases import Args, Kwargs
from xpcompile._core.errors import NeedsRewriting, Obstacle
from xpcompile._core.job import Compiler, Job
from xpcompile._core.ledger import SAVING_PER_OPERATION, Summary
from xpcompile._core.ownership import users_function
from xpcompile._jax import options
from xpcompile._jax.engine import InlineEngine, is_staging
from xpcompile._jax.inlined import inline_rewritten
from xpcompile._jax.parts import captured_by
from xpcompile._jax.trace import NEEDS_DATA, NeedsValue, Trace
from xpcompile._jax.values import Arguments

_MAX_KEYS = 256
#: A graph with what its script has computed for a call, or why there is none.
_Found = tuple[Trace, Args] | Obstacle


def _signature(given: Arguments, dynamic: Sequence[int]) -> Hashable:
    """The types of the arrays, and the numbers that are constants."""
    types = [(x.shape, x.dtype, getattr(x, "weak_type", False)) for x in given.arrays]
    constants = [repr(x) for i, x in enumerate(given.numbers) if i not in dynamic]
    return *types, jax.dtypes.canonicalize_dtype(float), *constants


def _is_unrolled(graph: Trace, fn: FunctionType) -> bool:
    """Whether a loop may have made a graph large, or tied it to a number that changes."""
    is_tied = bool(graph.script.pins) or any(not line.name for line in graph.script.lines)
    return (is_tied or len(graph.jaxpr.eqns) > MANY_OPERATIONS) and may_loop(fn)


class _Family:
    """The graphs for calls that differ only in their arrays and numbers."""

    def __init__(self, job: Job, given: Arguments) -> None:
        #: The positions of the numbers that must be constants, and of those that have changed.
        self.fixed = set(options.positions(job, given, "static"))
        self._changed: set[int] = set()
        self._first = list(map(repr, given.numbers))
        self.identities = given.identities
        #: By the positions of the numbers that are followed, and then by signature.
        self._graphs: dict[tuple[int, ...], dict[Hashable, list[Trace]]] = {}
        self._refused: dict[Hashable, Obstacle] = {}
        self.size = 0

    def find(self, given: Arguments) -> _Found | None:
        for dynamic, by_signature in list(self._graphs.items()):
            for graph in by_signature.get(_signature(given, dynamic), ()):
                if (numbers := graph.numbers_for(given)) is not None and graph.dependencies.hold():
                    return graph, numbers
        return self._refused.get(_signature(given, ())) if self._refused else None

    def keep(self, given: Arguments, graph: Trace) -> None:
        by_signature = self._graphs.setdefault(graph.dynamic, {})
        by_signature.setdefault(_signature(given, graph.dynamic), []).append(graph)
        self.size += 1

    def refuse(self, given: Arguments, obstacle: Obstacle) -> None:
        if len(self._refused) >= _MAX_KEYS:
            del self._refused[next(iter(self._refused))]
        self._refused[_signature(given, ())] = obstacle

    def followed(self, given: Arguments, *, every: bool) -> tuple[int, ...]:
        """Take note of a call, and say which of its numbers a graph should leave open."""
        self._changed.update(i for i, x in enumerate(given.numbers) if repr(x) != self._first[i])
        wanted = set(range(len(given.numbers))) if every else self._changed
        return tuple(sorted(wanted - self.fixed))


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
        if jax.config.jax_debug_nans or jax.config.jax_debug_infs:  # type: ignore[attr-defined]
            return self.job.plain_because(reasons.STRICT_ERRORS, args, kwargs)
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
        found = family.find(given) if family else None
        if (not isinstance(found, tuple) or found[0].has_callbacks) and is_staging():
            return self._inline(args, kwargs)
        if found is None:
            with self._lock:
                family = self._family(given)
                found = family.find(given) or self._compile(family, given)
        if isinstance(found, Obstacle):
            return self.job.plain_because(found, args, kwargs)
        graph, numbers = found
        holds, result = graph.run(given, numbers)
        if holds is None:
            return self._inline(args, kwargs)
        if not holds:
            return self.job.plain_because(reasons.GUARDS_FAIL, args, kwargs, result)
        ledger = self.job.ledger
        ledger.compiled += 1
        ledger.saved += len(graph.jaxpr.eqns) * SAVING_PER_OPERATION
        return result

    def _inline(self, args: Args, kwargs: Kwargs) -> object:
        try:
            with context.changed(engine=InlineEngine() if is_staging() else None):
                return self.job.plain_because(reasons.TRANSFORMED, args, kwargs)
        except NEEDS_DATA as error:
            if (fn := users_function(self.job.parameters.fn)) is None:
                raise
            try:
                return inline_rewritten(self.job, fn, args, kwargs)
            except Obstacle as obstacle:
                error.add_note(f"xpcompile cannot trace it either, because {obstacle.cause}.")
            raise

    def _family(self, given: Arguments) -> _Family:
        for key, family in list(self._families.items()):
            is_expired = any(identity.get() is None for identity in family.identities)
            if is_expired or (not family.size and len(self._families) > _MAX_KEYS):
                self.job.ledger.graphs -= family.size
                del self._families[key]
        if given.key not in self._families:
            self._families[given.key] = _Family(self.job, given)
        return self._families[given.key]

    def _compile(self, family: _Family, given: Arguments) -> _Found:
        job, args, kwargs = self.job, given.args, given.kwargs
        started = time.perf_counter()
        try:
            job.ledger.require_room()
            graph, numbers = self._best(family, given)
            with job.ledger.compiling(
                job.describe(args, kwargs), "an object that it gets or reads has changed"
            ):
                graph.compile(given, numbers)
        except Obstacle as obstacle:
            family.refuse(given, refusal := obstacle.detached())
            return refusal
        finally:
            job.ledger.saved -= time.perf_counter() - started
        guards = [name for name, _ in job.parameters.named(args, kwargs)]
        callbacks = ["callback"] if graph.has_callbacks else []
        size = len(graph.jaxpr.eqns)
        job.ledger.graph = Summary("jax.jit", size, guards, callbacks, str(graph.jaxpr))
        family.keep(given, graph)
        return graph, numbers

    def _best(self, family: _Family, given: Arguments) -> tuple[Trace, Args]:
        """A trace of the function as it is, or rewritten if its control flow calls for that."""
        fn, fixed = users_function(self.job.parameters.fn), set(family.fixed)
        found: _Found
        try:
            found = self._most_general(family, given, None)
        except NeedsRewriting as obstacle:
            found = obstacle.as_final()
        if fn is not None and (isinstance(found, Obstacle) or _is_unrolled(found[0], fn)):
            needed, family.fixed = family.fixed, fixed
            try:
                return with_retries(fn, functools.partial(self._most_general, family, given))
            except Obstacle as obstacle:
                family.fixed = needed
                found = obstacle.detached() if isinstance(found, Obstacle) else found
        if isinstance(found, Obstacle):
            raise found
        return found

    def _most_general(
        self, family: _Family, given: Arguments, unrolling: Unrolling | None
    ) -> tuple[Trace, Args]:
        """A trace that follows as many as it can of the numbers that have changed.

        A rewritten one follows the others too, since a tolerance or a limit is likely to.
        """
        followed = functools.partial(family.followed, given, every=unrolling is not None)
        watches_path = bool(followed()) and not unrolling
        exact = Trace(self.job, (), given, watches_path=watches_path, unrolling=unrolling)
        too_large: set[int] = set()
        while dynamic := tuple(i for i in followed() if i not in too_large):
            try:
                graph = self._following(dynamic, given, exact)
            except NeedsValue as obstacle:
                integers = {i for i in dynamic if isinstance(given.numbers[i], Integral)}
                family.fixed |= obstacle.positions or integers or set(dynamic)
                self.job.ledger.pinned = obstacle.detached()
                continue
            if graph.too_large:
                too_large |= graph.too_large
                continue
            if (computed := graph.numbers_for(given)) is None:  # It catches an error, say.
                break
            for pin in graph.script.pins[:1]:
                self.job.ledger.pinned = pin.obstacle()
            return graph, computed
        return exact, ()

    def _following(self, dynamic: tuple[int, ...], given: Arguments, exact: Trace) -> Trace:
        """Some of JAX takes only a real array, and some needs a value. Raises `NeedsValue`."""

        def attempt(*, converts_early: bool) -> Trace:
            graph = Trace(
                self.job,
                dynamic,
                given,
                watches_path=not exact.unrolling,
                converts_early=converts_early,
                unrolling=exact.unrolling,
            )
            graph.require_like(exact)
            return graph

        try:
            graph = attempt(converts_early=False)
        except NeedsValue:
            with suppress(NeedsValue):
                return attempt(converts_early=True)
            raise
        with suppress(NeedsValue):
            return attempt(converts_early=True) if graph.script.pins else graph
        return graph
