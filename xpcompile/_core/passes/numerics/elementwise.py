"""Repairs for elementwise operations, and the settings without which Inductor changes answers.

The docstring of each repair says what Inductor gets wrong.
"""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from xpcompile._core.ir.operators import aten
from xpcompile._core.passes.numerics.table import (
    HALVES,
    REPAIRS,
    Repair,
    is_cpu_float,
    repairs,
    run_eagerly,
    stored,
)
from xpcompile._core.util.compat import CAST, Operator

Operand: TypeAlias = Tensor | complex | torch.SymInt

INDUCTOR_SETTINGS: dict[str, object] = {
    # Folds `x * 0` to 0 though x may be NaN, and `x + zeros_like(x)` to x itself, not a copy.
    "joint_graph_constant_folding": False,
    # Its rewrites hold for real numbers only: they drop the rounding of `x.float().double()` and
    # move a scale out of `s * x - max(s * x)`.
    "pattern_matcher": False,
    # Fused float16 and bfloat16 operations otherwise skip the rounding between them, and Triton
    # that between a product and a sum.
    "emulate_precision_casts": True,
    # Inductor's own generator gives other numbers for the same seed.
    "fallback_random": True,
    # These three are off by default, but an environment variable or the user may turn them on.
    "cpp.enable_unsafe_math_opt_flag": False,
    # C++ may assume that signed integers never overflow. No other setting reaches its command line.
    "cpp.enable_floating_point_contract_flag": "off -fwrapv",
    "cpp.use_decompose_tanh": False,
}

_BEFORE_2_13 = torch.__version__ < "2.13"


def _is_zero(scalar: object) -> bool:
    return isinstance(scalar, int | float) and scalar == 0


def _result_type(a: Operand, b: Operand) -> torch.dtype:
    # `torch.result_type` would specialize a symbolic number.
    operands: list[Any] = [1 if isinstance(x, torch.SymInt) else x for x in (a, b)]
    return torch.result_type(*operands)


# Vector maths: the CPU's vectorised functions trade accuracy for speed.


def _vector_maths(op: Operator) -> Callable[[Repair], Repair]:
    """Register a formula for float32 and float64, with the dtype rules of a unary function."""

    def register(formula: Repair) -> Repair:
        def repair(x: Tensor, *args: object, **kwargs: object) -> object:
            if not x.is_cpu or x.is_complex():
                return NotImplemented
            dtype = torch.result_type(x, 1.0)
            result: Any = formula(x.to(torch.promote_types(dtype, torch.float32)), *args, **kwargs)
            return result.to(dtype)

        REPAIRS[op] = repair
        return formula

    return register


@_vector_maths(aten.expm1.default)
def _expm1(x: Tensor) -> Tensor:
    """torch 2.11 and 2.13 compute `exp(x) - 1`, which cancels near 0."""
    terms = 14 if x.dtype == torch.float64 else 8  # Within rounding for |x| < 0.5.
    series = x * (1 / math.factorial(terms))
    for k in range(terms - 1, 0, -1):  # Horner's rule.
        series = (series + 1 / math.factorial(k)) * x
    return torch.where(x.abs() < 0.5, series, x.exp() - 1)


@_vector_maths(aten.elu.default)
def _elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    """torch 2.11 and 2.13 decompose this into their own `expm1`."""
    return torch.where(x > 0, x * scale, _expm1(x * input_scale) * (alpha * scale))


@_vector_maths(aten.celu.default)
def _celu(x: Tensor, alpha: float = 1) -> Tensor:
    """torch 2.11 and 2.13 decompose this into their own `expm1`."""
    return _elu(x, alpha, 1, 1 / alpha)


@_vector_maths(aten.atanh.default)
def _atanh(x: Tensor) -> Tensor:
    """torch 2.11 to 2.16 take the log of `(1 + x) / (1 - x)`, which rounds to 1 near 0."""
    size = x.abs()
    return (0.5 * torch.log1p(2 * size / (1 - size))).copysign(x)


_HUGE = 2.0**28  # Past this, `sqrt(x * x ± 1)` rounds to x even in float64.


@_vector_maths(aten.acosh.default)
def _acosh(x: Tensor) -> Tensor:
    """torch 2.11 and 2.13 overflow where `x * x` does."""
    return torch.where(x > _HUGE, x.log() + math.log(2), x.acosh())


