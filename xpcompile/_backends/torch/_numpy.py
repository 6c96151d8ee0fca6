"""``numpy="torch"``: NumPy calls served by graphs, with the types and values of the plain call.

While there is no graph, the NumPy call runs under watch. If it has no side effects, the call is
rehearsed on tensors, and that is recorded. The rehearsal must agree with NumPy's result, which
also says what types to give back.
"""

import copy
import dataclasses
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from ... import _context, _tree
from ..._arguments import arrays_in, signature_of
from ..._errors import Obstacle, summary
from ..._typing import Args, Kwargs
from ..base import Compiler, Job
from ._compiler import MAX_SIGNATURES, attempt
from ._numpy_semantics import NumpySemantics, raises_on_overflow, to_tensor
from ._plan import MISS, Plan
from ._recording.recorder import Warned
from ._recording.recording import Recording, record
from ._recording.route import History, RecordingRoute
from ._recording.state import State
from ._recording.template import Template
from ._session import warning_filter

_NUMBERS = (np.ndarray, np.number, np.bool_, torch.Tensor, bool, int, float, complex)
_MAX_DEPTH = 4
_SILENT = _context.Replay(rehearsal=True)


@dataclasses.dataclass
class _Site:
    history: History = dataclasses.field(default_factory=History)
    obstacle: Obstacle | None = None
    #: For each plan, what turns its results into those of the NumPy call.
    finish: dict[Plan, Callable[[Sequence[Any], Args], Any]] = dataclasses.field(
        default_factory=dict
    )


def _numbers_of(result: Any) -> tuple[list[Any], Template]:
    """The arrays and numbers in a result of any type, and a template that puts them back."""
    numbers: list[Any] = []

    def special(item: Any) -> str | None:
        if not isinstance(item, _NUMBERS):
            return None
        numbers.append(item)
        return f"t[{len(numbers) - 1}]"

    return numbers, Template(result, State(), special)


class NumpyCompiler(Compiler):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        on_tensors = job.parameters.bind(job.extend(torch))

        def rehearsal(*args: Any, **kwargs: Any) -> list[Any]:
            return _numbers_of(on_tensors(*args, **kwargs))[0]

        self._torch_job = dataclasses.replace(job, xp=torch, fn=rehearsal)
        self._route = RecordingRoute(self._torch_job)
        self._sites: OrderedDict[Hashable, _Site] = OrderedDict()

    def run(self, args: Args, kwargs: Kwargs) -> Any:
        try:
            key, tensors = _convert(args, kwargs)
        except Obstacle as error:
            obstacle = error.detached()
        else:
            if key is None or raises_on_overflow():
                return self.job.plain(args, kwargs)
            return self._serve(self._site(key), tensors, args, kwargs)
        return self.fall_back(obstacle, args, kwargs)

    def _site(self, key: Hashable) -> _Site:
        if key not in self._sites and len(self._sites) >= MAX_SIGNATURES:
            self._sites.popitem(last=False)
        return self._sites.setdefault(key, _Site())

    def _serve(self, site: _Site, tensors: tuple[Args, Kwargs], args: Args, kwargs: Kwargs) -> Any:
        failed = False
        for plan, finish in site.finish.items():
            numbers, failure = attempt(plan, *tensors)
            if getattr(failure, "replay", None) is not None:
                return self.job.plain(args, kwargs, failure.replay)  # type: ignore[union-attr]
            if numbers is not MISS:
                values = [
                    x.resolve_conj().resolve_neg().numpy() if isinstance(x, torch.Tensor) else x
                    for x in numbers
                ]
                if _all_finite(values) or not _all_finite(list(arrays_in((args, kwargs)))):
                    return finish(values, args)
                return self.job.plain(args, kwargs, _SILENT)  # NumPy has a warning to give.
            failed = failed or failure is not None
        if site.obstacle is not None:
            return self.fall_back(site.obstacle, args, kwargs)
        if not self._route.wants(site.history):
            return self.job.plain(args, kwargs)
        result, outcome = record(self.job, args, kwargs)
        if isinstance(outcome, Obstacle):
            obstacle = None if failed or outcome.cause == Warned().cause else outcome
        else:
            obstacle = self._rehearse(site, outcome, result, tensors, (args, kwargs), failed)
        if obstacle is not None:
            site.obstacle = obstacle
            self.job.ledger.fall_back(obstacle)
        return result

    def _rehearse(
        self,
        site: _Site,
        original: Recording,
        result: Any,
        tensors: tuple[Args, Kwargs],
        given: Any,
        failed: bool,
    ) -> Obstacle | None:
        history = site.history
        try:
            expected, template = _numbers_of(result)
            with _context.changed(replay=_SILENT), warning_filter(lambda text: True):
                numbers, outcome = record(self._torch_job, *tensors, NumpySemantics(), original)
            if not isinstance(outcome, Obstacle):
                _require_agreement(expected, numbers, list(arrays_in(given)))
        except Obstacle as obstacle:
            return None if failed else obstacle.detached()
        except Exception as error:
            cause = f"it does not run on tensors ({summary(error)})"
            return (
                None if failed else Obstacle(cause, "Use the functions of xp, not those of NumPy.")
            )
        obstacle_met = self._route.learn(history, outcome, *tensors, failed)
        finish = _finisher(template, expected, given[0])
        site.finish = {plan: site.finish.get(plan, finish) for plan in history.plans}
        return obstacle_met


def _convert(args: Args, kwargs: Kwargs) -> tuple[Hashable, tuple[Args, Kwargs]]:
    """A key for the call, or ``None`` if it has no arrays, and its arguments as tensors."""
    has_arrays = any(True for _ in arrays_in((args, kwargs)))
    kinds: list[Any] = []

    def leaf(value: Any, depth: int = 0) -> Any:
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
        vars(value).update(_tree.map_leaves(lambda x: leaf(x, depth + 1), vars(value)))
        return value

    def argument(value: Any) -> Any:
        if (
            type(value) is list
            and value
            and (array := _list_as_array(value, has_arrays)) is not None
        ):
            kinds.append(len(kinds))
            return leaf(array)
        signature_of(value)  # Raises for a cyclic container.
        return _tree.map_leaves(leaf, value) if any(True for _ in arrays_in(value)) else leaf(value)

    converted = tuple(map(argument, args)), {name: argument(x) for name, x in kwargs.items()}
    return ((*kinds, *kwargs, signature_of(converted)) if kinds else None), converted


def _list_as_array(items: list[Any], has_arrays: bool) -> Any:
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


def _all_finite(values: Sequence[Any]) -> bool:
    return all(np.isfinite(x).all() for x in values)


def _require_agreement(
    expected: Sequence[Any], numbers: Sequence[Any], inputs: Sequence[Any]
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


def _close(expected: Any, value: Any, scale: float) -> bool:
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


def _finisher(
    template: Template, expected: Sequence[Any], args: Args
) -> Callable[[Sequence[Any], Args], Any]:
    build = template.compile()
    kinds = [(type(x), np.asarray(x).dtype) for x in expected]

    same = {
        i: j
        for i, x in enumerate(expected)
        for j, y in enumerate(args)
        if x is y and type(x) is np.ndarray
    }

    def convert(value: Any, kind: type, dtype: Any) -> Any:
        array = np.asarray(value, dtype)
        return array if kind is np.ndarray else kind(array[()])

    def finish(values: Sequence[Any], args: Args) -> Any:
        results = [convert(x, *kind) for x, kind in zip(values, kinds, strict=True)]
        return build([args[same[i]] if i in same else x for i, x in enumerate(results)])

    return finish
