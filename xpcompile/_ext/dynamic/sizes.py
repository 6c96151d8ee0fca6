"""Traces the sizes of a call's arrays, and the numbers that Python reads from them."""

import math
import operator
from types import FrameType
from typing import Any

import numpy as np

from xpcompile._core.dispatch.config import Config
from xpcompile._core.function.numbers import numbers_among, unpacked
from xpcompile._core.ir import expressions as ex
from xpcompile._core.ir import primitives
from xpcompile._core.ir.blocks import Node, Value
from xpcompile._core.ir.expressions import Expression
from xpcompile._core.ir.numbers import DATA, LARGE, UNKNOWN, Position
from xpcompile._core.state.facts import Fact
from xpcompile._core.state.objects import Tree
from xpcompile._core.state.templates import Invocation
from xpcompile._core.trace.trace import DynamicInputs, Extent
from xpcompile._core.trace.tracer import Tracer
from xpcompile._core.util import bytecode, containers
from xpcompile._core.util.aliases import Args, Array, Function, Kwargs
from xpcompile._core.util.ownership import is_trusted
from xpcompile._ext.dynamic import nodes
from xpcompile._ext.dynamic.arithmetic import MAX_INTEGER
from xpcompile._ext.dynamic.hoisting import HoistedNodes
from xpcompile._ext.dynamic.inputs import PrologueInputs
from xpcompile._ext.dynamic.proxies import SymbolicNumber, symbol_of, value_of
from xpcompile._ext.dynamic.substitution import Substitution
from xpcompile._ext.dynamic.symbolic import SymbolicTracer, expression_of

_CONVERSIONS = (int, np.int64, operator.index, operator.pos, np.int64.item)


