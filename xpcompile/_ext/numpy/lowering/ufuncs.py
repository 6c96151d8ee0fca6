"""Lowers ufuncs and operators. One that torch does not match to rounding keeps its own kernel."""

import functools
import operator
import sys
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xpcompile._core.ir import primitives
from xpcompile._core.util.aliases import DType, Function
from xpcompile._core.util.arrays import is_finite
from xpcompile._ext.dynamic.proxies import symbol_of
from xpcompile._ext.numpy import functions
from xpcompile._ext.numpy.lowering import dtypes, operands, rules
from xpcompile._ext.numpy.lowering.operands import current, is_weak, need, tensor
from xpcompile._ext.numpy.symbolic import array_of, dtype_of, leaves, ndim_of, real

_INT64, _SIGN = np.dtype(np.int64), -(2**63)
OPERATORS = {
    getattr(operator, f"__{name}__"): getattr(np, ufunc)
    for name, ufunc in (
        pair.split(":")
        for pair in (
            "add:add sub:subtract mul:multiply truediv:divide floordiv:floor_divide mod:remainder "
            "pow:power matmul:matmul lshift:left_shift rshift:right_shift and:bitwise_and "
            "or:bitwise_or xor:bitwise_xor eq:equal ne:not_equal lt:less le:less_equal gt:greater "
            "ge:greater_equal neg:negative pos:positive abs:absolute invert:invert"
        ).split()
    )
}
_COMPARISONS = (np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal)
#: Torch takes a Python number as the second operand of these, and computes the same with it.
_TAKE_NUMBERS = (*_COMPARISONS, np.add, np.subtract, np.multiply, np.divide, np.power)


def _namesakes(names: str) -> dict[np.ufunc, Function]:
    return {getattr(np, name): getattr(torch, name) for name in names.split()}


def _matmul(a: Tensor, b: Tensor) -> Tensor:
    need(a.dtype != torch.bool)
    return a @ b


