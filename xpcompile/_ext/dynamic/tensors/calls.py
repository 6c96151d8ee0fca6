"""Keeps the calls of torch's Python API as nodes, in the place of their ATen operations.

Torch's C++ bakes sizes into the operations that it issues. Dynamo can trace the calls themselves
again with symbolic sizes.
"""

import math
import re
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xpcompile._core.ir import primitives
from xpcompile._core.ir.blocks import Node, Value, values_in
from xpcompile._core.ir.operators import (
    CONSTRUCTORS,
    aten,
    by_name,
    is_operator,
    is_position,
    pick_positions,
)
from xpcompile._core.ir.specs import tensors_in
from xpcompile._core.trace.extension import Proceed
from xpcompile._core.trace.tensors import masks
from xpcompile._core.util import bytecode, compat, interrupts
from xpcompile._core.util.aliases import Args, Function, Kwargs
from xpcompile._core.util.containers import transform, walk
from xpcompile._ext.dynamic import nodes
from xpcompile._ext.dynamic.arithmetic import MAX_INTEGER
from xpcompile._ext.dynamic.integers import has_proxies, untraced
from xpcompile._ext.dynamic.proxies import NumberProxy, is_data_dependent
from xpcompile._ext.dynamic.tensors import ops, scalars
from xpcompile._ext.dynamic.tensors.symbolic import TorchSymbolicTracer

_SIZES = ("shape", "size", "numel", "nelement", "__len__")
#: Their results depend on sizes in a way that is not traced.
_LAYOUTS = ("stride", "is_contiguous", "dim_order", "nbytes")
#: The number of their results depends on a size.
_SPLITS = ("chunk", "split")
_NARROW = (torch.uint8, torch.int8, torch.int16, torch.int32)
_PRINTABLE = (
    *(Value, type(None), bool, int, float, complex, str),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)
#: The nodes that bring a size or a selection into the graph, in the middle of some call.
_PLUMBING = (
    *(nodes.note_size, primitives.length, *primitives.ON_SIZES),
    *(masks.select, masks.all_positions),
)


