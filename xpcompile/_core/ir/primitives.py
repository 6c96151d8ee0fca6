"""The operations of a graph that belong to no array library. Each is defined by what it does.

Those that the prologue may run work on NumPy's arrays as well as on tensors. `torch_ops` has the
operations that need torch.
"""

import operator
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from xpcompile._core.ir.guards import GuardFailure
from xpcompile._core.util.aliases import Array, Namespace

if TYPE_CHECKING:
    from xpcompile._core.ir.specs import Like

#: A block, as a function of its parameters.
Body: TypeAlias = Callable[..., Sequence[Array]]


def module_of(x: object) -> Namespace:
    """Return ``torch`` for a tensor, and otherwise ``numpy``."""
    torch = sys.modules.get("torch")
    return torch if torch is not None and isinstance(x, torch.Tensor) else np


def expect(ok: Array) -> None:
    """Say that the graph holds only if the 0-d boolean `ok` is true."""
    if (xp := module_of(ok)) is not np:
        xp.ops.xpcompile.expect.default(ok)
    elif not ok:
        raise GuardFailure


def zeros_like(x: Array) -> Array:
    return module_of(x).zeros_like(x)


# The trace of a NumPy call has these markers for `passes.float_errors`. None outlasts that pass.


def for_numpy() -> None:
    """Mark the graph as standing for a call on NumPy arrays."""


def tolerate(x: Array, ignored: str) -> None:
    """Mark `x` as allowed to be NaN or infinite. `ignored` names the errors NumPy ignores there."""


def require_finite(x: Array) -> None:
    """Mark the graph as holding only if all of `x` is finite."""


def mark_exit() -> None:
    """Mark the branch around it as one that leaves a loop. This sets `Block.is_exit`."""


def host_call(index: int, inputs: Sequence[Array], likes: Sequence["Like"]) -> list[Array]:
    """Stand for a call back to Python, whose results are like `likes`. See `runtime.host`."""
    from xpcompile._core.ir.torch_ops import blanks  # Only a compile runs this.

    return blanks(likes)


def while_loop(body: Body, go: Array, carry: Sequence[Array]) -> Sequence[Array]:
    """Run ``go, *carry = body(*carry)`` while `go` is true, and return the last carry."""
    while go:
        go, *carry = body(*carry)
    return carry


def cond(pred: Array, if_true: Body, if_false: Body) -> Sequence[Array]:
    return if_true() if pred else if_false()


def scan(body: Body, carry: Sequence[Array], xs: Sequence[Array]) -> list[Array]:
    """Run ``[*carry, *ys] = body(*carry, *x)`` for each row `x` of `xs`, which has at least one.

    Returns the last carry, followed by the stacked `ys`.
    """
    rows = []
    for i in range(len(xs[0])):
        results = body(*carry, *(x[i, ...] for x in xs))
        carry = results[: len(carry)]
        rows.append(results[len(carry) :])
    return [*carry, *(module_of(xs[0]).stack(column) for column in zip(*rows, strict=True))]


def length(x: Array, axis: int) -> int:
    size: int = x.shape[axis]
    return size


#: Dynamo traces these on symbolic sizes, and so knows how one size relates to another.
ON_SIZES = (operator.add, operator.sub, operator.mul, operator.neg, operator.floordiv, operator.mod)
