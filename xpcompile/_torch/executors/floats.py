"""Python's arithmetic on floats, done on 0-d tensors, by the name that it has in Dynamo's graphs."""

import operator
from collections.abc import Callable

import torch


def _larger(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return torch.where(b > a, b, a)  # Python's max, NaN and all.


def _smaller(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return torch.where(b < a, b, a)


#: What is defined for all floats.
TOTAL: dict[str, Callable[..., torch.Tensor]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "abs": torch.abs,
    "pos": torch.clone,
    "sym_float": torch.clone,
    "float": torch.clone,
    "max": _larger,
    "min": _smaller,
    "sym_max": _larger,
    "sym_min": _smaller,
}
#: What raises in Python where a tensor would get an infinity or NaN.
PARTIAL: dict[str, Callable[..., torch.Tensor]] = {
    "truediv": torch.div,
    "pow": torch.pow,
    **{
        prefix + name: getattr(torch, name)
        for name in "sqrt exp log log2 sin cos tan sinh cosh tanh asin acos atan".split()
        for prefix in ("", "sym_")
    },
}
