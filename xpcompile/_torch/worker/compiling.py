"""In the worker: calls ``torch.compile`` on a blueprint, and keeps the result as data."""

import pickle
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import torch

from xpcompile._core.advice import ForCaller
from xpcompile._core.aliases import Function
from xpcompile._core.errors import Obstacle
from xpcompile._torch import compat
from xpcompile._torch.executors import backend
from xpcompile._torch.executors.options import TorchOptions
from xpcompile._torch.executors.session import session
from xpcompile._torch.frontends.record.graphs import RecordedGraph
from xpcompile._torch.ir.blocks import Block
from xpcompile._torch.ir.graph import Graph
from xpcompile._torch.runtime.program import Program
from xpcompile._torch.worker.blueprint import Blueprint, environment
from xpcompile._torch.worker.pickling import dumps
from xpcompile._torch.worker.stored import StoredGraph
from xpcompile._torch.worker.toolchain import header_folder


def compile_blueprint(data: bytes) -> bytes:
    """The pickle of a `StoredGraph` for that of a `Blueprint`. Raises an `Obstacle`."""
    blueprint: Blueprint = pickle.loads(data)
    if blueprint.environment != environment():
        raise Obstacle(
            "the worker has found another torch or xpcompile than this process has",
            ForCaller("Restart Python if one of them has been upgraded or edited."),
        )
    if blueprint.backend == "inductor":
        compat.keep_headers_in(header_folder())
    settings = blueprint.settings
    settings.apply()
    try:
        with (
            torch.inference_mode(settings.inference),
            torch.set_grad_enabled(settings.grad),
            session(),
        ):
            return dumps(_Keeper().compile(blueprint))
    finally:
        torch.compiler.reset()


class _Keeper:
    """Stands in for the last step of the backend, and keeps what that makes."""

    def __init__(self) -> None:
        # Dynamo calls no backend for a function without operations.
        self.lowered, self.pieces = Graph(Block()), Block()

    def compile(self, blueprint: Blueprint) -> StoredGraph:
        options = TorchOptions(blueprint.backend, False, blueprint.keywords, disabled=False)
        parts = blueprint.graph, blueprint.layouts, blueprint.axes
        compiled = RecordedGraph(*parts, options, nullcontext, self._build)
        return StoredGraph(self.lowered, self.pieces, compiled.fitting)

    def _build(self, graph: Graph, chosen: str | Function, keywords: Mapping[str, Any]) -> Program:
        self.lowered, self.pieces = graph, backend.build_portable(graph, chosen, keywords)
        return lambda *inputs: ()
