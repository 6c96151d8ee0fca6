"""The default backend: Inductor, with two ways to run loops.

Inductor's own loops allocate in every iteration, and its gradients through them can be wrong. So
with the launcher, or where gradients are needed, it compiles only the straight stretches of a
graph, called pieces. Joined in Python, a loop reuses its buffers, and autograd sees exactly the
iterations that ran.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Container
from dataclasses import replace

from xpcompile._core.backend import batching, rows
from xpcompile._core.backend.fx import Export, runs_in_python
from xpcompile._core.ir import primitives, torch_ops
from xpcompile._core.ir.blocks import Block, Graph, Node, Value, captures, uses_in, values_in
from xpcompile._core.ir.dataflow import gradient_sources
from xpcompile._core.ir.operators import aten
from xpcompile._core.ir.prologue import Program
from xpcompile._core.ir.specs import FLAG, Spec
from xpcompile._core.passes.memory import on_copies
from xpcompile._core.runtime import accelerators, cuda_graphs, launcher, shortcuts
from xpcompile._core.runtime.kernels import join, without_launcher
from xpcompile._core.runtime.launcher import Carried
from xpcompile._core.runtime.wrapper import NotStraight, Wrapper
from xpcompile._core.util import compat
from xpcompile._core.util.compat import Operator

_COPIES = aten.clone.default, aten.expand.default


class Inductor:
    """Splits a graph into pieces without control flow. A subclass compiles each piece."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.tracked = set(gradient_sources(graph))
        self.sizes = graph.block.sizes

    def pieces(self) -> Block:
        """Return the graph's block with only control flow, host calls and compiled code in it."""
        block = self.graph.block
        if any(map(_is_between_pieces, block.nodes)):
            return self._split(block, flagged=self.graph.flagged)
        whole = self._compile(block, None, flagged=self.graph.flagged)
        return replace(block, nodes=[Node(whole, tuple(block.params), {}, block.results)])

    def _split(self, block: Block, *, flagged: bool = False) -> Block:
        """Return the block with each straight stretch replaced by a call of its compiled code.

        If it is `flagged`, nothing is needed of its first result but whether that is true.
        """
        block = _without_last_copies(block)
        uses = uses_in(block)
        tests = _only_tested(block, uses, flagged=flagged)
        stretches = [list(nodes) for _, nodes in itertools.groupby(block.nodes, _is_between_pieces)]
        nodes: list[Node] = []
        for i, stretch in enumerate(stretches):
            if _is_between_pieces(stretch[0]):
                nodes += (self._control(node, uses) for node in stretch)
                continue
            later = Block([], [*itertools.chain(*stretches[i + 1 :])], block.results)
            # A value that the stretch changes in place comes out anew, under its old name.
            made = {value for node in stretch for value in values_in(node.result)}
            made |= {value.base for node in stretch for value in node.writes}
            piece = Block([], stretch, [x for x in captures([later], ()) if x in made])
            if piece.results or any(node.effect for node in stretch):
                inputs = piece.params = captures([piece], self.sizes)
                test = next((x for x in piece.results if x in tests), None)
                piece.results.sort(key=lambda x: x is not test)
                piece, copies = on_copies(piece)
                self.tracked |= {piece.params[i] for i, x in copies.items() if x in self.tracked}
                program = self._compile(piece, None, flagged=test is not None)
                nodes.append(Node(program, tuple(inputs), {}, piece.results))
        return replace(block, nodes=nodes)

    def _control(self, node: Node, used: Container[Value]) -> Node:
        """Compile the blocks of a node. A while loop with a straight body becomes one call."""
        is_loop, predicated = node.op is primitives.while_loop, None
        if is_loop and not self.tracked and not any(x.blocks for x in node.args[0].nodes):
            node = rows.in_place(node)
            if node.op is primitives.while_loop:
                predicated = batching.predicated_body(node)
        if not is_loop or any(map(runs_in_python, node.args[0].nodes)):
            return node.map_blocks(lambda block: self._split(block, flagged=is_loop))
        body, go, carry = node.args
        body = predicated or body
        captured = captures([body], self.sizes)
        piece = replace(body, params=[*body.params, *captured])
        carried = [x in used for x in node.result]
        loop = self._compile(piece, carried, flagged=True, predicated=predicated is not None)
        return Node(loop, (go, *carry, *captured), {}, node.result)

    def _compile(
        self, piece: Block, carried: Carried | None, *, flagged: bool, predicated: bool = False
    ) -> Operator:
        """Return what runs a piece, or a loop around it. `kernels.Piece` explains the arguments."""
        raise NotImplementedError

    def _size_positions(self, piece: Block) -> list[int]:
        return [i for i, param in enumerate(piece.params) if param in self.sizes]

    def _is_on_cpu(self, piece: Block) -> bool:
        specs = [x.spec for x in (*piece.params, *piece.results) if isinstance(x.spec, Spec)]
        return all(spec.device.type == "cpu" for spec in specs)

    def _suits_launcher(self, piece: Block) -> bool:
        return self._is_on_cpu(piece) and self._has_plain_wrapper(piece)

    def _suits_replay(self, piece: Block) -> bool:
        return not self._is_on_cpu(piece) and self._has_plain_wrapper(piece)

    def _has_plain_wrapper(self, piece: Block) -> bool:
        """Return whether a Python function launches the kernels, with no autograd around it."""
        return self.tracked.isdisjoint(piece.params) and not compat.inductor_config.cpp_wrapper


