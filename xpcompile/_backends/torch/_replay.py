"""Runs one of Dynamo's graphs under a `Lowering`."""

import operator
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import fx

from ..._errors import Obstacle
from . import _private, _scalars
from ._ir import Spec, walk
from ._lowering import Lowering
from ._tracer import pick_positions

Tensor = torch.Tensor


def _marker(*args: Any) -> NoReturn:
    raise AssertionError("This node of Dynamo's graph is only ever replayed.")


# The nodes that `DynamoEngine` puts in Dynamo's graph. A subgraph comes as a pair, with the values
# that it has captured.


def repeat(body: Any, go: Any, carry: Any) -> Any:
    _marker()


def choose(pred: Any, if_true: Any, if_false: Any) -> Any:
    _marker()


def scan(body: Any, carry: Any, xs: Any) -> Any:
    _marker()


def expect(ok: Any) -> Any:
    _marker()


def host(index: Any, inputs: Any) -> Any:
    _marker()


#: What these do to autograd's or Python's state, a graph of operators cannot.
_STATEFUL = ("backward", "register_hook", "requires_grad_", "retain_grad", "set_", "_set_data")
CONSTRUCTORS = ("tensor", "as_tensor", "asarray")
SYMBOLIC: Any = (torch.SymFloat, torch.SymInt)
INDEXING = ("getitem", "setitem", "__getitem__", "__setitem__")


def name_of(node: fx.Node) -> str:
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")


def fake_input(example: Any, fake_mode: Any) -> Any:
    """A new fake tensor like one of Dynamo's, whose trace may have changed the original."""
    if not isinstance(example, Tensor):
        return example
    with fake_mode:
        tensor = Spec.of(example).empty().requires_grad_(example.requires_grad)
        return tensor if example.is_leaf else tensor.clone()


class Replay(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, lowering: Lowering) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self.lowering = lowering

    def get_attr(self, target: Any, args: Any, kwargs: Any) -> Any:
        value = super().get_attr(target, args, kwargs)
        return self.lowering.constant(value) if isinstance(value, Tensor) else value

    def run_node(self, n: fx.Node) -> Any:
        if n.op not in ("call_function", "call_method"):
            return super().run_node(n)
        args, kwargs = self.fetch_args_kwargs_from_env(n)
        name = name_of(n)
        example: Any = n.meta.get("example_value")
        if name in _STATEFUL or n.target is setattr:
            raise Obstacle(f"it calls {name}")
        if isinstance(example, torch.SymFloat):
            self._float(name, args, example)
            return example
        if isinstance(example, torch.SymInt) and _depends_on_float(example):
            return int(example)
        if name in CONSTRUCTORS and args and isinstance(args[0], SYMBOLIC):
            return torch.full((), args[0], dtype=example.dtype, device=example.device)
        if name in INDEXING:
            return self._index(name, *args)
        if n.target in (repeat, choose, scan, expect, host):
            return self.control(n.target, args)
        if _private.is_higher_order(n.target):
            return self._higher_order(name, args, kwargs)
        return super().run_node(n)

    def _index(self, name: str, x: Any, index: Any, *value: Any) -> Any:
        if isinstance(x, Tensor):
            x, index = pick_positions(x, index, self.lowering.pick)
        if value and type(value[0]) is torch.SymFloat:
            value = (x.new_full((), value[0]),)
        return getattr(operator, name)(x, index, *value)

    def _float(self, name: str, args: Sequence[Any], example: torch.SymFloat) -> None:
        """Compute a symbolic float as a tensor too. One that is not is fixed where it is used."""
        lowering = self.lowering
        if name == "item":
            tensor = args[0].detach().reshape(()).to("cpu", torch.float64, copy=True)
        elif name in _scalars.TOTAL:
            tensor = _scalars.TOTAL[name](*map(lowering.float_tensor, args))
        elif name in _scalars.PARTIAL:
            tensor = _scalars.PARTIAL[name](*map(lowering.float_tensor, args))
            lowering.expect(tensor.isfinite())
        else:
            return
        lowering.floats[_private.expression(example)] = tensor

    def _function(self, module: fx.GraphModule, captured: Sequence[Any]) -> Any:
        return lambda *args: Replay(module, self.lowering).run(*args, *captured)

    def control(self, marker: Any, args: Sequence[Any]) -> Any:
        lowering = self.lowering
        if marker is repeat:
            return lowering.repeat(self._function(*args[0]), *args[1:])
        if marker is scan:
            return lowering.scan(self._function(*args[0]), *args[1:])
        if marker is choose:
            return lowering.choose(args[0], *(self._function(*branch) for branch in args[1:]))
        if marker is expect:
            lowering.expect(args[0])
        else:
            lowering.host(args[0], [self._as_tensor(x) for x in args[1]], [])
        return []

    def _as_tensor(self, x: Any) -> Tensor:
        if isinstance(x, torch.SymFloat):
            return self.lowering.float_tensor(x)
        return x if isinstance(x, Tensor) else torch.full((), x)

    def _higher_order(self, name: str, args: Sequence[Any], kwargs: Any) -> Any:
        """torch's own control flow, which takes the same path as xpcompile's."""
        lowering = self.lowering
        if name == "while_loop" and all(isinstance(x, Tensor) for x in walk(args[2])):
            test, body = (self._function(module, args[3]) for module in args[:2])

            def step(*carry: Tensor) -> list[Tensor]:
                carry = body(*carry)
                return [test(*carry), *carry]

            return lowering.repeat(step, test(*args[2]), args[2])
        if name == "cond" and isinstance(args[0], Tensor):
            pred = args[0].reshape(()).bool()
            return lowering.choose(pred, *(self._function(module, args[3]) for module in args[1:3]))
        if name == "autograd_function_apply" and not lowering.needs_grad:
            return self._function(args[0], args[2:])()[0]
        if name in ("tag_activation_checkpoint", "wrap") and not lowering.needs_grad:
            return self._function(args[0], args[1:])()
        raise Obstacle(f"it uses torch's {name}")


def _depends_on_float(size: torch.SymInt) -> bool:
    return not all(symbol.is_integer for symbol in _private.expression(size).free_symbols)
