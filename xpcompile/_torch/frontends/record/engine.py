"""Control flow during a recording.

A body or branch is first run speculatively, to record it: callbacks stay silent, and it ends before
it would change anything. Then the construct runs for real, as plain Python, with recording paused.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import numpy as np
import torch
from array_api_compat import torch as wrapped
from torch import Tensor

from xpcompile._control import carries
from xpcompile._control.eager import EagerEngine, fail
from xpcompile._core import bytecode, containers, context, interrupts
from xpcompile._core.aliases import Args, Array, Function
from xpcompile._core.engine import Branch, Step, match_branches
from xpcompile._core.errors import BranchMismatchError, Obstacle, summary
from xpcompile._core.resolver import library_of
from xpcompile._torch import compat
from xpcompile._torch.frontends.record.monitor import Monitor
from xpcompile._torch.frontends.record.obstacles import Abort, Passing, side_effect, warned
from xpcompile._torch.ir import primitives
from xpcompile._torch.ir.blocks import Block, tensors_in
from xpcompile._torch.ir.branches import convert, is_widened, join
from xpcompile._torch.ir.expressions import Constant, display
from xpcompile._torch.ir.template import Template
from xpcompile._torch.runtime.host import HostCall
from xpcompile._torch.state.facts import Fact, contents
from xpcompile._torch.state.walk import State

T = TypeVar("T")


class RecordingEngine(EagerEngine):
    xp = wrapped

    def __init__(self, monitor: Monitor, deliver: Function) -> None:
        """`deliver` turns a tensor into what a callback gets."""
        super().__init__()
        self.recorder, self.monitor, self.deliver = monitor.recorder, monitor, deliver
        self._random = _numpy_generator()
        self._has_callbacks = False

    def knows(self, value: Array) -> bool:
        return not self.recorder.active

    def inlined(self, fn: Function) -> Function:
        return self.recorder.inlined(fn)

    def repeat(self, step: Step, go: Array, carry: list[Array]) -> list[Array] | None:
        block, results = self._speculate(step, carry, self._is_true(go), is_loop=True)
        with self.recorder.pause():
            if block is not None and not all(map(carries.same_type, carry, results[1:])):
                return None

        def run() -> list[Array]:
            again, state = go, carry
            while again:
                again, *state = step(*state)
            return state

        final = results[1:] if self.recorder.speculations else self.for_real(run)
        return self._finish(primitives.while_loop, (block, go, carry), final)

    def scan(self, step: Step, carry: list[Array], xs: list[Array]) -> list[Array]:
        recorder, plain, count = self.recorder, super().scan, len(carry)
        if not recorder.active:
            return plain(step, carry, xs)
        with recorder.pause():
            row = [x[0] for x in xs]
        block, results = self._speculate(step, [*carry, *row], True, is_loop=True)
        if recorder.speculations:
            with recorder.pause():
                results[count:] = [y.expand(len(xs[0]), *y.shape) for y in results[count:]]
        else:
            results = self.for_real(lambda: plain(step, carry, xs))
        return self._finish(primitives.scan, (block, carry, xs), results)

    def choose(self, pred: Array, if_true: Branch, if_false: Branch) -> object:
        recorder = self.recorder
        is_true = self._is_true(pred)
        first, this = self._speculate(if_true, [], is_true)
        second, that = self._speculate(if_false, [], not is_true)
        branch, speculated = (if_true, this) if is_true else (if_false, that)
        if first is None or second is None:
            return branch()
        these, those, structure = match_branches(this, that)
        with recorder.pause():
            pairs = zip(these, those, strict=True)
            likes = recorder.attempt(lambda: [join(a, b, pred.device) for a, b in pairs])
        recorder.attempt(self._end, first, these)
        recorder.attempt(self._end, second, those)
        result = speculated if recorder.speculations else self.for_real(branch)
        real = containers.leaves_like(structure, result)
        if likes is None or real is None or recorder.obstacle is not None:
            return result
        with recorder.pause():
            is_narrow = not recorder.speculations and any(map(is_widened, real, likes))
        if is_narrow:
            recorder.stop(Passing("its branches return different dtypes or shapes"))
            return result
        with recorder.pause():
            wide = list(map(convert, real, likes))
        results = self._finish(primitives.cond, (pred, first, second), wide)
        return containers.unflatten(structure, results)

    def expect(self, ok: Array) -> None:
        self.recorder.attempt(self.recorder.append, primitives.expect, (ok,))

    def check(self, ok: Array, message: str, error: type[BaseException]) -> None:
        recorder = self.recorder
        with recorder.pause():
            failed = not recorder.speculations and not ok
        if failed:
            recorder.note_path(False)
            recorder.stop(warned())
            fail(message, error)
        self.expect(ok)

    def callback(self, fn: Function, args: Args) -> None:
        recorder, plain = self.recorder, super().callback

        def run() -> None:
            with context.changed(engine=None):
                plain(fn, args)

        if not recorder.active:
            return run()
        self._has_callbacks = True
        if library_of(context.CURRENT.get().xp) == "torch":  # A NumPy call is only watched.
            with recorder.pause():
                recorder.attempt(self._note_callback, fn, args)
        if not recorder.speculations:
            self.for_real(run)

    def _note_callback(self, fn: Function, args: Args) -> None:
        recorder = self.recorder
        inputs: list[Tensor] = []
        spell = functools.partial(recorder.spell, inputs=inputs, for_user=True)
        callee = spell(fn, frozen=True)
        spelled = [spell(arg, frozen=not tensors_in(containers.flatten(arg)[0])) for arg in args]
        template = Template(display(tuple, (callee, display(tuple, spelled), display(dict, ()))))
        recorder.add_host_call(HostCall("callback", template, convert=self.deliver), inputs, [])

    def _is_true(self, test: Tensor) -> bool:
        with self.recorder.pause():
            return bool(test)

    def _speculate(
        self, fn: Function, params: Sequence[Tensor], is_taken: bool, *, is_loop: bool = False
    ) -> tuple[Block | None, Any]:
        """A block for `fn` and its result, or no block if the recording has stopped."""
        recorder, block = self.recorder, Block()
        if recorder.obstacle is not None:
            return None, None
        try:
            with self._sandbox(fn, is_loop), recorder.cost.branch(is_taken), recorder.inside(block):
                with recorder.pause():
                    copies = [param.clone() for param in params]
                    for copy in copies:
                        recorder.add_param(copy, block)
                result = fn(*copies)
                if is_loop:
                    recorder.attempt(self._end, block, result)
        except BranchMismatchError:
            raise
        except Abort:
            pass
        except Exception as error:
            interrupts.reraise(error)
            recorder.stop(Obstacle(f"a loop or branch raises when it is traced ({summary(error)})"))
        if recorder.obstacle is not None:
            recorder.stop(recorder.obstacle)
            return None, None
        return block, result

    def _end(self, block: Block, results: Sequence[object]) -> None:
        with self.recorder.inside(block):
            block.results = [self.recorder.value_of(result) for result in results]

    @contextmanager
    def _sandbox(self, fn: Function, is_loop: bool) -> Iterator[None]:
        recorder, state = self.recorder, State(is_blind=True)
        with self.monitor.watching(False), recorder.pause():
            state.add_function(fn)
            generator = _numpy_generator()
        recorder.speculations.append(state)
        recorder.looping += is_loop
        try:
            with self.monitor.watching(), self.monitor.protecting(state):
                yield
        finally:
            recorder.speculations.pop()
            recorder.looping -= is_loop
        with recorder.pause():
            changes = self._changes(state, generator)
        if changes:
            recorder.stop(side_effect(changes[0]))

    def _changes(self, state: State, generator: Fact) -> list[Fact]:
        # Unless the code mentions it, some other thread has drawn from NumPy's generator.
        has_drawn = self.monitor.mentions_random and generator.is_modified()
        return [*state.changes(), generator] if has_drawn else state.changes()

    def for_real(self, run: Callable[[], T]) -> T:
        """Run what has been recorded already. What changes in Python now is due to callbacks."""
        recorder = self.recorder
        if recorder.obstacle is not None:
            return run()
        with self.monitor.watching(False), recorder.pause():
            if self._has_callbacks:
                recorder.attempt(self.require_pure)
            try:
                # Twins may come with stand-ins, which cannot do without the interceptor.
                aside = nullcontext() if recorder.twins else recorder.without_interceptor()
                with compat.without_modes(), aside:
                    result = run()
            except Exception as error:
                interrupts.reraise(error)
                recorder.stop(Obstacle("it catches an exception from a loop, branch or callback"))
                raise
            if self._has_callbacks:
                self._random = _numpy_generator()
                for fact in recorder.state.changes():
                    recorder.notes.volatile.append((fact.label, fact.is_rebound()))
                    recorder.state.forget(fact, fact.is_rebound())
        return result

    def _finish(self, op: Function, args: Args, results: Sequence[Tensor]) -> list[Tensor]:
        recorder = self.recorder
        if recorder.obstacle is None:
            with recorder.pause():
                results = [x.clone(memory_format=torch.contiguous_format) for x in results]
                recorder.attempt(lambda: recorder.bind(recorder.append(op, args), results))
        return list(results)

    def require_pure(self) -> None:
        """Raise if the function has changed Python's state, or has read what a callback changes."""
        if changes := self._changes(self.recorder.state, self._random):
            raise _chief_effect(changes)
        for label, is_rebound in self.recorder.notes.volatile:
            name = label.partition("[")[0].rstrip(".").rpartition(".")[2]
            reads = bytecode.loads if is_rebound and "[" not in label else bytecode.looks_into
            if any(reads(code, name) for code in self.monitor.codes):
                raise Obstacle(
                    f"it reads {label}, which a callback changes",
                    "Keep that value in the carry, or end the loop by raising from the callback.",
                )


def _chief_effect(changes: Sequence[Fact]) -> Obstacle:
    """One of the user's goes before one of a library's, which may be for once."""
    return side_effect(min(changes, key=lambda fact: fact.of_library))


def _numpy_generator() -> Fact:
    """NumPy's global generator. Unlike Python's and torch's, it draws without leaving a trace."""
    generator = np.random.random.__self__  # type: ignore[attr-defined]
    return Fact("", Constant(generator), "", generator, contents=contents(generator))
