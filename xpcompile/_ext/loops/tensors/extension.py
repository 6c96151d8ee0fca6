"""Adds Python's loops and branches to a trace on tensors."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xpcompile._core.dispatch.config import Config
from xpcompile._core.function.job import Job
from xpcompile._core.ir.blocks import Value
from xpcompile._core.ir.expressions import Expression
from xpcompile._core.ir.specs import tensors_in
from xpcompile._core.state.effects import WARNS
from xpcompile._core.state.paths import BranchLog
from xpcompile._core.trace.engine import TracingEngine
from xpcompile._core.trace.extension import Extension, Proceed
from xpcompile._core.trace.interceptor import Interceptor
from xpcompile._core.util.aliases import Args, Function, Kwargs
from xpcompile._core.util.compat import Operator
from xpcompile._core.util.errors import Failure, Hint
from xpcompile._core.util.origin import Location
from xpcompile._core.util.ownership import is_rewritten
from xpcompile._ext.dynamic.proxies import is_data_dependent
from xpcompile._ext.dynamic.tensors import scalars
from xpcompile._ext.dynamic.tensors.symbolic import TorchSymbolicTracer
from xpcompile._ext.loops.frames import Outcomes, Unrolling
from xpcompile._ext.loops.rewriting import Rewriting
from xpcompile._ext.loops.stage import Bail, Choice, Refusal, emit_choice
from xpcompile._ext.loops.tensors.stage import TorchStage
from xpcompile._ext.loops.tensors.torch_control import TorchControlFlow
from xpcompile._ext.loops.values import chosen


class LoopsExtension(Extension):
    """Runs the user's functions in their rewritten form. It needs a `DynamicExtension` below it."""

    is_speculative = True

    def __init__(self, job: Job, config: Config, symbolic: TorchSymbolicTracer) -> None:
        self._fn, self._symbolic, self._may_cut = job.parameters.fn, symbolic, config.cuts_loops
        self._unrolling = Unrolling(config.unrolled)
        #: Makes the stage. A call on another library's arrays has one for their proxies.
        self.make_stage: Callable[..., TorchStage] = TorchStage
        #: Whether the result is a true one. After a loop has been cut short, only its types are.
        self.has_result = True
        self._outcomes: Outcomes = {}
        self._stage: TorchStage | None = None

    def attach(self, interceptor: Interceptor, engine: TracingEngine) -> None:
        self._interceptor, self._tracer = interceptor, interceptor.tracer
        stage = self._stage = self.make_stage(engine, self._symbolic, may_cut=self._may_cut)
        self._hazards, self._truth = stage.hazards, stage.truth
        self._outcomes = Rewriting(stage, self._unrolling, Choice).tracing.outcomes
        TorchControlFlow(engine, stage.clones)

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

    def intercept(self, proceed: Proceed, func: Function, args: Args, kwargs: Kwargs) -> object:
        name, run = getattr(func, "__name__", ""), self._tracer.run
        if run.active and name in ("__getitem__", "__setitem__"):
            args = args[0], self._index(args[1]), *args[2:]
        elif run.active and name in ("allclose", "equal") and is_rewritten(run.caller().f_code):
            with self._interceptor:  # A mode is off while it handles a call.
                same = _all_alike(name, *args, **kwargs)
            if same is not None:
                return self._truth(same)
        return proceed(func, args, kwargs)

    def _index(self, index: Any) -> object:
        """Return an index with a 0-d tensor for each position that depends on the data."""
        items = index if type(index) is tuple else (index,)
        if not any(map(_is_data_dependent_position, items)):
            return index
        with self._tracer.run.pause():
            like = torch.empty((), dtype=torch.int64, device="cpu")
        return tuple(
            scalars.as_tensor(self._symbolic, x, like) if _is_data_dependent_position(x) else x
            for x in items
        )

    def on_operator(self, op: Operator, args: Args, kwargs: Kwargs) -> None:
        self._hazards.on_operator(op, tensors_in((args, kwargs)))

    def on_write(self, tensor: Tensor, value: Value) -> None:
        assert self._stage is not None
        self._stage.on_write(tensor, value)

    def emit(self, item: object, place: Function, emit: Function) -> Expression | None:
        return emit_choice(item, emit) if type(item) is Choice else None

    def finish(self) -> dict[str, Tensor]:
        assert self._stage is not None
        self._stage.finish()
        return {}

    def comparable(self, result: object) -> tuple[object] | None:
        return (chosen(result),) if self.has_result else None

    def diagnose(self, failure: Failure) -> Failure:
        if not self.has_result and failure.hint is not Hint.OUT_OF_TIME:
            return failure.copy(hint=Hint.CUT_SHORT)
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
            self.has_result = self._stage.has_result
            vars(self._stage).clear()


def _all_alike(
    name: str, a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False
) -> Tensor | None:
    """Return ``allclose`` or ``equal`` as a tensor, or ``None``. Tolerances may be proxies."""
    if not (isinstance(a, Tensor) and isinstance(b, Tensor) and a.dtype == b.dtype):
        return None
    if name == "equal":
        return (a == b).all() if a.shape == b.shape else None
    if equal_nan or not (a.is_floating_point() and rtol >= 0 and atol >= 0):
        return None
    distance, limit = (a - b).abs(), (b * rtol).abs() + atol
    return torch.all((a == b) | distance.isfinite() & (distance <= limit))


def _is_data_dependent_position(item: object) -> bool:
    return is_data_dependent(item) and item.__class__ in (int, np.int64)
