"""Builds a graph from what `reader` runs: operators, dynamic floats, slices and blocks."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from xpcompile._core.backend import probe
from xpcompile._core.backend.control import Samples, fresh, joined
from xpcompile._core.ir import primitives, torch_ops
from xpcompile._core.ir.blocks import Block, Node, Value
from xpcompile._core.ir.branches import convert, is_widened
from xpcompile._core.ir.operators import LITERALS, find_operator, is_inexact, written_by
from xpcompile._core.ir.specs import Like, Spec, like, tensors_in
from xpcompile._core.passes.scalars import takes_tensor
from xpcompile._core.passes.tracing import FakeTracer
from xpcompile._core.util import compat
from xpcompile._core.util.aliases import Args, Kwargs
from xpcompile._core.util.compat import Operator
from xpcompile._core.util.containers import transform, walk


class _KeptCopy(NamedTuple):
    """A view that torch cannot make. The graph has a copy, which is kept equal to its source."""

    copy: Tensor
    source: Tensor
    #: These make the view's data from the source, and write the copy's data to the source.
    load: Callable[[], Tensor]
    store: Callable[[Tensor], Tensor]


class FxBuilder(FakeTracer):
    """The tracer that builds xpcompile's graph while Dynamo's FX graph runs on fake tensors.

    For a primitive, or a marker of `control`, the reader calls the method of the same name.
    `has_fallback` is false inside the user's own ``torch.compile``, where no plain function can
    take over.
    """

    def __init__(self, *, needs_grad: bool, has_fallback: bool = True) -> None:
        super().__init__(needs_grad=needs_grad)
        self._has_fallback = has_fallback
        self.constants: list[Tensor] = []
        #: The tensor that holds each symbolic float, by its text.
        self.floats: dict[str, Tensor] = {}
        #: Becomes `Graph.tolerated`.
        self.tolerated: dict[Value, str] | None = None
        self._copies: list[_KeptCopy] = []
        self._is_writing_through = False
        self._branches: list[Block] = []

    def constant(self, real: Tensor) -> Tensor:
        """Return a fake tensor for data that is written in the function itself."""
        with compat.without_modes():
            literal = real.item() if real.ndim == 0 else None
        if literal is not None:
            return torch.full((), literal, dtype=real.dtype, device=real.device)
        fake = self.untraced(Spec.of(real).empty)
        self.add_param(fake, self.root)
        self.constants.append(real)
        return fake.clone()

    def substitute(self, op: Operator, args: Args, kwargs: Kwargs) -> object:
        if op in LITERALS:
            return args[0].clone() if args[0] in self.values else self.constant(args[0])
        result = super().substitute(op, args, kwargs)
        if result is NotImplemented and any(type(x) in _SYMBOLIC for x in walk((args, kwargs))):
            return self._with_floats(op, args, kwargs)
        return result

    def add_node(self, op: Operator, args: Args, kwargs: Kwargs) -> object:
        result = super().add_node(op, args, kwargs)
        probe.require_real(op, args, kwargs, result)
        with self:
            self._write_through(written_by(op, args, kwargs))
        return result

    # Dynamic floats

    def float_tensor(self, x: float | torch.SymFloat) -> Tensor:
        """Return a number as a 0-d float64 tensor. A symbolic one that has none is specialized."""
        if isinstance(x, torch.SymFloat):
            tensor = self.floats.get(str(x))
            if tensor is not None and self.homes[self.values[tensor]] in self.open:
                return tensor
            x = float(x)
        return torch.full((), x, dtype=torch.float64, device="cpu")

    def _with_floats(self, op: Operator, args: Args, kwargs: Kwargs) -> object:
        """Trace an operator on symbolic floats, and pass them as tensors where it allows that."""
        dtypes = [tensor.dtype for tensor in tensors_in(args)]
        floats = [
            i
            for i, arg in enumerate(args)
            if isinstance(arg, torch.SymFloat) and takes_tensor(op, i, dtypes)
        ]
        # Any other is specialized: asking for its value adds a guard.
        args, kwargs = transform(
            lambda x: _SYMBOLIC[type(x)](x) if type(x) in _SYMBOLIC else x,
            ([self.float_tensor(x) if i in floats else x for i, x in enumerate(args)], kwargs),
        )
        return self.operate(str(op), floats, args, kwargs)

    def operate(self, name: str, floats: Sequence[int], args: Args, kwargs: Kwargs) -> object:
        op = find_operator(name)
        if not floats:
            return op(*args, **kwargs)
        node = self.prepare(op, args, kwargs)
        result = self.untraced(lambda: torch_ops.operate(name, floats, args, kwargs))
        self.complete(node, result)
        node.args = name, tuple(floats), node.args, node.kwargs
        node.op, node.kwargs = torch_ops.operate, {}
        self._write_through(written_by(op, args, kwargs))
        return result

    # Slices at a position that is a tensor, and slices with a negative step

    def pick(self, x: Tensor, axis: int, position: Tensor, length: int = 1) -> Tensor:
        position = position.to(x.device, torch.int64)
        position = torch.where(position < 0, position + x.shape[axis], position).reshape(1)
        if length > 1:
            position = position + torch.arange(length, device=x.device)
        load = functools.partial(x.index_select, axis, position)
        return self._copy(x, load, functools.partial(x.index_copy_, axis, position))

    def mirror(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        return self._copy(x, lambda: x.flip(list(axes)), lambda y: x.copy_(y.flip(list(axes))))

    def _copy(
        self, source: Tensor, load: Callable[[], Tensor], store: Callable[[Tensor], Tensor]
    ) -> Tensor:
        self._copies.append(_KeptCopy(load(), source, load, store))
        return self._copies[-1].copy

    def _write_through(self, written: Sequence[Tensor]) -> None:
        """Pass a change on from each slice to its source, and from each source to its slices."""
        if self._is_writing_through:
            return
        self._is_writing_through = True
        waiting = [x for x in self._copies if self.homes[self.values[x.copy]] in self.open]
        changed = [self.value_of(tensor).base for tensor in written]
        # The list grows in this loop, since each update is a change too.
        for base in changed:
            for pick in list(waiting):
                if self.values[pick.copy] is base:
                    target = pick.store(pick.copy)
                elif self.values[pick.source].base is base:
                    target = pick.copy.copy_(pick.load())
                else:
                    continue
                waiting = [other for other in waiting if other is not pick]
                changed.append(self.value_of(target).base)
        self._is_writing_through = False

    # NumPy's floating-point errors

    def for_numpy(self) -> None:
        self.tolerated = {}

    def tolerate(self, x: Tensor, ignored: str) -> None:
        assert self.tolerated is not None
        self.tolerated[self.value_of(x)] = ignored

    def mark_exit(self) -> None:
        self.open[-1].is_exit = True

    def require_finite(self, x: Tensor) -> None:
        self.append(primitives.require_finite, (x,)).effect = True

    @contextmanager
    def tentatively(self) -> Iterator[Callable[[], list[Node]]]:
        """Take back what is traced inside the block if that raises.

        Yields a function that returns the nodes so far. Those must have changed no older array.
        """
        nodes, count, copies = self.open[-1].nodes, len(self.open[-1].nodes), len(self._copies)
        try:
            yield lambda: nodes[count:]
        except BaseException:
            del nodes[count:], self._copies[copies:]
            raise

    # Calls to Python, and control flow

    def host_call(self, index: int, inputs: Args, likes: list[Like]) -> list[Tensor]:
        inputs = tuple(self.float_tensor(x) if type(x) is torch.SymFloat else x for x in inputs)
        tensors = [x.detach() if isinstance(x, Tensor) else torch.full((), x) for x in inputs]
        node = self.append(primitives.host_call, (index, tensors, likes))
        node.effect = True
        return [x.detach() for x in self._results(node, likes)]

    def open_block(self, params: Sequence[Tensor]) -> list[Tensor]:
        self.open.append(Block())
        substitutes = self._placeholders([like(x) for x in params])
        for x in substitutes:
            self.add_param(x, self.open[-1])
        return [x.clone() for x in substitutes]

    def close_while_loop(
        self, go: Tensor, carry: Sequence[Tensor], again: Tensor, new: Sequence[Tensor]
    ) -> list[Tensor]:
        body = self._close([again, *new])
        node = self.append(primitives.while_loop, (body, go, fresh(carry)))
        return self._results(node, [like(x) for x in carry])

    def close_scan(
        self, carry: Sequence[Tensor], xs: Sequence[Tensor], results: Sequence[Tensor]
    ) -> list[Tensor]:
        node = self.append(primitives.scan, (self._close(results), fresh(carry), fresh(xs)))
        ys = [([xs[0].shape[0], *y.shape], y.dtype, y.device) for y in results[len(carry) :]]
        return self._results(node, [*map(like, carry), *ys])

    def close_block(self, is_branch: bool) -> None:
        block = self.open.pop()
        if is_branch:
            self._branches.append(block)

    def close_cond(
        self, pred: Tensor, results: Sequence[Sequence[Tensor]], samples: Sequence[Samples]
    ) -> list[Tensor]:
        likes = joined(pred, results, samples)
        blocks, self._branches = self._branches[-2:], self._branches[:-2]
        for block, tensors, kinds in zip(blocks, results, samples, strict=True):
            self.open.append(block)
            # The plain call would give a result of another type, so it takes over in this branch.
            if self._has_fallback and any(
                is_widened(x if kind is None else kind, like)
                for x, kind, like in zip(tensors, kinds, likes, strict=True)
            ):
                torch_ops.expect(torch.zeros((), dtype=torch.bool))
            self._close(list(map(convert, tensors, likes)))
        return self._results(self.append(primitives.cond, (pred, *blocks)), likes)

    def _close(self, results: Sequence[Tensor]) -> Block:
        self.open[-1].results = [self.value_of(result) for result in fresh(results)]
        return self.open.pop()

    def _results(self, node: Node, likes: Sequence[Like]) -> list[Tensor]:
        results = self._placeholders(likes)
        self.bind(node, results)
        return results

    def _placeholders(self, likes: Sequence[Like]) -> list[Tensor]:
        """Return new contiguous tensors. They require grad because some decompositions ask."""

        def make() -> list[Tensor]:
            tensors = torch_ops.blanks(likes)
            return [
                x.requires_grad_(self.needs_grad and is_inexact(x.dtype)).clone() for x in tensors
            ]

        return self.untraced(make)


_SYMBOLIC = {torch.SymFloat: float, torch.SymBool: bool}
