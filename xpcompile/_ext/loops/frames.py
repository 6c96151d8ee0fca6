"""The state of one trace of rewritten code: its calls in progress, and their variables."""

import inspect
from collections import deque
from collections.abc import Callable, Container, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import CellType, FunctionType
from typing import Any, NamedTuple, NoReturn, TypeAlias

from xpcompile._core.util import advice
from xpcompile._core.util.aliases import Function
from xpcompile._core.util.errors import Failure, Hint
from xpcompile._core.util.hooks import unwatched
from xpcompile._core.util.origin import Location
from xpcompile._core.util.ownership import users_function
from xpcompile._ext.dynamic.proxies import is_data_dependent
from xpcompile._ext.loops.either import UNSET, options_of, read_cell, write_cell
from xpcompile._ext.loops.nodes import JUMP, RESULT, Jump, Junction, Loop, Names, Snippet
from xpcompile._ext.loops.snapshot import Snapshot
from xpcompile._ext.loops.stage import Bail, Refusal, Stage, Truth
from xpcompile._ext.loops.translation import Translated, program_of
from xpcompile._ext.loops.values import Kinds

#: The outcomes of each test, by file and junction. ``None`` is one that the data decides.
Outcomes: TypeAlias = dict[tuple[str, Junction], set[bool | None]]


class CallFrame:
    """One call of `fn`. `collector` is a function that has all its variables in its closure."""

    def __init__(
        self, fn: FunctionType, program: Translated, collector: Any, snippets: Sequence[Function]
    ) -> None:
        self.fn, self.program, self.snippets = fn, program, snippets
        names, cells = collector.__code__.co_freevars, collector.__closure__ or ()
        self.cells: dict[str, CellType] = dict(zip(names, cells, strict=True))
        self.arguments = tuple(self.variables().values())
        self.cells[JUMP] = CellType(None)
        #: The running snippet, and the line on which each variable was last assigned.
        self.snippet = Snippet(-1, fn.__code__.co_firstlineno)
        self.assigned_on: dict[str, int] = {}
        #: How many of its loops are being traced.
        self.open_loops = 0
        #: The enclosing variables that are older than the trace, and are never assigned here.
        self.foreign: set[str] = set()

    def __getitem__(self, name: str) -> Any:
        return read_cell(self.cells[name]) if name in self.cells else UNSET

    def __setitem__(self, name: str, value: object) -> None:
        if value is not self[name] and name not in self.foreign:
            write_cell(self.cells.setdefault(name, CellType()), value)

    @unwatched
    def variables(self) -> dict[str, Any]:
        return {name: self[name] for name in self.cells}

    @unwatched
    def become(self, variables: Mapping[str, object]) -> None:
        """Assign `variables`, and unset all others, which are not needed any more."""
        for name in {*self.cells, *variables}:
            self[name] = variables.get(name, UNSET)

    @unwatched
    def live_variables(self, unless_jumping: Names | None) -> dict[str, Any]:
        """Return the variables that are still needed, or all if `unless_jumping` is ``None``.

        `unless_jumping` names those that are needed if no jump is under way.
        """
        if unless_jumping is None:
            return self.variables()
        jumps: list[Jump | None] = options_of(self[JUMP])
        names = self.program.always_live.union(
            [JUMP], *(jump.live if jump else unless_jumping for jump in jumps)
        )
        return {name: self[name] for name in sorted(names)}

    @unwatched
    def copy_keywords(self) -> None:
        """Replace the dict of ``**kwargs``, which is the call's own, by one that is not watched."""
        name = inspect.getargs(self.fn.__code__).varkw
        if name is not None and name in self.cells:
            self[name] = dict(self[name])

    def place(self, name: str = "") -> Location:
        """Return where a variable was last assigned, or else the line that is running."""
        return Location(self.fn.__code__.co_filename, self.assigned_on.get(name, self.snippet.line))


@dataclass
class Unrolling:
    """The loops that one trace unrolls, and those that may be to blame if it fails."""

    loops: Container[Hashable]
    #: Those that have been traced as loops, and the innermost in which the trace has failed.
    traced: set[Loop] = field(default_factory=set)
    blamed: Loop | None = None

    def diagnose(self, fn: object, failure: Failure) -> Failure:
        """Return a failure of the rewritten `fn`, with the loops that might work unrolled."""
        try:
            if function := users_function(fn):
                program_of(function)
        except Failure as unwritten:  # So it has run as it is, and has failed for that.
            is_own_loop = failure.hint is Hint.CONTROL_FLOW and not failure.suspects.functions
            failure = unwritten.copy() if is_own_loop else failure
        # Outside a loop, the cause may be a number that one computes, and that Python needs.
        counting = {loop for loop in self.traced if not (loop.item and loop.has_exit)}
        return failure.blaming(loops=frozenset([self.blamed] if self.blamed else counting))


