"""Traces one graph with ``jax.jit``."""

import inspect
import itertools
import traceback
from collections.abc import Sequence
from typing import Any, Literal

import jax
import numpy as np

from xpcompile._core import advice, bytecode, context
from xpcompile._core.engine import local_collector
from xpcompile._core.errors import BranchMismatchError, Obstacle, summary
from xpcompile._core.job import Job
from xpcompile._core.origin import Location
from xpcompile._jax.engine import RUNS, TraceEngine
from xpcompile._jax.values import Arguments, Builder, Outline, is_array, substitute

#: These name the function's own parameters, which ``jax.jit`` does not get to see.
_BY_PARAMETER = ("static_argnums", "static_argnames", "donate_argnums", "donate_argnames")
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
        self._blank = substitute((given.args, given.kwargs), lambda x: _ARRAY if is_array(x) else x)
        options = {name: x for name, x in job.options.jax.items() if name not in _BY_PARAMETER}
        self.donated = positions(job, given, "donate")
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

    def _traced(self, *inputs: jax.Array) -> tuple[jax.Array | None, list[jax.Array]]:
        *values, serial = inputs
        count = len(values) - len(self.dynamic)
        arrays, numbers = iter(values), dict(zip(self.dynamic, values[count:], strict=True))
        position = itertools.count()

        def fill(x: object) -> object:
            if type(x) in (int, float):
                return numbers.get(next(position), x)
            return next(arrays) if x is _ARRAY else x

        args, kwargs = substitute(self._blank, fill)
        before = Arguments(args, kwargs)
        engine = TraceEngine(serial, before.objects)
        with context.changed(engine=engine, xp=self.job.xp):
            result = self.job.fn(*args, **kwargs)
        if not before.is_same(Arguments(args, kwargs)):
            raise Obstacle("it changes one of its arguments", "Return the new values instead.")
        outline = Outline(before.objects)
        self.build, self.outputs = outline.builder(result), len(outline.arrays)
        for collector in engine.collectors.keys() & outline.containers.keys():
            raise local_collector(outline.containers[collector])
        self.flagged, self.has_callbacks = engine.flagged, engine.has_callbacks
        return engine.ok if engine.flagged else None, outline.arrays


def positions(job: Job, given: Arguments, option: Literal["static", "donate"]) -> list[int]:
    """The static numbers or donated arrays, as ``<option>_argnums`` and ``_argnames`` name them."""

    def listed(kind: str) -> list[Any]:
        value = job.options.jax.get(f"{option}_{kind}")
        return [] if value is None else [value] if isinstance(value, (int, str)) else list(value)

    parameters = job.parameters
    names = listed("argnames")
    names += [parameters.names[i] for i in listed("argnums") if i < len(parameters.names)]
    code = getattr(inspect.unwrap(parameters.fn), "__code__", None)
    found: list[int] = []
    start = 0
    for i, (name, value) in enumerate(parameters.named(given.args, given.kwargs)):
        contents = Arguments((value,), {})
        count = len(contents.numbers if option == "static" else contents.arrays)
        is_named = name in names or (i < len(given.args) and i in listed("argnums"))
        # An array would answer a question about its type otherwise, without any error.
        is_asked = code and bytecode.passes_to(code, name, ("isinstance", "type"))
        if is_named or (option == "static" and is_asked):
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
