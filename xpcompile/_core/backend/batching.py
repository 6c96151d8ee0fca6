"""Has a loop on an accelerator run several steps for each read of its condition.

A read makes the host wait until the device is idle, and the device then waits for the next launch.
So the body is predicated: once the condition is false, a step changes nothing. The host can then
launch steps without knowing whether they are needed.
"""

import math

import torch

from xpcompile._core.ir.blocks import Block, Node, Value
from xpcompile._core.passes import predication
from xpcompile._core.passes.tracing import expand

#: On more elements than this, steps that run in vain may well cost more than the reads do.
_MAX_ELEMENTS = 2**22


def is_read_slow(condition: Value) -> bool:
    return bool(condition.spec.device.type != "cpu")


def predicated_body(loop: Node) -> Block | None:
    """Return the body of a ``while_loop`` for `kernels.loop_in_batches`, if that suits it."""
    body, go, _ = loop.args
    sizes = (predication.work_in_vain(node) for node in body.nodes)
    if not is_read_slow(go) or max(sizes, default=math.inf) > _MAX_ELEMENTS:
        return None
    if any(x.spec.device != go.spec.device for x in body.params):
        return None
    # The flag is a carry like any other, so a check that fails in vain does not count either.
    live, nodes, results = Value(go.spec), list(body.nodes), list[Value]()
    for new, old in zip(body.results, (live, *body.params), strict=True):
        results.append(Value(old.spec))
        nodes += expand(Node(torch.where, (live, new, old), result=results[-1]), torch.where)
    return Block([live, *body.params], nodes, results)
