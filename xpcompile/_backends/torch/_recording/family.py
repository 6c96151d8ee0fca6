"""Lets recordings that differ only in numbers share a graph.

Library code cannot be traced with symbolic sizes: it hashes them and hands them to NumPy. So each
size is recorded, and the numbers that differ between recordings become inputs of the graph.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from .. import _private, _scalars
from .._ir import Block, Spec, Step, Value, transform, values_in
from .._lowering import Lowered, Lowering
from .._memory import Program
from .._session import fake_tensors_allowed
from .recording import Recording

#: Inductor decides from the first size whether to use threads, so small and large stay apart.
_LARGE = 1 << 15


def _map_numbers(block: Block, fn: Callable[[Any], Any]) -> Block:
    """The block with `fn` applied to each number that could be an input."""

    def integer(leaf: Any) -> Any:
        if isinstance(leaf, Block):
            return _map_numbers(leaf, fn)
        return fn(leaf) if type(leaf) is int else leaf

    steps = []
    for step in block.steps:
        dtypes = [value.spec.dtype for value in values_in(step.args) if value.spec] or [
            torch.float64
        ]
        args = tuple(
            fn(arg)
            if type(arg) is float and _scalars.takes_tensor(step.op, i, dtypes)
            else transform(integer, arg)
            for i, arg in enumerate(step.args)
        )
        steps.append(Step(step.op, args, transform(integer, step.kwargs), step.result))
    return Block(block.params, steps, block.results)


def _is_contiguous(spec: Spec) -> bool:
    return spec.strides == _contiguous(spec.shape)


def _contiguous(shape: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(math.prod(shape[i + 1 :]) for i in range(len(shape)))


def _map_sizes(spec: Spec, fn: Callable[[Any], Any]) -> Spec:
    shape = tuple(map(fn, spec.shape))
    strides = _contiguous(shape) if _is_contiguous(spec) else tuple(map(fn, spec.strides))
    return spec._replace(shape=shape, strides=strides)


def outline(recording: Recording) -> tuple[Hashable, list[Any]]:
    """A recording as its structure and its numbers."""
    numbers: list[Any] = []
    serials: dict[Value, int] = {}

    def take(number: Any) -> Any:
        numbers.append(number)
        return 2 if type(number) is int else 2.0

    def key(x: Any) -> Hashable:
        if isinstance(x, Value):
            return Value, serials.setdefault(x, len(serials))
        if isinstance(x, Block):
            steps = [(step.op, step.args, step.kwargs, step.result) for step in x.steps]
            return key((x.params, steps, x.results))
        if isinstance(x, (tuple, list, dict)):
            return tuple(map(key, x.items() if isinstance(x, dict) else x))
        return repr(x) if isinstance(x, (bool, float, complex)) else x

    specs = [(_map_sizes(spec, take), _is_contiguous(spec)) for spec in recording.specs]
    structure = (
        key((specs, _map_numbers(recording.block, take))),
        tuple(recording.tracked),
        any(math.prod(spec.shape) >= _LARGE for spec in recording.specs),
        torch.is_inference_mode_enabled(),
        torch.get_default_dtype(),
        torch.get_num_threads(),
        torch.are_deterministic_algorithms_enabled(),
        _private.autocast_enabled(),
    )
    return structure, numbers


@dataclass
class _Pattern:
    """Which numbers of a recording are inputs. Equal indices mean one input."""

    numbers: list[Any]
    #: For each number that is an input, the index of its first occurrence.
    inputs: dict[int, int]

    def firsts(self, kind: type) -> list[int]:
        return [
            i for i, first in self.inputs.items() if i == first and type(self.numbers[i]) is kind
        ]

    def fits(self, numbers: Sequence[Any]) -> bool:
        for i, (own, number) in enumerate(zip(self.numbers, numbers, strict=True)):
            if repr(number) != repr(numbers[self.inputs[i]] if i in self.inputs else own):
                return False
            if i in self.inputs and type(own) is int and not (abs(number) > 1 and own * number > 0):
                return False
        return True


@dataclass
class _Member:
    pattern: _Pattern
    program: Program
    accepts: Callable[[list[int]], bool]

    def arguments(self, numbers: Sequence[Any]) -> list[Any] | None:
        """The leading inputs of the program for a recording, or ``None`` if it does not serve."""
        sizes = [abs(numbers[i]) for i in self.pattern.firsts(int)]
        if not (self.pattern.fits(numbers) and self.accepts(sizes)):
            return None
        floats = [numbers[i] for i in self.pattern.firsts(float)]
        return [*sizes, *(torch.tensor(x, dtype=torch.float64, device="cpu") for x in floats)]


class Family:
    """The graphs for the recordings of one structure."""

    def __init__(self) -> None:
        self.members: list[_Member] = []

    def find(self, numbers: Sequence[Any]) -> tuple[Program, list[Any]] | None:
        for member in self.members:
            arguments = member.arguments(numbers)
            if arguments is not None:
                return member.program, arguments
        return None

    def add(
        self,
        recording: Recording,
        numbers: list[Any],
        build: Callable[[Lowered], Program],
        *,
        repair: bool,
        dynamic: bool,
    ) -> None:
        samples = [*(member.pattern.numbers for member in self.members if dynamic), numbers]
        firsts: dict[Hashable, int] = {}
        inputs = {}
        for i, number in enumerate(numbers):
            history = tuple(repr(sample[i]) for sample in samples)
            # A size of 0 or 1 changes how an operator behaves, so it is never symbolic.
            if len(set(history)) > 1 and (type(number) is float or abs(number) > 1):
                inputs[i] = firsts.setdefault(history, i)
        pattern = _Pattern(numbers, inputs)
        try:
            graph, sizes = _lower(recording, pattern, repair)
        except Exception:
            if not inputs:
                raise
            pattern = _Pattern(numbers, {})  # Some operator cannot take a symbolic size.
            graph, sizes = _lower(recording, pattern, repair)
        program = build(graph)
        shapes = graph.fake_mode.shape_env
        code = shapes.produce_guards_expression(sizes, ignore_static=False) if sizes else None
        self.members.append(
            _Member(
                pattern,
                program,
                lambda sizes: not code or shapes.evaluate_guards_expression(code, sizes),
            )
        )


def _lower(recording: Recording, pattern: _Pattern, repair: bool) -> tuple[Lowered, list[Any]]:
    shapes = ShapeEnv()
    fake_mode = _private.FakeTensorMode(shape_env=shapes)
    symbols: dict[int, Any] = {}
    for i in pattern.firsts(int):
        hint, source = abs(pattern.numbers[i]), _private.LocalSource(f"size{i}")
        symbol = shapes.create_symbol(hint, source, DimDynamic.DYNAMIC)
        symbols[i] = shapes.create_symintnode(symbol, hint=hint, source=source)
    sizes = list(symbols.values())
    with fake_tensors_allowed(), _private.DisableAutocast():
        with fake_mode:
            floats = {
                i: torch.empty((), dtype=torch.float64, device="cpu") for i in pattern.firsts(float)
            }
            replacements = _replacements(pattern, symbols, floats)
            specs = [_map_sizes(spec, lambda _: next(replacements)) for spec in recording.specs]
            tensors = [
                spec.empty().requires_grad_(tracked)
                for spec, tracked in zip(specs, recording.tracked, strict=True)
            ]
        block = _map_numbers(recording.block, lambda _: next(replacements))
        lowering = Lowering(fake_mode, needs_grad=any(recording.tracked), repair=repair)
        inputs = [*sizes, *floats.values(), *tensors]
        first = len(inputs) - len(tensors)
        conjugated = [first + i for i, spec in enumerate(specs) if spec.conjugated]
        graph = lowering.lower(
            inputs, lambda *xs: _replay(lowering, block, {}, xs[first:]), conjugated
        )
    return graph, sizes


def _replacements(
    pattern: _Pattern, symbols: dict[int, Any], floats: dict[int, Any]
) -> Iterator[Any]:
    for i, number in enumerate(pattern.numbers):
        if i not in pattern.inputs:
            yield number
        elif type(number) is float:
            yield _scalars.Float(floats[pattern.inputs[i]])
        else:
            yield symbols[pattern.inputs[i]] if number > 0 else -symbols[pattern.inputs[i]]


def _replay(
    lowering: Lowering, block: Block, known: dict[Value, Any], params: Sequence[Any]
) -> Any:
    known.update(zip(block.params, params, strict=True))

    def resolve(leaf: Any) -> Any:
        if isinstance(leaf, Block):
            return lambda *params: _replay(lowering, leaf, known, params)
        return known[leaf] if isinstance(leaf, Value) else leaf

    for step in block.steps:
        args, kwargs = transform(resolve, (step.args, step.kwargs))
        if not _private.is_operator(step.op):
            result = step.op(lowering, *args, **kwargs)
        elif any(isinstance(arg, _scalars.Float) for arg in args):
            result = _scalars.apply(step.op, args, kwargs, lowering.expect)
        else:
            result = step.op(*args, **kwargs)
        _assign(step.result, result, known)
    return [resolve(result) for result in block.results]


def _assign(target: Any, result: Any, known: dict[Value, Any]) -> None:
    if isinstance(target, Value):
        known[target] = result
    elif target is not None:
        for inner, item in zip(target, result, strict=True):
            _assign(inner, item, known)
