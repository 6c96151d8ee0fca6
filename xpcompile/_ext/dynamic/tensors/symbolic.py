"""Follows the sizes of a recording's tensors, and the numbers that Python reads from them."""

import math
import operator
from types import FrameType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xpcompile._core.dispatch.variation import DATA, LARGE, Position, numbers_among, with_leaves
from xpcompile._core.ir import expressions as ex
from xpcompile._core.ir import primitives
from xpcompile._core.ir.blocks import Like, Node, Spec, Value
from xpcompile._core.ir.prologue import UNKNOWN
from xpcompile._core.state.templates import Call
from xpcompile._core.trace.terms import Terms
from xpcompile._core.trace.tracer import Tracer
from xpcompile._core.util import bytecode, containers
from xpcompile._core.util.aliases import Args, Function, Kwargs
from xpcompile._core.util.ownership import is_trusted
from xpcompile._ext.dynamic.arithmetic import MAX_INTEGER
from xpcompile._ext.dynamic.proxies import NumberProxy, SymbolicNumber, symbol_of, value_of
from xpcompile._ext.dynamic.substitution import Substitution
from xpcompile._ext.dynamic.symbolic import SymbolicTracer
from xpcompile._ext.dynamic.tensors import ops
from xpcompile._ext.dynamic.tensors.hoisting import HoistedNodes
from xpcompile._ext.dynamic.tensors.inputs import DynamicInputs, PrologueInputs
from xpcompile._ext.dynamic.tensors.integers import IntegerTensors
from xpcompile._ext.dynamic.vectors import is_vector, packed, unpacked

_CONVERSIONS = (int, np.int64, operator.index, operator.pos, np.int64.item)


class _Int(NumberProxy, torch.SymInt):
    """Torch's parser of arguments lets these two classes through to a function mode."""

    def __getattr__(self, name: str) -> object:
        if name != "node":
            raise AttributeError(name)
        return SimpleNamespace(is_nested_int=lambda: False)  # `torch.broadcast_shapes` asks.


class _Float(NumberProxy, torch.SymFloat):
    pass


