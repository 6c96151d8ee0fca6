"""Traces a loop's body until the kinds of the variables that it gets cover those it leaves."""

from collections.abc import Iterable
from typing import Protocol

from xpcompile._core.function.arguments import ATOMS
from xpcompile._ext.dynamic.proxies import symbol_of
from xpcompile._ext.loops import branches
from xpcompile._ext.loops.branches import Merger, TracedSide, on_jump
from xpcompile._ext.loops.either import current_option, narrowed
from xpcompile._ext.loops.frames import LoopTracer
from xpcompile._ext.loops.nodes import JUMP, Loop, Names
from xpcompile._ext.loops.snapshot import Snapshot
from xpcompile._ext.loops.stage import Bail, Leaf, Traced, Truth
from xpcompile._ext.loops.values import AbstractState, Place, is_same, merged

#: To reach a fixed point: how many iterations may be peeled off, and how often a body is traced.
_MAX_PEELED, _MAX_PASSES = 2, 8


class _Iterations(Protocol):
    """The part of `Looping` that `FixedPoint` uses."""

    def step(self) -> None: ...
    def rest(self, peeled: int, older: Snapshot | None) -> None: ...
    def to_the_end(self) -> None: ...
    def least(self) -> tuple[str, int] | None: ...


class FixedPoint:
    """Traces a loop, whose carry has each variable that the body changes and that is live."""

    def __init__(
        self, looping: _Iterations, tracing: LoopTracer, loop: Loop, older: Snapshot | None
    ) -> None:
        self._looping, self._loop = looping, loop
        self._tracing, self._frame = tracing, tracing.frame
        self._snapshot = tracing.snapshot().with_fields()
        self._older, self._fields = older or self._snapshot, self._snapshot.fields
        self._entry = self._frame.live_variables(loop.live_in_tail) | self._fields.values
        #: The variables that an iteration may read.
        self._read: Names = loop.live_in_tail.union(
            self._frame.program.always_live, self._fields.values
        )
        # An array that is only updated in place stays the same object, and so needs no merging.
        kept = {x for x in loop.updates if tracing.stage.is_mutable(self._entry.get(x))}
        self._names = set(loop.assigns & self._entry.keys()) - kept | {JUMP}
        # An object from a peeled iteration is carried by value, so all its holders must be too.
        before = self._older.fields
        born = {id(x) for name, x in before.read().items() if x is not before.values[name]}
        self._names.update(
            name
            for name, x in self._fields.values.items()
            if id(x) in born and type(x) not in ATOMS
        )
        self._merger = Merger(tracing, self._older, self._fields, self._names)

    def trace(self, peeled: int) -> None:
        """Retrace the body until the kinds of the carried variables reach a fixed point.

        Of the abstract states, `first` is from before the loop, `last` from after an iteration, and
        `whole` is the union of all so far. `peeled` counts the iterations that have been peeled
        off.
        """
        merger, tracing = self._merger, self._tracing
        whole = first = merger.abstract(self._entry)
        for _ in range(_MAX_PASSES):
            given, params = whole.of(self._read), self._places(whole, self._read)
            if (outcome := self._attempt(whole, first, params)) is None:
                return self._never()
            if outcome.reshaped and peeled < _MAX_PEELED:
                return self._peel(peeled)
            if outcome.reshaped:
                branches.refuse_reshaping(tracing, outcome.reshaped)
            self._names.update(branches.changed_names(self._entry, [outcome.variables]))
            first, last = merger.abstract(self._entry), merger.abstract(outcome.variables)
            before, whole = whole, merged([whole, last, first])
            clash = tracing.kinds.clash(AbstractState(first.of(self._read)), last)
            is_new = any(not x <= first.kinds.get(at, x) for at, x in last.of(self._read).items())
            if is_new and peeled < (_MAX_PEELED if clash else 1):
                return self._peel(peeled)
            if clash:
                cause = f"{clash[0]} changes from step to step in {clash[1]}"
                tracing.refuse(cause, "Start it at its final dtype and shape.", clash[0])
            if whole.of(self._read) == given:
                return self._close(outcome, (first, last, whole), params)
        name = min(at[0] for at, x in whole.of(self._read).items() if x != before.kinds.get(at))
        branches.refuse_new_object(tracing, name)

    def _places(self, whole: AbstractState, names: Iterable[str]) -> list[Place]:
        wanted = set(names)
        return [x for x in whole.leaves if x[0] in wanted and branches.has_say(x, whole)]

    def _attempt(
        self, whole: AbstractState, first: AbstractState, params: list[Place]
    ) -> TracedSide | None:
        tracing, least = self._tracing, self._looping.least()

        def body(leaves: list[Leaf]) -> Truth:
            inside = AbstractState(whole.of(self._read), dict(zip(params, leaves, strict=True)))
            variables = tracing.kinds.build(inside)
            kept = {name: x for name, x in self._entry.items() if name in self._read}
            self._frame.become(self._fields.write({**kept, **variables, JUMP: None}))
            branches.name_arrays(tracing, variables)
            if least and (counter := symbol_of(variables.get(least[0]))):
                counter.least = least[1]
            self._looping.step()
            return branches.is_running(self._frame[JUMP])

        samples = [first.leaves.get(place, whole.leaves[place]) for place in params]
        live, is_taken = self._loop.live_in_tail, current_option(self._entry[JUMP]) is None
        return branches.attempt(tracing, body, samples, live, self._snapshot, is_taken)

    def _never(self) -> None:
        """Have the graph expect that the loop is not entered, since every iteration raises."""
        jump = self._frame[JUMP]
        if jump is None:
            raise Bail
        self._tracing.stage.expect(branches.negate(branches.is_running(jump)))
        self._frame[JUMP] = narrowed(jump, lambda x: x is not None)

    def _peel(self, peeled: int) -> None:
        """Trace one iteration before the loop, for a variable that starts as ``None``, say."""

        def peel_and_go_on() -> None:
            self._looping.step()
            self._looping.rest(peeled + 1, self._older)

        on_jump(self._tracing, None, peel_and_go_on, self._loop.live_in_tail)

    def _close(
        self, outcome: TracedSide, states: tuple[AbstractState, ...], params: list[Place]
    ) -> None:
        """Add the loop to the graph, and assign its results to the variables."""
        (first, last, whole), merger, stage = states, self._merger, self._tracing.stage
        running = self._tracing.kinds.key_of(None)
        whole.kinds[JUMP,] -= {running}
        if not whole.kinds[JUMP,]:  # Nothing but an exception ends it.
            raise Bail

        def is_constant(place: Place) -> bool:
            leaves = [x.leaves[place] for x in (first, last) if place in x.leaves]
            return bool(leaves) and is_same(leaves[0], leaves[-1]) and merger.is_older(leaves[0])

        others = [x for x in self._places(whole, self._names) if x not in params]
        places = [*params, *(x for x in others if not is_constant(x))]

        def run_plain() -> list[Leaf | None]:
            return merger.run_plain(
                self._looping.to_the_end, self._loop.live_in_tail, whole, places
            )

        go = branches.is_running(self._entry[JUMP])
        carry = merger.filled(first, whole, places)
        branches.name_arrays(self._tracing, self._entry)
        body = Traced(outcome.block, [outcome.value, *merger.filled(last, whole, places)])
        results = stage.repeat(body, go, carry, run_plain)
        merger.finish(whole, dict(zip(places, results, strict=True)), self._entry)
