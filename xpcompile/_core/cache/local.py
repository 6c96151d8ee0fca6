"""The graphs that are compiled in this process, for a caller that waits."""

import functools
import pkgutil
from collections.abc import Hashable

from xpcompile._core.backend.options import TorchOptions
from xpcompile._core.cache.stored import Compiler, StoredGraph
from xpcompile._core.function.job import Job
from xpcompile._core.function.stats import Summary
from xpcompile._core.trace.fitting import REFUSED, dynamic_axes
from xpcompile._core.trace.trace import Confirmed, Trace
from xpcompile._core.util.errors import Failure


class LocalGraphs:
    """One function's graphs, by the structure of their traces. `compiler` names a `Compiler`."""

    def __init__(self, job: Job, options: TorchOptions, compiler: str) -> None:
        self._stats, self._options, self._compiler = job.stats, options, compiler
        self._by_structure: dict[Hashable, list[StoredGraph]] = {}

    def find(self, confirmed: Confirmed) -> StoredGraph:
        """Return a graph that fits a trace, and compile one if need be. Raises a `Failure`."""
        trace, stats = confirmed.trace, self._stats
        family = self._by_structure.setdefault(trace.structure, [])
        for graph in family:
            if graph.fitting.fits(trace):
                return graph
        stats.require_room()
        account = functools.partial(stats.compiling, confirmed.arguments, confirmed.novelty)
        compiler: Compiler = pkgutil.resolve_name(self._compiler)  # This imports Dynamo.
        parts = trace.graph, trace.layouts, dynamic_axes(trace)
        graph = compiler(*parts, self._options, account, is_portable=False)
        if not graph.fitting.fits(trace):
            raise Failure(REFUSED)
        family.append(graph)
        stats.graph = _summary(trace, graph)
        return graph


def _summary(trace: Trace, graph: StoredGraph) -> Summary:
    names = list(dict.fromkeys(x.name for x in trace.notes.host_calls))
    text = f"{graph.text}\n\n{graph.fitting.source(trace, graph.program)}".lstrip()
    guarded = list(trace.labels)
    if reads := len(trace.notes.path):
        guarded.append(f"{reads} {'value' if reads == 1 else 'values'} read from the data")
    return Summary("trace", graph.operations, guarded, names, text, trace.has_loop)
