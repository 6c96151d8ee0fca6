"""Turns one of Dynamo's graphs into xpcompile's, by running it on fake tensors."""

import operator
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import free_symbols

from xpcompile._core.backend import control
from xpcompile._core.backend.builder import FxBuilder
from xpcompile._core.ir import primitives, torch_ops
from xpcompile._core.ir.blocks import Graph, Value
from xpcompile._core.ir.operators import CONSTRUCTORS, is_inexact, pick_positions
from xpcompile._core.ir.specs import Spec
from xpcompile._core.runtime import accelerators
from xpcompile._core.runtime.surroundings import Settings
from xpcompile._core.util import compat
from xpcompile._core.util.aliases import Args, Function
from xpcompile._core.util.errors import Failure

#: These change autograd's or Python's state, which a graph of operators cannot do.
_STATEFUL = "backward get_data_attr register_hook requires_grad_ retain_grad set_ set_data".split()
#: The trace has these as formulas of torch's, which round integers otherwise than its kernels do.
_INTERPOLATING = ("interpolate", "upsample_bi")
#: For each of these, the reader calls the method of `FxBuilder` that has its name.
_BUILT = (
    *(*control.MARKERS, torch_ops.pick, torch_ops.operate, primitives.host_call),
    *(primitives.for_numpy, primitives.tolerate, primitives.mark_exit),
)
_SCALAR = Spec((), (), torch.float64, torch.device("cpu"))
#: The cause for refusing a trace in which Dynamo has specialized a number by converting it.
_FIXED_NUMBER = "it makes an array of a number that changes"

#: Python's arithmetic on floats, for 0-d tensors, by the name that it has in Dynamo's graphs.
_TOTAL: dict[str, Function] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs")},
    **dict.fromkeys(("pos", "float"), torch.clone),
    "max": lambda a, b: torch.where(b > a, b, a),  # Python's, NaN and all.
    "min": lambda a, b: torch.where(b < a, b, a),
}
#: The same for the functions that raise in Python where a tensor would get an infinity or NaN.
_PARTIAL: dict[str, Function] = {
    "truediv": torch.div,
    **{x: getattr(torch, x) for x in "pow sqrt exp log log2 sin cos tan".split()},
    **{x: getattr(torch, x) for x in "sinh cosh tanh asin acos atan".split()},
}


FLOAT_OPERATIONS = (*_TOTAL, *_PARTIAL)


def name_of(node: fx.Node) -> str:
    """Return the name of a node's target without its underscores, as ``add`` for ``__add__``."""
    return str(getattr(node.target, "__name__", node.target)).lstrip("_").removesuffix("__")


def read(
    module: fx.GraphModule, conjugated: Collection[int] = (), *, has_fallback: bool = False
) -> Graph:
    """Return Dynamo's FX graph as a `Graph`, or raise a `Failure`.

    A float among the inputs becomes a 0-d tensor. `conjugated` becomes `Graph.conjugated`.
    """
    examples = [compat.example_of(node) for node in module.graph.find_nodes(op="placeholder")]
    needs_grad = torch.is_grad_enabled() and any(getattr(x, "requires_grad", 0) for x in examples)
    builder = FxBuilder(needs_grad=needs_grad, has_fallback=has_fallback)
    inputs = [_add_input(builder, example) for example in examples]
    pairs = zip(builder.root.params, inputs, strict=True)
    tracked = [param for param, x in pairs if needs_grad and getattr(x, "requires_grad", False)]
    settings = Settings.now()
    with builder.tracing():
        inputs = [x.conj() if i in conjugated else x for i, x in enumerate(inputs)]
        outputs = list(_GraphReader(module, builder).run(*inputs))
    if Settings.now() != settings:
        raise Failure("it changes a setting of torch")
    created = [y for y in outputs if y.requires_grad and all(y is not x for x in inputs)]
    if created and settings.grad and not needs_grad:
        raise Failure("it creates a tensor that requires grad")
    builder.root.results = [builder.value_of(y) for y in outputs]
    return Graph(
        builder.root,
        frozenset(tracked),
        tuple(builder.constants),
        tuple(conjugated),
        builder.tolerated,
    )


def _add_input(builder: FxBuilder, example: Any) -> Any:
    """Add a parameter like one of Dynamo's example inputs, and return the value to run on.

    A tensor is made anew, since Dynamo's trace may have changed the original.
    """

    def make() -> Tensor:
        if isinstance(example, torch.SymFloat):
            return builder.floats.setdefault(str(example), _SCALAR.empty())
        spec = Spec.of(example)._replace(conjugated=False)
        tensor = spec.empty().requires_grad_(example.requires_grad)
        return tensor if example.is_leaf else tensor.clone()

    if not isinstance(example, (Tensor, torch.SymFloat)):
        builder.root.params.append(Value(example))
        return example
    tensor = builder.untraced(make)
    builder.add_param(tensor, builder.root)
    return tensor if isinstance(example, Tensor) else example


