"""Builds a graph of the ATen operations of a running call."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from xpcompile._core.ir.blocks import Node, Value, values_in
from xpcompile._core.ir.expressions import Constant, Expression
from xpcompile._core.ir.operator_builder import OperatorBuilder, require_synchronous
from xpcompile._core.ir.operators import (
    LITERALS,
    aten,
    decomposed,
    draws,
    is_operator,
    is_seeded,
    is_view,
    written_by,
)
from xpcompile._core.ir.specs import FLAG, Spec, like, tensors_in
from xpcompile._core.ir.torch_ops import blanks
from xpcompile._core.passes import safety
from xpcompile._core.runtime.generators import others_may_draw, rewinding
from xpcompile._core.state.effects import RANDOM
from xpcompile._core.trace.extension import Extension, Finish
from xpcompile._core.trace.run import Run
from xpcompile._core.trace.tensors.aliased import AliasedBuffers
from xpcompile._core.trace.tensors.masks import Masks
from xpcompile._core.trace.tensors.work import work_of
from xpcompile._core.trace.tracer import Tracer
from xpcompile._core.util import advice, arrays, compat, interrupts
from xpcompile._core.util.aliases import Args, Function, Kwargs
from xpcompile._core.util.cleanup import Cleanup
from xpcompile._core.util.compat import Operator
from xpcompile._core.util.errors import Failure, Hint
from xpcompile._core.util.hooks import unwatched
from xpcompile._core.util.ownership import is_trusted

if TYPE_CHECKING:
    from xpcompile._core.trace.tensors.interceptor import Interceptor


def copies(inputs: list[Tensor], orders: list[list[int]]) -> list[Tensor]:
    """Return a copy of each tensor, with its axes in memory in the given order.

    Graphs call this as a node.
    """
    dense = (x.permute(order) for x, order in zip(inputs, orders, strict=True))
    return [
        x.clone(memory_format=torch.contiguous_format).permute(np.argsort(order).tolist())
        for x, order in zip(dense, orders, strict=True)
    ]


#: The seconds that the `Meter` is charged for tracing one operator.
_PRICE_OF_OPERATION = 4e-4
#: The operators that have turned out to have no decomposition.
_PRIMITIVE: set[Operator] = set()


class TensorTracer(Tracer, OperatorBuilder):
    """A dispatch mode that adds a node for each operator, while the operator runs on real data."""

    #: The function mode that goes with it.
    interceptor: "Interceptor"

    def __init__(self, run: Run, extensions: Sequence[Extension], *, needs_grad: bool) -> None:
        super().__init__(run, extensions)
        self.needs_grad = needs_grad
        self.masks, self.aliased = Masks(self), AliasedBuffers()
        self._constants: set[Value] = set()
        self._modes: list[Any] = []

    # Entering and leaving

    @contextmanager
    def tracing(self) -> Iterator[None]:
        """Enter this mode and the interceptor, for the call of the function."""
        had_cache = torch.is_autocast_cache_enabled()
        with Cleanup(torch.set_autocast_cache_enabled, had_cache), Cleanup(self.leave):
            torch.set_autocast_cache_enabled(False)  # A cached cast would look like a constant.
            modes: list[Any] = [self, self.interceptor]
            for mode in modes:
                self._modes.append(mode)
                mode.__enter__()
            yield

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Leave the modes for a long pause. They make small operations thrice as slow."""
        with ExitStack() as stack:
            stack.enter_context(compat.without_modes())
            # Clones may come with proxies, which cannot do without the interceptor.
            for top in () if self.clones else compat.function_modes()[-1:]:
                if any(top is mode for mode in self._modes):
                    top.__exit__(None, None, None)
                    stack.callback(top.__enter__)
            yield

    def leave(self) -> bool:
        """Exit the modes once tracing has stopped. Return false if one is not yet on top."""
        on_top = (compat.dispatch_mode(), *compat.function_modes()[-1:])
        for mode in [mode for mode in self._modes if any(mode is top for top in on_top)]:
            try:
                mode.__exit__(None, None, None)
            except IndexError:  # An interrupt has stopped an earlier exit of torch's halfway.
                compat.pop_dispatch_mode()
            self._modes.remove(mode)
        return not self._modes

    # Where tensors come from

    def unknown(self, tensor: Tensor) -> Value:
        """Make an input of a tensor that is older than the call."""
        if selection := self.masks.materialise(tensor):
            return selection
        fact, notes = self.run.state.fact_of(tensor), self.run.notes
        notes.inputs.append(Constant(tensor) if fact is None else fact.variable)
        if fact is None:
            notes.unguarded.append(tensor)
        return self.add_param(tensor, self.root)

    def writable(self, tensor: Tensor) -> Value:
        """Return the value of a tensor about to be written. A retrace may change only copies."""
        value, state = self.value_of(tensor), self.run.state
        if self.run.retrace and value.base in self.root.params:
            inputs = state.tensors().values()
            given = next((x for x in inputs if self.values.get(x) is value.base), None)
            if id(given) not in self.run.retrace.scratch:
                fact = state.fact_of(given)
                name = fact.label if fact else "an array from outside it"
                raise Failure(f"it changes {name} in place", "Change a copy instead.")
        return super().writable(tensor)

    def literal(self, tensor: Tensor) -> None:
        """Add a tensor that was made from Python or NumPy data to the graph, as a constant."""
        with self.run.pause():
            if tensor.nbytes > arrays.MAX_COPY:
                cause = "it makes a large tensor of other data, which a graph would copy"
                raise Failure(cause, "Convert it once, outside the function.")
            if tensor.ndim == 0:
                options = {"dtype": tensor.dtype, "device": tensor.device}
                value = self.compute(aten.full.default, [], tensor.item(), **options)
            else:
                self.run.notes.inputs.append(Constant(tensor.detach().clone()))
                self.root.params.append(self.new_value(Spec.of(tensor), self.root))
                value = self.compute(aten.clone.default, self.root.params[-1])
            if self._is_aliased(tensor):
                self.aliased.add_array(value, tensor)
        self.values[tensor] = value
        self._constants.add(value)

    def _is_aliased(self, tensor: Tensor) -> bool:
        """Return whether a tensor shares memory with a NumPy array that others may change.

        A library is trusted with the arrays that it has made itself.
        """
        if tensor.untyped_storage().resizable():
            return False
        if not is_trusted(self.run.caller()):
            return True
        return tensor.is_cpu and any(
            np.may_share_memory(tensor.numpy(), x) for x in self.run.state.arrays()
        )

    def is_constant(self, tensor: Tensor) -> bool:
        """Return whether the signature of the call alone decides the data of `tensor`."""
        value = self.values.get(tensor)
        return value is not None and value.base in self._constants

    def copy(self, array: Tensor) -> Tensor:
        with self.run.pause():
            return array.clone(memory_format=torch.contiguous_format)

    def copy_value(self, array: Tensor) -> Value:
        detached = self.compute(aten.detach.default, array)
        return self.compute(compat.CAST, detached, device=FLAG.device)

    def vary(self, value: Value) -> None:
        """Mark a value as depending on the data, and so no constant."""
        self._constants.discard(value.base)

    def propagate(self, node: Node) -> None:
        """Mark a node's results as constants if its operands are, or else its writes as not."""
        if not node.effect and all(value.base in self._constants for value in node.operands()):
            self._constants.update(values_in(node.result))
        else:
            for value in node.writes:
                self.vary(value)

    # Operators

    @unwatched
    def __torch_dispatch__(
        self, op: Operator, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs = kwargs or {}
        # An operator that is not traced must still neither draw nor, in a retrace, write to inputs.
        if not self.run.active or op.namespace in ("prim", "profiler"):
            if self.run.failure is None and draws(op, args, kwargs):  # The graph would omit it.
                self.run.stop(Failure(*RANDOM))
            if self.run.failure is None and self.run.aborts:
                for tensor in written_by(op, args, kwargs):
                    if tensor in self.values or self.run.state.fact_of(tensor):
                        self.run.attempt(self.writable, tensor)
            return op(*args, **kwargs)
        if op not in _PRIMITIVE:
            with self:
                result = decomposed(op, args, kwargs)
            if result is not NotImplemented:
                return result
            _PRIMITIVE.add(op)
        with self.run.pause():
            finish = self.run.attempt(self._begin_all, op, args, kwargs)
            try:
                # A draw in a speculative block is rewound, since the plain run draws again.
                is_idle_draw = self.run.speculations and draws(op, args, kwargs)
                with rewinding(_devices(args, kwargs)) if is_idle_draw else nullcontext():
                    result = op(*self._harmless(op, args, kwargs), **kwargs)
            except Exception as error:
                interrupts.reraise(error)
                nodes = self.open[-1].nodes
                if finish is None or not isinstance(error, NotImplementedError):
                    self.run.stop(Failure(f"it catches an error from {op}", advice.CHECK))
                elif nodes and nodes[-1].op is op:  # The caller may fall back on another operator.
                    nodes.pop()
                raise
            if finish is not None:
                self.run.attempt(finish, result)
        return result

    def _harmless(self, op: Operator, args: Args, kwargs: Kwargs) -> Args:
        """Return operands on which the operator cannot crash, if the block is speculative.

        Such a block may have data that the program would never let through.
        """
        rule = safety.RULES.get(op.overloadpacket) if self.run.speculations else None
        operands = list(args)
        if rule is not None:
            self.run.attempt(rule, lambda ok: None, operands, kwargs)
        return tuple(operands)

    def _begin_all(self, op: Operator, args: Args, kwargs: Kwargs) -> Finish:
        """Show an operator to the extensions and to `_begin`, and combine their `Finish`es."""
        others = [finish for x in self.extensions if (finish := x.on_operator(op, args, kwargs))]
        own = self._begin(op, args, kwargs)

        def finish_all(result: object) -> None:
            for finish in (own, *others):
                finish(result)

        return finish_all if others else own

    def _begin(self, op: Operator, args: Args, kwargs: Kwargs) -> Finish:
        """Decide how to trace an operator before it runs. Return what to do with its result."""
        self.run.state.meter.charge(_PRICE_OF_OPERATION)
        self.cost.admit(op, *work_of(op, args, kwargs))
        require_synchronous(op, args, kwargs)
        if op in LITERALS:
            return self.literal
        for tensor in tensors_in((args, kwargs)) if self.aliased else ():
            if (value := self.values.get(tensor)) is not None:
                self.aliased.require_readable(value)
                if any(tensor is x for x in written_by(op, args, kwargs)):
                    self.aliased.require_writable(value)
        if torch.Tag.data_dependent_output in op.tags and len(args) == 1:
            return lambda value: self.reads.read(args[0], value)
        is_random = draws(op, args, kwargs)
        if is_random and any(isinstance(x, torch.Generator) for x in (*args, *kwargs.values())):
            raise Failure("it draws from a generator of its own", "Use torch's default generator.")
        # A draw that does not count has to be rewound, which another thread must not notice.
        is_forbidden = self.run.retrace and not self.run.retrace.may_draw
        if is_random and (is_forbidden or (self.run.speculations and others_may_draw())):
            raise Failure(*RANDOM)
        if op in (aten.equal.default, aten.allclose.default):
            return lambda outcome: self._compare(op, args, kwargs, outcome)
        if not is_random and (finish := self.masks.begin(op, args, kwargs)):
            return finish
        if op.namespace not in ("aten", "prims", "xpcompile"):
            return self._custom(op, args, kwargs)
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

    def _compare(self, op: Operator, args: Args, kwargs: Kwargs, outcome: bool) -> None:
        """Guard the outcome of ``torch.equal`` or ``torch.allclose``."""
        if op is aten.allclose.default:
            same = self.compute(aten.isclose.default, *args, **kwargs)
        elif args[0].shape == args[1].shape:
            same = self.compute(aten.eq.Tensor, *args)
        else:
            return
        self.reads.note_branch(self.run.caller(), outcome)
        self.reads.specialize(self.compute(aten.all.default, same), outcome)

    def _on_host(self, op: Operator, args: Args, kwargs: Kwargs, result: object) -> None:
        """Have the prologue or a host call run an operator whose shape depends on the data."""
        if self.needs_grad and any(x.requires_grad for x in tensors_in((args, kwargs))):
            raise Failure(f"it needs gradients through {op}, whose shape depends on the data")
        results = tensors_in(result)
        inputs = self.hoist((op, args, kwargs), blanks(list(map(like, results))))
        if inputs is None:
            self.bind(self.host_call(str(op), (op, args, kwargs), result), results)
            if all(x.is_contiguous() for x in results):
                return
            inputs = list(map(self.value_of, results))
        self._restore_layouts(inputs, results)

    def _custom(self, op: Operator, args: Args, kwargs: Kwargs) -> Finish:
        """Make a host call of an operator that someone has registered. The worker lacks those."""
        schema, operands = compat.schema(op), tensors_in((args, kwargs))
        is_tracked = self.needs_grad and any(x.requires_grad for x in operands)
        if is_tracked or schema.is_mutable or not schema.returns or is_view(op) or is_seeded(op):
            cause = f"it uses the operator {op}, which does more than compute a result"
            raise Failure(cause, hint=Hint.NEEDS_WAITING)

        def finish(result: object) -> None:
            self.bind(self.host_call(str(op), (op, args, kwargs), result), tensors_in(result))
            self._restore_layouts(list(map(self.value_of, tensors_in(result))), tensors_in(result))

        return finish

    def _restore_layouts(self, inputs: list[Value], results: list[Tensor]) -> None:
        """Let `results` stand for copies of contiguous `inputs`, each in its own order of axes."""
        self.bind(self.append(copies, (inputs, [list(x.dim_order()) for x in results])), results)

    def emit_other(self, item: object, place: Function, emit: Function) -> Expression | None:
        return Constant(item) if is_operator(item) else super().emit_other(item, place, emit)


def _devices(args: Args, kwargs: Kwargs) -> list[torch.device]:
    """Return the devices from whose generators an operator may draw."""
    return [kwargs.get("device") or torch.device("cpu"), *(x.device for x in tensors_in(args))]
