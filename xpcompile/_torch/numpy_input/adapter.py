"""Turns a NumPy call into one on tensors, and its result back into that of the plain call.

While there is no graph, the NumPy call runs under watch. If it has no side effects, the call is
rehearsed on tensors, and that is recorded. The rehearsal must agree with NumPy's result, which
also says what types to give back.
"""

import cmath
import dataclasses
import functools
import operator
import traceback
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np
import torch

from xpcompile._core import reasons
from xpcompile._core.advice import USE_XP, ForCaller
from xpcompile._core.aliases import Args, Array, DType, Kwargs
from xpcompile._core.arguments import arrays_in, signature_of
from xpcompile._core.budget import Meter
from xpcompile._core.compare import magnitude
from xpcompile._core.errors import NeedsFirst, Obstacle, summary
from xpcompile._core.job import Job
from xpcompile._core.origin import Location
from xpcompile._core.paths import Path
from xpcompile._numbers.integers import unnoted
from xpcompile._torch.dispatch.calls import Calls, Request, Watched
from xpcompile._torch.frontends.record.general import steps
from xpcompile._torch.frontends.record.general.follower import TorchFollower
from xpcompile._torch.frontends.record.obstacles import RANDOM, Passing, Warned
from xpcompile._torch.frontends.record.recording import Recording, record
from xpcompile._torch.frontends.record.rehearsal import SILENT, rehearsing
from xpcompile._torch.ir.blocks import values_in
from xpcompile._torch.ir.expressions import Expression, display
from xpcompile._torch.ir.guards import MISS
from xpcompile._torch.ir.operators import aten
from xpcompile._torch.ir.primitives import Unmet
from xpcompile._torch.ir.template import Template, hole
from xpcompile._torch.numpy_input.conversion import (
    Converted,
    Extras,
    convert,
    has_arrays,
)
from xpcompile._torch.numpy_input.semantics import NumpySemantics, UsesList, raises_on_overflow
from xpcompile._torch.runtime.generators import drawing_devices
from xpcompile._torch.runtime.plan import Serve
from xpcompile._torch.state.facts import is_instance
from xpcompile._torch.state.templates import Speller
from xpcompile._torch.state.walk import State

_NUMBERS = (np.ndarray, np.number, np.bool_, torch.Tensor, bool, int, float, complex)
_OTHER_BRANCH = (
    "it takes another branch on tensors than on NumPy arrays",
    "Ask about an array with xp.isdtype, the dtypes of xp, and its shape.",
)


