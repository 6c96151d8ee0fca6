"""The recorder and the interceptor of a general recording."""

import math
import re
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xpcompile._core.ir import expressions as ex
from xpcompile._core.ir import primitives
from xpcompile._core.ir.blocks import Like, Node, Value, like, tensors_in, values_in
from xpcompile._core.ir.operators import (
    CONSTRUCTORS,
    aten,
    by_name,
    is_inexact,
    is_operator,
    is_position,
    pick_positions,
    written_by,
)
from xpcompile._core.ir.template import hole
from xpcompile._core.runtime.host import SizeOf, outline
from xpcompile._core.state.templates import Call
from xpcompile._core.state.walk import State
from xpcompile._core.trace import masks
from xpcompile._core.trace.host_calls import HostCallFinder
from xpcompile._core.trace.interceptor import Interceptor
from xpcompile._core.trace.tracer import Tracer
from xpcompile._core.trace.unwatched import unwatched
from xpcompile._core.util import bytecode, compat, interrupts
from xpcompile._core.util.aliases import Args, Function, Kwargs
from xpcompile._core.util.compat import Operator
from xpcompile._core.util.containers import transform, walk
from xpcompile._core.util.origin import Overlay
from xpcompile._ext.dynamic.arithmetic import MAX_INTEGER
from xpcompile._ext.dynamic.integers import Items, has_proxies, untraced_value
from xpcompile._ext.dynamic.proxies import NumberProxy, symbol_of
from xpcompile._ext.dynamic.tensors import ops, scalars
from xpcompile._ext.dynamic.tensors.symbolic import TorchSymbolicTracer

_SIZES = ("shape", "size", "numel", "nelement", "__len__")
#: What these say depends on sizes in a way that is not followed.
_LAYOUTS = ("stride", "is_contiguous", "dim_order", "nbytes")
#: The number of their results depends on a size.
_SPLITS = ("chunk", "split")
_NARROW = (torch.uint8, torch.int8, torch.int16, torch.int32)
_PRINTABLE = (
    *(Value, type(None), bool, int, float, complex, str),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)
#: The steps that bring a size or a selection into the graph, in the middle of some call.
_PLUMBING = (
    *(ops.note_size, ops.length, *ops.ON_SIZES),
    *(masks.select, masks.all_positions, masks.finite_where, primitives.tolerate),
)


class GeneralRecorder(Tracer):
    def __init__(
        self, state: State, entry: FrameType, symbolic: TorchSymbolicTracer, *, needs_grad: bool
    ) -> None:
        super().__init__(state, entry, needs_grad=needs_grad)
        self.symbolic, self.clones = symbolic, symbolic.substitution
        #: Whether the interceptor will see to the sizes in the operations that come now.
        self.is_in_call = False
        symbolic.attach(self)

    def value_of(self, leaf: object) -> Any:
        return self.specialized(leaf) if isinstance(leaf, NumberProxy) else super().value_of(leaf)

    def specialized(self, value: object) -> Any:
        """As the follower's, but also while the recorder is at work."""
        with self.resumed():
            return self.symbolic.specialized(value)

    def specialize_shapes(self, value: object) -> None:
        with self.resumed():
            self.specialized([self.symbolic.shape_of(x) for x in tensors_in(value)])

    def _begin(self, op: Operator, args: Args, kwargs: Kwargs) -> masks.Finish:
        if not self.is_in_call:
            self.specialize_shapes((args, kwargs))
        integers, finish = self.symbolic.integers, super()._begin(op, args, kwargs)
        if any(not is_inexact(x.dtype) for x in written_by(op, args, kwargs)):
            integers.forget()

        def finish_both(result: object) -> None:
            finish(result)
            integers.note(op, args, kwargs, result)

        return finish_both if integers.are_enough else finish

    def before_graph(self, call: Call, likes: list[Like]) -> list[Value] | None:
        with self.resumed():
            return self.symbolic.before_graph(call, likes)

    def note_users_call(self, frame: FrameType) -> None:
        if not isinstance(frame.f_globals, Overlay) and bytecode.loads(frame.f_code, "type"):
            with self.resumed():
                self.symbolic.specialize_all()

    def mark(self) -> tuple[int, ...]:
        return *super().mark(), len(self.symbolic.prologue.specializations)

    def forget_reads(self, mark: tuple[int, ...]) -> None:
        super().forget_reads(mark)
        del self.symbolic.prologue.specializations[mark[-1] :]

    def emit_special(self, item: object, place: Function, emit: Function) -> ex.Expression | None:
        if (spelled := super().emit_special(item, place, emit)) is not None:
            return spelled
        if type(item) is torch.Size and has_proxies(item):
            return ex.call(torch.Size, ex.display(tuple, map(emit, item)))
        if isinstance(item, Items) and self.state.fact_of(item) is None:
            with self.resumed():
                return ex.method(np.array(item), "copy")
        number = symbol_of(item)
        if number is None or not self.symbolic.owns(item):
            return None if number is None else ex.Constant(number.value)
        if number.holder is None:
            return ex.Variable(number.name)
        return ex.call(type(number.value), ex.method(hole(place(number.holder)), "item"))

    def host_outline(self, inputs: list[Any], result: object) -> tuple[tuple[object], list[Like]]:
        """A size of a result is taken to be that of an input. Each run checks whether it is."""
        known: dict[object, tuple[SizeOf, object]] = {}
        likes: list[Any] = [like(y) for y in tensors_in(result)]
        with self.resumed():
            for i, x in enumerate(inputs):
                for axis, size in enumerate(
                    self.symbolic.shape_of(x) if isinstance(x, Tensor) else ()
                ):
                    if (number := symbol_of(size)) is not None:
                        known.setdefault(number.value, (SizeOf(i, axis), size))
            for sizes, _, _ in likes:
                for axis, size in enumerate(sizes):
                    if size in known:
                        sizes[axis] = self.symbolic.size_in_graph(known[size][1])
        return outline(result, {size: of for size, (of, _) in known.items()}), likes