def _switch_back(failed: fx.Node) -> None:
    """Run the nodes after `failed` that only set torch's state, lest, say, forward mode stay on."""
    node: Any = failed.next
    while node.op != "output":
        is_switch = node.op == "call_function" and not node.all_input_nodes
        if is_switch and name_of(node).startswith(compat.SWITCHES):
            node.target(*node.args, **node.kwargs)
        node = node.next


class _GraphReader(fx.Interpreter):
    """Runs an FX graph under an `FxBuilder`, and handles the nodes that are no ATen operations."""

    def __init__(self, module: fx.GraphModule, builder: FxBuilder) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self.builder = builder

    def run_node(self, n: fx.Node) -> object:
        with ExitStack() as on_failure:
            on_failure.callback(_switch_back, n)
            result = self._run_node(n)
            on_failure.pop_all()
        return result

    def _run_node(self, n: fx.Node) -> object:
        if n.op not in ("call_function", "call_method"):
            value = super().run_node(n)
            is_literal = n.op == "get_attr" and isinstance(value, Tensor)
            return self.builder.constant(value) if is_literal else value
        args: Args = self.fetch_args_kwargs_from_env(n)[0]
        name = name_of(n)
        example: Any = compat.example_of(n)
        if n.target in _BUILT:
            return getattr(self.builder, name)(*args)
        if name in _STATEFUL or n.target is setattr:
            raise Failure(f"it calls {name}")
        module = str(getattr(n.target, "__module__", ""))
        if accelerators.is_control(module, name) or isinstance(
            example, (torch.Stream, torch.Event)
        ):
            raise accelerators.controlled()
        if name in ("grad", "autograd_grad") and self.builder.needs_grad:
            raise Failure("it takes a derivative inside a function that is itself differentiated")
        if name.startswith(_INTERPOLATING) and not is_inexact(example.dtype):
            raise Failure("it interpolates integers, which a graph would round otherwise")
        if isinstance(example, torch.SymFloat):
            self._float(name.removeprefix("sym_"), args, example)
            return example
        if isinstance(example, torch.SymInt) and not all(
            x.is_integer for x in free_symbols(example)
        ):
            return int(example)
        if name in CONSTRUCTORS and args and type(args[0]) in (torch.SymFloat, torch.SymInt):
            if name != "tensor":
                raise Failure(_FIXED_NUMBER)
            return torch.full((), args[0], dtype=example.dtype, device=example.device)
        if name in ("getitem", "setitem"):
            return self._index(name, *args)
        if getattr(n.target, "namespace", None) == compat.HIGHER_ORDER:
            return self._higher_order(name, args)
        return super().run_node(n)

    def _index(self, name: str, x: Any, index: object, *value: Any) -> object:
        if isinstance(x, Tensor):
            x, index = pick_positions(x, index, self.builder.pick)
        if value and type(value[0]) is torch.SymFloat:
            value = (x.new_full((), value[0]),)
        return getattr(operator, name)(x, index, *value)

    def _float(self, name: str, args: Args, example: torch.SymFloat) -> None:
        """Compute a symbolic float as a tensor too. Where that fails, a use specializes it."""
        builder = self.builder
        if name == "item":
            tensor = args[0].detach().reshape(()).to("cpu", torch.float64, copy=True)
        elif name in _TOTAL:
            tensor = _TOTAL[name](*map(builder.float_tensor, args))
        elif name in _PARTIAL:
            tensor = _PARTIAL[name](*map(builder.float_tensor, args))
            torch_ops.expect(tensor.isfinite())
        else:
            return
        builder.floats[str(example)] = tensor

    def _function(self, module: fx.GraphModule, captured: Sequence[object]) -> Function:
        return lambda *args: _GraphReader(module, self.builder).run(*args, *captured)

    def _higher_order(self, name: str, args: Args) -> object:
        """Trace torch's own control flow into the same blocks as xpcompile's."""
        builder = self.builder
        if name == "while_loop" and all(isinstance(x, Tensor) for x in args[2]):
            test, body = (self._function(module, args[3]) for module in args[:2])
            go = test(*args[2])
            new = body(*builder.open_block(args[2]))
            return builder.close_while_loop(go, args[2], test(*new), new)
        if name == "cond" and isinstance(args[0], Tensor):
            results = []
            for module in args[1:3]:
                builder.open_block([])
                results.append(self._function(module, args[3])())
                builder.close_block(is_branch=True)
            samples = [[None] * len(branch) for branch in results]
            return builder.close_cond(args[0].reshape(()).bool(), results, samples)
        if name == compat.CUSTOM_GRADIENT and not builder.needs_grad:
            return self._function(args[0], args[2:])()[0]
        if name == "wrap" or (name == compat.CHECKPOINT and not builder.needs_grad):
            return self._function(args[0], args[1:])()
        raise Failure(f"it uses torch's {name}")
