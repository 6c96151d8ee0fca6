"""Adds Python's loops and branches to the graph of a `Tracer`."""

from collections.abc import Callable

from xpcompile._core.dispatch.config import Config
from xpcompile._core.function.job import Job
from xpcompile._core.ir.blocks import Value
from xpcompile._core.ir.expressions import Expression
from xpcompile._core.state.effects import WARNS
from xpcompile._core.state.paths import BranchLog
from xpcompile._core.trace.engine import TracingEngine
from xpcompile._core.trace.extension import Extension
from xpcompile._core.trace.trace import Notes
from xpcompile._core.util.aliases import Array, Function
from xpcompile._core.util.errors import Failure, Hint
from xpcompile._core.util.origin import Location
from xpcompile._ext.loops.frames import Outcomes, Unrolling
from xpcompile._ext.loops.graph_stage import GraphStage
from xpcompile._ext.loops.rewriting import Rewriting
from xpcompile._ext.loops.stage import Bail, Choice, Refusal, emit_choice
from xpcompile._ext.loops.values import chosen


class LoopsExtension(Extension):
    """Runs the user's functions in their rewritten form. It needs a `DynamicExtension` below it."""

    is_speculative = True

    def __init__(
        self, job: Job, config: Config, make_stage: Callable[[TracingEngine], GraphStage]
    ) -> None:
        self._fn, self._make_stage = job.parameters.fn, make_stage
        self._unrolling, self._libraries = Unrolling(config.unrolled), config.rewritten
        self._outcomes: Outcomes = {}
        self._stage: GraphStage | None = None
        self._notes = Notes()

    def attach(self, engine: TracingEngine) -> None:
        self._tracer, self._stage = engine.tracer, self._make_stage(engine)
        self._notes = engine.tracer.run.notes
        rewriting = Rewriting(self._stage, self._unrolling, Choice, self._libraries)
        self._outcomes = rewriting.tracing.outcomes

    def around(self, fn: Function) -> Function:
        clone, run = self._tracer.inlined(fn), self._tracer.run

        def rewritten(*args: object, **kwargs: object) -> object:
            try:
                return clone(*args, **kwargs)
            except Bail:
                failure = Failure(*WARNS, hint=Hint.OTHER_CALL)
            except Refusal as refusal:
                failure = refusal.failure
            run.stop(failure)
            return None

        return rewritten

    def on_write(self, array: Array, value: Value) -> None:
        assert self._stage is not None
        self._stage.on_write(array, value)

    def emit(self, item: object, place: Function, emit: Function) -> Expression | None:
        return emit_choice(item, emit) if type(item) is Choice else None

    def finish(self) -> dict[str, Array]:
        assert self._stage is not None
        self._stage.finish()
        return {}

    def comparable(self, result: object) -> tuple[object] | None:
        return None if self._notes.is_cut_short else (chosen(result),)

    def diagnose(self, failure: Failure) -> Failure:
        failure = failure.blaming(
            cut_short=self._notes.is_cut_short, functions=self._notes.to_rewrite
        )
        return self._unrolling.diagnose(self._fn, failure)

    def other_branch(self, path: BranchLog) -> Location | None:
        """Return a test on which `path` took the other side, though the data does not decide it."""
        for (filename, junction), seen in self._outcomes.items():
            if seen in ({True}, {False}):
                taken, other = junction[1:] if True in seen else junction[:0:-1]
                is_missed = path.is_complete and path.has_run(filename, junction.test)
                is_missed = is_missed and taken is not None and not path.has_run(filename, taken)
                if path.has_run(filename, other) if other else is_missed:
                    return Location(filename, junction.test[0][0])
        return None

    def close(self) -> None:
        if self._stage is not None:
            vars(self._stage).clear()
