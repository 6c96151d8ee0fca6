"""Control flow while Dynamo traces, for xpcompile or for the user's own ``torch.compile``.

Dynamo traces the methods of the engine. Each hands over, through `comptime`, to a function that
runs for real and edits Dynamo's graph. torch's own operators would refuse a body that updates its
carry, or that captures both an array and a view of it.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from array_api_compat import torch as compat
from torch import fx

from ... import _carry, _tree
from ..._typing import Args, Array, Function
from ..base import Branch, Engine, Step, branch_mismatch
from ..eager import fail_unless
from . import _private, _replay
from ._dynamo_callbacks import Callback
from ._dynamo_inlined import add_self_contained
from ._dynamo_numbers import without_values
from ._host import INLINED
from ._lowering import join
from ._private import comptime
from ._tracer import is_inexact


class _Trace(threading.local):
    #: The callbacks of the trace, if xpcompile started it.
    callbacks: list[Callback] | None = None
    #: How many bodies of loops and branches are being traced.
    depth = 0
    #: The structure of the branch traced last, as Dynamo's variable.
    structure: Any = None


TRACE = _Trace()


class DynamoEngine(Engine):
    xp = compat

    def repeat(self, step: Step, go: Array, carry: list[Array]) -> list[Array] | None:
        result = None
        comptime(_repeat)
        return result

    def scan(self, step: Step, carry: list[Array], xs: list[Array]) -> list[Array]:
        row, result = [x[0] for x in xs], carry  # noqa: F841
        comptime(_scan)
        return result

    def choose(self, pred: Array, if_true: Branch, if_false: Branch) -> Any:
        def first() -> list[Any]:
            leaves, structure = _tree.flatten(if_true())  # noqa: RUF059
            comptime(_keep_structure)
            return leaves

        def second() -> list[Any]:
            structure = None
            comptime(_fetch_structure)
            value = if_false()
            leaves = _tree.leaves_like(structure, value)
            if leaves is None:
                raise branch_mismatch(structure, value)
            return leaves

        result: list[Array] = []
        structure = None
        comptime(_choose)
        return _tree.unflatten(structure, result)

    def expect(self, ok: Array) -> None:
        comptime(_expect)

    def check(self, ok: Array, message: str, error: type[BaseException]) -> None:
        result = False
        comptime(_is_own_trace)
        if result:
            self.expect(ok)
        else:
            self.callback(fail_unless, (ok, message, error))

    def callback(self, fn: Function, args: Args) -> None:
        comptime(_callback)


DYNAMO = DynamoEngine()


class _Frame:
    """The frame of the engine's method that Dynamo is tracing."""

    def __init__(self, context: Any) -> None:
        self.tx = _private.translator(context)
        self.locals = self.tx.symbolic_locals

    def items(self, name: str) -> list[Any]:
        return [item.realize() for item in self.locals[name].items]

    def subgraph(self, name: str, args: Sequence[Any]) -> tuple[Callable[[], Any], list[Any]]:
        """Trace a local function. Returns what adds it to the graph, and its fake results."""
        tx = self.tx
        TRACE.depth += 1
        try:
            with without_values():
                results, graph, captured = _private.speculate(tx, self.locals[name], args)
        finally:
            TRACE.depth -= 1

        def install() -> Any:
            module = fx.GraphModule(dict(tx.output.nn_modules), graph)
            attribute = tx.output.install_subgraph(name, module)
            return tx.output.create_proxy("get_attr", attribute, (), {}), tuple(captured)

        return install, [_example(result) for result in results.items]

    def add(self, marker: Any, args: Sequence[Any], likes: Sequence[Any] = ()) -> None:
        """Add a node, and let ``result`` be its tensors, which are like `likes`."""
        tx = self.tx
        grad = torch.is_grad_enabled() and any(
            getattr(node.meta.get("example_value"), "requires_grad", False)
            for node in _nodes_in(args)
        )
        with tx.fake_mode:
            examples = [torch.empty(shape, dtype=dtype, device=on) for shape, dtype, on in likes]
            if grad:
                examples = [
                    x.requires_grad_().clone() if is_inexact(x.dtype) else x for x in examples
                ]
        if TRACE.callbacks is None and not TRACE.depth:
            proxy = add_self_contained(tx, marker, args, examples)
        else:
            proxy = tx.output.create_proxy("call_function", marker, tuple(args), {})
        self.locals["result"] = _private.wrap_fx_proxy(tx, proxy, example_value=examples)


def _nodes_in(args: Any) -> list[fx.Node]:
    nodes = []
    fx.node.map_aggregate(args, lambda x: nodes.append(x.node) if isinstance(x, fx.Proxy) else None)
    return nodes


def _example(variable: Any) -> Any:
    value = variable.as_proxy()
    return value.node.meta["example_value"] if isinstance(value, fx.Proxy) else value


def _proxies(variables: Sequence[Any]) -> list[Any]:
    return [variable.as_proxy() for variable in variables]


def _like(x: torch.Tensor) -> Any:
    return x.shape, x.dtype, x.device


def _repeat(context: Any) -> None:
    frame = _Frame(context)
    carry = frame.items("carry")
    body, (_, *results) = frame.subgraph("step", carry)
    if all(map(_carry.same_type, map(_example, carry), results)):
        args = body(), frame.locals["go"].as_proxy(), _proxies(carry)
        frame.add(_replay.repeat, args, [_like(x) for x in results])


def _scan(context: Any) -> None:
    frame = _Frame(context)
    carry, xs = frame.items("carry"), frame.items("xs")
    body, results = frame.subgraph("step", [*carry, *frame.items("row")])
    length = _example(xs[0]).shape[0]
    likes = [_like(x) for x in results[: len(carry)]]
    likes += [((length, *y.shape), y.dtype, y.device) for y in results[len(carry) :]]
    frame.add(_replay.scan, (body(), _proxies(carry), _proxies(xs)), likes)


def _choose(context: Any) -> None:
    frame = _Frame(context)
    pred = frame.locals["pred"]
    first, these = frame.subgraph("first", [])
    frame.locals["structure"] = TRACE.structure
    second, those = frame.subgraph("second", [])
    TRACE.structure = None
    with frame.tx.fake_mode:
        likes = [join(a, b, _example(pred).device) for a, b in zip(these, those, strict=True)]
    frame.add(_replay.choose, (pred.as_proxy(), first(), second()), likes)


def _keep_structure(context: Any) -> None:
    TRACE.structure = _Frame(context).locals["structure"]


def _fetch_structure(context: Any) -> None:
    _Frame(context).locals["structure"] = TRACE.structure


def _is_own_trace(context: Any) -> None:
    own = TRACE.callbacks is not None
    _Frame(context).locals["result"] = _private.variables.ConstantVariable.create(own)


def _expect(context: Any) -> None:
    frame = _Frame(context)
    if TRACE.callbacks is not None:
        frame.add(_replay.expect, (frame.locals["ok"].as_proxy(),))


def _callback(context: Any) -> None:
    frame = _Frame(context)
    fn, args = frame.locals["fn"], frame.locals["args"].items
    callback = Callback(frame.tx, fn, args, is_own=TRACE.callbacks is not None)
    if TRACE.callbacks is None:
        index = ~len(INLINED)
        INLINED.append(callback.host_call())
    else:
        index = len(TRACE.callbacks)
        TRACE.callbacks.append(callback)
    frame.add(_replay.host, (index, callback.take_inputs()))