#: What computes a ufunc: on any dtype,
_ON_ANY: dict[np.ufunc, Function] = {
    **_namesakes("add subtract multiply divide negative not_equal exp isfinite isinf isnan"),
    **_namesakes("logical_and logical_not logical_or logical_xor"),
    np.equal: torch.eq,
    np.positive: torch.clone,
    np.square: lambda x: x * x,
    np.conjugate: lambda x: x.conj_physical(),
    np.absolute: lambda x: x if x.dtype == torch.bool else x.abs(),
    np.matmul: _matmul,
    np.vecdot: lambda a, b: (a.conj_physical() * b).sum(-1),
}
#: on any but a complex one,
_ON_REAL: dict[np.ufunc, Function] = {
    **_namesakes("less less_equal greater greater_equal maximum minimum fmax fmin"),
    **_namesakes("arccos arccosh arcsin arcsinh arctan arctan2 arctanh cos cosh sin sinh tan tanh"),
    **_namesakes("exp2 expm1 log log10 log1p log2 logaddexp sqrt hypot copysign signbit nextafter"),
    **_namesakes("floor_divide fmod bitwise_and bitwise_or bitwise_xor deg2rad rad2deg"),
    **{
        getattr(np, x): functools.partial(
            lambda fn, x: fn(x) if x.is_floating_point() else x, getattr(torch, x)
        )
        for x in ("ceil", "floor", "trunc")
    },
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
#: and on floats alone.
_ON_FLOATS: dict[np.ufunc, Function] = {np.reciprocal: torch.reciprocal}
#: The ufuncs of ``scipy.special`` that torch's namesakes match, for finite operands.
LOWERED = "entr erf erfinv exp2 expit expm1 i0e i1e log1p ndtri xlog1py xlogy".split()
_SPECIAL_MODULES = ("scipy.special._ufuncs", "scipy.special")
#: These give the same bits for unsigned integers as for signed ones.
WRAPPING = (
    *(np.add, np.subtract, np.multiply, np.negative, np.positive, np.square, np.matmul, np.vecdot),
    *(np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.invert, np.equal, np.not_equal),
)
#: For NumPy's scalars, these warn where an integer wraps around.
_CHECKED = (operator.add, operator.sub, operator.mul, operator.neg, operator.abs)


def call(fn: Function, /, *args: Any, out: Any = None, where: Any = True, **options: Any) -> Any:
    """Trace a call of a ufunc, or of the operator that stands for one."""
    ufunc = OPERATORS.get(fn, fn)
    inputs, given = args[: ufunc.nin], args[ufunc.nin :] or (out if type(out) is tuple else (out,))
    if ufunc is np.divmod and given[0] is None and not options and where is True:
        return call(np.floor_divide, *inputs), call(np.remainder, *inputs)
    need(options.keys() <= {"casting", "dtype", "order", "subok", "axis"})
    if where is not True:
        need(given[0] is not None and ufunc.nout == 1 and not ufunc.signature)
        # What is left out must cause no error, so it is computed from ones.
        inputs = tuple(
            operands.call(np.where, where, x, dtype_of(x).type(1)) if operands.is_traced(x) else x
            for x in inputs
        )
    result = rules.apply(fn, functools.partial(_compute, fn, ufunc), inputs, options)
    if (
        (array := array_of(result)) is not None
        and array.value.dtype == _INT64
        and not array.value.ndim
    ):
        array.made = (fn, *inputs) if isinstance(result, np.generic) else ()
    if vars(np).get(ufunc.__name__) is not ufunc:
        _allow_special(result)
    if all(x is None for x in given):
        return result
    if given[0] is Ellipsis and ufunc.nout == 1:
        return operands.call(np.asarray, result)
    need(len(given) == ufunc.nout == 1 and isinstance(given[0], np.ndarray))
    need(not ufunc.signature or given[0].shape == result.shape)
    if not (where is True and current().take_over(given[0], result)):
        operands.call(np.copyto, given[0], result, options.get("casting", "same_kind"), where)
    return given[0]


def _allow_special(results: Any) -> None:
    """Give NaN or an infinity from one of SciPy's ufuncs a path of its own. They do not warn."""
    tracer = current()
    for array in filter(None, map(array_of, leaves(results))):
        if not (tracer.run.speculations or is_finite(np.asarray(array.value))):
            tracer.run.note_path("not finite")
            tracer.graph.append(primitives.tolerate, (array.tensor, "divide over invalid"))


def _compute(fn: Function, ufunc: np.ufunc, /, *inputs: Any, **options: Any) -> Any:
    *loop, wanted = _loop(ufunc, inputs, options)[: ufunc.nin + 1]
    values: list[Any] = [tensor(x, dtype) for x, dtype in zip(inputs[:1], loop, strict=False)]
    for x, dtype in zip(inputs[1:], loop[1:], strict=True):
        is_number = ufunc in _TAKE_NUMBERS and not (operands.is_traced(x) or symbol_of(x))
        is_number = is_number and not ndim_of(x) and dtype.kind in "if" and type(x) is not list
        with np.errstate(all="raise", under="ignore"):
            values.append(
                np.asarray(real(x), dtype).item()
                if is_number and _is_plain(x)
                else tensor(x, dtype)
            )
    if ufunc is np.vecdot:
        values = [x.movedim(operator.index(options.get("axis", -1)), -1) for x in values]
        need(values[0].shape[-1] == values[1].shape[-1])
    else:
        need("axis" not in options)
    if (
        fn in _CHECKED
        and wanted.kind in "iu"
        and not any(isinstance(x, np.ndarray) for x in inputs)
    ):
        _require_no_overflow(fn, inputs, wanted)
    if any(map(dtypes.is_stored_signed, loop)) and ufunc not in WRAPPING:
        return _on_unsigned(ufunc, values, loop)
    if ufunc is np.power and wanted.kind == "i":
        current().require(torch.as_tensor(values[1] >= 0).all())
    if (lowered := _lowered(ufunc, loop[0], inputs, values)) is not None:
        return lowered(*values)
    # The graph could not tell from an integer that NumPy would have warned.
    need(not ufunc.signature and any(x.kind in "fc" for x in loop))
    need(wanted.kind in "fc" or ufunc not in _COMPARISONS)
    tensors = [
        x if isinstance(x, Tensor) else tensor(x, dtype)
        for x, dtype in zip(values, loop, strict=True)
    ]
    name, like = _dotted_name(ufunc), _broadcast(tensors)
    if ufunc.nout == 1:
        return operands.kernel(name, wanted, like, *tensors)
    results = _loop(ufunc, inputs, options)[ufunc.nin :]
    return [operands.kernel(f"{name}:{i}", x, like, *tensors) for i, x in enumerate(results)]


def _is_plain(x: object) -> bool:
    return isinstance(x, (int, float, np.number)) or array_of(x) is not None


def _broadcast(tensors: list[Tensor]) -> Tensor:
    """Return a tensor with the shape that these broadcast to. A mask's selection stays one."""
    tracer = current()
    with tracer.paused():
        shape = torch.broadcast_shapes(*(x.shape for x in tensors))
        selected = [x for x in tensors if x in tracer.graph.masks.selections and x.shape == shape]
    return selected[0] if selected and shape.numel() > 1 else torch.broadcast_tensors(*tensors)[0]


def _loop(ufunc: np.ufunc, inputs: Any, options: dict[str, Any]) -> tuple[Any, ...]:
    """Return the dtypes in which NumPy would take the operands, and then those of the results."""
    kinds = [x.__class__ if is_weak(x) else dtype_of(x) for x in inputs]
    chosen: dict[str, Any] = {"casting": options.get("casting", "same_kind")}
    if options.get("dtype") is not None:
        chosen["signature"] = (None,) * ufunc.nin + (np.dtype(options["dtype"]),) * ufunc.nout
    if ufunc.nin == 1 and is_weak(inputs[0]):
        kinds = [dtype_of(inputs[0])]
    loop = ufunc.resolve_dtypes((*kinds, *[None] * ufunc.nout), **chosen)
    is_narrow = all(x.kind in "biu" for x in loop) and np.uint64 not in loop
    if ufunc in _COMPARISONS and is_narrow and int in kinds:
        info = np.iinfo(loop[0] if loop[0].kind != "b" else np.uint8)
        numbers = [x for x in inputs if x.__class__ is int]
        if any(symbol_of(x) or not info.min <= x <= info.max for x in numbers):
            return _INT64, _INT64, loop[2]  # NumPy compares integers exactly.
    return loop


def _lowered(ufunc: np.ufunc, dtype: DType, inputs: Any, values: list[Any]) -> Function | None:
    """Return the function of torch's for a ufunc, or ``None`` if it has to keep its kernel."""
    if ufunc in _ON_ANY:
        return _ON_ANY[ufunc]
    if dtype.kind == "c":
        is_square = ufunc is np.power and type(inputs[1]) is int and inputs[1] == 2
        return (lambda x, _: x * x) if is_square else None
    if ufunc in _ON_REAL or dtype.kind != "f":
        return _ON_REAL.get(ufunc)
    if ufunc.__name__ not in LOWERED or not _dotted_name(ufunc).startswith("scipy."):
        return _ON_FLOATS.get(ufunc)
    tracer = current()
    if not (tracer.run.speculations or all(is_finite(np.asarray(real(x))) for x in inputs)):
        tracer.run.note_path("not finite")
        return None
    for x in values:
        tracer.run.attempt(tracer.graph.append, primitives.require_finite, (x,))
    return getattr(torch.special, ufunc.__name__)  # type: ignore[no-any-return]


def _dotted_name(ufunc: np.ufunc) -> str:
    """Return the name by which another process finds a ufunc of NumPy's or SciPy's."""
    for module in ("numpy", *_SPECIAL_MODULES):
        if vars(sys.modules.get(module, np)).get(ufunc.__name__) is ufunc:
            return f"{module}.{ufunc.__name__}"
    raise operands.Unsupported


def _on_unsigned(ufunc: np.ufunc, values: list[Tensor], loop: list[DType]) -> Any:
    """Compute a ufunc for which it matters that the operands are unsigned."""
    need(len(set(loop)) == 1)
    lowered, dtype = (_ON_ANY | _ON_REAL)[ufunc], loop[0]
    if dtype.itemsize < 8:
        result: Tensor = lowered(*(dtypes.cast(x, dtype, _INT64) for x in values))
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
    current().require((y >= 0).all())
    if ufunc is np.power:
        return x**y
    quotient = (((x >> 1) & ~_SIGN) // y) << 1  # It is too small by one at most.
    quotient = quotient + (((x - quotient * y) ^ _SIGN) >= (y ^ _SIGN))
    return quotient if ufunc is np.floor_divide else x - quotient * y


def _require_no_overflow(fn: Function, inputs: Any, dtype: DType) -> None:
    info, exact = np.iinfo(dtype), fn(*(tensor(x, np.dtype(np.float64)) for x in inputs))
    margin = 1 if dtype.itemsize < 8 else 1 - 2.0**-40
    current().require((exact >= info.min * margin) & (exact <= info.max * margin))


def _in_place(fn: Function, x: Any, y: Any) -> Any:
    return call(OPERATORS[fn], x, y, out=x)


@rules.decomposition(np.ufunc.outer)
def _outer(ufunc: np.ufunc, a: Any, b: Any, /, **options: Any) -> Any:
    a, b = (operands.call(np.asarray, x) for x in (a, b))
    return operands.call(ufunc, a[(..., *[None] * b.ndim)], b, **options)


rules.RULES |= {fn: functools.partial(call, fn) for fn in OPERATORS}
rules.RULES |= {fn: functools.partial(_in_place, x) for fn, x in functions.IN_PLACE.items()}
