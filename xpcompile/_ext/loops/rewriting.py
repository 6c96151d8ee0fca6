"""Gives a trace the rewritten form of each of the user's functions, and runs those."""

from collections.abc import Container
from types import CellType, CodeType, FrameType, FunctionType

from xpcompile._core.util.aliases import Function
from xpcompile._core.util.clones import clone_function
from xpcompile._core.util.errors import Failure
from xpcompile._core.util.hooks import unwatched
from xpcompile._core.util.ownership import is_own_file, is_rewritten, is_trusted
from xpcompile._ext.loops import branches
from xpcompile._ext.loops.either import UNSET, Either
from xpcompile._ext.loops.expressions import FLOW
from xpcompile._ext.loops.frames import CallFrame, LoopTracer, Unrolling
from xpcompile._ext.loops.interpreter import Interpreter
from xpcompile._ext.loops.operations import Operations
from xpcompile._ext.loops.stage import BlockError, Refusal, Stage
from xpcompile._ext.loops.translation import program_of
from xpcompile._ext.loops.values import first_either, replaced


class Rewriting:
    """Makes the clones of the user's functions in one trace their rewritten forms.

    `finish` gets the tag and the options of each `Either` in the result of the outermost call, and
    gives what is returned in its place. `libraries` has the code of other functions to rewrite.
    """

    def __init__(
        self,
        stage: Stage,
        unrolling: Unrolling,
        finish: Function,
        libraries: Container[CodeType] = (),
    ) -> None:
        self.tracing = LoopTracer(stage, unrolling, self._split)
        self._finish, self._libraries = finish, libraries
        stage.clones.rewrite = self._rewritten
        stage.monitor.on_users_call = self._require_no_either

    def _require_no_either(self, frame: FrameType) -> None:
        """Refuse code that is not rewritten, as for an operator, if it may see an `Either`."""
        is_generated = frame.f_code.co_filename == "<string>"  # As a named tuple's constructor is.
        if (
            self.tracing.has_merged
            and not is_generated
            and self.tracing.reaches_either(*frame.f_locals.values())
        ):
            raise Failure(f"{frame.f_code.co_name} may see a variable whose kind the data decides")

    def _split(self, either: Either, fn: Function) -> object:
        return branches.split(self.tracing, either, fn, None)

    def _rewritten(self, fn: FunctionType) -> Function | None:
        """Return the rewritten form of `fn`, or ``None`` if it has to run as it is."""
        if is_trusted(fn) and fn.__code__ not in self._libraries:
            return None
        try:
            program = unwatched(program_of)(fn)
        except Failure:
            return None
        cells = dict(zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True))
        cells[FLOW] = CellType(Operations(self.tracing, self._run, fn, program))
        closure = tuple(cells[name] for name in program.code.co_freevars)
        return clone_function(fn, code=program.code, cells=closure)

    def _run(self, frame: CallFrame) -> object:
        tracing = self.tracing
        tracing.frames.append(frame)
        try:
            state = tracing.stage.run.state
            frame.foreign = {name for name, cell in frame.cells.items() if state.fact_of(cell)}
            if len(tracing.frames) > 1:
                return self._call(frame)
            with tracing.without_effects(tracing.snapshot()):
                frame.copy_keywords()
                return self._finished(self._call(frame))
        except BlockError as escape:
            raise escape if len(tracing.frames) > 1 else escape.error from None
        except Refusal as refusal:
            refusal.failure.stack = refusal.failure.stack or tuple(tracing.stack())
            raise
        finally:
            tracing.frames.pop()

    def _call(self, frame: CallFrame) -> object:
        """Interpret a call. A library's other code could take an `Either` for what it is not."""
        result = Interpreter(self.tracing).call()
        if (
            is_trusted(frame.fn)
            and first_either(result) is not None
            and not self._has_rewritten_caller()
        ):
            self.tracing.refuse(f"the data decides the type of what {frame.fn.__name__} returns")
        return result

    def _has_rewritten_caller(self) -> bool:
        """Return whether the innermost call is the outermost one, or comes from rewritten code."""
        run = self.tracing.stage.run
        outer = run.frames(run.caller())[1:]
        caller = next((x for x in outer if not is_own_file(x.f_code.co_filename)), None)
        return caller is None or is_rewritten(caller.f_code)

    def _finished(self, result: object) -> object:
        def finish(either: Either) -> object:
            tag, by_key, _ = either._xpc
            options = {key: self._finished(x) for key, x in by_key.items() if x is not UNSET}
            if len(options) < len(by_key):
                self.tracing.stage.expect(branches.negate(branches.is_option(either, UNSET)))
            return self._finish(tag, options)

        return replaced(result, lambda x: type(x) is Either, finish)
