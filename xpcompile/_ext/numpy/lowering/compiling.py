"""Compiles the graph of a NumPy call, into kernels that need no torch if that can be done."""

from collections.abc import Sequence
from typing import Any

import torch

from xpcompile._core.backend.options import TorchOptions
from xpcompile._core.cache.compiling import compile_tensors
from xpcompile._core.cache.request import dumps
from xpcompile._core.cache.stored import Account, StoredGraph
from xpcompile._core.ir.blocks import Graph
from xpcompile._core.runtime import shortcuts
from xpcompile._core.util import interrupts
from xpcompile._core.util.errors import unloadable
from xpcompile._ext.numpy import dtypes
from xpcompile._ext.numpy.lowering.export import NeedsTorch, exported
from xpcompile._ext.numpy.lowering.graph import layout_of, lowered
from xpcompile._ext.numpy.printer import ArrayPrinter
from xpcompile._ext.numpy.runtime.stored import ArrayKernels, TensorKernels, on_arrays
from xpcompile._ext.numpy.specs import ArraySpec


def compile_arrays(
    graph: Graph,
    layouts: Sequence[ArraySpec],
    axes: Sequence[tuple[int, int]],
    options: TorchOptions,
    account: Account,
    *,
    is_portable: bool,
) -> StoredGraph:
    """Compile a graph on NumPy's arrays. This is a `Compiler`."""
    is_exported = options.backend == "inductor" and shortcuts.is_on("loader")
    with torch.no_grad(), torch.inference_mode(False):
        parts = lowered(graph), list(map(layout_of, layouts)), axes, options, account
        compiled = compile_tensors(*parts, is_portable=is_portable or is_exported)
    common: dict[str, Any] = {
        "fitting": compiled.fitting,
        "mutated": compiled.mutated,
        "flagged": compiled.flagged,
        "text": ArrayPrinter().write(graph.block).text().replace("xpcompile._ext.numpy.", ""),
        "operations": graph.operations(),
    }
    is_unsigned = [
        isinstance(i, int) and dtypes.is_stored_signed(layouts[i].dtype)
        for i in compiled.fitting.inputs
    ]
    lacking = ""
    if is_exported:
        try:
            return ArrayKernels(**common, **exported(compiled), unsigned=any(is_unsigned))
        except NeedsTorch as error:
            lacking = str(error)
        except Exception as error:  # It uses internals of torch, and the C++ compiler.
            interrupts.reraise(error)
            raise unloadable("torch", error) from error
    stored = TensorKernels(
        **common,
        pickled=dumps(compiled) if is_portable else b"",
        with_inductor=compiled.needs_inductor,
        lacking=lacking,
    )
    if not is_portable:
        stored.program = on_arrays(compiled.program)
    return stored
