"""Has Inductor compile a graph into data that another process can load: see `runtime.kernels`."""

import ast
import importlib
import io
import pickle
import sys
from dataclasses import replace
from pathlib import Path
from types import BuiltinFunctionType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import fx

from xpcompile._core.backend.fx import Export
from xpcompile._core.backend.inductor import Inductor
from xpcompile._core.ir.blocks import Block, Node, Value
from xpcompile._core.ir.operators import aten, find_operator
from xpcompile._core.runtime import shortcuts
from xpcompile._core.runtime.kernels import Backward, Module, Piece
from xpcompile._core.runtime.launcher import Carried
from xpcompile._core.runtime.wrapper import find_call
from xpcompile._core.util import compat
from xpcompile._core.util.compat import ALLOCATE, REINTERPRET
from xpcompile._core.util.errors import Failure, Hint

_FORMATS = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)


class PortableInductor(Inductor):
    """Compiles each piece of a graph into a `Piece`, which can be pickled."""

    def _compile(
        self, piece: Block, carried: Carried | None, *, flagged: bool, predicated: bool = False
    ) -> Piece:
        export = Export(self._owning_results(piece), self.tracked)
        passes: list[_Pass] = []

        def compile_pass(module: fx.GraphModule, inputs: list[object], **options: object) -> object:
            passes.append(_Pass(module))
            return passes[-1].compile(inputs, options)

        # On a hit in its cache, AOTAutograd would not call `compile_pass`.
        settings = compat.AUTOGRAD_SETTINGS | compat.NO_AUTOGRAD_CACHE
        with compat.configured(compat.functorch_config, settings):
            compat.compile_fx(export.module, export.example_inputs(), inner_compile=compile_pass)
        forward, *others = passes
        count = len(piece.results)
        if len(forward.inputs) != len(piece.params) or not (
            others or len(forward.outputs) == count
        ):
            raise Failure(
                "Inductor calls its kernels in a way that cannot be stored", hint=Hint.NEEDS_WAITING
            )
        backward = _backward(forward, *others) if others else None
        return Piece(
            forward.generated,
            backward,
            count,
            self._size_positions(piece),
            flagged,
            suits_launcher=self._suits_launcher(piece) and not predicated,
            suits_replay=self._suits_replay(piece),
            carried=carried,
            predicated=predicated,
        )

    def _owning_results(self, piece: Block) -> Block:
        """Return the piece with a copy of each result that may require grad.

        AOTAutograd leaves the gradient of a result that shares memory to its own wrappers, which
        are not stored.
        """
        nodes, results = list(piece.nodes), list(piece.results)
        for i, result in enumerate(piece.results):
            if result in self.tracked:
                results[i] = Value(result.spec)
                nodes.append(Node(aten.clone.default, (result,), {}, results[i]))
        return replace(piece, nodes=nodes, results=results)


class _Pass:
    """The forward or the backward graph that AOTAutograd gives to Inductor."""

    generated: Module

    def __init__(self, module: fx.GraphModule) -> None:
        self._module = module
        nodes = module.graph.find_nodes(op="placeholder")
        self.inputs = [node.name for node in nodes]
        #: For each input that is a gradient, by name: the output that it is for, and its layout.
        self.gradients = {x.name: _gradient(x) for x in nodes if compat.is_gradient(x)}
        results: Any = module.graph.output_node().args[0]
        self.outputs = [getattr(x, "name", None) for x in results]

    def compile(self, inputs: list[object], options: dict[str, object]) -> object:
        """Compile the graph with Inductor, and keep the module that it writes as `generated`."""
        # The backward graph of ``x + bias`` has no operations, for instance.
        is_empty = not any(node.op.startswith("call") for node in self._module.graph.nodes)
        with compat.configured(
            compat.functorch_config, compat.MODULE_FOR_EMPTY_PASS if is_empty else {}
        ):
            compiled = compat.compile_fx_inner(self._module, inputs, **options)
        source, scope = compat.generated_module(compiled)
        # A cache that has just been cleared fails this compile, and is no fault of the shortcut.
        libraries = {name: _library(x) for name, x in scope.items() if _is_kernel(x)}
        light = shortcuts.attempt("loader", lambda: _without_inductor(source, scope))
        constants = pickle.dumps(dict(compiled.constants or {}))
        self.generated = Module(source, constants, light, libraries)
        return compiled


