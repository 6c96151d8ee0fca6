"""Has a loop on an accelerator run several steps for each read of its condition.

A read makes the host wait until the device is idle, and the device then waits for the next launch.
So the body is predicated: once the condition is false, a step changes nothing. The host can then
launch steps without knowing whether they are needed.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from xpcompile._core.ir.blocks import Block, Node, Value
from xpcompile._core.ir.primitives import Body
from xpcompile._core.passes import predication
from xpcompile._core.passes.tracing import expand

#: The most steps for one read. Their number doubles up to this, so at most half are run in vain.
_MAX_STEPS = 8
#: On more elements than this, steps that run in vain may well cost more than the reads do.
_MAX_ELEMENTS = 2**22


def is_read_slow(condition: Value) -> bool:
    return bool(condition.spec.device.type != "cpu")


def in_batches(loop: Node) -> Node:
    """Return a ``while_loop`` as `loop_in_batches`, if that suits it."""
    body, go, _ = loop.args
    sizes = (predication.work_in_vain(node) for node in body.nodes)
    if not is_read_slow(go) or max(sizes, default=math.inf) > _MAX_ELEMENTS:
        return loop
    if any(x.spec.device != go.spec.device for x in body.params):
        return loop
    # The flag is a carry like any other, so a check that fails in vain does not count either.
    live, nodes, results = Value(go.spec), list(body.nodes), list[Value]()
    for new, old in zip(body.results, (live, *body.params), strict=True):
        results.append(Value(old.spec))
        nodes += expand(Node(torch.where, (live, new, old), result=results[-1]), torch.where)
    predicated = Block([live, *body.params], nodes, results)
    return replace(loop, op=loop_in_batches, args=(predicated, *loop.args[1:]))


def loop_in_batches(body: Body, go: Tensor, carry: Sequence[Tensor]) -> Sequence[Tensor]:
    """Run ``go, *carry = body(go, *carry)`` until `go` is false, and maybe a few times more."""
    steps = 1
    while go:
        for _ in range(steps):
            go, *carry = body(go, *carry)
        steps = min(2 * steps, _MAX_STEPS)
    return carry
