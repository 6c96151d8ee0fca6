"""A graph that has been requested, and may not have arrived yet."""

import pickle

from xpcompile._core.cache.stored import StoredGraph
from xpcompile._core.util import interrupts
from xpcompile._core.util.errors import Failure


class GraphFuture:
    """The graph called `name`, or the failure of its compile, once it is no longer pending.

    A future that is neither pending nor has an outcome was lost in a fork.
    """

    def __init__(self, name: str, *, skips_cache: bool = False) -> None:
        self.name = name
        #: Whether the file on disk is known to be unusable, and whether the outcome is from disk.
        self.skips_cache, self.is_from_cache = skips_cache, False
        self.is_pending = False
        self.outcome: StoredGraph | Failure | None = None

    @property
    def needs_inductor(self) -> bool:
        return isinstance(self.outcome, StoredGraph) and self.outcome.needs_inductor

    def graph(self) -> StoredGraph:
        """Return the graph, which must have arrived, or raise the `Failure` of its compile."""
        assert self.outcome is not None
        if isinstance(self.outcome, Failure):
            raise self.outcome.copy()
        return self.outcome


def load(data: bytes | None) -> StoredGraph | None:
    """Unpickle a graph from the disk cache. Return ``None`` if it is missing or damaged."""
    try:
        graph = None if data is None else pickle.loads(data)
    except Exception as error:  # Whatever is wrong with an entry, it is built anew.
        interrupts.reraise(error)
        return None
    return graph if isinstance(graph, StoredGraph) else None