def _gradient(node: fx.Node) -> tuple[int, torch.memory_format]:
    layout = next(x for x in _FORMATS if compat.example_of(node).is_contiguous(memory_format=x))
    return compat.differentiated_output(node), layout


def _backward(forward: _Pass, backward: _Pass) -> Backward:
    """Match the inputs of the backward graph to the outputs of the forward one.

    A saved value has the same name in both graphs. Any other input is a result's gradient.
    """
    inputs: list[tuple[int, torch.memory_format | None]] = []
    for name in backward.inputs:
        if name in backward.gradients:
            inputs.append(backward.gradients[name])
        else:
            inputs.append((len(forward.outputs) - 1 - forward.outputs[::-1].index(name), None))
    return Backward(backward.generated, tuple(inputs))


class _NeedsInductor(Exception):
    """Raised on pickling an object that could not be loaded without importing the compiler."""


def _is_kernel(value: object) -> bool:
    return type(value) is BuiltinFunctionType and value.__name__ == compat.KERNEL_FUNCTION


def _library(kernel: BuiltinFunctionType) -> bytes:
    """Return the bytes of the extension module that holds a kernel."""
    module: Any = kernel.__self__
    # Torch 2.11 would find it there again, even in a new cache and with its file gone.
    sys.modules.pop(module.__spec__.name, None)
    return Path(module.__file__).read_bytes()


class _ScopePickler(pickle.Pickler):
    """Pickles the globals of a generated module, other than its kernels."""

    def reducer_override(self, value: Any) -> Any:
        if value is aten:
            return find_operator, ("aten",)
        is_module = isinstance(value, ModuleType)
        home = value.__name__ if is_module else getattr(value, "__module__", None)
        if compat.is_compiler_module(str(home)):
            raise _NeedsInductor
        return (importlib.import_module, (home,)) if is_module else NotImplemented


def _without_inductor(source: str, scope: dict[str, Any]) -> tuple[str, bytes] | None:
    """Return the value for `Module.light`, or ``None`` if the module needs Inductor to load.

    It does for an accelerator, whose kernels are Inductor's own objects.
    """
    call = find_call(source)
    nodes = list(ast.walk(call))
    if compat.ENTRY not in scope or [x.arg for x in call.args.args] != ["self", "args"]:
        return None
    if any(isinstance(x, ast.Name) and x.id == "self" for x in nodes):
        return None
    needed = {x.id: scope[x.id] for x in nodes if isinstance(x, ast.Name) and x.id in scope}
    needed |= {name: scope[name] for name in (ALLOCATE, REINTERPRET, "torch")}  # For the launcher.
    # Keep only the external kernels that are called. Most are torch's own functions.
    if (externs := needed.get(compat.EXTERN_KERNELS)) is not None:
        attributes = (x for x in nodes if isinstance(x, ast.Attribute))
        names = {x.attr for x in attributes if ast.unparse(x.value) == compat.EXTERN_KERNELS}
        needed[compat.EXTERN_KERNELS] = SimpleNamespace(**{x: getattr(externs, x) for x in names})
    data = io.BytesIO()
    try:
        _ScopePickler(data).dump({name: x for name, x in needed.items() if not _is_kernel(x)})
    except (_NeedsInductor, pickle.PicklingError):
        return None
    pickle.loads(data.getvalue())  # If this way of loading does not fit torch, it fails here.
    return ast.unparse(call), data.getvalue()