class DynamicCalls:
    """Intercepts the calls of one trace. `proceed` hands one on to the core's interceptor."""

    def __init__(self, symbolic: TorchSymbolicTracer) -> None:
        self.symbolic, self.tracer = symbolic, symbolic.tracer
        self._default_dtype = torch.get_default_dtype()
        #: Whether a call is being intercepted, which takes care of the sizes in its operations.
        self.is_in_call = False

    def intercept(self, proceed: Proceed, func: Any, args: Args, kwargs: Kwargs) -> object:
        tracer, self._proceed = self.tracer, proceed
        if not tracer.run.active:
            return proceed(func, *untraced((args, kwargs)))
        has_numbers = has_proxies((args, kwargs))
        name = getattr(func, "__name__", "")
        name = getattr(func.__self__, "__name__", "") if name == "__get__" else name
        was_in_call, self.is_in_call = self.is_in_call, True
        try:
            result = self._special(func, name, args, kwargs, has_numbers)
            if result is not NotImplemented:
                return result
            if has_numbers:
                changed = tracer.run.attempt(
                    scalars.with_tensors, self.symbolic, func, args, kwargs
                )
                args, kwargs = changed or (args, kwargs)
            if name in ("__getitem__", "__setitem__") and any(map(is_position, walk(args[1]))):
                args = *pick_positions(args[0], args[1], tracer.interceptor.pick), *args[2:]
            with self.symbolic.integers.tracing((args, kwargs)):
                return self._call(func, name, args, kwargs)
        finally:
            self.is_in_call = was_in_call

    def _special(
        self, func: Function, name: str, args: Args, kwargs: Kwargs, has_numbers: bool
    ) -> object:
        """Handle a call that reads sizes or numbers, or makes a tensor of numbers.

        Returns `NotImplemented` if the call is to be traced like any other.
        """
        tracer, symbolic = self.tracer, self.symbolic
        if name in _SIZES:
            return self._size(name, *args, **kwargs)
        known = symbolic.integers.number_in(args[0]) if name == "item" else None
        if known is not None and (is_data_dependent(known) or abs(known) < MAX_INTEGER):
            return known
        if name == "item" and symbolic.dynamic_reads and not tracer.is_constant(args[0]):
            with tracer.run.pause():
                number = func(*args)
            if type(number) is float or (type(number) is int and abs(number) < MAX_INTEGER):
                holder = tracer.run.attempt(tracer.compute, nodes.read_number, args[0])
                return number if holder is None else symbolic.from_data(number, holder)
        elif name == "result_type":
            return func(*untraced(args), **kwargs)
        elif has_numbers and name in (*CONSTRUCTORS, "new_tensor", *scalars.FILLS):
            return self._of_numbers(func, name, args, kwargs)
        elif has_numbers and name == "arange" and kwargs.get("dtype") in _NARROW:
            info = torch.iinfo(kwargs["dtype"])  # Beyond it, one raises and another wraps around.
            if not all(info.min <= x <= info.max for x in args if symbolic.owns(x)):
                symbolic.specialized(args)
        elif name in _LAYOUTS:
            symbolic.specialize_all()
        elif name in ("equal", "is_same_size"):
            bool(self._size("shape", args[0]) == self._size("shape", args[1]))  # Adds the guards.
        return NotImplemented

    def _size(self, name: str, tensor: Tensor, dim: int | None = None) -> Any:
        tracer = self.tracer
        if tensor in tracer.masks.selections:
            frame = tracer.run.caller()
            if bytecode.compares_with_empty_tuple(frame.f_code, frame.f_lasti):
                return NotImplemented
        shape = tracer.run.attempt(self.symbolic.shape_of, tensor)
        if shape is None or (not shape and (name == "__len__" or dim is not None)):
            return NotImplemented
        if name == "__len__":
            return int(shape[0])
        if name in ("numel", "nelement"):
            return math.prod(shape)
        if name == "shape":
            self.symbolic.note_set_of_shapes(tracer.run.caller(), shape)
        return shape if dim is None else shape[dim]

    def _of_numbers(self, func: Function, name: str, args: Args, kwargs: Kwargs) -> object:
        """Return a new tensor whose data has dynamic numbers in it, or `NotImplemented`."""
        position = scalars.FILLS.get(name, int(name == "new_tensor"))
        data = args[position] if position < len(args) else kwargs.get("fill_value")
        leaves = list(walk(data))
        with self.tracer.run.pause():
            real = func(*untraced(args), **untraced(kwargs))
        numbers = [x for x in leaves if isinstance(x, NumberProxy)]
        if (
            not numbers
            or real.requires_grad
            or len(leaves) != (1 if name in scalars.FILLS else real.numel())
        ):
            return NotImplemented
        if not all(scalars.fits(x, real.dtype) for x in numbers):
            return NotImplemented
        options = {"dtype": real.dtype, "device": real.device}
        items = [
            x.detach().to(**options).reshape(())
            if isinstance(x, Tensor)
            else scalars.as_tensor(self.symbolic, x, real)
            for x in leaves
        ]
        if name not in scalars.FILLS:
            with self.symbolic.integers.tracing(items):
                return torch.stack(items).reshape(real.shape) if real.ndim else items[0]
        if not real.ndim:
            return items[0]
        zeros = (*args[:position], 0, *args[position + 1 :]) if position < len(args) else args
        keywords = (
            kwargs | {"dtype": real.dtype} | ({} if position < len(args) else {"fill_value": 0})
        )
        return self._call(
            Tensor.copy_, "copy_", (self._call(func, name, zeros, keywords), *items), {}
        )

    def _call(self, func: Function, name: str, args: Args, kwargs: Kwargs) -> Any:
        """Run a call, and leave nodes for it that are valid for any size, or else specialize it."""
        tracer = self.tracer
        block, reads = tracer.open[-1], len(tracer.run.notes.path)
        start, has_numbers = len(block.nodes), has_proxies((args, kwargs))
        operands = tensors_in((args, kwargs))
        are_fixed = all(not x.ndim or tracer.is_constant(x) for x in operands)
        before = [tracer.values.get(x) for x in operands]
        try:
            result = self._proceed(func, *untraced((args, kwargs)))
        except Exception as error:  # The function may catch it.
            interrupts.reraise(error)
            tracer.run.attempt(self._specialize, args, kwargs)
            raise
        if not tracer.run.active or not (
            has_numbers or (self.symbolic.size_origins and not are_fixed)
        ):
            return result
        inner = block.nodes[start:]
        if not (inner or has_numbers or (tensors_in(result) and _may_broadcast(args, kwargs))):
            return result
        if name == "unbind":
            axis = args[1] if args[1:] else kwargs.get("dim", 0)
            self.symbolic.specialize_now(self._size("size", args[0], axis))
        elif any(word in name for word in _SPLITS):
            tracer.run.attempt(self._specialize, args, kwargs)
        is_rebound = any(
            a not in (None, tracer.values.get(x)) for a, x in zip(before, operands, strict=True)
        )
        # One node can replace the operations only if the call has done nothing but run them.
        is_ordinary = (
            set(tracer.run.notes.path[reads:]) <= {repr(masks.ALL)}
            and not is_rebound
            and not any(x in tracer.masks.selections for x in (*operands, *tensors_in(result)))
            and all(is_operator(node.op) or node.op in _PLUMBING for node in inner)
            and torch.get_default_dtype() == self._default_dtype
        )
        if not (is_ordinary and tracer.run.attempt(self._keep, func, args, kwargs, result, start)):
            self.symbolic.specialize_now((args, kwargs))
            if is_rebound or not _are_for_any_size(inner, args):
                tracer.run.attempt(self._specialize, args, kwargs)
        return result

    def _specialize(self, args: Args, kwargs: Kwargs) -> None:
        self.symbolic.specialize_now((args, kwargs))
        self.symbolic.specialize_shapes((args, kwargs))

    def _keep(self, func: Function, args: Args, kwargs: Kwargs, result: object, start: int) -> bool:
        """Replace the call's ATen operations by one node, and return whether that was possible."""
        tracer, name = self.tracer, ops.name_of(func)
        block, results = tracer.open[-1], tensors_in(result)
        inner = [node for node in block.nodes[start:] if node.op not in _PLUMBING]
        made = {value for node in inner for value in values_in(node.result)}
        values = [tracer.value_of(y) for y in results]
        own = [value.base for value in values if value.base in made]
        if name is None or len(set(own)) < len(own) or not (results or result is None):
            return False
        if name.endswith("etitem__"):
            args = args[0], _as_data(args[1]), *args[2:]
        if func in compat.device_constructors():  # The worker has no default device.
            kwargs = kwargs | {"device": results[0].device}
        if not all(isinstance(x, (Tensor, np.number, *_PRINTABLE)) for x in walk((args, kwargs))):
            return False
        block.nodes[start:] = [node for node in block.nodes[start:] if node.op in _PLUMBING]
        tracer.size -= len(inner)
        node = tracer.append(ops.call, (name, *transform(self._operand, (args, kwargs))))
        node.effect = any(x.effect for x in inner)
        node.writes = [x.base for each in inner for x in each.writes if x.base not in made]
        outputs = [value if value in made else tracer.new_value(None) for value in values]
        node.result = tuple(outputs) or None
        for output, value in zip(outputs, values, strict=True):
            if value not in made:
                tracer.append(ops.same_shape, (output, value))
            elif value.base in made:
                value.base, value.view = value, None
            else:
                value.view = node
        for value in (*outputs, *node.writes):
            tracer.vary(value)
        return True

    def _operand(self, leaf: object) -> object:
        if isinstance(leaf, NumberProxy) and isinstance(leaf, (int, np.integer)):
            return self.symbolic.size_in_graph(leaf)
        leaf = self.symbolic.specialize_now(leaf)
        if isinstance(leaf, Tensor) and self.tracer.needs_grad and not torch.is_grad_enabled():
            return self.tracer.without_grad(leaf)
        return leaf.item() if isinstance(leaf, np.number) else leaf


