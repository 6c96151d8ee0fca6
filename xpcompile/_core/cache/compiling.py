"""Calls ``torch.compile`` on a request, and keeps the result as data. This runs in the worker."""

import pickle
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import torch

from xpcompile._core.backend import backend
from xpcompile._core.backend.options import TorchOptions
from xpcompile._core.backend.session import session
from xpcompile._core.cache.compiled import CompiledGraph
from xpcompile._core.cache.request import Request, dumps, environment
from xpcompile._core.cache.stored import StoredGraph
from xpcompile._core.cache.toolchain import header_folder
from xpcompile._core.ir.blocks import Block, Graph
from xpcompile._core.runtime.program import Program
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
            return dumps(_PortableBuilder().compile(request))
    finally:
        torch.compiler.reset()


class _PortableBuilder:
    """Replaces the last step of the backend, to keep the kernels in a form that can be pickled."""

    def __init__(self) -> None:
        # Dynamo calls no backend for a function without operations.
        self.lowered, self.pieces = Graph(Block()), Block()

    def compile(self, request: Request) -> StoredGraph:
        options = TorchOptions(request.backend, False, request.keywords, disabled=False)
        parts = request.graph, request.layouts, request.axes
        compiled = CompiledGraph(*parts, options, nullcontext, self._build)
        return StoredGraph(self.lowered, self.pieces, compiled.fitting)

    def _build(self, graph: Graph, chosen: str | Function, keywords: Mapping[str, Any]) -> Program:
        self.lowered, self.pieces = graph, backend.build_portable(graph, chosen, keywords)
        return lambda *inputs: ()