class GraphSymbolicTracer(SymbolicTracer):
    """Traces the sizes and numbers that `config` makes dynamic. The tracer is attached later.

    A subclass knows the arrays of one library.
    """

    #: The class of a shape.
    _shape: type[tuple[Any, ...]] = tuple

    tracer: Tracer
    inputs: PrologueInputs
    hoisted: HoistedNodes

    def __init__(self, config: Config) -> None:
        super().__init__()
        self._config, self.dynamic_reads = config, bool(config.reads or config.loops)
        #: The numbers that are dynamic though they have not yet varied. As a size, one is static.
        self._other_numbers: frozenset[Position] = frozenset()
        self.substitution = Substitution(self)
        #: What the shape of any array made from now on may depend on.
        self.size_origins: frozenset[Position] = frozenset()
        #: The sizes and strides of each input by its id, and those ids by the inputs' variables.
        self._extents: dict[int, tuple[list[Any], list[Any]]] = {}
        self._by_variable: dict[str, int] = {}
        #: The position of each dynamic size, by the id of its argument and by its axis.
        self._dynamic_axes: dict[int, dict[int, Position]] = {}
        self._shapes: dict[Value, tuple[Any, ...]] = {}
        self._sets: dict[FrameType, list[tuple[Any, ...]]] = {}
        self._sizes_from_data: dict[Value, object] = {}

    @property
    def active(self) -> bool:
        return super().active and self.tracer.run.active

    # The arguments

    def substituted(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        """Return the arguments with proxies for their dynamic numbers."""
        config, tree = self._config, Tree(unpacked([*args, *kwargs.values()]))
        self._leaves = tree.leaves
        if config.loops and config.all_numbers:
            self._other_numbers = numbers_among(tree.leaves) - config.varying - config.static
        return self.with_proxies(tree, (args, kwargs), config.dynamic | self._other_numbers)

    def attach(self, tracer: Tracer) -> None:
        """Start, now that the guards have names for the arguments."""
        self.tracer, self.entry = tracer, tracer.run.entry
        self.find_parameters(tracer.run.state)

        for i, axis in sorted(x for x in self._config.dynamic if x[1] is not None):
            assert isinstance(i, int) and axis is not None
            self._dynamic_axes.setdefault(id(self._leaves[i]), {})[axis] = i, axis
            self.size_origins |= {(i, axis)}

    def add_input(self, array: Array, argument: object) -> None:
        """Make proxies for the dynamic sizes of an input that is `argument`, or a column of it.

        Its strides have to be dense in the same order as in this call, or else the very same.
        """
        with self.tracer.run.pause():
            spec = self.tracer.spec_of(array)
        axes = {
            i: x for i, x in self._dynamic_axes.get(id(argument), {}).items() if i < len(spec.shape)
        }
        if not axes:
            return
        fact = self.tracer.fact_of(array)
        assert fact is not None
        shape = self.inputs.parameter(f"{fact.name}_shape", ex.attribute(fact.variable, "shape"))
        real, sizes, strides = spec.shape, list[Any](spec.shape), list[Any](spec.strides)
        for axis, position in axes.items():
            made = primitives.length, array, axis
            size = ex.item(shape, axis)
            sizes[axis] = self.define(size, sizes[axis], frozenset([position]), *made)
            self.require("{} > 1", sizes[axis])
        bool(math.prod(sizes) < LARGE)  # A guard, so that small and large inputs share no graph.
        dense: Any = 1
        for axis in sorted(range(len(real)), key=lambda i: (strides[i], real[i] > 1)):
            if strides[axis] == value_of(dense):
                strides[axis], dense = dense, dense * (sizes[axis] if real[axis] else 1)
            if symbol_of(strides[axis]) and all(real):  # Without elements, any will do.
                source, unit = self._strides(fact.variable, spec)
                actual = self.inputs.parameter(f"{fact.name}_stride", source)
                self.require("{} == {}", ex.item(actual, axis), strides[axis] * unit)
        self._extents[id(array)], self._by_variable[fact.name] = (sizes, strides), id(array)

    def _strides(self, array: Expression, spec: Any) -> tuple[Expression, int]:
        """Return the expression for the strides of an input, and the stride of one element."""
        raise NotImplementedError

    def dynamic_axes(self, fact: Fact) -> tuple[list[bool], list[bool]]:
        """Return which sizes and which strides of an input are dynamic."""
        sizes, strides = self._extents.get(self._by_variable.get(fact.name, 0), ((), ()))
        return [self.owns(x) for x in sizes], [self.owns(x) for x in strides]

    def specialize_all(self) -> None:
        self.specialized([sizes for sizes, _ in self._extents.values()])
        super().specialize_all()

    def specialize_now(self, value: object) -> Any:
        """Return `specialized`, even while the tracer is paused for its own work."""
        with self.tracer.run.resumed():
            return self.specialized(value)

    # Sizes

    def shape_of(self, array: Array) -> tuple[Any, ...]:
        """Return the shape of an array, with a proxy for each size that may be dynamic."""
        tracer = self.tracer
        if id(array) in self._extents:
            return self._shape(self._extents[id(array)][0])
        with tracer.run.pause():
            real: tuple[Any, ...] = array.shape
            if not real or tracer.fact_of(array) or tracer.is_constant(array):
                return real
            value = tracer.value_of(array)
        if not self.size_origins:
            return real
        if value not in self._shapes:
            sizes = [self._measure(value, axis, size) for axis, size in enumerate(real)]
            self._shapes[value] = self._shape(sizes)
        return self._shapes[value]

    def _measure(self, value: Value, axis: int, size: int) -> Any:
        """Return a proxy for a size that only the compile can tell, and mark it in the graph."""
        number = self.define(UNKNOWN, size, self.size_origins, primitives.length, value, axis)
        with self.tracer.inside(self.tracer.homes[value]):  # The present block may get dropped.
            self.tracer.append(nodes.note_size, (number._xpc.name, value, axis))
        return size if size <= 1 and number == size else number

    def note_set_of_shapes(self, frame: FrameType, shape: tuple[Any, ...]) -> None:
        """Let a library put `shape` in a set of shapes, without specializing it for the hash.

        Which of them are equal is guarded instead. The library must not look anything up in the
        set.
        """
        code = frame.f_code
        owner = frame.f_back if code.co_name == "<setcomp>" and frame.f_back else frame
        is_added = is_trusted(frame) and bytecode.adds_to_set(code, frame.f_lasti)
        if is_added and not bytecode.searches_variable(owner.f_code):
            others = self._sets.setdefault(owner, [])
            for other in others:
                bool(shape == other)
            others.append(shape)
            self.unhashed = [x for x in map(symbol_of, shape) if x and x.symbolic is self]

    def size_in_graph(self, proxy: Any) -> Value | int:
        """Return an integer as an operand of a node, which Dynamo will see as a symbolic size."""
        number, tracer = symbol_of(proxy), self.tracer
        if number is None or number.symbolic is not self or number.origins & self._other_numbers:
            return int(proxy)
        if number.holder is not None:
            if (known := self._size_from_data(number.holder, int(number.value))) is None:
                return int(proxy)
            return self.size_in_graph(known)
        self.size_origins |= number.origins
        fn, *operands = number.made or (None,)
        if fn is primitives.length:
            with tracer.run.pause():
                value = tracer.value_of(operands[0])
            if tracer.homes[value] in tracer.open:
                return tracer.compute(fn, value, operands[1])
        elif all(isinstance(x, (int, np.integer)) for x in operands):
            if fn in _CONVERSIONS:
                return self.size_in_graph(operands[0])
            is_division = fn in (operator.floordiv, operator.mod)
            is_simple = not is_division or (not symbol_of(operands[1]) and operands[1] > 0)
            if (
                fn in primitives.ON_SIZES
                and is_simple
                and (fn is not operator.mul or abs(proxy) < 2**62)
            ):
                return tracer.compute(fn, *map(self.size_in_graph, operands))
        if proxy < -1:
            positive = self.define(
                ex.operation("-{}", expression_of(proxy)), -number.value, number.origins
            )
            return tracer.compute(operator.neg, self._size_input(positive))
        if proxy > 1 and proxy < MAX_INTEGER:
            return self._size_input(proxy)
        return int(number.value if -1 <= number.value <= 1 and proxy == number.value else proxy)

    def _size_input(self, proxy: Any) -> Value:
        """Pass a size as the length of an empty array, so that Dynamo takes it as symbolic."""
        size = self.apply(int, proxy)
        empty, value = self.inputs.empty(size._xpc.name, value_of(size))
        self._extents[id(empty)] = [size, 0], [1, 1]
        return self.tracer.compute(primitives.length, value, 0)

    # Sizes from the data. Each must be known before the graph starts, so the prologue computes it.

    def _in_prologue(self, op: Function, args: Args, result: object) -> list[Expression] | None:
        """Have the prologue run a node, and return its results. Return ``None`` if it cannot."""
        tracer = self.tracer
        if not self.dynamic_reads or tracer.open[-1] is not tracer.root:
            return None
        with tracer.run.pause():
            node = Node(op, containers.transform(tracer.value_of, args), {}, result)
        return self.hoisted.run(node)

    def _size_from_data(self, holder: Value, value: int) -> Any:
        """Return a proxy that the prologue computes, or ``None``. The graph checks its value."""
        if holder not in self._sizes_from_data:
            if (hoisted := self._in_prologue(int, (holder,), Value())) is None:
                return None
            known = self.define(hoisted[0], value, self.size_origins | {DATA})
            self.tracer.append(nodes.same_number, (holder, self.value_in_graph(known._xpc)))
            self._sizes_from_data[holder] = known
        return self._sizes_from_data[holder]

    def hoist(self, call: Invocation, samples: list[Array]) -> list[Value] | None:
        """Have the prologue make a call that returns contiguous arrays like `samples`."""
        with self.tracer.run.pause():
            results = [Value(self.tracer.spec_of(x)) for x in samples]
        if (hoisted := self._in_prologue(*self._as_node(call, results))) is None:
            return None
        self.size_origins |= {DATA}
        inputs = []
        for result, sample, value in zip(hoisted, samples, results, strict=True):
            lengths = (
                self.define(ex.item(ex.attribute(result, "shape"), axis), size, self.size_origins)
                for axis, size in enumerate(value.spec.shape)
            )
            sizes = [n if n > 1 else int(n == 1) for n in lengths]
            inputs.append(self.inputs.computed(result, sample, sizes))
        return inputs

    def _as_node(self, call: Invocation, results: list[Value]) -> tuple[Function, Args, object]:
        """Return the function, the arguments and the result of a node for `hoist`."""
        raise NotImplementedError

    # Numbers in the graph

    def value_in_graph(self, number: SymbolicNumber) -> Value:
        """Return a number as a 0-d float64 array on the CPU."""
        if number.holder is not None:
            holder: Value = number.holder
            return holder
        if isinstance(number.value, (int, np.integer)):
            self.require("abs({}) < {}", ex.Variable(number.name), MAX_INTEGER)
        return self.inputs.number(number.name)

    def in_graph(self, name: str, kind: str, operands: Args) -> Value | None:
        def compute() -> Value:
            values = [self.value_in_graph(x._xpc) if self.owns(x) else float(x) for x in operands]
            return self.tracer.compute(nodes.compute_number, name, kind, *values)

        return self.tracer.run.attempt(compute)

    def decide(self, number: SymbolicNumber) -> None:
        value = number.value.item() if isinstance(number.value, np.generic) else number.value
        self.tracer.run.attempt(self.tracer.reads.decide, number.holder, value)

    # The end

    def finish(self) -> dict[str, Array]:
        """Complete the graph, and return the inputs that the prologue makes, by their variables."""
        marks = (x.args[0] for x in self.tracer.root.all_nodes() if x.op is nodes.note_size)
        self.prologue.drop_guards_on_unknown(but=set(marks))
        self.hoisted.hand_over()
        return self.inputs.finish()

    def dynamic_inputs(self, inputs: list[Array]) -> DynamicInputs:
        """Return what the finished trace needs to know, given the graph's inputs."""
        origins: dict[str, frozenset[Position]] = {}

        def extent(size: Any) -> Extent:
            if (number := symbol_of(size)) is None:
                return size if isinstance(size, Expression) else int(size)
            origins[number.name] = number.origins
            return ex.Variable(number.name)

        known = self._extents | self.inputs.extents
        layouts = [known.get(id(x)) or self.tracer.spec_of(x)[:2] for x in inputs]
        extents = [(tuple(map(extent, a)), tuple(map(extent, b))) for a, b in layouts]
        are_integers = all(type(x.value) is int for x in self.arguments)
        is_discrete = are_integers and not self.hoisted.are_used
        return DynamicInputs(self.prologue, extents, self.inputs.made, origins, is_discrete)
