"""Loops and branches in a form that Dynamo can trace, in a printed graph or the user's source.

``torch.while_loop`` and ``torch.cond`` refuse a body that captures both an array and a view of it,
widens its carry, or returns scalars, and they can get gradients wrong. So a body is traced once,
between two markers, and the `reader` makes a block of what lies between them::

    params = open_block(carry)
    again, *new = wrap(lambda: step(*params))
    carry = close_while_loop(go, carry, again, new)

torch's ``wrap`` only calls the function, but has Dynamo refuse any side effect in it.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.compiler import allow_in_graph

from xpcompile._core.control import carries
from xpcompile._core.control.engine import Branch, branch_mismatch
from xpcompile._core.ir import primitives, torch_ops
from xpcompile._core.ir.branches import SCALAR_DTYPES, convert, join
from xpcompile._core.ir.primitives import Body
from xpcompile._core.ir.specs import Like
from xpcompile._core.util import compat, containers

#: For each result of a branch, a number of its type if it was a Python scalar, else ``None``.
Samples: TypeAlias = Sequence[complex | None]

comptime = compat.comptime
allow_in_graph([torch_ops.pick, torch_ops.operate, primitives.host_call])
wrap = torch.ops.higher_order.wrap

# The markers. They only ever run on fake tensors, to tell Dynamo the types of their results.


def fresh(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Return contiguous copies, which share memory with nothing."""
    return [x.clone(memory_format=torch.contiguous_format) for x in tensors]


def _changing(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Return copies whose values are unknown to Dynamo.

    A fake tensor that comes from a literal knows its value, which holds for one iteration only.
    """
    unknown = (torch.empty((), dtype=torch.bool, device=x.device) for x in tensors)
    return fresh(list(map(torch.where, unknown, tensors, tensors)))


def open_block(params: Sequence[Tensor]) -> list[Tensor]:
    """Mark the start of a block, and return its parameters."""
    return _changing(params)


def close_while_loop(
    go: Tensor, carry: Sequence[Tensor], again: Tensor, new: Sequence[Tensor]
) -> list[Tensor]:
    """Mark the end of a while loop's body, and return the final carry."""
    return _changing(new)


def close_scan(
    carry: Sequence[Tensor], xs: Sequence[Tensor], results: Sequence[Tensor]
) -> list[Tensor]:
    """Mark the end of a scan's body, and return the final carry and the stacked ys."""
    ys = [y.expand(xs[0].shape[0], *y.shape) for y in results[len(carry) :]]
    return _changing([*results[: len(carry)], *ys])


def close_cond(
    pred: Tensor, results: Sequence[Sequence[Tensor]], samples: Sequence[Samples]
) -> list[Tensor]:
    """Join the last two branches, and return the results of the one that `pred` selects."""
    pairs = zip(*results, joined(pred, results, samples), strict=True)
    return fresh([torch.where(pred, convert(a, like), convert(b, like)) for a, b, like in pairs])


def close_block(is_branch: bool) -> None:
    """Mark the end of a block. A branch is kept for `close_cond`, and any other is dropped."""


MARKERS = open_block, close_while_loop, close_scan, close_cond, close_block
allow_in_graph(MARKERS)


def joined(
    pred: Tensor, results: Sequence[Sequence[Tensor]], samples: Sequence[Samples]
) -> list[Like]:
    """Return the common type of each pair of results of two branches."""
    these, those = (
        [x if sample is None else sample for x, sample in zip(*branch, strict=True)]
        for branch in zip(results, samples, strict=True)
    )
    return [join(a, b, pred.device) for a, b in zip(these, those, strict=True)]


# What Dynamo traces


def repeat(step: Body, go: Tensor, carry: Sequence[Tensor]) -> list[Tensor] | None:
    """Trace a while loop, and return its carry, or ``None`` if `step` changes a carry's type."""
    params = open_block(carry)
    again, *new = wrap(lambda: step(*params))
    if all([carries.same_type(a, b) for a, b in zip(carry, new, strict=True)]):  # noqa: C419
        return close_while_loop(go, carry, again, new)
    close_block(False)
    return None


def while_loop(step: Body, go: Tensor, carry: Sequence[Tensor]) -> Sequence[Tensor]:
    """Call ``torch.while_loop``, for a traced loop that needs no gradients and is known to suit."""
    results: Sequence[Tensor] = torch.while_loop(
        lambda go, *carry: go.clone(),
        lambda go, *carry: tuple(fresh(step(*fresh(carry)))),
        tuple(fresh([go, *carry])),
    )
    return results[1:]


def scan(step: Body, carry: Sequence[Tensor], xs: Sequence[Tensor]) -> list[Tensor]:
    """Trace a scan, and return the final carry and the stacked ys."""
    params = open_block([*carry, *[x[0] for x in xs]])
    return close_scan(carry, xs, wrap(lambda: step(*params)))


def cond(pred: Tensor, if_true: Branch, if_false: Branch) -> object:
    """Trace both branches, and return their joint result. Raises if their structures differ."""
    these, structure, samples = _branch(if_true)
    those, other, others = _branch(if_false)
    positions = containers.unflatten(other, list(range(len(those))))
    order = containers.leaves_like(structure, positions)
    if order is None:
        raise branch_mismatch(structure, positions)
    results = these, [those[i] for i in order]
    joint = close_cond(pred, results, (samples, [others[i] for i in order]))
    return containers.unflatten(structure, joint)


def _branch(fn: Branch) -> tuple[list[Tensor], containers.Structure, Samples]:
    open_block([])
    traced = capture(fn)
    close_block(True)
    return traced


def capture(fn: Callable[[], object]) -> tuple[list[Tensor], containers.Structure, Samples]:
    """Call ``wrap(fn)`` for a result of any structure, and return that result flattened.

    Only tensors can leave ``wrap``, so the structure and the samples go through `comptime`.
    """

    def flat() -> list[Tensor]:
        leaves, structure = containers.flatten(fn())
        samples = [None if isinstance(x, Tensor) else type(x)(0) for x in leaves]
        outline = structure, samples  # noqa: F841
        comptime(_keep_outline)
        # Dynamo would take a tensor from outside, once it is returned, for one from inside.
        return [
            x.clone() if isinstance(x, Tensor) else torch.full((), x, dtype=SCALAR_DTYPES[type(x)])
            for x in leaves
        ]

    tensors = wrap(flat)
    outline: Any = None
    comptime(_fetch_outline)
    return tensors, outline[0], outline[1]


def _keep_outline(context: object) -> None:
    frame = compat.DynamoFrame(context)
    frame.notes["outline"] = frame["outline"]


def _fetch_outline(context: object) -> None:
    frame = compat.DynamoFrame(context)
    frame["outline"] = frame.notes.pop("outline")
