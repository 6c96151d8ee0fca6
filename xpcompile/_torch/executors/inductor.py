"""The default backend: Inductor, with two ways to run loops.

Inductor's own loops allocate on every step, and its gradients through them can be wrong. So with
the launcher, or where gradients are needed, it compiles only the straight stretches of a graph.
Joined in Python, a loop reuses its buffers, and autograd sees exactly the steps that ran.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Container
from dataclasses import replace

from xpcompile._torch import compat
from xpcompile._torch.compat import Operator
from xpcompile._torch.executors.fx import Export, runs_in_python
from xpcompile._torch.ir import primitives
from xpcompile._torch.ir.blocks import FLAG, Block, Spec, Step, Value, captures, uses_in, values_in
from xpcompile._torch.ir.dataflow import gradient_sources
from xpcompile._torch.ir.graph import Graph
from xpcompile._torch.ir.operators import aten
from xpcompile._torch.passes.memory import on_copies
from xpcompile._torch.runtime import launcher, shortcuts
from xpcompile._torch.runtime.kernels import join, looping
from xpcompile._torch.runtime.program import Program
from xpcompile._torch.runtime.wrapper import NotStraight, Wrapper

_COPIES = aten.clone.default, aten.expand.default


class Inductor:
    """Splits a graph into pieces. A subclass says what becomes of each."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.tracked = set(gradient_sources(graph))
        self.sizes = graph.block.sizes

    def pieces(self) -> Block:
        """The graph's block, in which only control flow, host calls and compiled code are left."""
        block = self.graph.block
        if any(map(runs_in_python, block.steps)):
            return self._split(block, flagged=self.graph.flagged)
        whole = self._compile(block, None, flagged=self.graph.flagged)
        return replace(block, steps=[Step(whole, tuple(block.params), {}, block.results)])

    def _split(self, block: Block, *, flagged: bool = False) -> Block:
        """The block with each straight stretch replaced by a call of its compiled code.

        If it is `flagged`, nothing is needed of its first result but whether that is true.
        """
        block = _without_last_copies(block)
        uses = uses_in(block)
        tests = _only_tested(block, uses, flagged=flagged)
        stretches = [list(steps) for _, steps in itertools.groupby(block.steps, runs_in_python)]
        steps: list[Step] = []
        for i, stretch in enumerate(stretches):
            if runs_in_python(stretch[0]):
                steps += (self._control(step, uses) for step in stretch)
                continue
            later = Block([], [*itertools.chain(*stretches[i + 1 :])], block.results)
            # A value that the stretch changes in place comes out anew, under its old name.
            made = {value for step in stretch for value in values_in(step.result)}
            made |= {value.base for step in stretch for value in step.writes}
            piece = Block([], stretch, [x for x in captures([later], ()) if x in made])
            if piece.results or any(step.effect for step in stretch):
                inputs = piece.params = captures([piece], self.sizes)
                test = next((x for x in piece.results if x in tests), None)
                piece.results.sort(key=lambda x: x is not test)
                piece, copies = on_copies(piece)
                self.tracked |= {piece.params[i] for i, x in copies.items() if x in self.tracked}
                program = self._compile(piece, None, flagged=test is not None)
                steps.append(Step(program, tuple(inputs), {}, piece.results))
        return replace(block, steps=steps)

    def _control(self, step: Step, used: Container[Value]) -> Step:
        is_loop = step.op is primitives.while_loop
        if not is_loop or any(map(runs_in_python, step.args[0].steps)):
            return step.map_blocks(lambda block: self._split(block, flagged=is_loop))
        body, go, carry = step.args
        captured = captures([body], self.sizes)
        piece = replace(body, params=[*body.params, *captured])
        loop = self._compile(piece, [x in used for x in step.result], flagged=True)
        return Step(loop, (go, *carry, *captured), {}, step.result)

    def _compile(
        self, piece: Block, carried: launcher.Carried | None, *, flagged: bool
    ) -> Operator:
        """What runs a piece, or a loop around it. The arguments are as in `kernels.Piece`."""
        raise NotImplementedError

    def _size_positions(self, piece: Block) -> list[int]:
        return [i for i, param in enumerate(piece.params) if param in self.sizes]

    def _is_on_cpu(self, piece: Block) -> bool:
        specs = [x.spec for x in (*piece.params, *piece.results) if isinstance(x.spec, Spec)]
        return all(spec.device.type == "cpu" for spec in specs)

    def _suits_launcher(self, piece: Block) -> bool:
        return (
            self._is_on_cpu(piece)
            and self.tracked.isdisjoint(piece.params)
            and not compat.inductor_config.cpp_wrapper
        )


def _only_tested(block: Block, uses: Counter[Value], *, flagged: bool) -> set[Value]:
    """The conditions that nothing else uses. The launcher need not allocate a tensor for one."""
    tests = block.results[:flagged]
    tests += (step.args[1] for step in block.steps if step.op is primitives.while_loop)
    tests += (step.args[0] for step in block.steps if step.op is primitives.cond)
    return {x for x in tests if uses[x] == 1 and x.spec == FLAG}


def _without_last_copies(block: Block) -> Block:
    """What a loop or branch returns is new already. Copying it would take a piece of its own."""
    tail = list(itertools.takewhile(lambda step: not runs_in_python(step), reversed(block.steps)))
    steps = block.steps[: len(block.steps) - len(tail)]
    if not steps or not steps[-1].blocks or any(step.op not in _COPIES for step in tail):
        return block
    origins = {x: x for x in values_in(steps[-1].result)}
    for step in reversed(tail):
        source = step.args[0]  # Comparing symbolic sizes themselves would add guards.
        if source in origins and repr(source.spec) == repr(step.result.spec):
            origins[step.result] = origins[source]
    results = [origins[x] for x in block.results if x in origins]
    is_same = len(set(results)) == len(block.results)
    return replace(block, steps=steps, results=results) if is_same else block


class LocalInductor(Inductor):
    """Compiles a graph for this process."""

    def __init__(self, graph: Graph, compile_export: Callable[[Export], Program]) -> None:
        super().__init__(graph)
        self.compile_export = compile_export

    def compile(self) -> Program:
        if self.tracked or shortcuts.is_on("launcher"):
            return join(self.pieces())
        return self.compile_export(Export(self.graph.block, self.tracked))

    def _compile(
        self, piece: Block, carried: launcher.Carried | None, *, flagged: bool
    ) -> Operator:
        compiled = self.compile_export(Export(piece, self.tracked))

        def launched() -> Program | None:
            source, scope = compat.generated_module(compiled)
            try:
                wrapper = Wrapper(source, scope, self._size_positions(piece), flagged)
            except NotStraight:
                return None
            counts = len(wrapper.params), len(wrapper.results)
            fits = counts == (len(piece.params), len(piece.results))
            return launcher.launch(wrapper, carried) if fits else None

        program = shortcuts.attempt("launcher", launched) if self._suits_launcher(piece) else None
        return program or (compiled if carried is None else looping(compiled, len(carried)))
