"""Runs a trace or a recording on fake tensors, and makes of it the graph that gets compiled.

On the way, floats become tensors, unsafe operations become safe, inexact ones are repaired, and
everything that must hold for the graph to be valid is gathered into one flag.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from ... import _carry
from ..._errors import Obstacle
from ..base import Step as FlatStep
from ..base import unequal_shapes
from . import _flow, _host, _private, _safety, _scalars, _speedups
from ._autograd import with_value
from ._ir import Block, Spec, Step, Value, prune, tensors_in, transform, walk, written_by
from ._numerics import REPAIRS
from ._tracer import Tracer, is_inexact, is_mask, out_of_place

aten = torch.ops.aten
Tensor = torch.Tensor


@dataclass
class Lowered:
    """A graph whose first result says whether the others count, if it is `flagged`."""

    block: Block
    fake_mode: Any
    flagged: bool
    #: The parameters that require grad.
    tracked: list[Value]
    #: Real tensors for the last parameters.
    constants: list[Tensor]
    #: The positions of the inputs that are lazy conjugates. The graph takes what they are views of.
    conjugated: Collection[int]


def join(a: Any, b: Any, device: torch.device) -> _host.Like:
    """The type that holds the results of two branches. `device` is for two Python scalars."""
    a, b = _sample(a), _sample(b)
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        shape = _carry.broadcast(a.shape, b.shape)
        if shape is None:
            raise unequal_shapes(a.shape, b.shape)
        return list(shape), torch.promote_types(a.dtype, b.dtype), a.device
    for tensor in tensors_in((a, b)):
        return list(tensor.shape), torch.result_type(a, b), tensor.device
    return [], _PYTHON_DTYPES[bool if type(a) is type(b) is bool else type(a + b)], device


_PYTHON_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.cdouble}


def _sample(x: Any) -> Any:
    x = {torch.SymBool: False, torch.SymInt: 0, torch.SymFloat: 0.0}.get(type(x), x)
    if not isinstance(x, Tensor) and not _carry.is_scalar(x):
        raise Obstacle(
            f"a branch of cond returns a {type(x).__name__}", "Return only arrays and scalars."
        )
    return x


def _fresh(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def _like(tensors: Sequence[Tensor]) -> list[_host.Like]:
    return [(list(t.shape), t.dtype, t.device) for t in tensors]


class Lowering(Tracer):
    def __init__(self, fake_mode: Any, *, needs_grad: bool, repair: bool) -> None:
        super().__init__(needs_grad=needs_grad)
        self.fake_mode = fake_mode
        self.repairs = REPAIRS if repair else {}
        self.constants: list[Tensor] = []
        self.tracked: list[Value] = []
        self.ok: Tensor | None = None
        self.flagged = False
        #: The tensor that holds each symbolic float, by its expression.
        self.floats: dict[Any, Tensor] = {}
        #: For each slice taken by `pick`: the slice, its source, the axis and the position.
        self._picks: list[tuple[Tensor, Tensor, int, Tensor]] = []
        self._verbatim = False
        self._kept: list[Any] = []

    def lower(
        self,
        inputs: Sequence[Any],
        run: Callable[..., Sequence[Tensor]],
        conjugated: Collection[int] = (),
    ) -> Lowered:
        """Trace ``run(*inputs)``. The inputs are fake tensors and symbolic integers."""
        for x in inputs:
            if isinstance(x, Tensor):
                param = self.add_param(x, self.root)
                self.tracked += [param] * (self.needs_grad and x.requires_grad)
            else:
                self.root.params.append(Value(self.root, x))
        with self.fake_mode, _private.python_dispatcher(), self:
            inputs = [x.conj() if i in conjugated else x for i, x in enumerate(inputs)]
            outputs = list(run(*inputs))
            if not self.needs_grad and any(
                y.requires_grad and all(y is not x for x in inputs)
                for y in outputs
                if torch.is_grad_enabled()
            ):
                raise Obstacle("it creates a tensor that requires grad")
            flag = [_fresh(self.flag())] if self.flagged else []
        self.root.results = [self.value_of(y) for y in (*flag, *outputs)]
        prune(self.root)
        return Lowered(
            self.root, self.fake_mode, self.flagged, self.tracked, self.constants, conjugated
        )

    def describe(self, tensor: Tensor) -> Spec:
        return Spec.of(tensor)

    def unknown(self, tensor: Tensor) -> Value:
        raise Obstacle("it uses a tensor whose origin cannot be traced")

    def constant(self, real: Tensor) -> Tensor:
        """A fake tensor for data that is written in the function itself."""
        with _private.without_modes():
            literal = real.item() if real.ndim == 0 else None
        if literal is not None:
            return torch.full((), literal, dtype=real.dtype, device=real.device)
        fake: Tensor = self._unrecorded(Spec.of(real).empty)
        self.add_param(fake, self.root)
        self.constants.append(real)
        self._kept.append(fake)
        return fake.clone()

    def _unrecorded(self, make: Callable[[], Any]) -> Any:
        with _private.without_modes(), self.fake_mode:
            return make()

    def _stand_ins(self, likes: Sequence[_host.Like]) -> list[Tensor]:
        """New contiguous tensors. They require grad because some decompositions ask."""

        def make(shape: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
            grad = self.needs_grad and is_inexact(dtype)
            return torch.empty(shape, dtype=dtype, device=device, requires_grad=grad).clone()

        return [self._unrecorded(lambda like=like: make(*like)) for like in likes]  # type: ignore[misc]

    # Operators

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace == "prim" or op.overloadpacket in _SIZE_QUERIES:
            return op(*args, **kwargs)
        with self:
            if op in (aten.lift_fresh.default, aten.lift_fresh_copy.default):
                return args[0].clone() if args[0] in self.values else self.constant(args[0])
            if _private.is_composite(op):
                result = op.decompose(*args, **kwargs)
                if result is not NotImplemented:
                    return result
            if any(isinstance(x, (torch.SymFloat, torch.SymBool)) for x in walk((args, kwargs))):
                return self._with_floats(op, args, kwargs)
            if not self._verbatim:
                with self._as_written():
                    return self._rewrite(op, list(args), kwargs)
        return self._record(op, args, kwargs)

    @contextmanager
    def _as_written(self, verbatim: bool = True) -> Iterator[None]:
        before, self._verbatim = self._verbatim, verbatim
        try:
            yield
        finally:
            self._verbatim = before

    def _record(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch.Tag.data_dependent_output in op.tags or _has_data_dependent_shape(
            op, args, kwargs
        ):
            raise Obstacle(f"the result of {op} depends on the data in a way that Python can see")
        step = self.prepare(op, args, kwargs)
        if step.effect and self.needs_grad and len(self.open) > 1:
            raise Obstacle("it draws random numbers in a loop or branch that is differentiated")
        result = op(*args, **kwargs)
        self.complete(step, result)
        step.effect = step.effect or not (step.writes or tensors_in(result))
        return result

    def _with_floats(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        dtypes = [tensor.dtype for tensor in tensors_in(args)]

        def fixed(x: Any) -> Any:  # Adds a guard, so that another value gets another graph.
            return {torch.SymFloat: float, torch.SymBool: bool}.get(type(x), lambda x: x)(x)

        args = tuple(
            _scalars.Float(self.float_tensor(arg))
            if isinstance(arg, torch.SymFloat) and _scalars.takes_tensor(op, i, dtypes)
            else transform(fixed, arg)
            for i, arg in enumerate(args)
        )
        kwargs = transform(fixed, kwargs)
        if any(isinstance(arg, _scalars.Float) for arg in args):
            return _scalars.apply(op, args, kwargs, self.expect)
        return op(*args, **kwargs)

    def float_tensor(self, x: Any) -> Tensor:
        """A number as a 0-d float64 tensor."""
        if isinstance(x, torch.SymFloat):
            tensor = self.floats.get(_private.expression(x))
            if tensor is not None and self.values[tensor].block in self.open:
                return tensor
            x = float(x)
        return torch.full((), x, dtype=torch.float64, device="cpu")

    def _rewrite(self, op: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if op is _private.CHECK_LINALG:
            return self.expect((args[0] == 0).all())
        if op in _private.ASSERTIONS:
            return self.expect(args[0].reshape(()) != 0)
        written = written_by(op, tuple(args), kwargs)
        if len(written) == 1 and out_of_place(op) in self.repairs:
            keywords = {name: x for name, x in kwargs.items() if x is not written[0]}
            result = written[0].copy_(self._rewrite(out_of_place(op), args, keywords))
        else:
            rule = _safety.RULES.get(op.overloadpacket)
            if rule is not None:
                rule(self.expect, args, kwargs)
            result = self._quickened(op, args, kwargs)
        for tensor in written:
            self._write_through(tensor)
        return result

    def _quickened(self, op: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        is_ours = self.repairs and not self.needs_grad and not written_by(op, tuple(args), kwargs)
        if is_ours and all(x.is_cpu for x in tensors_in(args)):
            result = _speedups.roll(*args, **kwargs) if op is aten.roll.default else NotImplemented
            if result is not NotImplemented:
                return result
            _speedups.store_broadcast_operands(op, args, self._is_computed)
        return self._repaired(op, args, kwargs)

    def _is_computed(self, tensor: Tensor) -> bool:
        base = self.value_of(tensor).base
        return base not in base.block.params

    def _repaired(self, op: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if op not in self.repairs:
            return op(*args, **kwargs)
        with torch.no_grad():
            value = self.repairs[op](*args, **kwargs)
        if value is NotImplemented:
            return op(*args, **kwargs)
        if not (self.needs_grad and any(x.requires_grad for x in tensors_in((args, kwargs)))):
            return value
        original = op(*args, **kwargs)
        if isinstance(value, Tensor):
            return self._with_value(original, value)
        return tuple(map(self._with_value, original, value))

    def _with_value(self, original: Tensor, value: Tensor) -> Tensor:
        result: Tensor = self._unrecorded(lambda: torch.empty_like(value))
        self.bind(self.append(with_value, (original, value)), result)
        return result

    # Slices at a position that is a tensor

    def pick(self, x: Tensor, axis: int, position: Tensor) -> Tensor:
        """``x.narrow(axis, position, 1)``. The graph has a copy, which is kept in step with `x`."""
        with self._as_written():
            position = _safety.in_bounds(self.expect, position, x.shape[axis], wraps=True)
            position = position.reshape(1).to(x.device)
            picked = x.index_select(axis, position)
        self._picks.append((picked, x, axis, position))
        return picked

    def _write_through(self, changed: Tensor, done: tuple[Any, ...] = ()) -> None:
        base = self.value_of(changed).base
        for pick in self._picks:
            picked, source, axis, position = pick
            if any(pick is other for other in done) or self.values[picked].block not in self.open:
                continue
            if self.values[picked] is base:
                source.index_copy_(axis, position, picked)
                self._write_through(source, (*done, pick))
            elif self.values[source].base is base:
                picked.copy_(source.index_select(axis, position))
                self._write_through(picked, (*done, pick))

    # The flag

    def flag(self) -> Tensor:
        return torch.full((), True, device="cpu") if self.ok is None else self.ok

    def expect(self, ok: Tensor) -> None:
        self.flagged = True
        with self._as_written():
            ok = ok.cpu()
            self.ok = ok.clone() if self.ok is None else self.ok & ok

    def host(
        self, index: int, inputs: Sequence[Tensor], likes: Sequence[_host.Like]
    ) -> list[Tensor]:
        """Call Python. The flag goes in and comes out, which orders the calls and keeps them."""
        self.flagged = True
        step = self.append(_host.host_call, (index, self.flag(), [x.detach() for x in inputs]))
        step.effect = True
        step.kwargs["like"] = list(likes)
        return [x.detach() for x in self._results(step, likes)]

    def _results(self, step: Step, likes: Sequence[_host.Like]) -> list[Tensor]:
        results = self._stand_ins([([], torch.bool, torch.device("cpu")), *likes])
        self.bind(step, results)
        self.ok = results[0]
        return results[1:]

    # Control flow. Every block takes the flag as its first carry, and returns it.

    @contextmanager
    def _body(self, carry: Sequence[Tensor]) -> Iterator[tuple[Block, list[Tensor]]]:
        outer = self.ok
        with self.inside(Block()) as block:
            params = self._stand_ins(_like(carry))
            for param in params:
                self.add_param(param, block)
            self.ok = params[0]
            yield block, [param.clone() for param in params[1:]]
        self.ok = outer

    def _end(self, block: Block, results: Sequence[Tensor]) -> None:
        block.results = [self.value_of(_fresh(result)) for result in results]

    def repeat(self, step: FlatStep, go: Tensor, carry: Sequence[Tensor]) -> list[Tensor]:
        carry = [_fresh(x) for x in (self.flag(), *carry)]
        with self._body(carry) as (block, params):
            again, *results = step(*params)
            self._end(block, [again & self.flag(), self.flag(), *results])
        loop = self.append(_flow.while_loop, (block, go & self.flag(), carry))
        return self._results(loop, _like(carry[1:]))

    def scan(self, step: FlatStep, carry: Sequence[Tensor], xs: Sequence[Tensor]) -> list[Tensor]:
        carry, xs = [_fresh(x) for x in (self.flag(), *carry)], [_fresh(x) for x in xs]
        with self._body([*carry, *(x[0] for x in xs)]) as (block, params):
            results = step(*params)
            self._end(block, [self.flag(), *results])
        length = xs[0].shape[0]
        ys = [([length, *shape], *rest) for shape, *rest in _like(results[len(carry) - 1 :])]
        loop = self.append(_flow.scan, (block, carry, xs), {"like": ys})
        return self._results(loop, [*_like(carry[1:]), *ys])  # type: ignore[list-item]

    def choose(self, pred: Tensor, *branches: Callable[[], Sequence[Any]]) -> list[Tensor]:
        outer, traced = self.ok, []
        for branch in branches:
            self.ok = outer
            with self.inside(Block()) as block:
                traced.append((block, list(branch()), self.flag()))
        likes = [join(a, b, pred.device) for a, b in zip(traced[0][1], traced[1][1], strict=True)]
        for block, results, ok in traced:
            with self.inside(block):
                self._end(block, [ok, *map(convert, results, likes)])
        blocks = [block for block, _, _ in traced]
        return self._results(self.append(_flow.cond, (pred, *blocks), {"like": likes}), likes)


def convert(x: Any, like: _host.Like) -> Tensor:
    shape, dtype, device = like
    if isinstance(x, Tensor):
        return x.to(device=device, dtype=dtype).expand(shape)
    return torch.full(shape, x, dtype=dtype, device=device)


_SIZE_QUERIES = tuple(
    getattr(aten, name, None)
    for name in "sym_size sym_stride sym_numel sym_storage_offset sym_is_contiguous is_contiguous "
    "dim size stride numel is_same_size is_non_overlapping_and_dense is_strides_like_format".split()
)


def _has_data_dependent_shape(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if op is aten.index.Tensor:
        return any(map(is_mask, args[1]))
    return torch.Tag.dynamic_output_shape in op.tags and kwargs.get("output_size") is None
