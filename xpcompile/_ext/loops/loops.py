"""Runs a loop in Python while nothing depends on the data, and traces the rest as one loop."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from xpcompile._core.util.ownership import is_trusted
from xpcompile._ext.loops.branches import fork, on_jump
from xpcompile._ext.loops.either import current_option, options_of
from xpcompile._ext.loops.fixed_point import FixedPoint
from xpcompile._ext.loops.frames import LoopTracer
from xpcompile._ext.loops.nodes import JUMP, Loop, Suite
from xpcompile._ext.loops.snapshot import Snapshot
from xpcompile._ext.loops.stage import Bail, Leaf, Truth

#: A loop of up to this many iterations is unrolled, if it has a fixed count and no other exit.
_SHORT = 8
#: A loop that has to be unrolled may run this many more iterations after a test on the data.
_MAX_GUARDED_ITERATIONS = 64
_END: Any = object()


@dataclass(frozen=True)
class Counting:
    """A ``range`` whose ends may be proxies. That of ``itertools.count`` has no `stop`."""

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
        self,
        tracing: LoopTracer,
        loop: Loop,
        header: Callable[[], Any],
        run: Callable[[Suite], None],
    ) -> None:
        self._tracing, self._frame, self._loop = tracing, tracing.frame, loop
        self._header, self._run = header, run
        self._is_unrolled = loop in tracing.unrolling.loops
        self._counting: Counting | None = None

    def execute(self) -> None:
        """Run or trace the loop, and leave the jump that has ended it under way."""
        if self._loop.item is None:
            return self._while()
        items = self._header()
        is_short = type(items) is Counting and items.is_short() and not self._loop.has_exit
        if type(items) is not Counting or is_short or self._is_unrolled:
            return self._unrolled(items)
        # If the count is only a limit, the graph serves for 0 too. Otherwise it is better to guard
        # that there is a first iteration.
        loose = replace(items, stop=self._tracing.stage.symbolic.loosened(items.stop))
        self._counting = loose if self._loop.has_exit else items
        self._enter(self._count(items.start))
        self._counting = loose
        self.rest(peeled=0)

    # One iteration

    def _count(self, counter: Leaf) -> Truth:
        """Assign the counter, and return whether the loop goes on."""
        assert self._counting is not None and self._loop.item is not None
        stop, step = self._counting.stop, self._counting.step
        self._frame[self._loop.item] = counter
        return stop is None or (counter < stop if step > 0 else counter > stop)

    def _enter(self, goes_on: Truth) -> None:
        """Run the head of the body if the header says to go on, and else end the loop."""
        loop = self._loop

        def end() -> None:
            self._frame[JUMP] = loop.exhausted

        def head() -> None:
            self._run(loop.head)

        fork(self._tracing, goes_on, head, end, loop.live_in_tail, is_lopsided=True)

    def step(self) -> None:
        """Run one iteration, from the start of the tail to the end of the next head."""
        tracing = self._tracing
        with tracing.loosening(not self._is_unrolled):
            self._run(self._loop.tail)
            on_jump(tracing, self._loop.continued, lambda: None, self._loop.continued.live)
            on_jump(tracing, None, self._again, self._loop.live_in_tail, is_lopsided=True)

    def _again(self) -> None:
        if self._counting is None:
            return self._enter(self._header())
        self._enter(self._count(self._frame[self._loop.item or ""] + self._counting.step))

    # In Python

    def _while(self) -> None:
        """Run a ``while`` in Python until it assigns an array or gets long, and trace the rest.

        A loop that has only counted so far may be computing a size, which Python needs.
        """
        frame, stage = self._frame, self._tracing.stage
        with self._tracing.loosening(self._loop.has_exit and not self._is_unrolled):
            self._enter(self._header())
        for iterations in itertools.count(1):
            if frame[JUMP] is not None:
                break
            self.step()
            has_arrays = any(stage.type_of(frame[name]) for name in self._loop.assigns)
            if (has_arrays or iterations > _SHORT) and not self._is_unrolled:
                break
        self.rest(peeled=0)

    def _unrolled(self, items: Any) -> None:
        """Unroll a ``for``. After an exit on the data, each iteration is inside a branch."""
        tracing, frame, loop = self._tracing, self._frame, self._loop
        is_shared = isinstance(items, Iterator)
        iterator = iter(items.items if type(items) is Unshared else items)
        guarded = 0
        while None in options_of(frame[JUMP]):
            guarded += frame[JUMP] is not None
            if is_shared and (guarded or tracing.is_speculative):
                tracing.refuse("the data decides how far an iterator is advanced")
            if guarded > _MAX_GUARDED_ITERATIONS:
                remedy = "Count with range, and index arrays with the counter."
                tracing.refuse("a long loop over Python's objects depends on the data", remedy)
            if (item := next(iterator, _END)) is _END:
                return on_jump(tracing, None, lambda: self._enter(False), loop.live_in_tail)

            def iteration(item: object = item) -> None:
                frame[loop.item or ""] = item
                self._run([*loop.head, *loop.tail])
                on_jump(tracing, loop.continued, lambda: None, loop.continued.live - {loop.item})

            on_jump(tracing, None, iteration, loop.continued.live - {loop.item})

    def to_the_end(self) -> None:
        """Run the remaining iterations plain."""
        self._frame[JUMP] = current_option(self._frame[JUMP])
        while self._frame[JUMP] is None:
            self.step()

    # In the graph

    def rest(self, peeled: int, older: Snapshot | None = None) -> None:
        """Trace the remaining iterations as one loop.

        If some have been `peeled` off, `older` is the snapshot from before those.
        """
        tracing = self._tracing
        if None not in options_of(self._frame[JUMP]):
            return
        if tracing.stage.is_plain:
            return self.to_the_end()
        # Unrolled, a library's solver would only take long to outgrow the graph.
        may_unroll = not is_trusted(self._frame.fn) or (self._loop.item and not self._loop.has_exit)
        tracing.unrolling.traced.update([self._loop] if may_unroll else ())
        try:
            FixedPoint(self, tracing, self._loop, older).trace(peeled)
        except BaseException as error:
            if may_unroll and not isinstance(error, Bail):
                tracing.unrolling.blamed = tracing.unrolling.blamed or self._loop
            raise

    def least(self) -> tuple[str, int] | None:
        """Return the name of the counter and a lower bound for it, if one is known."""
        now = self._frame[self._loop.item or ""]
        is_rising = self._counting is not None and self._counting.step > 0
        return (self._loop.item or "", now) if is_rising and type(now) is int else None
