"""Puts 0-d tensors in the place of dynamic numbers, where torch computes the same with either."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from xpcompile._core.ir import torch_ops
from xpcompile._core.ir.specs import tensors_in
from xpcompile._core.util.aliases import Args, Function, Kwargs
from xpcompile._core.util.containers import transform
from xpcompile._ext.dynamic.arithmetic import MAX_INTEGER
from xpcompile._ext.dynamic.proxies import symbol_of, value_of
from xpcompile._ext.dynamic.tensors import ops
from xpcompile._ext.dynamic.tensors.symbolic import TorchSymbolicTracer

_ELEMENTWISE = frozenset(
    "add sub subtract mul multiply div divide truediv true_divide floordiv floor_divide mod "
    "remainder fmod pow copysign eq ne lt le gt ge not_equal less less_equal greater "
    "greater_equal".split()
)
_CLAMPS = ("clamp", "clip", "clamp_min", "clamp_max")
#: These fill a tensor, each with the position of the fill value.
FILLS = {"full": 1, "full_like": 1, "new_full": 2, "scalar_tensor": 0}
#: These write into a tensor, each with the position of the value.
_WRITES = {"setitem": 2, "fill": 1, "masked_fill": 2}
_HALVES = (torch.float16, torch.bfloat16, torch.complex32)


def as_tensor(symbolic: TorchSymbolicTracer, number: object, like: Tensor) -> Tensor:
    """Return a number as a 0-d tensor with the dtype and device of `like`.

    The graph expects the number to fit that dtype.
    """
    tracer, known = symbolic.tracer, symbol_of(number)
    options: dict[str, Any] = {"dtype": like.dtype, "device": like.device}
    if known is None or not symbolic.owns(number):
        return torch.full((), value_of(number), **options)
    if isinstance(number, complex):
        wide = torch.empty((), dtype=torch.float64, device=like.device)
        parts = (as_tensor(symbolic, x, wide) for x in (number.real, number.imag))
        return torch.complex(*parts).to(like.dtype)
    with tracer.run.pause():
        tensor = torch.zeros((), **options).copy_(torch.tensor(known.value, dtype=torch.float64))
    operands: Args = "aten.full.default", (1,), ([], symbolic.value_in_graph(known)), options
    tracer.bind(tracer.append(torch_ops.operate, operands), tensor)
    if options["dtype"] == torch.int64 and isinstance(number, (int, np.int64)):
        symbolic.integers.add(tensor, symbolic.apply(int, number))
    return tensor


def fits(number: object, dtype: torch.dtype) -> bool:
    """Return whether a number is in the range of `dtype`, and can be passed there as a float64."""
    value = value_of(number)
    if isinstance(value, complex):
        return dtype.is_complex and fits(value.real, dtype) and fits(value.imag, dtype)
    if isinstance(number, int) and abs(value) >= MAX_INTEGER:
        return False
    if dtype in (torch.float64, torch.complex128, torch.bool):
        return True
    info = torch.finfo(dtype) if dtype.is_floating_point or dtype.is_complex else torch.iinfo(dtype)
    return bool(info.min <= value <= info.max)


def with_tensors(
    symbolic: TorchSymbolicTracer, func: Function, args: Args, kwargs: Kwargs
) -> tuple[Args, Kwargs]:
    """Return a call's arguments, with a tensor for each dynamic number that may be one."""
    name = func.__name__.strip("_")
    stem = name[1:] if name[1:] in _ELEMENTWISE and name[0] in "ri" else name
    given = dict(enumerate(args)) | {k: x for k, x in kwargs.items() if k in ("min", "max")}
    tensors = tensors_in(args)
    if name == "linspace" and len(args) > 1 and not tensors:
        wide = torch.empty((), dtype=torch.float64, device="cpu")
        if any(map(symbolic.owns, args[:2])) and all(fits(x, wide.dtype) for x in args[:2]):
            return (*(as_tensor(symbolic, x, wide) for x in args[:2]), *args[2:]), kwargs
    if not tensors:
        return args, kwargs
    if stem in _ELEMENTWISE:
        keys: list[int | str] = [0, 1]
    elif stem in _CLAMPS:
        keys = [key for key, x in given.items() if x is not None]
    else:
        keys = [1, 2] if stem == "where" else [_WRITES[stem]] if stem in _WRITES else []
    operands = {key: given[key] for key in keys if key in given}
    if len(operands) < len(keys) or not any(map(symbolic.owns, operands.values())):
        return args, kwargs
    with symbolic.tracer.run.pause():
        dtype = args[0].dtype if stem in _WRITES else _promoted([*operands.values()])
        like = torch.empty((), dtype=dtype, device=tensors[0].device)
    numbers = {key: x for key, x in operands.items() if not isinstance(x, Tensor)}
    # Half precision computes with its scalars in float32, which a tensor operand would not.
    if dtype in _HALVES or not all(fits(x, dtype) for x in filter(symbol_of, numbers.values())):
        return args, kwargs
    given |= {key: as_tensor(symbolic, x, like) for key, x in numbers.items()}
    if stem == "pow" and name != "rpow" and 1 in numbers:
        symbolic.tracer.append(ops.expect_as_for_scalar, (given[0], given[1]))
    keywords = {key: given.get(key, x) for key, x in kwargs.items()}
    return tuple(given[i] for i in range(len(args))), keywords


def _promoted(operands: list[object]) -> torch.dtype:
    first, *others = transform(value_of, operands)
    for other in others:
        dtype = torch.result_type(first, other)
        first = torch.empty((1,) * any(getattr(x, "ndim", 0) for x in (first, other)), dtype=dtype)
    return dtype
