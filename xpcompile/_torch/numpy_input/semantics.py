"""Makes tensors follow NumPy's dtype rules, in this thread, while a NumPy call is rehearsed."""

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from xpcompile._core.aliases import Args, Function, Kwargs
from xpcompile._core.containers import transform, walk
from xpcompile._core.errors import Obstacle
from xpcompile._torch.frontends.record.unwatched import unwatched
from xpcompile._torch.ir.blocks import tensors_in
from xpcompile._torch.ir.operators import CONSTRUCTORS, is_inexact

_WIDER = {torch.float32: torch.float64, torch.complex64: torch.complex128}
_NAMES = "bool uint8 int8 int16 int32 int64 float16 float32 float64 complex64 complex128".split()
TORCH_DTYPES = {np.dtype(name): getattr(torch, name) for name in _NAMES}
_NUMPY_DTYPES = {value: key for key, value in TORCH_DTYPES.items()}
#: NumPy promotes the operands of these whatever their number of axes, and int64 with float32 too.
_PROMOTING = frozenset(
    "add sub mul div truediv true_divide divide multiply subtract floordiv floor_divide mod "
    "remainder pow matmul dot tensordot einsum outer maximum minimum atan2 hypot logaddexp "
    "eq ne lt le gt ge cat concat stack".split()
)
#: NumPy computes these in float64 for integers, which torch refuses.
_FLOATING = ("mean", "std", "var", "quantile", "norm", "linalg_", "hypot", "logaddexp")
_TYPED = (torch.dtype, np.ndarray, np.generic)
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


def _cast(args: Args, dtype: torch.dtype) -> Args:
    return tuple(transform(lambda x: x.to(dtype) if isinstance(x, Tensor) else x, args))


def _require_same_meaning(name: str, args: Args) -> None:
    """Differences that the data of a rehearsal need not bring out."""
    if name in ("median", "nanmedian"):
        raise Obstacle("torch's median does not average the middle two, as NumPy's does")
    if raises_on_overflow():
        raise Obstacle("it sets numpy.errstate to raise, which torch cannot do")
    if name in ("pow", "rpow") and not is_inexact(torch.result_type(*args[:2])):
        exponent = args[name == "pow"]
        if isinstance(exponent, Tensor) and (exponent < 0).any():  # The read becomes a guard.
            raise Obstacle("it raises an integer to a negative power")


def raises_on_overflow() -> bool:
    return not {"ignore", "warn"}.issuperset(np.geterr().values())


class NumpySemantics(TorchFunctionMode):
    @unwatched
    def __torch_function__(
        self, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs = kwargs or {}
        full_name = getattr(func, "__name__", "")
        name = full_name.strip("_")
        if name not in CONSTRUCTORS and any(isinstance(x, np.ndarray) for x in walk(args)):
            args = transform(
                lambda x: torch.tensor(x.copy()) if isinstance(x, np.ndarray) else x, args
            )
        _require_same_meaning(name, args)
        has_correction = len(args) >= 3 or "correction" in kwargs or "unbiased" in kwargs
        if name in ("std", "var") and not has_correction:
            kwargs = {**kwargs, "correction": 0}
        if name in _COMPARISONS and float in map(type, args) and not is_inexact(args[0].dtype):
            args = _cast(args, torch.float64)
        in_place = full_name == f"{name}_" or "out" in kwargs
        dtypes = {tensor.dtype for tensor in tensors_in(args)}
        if len(dtypes) > 1 and not in_place and {name, name.removeprefix("r")} & _PROMOTING:
            dtypes = {TORCH_DTYPES[np.result_type(*map(_NUMPY_DTYPES.__getitem__, dtypes))]}
            args = _cast(args, *dtypes)
        has_dtype = any(isinstance(x, _TYPED) for x in walk((args, kwargs)))
        if in_place or has_dtype or name in ("float", "get") or any(map(is_inexact, dtypes)):
            return func(*args, **kwargs)
        if name.startswith(_FLOATING):
            return func(*_cast(args, torch.float64), **kwargs)
        # Whatever comes out in single precision now is torch's default, where NumPy's is double.
        result = func(*args, **kwargs)
        if isinstance(result, torch.dtype):
            return _WIDER.get(result, result)
        if not isinstance(result, Tensor) or result.dtype not in _WIDER:
            return result
        if name == "where":
            choices = (torch.as_tensor(x, dtype=_WIDER[result.dtype]) for x in args[1:])
            return func(args[0], *choices)
        if dtypes and name not in CONSTRUCTORS:
            return func(*_cast(args, torch.float64), **kwargs)
        return func(*args, **{**kwargs, "dtype": _WIDER[result.dtype]})
