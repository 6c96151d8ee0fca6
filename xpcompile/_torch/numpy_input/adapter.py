"""Turns a NumPy call into one on tensors, and its result back into that of the plain call.

While there is no graph, the NumPy call runs under watch. If it has no side effects, the call is
rehearsed on tensors, and that is recorded. The rehearsal must agree with NumPy's result, which
also says what types to give back.
"""

import copy
import dataclasses
import functools
from collections.abc import Hashable, Iterable

import numpy as np
import torch

from xpcompile._core import containers, context
from xpcompile._core.aliases import Args, Array, Kwargs
from xpcompile._core.arguments import arrays_in, signature_of
from xpcompile._core.errors import Obstacle, summary
from xpcompile._core.job import Compiler, Job
from xpcompile._torch.dispatcher import Calls, Dispatcher
from xpcompile._torch.executors.session import warning_filter
from xpcompile._torch.frontends.record.obstacles import Passing, Warned
from xpcompile._torch.frontends.record.recording import Recording, record
from xpcompile._torch.ir.expressions import Expression
from xpcompile._torch.ir.guards import MISS
from xpcompile._torch.ir.primitives import Unmet
from xpcompile._torch.ir.template import Template, hole
from xpcompile._torch.numpy_input.semantics import NumpySemantics, raises_on_overflow, to_tensor
from xpcompile._torch.runtime.plan import Serve
from xpcompile._torch.state.facts import is_instance
from xpcompile._torch.state.templates import Speller
from xpcompile._torch.state.walk import State

_NUMBERS = (np.ndarray, np.number, np.bool_, torch.Tensor, bool, int, float, complex)
_MAX_DEPTH = 4
_SILENT = context.Replay(rehearsal=True)


class _Converted(tuple[object, ...]):
    """A call's positional arguments as tensors. It takes the NumPy call past the dispatcher."""

    original: tuple[Args, Kwargs]
    #: A key for the call, or ``None`` if it has no arrays.
    signature: Hashable


class NumpyAdapter(Compiler):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._dispatcher = Dispatcher(job, _NumpyCalls(job))

    def run(self, args: Args, kwargs: Kwargs) -> object:
        try:
            converted, keywords = _convert(args, kwargs)
        except Obstacle as error:
            obstacle = error.detached()
        else:
            if converted.signature is None or raises_on_overflow():
                return self.job.plain(args, kwargs)
            return self._dispatcher.run(converted, keywords)
        return self.fall_back(obstacle, args, kwargs)


class _NumpyCalls(Calls):
    are_readable = False  # Dynamo would compute by torch's rules, and could not be checked.

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        on_tensors = job.parameters.bind(job.extend(torch))

        def rehearsal(*args: object, **kwargs: object) -> list[Array]:
            return _numbers_of(on_tensors(*args, **kwargs))[0]

        self._torch_job = dataclasses.replace(job, xp=torch, fn=rehearsal)

    def signature(self, args: Args, kwargs: Kwargs) -> Hashable:
        assert isinstance(args, _Converted)
        return args.signature

    def plain(self, args: Args, kwargs: Kwargs, replay: context.Replay | None = None) -> object:
        assert isinstance(args, _Converted)
        return self.job.plain(*args.original, replay)

    def record(self, args: Args, kwargs: Kwargs) -> tuple[object, Recording | Obstacle]:
        assert isinstance(args, _Converted)
        result, watched = record(self.job, *args.original)
        if isinstance(watched, Obstacle):  # NumPy's warnings depend on the data.
            return result, Passing(watched.cause) if isinstance(watched, Warned) else watched
        try:
            expected, template = _numbers_of(result)
            with context.changed(replay=_SILENT), warning_filter(lambda text: True):
                numbers, outcome = record(self._torch_job, args, kwargs, NumpySemantics(), watched)
            if isinstance(outcome, Recording):
                assert isinstance(numbers, list)
                _require_agreement(expected, _to_numpy(numbers), list(arrays_in(args.original)))
                outcome.adapt = _Result(args, template, expected).around
            return result, outcome
        except Obstacle as obstacle:
            return result, obstacle.detached()
        except Exception as error:
            cause = f"it does not run on tensors ({summary(error)})"
            return result, Obstacle(cause, "Use the functions of xp, not those of NumPy.")


