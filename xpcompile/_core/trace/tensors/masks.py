"""Boolean masks, whose results have a size that depends on the data.

``x[mask]`` is kept as all of `x` together with the mask. Elementwise work, sums and ``y[mask] =
...`` can be done on that, whatever the number of true entries. Anything else materialises the
selection. The graph is then specialized on that number, unless an extension makes it dynamic.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from xpcompile._core.ir.blocks import Block, Value
from xpcompile._core.ir.operators import aten, is_inexact, is_mask, is_view, written_by
from xpcompile._core.ir.specs import Like, tensors_in
from xpcompile._core.ir.torch_ops import blanks, expect
from xpcompile._core.trace.extension import Finish
from xpcompile._core.util import compat
from xpcompile._core.util.aliases import Args, Kwargs
from xpcompile._core.util.compat import Operator
from xpcompile._core.util.containers import transform

if TYPE_CHECKING:
    from xpcompile._core.trace.tensors.tracer import TensorTracer

#: In the path of a trace, in place of a count: the graph is for masks that are all true.
ALL = "all"

# Graphs call these as nodes. An axis counts from the end, so that broadcasting leaves it alone.


def flatten(x: Tensor, mask: Tensor, axis: int) -> Tensor:
    """Return a copy of `x` in which the axes that `mask` covers are merged into `axis`."""
    flat = x.flatten(axis - mask.ndim + 1, axis)
    if not (flat.requires_grad and is_inexact(flat.dtype)):
        return flat.clone()
    # Work on the entries that are left out must not send them a gradient, which could be NaN.
    return torch.where(_along(mask, axis), flat, flat.detach())


def _along(mask: Tensor, axis: int) -> Tensor:
    return mask.reshape(-1, *[1] * (-axis - 1))


def positions(mask: Tensor, count: int) -> Tensor:
    """Return ``mask.nonzero()``, and check that it has `count` rows."""
    expect(mask.count_nonzero() == count)
    if count == 0:
        return mask.new_zeros((0, mask.ndim), dtype=torch.int64)
    return torch.nonzero_static(mask, size=count, fill_value=0)


def all_positions(mask: Tensor) -> Tensor:
    """Return ``mask.nonzero()`` for a vector, and check that all of it is true."""
    expect(mask.all())
    return torch.arange(mask.shape[0], device=mask.device)[:, None]


def own_copy(found: Tensor) -> Tensor:
    """Copy positions that the function may change, in the layout that ``nonzero`` gives."""
    return found.mT.clone(memory_format=torch.contiguous_format).mT


def flat_copy(mask: Tensor) -> Tensor:
    return mask.flatten().clone()


def select(full: Tensor, found: Tensor, axis: int) -> Tensor:
    return full.index_select(axis, found[:, 0])


def put(x: Tensor, mask: Tensor, axis: int, values: Tensor) -> None:
    """Do ``x[mask] = values``, where `values` has an entry for the false positions too."""
    flat = x.flatten(axis - mask.ndim + 1, axis)
    x.copy_(torch.where(_along(mask, axis), values.to(x.device), flat).reshape(x.shape))


def same_masks(a: Tensor, b: Tensor) -> None:
    expect((a.reshape(-1) == b.reshape(-1)).all())


def reduce(name: str, full: Tensor, mask: Tensor) -> object:
    """Apply the reduction called `name` to the entries of `full` where `mask` is true."""
    if name.endswith(("max", "min")):
        expect(mask.any())
        kept = torch.where(mask, full, full[mask.int().argmax().reshape(1)])
        return kept.amax() if name.endswith("max") else kept.amin()
    kept = full.masked_fill(~mask, name in ("all", "prod"))
    return kept.sum() / mask.sum().to(kept.real.dtype) if name == "mean" else getattr(kept, name)()


_INDEXING = (aten.index.Tensor, aten.index_put_.default, aten.index_put.default)
_REDUCTIONS = ("all", "amax", "amin", "any", "max", "mean", "min", "prod", "sum")
_ELEMENTWISE = (compat.CAST, aten.clone.default, aten.detach.default, aten.alias.default)
_LIKE = (aten.empty_like, aten.full_like, aten.ones_like, aten.zeros_like)


def is_elementwise(op: Operator) -> bool:
    return torch.Tag.pointwise in op.tags or op in _ELEMENTWISE or op.overloadpacket in _LIKE


@dataclass(eq=False)
class Selection:
    """``x[mask]`` in a graph: all of `x`, and the mask that selects along `axis`."""

    full: Value
    #: The flat mask in the graph, and a copy of its data in this call.
    mask: Value
    data: Tensor
    axis: int
    block: Block
    #: For a view of another selection: that one, and the operators that lead from it.
    owner: Selection | None = None
    views: tuple[Operator, ...] = ()


class Masks:
    """Traces the operators that take a mask or a `Selection`."""

    def __init__(self, tracer: TensorTracer) -> None:
        self.tracer = tracer
        self.selections: Any = WeakIdKeyDictionary()

    def materialise(self, tensor: Tensor) -> Value | None:
        """Return the value of a selection with its true size, or ``None`` if `tensor` is none."""
        selection = self.selections.get(tensor)
        if selection is None:
            return None
        tracer, owner = self.tracer, selection.owner or selection
        with tracer.inside(owner.block), tracer.run.pause():
            found = self._find(owner.mask, owner.data, tensor.shape[owner.axis])
            whole = tracer.compute(select, owner.full, found, owner.axis)
            for other, each in list(self.selections.items()):
                if (each.owner or each) is owner:
                    del self.selections[other]
                    tracer.values[other] = functools.reduce(self._viewed, each.views, whole)
        value: Value = tracer.values[tensor]
        return value

    def _viewed(self, value: Value, op: Operator) -> Value:
        return self.tracer.compute(op, value)

    def begin(self, op: Operator, args: Args, kwargs: Kwargs) -> Finish | None:
        """Return what to do with an operator's result, or ``None`` to trace it as usual."""
        tracer = self.tracer
        if op is aten.nonzero.default:
            return lambda result: self._define(result, self._positions(args[0]))
        if op is aten.masked_select.default and args[0].shape == args[1].shape:
            return functools.partial(self._select, args[0], args[1], -1)
        if op in _INDEXING and any(map(is_mask, args[1])):
            return self._index(op, args, kwargs)
        operands = tensors_in((args, kwargs))
        selected = [self.selections[x] for x in operands if x in self.selections]
        if not selected or (tracer.needs_grad and not torch.is_grad_enabled()):
            return None
        name, returns_one = op.overloadpacket.__name__, len(compat.schema(op).returns) == 1
        is_of_vector = [x.ndim for x in operands] == [1] and returns_one
        if name in _REDUCTIONS and is_of_vector and not any((*args[2:], *kwargs.values())):
            (only,) = selected
            return lambda y: self._define(y, tracer.compute(reduce, name, only.full, only.mask))
        if is_elementwise(op):
            finish = self._elementwise(op, args, kwargs, selected[0])
            return finish if returns_one else None
        return None

    def _define(self, tensor: Tensor, value: Value) -> None:
        self.tracer.values[tensor] = value

    def _positions(self, mask: Tensor) -> Value:
        tracer, count = self.tracer, int(mask.count_nonzero())
        if tracer.is_constant(mask):
            return tracer.compute(positions, mask, count)
        return tracer.compute(own_copy, self._find(tracer.value_of(mask), mask, count))

    def _find(self, mask: Value, real: Tensor, count: int) -> Value:
        """Return the positions where a mask is true. Their count is guarded unless hoisted."""
        tracer = self.tracer
        like: Like = [count, real.ndim], torch.int64, real.device
        if found := tracer.hoist((Tensor.nonzero, (mask,), {}), blanks([like])):
            return found[0]
        tracer.reads.library_loops.require_fixed_length()
        if count and count == real.numel() and real.ndim == 1:  # As when no value is missing.
            tracer.run.note_path(ALL)
            return tracer.compute(all_positions, mask)
        tracer.run.note_path(count)
        return tracer.compute(positions, mask, count)

    def _select(self, x: Tensor, mask: Tensor, axis: int, result: Tensor) -> None:
        tracer = self.tracer
        full = tracer.compute(flatten, tracer.detached(x), mask, axis)
        copy = tracer.compute(flat_copy, mask)
        tracer.run.notes.has_masks = True
        self.selections[result] = Selection(full, copy, flat_copy(mask), axis, tracer.open[-1])

    def _index(self, op: Operator, args: Args, kwargs: Kwargs) -> Finish:
        tracer = self.tracer
        x, (*before, mask) = args[:2]
        if mask is not None and mask.dtype == torch.bool and not tensors_in(before):
            axis = len(before) + mask.ndim - 1 - x.ndim
            if op is aten.index.Tensor:
                return functools.partial(self._select, x, mask, axis)
            accumulates = any(args[3:]) or kwargs.get("accumulate")
            tracks = torch.is_grad_enabled() or not tracer.needs_grad
            if op is aten.index_put_.default and not accumulates and tracks:
                target = tracer.writable(x)
                values = self._aligned(args[2], mask, tracer.value_of(mask), axis)
                if values is not None and args[2].ndim <= x.ndim - mask.ndim + 1:
                    tracer.append(put, (x, mask, axis, values)).writes = [target]
                    tracer.run.notes.has_masks = True
                    return lambda result: tracer.vary(target)
        indices = []
        for index in args[1]:
            if not is_mask(index):
                indices.append(index)
                continue
            found = self._positions(index)
            indices += [tracer.compute(aten.select.int, found, 1, i) for i in range(index.ndim)]
        node = tracer.prepare(op, (x, indices, *args[2:]), kwargs)
        for value in node.writes:
            tracer.vary(value)
        return functools.partial(tracer.complete, node)

    def _aligned(self, x: Tensor, data: Tensor, mask: Value, axis: int) -> Tensor | Value | None:
        """Return an operand for the full array, or ``None`` if it only fits the selection."""
        selection: Selection | None = self.selections.get(x)
        if selection is None:
            return x if x.ndim < -axis or x.shape[axis] == 1 else None
        if selection.axis != axis or not torch.equal(selection.data, data.flatten()):
            return None
        if selection.mask is not mask:
            self.tracer.append(same_masks, (selection.mask, mask))
        return selection.full

    def _elementwise(
        self, op: Operator, args: Args, kwargs: Kwargs, first: Selection
    ) -> Finish | None:
        tracer, selections, block = self.tracer, self.selections, self.tracer.open[-1]
        operands, written = tensors_in((args, kwargs)), written_by(op, args, kwargs)
        if any(x not in selections or selections[x].block is not block for x in written):
            return None
        if tracer.needs_grad and any(x.requires_grad and x not in selections for x in operands):
            return None
        full = {id(x): self._aligned(x, first.data, first.mask, first.axis) for x in operands}
        if any(value is None for value in full.values()):
            return None
        args, kwargs = transform(lambda x: full.get(id(x), x), (args, kwargs))
        if written:
            tracer.append(op, args, kwargs).writes = [selections[x].full for x in written]
            return lambda result: None
        value = tracer.compute(op, *args, **kwargs)
        made = Selection(value, first.mask, first.data, first.axis, block)
        if is_view(op):
            made.owner, made.views = first.owner or first, (*first.views, op)

        return lambda result: selections.__setitem__(result, made)
