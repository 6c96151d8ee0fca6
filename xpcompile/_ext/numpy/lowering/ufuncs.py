"""Lowers ufuncs and operators. One that torch does not match to rounding keeps its own kernel."""

import operator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xpcompile._core.ir import primitives, torch_ops
from xpcompile._core.util.aliases import DType, Function
from xpcompile._ext.numpy import dtypes
from xpcompile._ext.numpy.lowering.operands import (
    Kernel,
    cast,
    dtype_of,
    in_builder,
    is_literal,
    is_weak,
    kind_of,
    ndim_of,
    shape_of,
    tensor,
)
from xpcompile._ext.numpy.operands import need
from xpcompile._ext.numpy.primitives import is_numpys, ufunc_of

_INT64, _SIGN = np.dtype(np.int64), -(2**63)
_COMPARISONS = (np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal)
#: Torch takes a Python number as the second operand of these, and computes the same with it.
_TAKE_NUMBERS = (*_COMPARISONS, np.add, np.subtract, np.multiply, np.divide, np.power)


def _namesakes(names: str) -> dict[np.ufunc, Function]:
    return {getattr(np, name): getattr(torch, name) for name in names.split()}


def _matmul(a: Tensor, b: Tensor) -> Tensor:
    need(a.dtype != torch.bool)
    return a @ b


#: What computes each ufunc on real numbers.
_IN_TORCH: dict[np.ufunc, Function] = {
    **_namesakes("add subtract multiply divide negative not_equal exp isfinite isinf isnan"),
    **_namesakes("logical_and logical_not logical_or logical_xor"),
    **_namesakes("less less_equal greater greater_equal maximum minimum fmax fmin"),
    **_namesakes("arccos arccosh arcsin arcsinh arctan arctan2 arctanh cos cosh sin sinh tan tanh"),
    **_namesakes("exp2 expm1 log log10 log1p log2 logaddexp sqrt hypot copysign signbit nextafter"),
    **_namesakes("floor_divide fmod bitwise_and bitwise_or bitwise_xor deg2rad rad2deg"),
    np.ceil: lambda x: x.ceil() if x.is_floating_point() else x,
    np.floor: lambda x: x.floor() if x.is_floating_point() else x,
    np.trunc: lambda x: x.trunc() if x.is_floating_point() else x,
    np.equal: torch.eq,
    np.positive: torch.clone,
    np.conjugate: torch.clone,
    np.square: lambda x: x * x,
    np.absolute: lambda x: x if x.dtype == torch.bool else x.abs(),
    np.matmul: _matmul,
    np.vecdot: lambda a, b: (a.conj_physical() * b).sum(-1),
    np.fabs: torch.abs,
    np.rint: torch.round,
    np.radians: torch.deg2rad,
    np.degrees: torch.rad2deg,
    np.power: torch.pow,
    np.invert: torch.bitwise_not,
    np.left_shift: torch.bitwise_left_shift,
    np.right_shift: torch.bitwise_right_shift,
    np.remainder: lambda x, y: (x % y).copysign(y) if x.is_floating_point() else x % y,
    np.sign: lambda x: torch.where(x.isnan(), x, x.sgn()) if x.is_floating_point() else x.sgn(),
}
#: The ufuncs of ``scipy.special`` that torch's namesakes match, for finite operands.
LOWERED = "entr erf erfinv exp2 expit expm1 i0e i1e log1p ndtri xlog1py xlogy".split()
#: These give the same bits for unsigned integers as for signed ones.
_WRAPPING = (
    *(np.add, np.subtract, np.multiply, np.negative, np.positive, np.square, np.matmul, np.vecdot),
    *(np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.invert, np.equal, np.not_equal),
)
#: For NumPy's scalars, these warn where an integer wraps around.
_CHECKED = (operator.add, operator.sub, operator.mul, operator.neg, operator.abs)


def compute(fn: Function, /, *inputs: Any, **options: Any) -> Tensor | Kernel:
    """Lower a call of a ufunc, or of the operator that stands for one."""
    ufunc = ufunc_of(fn)
    assert ufunc is not None
    *loop, wanted = _loop(ufunc, inputs, options)[: ufunc.nin + 1]
    is_unsigned = any(map(dtypes.is_stored_signed, loop)) and ufunc not in _WRAPPING
    lowered = _lowered(ufunc, loop[0])
    if lowered is None:
        return kept(ufunc, *inputs)
    values: list[Any] = [tensor(inputs[0], loop[0])]
    for x, dtype in zip(inputs[1:], loop[1:], strict=True):
        takes_number = ufunc in _TAKE_NUMBERS and dtype.kind in "if"
        is_number = takes_number and is_literal(x) and not ndim_of(x)
        with np.errstate(all="raise", under="ignore"):
            values.append(np.asarray(x, dtype).item() if is_number else tensor(x, dtype))
    if ufunc is np.vecdot:
        values = [x.movedim(operator.index(options.get("axis", -1)), -1) for x in values]
        need(values[0].shape[-1] == values[1].shape[-1])
    else:
        need("axis" not in options)
    if fn in _CHECKED and wanted.kind in "iu" and not {np.ndarray, list} & {*map(kind_of, inputs)}:
        _require_no_overflow(fn, inputs, wanted)
    if is_unsigned:
        return _on_unsigned(ufunc, values, loop)  # type: ignore[no-any-return]
    is_root = fn is operator.pow and type(values[1]) is float and values[1] == 0.5
    if is_root and kind_of(inputs[0]) is np.ndarray:  # As NumPy does. The two differ at -inf.
        return values[0].sqrt()  # type: ignore[no-any-return]
    if ufunc is np.power and wanted.kind == "i" and isinstance(values[1], Tensor):
        torch_ops.expect((values[1] >= 0).all())
    for x in () if is_numpys(ufunc) else values:
        in_builder(primitives.require_finite, x)
    result: Tensor = lowered(*values)
    return result