class _Result:
    """How to make the NumPy call's result of the numbers that a graph returns."""

    def __init__(self, args: _Converted, template: Template, expected: list[Array]) -> None:
        self.signature, self.template = args.signature, template
        self.kinds = [(type(x), np.asarray(x).dtype) for x in expected]
        positions = {id(x): i for i, x in enumerate(args.original[0]) if type(x) is np.ndarray}
        #: For each number that is one of the arguments, the position of that.
        self.arguments = {i: positions[id(x)] for i, x in enumerate(expected) if id(x) in positions}

    def around(self, serve: Serve) -> Serve:
        return functools.partial(self._serve, serve)

    def _serve(self, serve: Serve, args: _Converted, kwargs: Kwargs) -> object:
        if args.signature != self.signature or (numbers := serve(args, kwargs)) is MISS:
            return MISS
        values = _to_numpy(numbers)
        if not _all_finite(values) and _all_finite(arrays_in(args.original)):
            raise Unmet(_SILENT)  # NumPy has a warning to give.
        for i, (kind, dtype) in enumerate(self.kinds):
            array = np.asarray(values[i], dtype)
            values[i] = array if kind is np.ndarray else kind(array[()])
        for i, position in self.arguments.items():
            values[i] = args.original[0][position]
        return self.template.build(values, {})


def _numbers_of(result: object) -> tuple[list[Array], Template]:
    """The arrays and numbers in a result of any type, and a template that puts them back."""
    numbers: list[Array] = []

    def special(item: object) -> Expression | None:
        if not isinstance(item, _NUMBERS):
            return None
        numbers.append(item)
        return hole(len(numbers) - 1)

    return numbers, Template(Speller(State(), special).spell(result))


def _convert(args: Args, kwargs: Kwargs) -> tuple[_Converted, Kwargs]:
    has_arrays = _has_arrays((args, kwargs))
    kinds: list[object] = []

    def leaf(value: object, depth: int = 0) -> object:
        if isinstance(value, np.ndarray):
            if depth and value.dtype.kind not in "biufc":
                return value
            tensor = to_tensor(value)
            kinds.append((value.dtype, tensor.data_ptr() == value.ctypes.data))
            return tensor
        if depth > _MAX_DEPTH or not (is_instance(value) and _has_arrays(value, in_objects=True)):
            return value
        value = copy.copy(value)  # A fitted estimator, say.
        vars(value).update(containers.map_leaves(lambda x: leaf(x, depth + 1), vars(value)))
        return value

    def argument(value: object) -> object:
        if type(value) is list and (array := _list_as_array(value, has_arrays)) is not None:
            kinds.append(len(kinds))
            return leaf(array)
        signature_of(value)  # Raises for a cyclic container.
        return containers.map_leaves(leaf, value) if _has_arrays(value) else leaf(value)

    tensors, keywords = tuple(map(argument, args)), {k: argument(x) for k, x in kwargs.items()}
    converted = _Converted(tensors)
    converted.original = args, kwargs
    converted.signature = (*kinds, *kwargs, signature_of((tensors, keywords))) if kinds else None
    return converted, keywords


def _has_arrays(value: object, *, in_objects: bool = False) -> bool:
    return any(True for _ in arrays_in(value, through_objects=in_objects))


def _list_as_array(items: list[object], has_arrays: bool) -> Array | None:
    """A list as an array, unless it is more likely to be axes, a shape or a list of arrays."""
    first: object = items
    while type(first) is list and first:
        first = first[0]
    if type(first) not in (bool, int, float, complex):
        return None
    try:
        array = np.asarray(items)
    except ValueError:
        return None
    return array if array.dtype.kind in ("fc" if has_arrays else "biufc") else None


def _all_finite(values: Iterable[Array]) -> bool:
    return all(np.isfinite(x).all() for x in values)


def _to_numpy(numbers: Iterable[Array]) -> list[Array]:
    return [x.numpy(force=True) if isinstance(x, torch.Tensor) else x for x in numbers]


def _largest(x: Array) -> Array:
    return np.max(np.abs(x[np.isfinite(x)]), initial=0)


def _require_agreement(expected: list[Array], values: list[Array], inputs: list[Array]) -> None:
    scale = max((_largest(x) for x in inputs if x.dtype.kind in "fc"), default=0)
    pairs = list(zip(expected, values, strict=False))
    if len(expected) != len(values) or not all(_close(a, b, scale) for a, b in pairs):
        raise Obstacle(
            "it gives another result on tensors than on NumPy arrays",
            "Call it on tensors to see the difference. Passing floats for integers may help.",
        )
    for plain, value in pairs:
        if any(np.may_share_memory(plain, x) != np.may_share_memory(value, x) for x in inputs):
            raise Obstacle("it returns a view of an array that torch has to copy")


def _close(expected: Array, value: Array, scale: float) -> bool:
    expected = np.asarray(expected)
    if expected.shape != np.shape(value):
        return False
    if expected.dtype.kind not in "fc":
        return bool(np.array_equal(expected, value))
    # For float64 that is 2e-9: loose enough for rounding, too tight for a step in float32.
    eps = float(np.finfo(expected.dtype).eps)
    slack = eps**0.55 * _largest(expected) + 100 * eps * scale
    with np.errstate(all="ignore"):
        return bool(np.allclose(value, expected, rtol=0, atol=slack, equal_nan=True))
