"""Hoists nodes into the prologue, where a size depends on their data.

For ``f(x[x > 0])`` the prologue compares and finds the true positions, and the graph gets those::

    n2 = hoisted(x)
    n3 = n2[2].shape[0]
"""

from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass, field, replace

from xpcompile._core.ir import expressions as ex
from xpcompile._core.ir import primitives
from xpcompile._core.ir.blocks import Block, Node, Value, free_values, pruned, values_in, written_in
from xpcompile._core.ir.expressions import Expression
from xpcompile._core.ir.numbers import NumberPrologue
from xpcompile._core.trace.tracer import Tracer
from xpcompile._core.util.aliases import Function
from xpcompile._ext.dynamic.inputs import PrologueInputs


@dataclass(frozen=True)
class _Hoisted:
    """The function for some hoisted nodes. Two traces are compared without looking into it."""

    #: Its place in the prologue, which tells it from the others there.
    line: int
    run: Function = field(compare=False)

    def __call__(self, *args: object) -> object:
        return self.run(*args)


class HoistedNodes:
    """The nodes of one trace that the prologue runs before the graph starts."""

    def __init__(self, tracer: Tracer, prologue: NumberPrologue, inputs: PrologueInputs) -> None:
        self._tracer, self._prologue, self._inputs = tracer, prologue, inputs
        #: The prologue's expression for each value that it has computed.
        self._known: dict[Value, Expression] = {}

    @property
    def are_used(self) -> bool:
        return bool(self._known)

    def run(self, last: Node) -> list[Expression] | None:
        """Have the prologue run a node that the graph does not have, and all that leads to it.

        Returns the expressions for its results, or ``None`` if that cannot be done.
        """
        root = self._tracer.root
        written = written_in(root)
        known = {x: found for x, found in self._known.items() if x not in written and not x.view}
        todo = [x for x in root.nodes if not gives_only(x, known)]
        block = pruned(Block([], [*todo, last], list(values_in(last.result))))
        inputs = free_values(block)
        for node in block.nodes:
            if node.blocks or node.effect or any(x.base in inputs for x in node.writes):
                return None
        operands = [known.get(x) or self._inputs.input(x) for x in inputs]
        if not any(name for x in operands for name in x.variables()):
            return None
        results = list(dict.fromkeys(values_in([x.result for x in block.nodes])))
        run, variables = self._function(Block(inputs, block.nodes, results))
        call = ex.call(
            _Hoisted(len(self._prologue.lines), run),
            *map(self._inputs.variable, variables),
            *operands,
        )
        name = self._prologue.define(call, [x.spec for x in results])
        self._known |= {x: ex.item(ex.Variable(name), i) for i, x in enumerate(results)}
        return [self._known[x] for x in block.results]

    def _function(self, block: Block) -> tuple[Function, list[str]]:
        """Return a function for a block, and the variables that its host calls need.

        The function takes those variables, and then the block's parameters.
        """
        calls, nodes = self._tracer.run.notes.host_calls, []
        variables: dict[str, Value] = defaultdict(Value)
        for node in block.nodes:
            if node.op is primitives.host_call:
                call, inputs = calls[node.args[0]], node.args[1]
                named = {name: variables[name] for name in call.template.variables}
                nodes.append(replace(node, op=call.perform, args=(inputs, named)))
            else:
                nodes.append(node)
        run = self._to_function(Block([*variables.values(), *block.params], nodes, block.results))
        return run, list(variables)

    def _to_function(self, block: Block) -> Function:
        """Return a function that runs a block on real arrays."""
        raise NotImplementedError

    def hand_over(self) -> None:
        """Make inputs of the graph from whatever else the prologue has computed, if that pays."""


def gives_only(node: Node, values: Container[Value]) -> bool:
    """Return whether a node does nothing but compute some of these values."""
    results = list(values_in(node.result))
    return bool(results) and not node.writes and all(x in values for x in results)
