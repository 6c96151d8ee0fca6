"""The steps that the script runs before a graph starts, since a size depends on their data.

For ``f(x[x > 0])`` the script compares and finds the true positions, and the graph gets those::

    n2 = prelude(x)
    n3 = n2[2].shape[0]

What the script has computed anyway is an input of the graph too, so that no step runs twice.
"""

from collections import defaultdict
from collections.abc import Container, Iterator
from dataclasses import replace

from torch import Tensor

from xpcompile._core.ir import primitives
from xpcompile._core.ir.blocks import Block, Node, Spec, Value, free_values, like, pruned, values_in
from xpcompile._core.ir.operators import is_inexact
from xpcompile._core.ir.printer import to_function
from xpcompile._core.ir.prologue import NumberPrologue
from xpcompile._core.passes.repeats import written_in
from xpcompile._core.trace.notebook import Notebook
from xpcompile._core.util.aliases import Function
from xpcompile._core.util.containers import transform
from xpcompile._ext.dynamic.tensors import ops
from xpcompile._ext.dynamic.tensors.inputs import PrologueInputs


class HoistedNodes:
    def __init__(self, tracer: Notebook, prologue: NumberPrologue, feeds: PrologueInputs) -> None:
        self._tracer, self._prologue, self._feeds = tracer, prologue, feeds
        #: How the script spells each value that it has computed.
        self._texts: dict[Value, str] = {}

    @property
    def are_used(self) -> bool:
        return bool(self._texts)

    def run(self, last: Node) -> list[str] | None:
        """Have the script run a step that the graph does not have, and all that leads to it.

        Returns the texts of its results, or ``None`` if that cannot be done.
        """
        root, feeds = self._tracer.root, self._feeds
        written = written_in(root)
        known = {x: text for x, text in self._texts.items() if x not in written and not x.view}
        todo = [x for x in root.nodes if not _gives_only(x, known)]
        block = pruned(Block([], [*todo, last], list(values_in(last.result))))
        inputs = free_values(block)
        for node in block.nodes:
            if node.blocks or node.effect or any(x.base in inputs for x in node.writes):
                return None
        operands = [known.get(x) or feeds.emit_input(x) for x in inputs]
        if not any(map(self._prologue.varies, operands)):
            return None
        results = list(dict.fromkeys(values_in([x.result for x in block.nodes])))
        run, variables = self._function(Block(inputs, block.nodes, results))
        operands[:0] = map(feeds.emit_variable, variables)
        text = f"{self._prologue.emit(run)}({', '.join(operands)})"
        name = self._prologue.define(text, [x.spec for x in results])
        self._texts |= {x: f"{name}[{i}]" for i, x in enumerate(results)}
        return [self._texts[x] for x in block.results]

    def _function(self, block: Block) -> tuple[Function, list[str]]:
        """It takes some variables that its host calls need, and then the block's parameters."""
        calls, steps_to_run = self._tracer.notes.host_calls, []
        variables: dict[str, Value] = defaultdict(Value)
        for node in block.nodes:
            if node.op is primitives.host_call:
                call, inputs = calls[node.args[0]], node.args[1]
                named = {name: variables[name] for name in call.template.variables}
                steps_to_run.append(replace(node, op=call.perform, args=(inputs, named)))
            else:
                steps_to_run.append(ops.direct(node))
        run = to_function(Block([*variables.values(), *block.params], steps_to_run, block.results))
        run.__name__ = "prelude"
        return run, list(variables)

    def hand_over(self) -> None:
        """Have the graph take what the script has computed.

        The steps for that stay, since they say how its sizes follow from others. Nothing reads the
        data of their results, so they are pruned after the trace.
        """
        root = self._tracer.root
        written = written_in(root) if self._texts else ()
        fit = {x for x in self._texts if x not in written and self._may_be_input(x)}
        root.nodes = [
            new
            for node in root.nodes
            for new in (self._taking_inputs(node) if _gives_only(node, fit) else [node])
        ]

    def _taking_inputs(self, node: Node) -> Iterator[Node]:
        unread = {x: Value(x.spec) for x in values_in(node.result)}
        if node.op is primitives.host_call:
            node = replace(node, op=primitives.blanks, args=node.args[2:])
        yield replace(node, result=transform(unread.get, node.result))
        for value, sized in unread.items():
            yield Node(ops.shaped_like, (self._input(value), sized), {}, value)

    def _may_be_input(self, value: Value) -> bool:
        spec = value.spec
        if not isinstance(spec, Spec) or value.base is not value or spec.conjugated:
            return False
        is_differentiable = self._tracer.needs_grad and is_inexact(spec.dtype)
        return not is_differentiable and _sample(spec).stride() == spec.strides

    def _input(self, value: Value) -> Value:
        text, shape = self._texts[value], value.spec.shape
        sizes = [f"{text}.shape[{axis}]" if size > 1 else size for axis, size in enumerate(shape)]
        tests = [f"{text}.shape[{axis}] == {size}" for axis, size in enumerate(shape) if size < 2]
        self._prologue.add(" and ".join([f"{text}.is_contiguous()", *tests]))
        return self._feeds.computed(text, _sample(value.spec), sizes)


def _gives_only(node: Node, values: Container[Value]) -> bool:
    results = list(values_in(node.result))
    return bool(results) and not node.writes and all(x in values for x in results)


def _sample(spec: Spec) -> Tensor:
    return primitives.blanks([like(spec)])[0]