@_vector_maths(aten.asinh.default)
def _asinh(x: Tensor) -> Tensor:
    """torch 2.11 overflows where `x * x` does."""
    if not _BEFORE_2_13:
        return x.asinh()
    size = x.abs()
    return torch.where(size > _HUGE, (size.log() + math.log(2)).copysign(x), x.asinh())


@_vector_maths(aten.erf.default)
def _erf(x: Tensor) -> Tensor:
    """torch 2.11 to 2.16 bound only the absolute error of float32 `erf`.

    A fused series, with `erfc` for the tails, takes over twice as long as the eager kernel.
    """
    return x.erf() if x.dtype == torch.float64 else run_eagerly(aten.erf.default, x)


@_vector_maths(aten.erfinv.default)
def _erfinv(x: Tensor) -> Tensor:
    """torch 2.11 and 2.13 keep as few as four digits near ±1."""
    return run_eagerly(aten.erfinv.default, x)


# Arithmetic


def _cannot_overflow_quotient(divisor: Operand) -> bool:
    return isinstance(divisor, int | float) and abs(divisor) >= 1


def promoted(a: Operand, b: Operand) -> list[Tensor]:
    """Return both operands as tensors of the result's dtype."""
    dtype = _result_type(a, b)
    exact = torch.float64 if dtype.is_floating_point else torch.int64
    tensors = (
        x if isinstance(x, Tensor) else aten.scalar_tensor(x, dtype=exact, device="cpu")
        for x in (a, b)
    )
    return [x.to(dtype) for x in tensors]


@repairs(aten.fmod.Tensor, aten.fmod.Scalar)
def _fmod(op: Operator, a: Tensor, b: Operand) -> object:
    """torch 2.11 to 2.16 give NaN where `a / b` overflows, even in short arrays."""
    if not _result_type(a, b).is_floating_point or _cannot_overflow_quotient(b):
        return NotImplemented
    return run_eagerly(aten.fmod.Tensor, *promoted(a, b))


@repairs(aten.remainder.Tensor, aten.remainder.Scalar, aten.remainder.Scalar_Tensor)
def _remainder(op: Operator, a: Operand, b: Operand) -> object:
    """torch 2.11 to 2.16 compute `a - floor(a / b) * b`, so that `1e18 % 7` is 0."""
    if not _result_type(a, b).is_floating_point:
        return NotImplemented
    x, y = promoted(a, b)
    if not _cannot_overflow_quotient(b):
        return run_eagerly(aten.remainder.Tensor, x, y)
    rest = x.fmod(y)
    return torch.where((rest != 0) & ((rest < 0) ^ (y < 0)), rest + y, rest)


@repairs(aten.floor_divide.default, aten.floor_divide.Scalar)
@repairs(aten.div.Tensor_mode, aten.div.Scalar_mode)
def _floor_divide(
    op: Operator, a: Operand, b: Operand, *, rounding_mode: str | None = "floor"
) -> object:
    """torch 2.11 to 2.16 floor the rounded quotient, so that `2.0 // 0.2` is 10."""
    if rounding_mode != "floor" or not _result_type(a, b).is_floating_point:
        return NotImplemented
    x, y = promoted(a, b)
    if type(b) in (int, float) and b == 1:  # The way to split off a whole part, as for a quantile.
        return torch.where(x.isinf(), math.nan, x.floor())
    return run_eagerly(aten.floor_divide.default, x, y)


@repairs(aten.pow.Tensor_Scalar)
def _pow(op: Operator, x: Tensor, exponent: Operand) -> object:
    """Eager takes `x ** -0.5` as `rsqrt`. torch 2.11 to 2.16 do not, and differ at -0 and -inf."""
    if isinstance(exponent, float) and exponent == -0.5 and x.is_floating_point():
        return x.rsqrt()
    return NotImplemented


@repairs(aten.arange.default, aten.arange.start, aten.arange.start_step)
def _arange(op: Operator, *args: object, **kwargs: object) -> object:
    """torch 2.11 to 2.16 go on computing with this in SymPy, where no cast or overflow happens."""
    return stored(op(*args, **kwargs))


@repairs(aten.eq.Tensor, aten.eq.Scalar, aten.ne.Tensor, aten.ne.Scalar)
def _compare_booleans(op: Operator, a: Tensor, b: Tensor | complex) -> object:
    """torch 2.13 fails to compile this where it has worked out the range of an operand."""
    if _result_type(a, b) != torch.bool:
        return NotImplemented
    return a ^ b if op.overloadpacket is aten.ne else ~(a ^ b)