def _is_between_pieces(node: Node) -> bool:
    """A CUDA graph could not hold a piece that waits for the device, as ``fetch`` does."""
    return runs_in_python(node) or node.op is torch_ops.fetch


def _only_tested(block: Block, uses: Counter[Value], *, flagged: bool) -> set[Value]:
    """Return the conditions that nothing else uses. The launcher allocates no tensor for those."""
    tests = block.results[:flagged]
    tests += (node.args[1] for node in block.nodes if node.op is primitives.while_loop)
    tests += (node.args[0] for node in block.nodes if node.op is primitives.cond)
    return {x for x in tests if uses[x] == 1 and x.spec == FLAG and not batching.is_read_slow(x)}


def _without_last_copies(block: Block) -> Block:
    """Drop the copies at the end of a block, if they follow a loop or branch.

    What that returns is new already, and copying it would take a piece of its own.
    """
    tail = list(itertools.takewhile(lambda node: not runs_in_python(node), reversed(block.nodes)))
    nodes = block.nodes[: len(block.nodes) - len(tail)]
    if not nodes or not nodes[-1].blocks or any(node.op not in _COPIES for node in tail):
        return block
    origins = {x: x for x in values_in(nodes[-1].result)}
    for node in reversed(tail):
        source = node.args[0]
        if source in origins and source.has_spec_of(node.result):
            origins[node.result] = origins[source]
    results = [origins[x] for x in block.results if x in origins]
    is_same = len(set(results)) == len(block.results)
    return replace(block, nodes=nodes, results=results) if is_same else block


class LocalInductor(Inductor):
    """Compiles a graph for this process."""

    def __init__(self, graph: Graph, compile_export: Callable[[Export], Program]) -> None:
        super().__init__(graph)
        self.compile_export = compile_export

    def compile(self) -> Program:
        if self.tracked or shortcuts.is_on("launcher") or accelerators.used_by(self.graph.block):
            return join(self.pieces())
        return self.compile_export(Export(self.graph.block, self.tracked))

    def _compile(
        self, piece: Block, carried: Carried | None, *, flagged: bool, predicated: bool = False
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

        is_quick = self._suits_launcher(piece) and not predicated
        if is_quick and (program := shortcuts.attempt("launcher", launched)):
            return program
        launches = 0
        if self._suits_replay(piece):
            launches = cuda_graphs.count_launches(lambda: compat.generated_module(compiled)[0])
        return without_launcher(compiled, carried, launches, predicated=predicated)
