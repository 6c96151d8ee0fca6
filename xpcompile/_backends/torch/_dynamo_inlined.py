"""Control flow inside the user's own ``torch.compile``, whose graph xpcompile never sees.

Each construct is lowered on the spot, and added as a call of a finished subgraph.
"""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from . import _private
from ._emit import symbols_of, to_module
from ._lowering import Lowering
from ._replay import Replay, fake_input


def control_flow(module: fx.GraphModule, constants: int, *inputs: Any) -> Any:
    """A node of the user's graph: the flag and the results of one construct."""
    extra = (getattr(module, f"constant{i}").clone() for i in range(constants))
    return list(module(*inputs, *extra))


def add_self_contained(tx: Any, marker: Any, args: Sequence[Any], examples: list[Any]) -> fx.Proxy:
    output = tx.output

    def call(fn: Any, *args: Any, example: Any = None) -> Any:
        proxy = output.create_proxy("call_function", fn, args, {})
        proxy.node.meta["example_value"] = example
        return proxy

    with tx.fake_mode:
        flag, number = torch.empty((), dtype=torch.bool), torch.empty((), dtype=torch.float64)
    # The flag is handed from one construct to the next, which keeps their callbacks in order.
    tracer = vars(output.current_tracer)
    if "xpcompile_flag" not in tracer:
        tracer["xpcompile_flag"] = call(_true, example=flag)
    proxies = {"flag": tracer["xpcompile_flag"]}

    def collect(leaf: Any) -> None:
        if isinstance(leaf, fx.Proxy) and leaf.node.op != "get_attr":
            proxies[leaf.node.name] = leaf

    fx.node.map_aggregate(args, collect)
    values = {name: proxy.node.meta["example_value"] for name, proxy in proxies.items()}
    for name, value in values.items():
        if isinstance(value, torch.SymFloat):
            proxies[name] = call(_as_tensor, proxies[name], example=number)
    fakes = [fake_input(p.node.meta["example_value"], tx.fake_mode) for p in proxies.values()]
    needs_grad = torch.is_grad_enabled() and any(getattr(x, "requires_grad", 0) for x in fakes)
    lowering = Lowering(tx.fake_mode, needs_grad=needs_grad, repair=False)

    def run(*inputs: Any) -> Any:
        given = dict(zip(proxies, inputs, strict=True))
        for name, value in values.items():
            if isinstance(value, torch.SymFloat):
                lowering.floats[_private.expression(value)], given[name] = given[name], value
        lowering.expect(given["flag"])

        def resolve(leaf: Any) -> Any:
            if not isinstance(leaf, fx.Proxy):
                return leaf
            node = leaf.node
            return output.nn_modules[node.target] if node.op == "get_attr" else given[node.name]

        replay = Replay(fx.GraphModule({}, fx.Graph()), lowering)
        return replay.control(marker, fx.node.map_aggregate(args, resolve))

    graph = lowering.lower(fakes, run)
    module = to_module(graph.block, symbols_of(graph.block))
    for i, constant in enumerate(graph.constants):
        setattr(module, f"constant{i}", constant)
    name = output.install_subgraph(marker.__name__.replace("repeat", "while_loop"), module)
    attribute = output.create_proxy("get_attr", name, (), {})
    results = call(
        control_flow, attribute, len(graph.constants), *proxies.values(), example=[flag, *examples]
    )
    tracer["xpcompile_flag"] = call(operator.getitem, results, 0, example=flag)
    call(_private.assert_async, tracer["xpcompile_flag"], _FAILED)
    proxy: fx.Proxy = call(operator.getitem, results, slice(1, None))
    return proxy


_FAILED = "an index is out of bounds, or an integer is divided by zero"


def _true() -> torch.Tensor:
    return torch.ones((), dtype=torch.bool, device="cpu")


def _as_tensor(value: float) -> torch.Tensor:
    return torch.ones((), dtype=torch.float64, device="cpu") * value