@repairs(aten.ldexp.Tensor)
def _ldexp(op: Operator, x: Tensor, exponent: Tensor) -> object:
    """torch 2.13 computes in the dtype of `x`, whatever that of the exponent is."""
    return run_eagerly(op, x, exponent)


@repairs(aten.abs.default)
def _abs(op: Operator, x: Tensor) -> object:
    """torch 2.11 to 2.16 widen small integers in scalar code, so `abs(-128)` does not wrap."""
    if x.is_cpu and x.dtype in (torch.int8, torch.int16):
        return torch.where(x < 0, -x, x)
    return NotImplemented


@repairs(aten.addcmul.default, aten.addcdiv.default)
def _scaled_update(op: Operator, x: Tensor, a: Tensor, b: Tensor, *, value: complex = 1) -> object:
    """torch 2.11 to 2.16 apply `value` last, not first, and so overflow in other places."""
    if not is_cpu_float(a) or a.dtype in HALVES or not x.dtype == a.dtype == b.dtype:
        return NotImplemented
    return op(x, a * value, b)


@repairs(aten.addmm.default)
def _addmm(
    op: Operator, x: Tensor, a: Tensor, b: Tensor, *, beta: complex = 1, alpha: complex = 1
) -> object:
    """`beta=0` means that x is ignored, but torch 2.11 to 2.16 let its NaN into small products."""
    return a.mm(b) * alpha if _is_zero(beta) else NotImplemented


@repairs(aten.clamp.default, aten.clamp_min.default, aten.clamp_max.default)
def _clamp(op: Operator, x: Tensor, *bounds: object, **named: object) -> object:
    """Eager keeps the sign of a zero that equals a bound; torch 2.11 to 2.16 take the bound's."""
    if not is_cpu_float(x) or not any(map(_is_zero, (*bounds, *named.values()))):
        return NotImplemented
    clamped = op(x, *bounds, **named)
    return torch.where(clamped == x, x, clamped)


@repairs(aten.round.decimals)
def _round(op: Operator, x: Tensor, *, decimals: int) -> object:
    """torch 2.11 to 2.16 multiply by an inexact reciprocal, so that 0.31 does not round to 0.3."""
    if not x.is_floating_point():
        return NotImplemented
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    scale = float(f"1e{abs(decimals)}")  # Unlike `10.0 ** n`, this overflows to inf.
    rounded = (wide / scale).round() * scale if decimals < 0 else (wide * scale).round() / scale
    return rounded.to(x.dtype)


@repairs(CAST)
def _cast(op: Operator, x: Tensor, **options: object) -> object:
    """Keep the rounding of a cast to a narrower float when a fused operation widens it again.

    torch 2.11 drops it from float32 to half precision. From float64 to float32 it is dropped in
    compiling the C++ (torch 2.13 with GCC 12 on AVX2), unless something stands between the casts.
    """
    source, target = x.dtype, options.get("dtype")
    if x.is_cpu and source == torch.float64 and target == torch.float32:
        narrow = op(x, **options)
        return torch.where(narrow.isnan(), math.nan, narrow)
    if x.is_cpu and source == torch.float32 and target in HALVES and _BEFORE_2_13:
        return op(x.double(), **options)
    return NotImplemented


# Complex numbers: Inductor calls the eager kernels, except where it has a decomposition.


@repairs(aten.add.Tensor)
def _complex_add(op: Operator, a: Operand, b: Operand, *, alpha: complex = 1) -> object:
    """torch 2.11 to 2.16 add real views, which fails when empty and can promote wrongly."""
    if all(isinstance(x, Tensor) and x.is_complex() for x in (a, b)):
        return aten.sub.Tensor(a, b, alpha=-alpha)  # The same eager kernel, not decomposed.
    return NotImplemented


@repairs(aten.sgn.default, aten.logaddexp.default)
def _complex_special_values(op: Operator, *operands: Tensor) -> object:
    """torch 2.11 to 2.16 decompose these into formulas that mishandle infinite parts."""
    if any(x.is_complex() for x in operands):
        return run_eagerly(op, *operands)
    return NotImplemented


@repairs(aten.nan_to_num.default)
def _complex_nan_to_num(op: Operator, x: Tensor, *args: object, **kwargs: object) -> object:
    """torch 2.11 to 2.16 fail to compile this."""
    if not x.is_complex():
        return NotImplemented
    return torch.complex(op(x.real, *args, **kwargs), op(x.imag, *args, **kwargs))
