"""Notes the ATen operations of a real call, and each value that Python reads from them."""

from collections.abc import Collection
from contextlib import nullcontext
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xpcompile._core.ir import primitives
from xpcompile._core.ir.blocks import Like, Node, Value, like, tensors_in, values_in
from xpcompile._core.ir.expressions import Expression
from xpcompile._core.ir.operators import LITERALS, aten, decomposed, draws, is_inexact, written_by
from xpcompile._core.ir.template import Template, hole
from xpcompile._core.passes import safety
from xpcompile._core.runtime.generators import others_may_draw, rewinding
from xpcompile._core.runtime.host import HostCall, outline
from xpcompile._core.state.effects import RANDOM
from xpcompile._core.state.templates import Call, Emitter
from xpcompile._core.state.walk import State
from xpcompile._core.trace.cost import CostLimit
from xpcompile._core.trace.masks import Finish, Masks, ignored_errors
from xpcompile._core.trace.notebook import Notebook
from xpcompile._core.trace.unwatched import unwatched
from xpcompile._core.util import advice, bytecode, interrupts
from xpcompile._core.util.aliases import Args, Function, Kwargs
from xpcompile._core.util.clones import Clones
from xpcompile._core.util.compat import Operator
from xpcompile._core.util.errors import Failure, NeedsFirst, NeedsRewriting
from xpcompile._core.util.origin import stack_of
from xpcompile._core.util.ownership import is_library, is_trusted


def holds(x: Tensor, value: complex) -> None:
    """A step: `x` still has the value that Python read."""
    x = x.reshape(())
    if isinstance(value, bool):
        primitives.expect(x.bool() if value else ~x.bool())
    elif isinstance(value, (float, complex)):
        same = x.isnan() if value != value else x == value
        primitives.expect(same & (1 / x == 1 / torch.full_like(x, value)) if value == 0 else same)
    else:
        primitives.expect((x.trunc() if x.is_floating_point() else x) == value)


def copies(inputs: list[Tensor], orders: list[list[int]]) -> list[Tensor]:
    """A step: new tensors, each with its axes in memory in the order that is given."""
    dense = (x.permute(order) for x, order in zip(inputs, orders, strict=True))
    return [
        x.clone(memory_format=torch.contiguous_format).permute(np.argsort(order).tolist())
        for x, order in zip(dense, orders, strict=True)
    ]


#: For the `Meter`.
_PRICE_OF_OPERATION = 4e-4
#: The operators that have turned out not to be defined by others.
_PRIMITIVE: set[Operator] = set()


