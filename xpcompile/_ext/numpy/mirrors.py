"""Keeps a flipped copy equal to its source, since torch has no views with a negative step."""

import weakref
from dataclasses import dataclass

from torch import Tensor

from xpcompile._core.ir.blocks import Value
from xpcompile._core.trace.tracer import Tracer


@dataclass(eq=False)
class Mirror:
    """A copy that stands for a reversed view. It lives as long as a proxy for some part of it."""

    copy: Tensor
    source: Tensor
    axes: list[int]
    #: The mirror that `source` is a part of, if any.
    parent: object


class Mirrors:
    """The mirrors of one trace. A compiler drops the updates that nothing reads."""

    def __init__(self, graph: Tracer) -> None:
        self._graph = graph
        self._alive: list[weakref.ref[Mirror]] = []
        #: For each copy that there has been, the value whose memory NumPy's view lies in.
        self.owners: dict[Value, Value] = {}

    def add(self, source: Tensor, axes: list[int], parent: object) -> Mirror:
        mirror = Mirror(source.flip(axes), source, axes, parent)
        self._alive.append(weakref.ref(mirror))
        base = self._base(source)
        self.owners[self._base(mirror.copy)] = self.owners.get(base, base)
        return mirror

    def update(self, written: Tensor) -> None:
        """Pass a change on from each copy to its source, and from each source to its copies."""
        graph = self._graph
        self._alive = [x for x in self._alive if x() is not None]
        waiting = [x for ref in self._alive if (x := ref())]
        waiting = [x for x in waiting if graph.homes[self._base(x.copy)] in graph.open]
        changed = [written]
        for tensor in changed if waiting else ():  # The list grows, as each update is a change.
            for mirror in list(waiting):
                for a, b in ((mirror.copy, mirror.source), (mirror.source, mirror.copy)):
                    if mirror in waiting and self._base(a) is self._base(tensor):
                        changed.append(b.copy_(a.flip(mirror.axes)))
                        waiting.remove(mirror)

    def _base(self, tensor: Tensor) -> Value:
        base: Value = self._graph.value_of(tensor).base
        return base
