"""Adds the loops and branches of rewritten code to the graph of a `Tracer`.

As in `TracingEngine`, a block is traced by a speculative run. The outermost loop or branch then
runs plain, so that the retrace ends with a result to compare.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from xpcompile._core.function.numbers import is_number
from xpcompile._core.ir import primitives
from xpcompile._core.ir.blocks import Block, Node, Value
from xpcompile._core.ir.builder import too_large
from xpcompile._core.trace.engine import TracingEngine
from xpcompile._core.util.aliases import Args, Array, Function
from xpcompile._core.util.errors import Failure, Hint
from xpcompile._core.util.hooks import unwatched
from xpcompile._ext.dynamic import nodes
from xpcompile._ext.dynamic.proxies import symbol_of, value_of
from xpcompile._ext.dynamic.sizes import GraphSymbolicTracer
from xpcompile._ext.loops import aliases
from xpcompile._ext.loops.hazards import Hazards, is_harmless, select
from xpcompile._ext.loops.stage import (
    Bail,
    Leaf,
    RunPlain,
    Stage,
    Traced,
    Truth,
)
from xpcompile._ext.loops.writes import functionalize, written_outside

T = TypeVar("T")
#: The seconds that the `Meter` is charged for a statement that runs plain.
_PRICE_OF_STATEMENT = 2e-4
#: Where validation will compare the graph with a plain call, at most this many statements run
#: plain.
_MAX_STATEMENTS = 1000
#: The whole graph is searched for aliases before each outermost loop or branch that writes.
_MAX_WRITING = 40


class _TooLong(BaseException):
    pass  # Cuts short the plain run of a long loop.


class GraphStage(Stage):
    """The stage for tensors and NumPy's arrays. If it `may_cut`, long loops are cut short."""

    symbolic: GraphSymbolicTracer

    def __init__(
        self,
        engine: TracingEngine,
        symbolic: GraphSymbolicTracer,
        *,
        may_cut: bool,
    ) -> None:
        super().__init__(symbolic, symbolic.substitution, engine.monitor)
        self._engine, self._tracer = engine, engine.tracer
        self.hazards, self._may_cut, self._statements = Hazards(engine.tracer), may_cut, 0
        #: How many values Python had read from the data when a loop was first cut short.
        self._reads: int | None = None
        self._merges: set[Node] = set()
        #: The values that hold numbers.
        self._numbers: set[Value] = set()
        self._names: dict[Value, str] = {}
        #: For each open block: the functions that undo its changes to the arrays around it.
        self._undo: list[list[Callable[[], object]]] = []
        #: How many outermost loops and branches have changed something in place.
        self._writing = 0

    def note_statement(self) -> None:
        if self.is_plain:
            self.run.attempt(self.run.state.meter.charge, _PRICE_OF_STATEMENT)
            self._statements += 1
            if self._statements > _MAX_STATEMENTS and self._may_cut:
                raise _TooLong

    # Arrays and numbers

    def truth(self, array: Array) -> Truth:
        with self.run.pause():
            value = bool(array)
            if self._tracer.is_constant(array):
                return value
            holder = self.run.attempt(self._tracer.compute, nodes.read_truth, array)
        return self.symbolic.from_data(value, holder)

    def expect(self, ok: Truth) -> None:
        if self.run.has_data and not value_of(ok):
            raise Bail
        self._engine.expect(self._value(ok))

    def blank(self, like: Array, neighbours: Sequence[object]) -> Array:
        """Take the sizes from one of the `neighbours` if there is any: they may be dynamic."""
        tracer, kind = self._tracer, self.type_of(like)
        model = next((x for x in neighbours if self.type_of(x) == kind), None)
        with self.run.pause():
            if model is not None and like.ndim:
                value = tracer.compute(primitives.zeros_like, model)
            else:
                value = self._zeros(like)
            zeros = primitives.zeros_like(like)
            is_scalar = isinstance(like, np.generic)  # NumPy's function gives an array for that.
            return self._bound(tracer.copy(zeros[()] if is_scalar else zeros), value)

    def _zeros(self, like: Array) -> Value:
        """Add a node for zeros with the dtype of `like`, and the shape that it has in this call."""
        raise NotImplementedError

    def _number(self, number: bool | float) -> Value:
        """Add a node for a number, as a 0-d boolean or float64 on the CPU."""
        raise NotImplementedError

    def _saved(self, array: Array) -> Callable[[], object]:
        """Return a function that restores the present data of an array."""
        raise NotImplementedError

    def _bound(self, array: Array, value: Value) -> Array:
        self._tracer.values[array], value.spec = value, self._tracer.spec_of(array)
        return array

    def on_write(self, array: Array, value: Value) -> None:
        """Prepare for a change in place. One to an array around the block is undone after that."""
        tracer = self._tracer
        self.hazards.on_write(value)
        if self._undo and tracer.homes[value.base] is not tracer.open[-1]:
            with self.run.pause():
                self._undo[-1].append(self._saved(array))

    def name(self, array: Array, name: str) -> None:
        if (value := self._tracer.values.get(array)) is not None:
            self._names.setdefault(value.base, name)

    def _value(self, leaf: Leaf) -> Any:
        tracer, number = self._tracer, symbol_of(leaf)
        if not is_number(leaf):
            with self.run.pause():
                return self.run.attempt(tracer.value_of, leaf)
        if number is not None and number.symbolic is self.symbolic:
            return self.symbolic.value_in_graph(number)
        is_boolean = isinstance(leaf, (bool, np.bool_))
        return self._number((bool if is_boolean else float)(value_of(leaf)))

    def _leaf(self, sample: Leaf, value: Value) -> Leaf:
        """Return a new leaf for `value`, with the data of `sample`."""
        if is_number(sample):
            self._numbers.add(value)
            return self.symbolic.from_data(value_of(sample), value)
        return self._array(sample, value)

    def _array(self, sample: Array, value: Value) -> Array:
        with self.run.pause():
            self.run.attempt(self._tracer.cost.admit, "a copy", math.prod(sample.shape))
            return self._bound(self._tracer.copy(sample), value)

    # Blocks

    def trace(
        self,
        fn: Callable[[list[Leaf]], tuple[T, list[Leaf]]],
        params: Sequence[Leaf],
        is_taken: bool,
    ) -> tuple[Block, T]:
        tracer, block = self._tracer, Block()
        size, lost = tracer.size, tracer.lost_constants.copy()
        tracer.writing_outside.add(block)
        self._undo.append([])
        self.run.speculations.append(self.run.state)
        self.run.looping += 1
        try:
            is_taken = is_taken and self._reads is None
            with tracer.cost.branch(is_taken), tracer.inside(block):
                block.params = [tracer.new_value(None) for _ in params]
                result, _ = fn(list(map(self._leaf, params, block.params)))
        finally:
            self.run.speculations.pop()
            self.run.looping -= 1
            with self.run.pause():
                for undo in reversed(self._undo.pop()):
                    undo()
        tracer.size = size  # It counts once it is used.
        # An array may have been read as a constant before the block changed it.
        if any(tracer.lost_constants[outer] > lost[outer] for outer in tracer.open):
            return self.trace(fn, params, is_taken)
        return block, result

    @unwatched
    def _closed(self, traced: Traced) -> Block:
        """Give a block its results, and count its nodes towards the size of the graph."""
        block: Block = traced.block
        with self._tracer.inside(block):
            block.results = list(map(self._value, traced.results))
        self._tracer.size += sum(1 for _ in block.all_nodes())
        return block

    def choose(
        self, test: Truth, sides: tuple[Traced, Traced], run_plain: RunPlain, *, is_lopsided: bool
    ) -> list[Leaf]:
        tracer, pred = self._tracer, self._value(test)
        samples = list(sides[not value_of(test)].results)
        if all(self._may_always_run(side, is_lopsided) for side in sides):
            these, those = (self._spliced(self._closed(side)) for side in sides)
            made = [tracer.append(select, (pred, *pair)) for pair in zip(these, those, strict=True)]
            self._merges.update(made)
            for node in made:
                node.result = tracer.new_value(None)
            return [self._leaf(x, node.result) for x, node in zip(samples, made, strict=True)]
        # A branch with nothing but a check in it has to return something.
        blocks = [self._closed(x._replace(results=x.results or [False])) for x in sides]
        for side in (x for x in sides if x.is_exit):
            side.block.nodes.append(Node(primitives.mark_exit, ()))
        results = self._add(primitives.cond, (pred, *blocks), samples or [False], run_plain)
        return results[: len(samples)]

    @unwatched
    def _may_always_run(self, side: Traced, may_be_large: bool) -> bool:
        """Return whether running a block in vain is harmless, and cheaper than a test."""
        block = side.block
        if block in self.hazards.delicate or (block in self.hazards.large and not may_be_large):
            return False
        return all(is_harmless(x) or self._is_operation(x) for x in block.nodes)

    def _is_operation(self, node: Node) -> bool:
        """Return whether a node is an operation of the array library, which `hazards` has seen."""
        raise NotImplementedError

    @unwatched
    def _spliced(self, block: Block) -> list[Value]:
        """Move the nodes of a block into the current one, and return its results."""
        tracer, outer = self._tracer, self._tracer.open[-1]
        outer.nodes += block.nodes
        tracer.homes |= {x: outer for x, home in tracer.homes.items() if home is block}
        if block in self.hazards.large:
            self.hazards.large.add(outer)
        return block.results

    def repeat(
        self, step: Traced, go: Truth, carry: Sequence[Leaf], run_plain: RunPlain
    ) -> list[Leaf]:
        tracer, body = self._tracer, self._closed(step)
        body.params += [tracer.new_value(None, body) for _ in carry[len(body.params) :]]
        args = body, self._value(go), list(map(self._value, carry))
        return self._add(primitives.while_loop, args, step.results[1:], run_plain)

    def _add(
        self, op: Function, args: Args, samples: Sequence[Leaf], run_plain: RunPlain
    ) -> list[Leaf]:
        """Append a loop or branch. If it is the outermost, run it plain for its results' data."""
        tracer = self._tracer
        node = tracer.append(op, args)
        node.result = [tracer.new_value(None) for _ in samples]
        node.writes = written_outside(node)
        self._merges.add(node)
        if self.run.has_data:
            if any(x.writes for block in node.blocks for x in block.all_nodes()):
                self._writing += 1
                if self._writing > _MAX_WRITING:
                    cause = (
                        f"it has more than {_MAX_WRITING} loops and branches that write in place"
                    )
                    raise Failure(cause, too_large().advice, hint=Hint.CONTROL_FLOW)
                self._require_no_conflict(())  # Before the plain run can change an argument.
            try:
                real = dict(enumerate(self._engine.run_plain(run_plain)))
            except _TooLong:
                real, self.run.notes.is_cut_short = {}, True
            samples = [x if real.get(i) is None else real[i] for i, x in enumerate(samples)]
        if self.run.notes.is_cut_short and op is primitives.while_loop and self._reads is None:
            self._reads = len(self.run.notes.path)
        return list(map(self._leaf, samples, node.result))

    def finish(self) -> None:
        """Complete a graph that has its results. Raises a `Failure` for aliases or late reads."""
        tracer = self._tracer
        self._require_no_conflict(tracer.root.results)
        if self._reads is not None and len(self.run.notes.path) > self._reads:
            raise Failure("Python reads from the data after a long loop")
        for copy in aliases.copied_inputs(tracer.root, self._merges, self._numbers):
            if copy.given is None:
                raise Failure("it may return a view of an argument", "Return a copy.")
            self.run.notes.may_return_input = True
            tracer.append(aliases.expect_different, tuple(copy))
        functionalize(tracer.root)

    @unwatched
    def _require_no_conflict(self, results: Iterable[Value]) -> None:
        tracer = self._tracer
        try:
            if self.hazards.written:
                aliases.require_no_conflict(tracer.root, self._merges, results)
        except aliases.Conflict as conflict:
            name, other = (self._names.get(x) for x in (conflict.changed, conflict.other))
            if conflict.other in tracer.root.params:
                cause = f"it changes {name or 'an array'} in place, and that may be an argument"
            else:
                also = other if other and other != name else "another name"
                cause = (
                    f"it changes {name or 'an array'} in place, and {also} may be the same array"
                )
            remedy = "Start from a copy, or write `x = x + y` for `x += y`."
            raise Failure(cause, remedy, self.hazards.written.get(conflict.changed, ())) from None