class GeneralInterceptor(Interceptor):
    tracer: GeneralRecorder

    def __init__(self, tracer: GeneralRecorder, host_call_finder: HostCallFinder) -> None:
        super().__init__(tracer, host_call_finder)
        self.symbolic = tracer.symbolic
        self._default_dtype = torch.get_default_dtype()

    @unwatched
    def __torch_function__(
        self, func: Any, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        tracer, kwargs = self.tracer, kwargs or {}
        has_numbers = has_proxies((args, kwargs))
        if not tracer.active:
            return self.intercept(func, *(_real((args, kwargs)) if has_numbers else (args, kwargs)))
        name = getattr(func, "__name__", "")
        name = getattr(func.__self__, "__name__", "") if name == "__get__" else name
        was_in_call, tracer.is_in_call = tracer.is_in_call, True
        try:
            result = self._special(func, name, args, kwargs, has_numbers)
            if result is not NotImplemented:
                return result
            if has_numbers:
                changed = tracer.attempt(scalars.with_tensors, self.symbolic, func, args, kwargs)
                args, kwargs = changed or (args, kwargs)
            if name in ("__getitem__", "__setitem__") and any(map(is_position, walk(args[1]))):
                args = *pick_positions(args[0], args[1], self._pick), *args[2:]
            with self.symbolic.integers.following((args, kwargs)):
                return self._call(func, name, args, kwargs)
        finally:
            tracer.is_in_call = was_in_call

    def _special(
        self, func: Function, name: str, args: Args, kwargs: Kwargs, has_numbers: bool
    ) -> object:
        """The result of a call that reads sizes or numbers, or makes a tensor of numbers."""
        tracer, symbolic = self.tracer, self.symbolic
        if name in _SIZES:
            return self._size(name, *args, **kwargs)
        known = symbolic.integers.number_in(args[0]) if name == "item" else None
        if known is not None and abs(known) < MAX_INTEGER:
            return known
        if name == "item" and symbolic.dynamic_reads and not tracer.is_constant(args[0]):
            with tracer.pause():
                number = func(*args)
            if type(number) is float or (type(number) is int and abs(number) < MAX_INTEGER):
                holder = tracer.attempt(tracer.compute, ops.read_number, args[0])
                return number if holder is None else symbolic.from_data(number, holder)
        elif name == "result_type":
            return func(*_real(args), **kwargs)
        elif has_numbers and name in (*CONSTRUCTORS, "new_tensor", *scalars.FILLS):
            return self._of_numbers(func, name, args, kwargs)
        elif has_numbers and name == "arange" and kwargs.get("dtype") in _NARROW:
            info = torch.iinfo(kwargs["dtype"])  # Beyond it, one raises and another wraps around.
            if not all(info.min <= x <= info.max for x in args if symbolic.owns(x)):
                symbolic.specialized(args)
        elif name in _LAYOUTS:
            symbolic.specialize_all()
        elif name in ("equal", "is_same_size"):
            bool(self._size("shape", args[0]) == self._size("shape", args[1]))
        return NotImplemented

    def _size(self, name: str, tensor: Tensor, dim: int | None = None) -> Any:
        tracer = self.tracer
        if tensor in tracer.masks.selections:
            frame = tracer.caller()
            if bytecode.compares_with_empty_tuple(frame.f_code, frame.f_lasti):
                return NotImplemented
        shape = tracer.attempt(self.symbolic.shape_of, tensor)
        if shape is None or (not shape and (name == "__len__" or dim is not None)):
            return NotImplemented
        if name == "__len__":
            return int(shape[0])
        if name in ("numel", "nelement"):
            return math.prod(shape)
        if name == "shape":
            self.symbolic.note_set_of_shapes(tracer.caller(), shape)
        return shape if dim is None else shape[dim]

    def _of_numbers(self, func: Function, name: str, args: Args, kwargs: Kwargs) -> object:
        """A new tensor whose data has followed numbers in it."""
        position = scalars.FILLS.get(name, int(name == "new_tensor"))
        data = args[position] if position < len(args) else kwargs.get("fill_value")
        leaves = list(walk(data))
        with self.tracer.pause():
            real = func(*_real(args), **_real(kwargs))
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
            with self.symbolic.integers.following(items):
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
        """Run a call, and leave steps for it that hold for any size."""
        tracer = self.tracer
        block, reads = tracer.open[-1], len(tracer.notes.path)
        start, has_numbers = len(block.nodes), has_proxies((args, kwargs))
        operands = tensors_in((args, kwargs))
        are_fixed = all(not x.ndim or tracer.is_constant(x) for x in operands)
        before = [tracer.values.get(x) for x in operands]
        try:
            result = self.intercept(
                func, *(_real((args, kwargs)) if has_numbers else (args, kwargs))
            )
        except Exception as error:  # The function may catch it.
            interrupts.reraise(error)
            tracer.attempt(self._specialize, args, kwargs)
            raise
        if not tracer.active or not (has_numbers or (self.symbolic.size_origins and not are_fixed)):
            return result
        inner = block.nodes[start:]
        if not (inner or has_numbers or (tensors_in(result) and _may_broadcast(args, kwargs))):
            return result
        if name == "unbind":
            tracer.specialized(self._size("size", args[0], (*args[1:], kwargs.get("dim", 0))[0]))
        elif any(word in name for word in _SPLITS):
            tracer.attempt(self._specialize, args, kwargs)
        is_rebound = any(
            a not in (None, tracer.values.get(x)) for a, x in zip(before, operands, strict=True)
        )
        is_ordinary = (
            set(tracer.notes.path[reads:]) <= {repr(masks.ALL)}
            and not is_rebound
            and not any(x in tracer.masks.selections for x in (*operands, *tensors_in(result)))
            and all(is_operator(node.op) or node.op in _PLUMBING for node in inner)
            and torch.get_default_dtype() == self._default_dtype
        )
        if not (is_ordinary and tracer.attempt(self._keep, func, args, kwargs, result, start)):
            tracer.specialized((args, kwargs))
            if is_rebound or not _are_for_any_size(inner, args):
                tracer.attempt(self._specialize, args, kwargs)
        return result

    def _specialize(self, args: Args, kwargs: Kwargs) -> None:
        self.tracer.specialized((args, kwargs))
        self.tracer.specialize_shapes((args, kwargs))

    def _keep(self, func: Function, args: Args, kwargs: Kwargs, result: object, start: int) -> bool:
        """Put one step for the call in the place of its ATen operations, if that can be done."""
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
        leaf = self.tracer.specialized(leaf)
        if isinstance(leaf, Tensor) and self.tracer.needs_grad and not torch.is_grad_enabled():
            return self.tracer.without_grad(leaf)
        return leaf.item() if isinstance(leaf, np.number) else leaf


def _real(value: object) -> Any:
    """Arguments with the real thing for each stand-in. Nothing is noted."""

    def real(leaf: object) -> object:
        if type(leaf) is slice:
            return slice(*map(untraced_value, (leaf.start, leaf.stop, leaf.step)))
        return untraced_value(leaf)

    return transform(real, value)


def _as_data(index: object) -> object:
    """An index as `ops.call` takes it."""
    if type(index) is tuple:
        return tuple(map(_as_data, index))
    if type(index) is slice:
        return {"start": index.start, "stop": index.stop, "step": index.step}
    return "..." if index is ... else index


def _may_broadcast(args: Args, kwargs: Kwargs) -> bool:
    """Whether a call that has done nothing might have done something for other sizes."""
    leaves = list(walk((args, kwargs)))[1:]
    return any(isinstance(x, (Tensor, np.integer, slice)) or type(x) is int for x in leaves)


def _are_for_any_size(inner: list[Node], args: Args) -> bool:
    """For the steps of a call that involves a mask, a host call or a read."""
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
