"""Traces both sides of a test that depends on the data, and merges the variables they leave."""

from collections import deque
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from xpcompile._core.function.numbers import is_number
from xpcompile._core.util import interrupts
from xpcompile._core.util.hooks import unwatched
from xpcompile._core.util.ownership import is_trusted
from xpcompile._ext.dynamic.proxies import is_data_dependent, value_of
from xpcompile._ext.loops.either import UNSET, Either, narrowed, options_of
from xpcompile._ext.loops.frames import Expectations, LoopTracer
from xpcompile._ext.loops.nodes import JUMP, Names
from xpcompile._ext.loops.snapshot import Fields, Snapshot
from xpcompile._ext.loops.stage import Bail, BlockError, Leaf, Traced, Truth
from xpcompile._ext.loops.values import AbstractState, Place, is_same, is_tag, merged

#: The hidden variable for what a branch of an expression gives.
_VALUE = "its value"
Action = Callable[[], Any]


class TracedSide(NamedTuple):
    """A traced branch or loop body: its block, the variables live at its end, and its value."""

    block: Any
    variables: dict[str, Any]
    value: Any
    #: What it has changed in a way that cannot be merged: an object that has gained a field, or an
    #: exposed field that has a value of another kind.
    reshaped: str | None
    #: The `Expectations` of the tests in it.
    expected: list[bool | None]


def attempt(
    tracing: LoopTracer,
    action: Callable[[list[Leaf]], object],
    params: Sequence[Leaf],
    live: Names | None,
    snapshot: Snapshot,
    is_taken: bool,
) -> TracedSide | None:
    """Trace `action` as a block, and restore the variables. Return ``None`` if it would raise."""
    frame, fields = tracing.frame, snapshot.fields
    entry, reshaped = frame.variables() | fields.read(), None

    def traced(given: list[Leaf]) -> tuple[dict[str, Any], list[Leaf]]:
        nonlocal reshaped
        tracing.expectations = Expectations([], deque())
        try:
            with tracing.without_effects(snapshot):
                value = action(given)
                variables = frame.live_variables(live) | fields.read() | {_VALUE: value}
                changed = _only(variables, changed_names(entry, [variables]))
                state = tracing.kinds.abstract(changed, snapshot.reached)
            _require_no_holder(tracing, state)
            exposed = _only(entry, fields.exposed & changed.keys())
            before = tracing.kinds.abstract(exposed, snapshot.reached)
            reshaped = next((x for x in exposed if before.of([x]) != state.of([x])), None)
            return variables, list(state.leaves.values())
        except Bail:
            return {}, []
        except Exception as error:
            interrupts.reraise(error)
            if _is_pythons_own(error):
                return {}, []
            raise BlockError(error) from None
        finally:
            reshaped = fields.remove_added() or reshaped
            frame.become(fields.write(entry))

    outer = tracing.expectations
    try:
        block, variables = tracing.stage.trace(traced, params, is_taken)
        expected = tracing.expectations.made
    finally:
        tracing.expectations = outer
    value = variables.pop(_VALUE, None)
    return TracedSide(block, variables, value, reshaped, expected) if variables else None


@unwatched
def _require_no_holder(tracing: LoopTracer, state: AbstractState) -> None:
    """Refuse an object, such as a bound method, that would keep a container which is built anew."""
    for (name, *_), holder in state.kept.items() if state.rebuilt else ():
        facts = Snapshot(tracing.stage.run.state, {name: holder}).facts if name != JUMP else ()
        if any(id(fact.value) in state.rebuilt for fact in facts):
            tracing.refuse(f"{name} shares a container with another variable")


def _is_pythons_own(error: Exception) -> bool:
    """Return whether the plain call would raise it too, as for a variable that has no value yet."""
    is_about_none = isinstance(error, (AttributeError, TypeError)) and "NoneType" in str(error)
    return is_about_none or isinstance(error, (NameError, ZeroDivisionError))


@unwatched
def changed_names(entry: Mapping[str, object], ends: Iterable[Mapping[str, object]]) -> list[str]:
    """Return the variables that have another value at any of the `ends` than at `entry`."""
    found = {name for end in ends for name, x in end.items() if x is not entry.get(name, UNSET)}
    return sorted(found)


def _only(variables: Mapping[str, object], names: Container[str]) -> dict[str, object]:
    return {name: variables[name] for name in sorted(variables) if name in names}