def kept(ufunc: np.ufunc, /, *inputs: Any, **options: Any) -> Kernel:
    """Have the graph call the kernel of an elementwise ufunc."""
    need(not ufunc.signature)
    return Kernel(torch.broadcast_shapes(*map(shape_of, inputs)))


def _loop(ufunc: np.ufunc, inputs: Any, options: dict[str, Any]) -> tuple[Any, ...]:
    """Return the dtypes in which NumPy would take the operands, and then those of the results."""
    kinds = [kind_of(x) if is_weak(x) else dtype_of(x) for x in inputs]
    chosen: dict[str, Any] = {"casting": options.get("casting", "same_kind")}
    if options.get("dtype") is not None:
        chosen["signature"] = (None,) * ufunc.nin + (np.dtype(options["dtype"]),) * ufunc.nout
    if ufunc.nin == 1 and is_weak(inputs[0]):
        kinds = [dtype_of(inputs[0])]
    loop = ufunc.resolve_dtypes((*kinds, *[None] * ufunc.nout), **chosen)
    is_narrow = all(x.kind in "biu" for x in loop) and np.uint64 not in loop
    if ufunc in _COMPARISONS and is_narrow and int in kinds:
        info = np.iinfo(loop[0] if loop[0].kind != "b" else np.uint8)
        numbers = [x for x in inputs if kind_of(x) is int]
        if any(not is_literal(x) or not info.min <= x <= info.max for x in numbers):
            return _INT64, _INT64, loop[2]  # NumPy compares integers exactly.
    return loop


def _lowered(ufunc: np.ufunc, dtype: DType) -> Function | None:
    """Return the function of torch's for a ufunc, or ``None`` if it has to keep its kernel."""
    if dtype.kind == "c" and not ufunc.signature:  # A product is traced for its shape.
        return None
    if ufunc in _IN_TORCH or dtype.kind != "f":
        return _IN_TORCH.get(ufunc)
    if ufunc.__name__ in LOWERED and not is_numpys(ufunc):
        special: Function = getattr(torch.special, ufunc.__name__)
        return special
    return torch.reciprocal if ufunc is np.reciprocal else None


def _on_unsigned(ufunc: np.ufunc, values: list[Tensor], loop: list[DType]) -> Any:
    """Compute a ufunc for which it matters that the operands are unsigned."""
    need(len(set(loop)) == 1)
    lowered, dtype = _IN_TORCH[ufunc], loop[0]
    if dtype.itemsize < 8:
        result: Tensor = lowered(*(cast(x, dtype, _INT64) for x in values))
        return result
    if ufunc in (*_COMPARISONS, np.maximum, np.minimum):  # With the top bit flipped, order is kept.
        result = lowered(*(x ^ _SIGN for x in values))
        return result if ufunc in _COMPARISONS else result ^ _SIGN
    if ufunc is np.right_shift:  # The first step clears the top bit.
        x, count = values
        return torch.where(count == 0, x, ((x >> 1) & ~_SIGN) >> (count - 1))
    if ufunc is np.absolute:
        return values[0]
    need(ufunc in (np.left_shift, np.power, np.floor_divide, np.remainder))
    x, y = values
    if ufunc is np.left_shift:
        return x << y
    torch_ops.expect((y >= 0).all())
    if ufunc is np.power:
        return x**y
    quotient = (((x >> 1) & ~_SIGN) // y) << 1  # It is too small by one at most.
    quotient = quotient + (((x - quotient * y) ^ _SIGN) >= (y ^ _SIGN))
    return quotient if ufunc is np.floor_divide else x - quotient * y


def _require_no_overflow(fn: Function, inputs: Any, dtype: DType) -> None:
    info, exact = np.iinfo(dtype), fn(*(tensor(x, np.dtype(np.float64)) for x in inputs))
    margin = 1 if dtype.itemsize < 8 else 1 - 2.0**-40
    torch_ops.expect((exact >= info.min * margin) & (exact <= info.max * margin))
