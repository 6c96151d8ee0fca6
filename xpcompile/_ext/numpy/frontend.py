"""The frontend for NumPy's arrays, which gets its graphs by tracing on tensors.

The real call runs on NumPy, and is watched for side effects. It is then retraced on tensors. The
retrace must agree with NumPy's result, which also says what types a warm call has to give back.
"""

import math
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from xpcompile._core.dispatch.config import Config
from xpcompile._core.dispatch.frontend import Attempt, Executable, Why
from xpcompile._core.dispatch.tensors import Extensions, TensorAttempt, TensorFrontend
from xpcompile._core.function import reasons
from xpcompile._core.function.arguments import Parameters, signature_of
from xpcompile._core.function.budget import Meter
from xpcompile._core.function.job import Job
from xpcompile._core.function.reasons import Reason
from xpcompile._core.ir import primitives
from xpcompile._core.runtime.generators import drawing_devices
from xpcompile._core.state.effects import RANDOM
from xpcompile._core.state.paths import BranchLog
from xpcompile._core.trace.driver import trace_call
from xpcompile._core.trace.extension import Extension
from xpcompile._core.trace.retrace import silenced
from xpcompile._core.trace.run import Retrace
from xpcompile._core.trace.trace import Trace
from xpcompile._core.util import interrupts
from xpcompile._core.util.advice import USE_XP
from xpcompile._core.util.aliases import Args, Array, Function, Kwargs
from xpcompile._core.util.errors import Failure, Hint, summary
from xpcompile._core.util.origin import places_in
from xpcompile._ext.dynamic.integers import untraced_value
from xpcompile._ext.dynamic.tensors import ops
from xpcompile._ext.numpy.agreement import require_agreement, require_same_views
from xpcompile._ext.numpy.conversion import (
    CONVERT_SCALARS,
    KEEP_CAPTURED_TABLES,
    ChangingFloats,
    Converted,
    as_arrays,
    has_arrays,
)
from xpcompile._ext.numpy.extension import NumpyExtension
from xpcompile._ext.numpy.results import numbers_of, template_of, to_numpy
from xpcompile._ext.numpy.semantics import has_strict_errstate
from xpcompile._ext.numpy.tables import TableAccessLog, is_table

#: The branches of a real call that is not traced are logged for this many events.
_MAX_LOGGED_EVENTS = 20_000
#: A graph of nothing but these has left all the work to NumPy.
_NO_WORK = (
    *(primitives.host_call, primitives.length, ops.note_size, primitives.for_numpy),
    *(primitives.require_finite, primitives.tolerate),
)
_OTHER_BRANCH = (
    "it takes another branch on tensors than on NumPy arrays",
    "Ask about an array with xp.isdtype, the dtypes of xp, and its shape.",
)


class NumpyFrontend(TensorFrontend):
    """Traces and compiles one function for calls on NumPy arrays."""

    has_last_resort = False  # Dynamo would compute by torch's rules, and could not be checked.

    def __init__(self, job: Job, extensions: Extensions) -> None:
        super().__init__(job, extensions)
        self.floats = ChangingFloats()

    def values(self, args: Args, kwargs: Kwargs, config: Config) -> list[object]:
        return as_arrays([*args, *kwargs.values()], config.conversions)

    def signature(self, args: Args, kwargs: Kwargs, config: Config) -> Hashable:
        if has_strict_errstate():
            return reasons.STRICT_ERRORS
        values = self.values(args, kwargs, config)
        if any(map(is_table, values)):
            return reasons.OTHER_TABLE
        if not has_arrays(values, in_objects=True):
            return reasons.NO_ARRAYS
        return *kwargs, *map(signature_of, values), *map(type, (*args, *kwargs.values()))

    def attempt(
        self, args: Args, kwargs: Kwargs, config: Config, meter: Meter, *, waits: bool
    ) -> Attempt:
        attempt = NumpyAttempt(self, args, kwargs, waits=waits)
        attempt.run(config, meter)
        return attempt


