"""Traces one graph with ``jax.jit``."""

import inspect
import itertools
import traceback
from collections.abc import Callable, Sequence, Sized
from typing import Any

import jax
import numpy as np

from xpcompile._core import advice, bytecode, context
from xpcompile._core.aliases import Args, Kwargs
from xpcompile._core.engine import local_collector
from xpcompile._core.errors import BranchMismatchError, Obstacle, summary
from xpcompile._core.job import Job
from xpcompile._core.origin import Location
from xpcompile._jax.engine import RUNS, TraceEngine, start_run
from xpcompile._jax.values import Arguments, Builder, Outline, is_array, substitute

#: These name the function's own parameters, which ``jax.jit`` does not get to see.
_BY_PARAMETER = ("static_argnums", "static_argnames", "donate_argnums", "donate_argnames")
_NO_RUN = np.int32(0)
_ARRAY = object()


class Trace:
    """A trace of one call, in which the numbers at the positions `dynamic` are inputs."""

    build: Builder
    flagged = has_callbacks = False
    #: How many arrays it returns.
    outputs = 0

    def __init__(self, job: Job, dynamic: Sequence[int], args: Args, kwargs: Kwargs) -> None:
        """Raises an `Obstacle` if the function cannot be traced."""
        self.job, self.dynamic = job, dynamic
        given = Arguments((args, kwargs))
        self.numbers = given.numbers
        # JAX may trace again, for another device or setting.
        self._blank = substitute((args, kwargs), lambda x: _ARRAY if is_array(x) else x)
        options = {name: x for name, x in job.options.jax.items() if name not in _BY_PARAMETER}
        self.donated = positions(job, args, kwargs, "donate", lambda x: x.arrays)
        inputs = (*given.arrays, *(given.numbers[i] for i in dynamic), _NO_RUN)
        try:
            self._call = jax.jit(self._traced, **options)
            stage = self._call.trace(*inputs)
            # After a failed check, the plain call needs the arrays that would be donated.
            if self.donated and not self.flagged:
                self._call = jax.jit(self._traced, **options, donate_argnums=self.donated)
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
        serial = start_run(given.objects) if self.has_callbacks else _NO_RUN
        try:
            ok, arrays = self._call(*given.arrays, *(numbers[i] for i in self.dynamic), serial)
            if not self.flagged or ok:
                return True, self.build(arrays, given.objects)
        finally:
            run = RUNS.pop(int(serial)) if self.has_callbacks else None
        return False, run.replay if run else None

    def _traced(self, *inputs: jax.Array) -> tuple[jax.Array | None, list[jax.Array]]:
        *values, serial = inputs
        count = len(values) - len(self.dynamic)
        arrays, numbers = iter(values), dict(zip(self.dynamic, values[count:], strict=True))
        position = itertools.count()

        def fill(x: object) -> object:
            if type(x) in (int, float):
                return numbers.get(next(position), x)
            return next(arrays) if x is _ARRAY else x

        args, kwargs = filled = substitute(self._blank, fill)
        before = Arguments(filled)
        engine = TraceEngine(serial, before.objects)
        with context.changed(engine=engine, xp=self.job.xp):
            result = self.job.fn(*args, **kwargs)
        if not before.is_same(Arguments(filled)):
            raise Obstacle("it changes one of its arguments", "Return the new values instead.")
        outline = Outline(before.objects)
        self.build, self.outputs = outline.builder(result), len(outline.arrays)
        for collector in engine.collectors.keys() & outline.containers.keys():
            raise local_collector(outline.containers[collector])
        self.flagged, self.has_callbacks = engine.flagged, engine.has_callbacks
        return engine.ok if engine.flagged else None, outline.arrays


def positions(
    job: Job, args: Args, kwargs: Kwargs, option: str, leaves: Callable[[Arguments], Sized]
) -> list[int]:
    """The leaves of the parameters that ``<option>_argnums`` and ``<option>_argnames`` name."""

    def listed(kind: str) -> list[Any]:
        value = job.options.jax.get(f"{option}_{kind}")
        return [] if value is None else [value] if isinstance(value, (int, str)) else list(value)

    parameters = job.parameters
    names = listed("argnames")
    names += [parameters.names[i] for i in listed("argnums") if i < len(parameters.names)]
    code = getattr(inspect.unwrap(parameters.fn), "__code__", None)
    found: list[int] = []
    start = 0
    for i, (name, value) in enumerate(parameters.named(args, kwargs)):
        count = len(leaves(Arguments(value)))
        # An array would answer a question about its type otherwise, without any error.
        is_asked = (
            option == "static" and code and bytecode.passes_to(code, name, ("isinstance", "type"))
        )
        if name in names or (i < len(args) and i in listed("argnums")) or is_asked:
            found += range(start, start + count)
        start += count
    return found


def _explain(error: Exception) -> Obstacle:
    frames = traceback.extract_tb(error.__traceback__)
    stack = [Location(frame.filename, frame.lineno or 0) for frame in frames]
    if isinstance(error, Obstacle):
        return Obstacle(error.cause, error.advice, stack)
    remedy = advice.for_control_flow(stack) or advice.KEEP_ARRAY
    return Obstacle(f"JAX cannot trace it ({summary(error)})", remedy, stack)
