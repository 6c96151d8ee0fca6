"""Holds what Inductor has generated in the worker as data, and loads it into this process."""

import pickle
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from xpcompile._core.ir import primitives
from xpcompile._core.ir.blocks import Block
from xpcompile._core.ir.expressions import Scope
from xpcompile._core.ir.operators import is_operator
from xpcompile._core.ir.printer import Printer
from xpcompile._core.ir.prologue import Program
from xpcompile._core.ir.specs import span
from xpcompile._core.runtime import (
    cuda_graphs,
    launcher,
    shortcuts,
    sorting,  # noqa: F401  # Modules call it.
)
from xpcompile._core.runtime.libraries import load_kernel
from xpcompile._core.runtime.wrapper import NotStraight, Wrapper
from xpcompile._core.util import compat

_ALIGNMENT = 16
#: The most steps for one read of a condition. They double up to this, so at most half are in vain.
_MAX_STEPS = 8
#: Inductor's settings for a module whose kernels the worker has built already.
_ONLY_LOADING = {"compile_threads": 1, "cpp_cache_precompile_headers": False}


class Module(NamedTuple):
    """A Python module of Inductor's, whose ``call`` takes a list of inputs."""

    source: str
    #: A pickle of the tensors that Inductor puts among its globals. The thread that receives a
    #: graph must not put them on a device, since another may be capturing a CUDA graph.
    constants: bytes
    #: The source of ``call`` alone and a pickle of what else it uses, if none is Inductor's.
    light: tuple[str, bytes] | None
    #: The extension module of each kernel for the CPU, by the kernel's name.
    libraries: dict[str, bytes]

    @property
    def needs_inductor(self) -> bool:
        return self.light is None or not shortcuts.is_on("loader")

    def load(self) -> tuple[Program, str, dict[str, Any]]:
        """Return the module as a function of the inputs, and the source and globals of ``call``."""
        if self.light is not None and not self.needs_inductor:
            source, scope = self.light[0], pickle.loads(self.light[1])
            compat.announce_data_getter()
            scope |= {name: load_kernel(x) for name, x in self.libraries.items()}
            method = Scope(scope).define([source])
            return lambda *inputs: method(None, list(inputs)), source, scope
        scope = {"__name__": "xpcompile_generated"}
        with compat.inductor_config.patch(_ONLY_LOADING):
            exec(self.source, scope)
        scope |= pickle.loads(self.constants)
        call = scope[compat.ENTRY]
        return lambda *inputs: call(list(map(_aligned, inputs))), self.source, scope


def _aligned(x: object) -> object:
    """Return `x`, or an aligned copy of it, since kernels for an accelerator assume alignment."""
    if not isinstance(x, Tensor) or x.is_cpu or not x.data_ptr() % _ALIGNMENT:
        return x
    return x.as_strided((span(x),), (1,)).clone().as_strided(x.shape, x.stride())


class Backward(NamedTuple):
    """A backward pass. The forward module returns what this needs after its own results."""

    module: Module
    #: Each input is the forward module's output at an index or, with a format, the gradient for it.
    inputs: tuple[tuple[int, torch.memory_format | None], ...]


@dataclass(frozen=True, eq=False)
class Piece:
    """A compiled part of a graph that has no control flow, or a loop around such a part."""

    module: Module
    backward: Backward | None
    #: The number of results, without what is saved for the backward pass.
    results: int
    #: `sizes` and `flagged` are as in `Wrapper`.
    sizes: Sequence[int]
    flagged: bool
    suits_launcher: bool
    suits_replay: bool
    #: It is set only for a loop, which takes the first condition before the inputs of its body.
    carried: launcher.Carried | None
    #: Whether the body takes the condition too, and changes nothing once that is false.
    predicated: bool

    @property
    def needs_inductor(self) -> bool:
        return self.module.needs_inductor or (
            self.backward is not None and self.backward.module.needs_inductor
        )

    def load(self) -> Program:
        """Return the piece as a function, which uses the launcher if it can."""
        program, source, scope = self.module.load()

        def launched() -> Program | None:
            with suppress(NotStraight):
                wrapper = Wrapper(source, scope, self.sizes, self.flagged)
                return launcher.launch(wrapper, self.carried)
            return None

        if self.suits_launcher and (quicker := shortcuts.attempt("launcher", launched)):
            return quicker
        if self.backward is not None:
            program = _differentiable(program, self.backward, self.results)
        launches = cuda_graphs.count_launches(lambda: source) if self.suits_replay else 0
        return without_launcher(program, self.carried, launches, predicated=self.predicated)


def join(block: Block) -> Program:
    """Load the pieces in a block, and return the block as one function."""
    loaded: dict[Any, Program] = {
        x.op: x.op.load() for x in block.all_nodes() if isinstance(x.op, Piece)
    }
    if block.is_one_call() and not is_operator(only := block.nodes[0].op):
        program: Program = loaded.get(only) or only
        return program
    return Printer(types=False, replacements=loaded).write(block).function()


def without_launcher(
    program: Program, carried: launcher.Carried | None, launches: int, *, predicated: bool
) -> Program:
    """Return what runs a piece, or a loop around it. A CUDA graph could hold its `launches`."""
    if carried is None:
        return cuda_graphs.Replayed(program, launches) if launches > 2 else program
    if not predicated:
        return _looping(program, len(carried))
    loop = partial(loop_in_batches, program, len(carried))
    return cuda_graphs.ReplayedLoop(loop, program, len(carried), launches) if launches else loop


def loop_in_batches(step: Program, count: int, go: Tensor, *inputs: Tensor) -> Sequence[Tensor]:
    """Run a predicated step on `count` carries until `go` is false, and maybe a few times more."""
    steps, carry, captured = 1, list(inputs[:count]), inputs[count:]
    while go:
        for _ in range(steps):
            go, *carry = step(go, *carry, *captured)
        steps = min(2 * steps, _MAX_STEPS)
    return carry


def _looping(body: Program, count: int) -> Program:
    """Return a function that loops over `body`, whose first `count` inputs are the carry."""

    def run(go: Tensor, *inputs: Tensor) -> Sequence[Tensor]:
        captured = inputs[count:]
        return primitives.while_loop(lambda *carry: body(*carry, *captured), go, inputs[:count])

    return run


def _differentiable(forward: Program, backward: Backward, count: int) -> Program:
    """Join the two passes in an autograd function. The first `count` outputs are the results."""
    pull_back = backward.module.load()[0]
    saved = [i for i, memory_format in backward.inputs if memory_format is None]
    constant = set(range(count)) - {i for i, x in backward.inputs if x is not None}

    class StoredPasses(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *inputs: object) -> tuple[Tensor, ...]:
            outputs = forward(*inputs)
            kept = [outputs[i] for i in saved]
            ctx.sizes = [None if isinstance(x, Tensor) else x for x in kept]
            ctx.save_for_backward(*(x.detach() if isinstance(x, Tensor) else None for x in kept))
            results = tuple(y.detach() for y in outputs[:count])
            ctx.mark_non_differentiable(*(results[i] for i in constant))
            return results

        @staticmethod
        def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, ...]:
            pairs = zip(ctx.saved_tensors, ctx.sizes, strict=True)
            kept = (size if tensor is None else tensor for tensor, size in pairs)
            inputs = [
                next(kept)
                if layout is None
                else grads[i].resolve_conj().resolve_neg().contiguous(memory_format=layout)
                for i, layout in backward.inputs
            ]
            return tuple(pull_back(*inputs))

    program: Program = StoredPasses.apply
    return program
