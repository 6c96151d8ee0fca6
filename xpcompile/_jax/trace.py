"""Traces one graph with ``jax.jit``."""

import itertools
import traceback
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from xpcompile._core import advice, context
from xpcompile._core.engine import local_collector
from xpcompile._core.errors import BranchMismatchError, Obstacle, summary
from xpcompile._core.job import Job
from xpcompile._core.origin import Location
from xpcompile._jax import barriers, options
from xpcompile._jax.engine import RUNS, TraceEngine
from xpcompile._jax.parts import is_array
from xpcompile._jax.values import Arguments, Builder, Outline, substitute

_NO_RUN = np.int32(0)
_ARRAY = object()
_serials = itertools.count()


class Trace:
    """A trace of one call, in which the numbers at the positions `dynamic` are inputs."""

    build: Builder
    flagged = has_callbacks = False
    #: How many arrays it returns.
    outputs = 0

    def __init__(self, job: Job, dynamic: tuple[int, ...], given: Arguments) -> None:
        """Raises an `Obstacle` if the function cannot be traced."""
        self.job, self.dynamic, self.numbers = job, dynamic, given.numbers
        # JAX may trace again, for another device or setting.
        self._captured, call = given.captured, (given.args, given.kwargs)
        self._blank = substitute(call, lambda x: _ARRAY if is_array(x) else x, given.captured)
        wanted = job.options.jax
        keywords = {name: x for name, x in wanted.items() if name not in options.BY_PARAMETER}
        self.donated = options.positions(job, given, "donate")
        inputs = (*given.arrays, *(given.numbers[i] for i in dynamic), _NO_RUN)
        if "in_shardings" in wanted:
            rest = [None] * (len(dynamic) + 1)
            keywords["in_shardings"] = (*options.in_shardings(job, given), *rest)
        try:
            self._call = jax.jit(self._traced, **keywords)
            stage = self._call.trace(*inputs)
            more: dict[str, Any] = {}
            # After a failed check, the plain call needs the arrays that would be donated.
            if self.donated and not self.flagged:
                more["donate_argnums"] = self.donated
            if "out_shardings" in wanted:
                more["out_shardings"] = None, self._out_shardings
            if more:
                self._call = jax.jit(self._traced, **keywords, **more)
                stage = self._call.trace(*inputs)
        except BranchMismatchError:
            raise
        except Exception as error:  # If it is the function's own, the plain call raises it again.
            raise _explain(error) from None
        self.jaxpr = stage.jaxpr.jaxpr

    def compile(self, given: Arguments) -> None:
        inputs = (*given.arrays, *(given.numbers[i] for i in self.dynamic), _NO_RUN)
        try:
            self._call.lower(*inputs).compile()
        except Exception as error:
            raise Obstacle(f"XLA failed ({summary(error)})") from None

    def run(self, given: Arguments, numbers: Sequence[float]) -> tuple[bool, Any]:
        """True and the result, or False and what the plain call that takes over must skip."""
        serial, replay = _NO_RUN, None
        if self.has_callbacks:
            serial = np.int32(next(_serials) % 2**31)
            replay = context.Replay(rehearsal=context.rehearsing())
            RUNS[int(serial)] = given.objects, replay
        try:
            ok, arrays = self._call(*given.arrays, *(numbers[i] for i in self.dynamic), serial)
            if not self.flagged or ok:
                return True, self.build(arrays, given.objects)
        finally:
            if self.has_callbacks:
                del RUNS[int(serial)]
        return False, replay

    def _traced(self, *inputs: jax.Array) -> object:
        return barriers.as_written(self._evaluate, *inputs)

    def _evaluate(self, *inputs: jax.Array) -> tuple[jax.Array | None, list[jax.Array]]:
        *values, serial = inputs
        count = len(values) - len(self.dynamic)
        arrays, numbers = iter(values), dict(zip(self.dynamic, values[count:], strict=True))
        position = itertools.count()

        def fill(x: object) -> object:
            if type(x) in (int, float):
                return numbers.get(next(position), x)
            return next(arrays) if x is _ARRAY else x

        args, kwargs = substitute(self._blank, fill, self._captured)
        before = Arguments(args, kwargs, self._captured)
        engine = TraceEngine(serial, before.objects)
        with context.changed(engine=engine, xp=self.job.xp):
            result = self.job.fn(*args, **kwargs)
        if not before.is_same(Arguments(args, kwargs, self._captured)):
            raise Obstacle("it changes one of its arguments", "Return the new values instead.")
        outline = Outline(before.objects)
        self.build, self.outputs = outline.builder(result), len(outline.arrays)
        self._out_shardings = options.spread(
            self.job.options.jax.get("out_shardings"), result, outline.arrays
        )
        for collector in engine.collectors.keys() & outline.containers.keys():
            raise local_collector(outline.containers[collector])
        self.flagged, self.has_callbacks = engine.flagged, engine.has_callbacks
        return engine.ok if engine.flagged else None, outline.arrays


def _explain(error: Exception) -> Obstacle:
    frames = traceback.extract_tb(error.__traceback__)
    stack = [Location(frame.filename, frame.lineno or 0) for frame in frames]
    if isinstance(error, Obstacle):
        return Obstacle(error.cause, error.advice, stack)
    remedy = advice.for_control_flow(stack) or advice.KEEP_ARRAY
    return Obstacle(f"JAX cannot trace it ({summary(error)})", remedy, stack)
