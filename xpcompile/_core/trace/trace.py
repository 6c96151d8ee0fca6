"""A finished trace: a prologue, a graph and an epilogue. All three are data, and need no torch."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from types import CodeType
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from xpcompile._core.ir import primitives
from xpcompile._core.ir.blocks import Graph
from xpcompile._core.ir.expressions import Constant, Expression, Variable
from xpcompile._core.ir.numbers import NumberPrologue, Position
from xpcompile._core.ir.prologue import Prologue
from xpcompile._core.ir.template import Template
from xpcompile._core.state.walk import Change
from xpcompile._core.util.errors import Failure
from xpcompile._core.util.origin import Location

if TYPE_CHECKING:
    from torch import Tensor

    from xpcompile._core.runtime.host import HostCall

#: A size or stride of an input: a number, or what the `NumberPrologue` calls it.
Extent: TypeAlias = int | Expression


@dataclass(eq=False, kw_only=True)
class Notes:
    """What the tracer learns about a call, apart from its graph."""

    #: For each parameter of the graph, a variable of the prologue or a constant tensor.
    inputs: list[Variable | Constant] = field(default_factory=list)
    #: Those of the constants that are older than the call, but that the guards cannot reach.
    unguarded: list[Tensor] = field(default_factory=list)
    host_calls: list[HostCall] = field(default_factory=list)
    #: The values that Python has read from the data, in order, and where it read them.
    path: list[str] = field(default_factory=list)
    reads: list[list[Location]] = field(default_factory=list)
    #: The failure to raise if Python has computed with a float that it read from the data.
    float_read: Failure | None = None
    #: What callbacks have changed, and what is therefore not guarded.
    volatile: list[Change] = field(default_factory=list)
    #: Whether torch has warned. Many of its warnings come only once.
    torch_warned: bool = False
    #: Whether the user's code has branched on the data.
    user_branches: bool = False
    #: The functions of libraries that have looped on the data, with their callers and helpers.
    to_rewrite: frozenset[CodeType] = frozenset()
    #: Whether a result is an input, or a view of one, on some path. That path runs plain.
    may_return_input: bool = False
    #: Whether the graph works on whole arrays where the call works on what a mask selects.
    has_masks: bool = False
    #: Whether work has been left out. Values from then on have the right types, and no more.
    is_cut_short: bool = False
    #: The user's functions that have run.
    codes: list[CodeType] = field(default_factory=list)


@dataclass(eq=False)
class DynamicInputs:
    """How the prologue computes with dynamic sizes and numbers, and what it makes for the graph."""

    prologue: NumberPrologue
    #: The sizes and strides of each input of the graph.
    extents: list[tuple[tuple[Extent, ...], tuple[Extent, ...]]]
    #: The definition of each input that is no argument, by its variable.
    made: dict[str, Expression]
    #: What each name among `extents` may depend on.
    origins: dict[str, frozenset[Position]]
    #: Whether the prologue gets only sizes and integers, so that its results are worth caching.
    is_discrete: bool


@dataclass(eq=False)
class Trace:
    """All that is needed to compile a call, and to serve others like it. It holds no argument."""

    prologue: Prologue
    graph: Graph
    epilogue: Template
    notes: Notes
    #: The settings of the array library. Their method ``now`` gives the present ones.
    settings: Any
    #: The layout of each input of the graph, and that of each array which the prologue checks.
    layouts: list[Any]
    guarded: dict[str, Any]
    #: The user's names for the things that are guarded.
    labels: list[str]
    #: The variables for the tensors that can be reached through one argument alone, each with its
    #: position among the leaves. A retrace can pass copies of those.
    given: Mapping[str, int]
    dynamic: DynamicInputs | None = None
    #: This is equal for traces that one compiled graph may serve.
    structure: Hashable = None
    #: Returns an equivalent prologue that takes a shortcut.
    quicken: Callable[[Prologue], Prologue] = lambda prologue: prologue

    @property
    def has_loop(self) -> bool:
        return any(node.op is primitives.while_loop for node in self.graph.block.all_nodes())


class Confirmed(NamedTuple):
    """A trace that is to be compiled, with what the log and the stats say about that."""

    trace: Trace
    #: The call's arguments in words, and why it needs a graph if none of those has changed.
    arguments: Mapping[str, str]
    novelty: str
