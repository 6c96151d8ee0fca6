"""Control flow during a recording.

A body or branch is first run speculatively, to record it: callbacks stay silent, and anything that
it changes is put back. Then the construct runs for real, as plain Python, with recording paused.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from array_api_compat import torch as compat

from .... import _advice, _bytecode, _carry, _context, _tree
from ...._errors import BranchMismatchError, Obstacle, summary
from ...._namespace import library_of
from ...._typing import Args, Array, Function
from ...base import Branch, Step, match_branches
from ...eager import EagerEngine, fail
from .. import _private
from .._host import HostCall
from .._ir import Block, tensors_in
from .._lowering import Lowering, convert, join
from .facts import Fact
from .monitor import Monitor, NumpyRandom, drew_random_numbers
from .recorder import Abort, Recorder, Warned
from .state import State

Tensor = torch.Tensor


def side_effect(fact: Fact) -> Obstacle:
    return Obstacle(f"it changes {fact.label.rstrip('.')}, a side effect", _advice.CALLBACK)


class RecordingEngine(EagerEngine):
    xp = compat

    def __init__(self, recorder: Recorder, monitor: Monitor, deliver: Function) -> None:
        """`deliver` turns a tensor into what a callback gets."""
        super().__init__()
        self.deliver = deliver
        self.recorder = recorder
        self.monitor = monitor
        self._random = NumpyRandom(self.monitor)
        self._has_callbacks = False
        #: What callbacks have changed, and whether by assigning it.
        self.volatile: list[tuple[str, bool]] = []

    def knows(self, value: Array) -> bool:
        return not self.recorder.active

    def repeat(self, step: Step, go: Array, carry: list[Array]) -> list[Array] | None:
        block, results = self._speculate(step, carry, is_loop=True)
        if block is not None and not all(map(_carry.same_type, carry, results[1:])):
            return None

        def run() -> list[Array]:
            again, state = go, carry
            while again:
                again, *state = step(*state)
            return state

        final = results[1:] if self.recorder.speculating else self._for_real(run)
        return self._finish(Lowering.repeat, (block, go, carry), final)

    def scan(self, step: Step, carry: list[Array], xs: list[Array]) -> list[Array]:
        plain = super().scan
        if not self.recorder.active:
            return plain(step, carry, xs)
        with self.recorder.pause():
            row = [x[0] for x in xs]
        block, results = self._speculate(step, [*carry, *row], is_loop=True)
        if self.recorder.speculating:
            with self.recorder.pause():
                results[len(carry) :] = [
                    y.expand(len(xs[0]), *y.shape) for y in results[len(carry) :]
                ]
        else:
            results = self._for_real(lambda: plain(step, carry, xs))
        return self._finish(Lowering.scan, (block, carry, xs), results)

    def choose(self, pred: Array, if_true: Branch, if_false: Branch) -> Any:
        recorder = self.recorder
        first, this = self._speculate(if_true, [])
        second, that = self._speculate(if_false, [])
        with recorder.pause():
            taken = bool(pred)
        if first is None or second is None:
            return if_true() if taken else if_false()
        these, those, structure = match_branches(this, that)
        with recorder.pause():
            likes = recorder.attempt(
                lambda: [join(a, b, pred.device) for a, b in zip(these, those, strict=True)]
            )
        for block, leaves in ((first, these), (second, those)):
            recorder.attempt(self._end, block, leaves)
        if recorder.speculating:
            result = this if taken else that
        else:
            result = self._for_real(if_true if taken else if_false)
        real = _tree.leaves_like(structure, result)
        if likes is None or real is None or recorder.obstacle is not None:
            return result
        with recorder.pause():
            wide = list(map(convert, real, likes))
        return _tree.unflatten(
            structure, self._finish(Lowering.choose, (pred, first, second), wide)
        )

    def expect(self, ok: Array) -> None:
        self.recorder.attempt(self.recorder.append, Lowering.expect, (ok,))

    def check(self, ok: Array, message: str, error: type[BaseException]) -> None:
        recorder = self.recorder
        with recorder.pause():
            failed = not recorder.speculating and not ok
        if failed:
            recorder.note_path(False)
            recorder.stop(Warned())
            fail(message, error)
        self.expect(ok)

    def callback(self, fn: Function, args: Args) -> None:
        recorder, plain = self.recorder, super().callback

        def run() -> None:
            with _context.changed(engine=None):
                plain(fn, args)

        if not recorder.active:
            return run()
        self._has_callbacks = True
        if library_of(_context.CURRENT.get().xp) == "torch":  # A NumPy call is only watched.
            with recorder.pause():
                recorder.attempt(self._note_callback, fn, args)
        if not recorder.speculating:
            self._for_real(run)

    def _note_callback(self, fn: Function, args: Args) -> None:
        recorder = self.recorder
        inputs: list[Tensor] = []
        templates = [recorder.template(fn, inputs, frozen=True)]
        for arg in args:
            has_tensors = bool(tensors_in(_tree.flatten(arg)[0]))
            templates.append(recorder.template(arg, inputs, frozen=not has_tensors))
        deliver = self.deliver
        builders = [(template.compile(), template.variables) for template in templates]

        def perform(tensors: Sequence[Tensor], scope: Any) -> Sequence[Tensor]:
            copies = [deliver(tensor.clone()) for tensor in tensors]
            fn, *args = (build(copies, *map(scope.get, names)) for build, names in builders)
            fn(*args)
            return []

        recorder.add_host_call(
            HostCall("callback", perform, is_callback=True), templates, inputs, []
        )

    def _speculate(
        self, fn: Function, params: Sequence[Tensor], *, is_loop: bool = False
    ) -> tuple[Block | None, Any]:
        """A block for `fn` and its result, or no block if the recording has stopped."""
        recorder, block = self.recorder, Block()
        if recorder.obstacle is not None:
            return None, None
        try:
            with self._sandbox(fn, is_loop), recorder.inside(block):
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
            recorder.stop(Obstacle(f"a loop or branch raises when it is traced ({summary(error)})"))
        if recorder.obstacle is not None:
            recorder.stop(recorder.obstacle)
            return None, None
        return block, result

    def _end(self, block: Block, results: Sequence[Any]) -> None:
        with self.recorder.inside(block):
            block.results = [self.recorder.value_of(result) for result in results]

    @contextmanager
    def _sandbox(self, fn: Function, is_loop: bool) -> Iterator[None]:
        recorder, state = self.recorder, State()
        with self.monitor.watching(False), recorder.pause():
            state.add_function(fn)
            generator = NumpyRandom(self.monitor)
        recorder.speculating += 1
        recorder.looping += is_loop
        try:
            yield
        finally:
            recorder.speculating -= 1
            recorder.looping -= is_loop
            with recorder.pause():
                changes, random = state.changes(), generator.has_advanced()
                for fact in changes:
                    fact.restore()
                generator.rewind()
            if changes or random:
                recorder.stop(side_effect(changes[0]) if changes else drew_random_numbers())

    def _for_real(self, run: Callable[[], Any]) -> Any:
        """Run what has been recorded already. What changes in Python now is due to callbacks."""
        recorder = self.recorder
        if recorder.obstacle is not None:
            return run()
        with self.monitor.watching(False), recorder.pause():
            if self._has_callbacks:
                recorder.attempt(self.require_pure)
            try:
                with _private.without_modes():
                    result = run()
            except Exception:
                recorder.stop(Obstacle("it catches an exception from a loop, branch or callback"))
                raise
            if self._has_callbacks:
                self._random = NumpyRandom(self.monitor)
                for fact in recorder.state.changes():
                    self.volatile.append((fact.label, fact.is_rebound()))
                    recorder.state.forget(fact, fact.is_rebound())
        return result

    def _finish(self, op: Any, args: Args, results: Sequence[Tensor]) -> list[Tensor]:
        recorder = self.recorder
        if recorder.obstacle is None:
            with recorder.pause():
                results = [x.clone(memory_format=torch.contiguous_format) for x in results]
                recorder.attempt(lambda: recorder.bind(recorder.append(op, args), results))
        return list(results)

    def require_pure(self) -> None:
        """Raise if the function has changed Python's state, or has read what a callback changes."""
        for fact in self.recorder.state.changes():
            raise drew_random_numbers() if isinstance(fact.contents, bytes) else side_effect(fact)
        if self._random.has_advanced():
            raise drew_random_numbers()
        for label, is_rebound in self.volatile:
            name = label.partition("[")[0].rstrip(".").rpartition(".")[2]
            reads = _bytecode.loads if is_rebound and "[" not in label else _bytecode.looks_into
            if any(reads(code, name) for code in self.monitor.codes):
                raise Obstacle(
                    f"it reads {label}, which a callback changes",
                    "Keep that value in the carry, or end the loop by raising from the callback.",
                )
