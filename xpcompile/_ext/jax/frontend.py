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

from xpcompile._core.function import context, reasons
from xpcompile._core.function.job import Compiler, Job
from xpcompile._core.function.stats import SAVING_PER_OPERATION, Summary
from xpcompile._core.util.aliases import Args, Kwargs
from xpcompile._core.util.errors import Failure, NeedsRewriting
from xpcompile._core.util.ownership import users_function
from xpcompile._ext.jax import options
from xpcompile._ext.jax.engine import InlineEngine, is_staging
from xpcompile._ext.jax.inlined import inline_rewritten
from xpcompile._ext.jax.parts import captured_by
from xpcompile._ext.jax.trace import NEEDS_DATA, JaxTrace, NeedsValue
from xpcompile._ext.jax.values import Arguments
from xpcompile._ext.loops.attempts import with_retries
from xpcompile._ext.loops.frames import Unrolling
from xpcompile._ext.loops.prospects import MANY_OPERATIONS, may_loop

_MAX_KEYS = 256
#: A graph with what its script has computed for a call, or why there is none.
_Found = tuple[JaxTrace, Args] | Failure


def _signature(given: Arguments, dynamic: Sequence[int]) -> Hashable:
    """The types of the arrays, and the numbers that are constants."""
    types = [(x.shape, x.dtype, getattr(x, "weak_type", False)) for x in given.arrays]
    constants = [repr(x) for i, x in enumerate(given.numbers) if i not in dynamic]
    return *types, jax.dtypes.canonicalize_dtype(float), *constants


def _is_unrolled(graph: JaxTrace, fn: FunctionType) -> bool:
    """Whether a loop may have made a graph large, or tied it to a number that changes."""
    is_tied = bool(graph.prologue.specializations) or any(
        not line.name for line in graph.prologue.lines
    )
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
        self._graphs: dict[tuple[int, ...], dict[Hashable, list[JaxTrace]]] = {}
        self._refused: dict[Hashable, Failure] = {}
        self.size = 0

    def find(self, given: Arguments) -> _Found | None:
        for dynamic, by_signature in list(self._graphs.items()):
            for graph in by_signature.get(_signature(given, dynamic), ()):
                if (numbers := graph.numbers_for(given)) is not None and graph.dependencies.hold():
                    return graph, numbers
        return self._refused.get(_signature(given, ())) if self._refused else None

    def keep(self, given: Arguments, graph: JaxTrace) -> None:
        by_signature = self._graphs.setdefault(graph.dynamic, {})
        by_signature.setdefault(_signature(given, graph.dynamic), []).append(graph)
        self.size += 1

    def refuse(self, given: Arguments, failure: Failure) -> None:
        if len(self._refused) >= _MAX_KEYS:
            del self._refused[next(iter(self._refused))]
        self._refused[_signature(given, ())] = failure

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
        except Failure as error:
            failure = error.detached()
        else:
            return self._serve(given, args, kwargs)
        return self.job.plain_because(failure, args, kwargs)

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
        if isinstance(found, Failure):
            return self.job.plain_because(found, args, kwargs)
        graph, numbers = found
        holds, result = graph.run(given, numbers)
        if holds is None:
            return self._inline(args, kwargs)
        if not holds:
            return self.job.plain_because(reasons.GUARDS_FAIL, args, kwargs, result)
        stats = self.job.stats
        stats.compiled += 1
        stats.saved += len(graph.jaxpr.eqns) * SAVING_PER_OPERATION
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
            except Failure as failure:
                error.add_note(f"xpcompile cannot trace it either, because {failure.cause}.")
            raise

    def _family(self, given: Arguments) -> _Family:
        for key, family in list(self._families.items()):
            is_expired = any(identity.get() is None for identity in family.identities)
            if is_expired or (not family.size and len(self._families) > _MAX_KEYS):
                self.job.stats.graphs -= family.size
                del self._families[key]
        if given.key not in self._families:
            self._families[given.key] = _Family(self.job, given)
        return self._families[given.key]

    def _compile(self, family: _Family, given: Arguments) -> _Found:
        job, args, kwargs = self.job, given.args, given.kwargs
        started = time.perf_counter()
        try:
            job.stats.require_room()
            graph, numbers = self._best(family, given)
            with job.stats.compiling(
                job.describe(args, kwargs), "an object that it gets or reads has changed"
            ):
                graph.compile(given, numbers)
        except Failure as failure:
            family.refuse(given, refusal := failure.detached())
            return refusal
        finally:
            job.stats.saved -= time.perf_counter() - started
        guards = [name for name, _ in job.parameters.named(args, kwargs)]
        callbacks = ["callback"] if graph.has_callbacks else []
        size = len(graph.jaxpr.eqns)
        job.stats.graph = Summary("jax.jit", size, guards, callbacks, str(graph.jaxpr))
        family.keep(given, graph)
        return graph, numbers

    def _best(self, family: _Family, given: Arguments) -> tuple[JaxTrace, Args]:
        """A trace of the function as it is, or rewritten if its control flow calls for that."""
        fn, fixed = users_function(self.job.parameters.fn), set(family.fixed)
        found: _Found
        try:
            found = self._most_general(family, given, None)
        except NeedsRewriting as failure:
            found = failure.as_final()
        if fn is not None and (isinstance(found, Failure) or _is_unrolled(found[0], fn)):
            needed, family.fixed = family.fixed, fixed
            try:
                return with_retries(fn, functools.partial(self._most_general, family, given))
            except Failure as failure:
                family.fixed = needed
                found = failure.detached() if isinstance(found, Failure) else found
        if isinstance(found, Failure):
            raise found
        return found

    def _most_general(
        self, family: _Family, given: Arguments, unrolling: Unrolling | None
    ) -> tuple[JaxTrace, Args]:
        """A trace that follows as many as it can of the numbers that have changed.

        A rewritten one follows the others too, since a tolerance or a limit is likely to.
        """
        followed = functools.partial(family.followed, given, every=unrolling is not None)
        watches_path = bool(followed()) and not unrolling
        exact = JaxTrace(self.job, (), given, watches_path=watches_path, unrolling=unrolling)
        too_large: set[int] = set()
        while dynamic := tuple(i for i in followed() if i not in too_large):
            try:
                graph = self._following(dynamic, given, exact)
            except NeedsValue as failure:
                integers = {i for i in dynamic if isinstance(given.numbers[i], Integral)}
                family.fixed |= failure.positions or integers or set(dynamic)
                self.job.stats.specialized = failure.detached()
                continue
            if graph.too_large:
                too_large |= graph.too_large
                continue
            if (computed := graph.numbers_for(given)) is None:  # It catches an error, say.
                break
            for specialize in graph.prologue.specializations[:1]:
                self.job.stats.specialized = specialize.failure()
            return graph, computed
        return exact, ()

    def _following(self, dynamic: tuple[int, ...], given: Arguments, exact: JaxTrace) -> JaxTrace:
        """Some of JAX takes only a real array, and some needs a value. Raises `NeedsValue`."""

        def attempt(*, converts_early: bool) -> JaxTrace:
            graph = JaxTrace(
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
            return attempt(converts_early=True) if graph.prologue.specializations else graph
        return graph
