"""Where a graph keeps its scalars, on fake CUDA tensors. No GPU is needed."""

import pytest
import torch
from graphs import halving, names, trace
from torch._subclasses import FakeTensorMode

from xpcompile._core.backend import probe
from xpcompile._core.ir import primitives, torch_ops
from xpcompile._core.ir.blocks import values_in
from xpcompile._core.passes import pipeline
from xpcompile._core.runtime import accelerators
from xpcompile._core.util.errors import Failure
from xpcompile._ext.dynamic import nodes

pytestmark = pytest.mark.usefixtures("fake_mode")
with FakeTensorMode():
    DATA, ON_OTHER = (torch.empty(8, device=f"cuda:{i}") for i in range(2))
NUMBER = torch.empty((), dtype=torch.float64, device="cpu")


@pytest.fixture(autouse=True)
def _without_real_operators(monkeypatch):
    monkeypatch.setattr(probe, "require_real", lambda *args: None)
    monkeypatch.setattr(accelerators, "require_float64", lambda device: None)


def lowered(fn, *examples):
    return pipeline.lower(trace(fn, *examples), for_inductor=True)


def transfers(block):
    """The operators that take a value from one device to another."""
    for node in block.all_nodes():
        used, made = (values_in(x) for x in (node.args, (node.result, node.writes)))
        if not node.blocks and len({x.spec.device for x in (*used, *made)}) > 1:
            yield str(node.op).split(".")[1]


def test_checks_and_reads_are_fetched_together():
    def fn(builder, x):
        torch_ops.expect(x.isfinite().all())
        torch_ops.expect(nodes.read_truth((x > 0).all()))
        root = nodes.compute_number("sqrt", "float", nodes.read_number(x.sum()))
        return x * root.to(x.device, x.dtype), root

    graph = lowered(fn, DATA)
    assert (list(transfers(graph.block)), names(graph)[-1]) == (["fetch"], "fetch")
    assert [x.spec.device.type for x in graph.block.results] == ["cpu", "cuda", "cpu"]


def test_a_number_from_the_host_is_checked_there():
    def fn(builder, x, t):
        return x * nodes.compute_number("log", "float", t).to(x.device, x.dtype)

    graph = lowered(fn, DATA, NUMBER)
    assert graph.flagged
    assert list(transfers(graph.block)) == ["send"]


def test_a_loop_has_its_flag_and_its_tolerance_on_the_device():
    def fn(builder, x, tolerance):
        def check(v):
            torch_ops.expect(nodes.read_number(v.min()) > tolerance)

        return halving(builder, x, check)

    graph = lowered(fn, DATA, NUMBER)
    (loop,) = (x for x in graph.block.nodes if x.op is primitives.while_loop)
    body, go, carry = loop.args
    assert list(transfers(graph.block)) == ["send", "fetch"]
    assert not list(transfers(body))
    assert {x.spec.device.type for x in (go, *carry, *body.params, *body.results)} == {"cuda"}


def test_the_flag_of_two_devices_meets_on_the_cpu():
    def fn(builder, x, y):
        torch_ops.expect(x.sum() > 0)
        torch_ops.expect(y.sum() > 0)
        return x + 1

    assert list(transfers(lowered(fn, DATA, ON_OTHER).block)) == ["_to_copy"] * 2


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.to("cpu", non_blocking=True),
        lambda x: torch.empty(8, device="cpu").copy_(x, non_blocking=True),
        lambda x: torch.zeros(8, device="cpu", pin_memory=True),
        lambda x: x.cpu().pin_memory(),
    ],
)
def test_pinned_memory_is_refused(fn):
    with pytest.raises(Failure, match=r"pinned memory|without waiting"):
        trace(lambda builder, x: fn(x), DATA)
