"""Traces ``while_loop``, ``scan`` and ``cond`` as nodes with nested blocks.

A body or branch is first run speculatively, to trace it: callbacks stay silent, and it ends before
it would change anything. Then the whole construct runs plain, with tracing paused.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np

from xpcompile._core.control import carries
from xpcompile._core.control.eager import EagerEngine, fail
from xpcompile._core.control.engine import Branch, Step, match_branches
from xpcompile._core.function import context
from xpcompile._core.ir import primitives
from xpcompile._core.ir.blocks import Block
from xpcompile._core.ir.expressions import Constant
from xpcompile._core.runtime.host import HostCall
from xpcompile._core.state.facts import Fact, contents
from xpcompile._core.state.templates import callback_template
from xpcompile._core.state.walk import Change, PythonState
from xpcompile._core.trace.monitor import Monitor
from xpcompile._core.trace.run import Abort, side_effect, warned
from xpcompile._core.trace.tracer import Tracer
from xpcompile._core.util import containers, interrupts
from xpcompile._core.util.aliases import Args, Array, Function
from xpcompile._core.util.errors import BranchMismatchError, Failure, Hint, summary

T = TypeVar("T")


class TracingEngine(EagerEngine):
    """The engine for control flow, checks and callbacks while a call is traced.

    A subclass says how the results of two branches are joined.
    """

    def __init__(self, tracer: Tracer, monitor: Monitor) -> None:
        super().__init__()
        self.tracer, self.monitor = tracer, monitor
        self._random = _numpy_generator()
        self._has_callbacks = False

    def knows(self, value: Array) -> bool:
        return not self.tracer.run.active

    def inlined(self, fn: Function) -> Function:
        return self.tracer.inlined(fn)

    def repeat(self, step: Step, go: Array, carry: list[Array]) -> list[Array] | None:
        block, results = self._speculate(step, carry, self._is_true(go), is_loop=True)
        with self.tracer.run.pause():
            if block is not None and not all(map(carries.same_type, carry, results[1:])):
                return None

        def run() -> list[Array]:
            again, state = go, carry
            while again:
                again, *state = step(*state)
            return state

        final = self.run_plain(run) if self.tracer.run.has_data else results[1:]
        return self._finish(primitives.while_loop, (block, go, carry), final)

    def scan(self, step: Step, carry: list[Array], xs: list[Array]) -> list[Array]:
        tracer, plain, count = self.tracer, super().scan, len(carry)
        if not tracer.run.active:
            return plain(step, carry, xs)
        with tracer.run.pause():
            row = [x[0] for x in xs]
        block, results = self._speculate(step, [*carry, *row], True, is_loop=True)
        if not tracer.run.has_data:
            with tracer.run.pause():
                stacked = (self.xp.broadcast_to(y, (len(xs[0]), *y.shape)) for y in results[count:])
                results[count:] = stacked
        else:
            results = self.run_plain(lambda: plain(step, carry, xs))
        return self._finish(primitives.scan, (block, carry, xs), results)

    def choose(self, pred: Array, if_true: Branch, if_false: Branch) -> object:
        tracer = self.tracer
        is_true = self._is_true(pred)
        first, this = self._speculate(if_true, [], is_true)
        second, that = self._speculate(if_false, [], not is_true)
        branch, speculated = (if_true, this) if is_true else (if_false, that)
        if first is None or second is None:
            return branch()
        these, those, structure = match_branches(this, that)
        with tracer.run.pause():
            pairs = zip(these, those, strict=True)
            likes = tracer.run.attempt(lambda: [self._join(a, b, pred) for a, b in pairs])
        tracer.run.attempt(self._end, first, these)
        tracer.run.attempt(self._end, second, those)
        result = self.run_plain(branch) if tracer.run.has_data else speculated
        real = containers.leaves_like(structure, result)
        if likes is None or real is None or tracer.run.failure is not None:
            return result
        with tracer.run.pause():
            is_narrow = not tracer.run.speculations and any(map(self._is_widened, real, likes))
        if is_narrow:
            tracer.run.stop(
                Failure("its branches return different dtypes or shapes", hint=Hint.OTHER_CALL)
            )
            return result
        with tracer.run.pause():
            wide = list(map(self._convert, real, likes))
        results = self._finish(primitives.cond, (pred, first, second), wide)
        return containers.unflatten(structure, results)

    def _join(self, a: object, b: object, pred: Array) -> Any:
        """Return the type that holds a result of either branch, or raise a `Failure`."""
        raise NotImplementedError

    def _is_widened(self, x: object, like: Any) -> bool:
        """Return whether `_convert` changes the type of an array, or broadcasts a number."""
        raise NotImplementedError

    def _convert(self, x: object, like: Any) -> Array:
        """Return an array or a number as an array of the type `like`."""
        raise NotImplementedError

    def expect(self, ok: Array) -> None:
        self.tracer.run.attempt(self.tracer.append, primitives.expect, (ok,))

    def check(self, ok: Array, message: str, error: type[BaseException]) -> None:
        tracer = self.tracer
        with tracer.run.pause():
            failed = tracer.run.has_data and not ok
        if failed:
            tracer.run.note_path(False)
            tracer.run.stop(warned())
            fail(message, error)
        self.expect(ok)

    def callback(self, fn: Function, args: Args) -> None:
        tracer, plain = self.tracer, super().callback

        def run() -> None:
            with context.changed(engine=None):
                plain(fn, args)

        if not tracer.run.active:
            return run()
        self._has_callbacks = True
        if tracer.run.is_retrace or not tracer.is_for_numpy:  # A real call on NumPy has no graph.
            with tracer.run.pause():
                tracer.run.attempt(self._note_callback, fn, args)
        if not tracer.run.speculations:
            self.run_plain(run)

    def _note_callback(self, fn: Function, args: Args) -> None:
        tracer = self.tracer
        inputs: list[Array] = []
        emit = functools.partial(tracer.emit, inputs=inputs)
        template = callback_template(emit, fn, args, tracer.is_array)
        tracer.add_host_call(HostCall("callback", template), inputs, [])

    def _is_true(self, test: Array) -> bool:
        with self.tracer.run.pause():
            return bool(test)

    def _speculate(
        self, fn: Function, params: Sequence[Array], is_taken: bool, *, is_loop: bool = False
    ) -> tuple[Block | None, Any]:
        """Trace `fn` into a block. Return that and its result, or ``None``s after a failure."""
        tracer, block = self.tracer, Block()
        if tracer.run.failure is not None:
            return None, None
        try:
            with self._sandbox(fn, is_loop), tracer.cost.branch(is_taken), tracer.inside(block):
                with tracer.run.pause():
                    copies = list(map(tracer.copy, params))
                    for copy in copies:
                        tracer.add_param(copy, block)
                result = fn(*copies)
                if is_loop:
                    tracer.run.attempt(self._end, block, result)
        except BranchMismatchError:
            raise
        except Abort:
            pass
        except Exception as error:
            interrupts.reraise(error)
            tracer.run.stop(
                Failure(f"a loop or branch raises when it is traced ({summary(error)})")
            )
        if tracer.run.failure is not None:
            tracer.run.stop(tracer.run.failure)
            return None, None
        return block, result

    def _end(self, block: Block, results: Sequence[object]) -> None:
        with self.tracer.inside(block):
            block.results = [self.tracer.value_of(result) for result in results]

    @contextmanager
    def _sandbox(self, fn: Function, is_loop: bool) -> Iterator[None]:
        """Stop the trace if the block inside would change Python's state that `fn` can reach."""
        tracer, state = self.tracer, PythonState(is_speculative=True)
        with self.monitor.watching(False), tracer.run.pause():
            state.add_function(fn)
            generator = _numpy_generator()
        tracer.run.speculations.append(state)
        tracer.run.looping += is_loop
        try:
            with self.monitor.watching(), self.monitor.protecting(state):
                yield
        finally:
            tracer.run.speculations.pop()
            tracer.run.looping -= is_loop
        with tracer.run.pause():
            changes = self._changes(state, generator)
        if changes:
            tracer.run.stop(side_effect(changes))

    def _changes(self, state: PythonState, generator: Fact) -> list[Fact]:
        # Unless the code mentions it, some other thread has drawn from NumPy's generator.
        has_drawn = self.monitor.mentions_random and generator.is_modified()
        return [*state.changes(), generator] if has_drawn else state.changes()

    def run_plain(self, run: Callable[[], T]) -> T:
        """Run plain what has been traced already. Changes to Python's state are the callbacks'."""
        tracer = self.tracer
        if tracer.run.failure is not None:
            return run()
        with self.monitor.watching(False), tracer.run.pause():
            if self._has_callbacks:
                tracer.run.attempt(self.require_pure)
            try:
                with tracer.aside():
                    result = run()
            except Exception as error:
                interrupts.reraise(error)
                tracer.run.stop(Failure(f"a loop, branch or callback raises ({summary(error)})"))
                raise
            if self._has_callbacks:
                self._random = _numpy_generator()
                for fact in tracer.run.state.changes():
                    tracer.run.notes.volatile.append(Change(fact.label, fact.is_rebound()))
                    tracer.run.state.forget(fact, fact.is_rebound())
        return result

    def _finish(self, op: Function, args: Args, results: Sequence[Array]) -> list[Array]:
        """Add the node for a construct, and return copies of `results` as its results."""
        tracer = self.tracer
        if tracer.run.failure is None:
            with tracer.run.pause():
                results = list(map(tracer.copy, results))
                tracer.run.attempt(lambda: tracer.bind(tracer.append(op, args), results))
        return list(results)

    def require_pure(self) -> None:
        """Raise if the function has changed Python's state, or has read what a callback changes."""
        if changes := self._changes(self.tracer.run.state, self._random):
            raise side_effect(changes)
        for change in self.tracer.run.notes.volatile:
            if change.is_read_by(self.monitor.codes):
                raise change.as_failure()


def _numpy_generator() -> Fact:
    """Return a snapshot of NumPy's global generator, to tell later whether it has drawn.

    Unlike those of Python's and torch's generators, its draws cannot be seen as they happen.
    """
    generator = np.random.random.__self__  # type: ignore[attr-defined]
    return Fact("", Constant(generator), "", generator, contents=contents(generator))