class TorchSymbolicTracer(SymbolicTracer):
    """Follows what is at `positions` among the arguments. The recorder is attached later.

    One that `all_numbers` follows the other numbers too, but pins those that become a size.
    With `terms`, the function runs in its rewritten form.
    """

    tracer: Tracer
    feeds: PrologueInputs
    hoisted: HoistedNodes
    integers: IntegerTensors

    def __init__(
        self,
        positions: frozenset[Position],
        *,
        dynamic_reads: bool,
        all_numbers: bool = False,
        terms: Terms | None = None,
    ) -> None:
        super().__init__()
        self._all_numbers, self._other_numbers = all_numbers, frozenset[Position]()
        self.positions, self.dynamic_reads, self.terms = positions, dynamic_reads, terms
        self.substitution = Substitution(self)
        #: What the shape of any tensor made from now on may depend on.
        self.size_origins: frozenset[Position] = frozenset()
        #: By the id of an input: its sizes and strides.
        self._extents: dict[int, tuple[list[Any], list[Any]]] = {}
        self._shapes: dict[Value, torch.Size] = {}
        self._sets: dict[FrameType, list[torch.Size]] = {}
        self._sizes_from_data: dict[Value, object] = {}

    @property
    def active(self) -> bool:
        return super().active and self.tracer.active

    def proxy(self, number: SymbolicNumber) -> Any:
        return (_Int if isinstance(number.value, (int, np.integer)) else _Float)(number)

    # The arguments

    def substituted(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        given = [*args, *kwargs.values()]
        values = unpacked(given)
        self._leaves = containers.flatten(values)[0]
        if self._all_numbers:
            self._other_numbers = numbers_among(self._leaves) - self.positions
        numbers = sorted(i for i, axis in self.positions | self._other_numbers if axis is None)
        values = with_leaves(
            values, {i: self.argument(self._leaves[i], (i, None)) for i in numbers}
        )
        values = [
            packed(x, y) if is_vector(x) and x is not y else y
            for x, y in zip(given, values, strict=True)
        ]
        return tuple(values[: len(args)]), dict(zip(kwargs, values[len(args) :], strict=True))

    def attach(self, tracer: Tracer) -> None:
        """Start, now that the guards have names for the arguments."""
        self.tracer, self.entry = tracer, tracer.entry
        given = {x.value._xp.name: x.variable for x in tracer.state.facts if self.owns(x.value)}
        self.feeds = PrologueInputs(tracer, self.prologue, given)
        self.hoisted = HoistedNodes(tracer, self.prologue, self.feeds)
        self.integers = IntegerTensors(tracer)
        free: dict[int, dict[int, Position]] = {}
        for i, axis in sorted(x for x in self.positions if x[1] is not None):
            assert axis is not None
            free.setdefault(id(self._leaves[i]), {})[axis] = i, axis
            self.size_origins |= {(i, axis)}
        for key, tensor in {id(x): x for x in self._leaves if id(x) in free}.items():
            self._make_sizes_dynamic(tensor, free[key])

    def _make_sizes_dynamic(self, tensor: Tensor, axes: dict[int, Position]) -> None:
        """Its strides have to be dense in the same order as now, or else the very same."""
        fact = self.tracer.state.fact_of(tensor)
        assert fact is not None
        shape = self.feeds.parameter(f"{fact.name}_shape", ex.attribute(fact.variable, "shape"))
        sizes: list[Any] = list(tensor.shape)
        for axis, position in axes.items():
            made = ops.length, tensor, axis
            sizes[axis] = self.define(f"{shape}[{axis}]", sizes[axis], frozenset([position]), *made)
            self.require(f"{self.emit(sizes[axis])} > 1")
        bool(math.prod(sizes) < LARGE)
        strides: list[Any] = list(tensor.stride())
        dense: Any = 1
        for axis in sorted(range(tensor.ndim), key=lambda i: (strides[i], tensor.shape[i] > 1)):
            if strides[axis] == value_of(dense):
                strides[axis], dense = dense, dense * sizes[axis]
            if symbol_of(strides[axis]):
                source = ex.method(fact.variable, "stride")
                actual = self.feeds.parameter(f"{fact.name}_stride", source)
                self.require(f"{actual}[{axis}] == {self.emit(strides[axis])}")
        self._extents[id(tensor)] = sizes, strides

    def dynamic_axes(self, tensor: Tensor) -> tuple[list[bool], list[bool]]:
        """Which sizes and which strides of an input are left to the script."""
        sizes, strides = self._extents.get(id(tensor), ((), ()))
        return [self.owns(x) for x in sizes], [self.owns(x) for x in strides]

    def specialize_all(self) -> None:
        self.specialized([sizes for sizes, _ in self._extents.values()])
        super().specialize_all()

    # Sizes

    def shape_of(self, tensor: Tensor) -> torch.Size:
        tracer = self.tracer
        if id(tensor) in self._extents:
            return torch.Size(self._extents[id(tensor)][0])
        with tracer.pause():
            real = tensor.shape
            if not real or tracer.state.fact_of(tensor) or tracer.is_constant(tensor):
                return real
            value = tracer.value_of(tensor)
        if not self.size_origins:
            return real
        if value not in self._shapes:
            sizes = [self._measure(value, axis, size) for axis, size in enumerate(real)]
            self._shapes[value] = torch.Size(sizes)
        return self._shapes[value]

    def _measure(self, value: Value, axis: int, size: int) -> Any:
        number = self.define(UNKNOWN, size, self.size_origins, ops.length, value, axis)
        self.tracer.append(ops.note_size, (self.emit(number), value, axis))
        return size if size <= 1 and number == size else number

    def note_set_of_shapes(self, frame: FrameType, shape: torch.Size) -> None:
        """If a library is about to put `shape` in a set of shapes, let it hash that without a pin.

        Which of them are equal is guarded instead. It must not look anything up in the set.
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

    def length(self, value: Any) -> object:
        is_followed = isinstance(value, Tensor) and self.active and value.ndim
        return value.shape[0] if is_followed else len(value)

    def size_in_graph(self, proxy: Any) -> Value | int:
        """An integer as an argument of torch's, which Dynamo will see as a symbolic size."""
        number, tracer = symbol_of(proxy), self.tracer
        if number is None or number.symbolic is not self or number.origins & self._other_numbers:
            return int(proxy)
        if number.holder is not None:
            if (known := self._size_from_data(number.holder, int(number.value))) is None:
                return int(proxy)
            return self.size_in_graph(known)
        self.size_origins |= number.origins
        fn, *operands = number.made or (None,)
        if fn is ops.length:
            with tracer.pause():
                value = tracer.value_of(operands[0])
            if tracer.homes[value] in tracer.open:
                return tracer.compute(fn, value, operands[1])
        elif all(isinstance(x, (int, np.integer)) for x in operands):
            if fn in _CONVERSIONS:
                return self.size_in_graph(operands[0])
            is_division = fn in (operator.floordiv, operator.mod)
            is_simple = not is_division or (not symbol_of(operands[1]) and operands[1] > 0)
            if fn in ops.ON_SIZES and is_simple and (fn is not operator.mul or abs(proxy) < 2**62):
                return tracer.compute(fn, *map(self.size_in_graph, operands))
        if proxy < -1:
            positive = self.define(f"-{number.name}", -number.value, number.origins)
            return tracer.compute(operator.neg, self._size_input(positive))
        if proxy > 1 and proxy < MAX_INTEGER:
            return self._size_input(proxy)
        return int(number.value if -1 <= number.value <= 1 and proxy == number.value else proxy)

    def _size_input(self, proxy: Any) -> Value:
        """The length of an empty tensor, which is how Dynamo is told that it is symbolic."""
        size = self.apply(int, proxy)
        empty, value = self.feeds.empty(self.emit(size), value_of(size))
        self._extents[id(empty)] = [size, 0], [1, 1]
        return self.tracer.compute(ops.length, value, 0)

    # Sizes from the data. One has to be known before the graph starts, so the script computes it.

    def _run_first(self, op: Function, args: Args, result: object) -> list[str] | None:
        tracer = self.tracer
        if not self.dynamic_reads or tracer.open[-1] is not tracer.root:
            return None
        with tracer.pause():
            node = Node(op, containers.transform(tracer.value_of, args), {}, result)
        return self.hoisted.run(node)

    def _size_from_data(self, holder: Value, value: int) -> Any:
        """A stand-in that the script has, or ``None``. The graph expects to find the same."""
        if holder not in self._sizes_from_data:
            if (texts := self._run_first(int, (holder,), Value())) is None:
                return None
            known = self.define(texts[0], value, self.size_origins | {DATA})
            self.tracer.append(ops.same_number, (holder, self.value_in_graph(known._xp)))
            self._sizes_from_data[holder] = known
        return self._sizes_from_data[holder]

    def before_graph(self, call: Call, likes: list[Like]) -> list[Value] | None:
        """As `Notebook.before_graph`."""
        with self.tracer.pause():
            samples = primitives.blanks(likes)
            results = [Value(Spec.of(x)) for x in samples]
        if (texts := self._run_first(ops.contiguous_results, call, results)) is None:
            return None
        self.size_origins |= {DATA}
        inputs = []
        for text, sample, (shape, _, _) in zip(texts, samples, likes, strict=True):
            lengths = (
                self.define(f"{text}.shape[{axis}]", size, self.size_origins)
                for axis, size in enumerate(shape)
            )
            sizes = [n if n > 1 else int(n == 1) for n in lengths]
            inputs.append(self.feeds.computed(text, sample, sizes))
        return inputs

    # Numbers in the graph

    def value_in_graph(self, number: SymbolicNumber) -> Value:
        """A number as a 0-d float64 tensor on the CPU."""
        if number.holder is not None:
            held: Value = number.holder
            return held
        if isinstance(number.value, (int, np.integer)):
            self.require(f"abs({number.name}) < {MAX_INTEGER}")
        return self.feeds.number(number.name)

    def read(self, value: Any) -> object:
        is_read = self.active and isinstance(value, Tensor)
        is_read = is_read and (self.dynamic_reads or self.integers.covers([value]))
        return value.item() if is_read and not (value.ndim or value.is_complex()) else value

    def in_graph(self, name: str, kind: str, operands: Args) -> Value | None:
        def compute() -> Value:
            values = [self.value_in_graph(x._xp) if self.owns(x) else float(x) for x in operands]
            return self.tracer.compute(ops.compute_number, name, kind, *values)

        return self.tracer.attempt(compute)

    def decide(self, number: SymbolicNumber) -> None:
        value = number.value.item() if isinstance(number.value, np.generic) else number.value
        self.tracer.attempt(self.tracer.decide, number.holder, value)

    # The end

    def finish(self) -> dict[str, Tensor]:
        """As `PrologueInputs.finish`."""
        self.hoisted.hand_over()
        return self.feeds.finish()

    def dynamic_inputs(self, fed: list[Tensor]) -> DynamicInputs:
        origins: dict[str, frozenset[Position]] = {}

        def spelled(size: Any) -> int | str:
            if (number := symbol_of(size)) is None:
                return size if isinstance(size, str) else int(size)
            origins[number.name] = number.origins
            return number.name

        known = self._extents | self.feeds.extents
        extents = [known.get(id(x), (x.shape, x.stride())) for x in fed]
        names = [(tuple(map(spelled, a)), tuple(map(spelled, b))) for a, b in extents]
        arguments, made = self.feeds.arguments(), self.feeds.texts
        is_discrete = not self.hoisted.are_used and all(
            type(x.value) is int for x in self.arguments
        )
        return DynamicInputs(
            self.positions, self.prologue, arguments, names, made, origins, is_discrete
        )
