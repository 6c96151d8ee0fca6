"""The recorder and the interceptor of a rehearsal of rewritten code."""

import sys
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xpcompile._core.ir import expressions as ex
from xpcompile._core.ir import primitives
from xpcompile._core.ir.blocks import Block, Node, Value, tensors_in
from xpcompile._core.ir.operators import draws, is_view, packet_of, packets
from xpcompile._core.passes import safety
from xpcompile._core.state.effects import RANDOM
from xpcompile._core.trace import masks
from xpcompile._core.util.aliases import Args, Function, Kwargs
from xpcompile._core.util.bytecode import Use
from xpcompile._core.util.compat import Operator
from xpcompile._core.util.errors import Failure
from xpcompile._core.util.origin import Location, stack_of
from xpcompile._core.util.ownership import is_rewritten
from xpcompile._ext.dynamic import arithmetic
from xpcompile._ext.dynamic.proxies import is_data_dependent
from xpcompile._ext.dynamic.tensors import ops, scalars
from xpcompile._ext.dynamic.tensors.extension import GeneralInterceptor, GeneralRecorder
from xpcompile._ext.loops.stage import Choice, Truth

#: Beside the elementwise ones and views: operators that accept any data, and are quick.
_TOTAL = frozenset(
    packets(
        "_to_copy addmm addmv all amax amin any argmax argmin bmm cat clone dot full full_like "
        "linalg_vector_norm logsumexp max mean min mm mv ones ones_like roll scalar_tensor stack "
        "sum vdot zeros zeros_like"
    )
)


class RewritingRecorder(GeneralRecorder):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        assert self.symbolic.terms is not None
        self.terms, self.notes.is_rewritten = self.symbolic.terms, True
        #: By the value that owns the memory: where it was last changed in place.
        self.written: dict[Value, list[Location]] = {}
        #: The blocks that may not run unless they are chosen, and those with more than scalars.
        self.delicate: set[Block] = set()
        self.large: set[Block] = set()

    def writable(self, tensor: Tensor) -> Value:
        value = super().writable(tensor)
        self.written[value.base] = stack_of(sys._getframe(), self.entry)
        self.delicate.add(self.open[-1])
        return value

    def _begin(self, op: Operator, args: Args, kwargs: Kwargs) -> masks.Finish:
        if draws(op, args, kwargs) and not self.terms.may_draw:
            raise Failure(*RANDOM)
        packet, tensors = packet_of(op), tensors_in((args, kwargs))
        is_total = packet in _TOTAL or is_view(op) or masks.is_elementwise(op)
        is_guarded = packet in safety.RULES and not all(x.is_floating_point() for x in tensors)
        if is_guarded or not is_total:
            self.delicate.add(self.open[-1])
        if any(x.ndim for x in tensors):
            self.large.add(self.open[-1])
        return super()._begin(op, args, kwargs)

    def truth(self, tensor: Tensor) -> Truth:
        with self.pause():
            value = bool(tensor)
            if self.is_constant(tensor):
                return value
            holder = self.attempt(self.compute, ops.read_truth, tensor)
        return self.symbolic.from_data(value, holder)

    def emit_special(self, item: object, place: Function, emit: Function) -> ex.Expression | None:
        if type(item) is not Choice:
            return super().emit_special(item, place, emit)
        options = [part for key, x in item.options.items() for part in (key, emit(x))]
        return ex.item(ex.display(dict, options), emit(item.tag))


def may_always_run(node: Node) -> bool:
    """For a step in a block that is not `delicate`."""
    if node.op is ops.compute_number:
        return not arithmetic.expects(*node.args[:2])
    return node.op in _HARMLESS or getattr(node.op, "namespace", "") == "aten"


def select(test: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """A step: a ``cond`` whose branches have both been computed."""
    return torch.where(test, a, b).contiguous()


_HARMLESS = (
    *(select, ops.call, ops.read_truth, ops.same_shape, ops.note_size, ops.length),
    *(*ops.ON_SIZES, primitives.operate, primitives.tolerate),
)


class RewritingInterceptor(GeneralInterceptor):
    tracer: RewritingRecorder

    def _use(self, frame: FrameType | None) -> Use:
        """What a piece returns goes to the interpreter, which may do anything with it."""
        return Use.COMPUTED_WITH

    def _special(
        self, func: Function, name: str, args: Args, kwargs: Kwargs, has_numbers: bool
    ) -> object:
        if name in ("__getitem__", "__setitem__") and has_numbers:
            items = args[1] if type(args[1]) is tuple else (args[1],)
            if any(map(_is_data_dependent_position, items)):
                with self.tracer.pause():
                    like = torch.empty((), dtype=torch.int64, device="cpu")
                index = tuple(
                    scalars.as_tensor(self.symbolic, x, like)
                    if _is_data_dependent_position(x)
                    else x
                    for x in items
                )
                return self.__torch_function__(func, (), (args[0], index, *args[2:]), kwargs)
        if name in ("allclose", "equal") and is_rewritten(self.tracer.caller().f_code):
            with self:
                same = _all_alike(name, *args, **kwargs)
            if same is not None:
                return self.tracer.truth(same)
        return super()._special(func, name, args, kwargs, has_numbers)


def _all_alike(
    name: str, a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False
) -> Tensor | None:
    """``allclose`` or ``equal`` as a tensor, for tolerances that may be stand-ins."""
    if not (isinstance(a, Tensor) and isinstance(b, Tensor) and a.dtype == b.dtype):
        return None
    if name == "equal":
        return (a == b).all() if a.shape == b.shape else None
    if equal_nan or not (a.is_floating_point() and rtol >= 0 and atol >= 0):
        return None
    distance, limit = (a - b).abs(), (b * rtol).abs() + atol
    return torch.all((a == b) | distance.isfinite() & (distance <= limit))


def _is_data_dependent_position(item: object) -> bool:
    return is_data_dependent(item) and item.__class__ in (int, np.int64)