class Expectations(NamedTuple):
    """The outcome that the graph expects of each test in a block, or ``None`` where it has both.

    The side that is expected has been traced once already, and then runs again. Its own tests are
    `known` by then, or else the time would double with each level of nesting.
    """

    made: list[bool | None]
    known: deque[bool | None]


class LoopTracer:
    """The state that all rewritten calls of a trace share. `split` is passed to each `Either`."""

    def __init__(self, stage: Stage, unrolling: Unrolling, split: Function) -> None:
        self.stage, self.unrolling = stage, unrolling
        self.kinds = Kinds(stage, split)
        self.frames: list[CallFrame] = []
        #: One for the whole call, and one for each open block.
        self.snapshots: list[Snapshot] = []
        self.outcomes: Outcomes = {}
        self.expectations = Expectations([], deque())
        #: Whether any variables have been merged.
        self.has_merged = False
        #: Whether a loop is under way, whose number of iterations no guard should depend on.
        self.loosens = False

    @property
    def frame(self) -> CallFrame:
        return self.frames[-1]

    @property
    def is_speculative(self) -> bool:
        """Whether what runs now may not run in the plain call, or not just once."""
        return len(self.snapshots) > 1 or self.stage.is_plain

    def knows(self, test: Truth) -> bool:
        """Return whether Python may branch on `test`."""
        return self.stage.is_plain or not is_data_dependent(test)

    def note_outcome(self, junction: Junction | None, test: Truth) -> None:
        if junction is not None and not self.stage.is_plain:
            key = self.frame.fn.__code__.co_filename, junction
            self.outcomes.setdefault(key, set()).add(None if is_data_dependent(test) else test)

    def stack(self, name: str = "") -> list[Location]:
        return [*(frame.place() for frame in self.frames[:-1]), self.frame.place(name)]

    def refuse(self, cause: str, remedy: str = "", variable: str = "") -> NoReturn:
        """End the trace with a failure, at the last assignment of `variable` if that is given."""
        raise Refusal(Failure(cause, remedy, self.stack(variable)))

    @unwatched
    def snapshot(self) -> Snapshot:
        """Return a snapshot of what the variables of the innermost call lead to."""
        frame = self.frame
        # A result that nothing else holds is a new object, which may be merged with others.
        roots = {RESULT: frame.arguments, "its function": frame.fn}
        return Snapshot(self.stage.run.state, frame.variables() | roots, frame.cells.values())

    @unwatched
    def reaches_either(self, *values: object) -> bool:
        """Return whether an `Either` with several values is in a closure or an object.

        One whose only other option is to be unset does no harm, since any use of that fails.
        """
        if not self.has_merged:
            return False
        facts = Snapshot(self.stage.run.state, {str(i): x for i, x in enumerate(values)}).facts
        return any(sum(x is not UNSET for x in options_of(fact.value)) > 1 for fact in facts)

    @contextmanager
    def without_effects(self, snapshot: Snapshot) -> Iterator[None]:
        """Refuse the code inside if it changes an object in `snapshot`."""
        self.snapshots.append(snapshot)
        try:
            yield
        except (Bail, Exception):  # The trace may go on without this branch.
            self.require_no_effect()
            raise
        else:
            self.require_no_effect()
        finally:
            self.snapshots.pop()

    def require_no_effect(self, *, is_quick: bool = False) -> None:
        """Refuse the function if an object in the innermost snapshot has changed."""
        if self.stage.is_plain or (found := self.snapshots[-1].changed(is_quick=is_quick)) is None:
            return
        name, changed = found.label.rstrip("."), found.value
        if not self.is_speculative:
            self.refuse(f"it changes {name}, a side effect", advice.CALLBACK)
        kind = type(changed).__name__
        subject = f"the {kind} in {name}" if kind in ("list", "set", "deque") else name
        instead = (
            "Write into an array of the full size"
            if kind == "list"
            else "Assign fields or variables"
        )
        self.refuse(
            f"it changes {subject} in a loop or branch that depends on the data",
            f"{instead}, or hand the values to xpcompile.callback.",
        )

    @contextmanager
    def loosening(self, loosens: bool) -> Iterator[None]:
        before, self.loosens = self.loosens, loosens
        try:
            yield
        finally:
            self.loosens = before

    def run_plain(self, run: Callable[[], object]) -> object:
        """Call `run` with its loops and branches run plain, after they have been traced."""
        self.stage.is_plain = True
        try:
            return run()
        finally:
            self.stage.is_plain = False
