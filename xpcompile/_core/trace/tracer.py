"""What the tracers of tensors and of NumPy's arrays share."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, NoReturn

from xpcompile._core.ir import primitives
from xpcompile._core.ir.blocks import Block, Node, Value, values_in
from xpcompile._core.ir.builder import GraphBuilder
from xpcompile._core.ir.expressions import Expression
from xpcompile._core.ir.template import Template, hole
from xpcompile._core.runtime.host import HostCall, arrays_of, outline
from xpcompile._core.state.facts import Fact
from xpcompile._core.state.templates import Emitter, Invocation
from xpcompile._core.trace.cost import CostLimit
from xpcompile._core.trace.extension import Extension
from xpcompile._core.trace.reads import Reads, holds
from xpcompile._core.trace.run import Run
from xpcompile._core.util.aliases import Array, Function
from xpcompile._core.util.clones import Clones
from xpcompile._core.util.errors import Failure

if TYPE_CHECKING:
    from xpcompile._core.ir.specs import Like

#: The nodes that say something about the data, and that a host call makes needless.
_CONDITIONS = (holds, primitives.expect, primitives.tolerate)


class Tracer(GraphBuilder):
    """Builds the graph of a running call. A subclass sees the operations of one array library."""

    #: Whether its arrays stand for NumPy's.
    is_for_numpy = False

    def __init__(self, run: Run, extensions: Sequence[Extension]) -> None:
        super().__init__()
        #: The extensions are kept in the order in which they see a call.
        self.run, self.extensions = run, extensions[::-1]
        self.reads, self.cost = Reads(self), CostLimit()
        #: Makes the clones of functions that the run calls, if an extension needs any.
        self.clones: Clones | None = None
        #: The nodes of functions that have become host calls. They stay only if others need them.
        self._superseded: set[Node] = set()
        #: How many of each block's constants have been changed by a block inside it.
        self.lost_constants = Counter[Block]()

    # Arrays

    def value_of(self, leaf: object) -> Any:
        for extension in self.extensions:
            leaf = extension.concrete(leaf)
        return super().value_of(leaf)

    def writable(self, array: Array) -> Value:
        value = super().writable(array)
        for extension in self.extensions:
            extension.on_write(array, value)
        return value

    def fact_of(self, array: Array) -> Fact | None:
        """Return the fact whose variable has an input, in the form in which the graph takes it."""
        return self.run.state.fact_of(array)

    def is_constant(self, array: Array) -> bool:
        """Return whether the signature of the call alone decides the data of `array`."""
        raise NotImplementedError

    def copy(self, array: Array) -> Array:
        """Return a contiguous copy of an array, for which the graph has no value yet."""
        raise NotImplementedError

    def copy_value(self, array: Array) -> Value:
        """Add a node that copies an array to the CPU, where no later change reaches it."""
        raise NotImplementedError

    def aside(self) -> AbstractContextManager[None]:
        """Return a context for a long pause, in which operations run at their usual speed."""
        return nullcontext()

    def refuse_loop(self, failure: Failure) -> NoReturn:
        """Stop tracing a library's loop that depends on the data."""
        raise failure

    def hoist(self, call: Invocation, samples: list[Array]) -> list[Value] | None:
        """Return inputs for the results of a call, if an extension has the prologue make it."""
        return next(filter(None, (x.hoist(call, samples) for x in self.extensions)), None)

    # Calls to Python

    def emit(self, value: object, inputs: list[Any], *, frozen: bool = False) -> Expression:
        """Return `value` as part of a template, and add its arrays to `inputs`."""

        def place(item: object) -> int:
            if all(item is not other for other in inputs):
                inputs.append(item)
            return [id(x) for x in inputs].index(id(item))

        def special(item: object) -> Expression | None:
            if not self.is_array(item) or self.is_for_numpy:
                return self.emit_other(item, place, emitter.emit)
            if frozen and (fact := self.run.state.fact_of(item)):
                return fact.variable
            return hole(place(item))

        emitter = Emitter(self.run.state, special, frozen)
        return emitter.emit(value)

    def emit_other(self, item: object, place: Function, emit: Function) -> Expression | None:
        """Return the part of a template for a clone, or for an extension's own object."""
        if self.clones and (original := self.clones.original(item)) is not item:
            expression: Expression = emit(original)
            return expression
        return next(filter(None, (x.emit(item, place, emit) for x in self.extensions)), None)

    def inlined(self, fn: Function) -> Function:
        """Return what to run for a function whose call is part of the trace: maybe a clone."""
        return self.clones.clone(fn) if self.clones else fn

    def host_call(self, name: str, made: Invocation, result: object) -> Node:
        """Add a host call that repeats the call `made`, whose results must be like `result`.

        Returns its node, which has yet to be bound to arrays.
        """
        inputs: list[Array] = []
        template = Template(self.emit(made, inputs))
        # A size of a result is taken to be that of an input. Each run checks whether it is.
        sizes = {n: x for each in self.extensions for n, x in each.result_sizes(inputs).items()}
        expected = outline(result, {n: of for n, (of, _) in sizes.items()})
        likes: list[Like] = [
            ([sizes[n][1]() if n in sizes else n for n in y.shape], y.dtype, y.device)
            for y in arrays_of(result)
        ]
        self.run.note_path(expected)
        return self.add_host_call(HostCall(name, template, expected), inputs, likes)

    def add_host_call(self, call: HostCall, inputs: list[Array], likes: list["Like"]) -> Node:
        calls = self.run.notes.host_calls
        node = self.append(primitives.host_call, (len(calls), inputs, likes))
        calls.append(call._replace(is_for_numpy=self.is_for_numpy))
        return node

    def checkpoint(self) -> Callable[[], None]:
        """Return a function that takes back what is traced after this point, for a host call.

        It forgets what Python has read from the data. The nodes stay while others need them.
        """
        notes, block = self.run.notes, self.open[-1]
        nodes, reads = len(block.nodes), len(notes.path)
        before = notes.to_rewrite, notes.float_read
        others = [extension.checkpoint() for extension in self.extensions]

        def take_back() -> None:
            del notes.path[reads:], notes.reads[reads:]
            notes.to_rewrite, notes.float_read = before
            for other in others:
                other()
            kept = [node for node in block.nodes[nodes:] if node.op not in _CONDITIONS]
            block.nodes[nodes:] = kept
            self._superseded.update(node for node in kept if node.result or node.writes)

        return take_back

    def drop_superseded(self) -> None:
        """Remove the nodes that host calls have replaced, unless something still uses them."""
        needed, kept = {x.base for x in values_in(self.root.results)}, []
        for node in reversed(self.root.nodes):
            touched = values_in((node.result, node.writes))
            if node not in self._superseded or any(x.base in needed for x in touched):
                kept.append(node)
                needed.update(x.base for x in node.operands())
        self.root.nodes = kept[::-1]
