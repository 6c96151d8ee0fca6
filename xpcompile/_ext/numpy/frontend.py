"""Turns a NumPy call into one on tensors, and its result back into that of the plain call.

While there is no graph, the NumPy call runs under watch. If it has no side effects, the call is
rehearsed on tensors, and that is recorded. The rehearsal must agree with NumPy's result, which
also says what types to give back.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np
import torch

from xpcompile._core.dispatch.calls import Calls, Watched
from xpcompile._core.dispatch.rewriter import Request
from xpcompile._core.function import reasons
from xpcompile._core.function.arguments import Parameters, signature_of
from xpcompile._core.function.budget import Meter
from xpcompile._core.function.job import Job
from xpcompile._core.function.reasons import Reason
from xpcompile._core.ir.blocks import Value, values_in
from xpcompile._core.ir.guards import Guard
from xpcompile._core.ir.operators import aten
from xpcompile._core.ir.primitives import for_numpy, host_call, require_finite, tolerate
from xpcompile._core.runtime.generators import drawing_devices
from xpcompile._core.state.compare import magnitude
from xpcompile._core.state.effects import RANDOM
from xpcompile._core.state.facts import Fact
from xpcompile._core.state.paths import Path
from xpcompile._core.trace.failures import Disagrees, Passing, Warned
from xpcompile._core.trace.host_calls import Kernels
from xpcompile._core.trace.rehearsal import rehearsing
from xpcompile._core.trace.trace import Adapter, Trace, record
from xpcompile._core.util import interrupts
from xpcompile._core.util.advice import USE_XP, ForCaller
from xpcompile._core.util.aliases import Args, Array, DType, Function, Kwargs
from xpcompile._core.util.arrays import to_compare
from xpcompile._core.util.errors import Failure, NeedsFirst, OutOfTime, summary
from xpcompile._core.util.origin import places_in
from xpcompile._ext.dynamic.integers import untraced_value
from xpcompile._ext.dynamic.tensors import ops
from xpcompile._ext.dynamic.tensors.symbolic import TorchSymbolicTracer
from xpcompile._ext.numpy import kernels
from xpcompile._ext.numpy.conversion import Converted, Extras, has_arrays
from xpcompile._ext.numpy.host_calls import NumpyHostCalls
from xpcompile._ext.numpy.results import numbers_of, template_of, to_numpy
from xpcompile._ext.numpy.semantics import LENIENT, NumpySemantics, UsesList, raises_on_overflow
from xpcompile._ext.numpy.tables import PathThroughTables, is_table

#: A call that is not watched is followed this far, to see which branches it takes.
_EVENTS_FOLLOWED = 20_000
_NO_WORK = host_call, ops.length, ops.note_size, for_numpy, require_finite, tolerate
_KERNELS = Kernels(kernels.special_function, kernels.ufunc)
_OTHER_BRANCH = (
    "it takes another branch on tensors than on NumPy arrays",
    "Ask about an array with xp.isdtype, the dtypes of xp, and its shape.",
)


class _Real(NamedTuple):
    """A call that has run on NumPy. It has no `trace` if it was not watched."""

    args: Args
    kwargs: Kwargs
    result: object
    trace: Trace | None
    path: Path
    meter: Meter
    #: The library functions that have failed in its latest rehearsal, the innermost first.
    failures: list[object]


class NumpyCalls(Calls):
    are_readable = False  # Dynamo would compute by torch's rules, and could not be checked.

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        #: Lists, until the user's code treats one as a list. Scalars, once a library refuses one.
        self._extras = Extras()
        #: The first value of each attribute that is a float. ``None`` once a tensor would not do.
        self._floats: dict[str, object] | None = {}
        #: The library functions that get NumPy's arrays. ``None`` while no detours are needed.
        self._on_numpy: frozenset[object] | None = None

    def signature(self, args: Args, kwargs: Kwargs) -> Hashable:
        if raises_on_overflow():
            return reasons.STRICT_ERRORS
        values = self.values(args, kwargs)
        if any(map(is_table, values)):
            return reasons.OTHER_TABLE
        if not has_arrays(values, in_objects=True):
            return reasons.NO_ARRAYS
        return *kwargs, *map(signature_of, values), *map(type, (*args, *kwargs.values()))

    def values(self, args: Args, kwargs: Kwargs) -> list[object]:
        return self._extras.as_arrays([*args, *kwargs.values()])

    def _run(
        self, args: Args, kwargs: Kwargs, meter: Meter, request: Request, *, is_watched: bool
    ) -> Watched:
        try:
            converted = self._convert(args, kwargs)
        except Failure as error:
            failure = error.detached()
        else:
            tables = {id(x): x for x in converted.tables.values()}
            limit = math.inf if is_watched else _EVENTS_FOLLOWED
            path = PathThroughTables(meter, list(tables.values())) if tables else Path(meter, limit)
            with path.following():
                result, watched = self._real_call(
                    (args, kwargs), meter, request, is_watched, tables
                )
            if isinstance(path, PathThroughTables) and not isinstance(watched, OutOfTime):
                watched = path.failure() or watched
            if not isinstance(watched, Failure):
                real = _Real(args, kwargs, result, watched, path, meter, [])
                watched = self._on_tensors(converted, real, request)
            elif isinstance(watched, Warned):  # NumPy's warnings depend on the data.
                watched = Passing(watched.cause)
            if isinstance(watched, Failure):
                watched = self._adapt_to(watched, converted, request)
            return Watched(result, watched)
        return Watched(self.job.plain(args, kwargs), failure)

    def _on_tensors(self, converted: Converted, real: _Real, request: Request) -> Trace | Failure:
        """The call as it is converted, else with constants, else with parts of it on NumPy."""

        def attempt(converted: Converted) -> Trace | Failure:
            rehearse = functools.partial(self._rehearse, converted, real)
            return self._best(rehearse, request, is_watched=real.trace is not None)

        outcome = attempt(converted)
        if not _is_final(outcome):
            return outcome
        if converted.has_captured:  # Code that takes them for NumPy's may do with constants.
            extras = self._extras._replace(captured=False)
            second = attempt(Converted(self.job.parameters.fn, real.args, real.kwargs, extras))
            self._extras = extras if isinstance(second, Trace) else self._extras
            if isinstance(second, (Trace, OutOfTime)):
                return second
        if real.path.is_all_in_libraries() or self._may_convert_otherwise(outcome, converted):
            return outcome
        return self._with_detours(functools.partial(attempt, converted), real) or outcome

    def _with_detours(
        self, attempt: Callable[[], Trace | Failure], real: _Real
    ) -> Trace | Failure | None:
        """Move one failing function after the other to NumPy. ``None`` if that is of no use."""
        before = self._on_numpy
        self._on_numpy = before or frozenset()
        outcome = attempt()
        while _is_final(outcome) and (new := [x for x in real.failures if x not in self._on_numpy]):
            self._on_numpy |= {new[0]}
            outcome = attempt()
        if isinstance(outcome, Trace):
            is_of_use = any(x.op not in _NO_WORK for x in outcome.graph.block.all_nodes())
        else:  # An obstacle that lies beyond those functions is the one to tell of.
            is_of_use = not _is_final(outcome) or (bool(self._on_numpy) and not real.failures)
        if not is_of_use or _is_final(outcome):
            self._on_numpy = before
        return outcome if is_of_use else None

    def _may_convert_otherwise(self, failure: object, converted: Converted) -> bool:
        is_refused = isinstance(failure, _Refused) and _has_numpy_scalar(converted)
        return is_refused or bool(self._extras.attributes)

    def _adapt_to(self, failure: Failure, converted: Converted, request: Request) -> Failure:
        """It is only passing if the next call can be converted in another way."""
        failure = failure.as_final() if isinstance(failure, NeedsFirst) else failure
        is_final = type(failure) in (Failure, _Refused)
        if isinstance(failure, UsesList):
            self._extras = self._extras._replace(lists=False)
        elif isinstance(failure, _Refused) and _has_numpy_scalar(converted):
            self._extras = self._extras._replace(numpy_scalars=True)
        elif is_final and self._extras.attributes:
            self._extras, self._floats = self._extras._replace(attributes=frozenset()), None
        elif is_final and converted.has_held_tables:
            self._extras = self._extras._replace(held_tables=False)
        elif is_final and converted.tables:  # They are no arrays, so strict mode lets them be.
            request.history.excuse(Reason(failure.cause, self.job.stats.remedy(failure)))
        else:
            return failure
        return Passing(failure.cause, failure.advice, failure.stack)

    def _convert(self, args: Args, kwargs: Kwargs) -> Converted:
        """A float that differs from one fit to the next is data, and becomes a tensor too."""
        call, first = (self.job.parameters.fn, args, kwargs), self._floats
        try:
            converted = Converted(*call, self._extras)
        except Failure:
            converted = Converted(*call, self._extras._replace(captured=False))
        floats = converted.floats.items()
        changed = {k for k, x in floats if first is not None and first.setdefault(k, x) != x}
        if changed <= self._extras.attributes:
            return converted
        self._extras = self._extras._replace(attributes=self._extras.attributes | changed)
        return self._convert(args, kwargs)

    def _torch_job(self, fn: Function) -> Job:
        """The job of a rehearsal, which returns the numbers in the result of `fn`."""
        parameters = Parameters(fn)
        on_tensors = parameters.bind(self.job.extend(torch))

        def rehearsal(*args: object, **kwargs: object) -> list[Array]:
            return numbers_of(on_tensors(*args, **kwargs))

        return dataclasses.replace(self.job, parameters=parameters, xp=torch, fn=rehearsal)

    def _adapter(self, converted: Converted, real: _Real) -> Adapter:
        def load(fact: Fact) -> tuple[Guard, ...]:
            table = converted.tables.get(id(fact.value))
            guards = converted.origins[id(fact.value)].loading(fact)
            if table is not None and isinstance(real.path, PathThroughTables):
                return guards[0], real.path.guard(fact, table), guards[1]
            return guards

        semantics, detour = NumpySemantics(converted.lists), None
        real.failures.clear()
        if self._on_numpy is not None:
            detour = NumpyHostCalls(self._on_numpy, real.failures, converted, semantics).around
        lacks_headings = any(x.ndim == 2 for x in converted.tables.values())
        loads = dict.fromkeys(converted.origins, load)
        return Adapter(semantics, self.job.parameters.fn, lacks_headings, loads, detour, _KERNELS)

    def _rehearse(
        self, converted: Converted, real: _Real, symbolic: TorchSymbolicTracer | None
    ) -> Trace | Failure:
        args, kwargs, result, watched, path, meter, _ = real
        terms = symbolic.terms if symbolic else None
        try:
            if watched and drawing_devices(watched.graph.block):
                raise Failure(*RANDOM)
            expected = numbers_of(result, given=[*args, *kwargs.values()])
            adapter = self._adapter(converted, real)
            call = self._torch_job(converted.fn), converted.args, converted.kwargs, adapter
            with rehearsing(meter, symbolic) as own_path:
                numbers, outcome = record(*call, watched, meter, symbolic)
            if isinstance(outcome, Trace):
                assert isinstance(numbers, list)
                if outcome.hashes_tensors:
                    raise Failure("it puts an element in a set, or looks one up in a dict")
                place = terms.other_branch(path) if terms else path.parting_from(own_path)
                if place is not None:
                    raise Failure(*_OTHER_BRANCH, [place])
                _require_same_views(outcome)
                numbers = list(map(untraced_value, numbers))
                values = to_numpy(numbers)
                try:
                    has_values = terms is None or terms.has_result
                    _require_agreement(expected, values, converted.arrays, has_values)
                except Failure as error:
                    raise Disagrees(error.cause, error.advice) if terms else error from None
                outcome.epilogue = template_of(
                    result,
                    (args, kwargs),
                    converted.arrays,
                    numbers,
                    outcome.epilogue,
                    has_many_paths=outcome.is_rewritten,
                )
                python = *outcome.prologue.python, LENIENT
                outcome.prologue = outcome.prologue._replace(python=python)
            return outcome
        except Failure as failure:
            return failure.detached()
        except Exception as error:
            interrupts.reraise(error)
            stack = places_in(error)
            cause = f"it does not run on tensors ({summary(error)})"
            return (_Refused if isinstance(error, TypeError) else Failure)(cause, USE_XP, stack)


class _Refused(Failure):
    """A library may take a NumPy scalar for an array, and refuse it beside tensors."""


def _is_final(outcome: Trace | Failure) -> bool:
    return type(outcome) in (Failure, _Refused, NeedsFirst, Warned)


def _has_numpy_scalar(converted: Converted) -> bool:
    return any(isinstance(x, np.number) for x in (*converted.args, *converted.kwargs.values()))


def _require_same_views(trace: Trace) -> None:
    """Where torch has a copy and NumPy a view, a change in place reaches only one of the two."""
    block = trace.graph.block
    copies: set[Value] = set()
    for node in block.all_nodes():
        written = {value.base for value in node.writes}
        if not written.isdisjoint(copies):
            raise Failure("it changes an array of which torch has a copy, and NumPy a view")
        if node.op is aten.flip.default or (node.op is ops.call and "flip" in node.args[0]):
            copies |= {x.base for x in values_in((node.args, node.result))}


def _require_agreement(
    expected: list[Array], values: list[Array], inputs: list[Array], has_values: bool
) -> None:
    scale = magnitude(inputs)
    pairs = list(zip(expected, values, strict=False))
    agree = (_close(a, b, scale) if has_values else np.shape(a) == np.shape(b) for a, b in pairs)
    if len(expected) != len(values) or not all(agree):
        raise Failure(
            "it gives another result on tensors than on NumPy arrays",
            ForCaller("Call it on tensors to see how. Passing floats for integers may help."),
        )
    for plain, value in pairs:
        if any(np.may_share_memory(plain, x) != np.may_share_memory(value, x) for x in inputs):
            raise Failure("it returns a view of an array that torch has to copy")
        if any(np.may_share_memory(plain, a) > np.may_share_memory(value, b) for a, b in pairs):
            raise Failure("its results share memory in NumPy, but not in torch")
        wanted, found = np.asarray(plain).dtype, np.asarray(value).dtype
        if isinstance(plain, (np.ndarray, np.generic)) and not _holds(found, wanted):
            raise Failure(f"it computes in {found} on tensors, and in {wanted} on NumPy arrays")


def _holds(found: DType, wanted: DType) -> bool:
    """A library may count in integers on torch, and in floats on NumPy."""
    return bool(np.can_cast(wanted, found) or (found == np.int64 and wanted.kind in "uf"))


def _close(expected: Array, value: Array, scale: float) -> bool:
    expected = np.asarray(expected)
    if expected.shape != np.shape(value):
        return False
    pairs = to_compare(np.asarray(value), expected)
    if expected.dtype.kind not in "fc":
        return all(np.array_equal(*pair) for pair in pairs)
    # For float64 that is 2e-9: loose enough for rounding, too tight for a step in float32.
    eps = float(np.finfo(expected.dtype).eps)
    slack = eps**0.55 * magnitude([expected]) + 100 * eps * scale
    with np.errstate(all="ignore"):
        return all(np.allclose(*pair, rtol=0, atol=slack, equal_nan=True) for pair in pairs)