class Merger:
    """Merges the variables and `fields` called `names`, as several paths leave them."""

    def __init__(
        self, tracing: LoopTracer, snapshot: Snapshot, fields: Fields, names: Container[str]
    ) -> None:
        self._tracing, self._older = tracing, snapshot.reached
        self._fields, self._names = fields, names

    @unwatched
    def abstract(self, variables: Mapping[str, object]) -> AbstractState:
        return self._tracing.kinds.abstract(_only(variables, self._names), self._older)

    def is_older(self, leaf: Leaf) -> bool:
        """Return whether a leaf has its value outside the blocks too."""
        return id(leaf) in self._older or (is_number(leaf) and not is_data_dependent(leaf))

    @unwatched
    def filled(
        self, abstract: AbstractState, whole: AbstractState, places: Sequence[Place]
    ) -> list[Leaf]:
        """Return a leaf for each place, with a blank where `abstract` has none. Those go unread."""
        stage = self._tracing.stage

        def blank(like: Leaf) -> Leaf:
            if is_number(like):
                return like.__class__(0)
            return stage.blank(like, [x for x, _ in self._older.values()])

        leaves = abstract.leaves
        return [leaves[x] if x in leaves else blank(whole.leaves[x]) for x in places]

    def run_plain(
        self, action: Action, live: Names | None, whole: AbstractState, places: Sequence[Place]
    ) -> list[Leaf | None]:
        """Run `action` plain, and return the value at each place, or ``None`` if it has none."""
        tracing = self._tracing
        value = tracing.run_plain(action)
        variables = tracing.frame.live_variables(live) | self._fields.read()
        real = self.abstract(variables | {_VALUE: value})
        for place, kinds in real.kinds.items():
            if not kinds <= whole.kinds.get(place, kinds):
                refuse_new_object(tracing, place[0])
        return [value_of(real.leaves.get(place)) for place in places]

    @unwatched
    def finish(
        self, whole: AbstractState, results: Mapping[Place, Leaf], others: Mapping[str, Any]
    ) -> Any:
        """Assign the merged variables, and those of `others` that are not among them."""
        tracing = self._tracing
        whole.leaves |= results
        variables = {**others, **tracing.kinds.build(whole)}
        value = variables.pop(_VALUE, None)
        tracing.frame.become(self._fields.write(variables))
        tracing.has_merged = True
        name_arrays(tracing, variables)
        return value


def refuse_new_object(tracing: LoopTracer, name: str) -> NoReturn:
    cause = f"{name} gets a new object in a loop or branch that depends on the data"
    tracing.refuse(cause, "Keep arrays and numbers in it, in containers of a fixed size.", name)


def refuse_reshaping(tracing: LoopTracer, name: str) -> NoReturn:
    cause = f"the data decides which fields {name} has, or which kind of value"
    tracing.refuse(cause, "Give it a value of the final kind before the loop or branch.")


def _leaves_loop(tracing: LoopTracer, side: TracedSide) -> bool:
    jumps = options_of(side.variables[JUMP])
    return tracing.frame.open_loops > 0 and all(x is not None and x.is_exit for x in jumps)


def _has_jumped(side: TracedSide) -> bool:
    return None not in options_of(side.variables[JUMP])


@unwatched
def name_arrays(tracing: LoopTracer, variables: Mapping[str, object]) -> None:
    """Tell the stage what the user calls each array, for its messages."""
    for name, value in variables.items():
        if tracing.stage.type_of(value) is not None:
            tracing.stage.name(value, name)


def has_say(place: Place, whole: AbstractState) -> bool:
    """Return whether a place carries information. The tag of a single kind does not."""
    return not is_tag(place) or len(whole.kinds[place[:-1]]) > 1


