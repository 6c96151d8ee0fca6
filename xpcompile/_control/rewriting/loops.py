"""Runs a loop in Python while nothing depends on the data, and traces the rest as one loop."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from xpcompile._control.rewriting import branches
from xpcompile._control.rewriting.branches import Merger, Outcome, fork, on_jump
from xpcompile._control.rewriting.effects import Snapshot
from xpcompile._control.rewriting.frames import Tracing
from xpcompile._control.rewriting.nodes import JUMP, Block, Loop, Names
from xpcompile._control.rewriting.stage import Bail, Leaf, Traced, Truth
from xpcompile._control.rewriting.values import (
    Either,
    Picture,
    Place,
    is_same,
    merged,
    narrowed,
    options_of,
)
from xpcompile._numbers.stand_ins import followed, value_of

#: A loop of up to this many steps is unrolled, if it has a fixed count and no other way out.
_SHORT = 8
#: And one that cannot be traced as a loop may go on for this many after a test on the data.
_MAX_GUARDED_STEPS = 64
#: How often a step is run before the loop, and how often it is traced, for the types to settle.
_MAX_PEELED, _MAX_PASSES = 2, 8
_END: Any = object()


@dataclass(frozen=True)
class Counting:
    """A ``range`` whose ends may be stand-ins. That of ``itertools.count`` has no `stop`."""

    start: Leaf
    stop: Leaf
    step: int

    def __iter__(self) -> Iterator[int]:
        if self.stop is None:
            return itertools.count(int(self.start), self.step)
        return iter(range(self.start, self.stop, self.step))

    def is_short(self) -> bool:
        is_fixed = type(self.start) is type(self.stop) is int
        return is_fixed and len(range(self.start, self.stop, self.step)) <= _SHORT


class Unshared(NamedTuple):
    """An iterator that nothing but its loop can advance."""

    items: Iterable[object]


class Looping:
    """One execution of a loop. `header` gives the iterable of a ``for``, or tests a ``while``."""

    def __init__(
        self, tracing: Tracing, loop: Loop, header: Callable[[], Any], run: Callable[[Block], None]
    ) -> None:
        self._tracing, self._frame, self._loop = tracing, tracing.frame, loop
        self._header, self._run = header, run
        self._is_unrolled = loop in tracing.unrolling.loops
        self._counting: Counting | None = None

    def execute(self) -> None:
        """Leaves the jump that has ended the loop under way."""
        if self._loop.item is None:
            return self._while()
        items = self._header()
        is_short = type(items) is Counting and items.is_short() and not self._loop.has_exit
        if type(items) is not Counting or is_short or self._is_unrolled:
            return self._unrolled(items)
        self._counting = items
        self._enter(self._count(items.start))
        if items.stop is not None:
            self._counting = replace(items, stop=self._tracing.stage.follower.loosened(items.stop))
        self._rest(peeled=0)

    # One step

    def _count(self, counter: Leaf) -> Truth:
        assert self._counting is not None and self._loop.item is not None
        stop, step = self._counting.stop, self._counting.step
        self._frame[self._loop.item] = counter
        return stop is None or (counter < stop if step > 0 else counter > stop)

    def _enter(self, goes_on: Truth) -> None:
        """The outcome of the header, and then the head of the body."""
        loop = self._loop

        def end() -> None:
            self._frame[JUMP] = loop.exhausted

        def head() -> None:
            self._run(loop.head)

        fork(self._tracing, goes_on, head, end, loop.live_in_tail, is_lopsided=True)

    def _step(self) -> None:
        tracing = self._tracing
        before, tracing.loosens = tracing.loosens, not self._is_unrolled
        try:
            self._run(self._loop.tail)
            on_jump(tracing, self._loop.continued, lambda: None, self._loop.continued.live)
            on_jump(tracing, None, self._again, self._loop.live_in_tail, is_lopsided=True)
        finally:
            tracing.loosens = before

    def _again(self) -> None:
        if self._counting is None:
            return self._enter(self._header())
        self._enter(self._count(self._frame[self._loop.item or ""] + self._counting.step))

    # In Python

    def _while(self) -> None:
        """A loop that has only counted so far may be computing a size, which Python needs."""
        frame, stage = self._frame, self._tracing.stage
        self._enter(self._header())
        for steps in itertools.count(1):
            if frame[JUMP] is not None:
                break
            self._step()
            has_arrays = any(stage.type_of(frame[name]) for name in self._loop.assigns)
            if (has_arrays or steps > _SHORT) and not self._is_unrolled:
                break
        self._rest(peeled=0)

    def _unrolled(self, items: Any) -> None:
        tracing, frame, loop = self._tracing, self._frame, self._loop
        is_shared = isinstance(items, Iterator)
        iterator = iter(items.items if type(items) is Unshared else items)
        guarded = 0
        while None in options_of(frame[JUMP]):
            guarded += frame[JUMP] is not None
            if is_shared and (guarded or tracing.is_speculative):
                tracing.refuse("the data decides how far an iterator is advanced")
            if guarded > _MAX_GUARDED_STEPS:
                remedy = "Count with range, and index arrays with the counter."
                tracing.refuse("a long loop over Python's objects depends on the data", remedy)
            if (item := next(iterator, _END)) is _END:
                return on_jump(tracing, None, lambda: self._enter(False), loop.live_in_tail)

            def step(item: object = item) -> None:
                frame[loop.item or ""] = item
                self._run([*loop.head, *loop.tail])
                on_jump(tracing, loop.continued, lambda: None, loop.continued.live - {loop.item})

            on_jump(tracing, None, step, loop.continued.live - {loop.item})

    def _to_the_end(self) -> None:
        self._frame[JUMP] = _settled(self._frame[JUMP])
        while self._frame[JUMP] is None:
            self._step()

    # In the graph

    def _rest(self, peeled: int, older: Snapshot | None = None) -> None:
        tracing = self._tracing
        if None not in options_of(self._frame[JUMP]):
            return
        if tracing.stage.is_for_real:
            return self._to_the_end()
        tracing.unrolling.traced.add(self._loop)
        try:
            _Settling(self, tracing, self._loop, older).trace(peeled)
        except BaseException as error:
            if not isinstance(error, Bail):
                tracing.unrolling.blamed = tracing.unrolling.blamed or self._loop
            raise

    def least(self) -> tuple[str, int] | None:
        """The counter, and what it is known never to be below."""
        now = self._frame[self._loop.item or ""]
        is_rising = self._counting is not None and self._counting.step > 0
        return (self._loop.item or "", now) if is_rising and type(now) is int else None


def _settled(value: Any) -> Any:
    return value._xp.by_key[value_of(value._xp.tag)] if type(value) is Either else value


class _Settling:
    """Traces a step until the variables that it is given cover those that it leaves."""

    def __init__(
        self, looping: Looping, tracing: Tracing, loop: Loop, older: Snapshot | None
    ) -> None:
        self._looping, self._tracing, self._frame, self._loop = (
            looping,
            tracing,
            tracing.frame,
            loop,
        )
        self._snapshot = tracing.snapshot()
        self._older = older or self._snapshot
        self._entry = self._frame.live_variables(loop.live_in_tail)
        #: The variables that a step may read.
        self._read: Names = loop.live_in_tail | self._frame.program.always_live
        self._names = set(loop.assigns & self._entry.keys()) | {JUMP}
        self._merger = Merger(tracing, self._older, self._names)

    def trace(self, peeled: int) -> None:
        merger, tracing = self._merger, self._tracing
        whole = first = merger.picture(self._entry)
        for _ in range(_MAX_PASSES):
            given, params = whole.of(self._read), self._places(whole, self._read)
            if (outcome := self._attempt(whole, first, params)) is None:
                return self._never()
            self._names.update(branches.changed_names(self._entry, [outcome.variables]))
            first, last = merger.picture(self._entry), merger.picture(outcome.variables)
            before, whole = whole, merged([whole, last, first])
            clash = tracing.catalogue.clash(Picture(first.of(self._read)), last)
            is_new = any(not x <= first.kinds.get(at, x) for at, x in last.of(self._read).items())
            if is_new and peeled < (_MAX_PEELED if clash else 1):
                return self._peel(peeled)
            if clash:
                cause = f"{clash[0]} changes from step to step in {clash[1]}"
                tracing.refuse(cause, "Start it at its final dtype and shape.", clash[0])
            if whole.of(self._read) == given:
                return self._close(outcome, (first, last, whole), params)
        name = min(at[0] for at, x in whole.of(self._read).items() if x != before.kinds.get(at))
        tracing.refuse(branches.new_object(name), variable=name)

    def _places(self, whole: Picture, names: Iterable[str]) -> list[Place]:
        wanted = set(names)
        return [x for x in whole.leaves if x[0] in wanted and branches.has_say(x, whole)]

    def _attempt(self, whole: Picture, first: Picture, params: list[Place]) -> Outcome | None:
        tracing, least = self._tracing, self._looping.least()

        def step(leaves: list[Leaf]) -> Truth:
            inside = Picture(whole.of(self._read), dict(zip(params, leaves, strict=True)))
            variables = tracing.catalogue.build(inside)
            kept = {name: x for name, x in self._entry.items() if name in self._read}
            self._frame.become({**kept, **variables, JUMP: None})
            branches.name_arrays(tracing, variables)
            if least and (counter := followed(variables.get(least[0]))):
                counter.least = least[1]
            self._looping._step()
            return branches.is_running(self._frame[JUMP])

        samples = [first.leaves.get(place, whole.leaves[place]) for place in params]
        return branches.attempt(tracing, step, samples, self._loop.live_in_tail, self._snapshot)

    def _never(self) -> None:
        """Every step raises, so the graph holds only if there is none."""
        jump = self._frame[JUMP]
        if jump is None:
            raise Bail
        self._tracing.stage.expect(branches.negate(branches.is_running(jump)))
        self._frame[JUMP] = narrowed(jump, lambda x: x is not None)

    def _peel(self, peeled: int) -> None:
        """The first step gives some variable its kind, as when that starts as ``None``."""

        def step_and_rest() -> None:
            self._looping._step()
            self._looping._rest(peeled + 1, self._older)

        on_jump(self._tracing, None, step_and_rest, self._loop.live_in_tail)

    def _close(self, outcome: Outcome, pictures: tuple[Picture, ...], params: list[Place]) -> None:
        (first, last, whole), merger, stage = pictures, self._merger, self._tracing.stage
        running = self._tracing.catalogue.key_of(None)
        whole.kinds[JUMP,] -= {running}
        if not whole.kinds[JUMP,]:  # Nothing but an exception ends it.
            raise Bail

        def is_constant(place: Place) -> bool:
            leaves = [x.leaves[place] for x in (first, last) if place in x.leaves]
            return bool(leaves) and is_same(leaves[0], leaves[-1]) and merger.is_older(leaves[0])

        others = [x for x in self._places(whole, self._names) if x not in params]
        places = [*params, *(x for x in others if not is_constant(x))]

        def for_real() -> list[Leaf | None]:
            live = self._loop.live_in_tail
            return [False, *merger.for_real(self._looping._to_the_end, live, whole, places)]

        go = branches.is_running(self._entry[JUMP])
        carry = [go, *merger.filled(first, whole, places)]
        branches.name_arrays(self._tracing, self._entry)
        step = Traced(outcome.block, [outcome.value, *merger.filled(last, whole, places)])
        results = stage.repeat(step, carry, for_real)
        merger.finish(whole, dict(zip(places, results[1:], strict=True)), self._entry)