def _as_data(index: object) -> object:
    """Return an index in the form that `ops.call` takes."""
    if type(index) is tuple:
        return tuple(map(_as_data, index))
    if type(index) is slice:
        return {"start": index.start, "stop": index.stop, "step": index.step}
    return "..." if index is ... else index


def _may_broadcast(args: Args, kwargs: Kwargs) -> bool:
    """Return whether a call that has done nothing might do something for other sizes."""
    leaves = list(walk((args, kwargs)))[1:]
    return any(isinstance(x, (Tensor, np.integer, slice)) or type(x) is int for x in leaves)


def _are_for_any_size(inner: list[Node], args: Args) -> bool:
    """Return whether the nodes of a call with a mask, a host call or a read have no fixed size."""
    if any(type(x) is slice and x != slice(None) for x in walk(args)):
        return False
    for node in inner:
        if is_operator(node.op) and node.op is not aten.select.int:
            given = by_name(node.op, node.args, node.kwargs)
            # The types of a schema's arguments print as `int` either way.
            sizes = re.findall(r"SymInt\S* (\w+)", str(compat.schema(node.op)))
            if any(given.get(name) not in ([], None) for name in sizes):
                return False
    return any(not is_operator(node.op) for node in inner) or all(map(_is_elementwise, inner))


def _is_elementwise(node: Node) -> bool:
    return masks.is_elementwise(node.op) or node.op is aten.full.default