class NumpyCalls(Calls):
    are_readable = False  # Dynamo would compute by torch's rules, and could not be checked.

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        on_tensors = job.parameters.bind(job.extend(torch))

        def rehearsal(*args: object, **kwargs: object) -> list[Array]:
            return _numbers_of(on_tensors(*args, **kwargs))[0]

        #: Lists, until the user's code treats one as a list. Scalars, once a library refuses one.
        self._extras = Extras()
        self._torch_job = dataclasses.replace(job, xp=torch, fn=rehearsal)

    def signature(self, args: Args, kwargs: Kwargs) -> Hashable:
        if raises_on_overflow():
            return reasons.STRICT_ERRORS
        values = self.values(args, kwargs)
        if not has_arrays(values, in_objects=True):
            return reasons.NO_ARRAYS
        return *kwargs, *map(signature_of, values)

    def values(self, args: Args, kwargs: Kwargs) -> list[object]:
        return self._extras.as_arrays(super().values(args, kwargs))

    def record(self, args: Args, kwargs: Kwargs, meter: Meter, request: Request) -> Watched:
        try:
            converted = convert(args, kwargs, self._extras)
        except Obstacle as error:
            obstacle = error.detached()
        else:
            with (path := Path(meter)).following():
                result, watched = record(self.job, args, kwargs, meter=meter)
            if isinstance(watched, Recording):
                call = converted, (args, kwargs), result, watched, path, meter
                watched = self._most_general(functools.partial(self._rehearse, *call), request)
            elif isinstance(watched, Warned):  # NumPy's warnings depend on the data.
                watched = Passing(watched.cause)
            if isinstance(watched, NeedsFirst):
                watched = watched.as_final()
            if isinstance(watched, UsesList):
                self._extras = self._extras._replace(lists=False)
            elif isinstance(watched, _Refused) and _has_numpy_scalar(converted):
                self._extras = self._extras._replace(numpy_scalars=True)
                watched = Passing(watched.cause)
            return Watched(result, watched, converted[:2])
        return Watched(self.job.plain(args, kwargs), obstacle, (args, kwargs))

    def _rehearse(
        self,
        converted: Converted,
        original: tuple[Args, Kwargs],
        result: object,
        watched: Recording,
        path: Path,
        meter: Meter,
        follower: TorchFollower | None,
    ) -> Recording | Obstacle:
        try:
            if drawing_devices(watched.graph.block):
                raise Obstacle(*RANDOM)
            expected, template = _numbers_of(result, given=[*original[0], *original[1].values()])
            semantics = NumpySemantics(converted.lists)
            with rehearsing(meter) as own_path:
                numbers, outcome = record(
                    self._torch_job, *converted[:2], semantics, watched, meter, follower
                )
            if isinstance(outcome, Recording):
                assert isinstance(numbers, list)
                inputs = list(arrays_in(original, through_objects=True))
                if outcome.hashes_tensors:
                    raise Obstacle("it puts an element in a set, or looks one up in a dict")
                if (place := path.parting_from(own_path)) is not None:
                    raise Obstacle(*_OTHER_BRANCH, [place])
                _require_same_views(outcome, converted)
                _require_agreement(expected, _to_numpy(map(unnoted, numbers)), inputs)
                parts = converted, self._extras, original[0], template, expected, inputs
                outcome.adapt = _Result(*parts).around
            return outcome
        except Obstacle as obstacle:
            return obstacle.detached()
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            stack = [Location(frame.filename, frame.lineno or 0) for frame in frames]
            cause = f"it does not run on tensors ({summary(error)})"
            return (_Refused if isinstance(error, TypeError) else Obstacle)(cause, USE_XP, stack)


class _Refused(Obstacle):
    """A library may take a NumPy scalar for an array, and refuse it beside tensors."""


def _has_numpy_scalar(converted: Converted) -> bool:
    return any(isinstance(x, np.number) for x in (*converted.args, *converted.kwargs.values()))


class _Result:
    """How to make the NumPy call's result of the numbers that a graph returns."""

    def __init__(
        self,
        converted: Converted,
        extras: Extras,
        args: Args,
        template: Template,
        expected: list[Array],
        inputs: list[Array],
    ) -> None:
        self.origins, self.template = converted.origins, template
        self.finishes = [_finish_like(x, expected, inputs) for x in expected]
        self.extras = extras._replace(lists=bool(converted.lists))
        positions = {id(x): i for i, x in enumerate(args) if type(x) is np.ndarray}
        #: For each number that is one of the arguments, the position of that.
        self.arguments = {i: positions[id(x)] for i, x in enumerate(expected) if id(x) in positions}

    def around(self, serve: Serve) -> Serve:
        return functools.partial(self._serve, serve)

    def _serve(self, serve: Serve, args: Args, kwargs: Kwargs) -> object:
        try:
            tensors, keywords, origins, _ = convert(args, kwargs, self.extras)
        except Obstacle:
            return MISS
        if origins != self.origins or raises_on_overflow():
            return MISS
        if (numbers := serve(tensors, keywords)) is MISS:
            return MISS
        values = _to_numpy(numbers)
        if not _all_finite(values) and _all_finite(arrays_in((args, kwargs))):
            raise Unmet(SILENT)  # NumPy has a warning to give.
        values = list(map(operator.call, self.finishes, values))
        for i, position in self.arguments.items():
            values[i] = args[position]
        return self.template.build(values, {})


def _finish_like(
    expected: Array, results: list[Array], inputs: list[Array]
) -> Callable[[Array], object]:
    """What gives a graph's result the type, dtype, order and flags of NumPy's."""
    kind, dtype = type(expected), np.asarray(expected).dtype
    if kind is not np.ndarray:
        return lambda value: kind(np.asarray(value, dtype)[()])
    flags = expected.flags
    others = [*inputs, *(x for x in results if x is not expected)]
    is_viewed = any(np.may_share_memory(x, expected) for x in others)
    if flags.owndata and flags.writeable and not is_viewed:
        order: Any = "C" if flags.c_contiguous else "F" if flags.f_contiguous else "K"
        return lambda value: np.array(value, dtype, order=order)
    is_writeable = flags.writeable

    def view(value: Array) -> Array:
        array = np.asarray(value, dtype)
        if not is_writeable:
            array.flags.writeable = False
        return array

    return view


