"""The recorder and the interceptor of a general recording."""

import math
import re
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xpcompile._core import bytecode, interrupts
from xpcompile._core.aliases import Args, Function, Kwargs
from xpcompile._core.containers import transform, walk
from xpcompile._core.origin import Overlay
from xpcompile._numbers.arithmetic import MAX_INTEGER
from xpcompile._numbers.integers import Items, has_stand_ins, unnoted
from xpcompile._numbers.stand_ins import StandIn, followed
from xpcompile._torch import compat
from xpcompile._torch.compat import Operator
from xpcompile._torch.frontends.record import masks
from xpcompile._torch.frontends.record.escapes import Escapes
from xpcompile._torch.frontends.record.general import scalars, steps
from xpcompile._torch.frontends.record.general.follower import TorchFollower
from xpcompile._torch.frontends.record.interceptor import Interceptor
from xpcompile._torch.frontends.record.recorder import Recorder
from xpcompile._torch.frontends.record.unwatched import unwatched
from xpcompile._torch.ir import expressions as ex
from xpcompile._torch.ir import primitives
from xpcompile._torch.ir.blocks import Like, Step, Value, like, tensors_in, values_in
from xpcompile._torch.ir.operators import (
    CONSTRUCTORS,
    aten,
    by_name,
    is_inexact,
    is_operator,
    is_position,
    pick_positions,
    written_by,
)
from xpcompile._torch.ir.template import hole
from xpcompile._torch.runtime.host import SizeOf, outline
from xpcompile._torch.state.templates import Call
from xpcompile._torch.state.walk import State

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
    *(steps.note_size, steps.length, *steps.ON_SIZES),
    *(masks.select, masks.all_positions, masks.finite_where, primitives.tolerate),
)


class GeneralRecorder(Recorder):
    def __init__(
        self, state: State, entry: FrameType, follower: TorchFollower, *, needs_grad: bool
    ) -> None:
        super().__init__(state, entry, needs_grad=needs_grad)
        self.follower, self.twins = follower, follower.substitution
        #: Whether the interceptor will see to the sizes in the operations that come now.
        self.is_in_call = False
        follower.attach(self)

    def value_of(self, leaf: object) -> Any:
        return self.pinned(leaf) if isinstance(leaf, StandIn) else super().value_of(leaf)

    def pinned(self, value: object) -> Any:
        """As the follower's, but also while the recorder is at work."""
        with self.resumed():
            return self.follower.pinned(value)

    def pin_shapes(self, value: object) -> None:
        with self.resumed():
            self.pinned([self.follower.shape_of(x) for x in tensors_in(value)])

    def _begin(self, op: Operator, args: Args, kwargs: Kwargs) -> masks.Finish:
        if not self.is_in_call:
            self.pin_shapes((args, kwargs))
        integers, finish = self.follower.integers, super()._begin(op, args, kwargs)
        if any(not is_inexact(x.dtype) for x in written_by(op, args, kwargs)):
            integers.forget()

        def finish_both(result: object) -> None:
            finish(result)
            integers.note(op, args, kwargs, result)

        return finish_both if integers.are_enough else finish

    def before_graph(self, call: Call, likes: list[Like]) -> list[Value] | None:
        with self.resumed():
            return self.follower.before_graph(call, likes)

    def note_users_call(self, frame: FrameType) -> None:
        if not isinstance(frame.f_globals, Overlay) and bytecode.loads(frame.f_code, "type"):
            with self.resumed():
                self.follower.pin_all()

    def mark(self) -> tuple[int, ...]:
        return *super().mark(), len(self.follower.script.pins)

    def forget_reads(self, mark: tuple[int, ...]) -> None:
        super().forget_reads(mark)
        del self.follower.script.pins[mark[-1] :]

    def spell_special(self, item: object, place: Function, spell: Function) -> ex.Expression | None:
        if (spelled := super().spell_special(item, place, spell)) is not None:
            return spelled
        if type(item) is torch.Size and has_stand_ins(item):
            return ex.call(torch.Size, ex.display(tuple, map(spell, item)))
        if isinstance(item, Items) and self.state.fact_of(item) is None:
            with self.resumed():
                return ex.method(np.array(item), "copy")
        number = followed(item)
        if number is None or not self.follower.owns(item):
            return None if number is None else ex.Constant(number.value)
        if number.held is None:
            return ex.Variable(number.name)
        return ex.call(type(number.value), ex.method(hole(place(number.held)), "item"))

    def host_outline(self, inputs: list[Any], result: object) -> tuple[tuple[object], list[Like]]:
        """A size of a result is taken to be that of an input. Each run checks whether it is."""
        known: dict[object, tuple[SizeOf, object]] = {}
        likes: list[Any] = [like(y) for y in tensors_in(result)]
        with self.resumed():
            for i, x in enumerate(inputs):
                for axis, size in enumerate(
                    self.follower.shape_of(x) if isinstance(x, Tensor) else ()
                ):
                    if (number := followed(size)) is not None:
                        known.setdefault(number.value, (SizeOf(i, axis), size))
            for sizes, _, _ in likes:
                for axis, size in enumerate(sizes):
                    if size in known:
                        sizes[axis] = self.follower.size_in_graph(known[size][1])
        return outline(result, {size: of for size, (of, _) in known.items()}), likes


