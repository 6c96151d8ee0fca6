"""Follows the sizes of a recording's tensors, and the numbers that Python reads from them."""

import math
import operator
from types import FrameType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xpcompile._core import bytecode, containers
from xpcompile._core.aliases import Args, Function, Kwargs
from xpcompile._core.ownership import is_trusted
from xpcompile._numbers.arithmetic import MAX_INTEGER
from xpcompile._numbers.follower import Follower
from xpcompile._numbers.script import UNKNOWN
from xpcompile._numbers.stand_ins import Followed, StandIn, followed, value_of
from xpcompile._numbers.substitution import Substitution
from xpcompile._numbers.variation import DATA, LARGE, Position, numbers_among, with_leaves
from xpcompile._numbers.vectors import is_vector, packed, unpacked
from xpcompile._torch.frontends.record.general import steps
from xpcompile._torch.frontends.record.general.feeds import Feeds, Generality
from xpcompile._torch.frontends.record.general.integers import IntegerTensors
from xpcompile._torch.frontends.record.general.prelude import Preludes
from xpcompile._torch.frontends.record.recorder import Recorder
from xpcompile._torch.frontends.record.terms import Terms
from xpcompile._torch.ir import expressions as ex
from xpcompile._torch.ir import primitives
from xpcompile._torch.ir.blocks import Like, Spec, Step, Value
from xpcompile._torch.state.templates import Call

_CONVERSIONS = (int, np.int64, operator.index, operator.pos, np.int64.item)


class _Int(StandIn, torch.SymInt):
    """Torch's parser of arguments lets these two classes through to a function mode."""

    def __getattr__(self, name: str) -> object:
        if name != "node":
            raise AttributeError(name)
        return SimpleNamespace(is_nested_int=lambda: False)  # `torch.broadcast_shapes` asks.


class _Float(StandIn, torch.SymFloat):
    pass


