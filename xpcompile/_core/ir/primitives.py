"""The operations of a graph that are not ATen's, each defined by what it does to real tensors."""

import functools
import inspect
import operator
import pkgutil
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from xpcompile._core.ir.guards import GuardFailure
from xpcompile._core.ir.operators import find_operator, is_real
from xpcompile._core.ir.specs import Like
from xpcompile._core.util.aliases import Args, Function, Kwargs

#: A block, as a function of its parameters.
Body: TypeAlias = Callable[..., Sequence[Tensor]]


def _expect(ok: Tensor) -> None:
    if not ok:
        raise GuardFailure


# It is an operator so that a trace sees it, wherever it is called from.
torch.library.define("xpcompile::expect", "(Tensor ok) -> ()")
torch.library.impl("xpcompile::expect", "default", _expect)
torch.library.impl("xpcompile::expect", "meta", lambda ok: None)
#: ``expect(ok)`` says that the graph holds only if the 0-d boolean `ok` is true.
expect = torch.ops.xpcompile.expect.default


def apply_by_name(name: str, operands: Sequence[Tensor]) -> object:
    """Call the operator with this name. This implements `eager`."""
    return find_operator(name)(*operands)


# `torch.library.custom_op` would add wrappers that cost more than a small kernel does.
torch.library.define("xpcompile::eager", "(str name, Tensor[] operands) -> Tensor")
torch.library.impl("xpcompile::eager", "default", apply_by_name)

#: ``eager(name, operands)`` runs ATen's own kernel, which a compiler cannot look into.
eager = torch.ops.xpcompile.eager.default


def run_numpy(name: str, dtype: torch.dtype, like: Tensor, operands: Sequence[Tensor]) -> Tensor:
    """Call a function of NumPy's or SciPy's on CPU tensors. This implements `numpy_kernel`."""
    array = _numpy_function(name)(*[x.numpy(force=True) for x in operands])
    result = torch.from_numpy(np.asarray(array, order="C"))
    return result if result.dtype is dtype else result.to(dtype)


@functools.cache
def _numpy_function(name: str) -> Function:
    path, _, item = name.partition(":")
    function: Function = inspect.unwrap(pkgutil.resolve_name(path))
    if isinstance(function, np.ufunc) and path.startswith("scipy."):
        return function

    @np.errstate(all="ignore")  # The graph checks the result.
    def quietly(*arrays: Any) -> object:
        result = function(*(x[()] for x in arrays))
        return result[int(item)] if item else result

    return quietly


def is_ufunc(name: str) -> bool:
    """Return whether the function that `numpy_kernel` calls by this name is elementwise."""
    return isinstance(pkgutil.resolve_name(name.partition(":")[0]), np.ufunc)


def _blank_like(name: str, dtype: torch.dtype, like: Tensor, operands: object) -> Tensor:
    return like.new_empty(like.shape, dtype=dtype)


torch.library.define(
    "xpcompile::numpy_kernel",
    "(str name, ScalarType dtype, Tensor like, Tensor[] operands) -> Tensor",
)
torch.library.impl("xpcompile::numpy_kernel", "cpu", run_numpy)
torch.library.impl("xpcompile::numpy_kernel", "meta", _blank_like)
#: ``numpy_kernel(name, dtype, like, operands)`` calls a function of NumPy's or SciPy's by its
#: dotted name, which ends in ``:i`` for one of several results. The result has the shape of `like`.
numpy_kernel = torch.ops.xpcompile.numpy_kernel.default


# The trace of a NumPy call has these markers for `passes.float_errors`. None outlasts that pass.


def for_numpy() -> None:
    """Mark the graph as standing for a call on NumPy arrays."""


def tolerate(x: Tensor, ignored: str) -> None:
    """Mark `x` as allowed to be NaN or infinite. `ignored` names the errors NumPy ignores there."""


def require_finite(x: Tensor) -> None:
    """Mark the graph as holding only if all of `x` is finite."""


def pick(x: Tensor, axis: int, position: Tensor, length: int = 1) -> Tensor:
    """Return the view of `x` that keeps `length` positions along an axis, from `position` on."""
    return x.narrow(axis, int(position) if is_real(position) else 0, length)


def operate(name: str, floats: Sequence[int], args: Args, kwargs: Kwargs) -> Any:
    """Call an operator. The arguments at the positions `floats` are floats, held in tensors."""
    numbers = {i: float(args[i]) if is_real(args[i]) else 1.0 for i in floats}
    return find_operator(name)(*(numbers.get(i, arg) for i, arg in enumerate(args)), **kwargs)


def host_call(index: int, inputs: Sequence[Tensor], likes: Sequence[Like]) -> list[Tensor]:
    """Stand for a call back to Python, whose results are like `likes`. See `runtime.host`."""
    return blanks(likes)


def blanks(likes: Sequence[Like]) -> list[Tensor]:
    """Return uninitialised contiguous tensors, of which only the types and sizes are used."""
    return [torch.empty(shape, dtype=dtype, device=device) for shape, dtype, device in likes]


def while_loop(body: Body, go: Tensor, carry: Sequence[Tensor]) -> Sequence[Tensor]:
    """Run ``go, *carry = body(*carry)`` while `go` is true, and return the last carry."""
    while go:
        go, *carry = body(*carry)
    return carry


def cond(pred: Tensor, if_true: Body, if_false: Body) -> Sequence[Tensor]:
    return if_true() if pred else if_false()


def scan(body: Body, carry: Sequence[Tensor], xs: Sequence[Tensor]) -> list[Tensor]:
    """Run ``[*carry, *ys] = body(*carry, *x)`` for each row `x` of `xs`, which has at least one.

    Returns the last carry, followed by the stacked `ys`.
    """
    rows = []
    for x in zip(*(x.unbind() for x in xs), strict=True):
        results = body(*carry, *x)
        carry = results[: len(carry)]
        rows.append(results[len(carry) :])
    return [*carry, *(torch.stack(column) for column in zip(*rows, strict=True))]


def length(x: Tensor, axis: int) -> int:
    return x.shape[axis]


#: Dynamo traces these on symbolic sizes, and so knows how one size relates to another.
ON_SIZES = (operator.add, operator.sub, operator.mul, operator.neg, operator.floordiv, operator.mod)