class GeneralInterceptor(Interceptor):
    recorder: GeneralRecorder

    def __init__(self, recorder: GeneralRecorder, escapes: Escapes) -> None:
        super().__init__(recorder, escapes)
        self.follower = recorder.follower
        self._default_dtype = torch.get_default_dtype()

    @unwatched
    def __torch_function__(
        self, func: Any, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        recorder, kwargs = self.recorder, kwargs or {}
        has_numbers = has_stand_ins((args, kwargs))
        if not recorder.active:
            return self.intercept(func, *(_real((args, kwargs)) if has_numbers else (args, kwargs)))
        name = getattr(func, "__name__", "")
        name = getattr(func.__self__, "__name__", "") if name == "__get__" else name
        was_in_call, recorder.is_in_call = recorder.is_in_call, True
        try:
            result = self._special(func, name, args, kwargs, has_numbers)
            if result is not NotImplemented:
                return result
            if has_numbers:
                changed = recorder.attempt(scalars.with_tensors, self.follower, func, args, kwargs)
                args, kwargs = changed or (args, kwargs)
            if name in ("__getitem__", "__setitem__") and any(map(is_position, walk(args[1]))):
                args = *pick_positions(args[0], args[1], self._pick), *args[2:]
            with self.follower.integers.following((args, kwargs)):
                return self._call(func, name, args, kwargs)
        finally:
            recorder.is_in_call = was_in_call

    def _special(
        self, func: Function, name: str, args: Args, kwargs: Kwargs, has_numbers: bool
    ) -> object:
        """The result of a call that reads sizes or numbers, or makes a tensor of numbers."""
        recorder, follower = self.recorder, self.follower
        if name in _SIZES:
            return self._size(name, *args, **kwargs)
        known = follower.integers.number_in(args[0]) if name == "item" else None
        if known is not None and abs(known) < MAX_INTEGER:
            return known
        if name == "item" and follower.follows_reads and not recorder.is_constant(args[0]):
            with recorder.pause():
                number = func(*args)
            if type(number) is float or (type(number) is int and abs(number) < MAX_INTEGER):
                holder = recorder.attempt(recorder.compute, steps.read_number, args[0])
                return number if holder is None else follower.held(number, holder)
        elif name == "result_type":
            return func(*_real(args), **kwargs)
        elif has_numbers and name in (*CONSTRUCTORS, "new_tensor", *scalars.FILLS):
            return self._of_numbers(func, name, args, kwargs)
        elif has_numbers and name == "arange" and kwargs.get("dtype") in _NARROW:
            info = torch.iinfo(kwargs["dtype"])  # Beyond it, one raises and another wraps around.
            if not all(info.min <= x <= info.max for x in args if follower.owns(x)):
                follower.pinned(args)
        elif name in _LAYOUTS:
            follower.pin_all()
        elif name in ("equal", "is_same_size"):
            bool(self._size("shape", args[0]) == self._size("shape", args[1]))
        return NotImplemented

    def _size(self, name: str, tensor: Tensor, dim: int | None = None) -> Any:
        recorder = self.recorder
        if tensor in recorder.masks.selections:
            frame = recorder.caller()
            if bytecode.compares_with_empty_tuple(frame.f_code, frame.f_lasti):
                return NotImplemented
        shape = recorder.attempt(self.follower.shape_of, tensor)
        if shape is None or (not shape and (name == "__len__" or dim is not None)):
            return NotImplemented
        if name == "__len__":
            return int(shape[0])
        if name in ("numel", "nelement"):
            return math.prod(shape)
        if name == "shape":
            self.follower.note_set_of_shapes(recorder.caller(), shape)
        return shape if dim is None else shape[dim]

    def _of_numbers(self, func: Function, name: str, args: Args, kwargs: Kwargs) -> object:
        """A new tensor whose data has followed numbers in it."""
        position = scalars.FILLS.get(name, int(name == "new_tensor"))
        data = args[position] if position < len(args) else kwargs.get("fill_value")
        leaves = list(walk(data))
        with self.recorder.pause():
            real = func(*_real(args), **_real(kwargs))
        numbers = [x for x in leaves if isinstance(x, StandIn)]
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
            else scalars.as_tensor(self.follower, x, real)
            for x in leaves
        ]
        if name not in scalars.FILLS:
            with self.follower.integers.following(items):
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
        recorder = self.recorder
        block, reads = recorder.open[-1], len(recorder.notes.path)
        start, has_numbers = len(block.steps), has_stand_ins((args, kwargs))
        operands = tensors_in((args, kwargs))
        are_fixed = all(not x.ndim or recorder.is_constant(x) for x in operands)
        before = [recorder.values.get(x) for x in operands]
        try:
            result = self.intercept(
                func, *(_real((args, kwargs)) if has_numbers else (args, kwargs))
            )
        except Exception as error:  # The function may catch it.
            interrupts.reraise(error)
            recorder.attempt(self._pin, args, kwargs)
            raise
        if not recorder.active or not (
            has_numbers or (self.follower.size_origins and not are_fixed)
        ):
            return result
        inner = block.steps[start:]
        if not (inner or has_numbers or (tensors_in(result) and _may_broadcast(args, kwargs))):
            return result
        if name == "unbind":
            recorder.pinned(self._size("size", args[0], (*args[1:], kwargs.get("dim", 0))[0]))
        elif any(word in name for word in _SPLITS):
            recorder.attempt(self._pin, args, kwargs)
        is_rebound = any(
            a not in (None, recorder.values.get(x)) for a, x in zip(before, operands, strict=True)
        )
        is_ordinary = (
            set(recorder.notes.path[reads:]) <= {repr(masks.ALL)}
            and not is_rebound
            and not any(x in recorder.masks.selections for x in (*operands, *tensors_in(result)))
            and all(is_operator(step.op) or step.op in _PLUMBING for step in inner)
            and torch.get_default_dtype() == self._default_dtype
        )
        if not (is_ordinary and recorder.attempt(self._keep, func, args, kwargs, result, start)):
            recorder.pinned((args, kwargs))
            if is_rebound or not _are_for_any_size(inner, args):
                recorder.attempt(self._pin, args, kwargs)
        return result

    def _pin(self, args: Args, kwargs: Kwargs) -> None:
        self.recorder.pinned((args, kwargs))
        self.recorder.pin_shapes((args, kwargs))

    def _keep(self, func: Function, args: Args, kwargs: Kwargs, result: object, start: int) -> bool:
        """Put one step for the call in the place of its ATen operations, if that can be done."""
        recorder, name = self.recorder, steps.name_of(func)
        block, results = recorder.open[-1], tensors_in(result)
        inner = [step for step in block.steps[start:] if step.op not in _PLUMBING]
        made = {value for step in inner for value in values_in(step.result)}
        values = [recorder.value_of(y) for y in results]
        own = [value.base for value in values if value.base in made]
        if name is None or len(set(own)) < len(own) or not (results or result is None):
            return False
        if name.endswith("etitem__"):
            args = args[0], _as_data(args[1]), *args[2:]
        if not all(isinstance(x, (Tensor, np.number, *_PRINTABLE)) for x in walk((args, kwargs))):
            return False
        block.steps[start:] = [step for step in block.steps[start:] if step.op in _PLUMBING]
        recorder.size -= len(inner)
        step = recorder.append(steps.call, (name, *transform(self._operand, (args, kwargs))))
        step.effect = any(x.effect for x in inner)
        step.writes = [x.base for each in inner for x in each.writes if x.base not in made]
        outputs = [value if value in made else recorder.new_value(None) for value in values]
        step.result = tuple(outputs) or None
        for output, value in zip(outputs, values, strict=True):
            if value not in made:
                recorder.append(steps.same_shape, (output, value))
            elif value.base in made:
                value.base, value.view = value, None
            else:
                value.view = step
        for value in (*outputs, *step.writes):
            recorder.vary(value)
        return True

    def _operand(self, leaf: object) -> object:
        if isinstance(leaf, StandIn) and isinstance(leaf, (int, np.integer)):
            return self.follower.size_in_graph(leaf)
        leaf = self.recorder.pinned(leaf)
        if isinstance(leaf, Tensor) and self.recorder.needs_grad and not torch.is_grad_enabled():
            return self.recorder.without_grad(leaf)
        return leaf.item() if isinstance(leaf, np.number) else leaf