def fork(
    tracing: LoopTracer,
    test: Truth,
    if_true: Action,
    if_false: Action,
    live: Names | None = None,
    *,
    is_lopsided: bool = False,
    is_users: bool = False,
) -> Any:
    """Trace ``if_true() if test else if_false()``, and merge the variables of both sides.

    `live` is as for `CallFrame.live_variables`, and `is_lopsided` as for `Stage.choose`. If the
    branch `is_users`, its sides must agree in the dtypes and shapes of their arrays.
    """
    stage, frame = tracing.stage, tracing.frame
    if tracing.knows(test):
        return if_true() if value_of(test) else if_false()
    made, known = tracing.expectations

    def expecting(outcome: bool, side: TracedSide | None = None) -> Any:
        """Have the graph expect one outcome, and run that side as part of the present block."""
        made.append(outcome)
        known.extendleft(reversed(side.expected if side else ()))
        stage.expect(test if outcome else negate(test))
        return if_true() if outcome else if_false()

    if known and (outcome := known.popleft()) is not None:
        return expecting(outcome)
    snapshot, snippet = tracing.snapshot().with_fields(), frame.snippet
    entry, is_true = frame.variables() | snapshot.fields.values, bool(value_of(test))
    # A side that raises gets no block.
    if (first := attempt(tracing, lambda _: if_true(), [], live, snapshot, is_true)) is None:
        return expecting(False)
    if (second := attempt(tracing, lambda _: if_false(), [], live, snapshot, not is_true)) is None:
        return expecting(True, first)
    if first.reshaped or second.reshaped:  # As when it fills a cache.
        this, other = (first, second) if first.reshaped else (second, first)
        is_exit = is_users and _has_jumped(this) and not _has_jumped(other)
        if other.reshaped or is_exit or (stage.run.has_data and is_true != (this is first)):
            refuse_reshaping(tracing, str(this.reshaped))
        return expecting(this is first, this)
    made.append(None)
    ends = [end.variables | {_VALUE: end.value} for end in (first, second)]
    merger = Merger(tracing, snapshot, snapshot.fields, changed_names(entry, ends))
    a, b = map(merger.abstract, ends)
    # A library cannot be asked to make its sides agree, so it gets an `Either` instead.
    must_agree = is_users and ends[0][JUMP] is ends[1][JUMP] and not is_trusted(frame.fn)
    if must_agree and (clash := tracing.kinds.clash(a, b)):
        name = min(snippet.assigns, default=_VALUE) if clash[0] == _VALUE else clash[0]
        cause = f"two branches give {name} a different {clash[1]}"
        tracing.refuse(cause, "Give it the same dtype and shape in both.", clash[0])

    def differs(place: Place) -> bool:
        if place in a.leaves and place in b.leaves:
            return not is_same(a.leaves[place], b.leaves[place])
        return not merger.is_older(whole.leaves[place])

    def run_plain() -> list[Leaf | None]:
        return merger.run_plain(if_true if value_of(test) else if_false, live, whole, places)

    whole = merged([a, b])
    places = [place for place in whole.leaves if has_say(place, whole) and differs(place)]
    name_arrays(tracing, entry)
    these = Traced(first.block, merger.filled(a, whole, places), _leaves_loop(tracing, first))
    those = Traced(second.block, merger.filled(b, whole, places), _leaves_loop(tracing, second))
    results = stage.choose(test, (these, those), run_plain, is_lopsided=is_lopsided)
    frame.snippet = snippet
    return merger.finish(whole, dict(zip(places, results, strict=True)), ends[0] | ends[1])


def truth(tracing: LoopTracer, value: Any) -> Truth:
    """Return ``bool(value)``, as a proxy if it depends on the data."""
    stage = tracing.stage
    if type(value) is Either:
        return split(tracing, value, lambda option: truth(tracing, option), None)
    if stage.is_plain:
        return bool(value)
    if is_data_dependent(value) and value.__class__ not in (bool, np.bool_):
        value = value != 0
    if is_data_dependent(value):
        return stage.symbolic.from_data(bool(value_of(value)), value._xpc.holder)
    array = stage.type_of(value)
    is_single = array is not None and all(size == 1 for size in array.shape)
    return stage.truth(value) if is_single else bool(value)


def negate(test: Truth) -> Truth:
    return test == 0 if is_data_dependent(test) else not test


def is_option(either: Either, option: object) -> Truth:
    """Return whether `option` is the one that `either` has, as a proxy."""
    tag, by_key, _ = either._xpc
    return tag == next(key for key, x in by_key.items() if x is option)


def is_running(jump: Any) -> Truth:
    """Return whether no jump is under way, given the value of the `JUMP` variable."""
    may_be_running = type(jump) is Either and any(x is None for x in options_of(jump))
    return is_option(jump, None) if may_be_running else jump is None


def split(
    tracing: LoopTracer, either: Either, fn: Callable[[Any], object], live: Names | None
) -> Any:
    """Trace `fn` on each option of `either`, and return the merged result."""
    first = options_of(either)[0]
    rest = narrowed(either, lambda x: x is not first)

    def on(value: object) -> object:
        if value is UNSET:
            raise Bail
        return split(tracing, value, fn, live) if type(value) is Either else fn(value)

    return fork(tracing, is_option(either, first), lambda: on(first), lambda: on(rest), live)


def on_jump(
    tracing: LoopTracer,
    jump: object,
    action: Action,
    live: Names | None,
    *,
    is_lopsided: bool = False,
) -> None:
    """If `jump` is under way, end it and run `action`. For ``None``, run that if no jump is."""
    frame = tracing.frame
    current = frame[JUMP]

    def landing() -> None:
        frame[JUMP] = None
        action()

    def passing() -> None:
        frame[JUMP] = narrowed(current, lambda x: x is not jump)

    if current is jump:
        landing()
    elif any(x is jump for x in options_of(current)):
        fork(tracing, is_option(current, jump), landing, passing, live, is_lopsided=is_lopsided)
