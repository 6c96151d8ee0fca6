"""The frontend for NumPy's arrays.

The real call runs on NumPy, and is watched for side effects. It is then retraced on proxies, and
that has to take the same branches and give the same result.
"""

import functools
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import numpy as np

from xpcompile._core.dispatch.config import Config
from xpcompile._core.dispatch.frontend import Attempt, Executable, Why
from xpcompile._core.dispatch.tracing import TracingAttempt, TracingFrontend
from xpcompile._core.function import reasons
from xpcompile._core.function.arguments import Parameters, arrays_in, signature_of
from xpcompile._core.function.budget import Meter
from xpcompile._core.function.job import Job
from xpcompile._core.function.reasons import Reason
from xpcompile._core.ir import primitives
from xpcompile._core.ir.blocks import Node, Value
from xpcompile._core.ir.builder import too_large
from xpcompile._core.state.compare import magnitude
from xpcompile._core.state.paths import BranchLog
from xpcompile._core.trace.extension import Extension
from xpcompile._core.trace.retrace import raised, require_same, retrace_call
from xpcompile._core.trace.run import Retrace
from xpcompile._core.trace.trace import Trace
from xpcompile._core.util import compat, interrupts
from xpcompile._core.util.aliases import Args, Kwargs
from xpcompile._core.util.errors import Failure, Hint
from xpcompile._core.util.installation import torch_folder
from xpcompile._core.util.origin import places_in
from xpcompile._ext.dynamic import nodes
from xpcompile._ext.numpy import sparse, tables
from xpcompile._ext.numpy.driver import NumpyTracing
from xpcompile._ext.numpy.errstate import has_strict_errstate
from xpcompile._ext.numpy.extension import NumpyExtension
from xpcompile._ext.numpy.inputs import ArrayCheckpoint, ChangingFloats, Inputs
from xpcompile._ext.numpy.tracer import NumpyTracer
from xpcompile._ext.numpy.validation import ArrayValidation

#: The branches of a real call are logged for this many events, unless it is all traced.
_MAX_LOGGED_EVENTS = 20_000
#: With more of the user's instructions than this, a call cannot be unrolled into one graph.
_LONG = 15_000
#: With fewer elements in its arrays, a call that takes long is hardly made slow by their size.
_MAY_BE_HEAVY = 1000
#: A graph of nothing but views and these has left all the work to NumPy.
_NO_WORK = (
    *(primitives.host_call, primitives.length, nodes.note_size, primitives.for_numpy),
    primitives.tolerate,
)


class NumpyFrontend(TracingFrontend):
    """Traces and compiles one function for calls on NumPy arrays.

    It has no last resort: Dynamo would compute by torch's rules, and could not be checked.
    """

    compiler = "xpcompile._ext.numpy.lowering.compiling:compile_arrays"
    validation, is_bypassed = ArrayValidation, staticmethod(compat.has_special_stance)

    def __init__(self, job: Job) -> None:
        torch_folder()  # Only the worker imports it, but it has to be there.
        super().__init__(job)
        self.floats = ChangingFloats()

    def values(self, args: Args, kwargs: Kwargs, config: Config) -> list[object]:
        """Return the arguments, with an array of the same shape for each table, matrix or list."""
        given = [*args, *kwargs.values()]
        lists = set(map(id, tables.lists_among(given, config.conversions)))

        def as_array(x: Any) -> object:
            if sparse.is_sparse(x) or (tables.is_table(x) and tables.has_numbers(x)):
                return np.broadcast_to(0.0, x.shape)
            return np.asarray(x) if id(x) in lists else x

        return list(map(as_array, given))

    def signature(self, args: Args, kwargs: Kwargs, config: Config) -> Hashable:
        if has_strict_errstate():
            return reasons.STRICT_ERRORS
        given, values = [*args, *kwargs.values()], self.values(args, kwargs, config)
        if any(map(tables.is_table, values)):
            return reasons.OTHER_TABLE
        if next(arrays_in(values, through_objects=True), None) is None:
            return reasons.NO_ARRAYS
        kinds = (tuple(tables.dtypes_of(x)) if tables.is_table(x) else None for x in given)
        return *kwargs, *map(signature_of, values), *map(type, given), *kinds

    def attempt(
        self, args: Args, kwargs: Kwargs, config: Config, meter: Meter, *, waits: bool
    ) -> Attempt:
        attempt = NumpyAttempt(self, args, kwargs, waits=waits)
        attempt.run(config, meter)
        return attempt


