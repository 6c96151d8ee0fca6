"""The graphs of one function under ``when="auto"``: loaded, on disk, or requested."""

import functools
import os
from collections.abc import Mapping

from xpcompile._core.backend.options import STORABLE_BACKENDS, TorchOptions
from xpcompile._core.cache import interpreter, request, toolchain
from xpcompile._core.cache.future import GraphFuture, load
from xpcompile._core.cache.store import Store
from xpcompile._core.cache.stored import StoredGraph
from xpcompile._core.function.job import Job
from xpcompile._core.function.stats import logger
from xpcompile._core.trace.fitting import REFUSED, dynamic_axes
from xpcompile._core.trace.trace import Confirmed
from xpcompile._core.util import compat, interrupts
from xpcompile._core.util.errors import Failure, Hint, summary


class GraphCache:
    """Finds the graph for a trace in memory or on disk, or else requests it from the worker.

    A *family* is the graphs for traces with one structure. A dynamic trace may need several, since
    each holds only for the sizes that Dynamo's guards accept.
    """

    def __init__(self, job: Job, options: TorchOptions, compiler: str) -> None:
        self._stats, self._options, self._compiler = job.stats, options, compiler
        #: The futures of each family, by `request.family_name`.
        self._families: dict[str, list[GraphFuture]] = {}
        #: The names of the entries of the cache whose kernels could not be loaded here.
        self._unloadable: set[str] = set()

    def future(self, confirmed: Confirmed) -> GraphFuture:
        """Return a graph that fits a trace, or a pending one that may. Raises a `Failure`."""
        interpreter.require_support()
        trace, options, environ = confirmed.trace, self._options, os.environ.copy()
        chosen = options.backend, options.keywords, toolchain.variables(environ)
        name = request.family_name(trace.structure, trace.layouts, chosen)
        family = self._families.setdefault(name, [])
        for lost in [x for x in family if not x.is_pending and x.outcome is None]:
            family.remove(lost)
            self._stats.graphs -= 1
            self._stats.uncount_compile()
        if future := next((x for x in family if _may_fit(x, confirmed)), None):
            return future
        compiler = toolchain.compiler(environ)
        own_name = request.graph_name(name, trace.layouts, compiler)
        for known in family:
            if known.name == own_name or isinstance(known.outcome, Failure):
                known.graph()  # If its compile has failed, this says why.
                raise Failure(REFUSED)
        self._stats.require_room()
        future = self._find_on_disk(confirmed, name, own_name, compiler)
        if future is None:
            future = GraphFuture(own_name, skips_cache=own_name in self._unloadable)
            self._submit(future, confirmed, environ)
        family.append(future)
        self._stats.graphs += 1
        return future

    def load(self, confirmed: Confirmed) -> GraphFuture:
        """Return the `future`, with its kernels loaded unless it is pending.

        An entry of the cache that cannot be loaded is built again. Raises a `Failure`.
        """
        while not (future := self.future(confirmed)).is_pending:
            try:
                _ = future.graph().program
                break
            except Failure as failure:
                is_damaged = future.is_from_cache and isinstance(future.outcome, StoredGraph)
                if not (is_damaged and failure.hint is Hint.OUTAGE):
                    raise
            logger.info("cannot load the graph of %s from the cache", self._stats.name)
            self._unloadable.add(future.name)
            Store().discard(future.name)
            for family in self._families.values():
                family[:] = [x for x in family if x is not future]
            self._stats.graphs -= 1
        return future

    def refuse(self, name: str, failure: Failure) -> None:
        """Replace a graph by a failure in this process, since it has failed its validation."""
        for future in self._futures():
            if future.name == name:
                future.outcome = failure

    def import_what_is_needed(self) -> None:
        """Import Inductor if some graph cannot be loaded without it."""
        if any(future.needs_inductor for future in self._futures()):
            compat.load_inductor()

    def _futures(self) -> list[GraphFuture]:
        return [future for family in list(self._families.values()) for future in family]

    def _find_on_disk(
        self, confirmed: Confirmed, family: str, own_name: str, compiler: str
    ) -> GraphFuture | None:
        store = Store()
        if not store.is_private():
            _say_unsafe(str(store.root))
        # A machine without a compiler takes the graphs that any compiler has built.
        others = store.names(family) if dynamic_axes(confirmed.trace) or not compiler else []
        tried = {future.name for future in self._families[family]} | self._unloadable
        for name in (own_name, *(x for x in others if x.endswith(compiler))):
            graph = None if name in tried else load(store.read(name))
            if graph is not None and graph.fitting.fits(confirmed.trace):
                logger.info("found a graph of %s in the cache", self._stats.name)
                future = GraphFuture(name)
                future.outcome, future.is_from_cache = graph, True
                return future
        return None

    def _submit(
        self, future: GraphFuture, confirmed: Confirmed, environ: Mapping[str, str]
    ) -> None:
        from xpcompile._core.cache import compile_queue

        trace, backend = confirmed.trace, self._options.backend
        if not isinstance(backend, str) or backend not in STORABLE_BACKENDS:
            raise Failure(
                "the worker cannot hand back what its backend makes", hint=Hint.NEEDS_WAITING
            )
        parts = self._compiler, trace.graph, trace.layouts, trace.settings, dynamic_axes(trace)
        wanted = request.Request(*parts, backend, self._options.keywords, request.environment())
        try:
            data = request.dumps(wanted)
            self._stats.count_compile(confirmed.arguments, confirmed.novelty)
            compile_queue.submit(future, data, environ, Store(), self._report)
        except Exception as error:
            # An option's own pickling hooks may raise, and no thread starts while Python exits.
            interrupts.reraise(error)
            cause = f"it cannot be sent to the worker ({summary(error)})"
            raise Failure(cause, hint=Hint.NEEDS_WAITING) from None

    def _report(self, seconds: float | None, has_failed: bool) -> None:
        if seconds is None:
            self._stats.uncount_compile()
        else:
            self._stats.finish(seconds, has_failed=has_failed)


def _may_fit(future: GraphFuture, confirmed: Confirmed) -> bool:
    graph = future.outcome
    is_there = isinstance(graph, StoredGraph) and graph.fitting.fits(confirmed.trace)
    return future.is_pending or is_there


@functools.cache
def _say_unsafe(folder: str) -> None:
    logger.warning("The cache in %s is not used, because others can write to it.", folder)