def _real(value: object) -> Any:
    """Arguments with the real thing for each stand-in. Nothing is noted."""

    def real(leaf: object) -> object:
        if type(leaf) is slice:
            return slice(*map(unnoted, (leaf.start, leaf.stop, leaf.step)))
        return unnoted(leaf)

    return transform(real, value)


def _as_data(index: object) -> object:
    """An index as `steps.call` takes it."""
    if type(index) is tuple:
        return tuple(map(_as_data, index))
    if type(index) is slice:
        return {"start": index.start, "stop": index.stop, "step": index.step}
    return "..." if index is ... else index


def _may_broadcast(args: Args, kwargs: Kwargs) -> bool:
    """Whether a call that has done nothing might have done something for other sizes."""
    leaves = list(walk((args, kwargs)))[1:]
    return any(isinstance(x, (Tensor, np.integer, slice)) or type(x) is int for x in leaves)


def _are_for_any_size(inner: list[Step], args: Args) -> bool:
    """For the steps of a call that involves a mask, a host call or a read."""
    if any(type(x) is slice and x != slice(None) for x in walk(args)):
        return False
    for step in inner:
        if is_operator(step.op) and step.op is not aten.select.int:
            given = by_name(step.op, step.args, step.kwargs)
            # The types of a schema's arguments print as `int` either way.
            sizes = re.findall(r"SymInt\S* (\w+)", str(compat.schema(step.op)))
            if any(given.get(name) not in ([], None) for name in sizes):
                return False
    return any(not is_operator(step.op) for step in inner) or all(map(_is_elementwise, inner))


def _is_elementwise(step: Step) -> bool:
    return masks.is_elementwise(step.op) or step.op is aten.full.default