class Tracer(Notebook):
    def __init__(self, state: State, entry: FrameType, *, needs_grad: bool) -> None:
        super().__init__(state, entry, needs_grad=needs_grad)
        self.masks = Masks(self)
        #: Those of the functions, if the call runs on twins.
        self.clones: Clones | None = None
        #: What the user's own code has read, by the place of the read.
        self._outcomes: dict[object, object] = {}
        #: The ids of the inputs that are copies, made for a rehearsal to change.
        self.scratch: Collection[int] = ()
        self.cost = CostLimit()

    def unknown(self, tensor: Tensor) -> Value:
        return self.masks.materialise(tensor) or super().unknown(tensor)

    def writable(self, tensor: Tensor) -> Value:
        value = self.value_of(tensor)
        if self.is_retrace and value.base in self.root.params:
            inputs = self.state.tensors().values()
            given = next((x for x in inputs if self.values.get(x) is value.base), None)
            if id(given) not in self.scratch:
                fact = self.state.fact_of(given)
                name = fact.label if fact else "an array from outside it"
                raise Failure(f"it changes {name} in place", "Change a copy instead.")
        return super().writable(tensor)

    # Operators

    @unwatched
    def __torch_dispatch__(
        self, op: Operator, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs = kwargs or {}
        if not self.active or op.namespace in ("prim", "profiler"):
            if self.failure is None and draws(op, args, kwargs):  # The graph would not know.
                self.stop(Failure(*RANDOM))
            if self.failure is None and self.aborts:
                for tensor in written_by(op, args, kwargs):
                    if tensor in self.values or self.state.fact_of(tensor):
                        self.attempt(self.writable, tensor)
            return op(*args, **kwargs)
        if op not in _PRIMITIVE:
            with self:
                result = decomposed(op, args, kwargs)
            if result is not NotImplemented:
                return result
            _PRIMITIVE.add(op)
        with self.pause():
            finish = self.attempt(self._begin, op, args, kwargs)
            try:
                is_idle_draw = self.speculations and draws(op, args, kwargs)
                with rewinding(_devices(args, kwargs)) if is_idle_draw else nullcontext():
                    result = op(*self._harmless(op, args, kwargs), **kwargs)
            except Exception as error:
                interrupts.reraise(error)
                nodes = self.open[-1].nodes
                if finish is None or not isinstance(error, NotImplementedError):
                    self.stop(Failure(f"it catches an error from {op}", advice.CHECK))
                elif nodes and nodes[-1].op is op:
                    nodes.pop()
                raise
            if finish is not None:
                self.attempt(finish, result)
        return result

    def _harmless(self, op: Operator, args: Args, kwargs: Kwargs) -> Args:
        """A speculative run may have data that the program would never let through."""
        rule = safety.RULES.get(op.overloadpacket) if self.speculations else None
        operands = list(args)
        if rule is not None:
            self.attempt(rule, lambda ok: None, operands, kwargs)
        return tuple(operands)

    def _begin(self, op: Operator, args: Args, kwargs: Kwargs) -> Finish:
        """Look at an operator before it runs. Returns what to do with its result."""
        self.state.meter.charge(_PRICE_OF_OPERATION)
        self.cost.admit(op, args, kwargs)
        if op in LITERALS:
            return self.literal
        for tensor in tensors_in((args, kwargs)) if self.aliased else ():
            if (value := self.values.get(tensor)) is not None:
                self.aliased.require_readable(value)
                if any(tensor is x for x in written_by(op, args, kwargs)):
                    self.aliased.require_writable(value)
        if torch.Tag.data_dependent_output in op.tags and len(args) == 1:
            return lambda value: self.read(args[0], value)
        is_random = draws(op, args, kwargs)
        if is_random and any(isinstance(x, torch.Generator) for x in (*args, *kwargs.values())):
            raise Failure("it draws from a generator of its own", "Use torch's default generator.")
        if is_random and self.speculations and others_may_draw():  # It has to be rewound.
            raise Failure(*RANDOM)
        if op in (aten.equal.default, aten.allclose.default):
            return lambda outcome: self._compared(op, args, kwargs, outcome)
        if not is_random and (finish := self.masks.begin(op, args, kwargs)):
            return finish
        if torch.Tag.dynamic_output_shape in op.tags and op is not aten.index.Tensor:
            return lambda result: self._on_host(op, args, kwargs, result)
        if torch.Tag.data_dependent_output in op.tags:
            raise Failure(f"it reads data into Python through {op}", advice.KEEP_ARRAY)
        node = self.prepare(op, args, kwargs)
        shapes = [(tensor, tensor.shape) for tensor in written_by(op, args, kwargs)]

        def finish_ordinary(result: object) -> None:
            if node.writes and any(tensor.shape != shape for tensor, shape in shapes):
                raise Failure("it resizes an array that it passes as out=")
            self.complete(node, result)
            self.propagate(node)

        return finish_ordinary

    def tolerate(self, result: object) -> None:
        """For what a NumPy call has just computed: note which errors are ignored there, if any."""
        if self.active and (ignored := ignored_errors()):
            with self.pause():
                for x in tensors_in(result):
                    if is_inexact(x.dtype) and x not in self.masks.selections:
                        self.attempt(self.append, primitives.tolerate, (x, ignored))

    def _compared(self, op: Operator, args: Args, kwargs: Kwargs, outcome: bool) -> None:
        if op is aten.allclose.default:
            same = self.compute(aten.isclose.default, *args, **kwargs)
        elif args[0].shape == args[1].shape:
            same = self.compute(aten.eq.Tensor, *args)
        else:
            return
        self._note_branch(self.caller(), outcome)
        self.specialize(self.compute(aten.all.default, same), outcome)

    def _on_host(self, op: Operator, args: Args, kwargs: Kwargs, result: object) -> None:
        """An operator whose result's shape depends on the data runs outside the kernels."""
        if self.needs_grad and any(x.requires_grad for x in tensors_in((args, kwargs))):
            raise Failure(f"it needs gradients through {op}, whose shape depends on the data")
        results = tensors_in(result)
        inputs = self.before_graph((op, args, kwargs), list(map(like, results)))
        if inputs is None:
            self.host_call(str(op), (op, args, kwargs), result)
            if all(x.is_contiguous() for x in results):
                return
            inputs = list(map(self.value_of, results))
        self.bind(self.append(copies, (inputs, [list(x.dim_order()) for x in results])), results)

    # Calls to Python

    def emit(
        self, value: object, inputs: list[Any], *, frozen: bool = False, for_user: bool = False
    ) -> Expression:
        """`value` as part of a template, whose tensors are added to `inputs`.

        In a NumPy call, what is `for_user` has the real arguments, and the rest has tensors.
        """

        def place(item: object) -> int:
            if all(item is not other for other in inputs):
                inputs.append(item)
            return [id(x) for x in inputs].index(id(item))

        def special(item: object) -> Expression | None:
            if not isinstance(item, Tensor):
                return self.emit_special(item, place, emitter.emit)
            if frozen and (fact := self.state.fact_of(item)):
                return fact.source if id(item) in self.state.loaded else fact.variable
            return hole(place(item))

        rebuilt = () if for_user else self.state.around_loaded()
        emitter = Emitter(self.state, special, frozen, rebuilt)
        return emitter.emit(value)

    def emit_special(self, item: object, place: Function, emit: Function) -> Expression | None:
        """For what only a rehearsal has. `place` gives the hole for a value."""
        original = self.clones.original(item) if self.clones else item
        return None if original is item else emit(original)

    def inlined(self, fn: Function) -> Function:
        """What to run for a function whose call is part of the recording."""
        return self.clones.clone(fn) if self.clones else fn

    def note_users_call(self, frame: FrameType) -> None:
        """One of the user's own functions is starting."""

    def host_call(self, name: str, made: Call, result: object, *, for_user: bool = False) -> None:
        """Add a call that has been `made`, and must give results like `result` again."""
        inputs: list[Tensor] = []
        template = Template(self.emit(made, inputs, for_user=for_user))
        expected, likes = self.host_outline(inputs, result)
        node = self.add_host_call(HostCall(name, template, expected), inputs, likes)
        self.bind(node, tensors_in(result))
        self.note_path(expected)

    def host_outline(self, inputs: list[Any], result: object) -> tuple[tuple[object], list[Like]]:
        """What a host call has to return, and the types of the tensors in that."""
        return outline(result), [like(y) for y in tensors_in(result)]

    def add_host_call(self, call: HostCall, inputs: list[Tensor], likes: list[Like]) -> Node:
        calls = self.notes.host_calls
        node = self.append(primitives.host_call, (len(calls), inputs, likes))
        calls.append(call)
        return node

    def drop_superseded(self) -> None:
        needed, kept = {x.base for x in values_in(self.root.results)}, []
        for node in reversed(self.root.nodes):
            touched = values_in((node.result, node.writes))
            if node not in self.superseded or any(x.base in needed for x in touched):
                kept.append(node)
                needed.update(x.base for x in node.operands())
        self.root.nodes = kept[::-1]

    # Values that Python reads

    def read(self, tensor: Tensor, value: complex) -> None:
        """Python has read `value` from a tensor, and may do anything with it."""
        if not self.is_constant(tensor):
            self.decide(self.value_of(tensor), value, is_input=bool(self.state.fact_of(tensor)))

    def decide(self, holder: Value, value: complex, *, is_input: bool = False) -> None:
        """The graph is to hold only while `holder` has this value."""
        frame, notes = self.caller(), self.notes
        is_users = not is_library(frame)
        self._note_branch(frame, value)
        if is_users or (notes.is_rewritten and not is_trusted(frame)):
            self._judge(holder, value, frame)
        # Another call would hardly have the same float, unless it is a count or a setting.
        is_count = not is_users and isinstance(value, float) and value.is_integer()
        if isinstance(value, (float, complex)) and not is_count and not is_input:
            stack, cause = (
                stack_of(frame, self.entry),
                "it computes in Python with the value of an array",
            )
            remedy = advice.for_control_flow(stack) or advice.KEEP_ARRAY
            failure = (NeedsFirst if is_users else Failure)(cause, remedy, stack)
            if isinstance(value, complex):
                raise failure
            notes.float_read = notes.float_read or failure
        else:
            self.specialize(holder, value)

    def _note_branch(self, frame: FrameType, outcome: complex) -> None:
        self.notes.user_branches |= isinstance(outcome, int) and not is_trusted(frame)

    def _judge(self, holder: Value, value: complex, frame: FrameType) -> None:
        """Refuse the reads in the user's code whose guard could hardly ever hold."""
        remedy = advice.for_control_flow(stack_of(frame, self.entry))
        if self.looping and self.homes[holder] is not self.root:
            cause = "the body of a loop reads the value of an array in Python"
            raise NeedsRewriting(cause, remedy or advice.KEEP_ARRAY)
        code, line = frame.f_code, frame.f_lineno
        repeats = isinstance(value, bool) and line in bytecode.lines_in_loops(code)
        if repeats and self._outcomes.setdefault((id(frame), code, line), value) != value:
            cause = "a Python loop depends on the values in an array"
            raise NeedsRewriting(cause, remedy or advice.WHILE)

    def specialize(self, value: Value, outcome: object) -> None:
        self.append(holds, (value, outcome))
        self.note_path(outcome)


def _devices(args: Args, kwargs: Kwargs) -> list[torch.device]:
    """Those on which an operator may draw."""
    return [kwargs.get("device") or torch.device("cpu"), *(x.device for x in tensors_in(args))]
