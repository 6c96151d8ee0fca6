"""The control flow of a function as a tree, and which variables are still needed at each place.

Everything between the control flow is a `Snippet`: a small function that shares its variables with
all the others.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

Names: TypeAlias = frozenset[str]
#: A stretch of source, from one line and column up to another.
Span: TypeAlias = tuple[tuple[int, int], tuple[int, int]]

#: The hidden variables: the `Jump` that is under way, and what the function returns.
JUMP, RESULT = "the way out", "the result"
NOTHING: Names = frozenset()


class Junction(NamedTuple):
    """Where a test stands in the source, and the code that each outcome leads to."""

    test: Span
    if_true: Span | None
    if_false: Span | None


@dataclass(frozen=True)
class Snippet:
    """A statement or expression that runs as a function, and the variables that it involves."""

    #: Its place among the function's snippets.
    index: int
    line: int
    #: The variables that it may read, is sure to read, and is sure to compute with.
    reads: Names = NOTHING
    needs: Names = NOTHING
    uses: Names = NOTHING
    #: Those that it has only as operands, as in ``x + 1`` and ``x < y``.
    operands: Names = NOTHING
    #: Those that it assigns.
    assigns: Names = NOTHING
    is_while_test: bool = False

    def live_before(self, after: Names) -> Names:
        return after - self.assigns | self.reads


@dataclass(eq=False)
class Jump:
    """A target of ``break``, ``continue`` or ``return``. While under way, it skips statements."""

    #: The variables that are needed where it lands.
    live: Names = NOTHING
    #: Whether it leaves the loop around it, as all but ``continue`` do.
    is_exit: bool = True


RETURNED = Jump(frozenset([RESULT]))


@dataclass(eq=False)
class Statement:
    """A node of the tree, with the variables that are live around it."""

    line: int
    #: The variables that are needed before it, and after it if it does not jump.
    before: Names = field(default=NOTHING, kw_only=True)
    after: Names = field(default=NOTHING, kw_only=True)
    #: Whether it is sure to lead to a ``raise`` or a warning.
    is_doomed: bool = field(default=False, kw_only=True)

    def analyse(self) -> Names:
        """Return the variables that are live before it, given `after`."""
        raise NotImplementedError


Suite: TypeAlias = Sequence[Statement]


def analyse(block: Suite, after: Names) -> Names:
    """Fill in what is live around each node, and return what is at the start."""
    for node in reversed(block):
        node.after = after
        after = node.before = node.analyse()
    return after


@dataclass(eq=False)
class Simple(Statement):
    """A statement without control flow of its own."""

    snippet: Snippet
    #: For the statement that assigns the target of a ``for``: the hidden variable with the item.
    item: str | None = None

    def analyse(self) -> Names:
        return self.snippet.live_before(self.after) | ({self.item} if self.item else NOTHING)


@dataclass(eq=False)
class Goto(Statement):
    """A ``break``, a ``continue``, or a ``return`` whose value is computed at the end."""

    jump: Jump

    def analyse(self) -> Names:
        return self.jump.live


@dataclass(eq=False)
class Return(Statement):
    """A ``return`` that computes its value."""

    value: Snippet

    def analyse(self) -> Names:
        return self.value.reads


@dataclass(eq=False)
class Raise(Statement):
    """A ``raise`` or a failed ``assert``. Its variables are not live, since no block runs it."""

    #: ``None`` for an ``assert``.
    statement: Snippet | None

    def analyse(self) -> Names:
        return NOTHING


@dataclass(eq=False)
class If(Statement):
    """An ``if``, or an ``assert``, which has no `junction`."""

    test: Snippet
    body: Suite
    orelse: Suite
    junction: Junction | None

    def analyse(self) -> Names:
        return self.test.live_before(
            analyse(self.body, self.after) | analyse(self.orelse, self.after)
        )


@dataclass(eq=False)
class Compound(Statement):
    """A ``with``, ``try`` or ``match``. Python runs it, and calls back for its blocks."""

    statement: Snippet
    blocks: list[Suite]
    #: Whether it has one block, which always runs.
    is_straight: bool

    def analyse(self) -> Names:
        inner = [analyse(block, self.after) for block in self.blocks]
        return self.statement.reads.union(NOTHING if self.is_straight else self.after, *inner)


@dataclass(eq=False)
class Loop(Statement):
    """A ``while`` or ``for``, whose cycle of header and body a graph's loop may cut elsewhere.

    It runs ``header; head; while ...: tail; header; head``, where the body is ``head; tail``. So a
    test near the top of the body can be the loop's own condition, which is quicker than a branch.
    """

    #: The test of a ``while``, or the iterable of a ``for``.
    header: Snippet
    #: For a ``for``, the hidden variable with the current item.
    item: str | None
    head: Suite = ()
    tail: Suite = ()
    orelse: Suite = ()
    broken: Jump = field(default_factory=Jump)
    continued: Jump = field(default_factory=lambda: Jump(is_exit=False))
    #: The jump for when the header ends the loop. Without an ``else``, it is `broken`.
    exhausted: Jump = field(default_factory=Jump)
    #: The variables that the body assigns, and whether more than one test may end the loop.
    assigns: Names = NOTHING
    has_exit: bool = False
    #: The variables that the body assigns only with an operator such as ``+=``.
    updates: Names = NOTHING

    @property
    def live_in_tail(self) -> Names:
        return self.tail[0].before

    def analyse(self) -> Names:
        self.broken.live = self.after
        self.exhausted.live = analyse(self.orelse, self.after)
        top = self.exhausted.live | ({self.item} if self.item else NOTHING)
        while True:
            self.continued.live = top
            inside = analyse([*self.head, *self.tail], top) | self.exhausted.live
            more = top | (inside if self.item else self.header.live_before(inside))
            if more == top:
                return self.header.live_before(top - {self.item}) if self.item else top
            top = more


def always_jumps(block: Suite) -> bool:
    last = block[-1] if block else None
    if isinstance(last, If):
        return always_jumps(last.body) and always_jumps(last.orelse)
    return isinstance(last, (Goto, Return, Raise))