def _numbers_of(result: object, given: Sequence[object] = ()) -> tuple[list[Array], Template]:
    """The arrays and numbers in a result of any type, and a template that puts them back."""
    numbers: list[Array] = []
    twins: dict[int, int] = {}  # An array may be in a result twice.

    def special(item: object) -> Expression | None:
        if type(item) is torch.Size:  # On NumPy it is a tuple.
            return display(tuple, map(special, item))
        if not isinstance(item, _NUMBERS):
            if (type(item) in (list, dict) or is_instance(item)) and any(item is x for x in given):
                raise Obstacle(f"it returns the {type(item).__name__} that it has been given")
            return None
        for i, other in enumerate(numbers if isinstance(item, np.ndarray) else ()):
            if other is item:
                twins[len(numbers)] = i
        numbers.append(item)
        return hole(twins.get(len(numbers) - 1, len(numbers) - 1))

    return numbers, Template(Speller(State(), special).spell(result))


def _all_finite(values: Iterable[Array]) -> bool:
    for x in values:
        is_array = getattr(x, "ndim", 0)
        if np.count_nonzero(np.isfinite(x)) < x.size if is_array else not cmath.isfinite(x):
            return False
    return True


def _to_numpy(numbers: Iterable[Array]) -> list[Array]:
    return [x.numpy(force=True) if isinstance(x, torch.Tensor) else x for x in numbers]


def _require_same_views(recording: Recording, converted: Converted) -> None:
    """Where torch has a copy and NumPy a view, a change in place reaches only one of the two."""
    has_copies = any(origin[1] for origin in converted.origins if isinstance(origin, tuple))
    block = recording.graph.block
    apart = set(block.params) if has_copies else set()
    for step in block.all_steps():
        if not apart.isdisjoint(value.base for value in step.writes):
            raise Obstacle("it changes an array of which torch has a copy, and NumPy a view")
        if step.op is aten.flip.default or (step.op is steps.call and "flip" in step.args[0]):
            apart |= {x.base for x in values_in((step.args, step.result))}


def _require_agreement(expected: list[Array], values: list[Array], inputs: list[Array]) -> None:
    scale = magnitude(inputs)
    pairs = list(zip(expected, values, strict=False))
    if len(expected) != len(values) or not all(_close(a, b, scale) for a, b in pairs):
        raise Obstacle(
            "it gives another result on tensors than on NumPy arrays",
            ForCaller("Call it on tensors to see how. Passing floats for integers may help."),
        )
    for plain, value in pairs:
        if any(np.may_share_memory(plain, x) != np.may_share_memory(value, x) for x in inputs):
            raise Obstacle("it returns a view of an array that torch has to copy")
        if any(np.may_share_memory(plain, a) > np.may_share_memory(value, b) for a, b in pairs):
            raise Obstacle("its results share memory in NumPy, but not in torch")
        wanted, found = np.asarray(plain).dtype, np.asarray(value).dtype
        if isinstance(plain, (np.ndarray, np.generic)) and not _holds(found, wanted):
            raise Obstacle(f"it computes in {found} on tensors, and in {wanted} on NumPy arrays")


def _holds(found: DType, wanted: DType) -> bool:
    """A library may count in integers on torch, and in floats on NumPy."""
    return bool(np.can_cast(wanted, found) or (found == np.int64 and wanted.kind in "uf"))


def _close(expected: Array, value: Array, scale: float) -> bool:
    expected = np.asarray(expected)
    if expected.shape != np.shape(value):
        return False
    if expected.dtype.kind not in "fc":
        return bool(np.array_equal(expected, value))
    # For float64 that is 2e-9: loose enough for rounding, too tight for a step in float32.
    eps = float(np.finfo(expected.dtype).eps)
    slack = eps**0.55 * magnitude([expected]) + 100 * eps * scale
    with np.errstate(all="ignore"):
        return bool(np.allclose(value, expected, rtol=0, atol=slack, equal_nan=True))
