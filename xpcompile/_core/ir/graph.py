"""A whole graph: what a recording yields, and what each pass takes and returns."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from xpcompile._core.ir.blocks import Block, Value
from xpcompile._core.ir.printer import Printer


@dataclass(frozen=True, eq=False)
class Graph:
    """Graphs that compute the same way are equal. One without symbolic sizes can be pickled."""

    block: Block
    #: The parameters that require grad.
    tracked: frozenset[Value] = frozenset()
    #: Real tensors for the last parameters.
    constants: tuple[torch.Tensor, ...] = ()
    #: The positions of the inputs that are lazy conjugates. The graph takes what they are views of.
    conjugated: tuple[int, ...] = ()
    #: For a NumPy call: the values that may be NaN or infinite, as `primitives.tolerate` has them.
    tolerated: Mapping[Value, str] | None = None
    #: Whether the first result says if the others count.
    flagged: bool = False
    #: The positions of the inputs whose new values are the last results.
    mutated: tuple[int, ...] = ()
    #: Makes the call's results of the inputs and the graph's results, if any of them are views.
    views: Block | None = None

    def __str__(self) -> str:
        return Printer().write(self.block).text()

    def operations(self) -> int:
        return sum(1 for _ in self.block.all_nodes())

    def digest(self) -> str:
        """A hash that is the same in every process."""
        params = [(repr(x.spec), x in self.tracked) for x in self.block.params]
        views = self.views and Printer().write(self.views).text()
        data = [x.tolist() for x in self.constants]
        parts = str(self), params, data, self.conjugated, self.flagged, self.mutated, views
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Graph) and self.digest() == other.digest()

    def __hash__(self) -> int:
        return hash(self.digest())