class TorchFollower(Follower):
    """Follows what is at `positions` among the arguments. The recorder is attached later.

    One that `has_spares` follows the other numbers too, but pins those that become a size.
    With `terms`, the function runs in its rewritten form.
    """

    recorder: Recorder
    feeds: Feeds
    preludes: Preludes
    integers: IntegerTensors

    def __init__(
        self,
        positions: frozenset[Position],
        *,
        follows_reads: bool,
        has_spares: bool = False,
        terms: Terms | None = None,
    ) -> None:
        super().__init__()
        self._has_spares, self._spares = has_spares, frozenset[Position]()
        self.positions, self.follows_reads, self.terms = positions, follows_reads, terms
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
        return super().active and self.recorder.active

    def stand_in(self, number: Followed) -> Any:
        return (_Int if isinstance(number.value, (int, np.integer)) else _Float)(number)

    # The arguments

    def substituted(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        given = [*args, *kwargs.values()]
        values = unpacked(given)
        self._leaves = containers.flatten(values)[0]
        if self._has_spares:
            self._spares = numbers_among(self._leaves) - self.positions
        numbers = sorted(i for i, axis in self.positions | self._spares if axis is None)
        values = with_leaves(
            values, {i: self.argument(self._leaves[i], (i, None)) for i in numbers}
        )
        values = [
            packed(x, y) if is_vector(x) and x is not y else y
            for x, y in zip(given, values, strict=True)
        ]
        return tuple(values[: len(args)]), dict(zip(kwargs, values[len(args) :], strict=True))

    def attach(self, recorder: Recorder) -> None:
        """Start, now that the guards have names for the arguments."""
        self.recorder, self.entry = recorder, recorder.entry
        given = {x.value._xp.name: x.variable for x in recorder.state.facts if self.owns(x.value)}
        self.feeds = Feeds(recorder, self.script, given)
        self.preludes = Preludes(recorder, self.script, self.feeds)
        self.integers = IntegerTensors(recorder)
        free: dict[int, dict[int, Position]] = {}
        for i, axis in sorted(x for x in self.positions if x[1] is not None):
            assert axis is not None
            free.setdefault(id(self._leaves[i]), {})[axis] = i, axis
            self.size_origins |= {(i, axis)}
        for key, tensor in {id(x): x for x in self._leaves if id(x) in free}.items():
            self._open_sizes(tensor, free[key])

    def _open_sizes(self, tensor: Tensor, axes: dict[int, Position]) -> None:
        """Its strides have to be dense in the same order as now, or else the very same."""
        fact = self.recorder.state.fact_of(tensor)
        assert fact is not None
        shape = self.feeds.parameter(f"{fact.name}_shape", ex.attribute(fact.variable, "shape"))
        sizes: list[Any] = list(tensor.shape)
        for axis, position in axes.items():
            made = steps.length, tensor, axis
            sizes[axis] = self.define(f"{shape}[{axis}]", sizes[axis], frozenset([position]), *made)
            self.require(f"{self.spell(sizes[axis])} > 1")
        bool(math.prod(sizes) < LARGE)
        strides: list[Any] = list(tensor.stride())
        dense: Any = 1
        for axis in sorted(range(tensor.ndim), key=lambda i: (strides[i], tensor.shape[i] > 1)):
            if strides[axis] == value_of(dense):
                strides[axis], dense = dense, dense * sizes[axis]
            if followed(strides[axis]):
                source = ex.method(fact.variable, "stride")
                actual = self.feeds.parameter(f"{fact.name}_stride", source)
                self.require(f"{actual}[{axis}] == {self.spell(strides[axis])}")
        self._extents[id(tensor)] = sizes, strides

    def open_axes(self, tensor: Tensor) -> tuple[list[bool], list[bool]]:
        """Which sizes and which strides of an input are left to the script."""
        sizes, strides = self._extents.get(id(tensor), ((), ()))
        return [self.owns(x) for x in sizes], [self.owns(x) for x in strides]

    def pin_all(self) -> None:
        self.pinned([sizes for sizes, _ in self._extents.values()])
        super().pin_all()

    # Sizes

    def shape_of(self, tensor: Tensor) -> torch.Size:
        recorder = self.recorder
        if id(tensor) in self._extents:
            return torch.Size(self._extents[id(tensor)][0])
        with recorder.pause():
            real = tensor.shape
            if not real or recorder.state.fact_of(tensor) or recorder.is_constant(tensor):
                return real
            value = recorder.value_of(tensor)
        if not self.size_origins:
            return real
        if value not in self._shapes:
            sizes = [self._measure(value, axis, size) for axis, size in enumerate(real)]
            self._shapes[value] = torch.Size(sizes)
        return self._shapes[value]

    def _measure(self, value: Value, axis: int, size: int) -> Any:
        number = self.define(UNKNOWN, size, self.size_origins, steps.length, value, axis)
        self.recorder.append(steps.note_size, (self.spell(number), value, axis))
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
            self.unhashed = [x for x in map(followed, shape) if x and x.follower is self]

    def length(self, value: Any) -> object:
        is_followed = isinstance(value, Tensor) and self.active and value.ndim
        return value.shape[0] if is_followed else len(value)

    def size_in_graph(self, stand_in: Any) -> Value | int:
        """An integer as an argument of torch's, which Dynamo will see as a symbolic size."""
        number, recorder = followed(stand_in), self.recorder
        if number is None or number.follower is not self or number.origins & self._spares:
            return int(stand_in)
        if number.held is not None:
            if (known := self._size_from_data(number.held, int(number.value))) is None:
                return int(stand_in)
            return self.size_in_graph(known)
        self.size_origins |= number.origins
        fn, *operands = number.made or (None,)
        if fn is steps.length:
            with recorder.pause():
                value = recorder.value_of(operands[0])
            if recorder.homes[value] in recorder.open:
                return recorder.compute(fn, value, operands[1])
        elif all(isinstance(x, (int, np.integer)) for x in operands):
            if fn in _CONVERSIONS:
                return self.size_in_graph(operands[0])
            is_division = fn in (operator.floordiv, operator.mod)
            is_simple = not is_division or (not followed(operands[1]) and operands[1] > 0)
            if (
                fn in steps.ON_SIZES
                and is_simple
                and (fn is not operator.mul or abs(stand_in) < 2**62)
            ):
                return recorder.compute(fn, *map(self.size_in_graph, operands))
        if stand_in < -1:
            positive = self.define(f"-{number.name}", -number.value, number.origins)
            return recorder.compute(operator.neg, self._size_input(positive))
        if stand_in > 1 and stand_in < MAX_INTEGER:
            return self._size_input(stand_in)
        return int(
            number.value if -1 <= number.value <= 1 and stand_in == number.value else stand_in
        )

    def _size_input(self, stand_in: Any) -> Value:
        """The length of an empty tensor, which is how Dynamo is told that it is symbolic."""
        size = self.apply(int, stand_in)
        empty, value = self.feeds.empty(self.spell(size), value_of(size))
        self._extents[id(empty)] = [size, 0], [1, 1]
        return self.recorder.compute(steps.length, value, 0)

    # Sizes from the data. One has to be known before the graph starts, so the script computes it.

    def _run_first(self, op: Function, args: Args, result: object) -> list[str] | None:
        recorder = self.recorder
        if not self.follows_reads or recorder.open[-1] is not recorder.root:
            return None
        with recorder.pause():
            step = Step(op, containers.transform(recorder.value_of, args), {}, result)
        return self.preludes.run(step)

    def _size_from_data(self, holder: Value, value: int) -> Any:
        """A stand-in that the script has, or ``None``. The graph expects to find the same."""
        if holder not in self._sizes_from_data:
            if (texts := self._run_first(int, (holder,), Value())) is None:
                return None
            known = self.define(texts[0], value, self.size_origins | {DATA})
            self.recorder.append(steps.same_number, (holder, self.value_in_graph(known._xp)))
            self._sizes_from_data[holder] = known
        return self._sizes_from_data[holder]

    def before_graph(self, call: Call, likes: list[Like]) -> list[Value] | None:
        """As `Notebook.before_graph`."""
        with self.recorder.pause():
            samples = primitives.blanks(likes)
            results = [Value(Spec.of(x)) for x in samples]
        if (texts := self._run_first(steps.contiguous_results, call, results)) is None:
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

    def value_in_graph(self, number: Followed) -> Value:
        """A number as a 0-d float64 tensor on the CPU."""
        if number.held is not None:
            held: Value = number.held
            return held
        if isinstance(number.value, (int, np.integer)):
            self.require(f"abs({number.name}) < {MAX_INTEGER}")
        return self.feeds.number(number.name)

    def read(self, value: Any) -> object:
        is_read = self.active and isinstance(value, Tensor)
        is_read = is_read and (self.follows_reads or self.integers.covers([value]))
        return value.item() if is_read and not (value.ndim or value.is_complex()) else value

    def in_graph(self, name: str, kind: str, operands: Args) -> Value | None:
        def compute() -> Value:
            values = [self.value_in_graph(x._xp) if self.owns(x) else float(x) for x in operands]
            return self.recorder.compute(steps.compute_number, name, kind, *values)

        return self.recorder.attempt(compute)

    def decide(self, number: Followed) -> None:
        value = number.value.item() if isinstance(number.value, np.generic) else number.value
        self.recorder.attempt(self.recorder.decide, number.held, value)

    # The end

    def finish(self) -> dict[str, Tensor]:
        """As `Feeds.finish`."""
        self.preludes.hand_over()
        return self.feeds.finish()

    def generality(self, fed: list[Tensor]) -> Generality:
        origins: dict[str, frozenset[Position]] = {}

        def spelled(size: Any) -> int | str:
            if (number := followed(size)) is None:
                return size if isinstance(size, str) else int(size)
            origins[number.name] = number.origins
            return number.name

        known = self._extents | self.feeds.extents
        extents = [known.get(id(x), (x.shape, x.stride())) for x in fed]
        names = [(tuple(map(spelled, a)), tuple(map(spelled, b))) for a, b in extents]
        arguments, made = self.feeds.arguments(), self.feeds.texts
        is_discrete = not self.preludes.are_used and all(
            type(x.value) is int for x in self.arguments
        )
        return Generality(self.positions, self.script, arguments, names, made, origins, is_discrete)
