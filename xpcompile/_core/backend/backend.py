"""Hands a graph that has been through the passes to the backend that the user has chosen."""

import platform
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

from xpcompile._core.backend import session
from xpcompile._core.backend.fx import Export
from xpcompile._core.backend.inductor import LocalInductor
from xpcompile._core.backend.portable import PortableInductor
from xpcompile._core.backend.separation import SeparateResults
from xpcompile._core.ir.blocks import Block, Graph
from xpcompile._core.ir.dataflow import gradient_sources
from xpcompile._core.ir.prologue import Program
from xpcompile._core.passes.numerics.elementwise import INDUCTOR_SETTINGS
from xpcompile._core.passes.numerics.triton import triton_settings
from xpcompile._core.runtime import accelerators
from xpcompile._core.runtime.program import assemble
from xpcompile._core.runtime.surroundings import autocast_off
from xpcompile._core.util import compat, interrupts
from xpcompile._core.util.advice import ForCaller
from xpcompile._core.util.aliases import Function
from xpcompile._core.util.errors import Failure, Hint, summary

T = TypeVar("T")


def build(graph: Graph, backend: str | Function, keywords: Mapping[str, Any]) -> Program:
    """Compile a graph for this process, or raise a `Failure`.

    `keywords` are the ``mode`` or ``options`` that ``torch.compile`` passes to a backend.
    """
    is_inductor = backend == "inductor"

    def compile_export(export: Export) -> Program:
        # A cached graph would name functions by the numbers that they had in another process.
        cache = compat.NO_AUTOGRAD_CACHE if export.opaques else {}
        with compat.configured(compat.functorch_config, compat.AUTOGRAD_SETTINGS | cache):
            compiled = compat.lookup_backend(backend)(
                export.module, export.example_inputs(), **({} if is_inductor else keywords)
            )
        if not callable(compiled):
            raise TypeError(f"The backend returned {compiled!r}, which is not callable.")
        # The default argument keeps the opaque functions alive for as long as the program is.
        return lambda *inputs, alive=export.opaques: compiled(*inputs)

    with _as_failure(), _settings(graph, keywords if is_inductor else {}):
        if is_inductor:
            kernel = _on_sound_cache(LocalInductor(graph, compile_export).compile)
        else:
            kernel = compile_export(Export(graph.block, gradient_sources(graph)))
    return assemble(graph, kernel)


def build_portable(graph: Graph, backend: str | Function, keywords: Mapping[str, Any]) -> Block:
    """Compile a graph into a block that another process can load with `kernels.join`.

    Besides Inductor, only the eager backend can be stored, and that needs no compiling.
    """
    if backend != "inductor":
        return graph.block
    with _as_failure(), _settings(graph, keywords):
        return _on_sound_cache(PortableInductor(graph).pieces)


@contextmanager
def _as_failure() -> Iterator[None]:
    """Turn an error of the backend into a `Failure` with advice."""
    try:
        yield
    except Exception as error:
        interrupts.reraise(compat.inner_error(error))
        if _needs_waiting(error):
            raise
        if compat.lacks_cpp_compiler(error):
            advice = "Install g++ or clang++, or point the environment variable CXX at one."
            raise Failure(
                "Inductor found no C++ compiler", ForCaller(advice), hint=Hint.OUTAGE
            ) from error
        advice = "Try another backend with torch={'backend': ...}, or another version of torch."
        cause = f"the backend failed ({summary(error)})"
        raise Failure(cause, ForCaller(advice), hint=Hint.BACKEND) from error


@contextmanager
def _settings(graph: Graph, keywords: Mapping[str, Any]) -> Iterator[None]:
    """Apply xpcompile's settings for Inductor, and the user's `keywords` over them."""
    # Kernels are built for a number of threads, which torch 2.11 leaves out of its cache keys.
    settings = INDUCTOR_SETTINGS | {"cpp.threads": torch.get_num_threads()}
    # By default threads start for 512 elements each. On a busy machine, each start may take
    # milliseconds, and a small loop would make one in every iteration.
    settings["cpp.min_chunk_size"] = 4096
    settings["post_grad_custom_post_pass"] = SeparateResults()
    # Inductor would build a test program for each kind of vector, which is 40% of a first compile.
    # Any compiler that can read torch's headers knows AVX2 and AVX-512.
    if platform.machine() == "x86_64" and compat.inductor_config.cpp.vec_isa_ok is None:
        settings["cpp.vec_isa_ok"] = True
    # Torch 2.11 stores a whole vector, past the end of the result, if it vectorizes a loop that
    # has another loop and then a reduction inside. That takes three axes.
    if torch.__version__ < "2.13" and _has_three_axes(graph):
        settings["cpp.simdlen"] = 1
    if session.is_forked():
        settings["compile_threads"] = 1
    if "mode" in keywords:
        settings |= compat.mode_options(keywords["mode"])
    settings |= {name.replace("-", "_"): x for name, x in keywords.get("options", {}).items()}
    if accelerators.used_by(graph.block):
        autotunes = bool(settings.get("max_autotune"))
        settings = triton_settings(graph.block, autotunes=autotunes) | settings
    # Inductor's CUDA graphs overwrite earlier results. `cuda_graphs` takes their place.
    settings["triton.cudagraphs"] = False
    with (
        compat.inductor_config.patch(settings),
        compat.hiding_floats(compat.detect_fake_mode()),
        autocast_off(),
    ):
        yield


def _has_three_axes(graph: Graph) -> bool:
    """Return whether some node has an operand with three axes or more that are not of size 1."""
    values = (x for node in graph.block.all_nodes() for x in node.operands())
    shapes = (getattr(x.spec, "shape", ()) for x in values)
    return any(sum(str(size) != "1" for size in shape) >= 3 for shape in shapes)


def _on_sound_cache(run_inductor: Callable[[], T]) -> T:
    """Call `run_inductor`, and if that fails, try once more with an empty temporary cache."""
    try:
        return run_inductor()
    except Exception as error:  # The cache may be damaged, or not writable.
        interrupts.reraise(compat.inner_error(error))
        if _needs_waiting(error) or compat.lacks_cpp_compiler(error):
            raise
    with (
        tempfile.TemporaryDirectory() as folder,  # Torch would leave its own behind after an error.
        compat.fresh_cache(dir=folder),
        # These have a folder of their own, which may be just as damaged.
        compat.inductor_config.patch(cpp_cache_precompile_headers=False),
    ):
        return run_inductor()


def _needs_waiting(error: Exception) -> bool:
    return isinstance(error, Failure) and error.hint is Hint.NEEDS_WAITING
