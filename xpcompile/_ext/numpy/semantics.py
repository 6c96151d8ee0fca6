"""Makes tensors follow NumPy's rules, in this thread, while a NumPy call is retraced.

That the retrace agrees with NumPy on one call's data says little about the next. So each function
of torch has a rule, under which NumPy picks the dtype. One without a rule is refused, unless a
library calls it: then that is code which the library has written and tested for torch.
"""

import contextvars
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from xpcompile._core.ir import expressions as ex
from xpcompile._core.ir.guards import Guard
from xpcompile._core.ir.operators import CONSTRUCTORS, is_inexact
from xpcompile._core.ir.specs import tensors_in
from xpcompile._core.util import bytecode
from xpcompile._core.util.aliases import Args, Function, Kwargs
from xpcompile._core.util.containers import transform, walk
from xpcompile._core.util.errors import Failure, Hint, Suspects
from xpcompile._core.util.hooks import unwatched
from xpcompile._core.util.ownership import is_trusted
from xpcompile._ext.dynamic.proxies import symbol_of, value_of
from xpcompile._ext.numpy import dtypes, grids, indexing, kernels
from xpcompile._ext.numpy.conversion import KEEP_LISTS
from xpcompile._ext.numpy.ufuncs import Elementwise

#: These compute in the dtype that NumPy's namesake returns.
_ACCUMULATING = frozenset("cumprod cumsum mean nanmean nansum prod sum trace".split())
#: These compute in what all their operands promote to.
_PROMOTING = frozenset(
    "allclose cat clamp clamp_max clamp_min clip column_stack concat concatenate cross diff dot "
    "dstack einsum hstack inner isclose isin kron linalg_cross linalg_vecdot outer searchsorted "
    "stack tensordot vdot vstack".split()
)
#: The keywords by which those functions take further operands.
_OPERANDS = ("append", "max", "min", "other", "prepend")
#: Functions whose names start like this promote too, and compute in float64 for integers.
_FLOATING = ("std", "var", "quantile", "nanquantile", "norm", "linalg_", "fft_", "sinc", "angle")
#: These mean the same in both libraries. They keep the dtype, or make one that `_widened` mends.
_ALIKE = _ACCUMULATING.union(
    "all amax amin any arange argmax argmin argwhere atleast_1d atleast_2d atleast_3d bool "
    "broadcast_tensors broadcast_to complex count_nonzero diag diagonal dim empty empty_like eye "
    "flatten flip float full full_like imag index int isneginf isposinf isreal item len linspace "
    "max min moveaxis nan_to_num ones ones_like ravel real reshape roll round squeeze swapaxes "
    "tile tril triu unbind zeros zeros_like".split(),
    CONSTRUCTORS,
)
#: Where these give a 0-d tensor, NumPy gives a scalar.
_REDUCTIONS = _ACCUMULATING.union(
    "all amax amin any argmax argmin clamp clip count_nonzero dot inner linalg_det linalg_norm "
    "linalg_vecdot linalg_vector_norm max min round std var vdot".split()
)
#: These are refused, each with how torch's differs.
_UNLIKE = {
    **dict.fromkeys(("median", "nanmedian"), "does not average the middle two, as NumPy's does"),
    **dict.fromkeys(
        ("linalg_eig", "linalg_eigh", "linalg_eigvals", "linalg_svd"),
        "may choose other signs or another order than NumPy's",
    ),
}
#: NumPy raises for NaN in these, or puts it in another place.
_NEED_NUMBERS = (
    "linalg_eigvalsh linalg_lstsq linalg_matrix_rank linalg_pinv linalg_svdvals searchsorted"
).split()
_WIDER = {torch.float32: torch.float64, torch.complex64: torch.complex128}
#: The packages that stand between a caller and the mode.
_PLUMBING = (__package__, unwatched.__module__.rpartition(".")[0], "torch", "torch.utils")


def _error_settings() -> "contextvars.ContextVar[object]":
    """Return the variable to which NumPy gives a new value for each change of ``errstate``."""
    # It is private, but it is the only one that `seterr` sets in an empty context.
    empty = contextvars.Context()
    empty.run(np.seterr, all="ignore")
    (variable,) = empty
    return variable


@functools.lru_cache(16)
def _raises_under(present_settings: object) -> bool:
    """Return whether ``errstate`` asks for what a graph cannot do: to raise, or to see underflow.

    The argument is only the key of the cache.
    """
    actions = np.geterr()
    return actions["under"] != "ignore" or not {"ignore", "warn"}.issuperset(actions.values())


