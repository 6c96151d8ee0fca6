"""The default backend: Inductor, with two ways to run loops.

Inductor's own loops allocate on every step, and its gradients through them can be wrong. So with
the launcher, or where gradients are needed, it compiles only the straight stretches of a graph.
Joined in Python, a loop reuses its buffers, and autograd sees exactly the steps that ran.
"""

import itertools
from collections.abc import Callable
from dataclasses import replace

from xpcompile._torch import compat
from xpcompile._torch.executors.fx import Export, runs_in_python
from xpcompile._torch.ir import primitives
from xpcompile._torch.ir.blocks import Block, Spec, Step, captures, values_in
from xpcompile._torch.ir.gradients import gradient_sources
from xpcompile._torch.ir.graph import Graph
from xpcompile._torch.ir.printer import to_function
from xpcompile._torch.passes.memory import on_copies
from xpcompile._torch.runtime import launcher, shortcuts
from xpcompile._torch.runtime.program import Program


class Inductor:
    def __init__(self, graph: Graph, compile_export: Callable[[Export], Program]) -> None:
        self.graph = graph
        self.compile_export = compile_export
        self.tracked = set(gradient_sources(graph))
        self.sizes = graph.block.sizes

    def compile(self) -> Program:
        block = self.graph.block
        if any(map(runs_in_python, block.steps)) and (self.tracked or shortcuts.is_on("launcher")):
            return to_function(self._split(block))
        return self._compile(block, launcher.launcher, flagged=self.graph.flagged)[0]

    def _split(self, block: Block) -> Block:
        """The block with each straight stretch replaced by a call of its compiled code."""
        stretches = [list(steps) for _, steps in itertools.groupby(block.steps, runs_in_python)]
        steps: list[Step] = []
        for i, stretch in enumerate(stretches):
            if runs_in_python(stretch[0]):
                steps += map(self._control, stretch)
                continue
            later = Block([], [*itertools.chain(*stretches[i + 1 :])], block.results)
            # A value that the stretch changes in place comes out anew, under its old name.
            made = {value for step in stretch for value in values_in(step.result)}
            made |= {value.base for step in stretch for value in step.writes}
            piece = Block([], stretch, [x for x in captures([later], ()) if x in made])
            if piece.results or any(step.effect for step in stretch):
                inputs = piece.params = captures([piece], self.sizes)
                piece, copies = on_copies(piece)
                self.tracked |= {piece.params[i] for i, x in copies.items() if x in self.tracked}
                program, _ = self._compile(piece, launcher.launcher, flagged=False)
                steps.append(Step(program, tuple(inputs), {}, piece.results))
        return replace(block, steps=steps)

    def _control(self, step: Step) -> Step:
        if step.op is not primitives.while_loop or any(map(runs_in_python, step.args[0].steps)):
            return step.map_blocks(self._split)
        body, go, carry = step.args
        captured = captures([body], self.sizes)
        piece = replace(body, params=[*body.params, *captured])
        program, is_loop = self._compile(
            piece, lambda x: launcher.loop(x, len(carry)), flagged=True
        )
        if is_loop:
            return Step(program, (go, *carry, *captured), {}, step.result)
        body = replace(body, steps=[Step(program, tuple(piece.params), {}, body.results)])
        return replace(step, args=(body, go, carry))

    def _compile(
        self, piece: Block, launch: Callable[[launcher.Wrapper], Program], *, flagged: bool
    ) -> tuple[Program, bool]:
        """The compiled piece, and whether that is what `launch` has made of Inductor's wrapper."""
        compiled = self.compile_export(Export(piece, self.tracked))

        def launched() -> Program | None:
            sizes = [i for i, param in enumerate(piece.params) if param in self.sizes]
            try:
                wrapper = launcher.Wrapper(*compat.generated_module(compiled), sizes, flagged)
            except launcher.NotStraight:
                return None
            counts = len(wrapper.params), len(wrapper.results)
            return launch(wrapper) if counts == (len(piece.params), len(piece.results)) else None

        program = shortcuts.attempt("launcher", launched) if self._suits_launcher(piece) else None
        return program or compiled, program is not None

    def _suits_launcher(self, piece: Block) -> bool:
        specs = [x.spec for x in (*piece.params, *piece.results) if isinstance(x.spec, Spec)]
        return (
            all(spec.device.type == "cpu" for spec in specs)
            and self.tracked.isdisjoint(piece.params)
            and not compat.inductor_config.cpp_wrapper
        )
