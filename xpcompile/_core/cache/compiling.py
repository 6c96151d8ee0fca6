"""Calls ``torch.compile`` on the graph of a trace, for this process or in the worker."""

import pickle
import pkgutil
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch

from xpcompile._core.backend import backend
from xpcompile._core.backend.options import TorchOptions
from xpcompile._core.backend.session import session
from xpcompile._core.cache.compiled import CompiledGraph
from xpcompile._core.cache.request import Request, dumps, environment
from xpcompile._core.cache.stored import Account, Compiler
from xpcompile._core.cache.stored_tensors import TensorGraph
from xpcompile._core.cache.toolchain import header_folder
from xpcompile._core.ir.blocks import Block, Graph
from xpcompile._core.ir.prologue import Program
from xpcompile._core.runtime.surroundings import Layout
from xpcompile._core.util import compat
from xpcompile._core.util.advice import ForCaller
from xpcompile._core.util.aliases import Function
from xpcompile._core.util.errors import Failure


def compile_request(data: bytes) -> bytes:
    """Compile a pickled `Request`, and return a pickled `StoredGraph`. Raises a `Failure`."""
    request: Request = pickle.loads(data)
    if request.environment != environment():
        raise Failure(
            "the worker has found another torch or xpcompile than this process has",
            ForCaller("Restart Python if one of them has been upgraded or edited."),
        )
    if request.backend == "inductor":
        compat.keep_headers_in(header_folder())
    settings = request.settings
    settings.apply()
    try:
        with (
            torch.inference_mode(settings.inference),
            torch.set_grad_enabled(settings.grad),
            session(),
        ):
            options = TorchOptions(request.backend, False, request.keywords, disabled=False)
            compiler: Compiler = pkgutil.resolve_name(request.compiler)
            parts = request.graph, request.layouts, request.axes
            return dumps(replace(compiler(*parts, options, nullcontext, is_portable=True), text=""))
    finally:
        torch.compiler.reset()


def compile_tensors(
    graph: Graph,
    layouts: Sequence[Layout],
    axes: Sequence[tuple[int, int]],
    options: TorchOptions,
    account: Account,
    *,
    is_portable: bool,
) -> TensorGraph:
    """Compile a graph on tensors. This is a `Compiler`."""
    # Dynamo calls no backend for a function without operations.
    lowered, pieces = Graph(Block()), Block()

    def build(graph: Graph, chosen: str | Function, keywords: Mapping[str, Any]) -> Program:
        nonlocal lowered, pieces
        lowered = graph
        if not is_portable:
            return backend.build(graph, chosen, keywords)
        pieces = backend.build_portable(graph, chosen, keywords)
        return lambda *inputs: ()

    compiled = CompiledGraph(graph, layouts, axes, options, account, build)
    stored = TensorGraph(
        fitting=compiled.fitting,
        mutated=lowered.mutated,
        flagged=lowered.flagged,
        text=compiled.compilation.text,
        operations=compiled.compilation.operations,
        lowered=lowered,
        pieces=pieces,
    )
    if not is_portable:
        stored.program = compiled.program
    return stored
