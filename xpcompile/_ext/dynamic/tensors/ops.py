"""The operations that only a dynamic trace has. Each is defined by its effect on real tensors."""

import functools
import math
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from xpcompile._core.ir.blocks import Node
from xpcompile._core.ir.operators import is_operator, pick_positions
from xpcompile._core.ir.specs import tensors_in
from xpcompile._core.ir.torch_ops import expect
from xpcompile._core.util.aliases import Args, Function, Kwargs

_OWNERS = ("Tensor", "", "fft", "linalg", "special", "nn.functional")

# Calls of torch's Python API


@functools.cache
def find(name: str) -> Function:
    """Return the function of torch with this name, such as ``"Tensor.reshape"``."""
    found: Any = functools.reduce(getattr, filter(None, name.split(".")), torch)
    return found  # type: ignore[no-any-return]


def name_of(func: Any) -> str | None:
    """Return the name that `find` takes for a function, or ``None`` if it is not torch's own."""
    if is_operator(func):
        return f"ops.{func}" if func.namespace in ("aten", "xpcompile") else None
    if getattr(func, "__name__", "") == "__get__":
        return f"Tensor.{func.__self__.__name__}.__get__"
    return _names().get(func)


@functools.cache
def _names() -> dict[object, str]:
    names: dict[object, str] = {}
    for path in _OWNERS:
        owner: Any = find(path)
        for scope in map(vars, getattr(owner, "__mro__", [owner])):
            members = (name for name, x in scope.items() if callable(x) and isinstance(x, Hashable))
            for name in sorted(members, key=lambda name: name.startswith("_")):
                names.setdefault(getattr(owner, name), f"{path}.{name}".lstrip("."))
    return names


def call(name: str, args: Args, kwargs: Kwargs) -> tuple[Tensor, ...] | None:
    """Call a function of torch by its name, and return the tensors in its result.

    In an index, a dict stands for a slice, and ``"..."`` for an ellipsis.
    """
    if name.endswith("etitem__"):
        index = tuple(map(_index, args[1])) if type(args[1]) is tuple else _index(args[1])
        args = *pick_positions(args[0], index, _narrow, _is_symbolic), *args[2:]
    result = (_FOR_ANY_SIZE.get(name.removeprefix("Tensor.")) or find(name))(*args, **kwargs)
    return (result,) if isinstance(result, Tensor) else tuple(tensors_in(result)) or None


def direct(node: Node) -> Node:
    """Return a node to run on real tensors, without the look-ups of `call` where it needs none."""
    if node.op is not call or node.writes or len(node.result or ()) != 1:
        return node
    name, args, kwargs = node.args
    if name.endswith("etitem__"):
        return node
    return Node(_single, (find(name), *args), kwargs, node.result[0])


def _single(fn: Function, /, *args: object, **kwargs: object) -> Tensor:
    result = fn(*args, **kwargs)
    return result if type(result) is Tensor else tensors_in(result)[0]


def _take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    if dim is None:
        return _take_along_dim(input.reshape(-1), indices.reshape(-1), 0)
    input, indices = input.movedim(dim, -1), indices.movedim(dim, -1)
    rows = torch.broadcast_tensors(input[..., :1], indices[..., :1])[0].shape[:-1]
    # Gathering refuses a negative index, so the plain call gets to say what that means.
    return (
        input.expand(*rows, -1).gather(-1, indices.expand(*rows, -1)).movedim(-1, dim).contiguous()
    )


def _kron(input: Tensor, other: Tensor) -> Tensor:
    rank = max(input.ndim, other.ndim)
    a, b = ((1,) * (rank - x.ndim) + tuple(x.shape) for x in (input, other))
    left = input.reshape([size for n in a for size in (n, 1)])
    right = other.reshape([size for n in b for size in (1, n)])
    return (left * right).reshape([m * n for m, n in zip(a, b, strict=True)])


def _linspace(start: Any, end: Any, steps: int, **options: Any) -> Tensor:
    dtype = options.get("dtype") or torch.get_default_dtype()
    has_symbol = isinstance(steps, torch.SymInt) or bool(tensors_in((start, end)))
    is_real = dtype.is_floating_point and not any(map(_is_complex, (start, end)))
    if not (has_symbol and is_real and steps > 1) or options.get("out") is not None:
        return torch.linspace(start, end, steps, **options)
    i = torch.arange(steps, dtype=torch.float64, device=options.get("device"))
    left = i.flip(0)
    step = (end - start) / left[0]
    return torch.where(i < left, start + step * i, end - step * left).to(dtype)


def _is_complex(x: object) -> bool:
    return x.is_complex() if isinstance(x, Tensor) else isinstance(x, complex)


#: In torch 2.11 to 2.16, the C++ of these functions asks for the value of each size.
_FOR_ANY_SIZE: dict[str, Function] = {
    "take_along_dim": _take_along_dim,
    "kron": _kron,
    "linspace": _linspace,
}


def _is_symbolic(item: object) -> bool:
    """Return whether an index is symbolic, so that torch would ask for its value."""
    return isinstance(item, torch.SymInt)


def _narrow(x: Tensor, axis: int, position: int) -> Tensor:
    return x.narrow(axis, position, 1)


def _index(item: object) -> object:
    if isinstance(item, dict):
        return slice(item["start"], item["stop"], item["step"])
    return ... if isinstance(item, str) else item


def same_shape(a: Tensor, b: Tensor) -> None:
    """Require equal shapes, where a call has returned `b` itself but would broadcast others."""
    if a.shape != b.shape:
        raise ValueError("The shapes differ.")


# Sizes


def contiguous_results(fn: Function, args: Args, kwargs: Kwargs) -> list[Tensor]:
    result = fn(*args, **kwargs)
    return [x.contiguous() for x in (result if isinstance(result, tuple) else (result,))]


def shaped_like(x: Tensor, like: Tensor) -> Tensor:
    """Return the contiguous `x` with the symbolic sizes of `like`, which equal its own.

    This adds no guard on those sizes.
    """
    strides = [math.prod(like.shape[axis + 1 :]) for axis in range(like.ndim)]
    return x.as_strided(like.shape, strides)


def expect_as_for_scalar(base: Tensor, exponent: Tensor) -> None:
    """Expect ``base ** exponent`` to be what it would be if the exponent were a Python number."""
    if exponent.is_floating_point():  # For a half, torch takes a root, which differs at these.
        special = (base == -torch.inf) | (base == 0) & (1 / base < 0)
        expect((exponent.abs() != 0.5) | ~special.any())
    elif not exponent.is_complex():
        expect(exponent >= 0)