class NumpyAttempt(TensorAttempt):
    """A call on NumPy's arrays. Each of its traces is a retrace on tensors."""

    _frontend: NumpyFrontend
    _converted: Converted | None = None
    #: The library functions in which the latest retrace has failed, or ``None`` before one.
    _callees: list[Hashable] | None = None
    #: The failure to report, if other ways to get to tensors turn out to be of no use.
    _first_failure: Failure | None = None

    def run(self, config: Config, meter: Meter) -> None:
        with self._preparing():
            self._converted = self._convert(config)
        if self._converted is None:
            return self._run_plain(meter)
        tables = {id(x): x for x in self._converted.tables.values()}
        limit = math.inf if self._is_traced(config) else _MAX_LOGGED_EVENTS
        path = TableAccessLog(meter, list(tables.values())) if tables else BranchLog(meter, limit)
        with path.logging():
            self._run_real(config, meter, path, tables)
        hint = self._failure and self._failure.hint
        if self._failure and hint is Hint.WARNS:  # NumPy's warnings depend on the data.
            self._failure = Failure(self._failure.cause, hint=Hint.OTHER_CALL)
        if isinstance(path, TableAccessLog) and hint is not Hint.OUT_OF_TIME:
            self._failure = path.failure() or self._failure

    def _convert(self, config: Config) -> Converted:
        call = self._job.parameters.fn, self._args, self._kwargs
        try:
            return Converted(*call, config, self._frontend.floats)
        except Failure:  # Torch may lack the dtype of a captured array, which can be a constant.
            return Converted(*call, replace(config, captured=False), self._frontend.floats)

    # Failures

    def trace(self, config: Config) -> Trace | Executable:
        self._callees = None
        try:
            return super().trace(config)
        except Failure as error:
            failure = error.copy()
        if failure.hint is Hint.NEEDS_WAITING:
            failure = failure.copy(hint=Hint.NONE)
        # A failure outside all library functions, which no host call mends, is the one to report.
        is_beyond = config.host_calls and self._callees == []
        if (
            is_beyond
            or self._first_failure is None
            or (config.captured and config.host_calls is None)
        ):
            self._first_failure = failure
        raise self._with_suspects(failure)

    def _with_suspects(self, failure: Failure) -> Failure:
        """Return the failure with the other ways to get to tensors that `next_config` may try."""
        converted = self._converted
        if converted is None or failure.hint in (Hint.OTHER_CALL, Hint.OUT_OF_TIME):
            return failure
        conversion = failure.suspects.conversion or min(converted.optional, default=None)
        if self._callees is None:  # The real call is to blame.
            return failure.blaming(conversion=conversion)
        # Only the user's own code can have its calls moved to NumPy.
        may_move = (
            conversion in (None, KEEP_CAPTURED_TABLES) and not self._real.path.is_all_in_libraries()
        )
        callees = tuple(self._callees) if may_move else None
        return failure.blaming(
            captured=converted.has_captured, callees=callees, conversion=conversion
        )

    def explained(self, failure: Failure) -> Why:
        first = self._first_failure
        if first is not None and first.hint is not Hint.CONTROL_FLOW and self._callees is not None:
            failure = first
        if self._converted and self._converted.tables:  # Strict mode is only about arrays.
            return Reason(failure.cause, self._job.stats.remedy(failure))
        return failure

    # The retrace

    def _retrace(self, extensions: list[Extension], config: Config) -> Trace:
        real, self._callees = self._real, []
        if real.trace is not None and drawing_devices(real.trace.graph.block):
            raise Failure(*RANDOM)
        converted = self._converted if config.captured else self._convert(config)
        assert converted is not None
        extension = NumpyExtension(converted, real, config.host_calls)
        self._callees = extension.failed_callees
        loops: Any = extensions[-1] if config.loops else None
        if loops is not None:
            loops.scalars = extension.semantics
        try:
            trace = self._checked_trace(converted, [*extensions, extension], loops)
        except Failure:
            raise
        except Exception as error:
            interrupts.reraise(error)
            raise _not_on_tensors(error, converted) from None
        if config.host_calls and all(x.op in _NO_WORK for x in trace.graph.block.all_nodes()):
            self._callees = [*config.host_calls]
            raise Failure("all of its work would be done by NumPy")
        return trace

    def _checked_trace(
        self, converted: Converted, extensions: list[Extension], loops: Any
    ) -> Trace:
        """Trace the call on tensors, and check that against the real call."""
        real, call = self._real, (self._args, self._kwargs)
        expected = numbers_of(real.result, given=[*self._args, *self._kwargs.values()])
        with silenced(real.meter, logs_branches=loops is None) as path:
            numbers, trace = trace_call(
                self._job_on_tensors(converted.fn),
                converted.args,
                converted.kwargs,
                real.meter,
                retrace=Retrace(real.volatile, function=self._job.parameters.fn),
                extensions=extensions,
                unopened=converted.origins,
            )
        if isinstance(trace, Failure):
            raise trace
        if trace.notes.hashes_tensors:
            raise Failure("it puts an element in a set, or looks one up in a dict")
        if place := loops.other_branch(real.path) if loops else real.path.first_divergence(path):
            raise Failure(*_OTHER_BRANCH, [place])
        require_same_views(trace)
        assert isinstance(numbers, list)
        numbers = list(map(untraced_value, numbers))
        has_values = loops is None or loops.has_result
        require_agreement(expected, to_numpy(numbers), converted.arrays, has_values)
        trace.epilogue = template_of(
            real.result, call, converted.arrays, numbers, trace.epilogue, has_many_paths=bool(loops)
        )
        return trace

    def _job_on_tensors(self, fn: Function) -> Job:
        """Return a job that calls `fn` with torch's ``xp``, and lists the numbers in its result."""
        parameters = Parameters(fn)
        on_tensors = parameters.bind(self._job.extend(torch))

        def numbers(*args: object, **kwargs: object) -> list[Array]:
            return numbers_of(on_tensors(*args, **kwargs))

        return replace(self._job, parameters=parameters, xp=torch, fn=numbers)


def _not_on_tensors(error: Exception, converted: Converted) -> Failure:
    """Return the failure for an exception that the function has raised only on tensors."""
    cause = f"it does not run on tensors ({summary(error)})"
    failure = Failure(cause, USE_XP, places_in(error))
    # A library may take a NumPy scalar for an array, and refuse it beside tensors.
    arguments = *converted.args, *converted.kwargs.values()
    if isinstance(error, TypeError) and any(isinstance(x, np.number) for x in arguments):
        return failure.blaming(conversion=CONVERT_SCALARS)
    return failure
