"""The control-flow nodes of a compiled graph.

Called with real tensors, each is plain Python around its subgraphs, so autograd needs no help.
Traced by a backend, each becomes torch's higher-order operator. Those get gradients wrong (torch
2.11 to 2.16: when the start needs none, and when a loop never runs), so a node that needs
gradients becomes an opaque operator instead.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from . import _private
from ._host import Like, opaque
from ._ir import tensors_in

Tensor = torch.Tensor
Graph: TypeAlias = Callable[..., Sequence[Tensor]]
_FLAG: Like = ([], torch.bool, torch.device("cpu"))


def _needs_grad(*values: Any) -> bool:
    return torch.is_grad_enabled() and any(x.requires_grad for x in tensors_in(values))


def _like(tensors: Sequence[Tensor]) -> list[Like]:
    return [(list(x.shape), x.dtype, x.device) for x in tensors]


def _apart(captured: Sequence[Any]) -> tuple[Any, ...]:
    """torch's operators refuse inputs that share memory, as the user's own graph may pass them."""
    kept: list[Any] = []
    for x in captured:
        shares = isinstance(x, Tensor) and any(_private.is_alias(x, y) for y in tensors_in(kept))
        kept.append(x.clone() if shares else x)
    return tuple(kept)


def while_loop(body: Graph, go: Tensor, carry: Sequence[Tensor], *, captured: Sequence[Any]) -> Any:
    """``while go: go, *carry = body(*carry, *captured)``."""
    count = len(carry)

    def run(go: Tensor, *args: Any) -> Sequence[Tensor]:
        carry, captured = list(args[:count]), args[count:]
        while go:
            go, *carry = body(*carry, *captured)
        return carry

    if not _private.is_fake(go):
        return run(go, *carry, *captured)
    if _needs_grad(carry, captured):
        return opaque(run, [go, *carry, *captured], _like(carry))
    return torch.ops.higher_order.while_loop(
        lambda go, *args: go.clone(),
        lambda go, *args: tuple(body(*args)),
        (go.clone(), *carry),
        _apart(captured),
    )[1:]


def cond(
    pred: Tensor, if_true: Graph, if_false: Graph, *, like: Sequence[Like], captured: Sequence[Any]
) -> Any:
    """``(if_true if pred else if_false)(*captured)``."""

    def run(pred: Tensor, *captured: Any) -> Sequence[Tensor]:
        return (if_true if pred else if_false)(*captured)

    if not _private.is_fake(pred):
        return run(pred, *captured)
    if _needs_grad(captured):
        return opaque(run, [pred, *captured], [_FLAG, *like])
    return torch.ops.higher_order.cond(
        pred,
        lambda *args: tuple(if_true(*args)),
        lambda *args: tuple(if_false(*args)),
        _apart(captured),
    )


def scan(
    body: Graph,
    carry: Sequence[Tensor],
    xs: Sequence[Tensor],
    *,
    like: Sequence[Like],
    captured: Sequence[Any],
) -> Any:
    """``[*carry, *ys] = body(*carry, *x, *captured)`` for each `x`, with the `ys` stacked."""
    count, width = len(carry), len(xs)

    def run(*args: Any) -> Sequence[Tensor]:
        carry, xs, captured = args[:count], args[count : count + width], args[count + width :]
        rows = []
        for x in zip(*(x.unbind() for x in xs), strict=True):
            results = body(*carry, *x, *captured)
            carry = tuple(results[:count])
            rows.append(results[count:])
        return [*carry, *(torch.stack(column) for column in zip(*rows, strict=True))]

    if not _private.is_fake(carry[0]):
        return run(*carry, *xs, *captured)
    if _needs_grad(carry, xs, captured):
        return opaque(run, [*carry, *xs, *captured], [*_like(carry), *like])

    def step(i: Tensor, *args: Any) -> Sequence[Tensor]:
        ys, rest = args[count : count + len(like)], args[count + len(like) :]
        row = i.reshape(1)
        results = body(*args[:count], *(x[row].squeeze(0) for x in rest[:width]), *rest[width:])
        ys = tuple(y.index_put((row,), new) for y, new in zip(ys, results[count:], strict=True))
        return [i + 1 < rest[0].shape[0], i + 1, *results[:count], *ys]

    ys = [torch.zeros(shape, dtype=dtype, device=device) for shape, dtype, device in like]
    first = torch.zeros((), dtype=torch.int64, device=xs[0].device)
    return while_loop(step, first == 0, [first, *carry, *ys], captured=[*xs, *captured])[1:]
