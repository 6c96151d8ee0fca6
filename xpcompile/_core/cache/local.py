"""The graphs that are compiled in this process, for a caller that waits."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import TYPE_CHECKING

from xpcompile._core.backend.options import TorchOptions
from xpcompile._core.function.job import Job
from xpcompile._core.function.stats import Summary
from xpcompile._core.trace.fitting import REFUSED, dynamic_axes
from xpcompile._core.trace.trace import Confirmed, Trace
from xpcompile._core.util.errors import Failure

if TYPE_CHECKING:
    from xpcompile._core.cache.compiled import CompiledGraph


class LocalGraphs:
    """The graphs of one function, by the structure of their traces."""

    def __init__(self, job: Job, options: TorchOptions) -> None:
        self._stats, self._options = job.stats, options
        self._by_structure: dict[Hashable, list[CompiledGraph]] = {}

    def find(self, confirmed: Confirmed) -> CompiledGraph:
        """Return a graph that fits a trace, and compile one if need be. Raises a `Failure`."""
        from xpcompile._core.cache.compiled import CompiledGraph  # This imports Dynamo.

        trace, stats = confirmed.trace, self._stats
        family = self._by_structure.setdefault(trace.structure, [])
        for graph in family:
            if graph.fitting.fits(trace):
                return graph
        stats.require_room()
        account = functools.partial(stats.compiling, confirmed.arguments, confirmed.novelty)
        graph = CompiledGraph(
            trace.graph, trace.layouts, dynamic_axes(trace), self._options, account
        )
        if not graph.fitting.fits(trace):
            raise Failure(REFUSED)
        family.append(graph)
        stats.graph = _summary(trace, graph)
        return graph


def _summary(trace: Trace, graph: CompiledGraph) -> Summary:
    names = list(dict.fromkeys(x.name for x in trace.notes.host_calls))
    text = f"{graph.compilation.text}\n\n{graph.fitting.source(trace, graph.program)}".lstrip()
    guarded = list(trace.labels)
    if reads := len(trace.notes.path):
        guarded.append(f"{reads} {'value' if reads == 1 else 'values'} read from the data")
    return Summary("trace", graph.compilation.operations, guarded, names, text)
