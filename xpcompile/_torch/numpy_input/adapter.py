"""Turns a NumPy call into one on tensors, and its result back into that of the plain call.

While there is no graph, the NumPy call runs under watch. If it has no side effects, the call is
rehearsed on tensors, and that is recorded. The rehearsal must agree with NumPy's result, which
also says what types to give back.
"""

import copy
import dataclasses
import functools
from collections.abc import Hashable, Sequence
from types import FunctionType, ModuleType

import numpy as np
import torch

from xpcompile._core import containers, context
from xpcompile._core.aliases import Args, Array, DType, Kwargs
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
from xpcompile._torch.state import templates
from xpcompile._torch.state.walk import State

_NUMBERS = (np.ndarray, np.number, np.bool_, torch.Tensor, bool, int, float, complex)
_MAX_DEPTH = 4
_SILENT = context.Replay(rehearsal=True)


class _Converted(tuple[object, ...]):
    """A call's positional arguments as tensors. It takes the NumPy call along, past the dispatcher."""

    original: tuple[Args, Kwargs]
    signature: Hashable


class NumpyAdapter(Compiler):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._dispatcher = Dispatcher(job, _NumpyCalls(job))

    def run(self, args: Args, kwargs: Kwargs) -> object:
        try:
            signature, (tensors, keywords) = _convert(args, kwargs)
        except Obstacle as error:
            obstacle = error.detached()
        else:
            if signature is None or raises_on_overflow():
                return self.job.plain(args, kwargs)
            converted = _Converted(tensors)
            converted.original, converted.signature = (args, kwargs), signature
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
            return result, self._rehearse(watched, result, args, kwargs)
        except Obstacle as obstacle:
            return result, obstacle.detached()
        except Exception as error:
            cause = f"it does not run on tensors ({summary(error)})"
            return result, Obstacle(cause, "Use the functions of xp, not those of NumPy.")

    def _rehearse(
        self, watched: Recording, result: object, args: _Converted, kwargs: Kwargs
    ) -> Recording | Obstacle:
        expected, template = _numbers_of(result)
        with context.changed(replay=_SILENT), warning_filter(lambda text: True):
            numbers, outcome = record(self._torch_job, args, kwargs, NumpySemantics(), watched)
        if isinstance(outcome, Recording):
            assert isinstance(numbers, list)
            _require_agreement(expected, numbers, list(arrays_in(args.original)))
            kinds = [(type(x), np.asarray(x).dtype) for x in expected]
            arguments = {id(x): i for i, x in enumerate(args.original[0]) if type(x) is np.ndarray}
            same = {i: arguments[id(x)] for i, x in enumerate(expected) if id(x) in arguments}
            outcome.adapt = _Result(args.signature, template, kinds, same).around
        return outcome


@dataclasses.dataclass(frozen=True)
class _Result:
    """How to make the NumPy call's result of the numbers that a graph returns."""

    signature: Hashable
    template: Template
    #: The type and dtype of each number.
    kinds: list[tuple[type, DType]]
    #: For each that is one of the arguments, the position of that.
    arguments: dict[int, int]

    def around(self, serve: Serve) -> Serve:
        return functools.partial(self._serve, serve)

    def _serve(self, serve: Serve, args: _Converted, kwargs: Kwargs) -> object:
        numbers = serve(args, kwargs) if args.signature == self.signature else MISS
        if numbers is MISS:
            return MISS
        values = [
            x.resolve_conj().resolve_neg().numpy() if isinstance(x, torch.Tensor) else x
            for x in numbers  # type: ignore[union-attr]
        ]
        if not _all_finite(values) and _all_finite(list(arrays_in(args.original))):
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

    return numbers, Template(templates.spell(result, State(), special))


def _convert(args: Args, kwargs: Kwargs) -> tuple[Hashable, tuple[Args, Kwargs]]:
    """A key for the call, or ``None`` if it has no arrays, and its arguments as tensors."""
    has_arrays = any(True for _ in arrays_in((args, kwargs)))
    kinds: list[object] = []

    def leaf(value: object, depth: int = 0) -> object:
        if isinstance(value, np.ndarray):
            if depth and value.dtype.kind not in "biufc":
                return value
            tensor = to_tensor(value)
            kinds.append((value.dtype, tensor.data_ptr() == value.ctypes.data))
            return tensor
        if type(getattr(value, "__dict__", None)) is not dict or isinstance(
            value, (ModuleType, FunctionType)
        ):
            return value
        if depth > _MAX_DEPTH or not any(True for _ in arrays_in(value, through_objects=True)):
            return value
        value = copy.copy(value)  # A fitted estimator, say.
        vars(value).update(containers.map_leaves(lambda x: leaf(x, depth + 1), vars(value)))
        return value

    def argument(value: object) -> object:
        if (
            type(value) is list
            and value
            and (array := _list_as_array(value, has_arrays)) is not None
        ):
            kinds.append(len(kinds))
            return leaf(array)
        signature_of(value)  # Raises for a cyclic container.
        return (
            containers.map_leaves(leaf, value)
            if any(True for _ in arrays_in(value))
            else leaf(value)
        )

    converted = tuple(map(argument, args)), {name: argument(x) for name, x in kwargs.items()}
    return ((*kinds, *kwargs, signature_of(converted)) if kinds else None), converted


def _list_as_array(items: list[object], has_arrays: bool) -> Array | None:
    """A list as an array, unless it is more likely to be axes, a shape or a list of arrays."""
    first = items[0]
    while type(first) is list and first:
        first = first[0]
    if type(first) not in (bool, int, float, complex):
        return None
    try:
        array = np.asarray(items)
    except ValueError:
        return None
    return array if array.dtype.kind in ("fc" if has_arrays else "biufc") else None


def _all_finite(values: Sequence[Array]) -> bool:
    return all(np.isfinite(x).all() for x in values)


def _require_agreement(
    expected: Sequence[Array], numbers: Sequence[Array], inputs: Sequence[Array]
) -> None:
    scale = max(
        (np.max(np.abs(x[np.isfinite(x)]), initial=0) for x in inputs if x.dtype.kind in "fc"),
        default=0,
    )
    values = [x.numpy(force=True) if isinstance(x, torch.Tensor) else x for x in numbers]
    if len(expected) != len(values) or not all(
        _close(a, b, scale) for a, b in zip(expected, values, strict=True)
    ):
        raise Obstacle(
            "it gives another result on tensors than on NumPy arrays",
            "Call it on tensors to see the difference. Passing floats for integers may help.",
        )
    for plain, value in zip(expected, values, strict=True):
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
    largest = np.max(np.abs(expected[np.isfinite(expected)]), initial=0)
    slack = eps**0.55 * largest + 100 * eps * scale
    with np.errstate(all="ignore"):
        return bool(np.allclose(value, expected, rtol=0, atol=slack, equal_nan=True))