_settings = _error_settings().get
#: The guard that ``errstate`` asks for nothing that a graph cannot do.
LENIENT = Guard(
    "numpy.errstate", (ex.operation("not {}", ex.call(_raises_under, ex.call(_settings))),)
)


def has_strict_errstate() -> bool:
    """Return whether ``errstate`` heeds underflow, or does more than warn of any error."""
    return _raises_under(_settings())


class NumpySemantics(TorchFunctionMode):
    """A mode that applies NumPy's rules. `lists` are the tensors for lists of numbers."""

    def __init__(self, lists: Sequence[Tensor]) -> None:
        super().__init__()
        self._lists = set(map(id, lists))
        #: The 0-d tensors that would be NumPy's scalars, which never change.
        self._scalars: Any = WeakIdKeyDictionary()
        self._is_suspended = False
        #: Called with the result of each function that computes something.
        self.on_result: Callable[[object], None] = lambda result: None

    @contextmanager
    def suspended(self) -> Iterator[None]:
        self._is_suspended = True
        try:
            yield
        finally:
            self._is_suspended = False

    @unwatched
    def __torch_function__(
        self, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs, full_name = kwargs or {}, getattr(func, "__name__", "")
        name = full_name.strip("_")
        if name == "get" or self._is_suspended:
            return func(*args, **kwargs)
        if has_strict_errstate():
            raise Failure("it sets numpy.errstate to raise, which torch cannot do")
        if name in CONSTRUCTORS and args:
            return self._construct(func, name, args, kwargs)
        if self._lists.intersection(map(id, walk(args))) and not _is_called_by_library():
            suspects = Suspects(conversion=KEEP_LISTS)
            raise Failure("it computes with the items of a list", "", (), Hint.OTHER_CALL, suspects)
        args = transform(
            lambda x: torch.tensor(np.array(x)) if x.__class__ is np.ndarray else x, args
        )
        if name == "setitem":
            indexing.assign(*args)
            return None
        if name == "getitem":
            selected, is_element = indexing.select(*args)
            return self.as_scalar(selected) if is_element else selected
        if name == "unbind" and args[0].ndim == 1:  # A loop over a vector gets copies too.
            return tuple(map(self.as_scalar, func(args[0].clone(), *args[1:], **kwargs)))
        elementwise = Elementwise.named(full_name)
        if elementwise and elementwise.takes(args) and kwargs.keys() <= {"out"}:
            target = args[0] if elementwise.is_in_place else kwargs.get("out")
            self.on_result(result := elementwise.compute(args))
            return self._store(result, target)
        if full_name == f"{name}_" or "out" in kwargs:
            _require_library(name)
            return func(*args, **kwargs)
        result = _compute(func, name, args, kwargs)
        if name in _REDUCTIONS or name not in _ALIKE:
            self.on_result(result)
        is_reduced = name in _REDUCTIONS and isinstance(result, Tensor)
        return self.as_scalar(result) if is_reduced else result

    def stands_for(self, x: Tensor) -> type:
        """Return the type that a tensor would have in the call on NumPy."""
        return list if id(x) in self._lists else np.generic if x in self._scalars else np.ndarray

    def as_scalar(self, x: Tensor) -> Tensor:
        """Mark `x` as one of NumPy's scalars if it is 0-d, and return it."""
        if x.ndim == 0:
            self._scalars[x] = True
        return x

    def _store(self, result: Tensor, target: Tensor | None) -> Tensor:
        if target is not None and target in self._scalars:
            frame = _caller()
            if bytecode.is_at_operator(frame.f_code, frame.f_lasti):
                target = None  # `s += 1` makes a new scalar.
        return self.as_scalar(result) if target is None else target.copy_(result)

    def _construct(self, func: Function, name: str, args: Args, kwargs: Kwargs) -> object:
        data = args[0]
        if isinstance(data, Tensor) and (data in self._scalars or id(data) in self._lists):
            data = data.clone()
        elif isinstance(data, (list, tuple)) and kwargs.get("dtype") is None:
            samples = [
                np.zeros((), dtypes.of(x)) if hasattr(x, "dtype") else value_of(x)
                for x in walk(data)
            ]
            kwargs = {**kwargs, "dtype": dtypes.to_torch(np.asarray(samples).dtype)}
        return _widened(func, name, (data, *args[1:]), kwargs)


def _compute(func: Function, name: str, args: Args, kwargs: Kwargs) -> Any:
    """Apply NumPy's rules to any function but ufuncs, indexing and those that work in place."""
    tensors = tensors_in(args)
    has_dtype = any(isinstance(x, torch.dtype) for x in walk((args, kwargs)))
    if name in _UNLIKE:
        raise Failure(f"torch's {name.removeprefix('linalg_')} {_UNLIKE[name]}")
    # The tracer sees this read, so the graph checks it on each call.
    if name in _NEED_NUMBERS and not all(x.isfinite().all() for x in tensors[:1]):
        raise Failure(f"it passes NaN or infinity to {name}", hint=Hint.OTHER_CALL)
    if name in ("max", "min") and len(args) + len(kwargs) > 1 and not _is_called_by_library():
        func = getattr(torch, f"a{name}")  # Along an axis, torch's adds the positions.
    if name == "linspace" and not has_dtype and tensors:
        kwargs = {**kwargs, "dtype": dtypes.to_torch(dtypes.promoted([*args[:2], 1.0]))}
    if name in grids.BY_NAME and (grid := grids.BY_NAME[name](*args, **kwargs)) is not None:
        return grid
    if name in ("std", "var") and len(args) < 3 and not {"correction", "unbiased"} & kwargs.keys():
        kwargs = {**kwargs, "correction": 0}
    if name in ("result_type", "promote_types"):
        return dtypes.to_torch(dtypes.promoted(args))
    if name == "where" and len(args) == 3:
        dtype = dtypes.promoted(args[1:])
        return func(args[0].bool(), *(dtypes.as_tensor(x, dtype) for x in args[1:]))
    if name in _ACCUMULATING and not has_dtype:
        wanted = getattr(np, name)(np.eye(2, dtype=dtypes.of(args[0]))).dtype
        x = dtypes.cast(args[0], np.dtype(np.int64) if wanted == np.uint64 else wanted)
        return dtypes.cast(func(x, *args[1:], **kwargs), wanted)
    if name in _PROMOTING:
        named = {key: x for key, x in kwargs.items() if key in _OPERANDS and x is not None}
        takes_numbers = name.startswith(("clamp", "clip", "isin", "searchsorted"))
        operands = [x for x in args if x is not None] if takes_numbers else tensors
        dtype = dtypes.promoted([*operands, *named.values()])
        if takes_numbers and tensors and not is_inexact(tensors[0].dtype):
            _specialize_unless_python_integers([*operands, *named.values()])
        return func(*dtypes.cast_tensors(args, dtype), **kwargs | dtypes.cast_tensors(named, dtype))
    if name.startswith(_FLOATING):
        if tensors and not has_dtype:
            dtype = dtypes.promoted(tensors)
            args = dtypes.cast_tensors(args, dtype if dtype.kind in "fc" else np.dtype(np.float64))
        if (
            name.startswith("linalg_")
            and (own := kernels.linalg(name, args, kwargs)) is not NotImplemented
        ):
            return own
    elif name not in _ALIKE:
        _require_library(name)
    if name == "full" and isinstance(fill := (*args, kwargs.get("fill_value"))[1], np.generic):
        kwargs = {**kwargs, "dtype": kwargs.get("dtype") or dtypes.to_torch(fill.dtype)}
    result = _widened(func, name, args, kwargs)
    return result.clone() if name == "flatten" else result


def _specialize_unless_python_integers(bounds: list[object]) -> None:
    """Specialize each dynamic bound that is no Python integer.

    NumPy's ``clip`` casts such a bound to the array's integers, which it may not fit.
    """
    for number in filter(None, map(symbol_of, bounds)):
        if type(number.value) is not int:
            number.symbolic.specialize(number)


def _widened(func: Function, name: str, args: Args, kwargs: Kwargs) -> Any:
    """Call `func`, in double precision where torch would default to single and NumPy would not."""
    tensors, result = tensors_in(args), func(*args, **kwargs)
    typed = torch.dtype, np.ndarray, np.generic
    is_asked = any(isinstance(x, typed) for x in walk((args, kwargs)))
    if is_asked or name == "float" or any(is_inexact(x.dtype) for x in tensors):
        return result
    if not isinstance(result, Tensor) or result.dtype not in _WIDER:
        return result
    if tensors and name not in CONSTRUCTORS:
        return func(*dtypes.cast_tensors(args, np.dtype(np.float64)), **kwargs)
    return func(*args, **{**kwargs, "dtype": _WIDER[result.dtype]})


def _caller() -> FrameType:
    """Return the frame that has called into torch."""
    frame = sys._getframe()
    while frame.f_back is not None and frame.f_globals.get("__package__") in _PLUMBING:
        frame = frame.f_back
    return frame


def _is_called_by_library() -> bool:
    return is_trusted(_caller())


def _require_library(name: str) -> None:
    if not _is_called_by_library():
        raise Failure(
            f"it calls {name}, which may not mean in torch what it does in NumPy",
            "Use the functions of the array API standard, through xp.",
        )