class NumpyAttempt(TracingAttempt):
    """A call on NumPy's arrays. Each of its traces is a retrace on proxies."""

    tracing = NumpyTracing
    _frontend: NumpyFrontend
    _before: ArrayCheckpoint | None = None
    #: The failure to report, if leaving the captured arrays as they are turns out to be of no use.
    _first_failure: Failure | None = None

    def run(self, config: Config, meter: Meter) -> None:
        with self._preparing():
            call = self._job.parameters.fn, self._args, self._kwargs
            self._before = ArrayCheckpoint(*call, config, self._frontend.floats)
        if self._before is None:
            return self._run_plain(meter)
        is_short = self._is_traced(config) and not self._frontend.prospects.may_loop
        path = BranchLog(meter) if is_short else BranchLog(meter, _MAX_LOGGED_EVENTS)
        with path.logging():
            self._run_real(config, meter, path, set(map(id, self._before.data.values())))
        if self._failure and self._failure.hint is Hint.WARNS:  # NumPy's depend on the data.
            self._failure = Failure(self._failure.cause, hint=Hint.OTHER_CALL)

    @property
    def _is_long(self) -> bool:
        return self._frontend.prospects.may_loop and self._real.path.instructions > _LONG

    # Failures

    def trace(self, config: Config) -> Trace | Executable:
        try:
            return super().trace(config)
        except Failure as error:
            failure = error.copy()
        if failure.hint is Hint.NEEDS_WAITING or (failure.hint is Hint.FINAL and not self._is_long):
            failure = failure.copy(hint=Hint.NONE)
        if config.captured:
            self._first_failure = failure
        before = self._before
        if before is None or failure.hint in (Hint.OTHER_CALL, Hint.OUT_OF_TIME):
            raise failure
        conversion = failure.suspects.conversion or min(before.optional, default=None)
        is_captured = before.has_captured and self._failure is None
        raise failure.blaming(captured=is_captured, conversion=conversion)

    def explained(self, failure: Failure) -> Why:
        first = self._first_failure
        if first is not None and first.hint is not Hint.CONTROL_FLOW:
            failure = first
        if failure.hint is Hint.NEEDS_WAITING:  # No advice may point at a last resort.
            failure = failure.copy(hint=Hint.NONE)
        failure = failure.copy(advice=self._job.stats.remedy(failure, has_switches=False))
        if any(map(tables.is_table, (*self._args, *self._kwargs.values()))):
            # Strict mode is only about arrays.
            return Reason(failure.cause, str(failure.advice))
        return failure

    # The retrace

    def _extensions(self, config: Config) -> list[Extension]:
        assert self._before is not None
        size = sum(x.size for x in self._before.data.values() if type(x) is np.ndarray)
        tracer = self._tracer = NumpyTracer(
            may_cut=config.cuts_short and size >= _MAY_BE_HEAVY,
            may_rewrite=config.rewrites_libraries,
        )
        numbers, extensions = None, list[Extension]()
        if config.dynamic or config.reads or config.loops:
            from xpcompile._ext.dynamic.extension import DynamicExtension
            from xpcompile._ext.numpy.numbers import ArraySymbolicTracer

            numbers = ArraySymbolicTracer(config)
            extensions.append(DynamicExtension(numbers))
        if config.loops:
            from xpcompile._ext.loops.extension import LoopsExtension
            from xpcompile._ext.numpy.stage import NumpyStage

            assert numbers is not None
            stage = functools.partial(
                NumpyStage, tracer, self._is_long, symbolic=numbers, may_cut=config.cuts_short
            )
            extensions.append(LoopsExtension(self._job, config, stage))
        return [*extensions, NumpyExtension(tracer, self._job.xp, numbers)]

    def _retrace(self, extensions: list[Extension], config: Config) -> Trace:
        if self._is_long and not config.loops:
            raise too_large()
        try:
            trace = self._checked_trace(extensions, config)
        except Failure:
            raise
        except Exception as error:
            interrupts.reraise(error)
            raise _not_on_proxies(error) from None
        if trace.notes.host_calls and not any(map(_computes, trace.graph.block.all_nodes())):
            names = ", ".join(dict.fromkeys(call.name for call in trace.notes.host_calls))
            raise Failure(f"all of its work would be done by {names}, which is not traced")
        return trace

    def _checked_trace(self, extensions: list[Extension], config: Config) -> Trace:
        """Trace the call on proxies, and check that against the real call."""
        assert self._before is not None
        real, job, tracer = self._real, self._job, self._tracer
        inputs = tracer.inputs = Inputs(tracer, self._before, captured=config.captured)
        extension: Any = extensions[-1]
        loops: Any = extensions[-2] if config.loops else None
        parameters = Parameters(inputs.fn)
        if not tracer.may_cut:  # It runs to its end, and takes about as long as the real call.
            real.meter.add(real.meter.plain_seconds())
        result, trace, path = retrace_call(
            NumpyTracing,
            replace(job, parameters=parameters, fn=parameters.bind(job.xp)),
            inputs.args,
            inputs.kwargs,
            real.meter,
            Retrace(real.volatile, function=job.parameters.fn),
            extensions,
            unopened=inputs.traced,
        )
        if place := loops.other_branch(real.path) if loops else real.path.first_divergence(path):
            raise Failure("it takes another branch when it is traced", "", [place])
        if trace.notes.is_cut_short:
            return trace
        scale = magnitude(x for x in self._before.data.values() if type(x) is np.ndarray)
        for own in (loops.comparable(result) if loops else (result,)) or ():
            require_same(own, real.result, scale)
            for proxy, given in extension.changed:
                require_same(proxy, given, scale)
        return trace


def _computes(node: Node) -> bool:
    is_view = isinstance(node.result, Value) and node.result.view is not None
    return not (is_view or node.op in _NO_WORK)


def _not_on_proxies(error: Exception) -> Failure:
    """Return the failure for an exception that only the retrace has raised."""
    if any(name in str(error) for name in ("TracedArray", "TracedScalar")):
        places = [x for x in places_in(error) if not x.filename.endswith((".pyx", "source>"))]
        return Failure("it hands an array to code in C", "", places)
    return raised(error)
