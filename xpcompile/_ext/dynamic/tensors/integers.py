"""Traces small tensors that are made of dynamic integers, as in ``xp.sum(xp.asarray(shapes))``.

Each has an array of proxies beside it. So Python can read a size from it that the prologue
computes, with no operation of torch's before the graph.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from xpcompile._core.ir.operators import aten, is_view, packet_of, packets
from xpcompile._core.ir.specs import tensors_in
from xpcompile._core.trace.tensors.tracer import TensorTracer
from xpcompile._core.util.aliases import Args, Array, Function, Kwargs
from xpcompile._core.util.compat import Operator
from xpcompile._core.util.containers import transform
from xpcompile._ext.dynamic.integers import MAX_ITEMS, has_proxies

#: Beside views, these only move elements.
_MOVING = packets("cat clone flip stack")
#: Where torch's integers wrap around on the way, these still agree on a result that is in range.
_ARITHMETIC: dict[Operator, Function] = {
    aten.add.Tensor: np.add,
    aten.sub.Tensor: np.subtract,
    aten.mul.Tensor: np.multiply,
    aten.neg.default: np.negative,
    aten.sum.default: np.sum,
    aten.prod.default: np.prod,
    aten.cumsum.default: np.cumsum,
    aten.sum.dim_IntList: lambda x, axes, keep=False: np.sum(
        x, tuple(axes or ()) or None, keepdims=keep
    ),
}
_ALONG_AXES = aten.cumsum.default, aten.sum.dim_IntList


class IntegerTensors:
    """Keeps an array of proxies for each such tensor, and repeats its operations on that."""

    def __init__(self, tracer: TensorTracer) -> None:
        self._tracer = tracer
        self._items: Any = WeakIdKeyDictionary()
        #: Whether all operands of the running torch call are known, so that its result can be too.
        self.cover_call = False

    def add(self, tensor: Tensor, number: object) -> None:
        """Register a 0-d tensor that has just been made from the proxy for an `int`."""
        self._items[tensor] = np.fromiter([number], object, 1).reshape(())

    def number_in(self, tensor: Tensor) -> Any:
        """Return ``tensor.item()`` as a proxy or a constant, or ``None`` if it is not known."""
        return self._items[tensor].item() if tensor in self._items else None

    def covers(self, tensors: list[Tensor]) -> bool:
        """Return whether their sizes are fixed, their elements known, and some of those dynamic."""
        are_known = all(x in self._items or self._tracer.is_constant(x) for x in tensors)
        return are_known and any(x in self._items for x in tensors)

    @contextmanager
    def tracing(self, arguments: object) -> Iterator[None]:
        """Set `cover_call` during a torch call, whose operators do not show what is dynamic."""
        is_known = self._items and self.covers(tensors_in(arguments))
        self.cover_call = bool(is_known) and not has_proxies(arguments)
        try:
            yield
        finally:
            self.cover_call = False

    def forget(self) -> None:
        """Forget all tensors before an integer tensor is changed, since any may be a view of it."""
        self._items.clear()

    def note(self, op: Operator, args: Args, kwargs: Kwargs, result: object) -> None:
        """Repeat on the proxies an operator that has just run, if it is understood."""
        operands, results = tensors_in((args, kwargs)), tensors_in(result)
        if not self.covers(operands) or not all(
            x.dtype == torch.int64 and x.numel() <= MAX_ITEMS for x in (*operands, *results)
        ):
            return
        if op in _ARITHMETIC and not kwargs and (operands[0].ndim or op not in _ALONG_AXES):
            items = transform(lambda x: self._array(x) if isinstance(x, Tensor) else x, args)
            with self._tracer.run.resumed():
                found = [_ARITHMETIC[op](*items)]
        elif (is_view(op) or packet_of(op) in _MOVING) and packet_of(op) is not aten.as_strided:
            found = self._moved(op, args, kwargs)
        else:
            return
        for tensor, array in zip(results, found, strict=True):
            flat = array.flat if type(array) is np.ndarray else [array]
            self._items[tensor] = np.fromiter(flat, object, tensor.numel()).reshape(tensor.shape)

    def _array(self, tensor: Tensor) -> Array:
        if tensor in self._items:
            return self._items[tensor]
        return np.array(tensor.tolist(), object).reshape(tensor.shape)

    def _moved(self, op: Operator, args: Args, kwargs: Kwargs) -> list[Array]:
        """Return the items of each result, found by running the operator on their positions."""
        pool: list[object] = []

        def numbered(x: object) -> object:
            if not isinstance(x, Tensor):
                return x
            pool.extend(self._array(x).flat)
            return torch.arange(len(pool) - x.numel(), len(pool), device="cpu").reshape(x.shape)

        results = tensors_in(op(*transform(numbered, args), **kwargs))
        items = np.fromiter(pool, object, len(pool))
        return [items[y.flatten().tolist()] for y in results]
