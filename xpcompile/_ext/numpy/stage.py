"""Adds the loops and branches of rewritten code to a graph on NumPy's arrays."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from xpcompile._core.ir import primitives
from xpcompile._core.ir.blocks import Node, Value
from xpcompile._core.trace.engine import TracingEngine
from xpcompile._core.util.aliases import Function
from xpcompile._core.util.errors import Failure, Hint
from xpcompile._core.util.hooks import unwatched
from xpcompile._ext.dynamic.sizes import GraphSymbolicTracer
from xpcompile._ext.loops.graph_stage import GraphStage
from xpcompile._ext.loops.stage import ArrayType, Leaf, Refusal, RunPlain, Traced, Truth
from xpcompile._ext.numpy import dtypes
from xpcompile._ext.numpy.nodes import Operation
from xpcompile._ext.numpy.operands import normalised, operand
from xpcompile._ext.numpy.primitives import DATA
from xpcompile._ext.numpy.symbolic import array_of, is_traced, real
from xpcompile._ext.numpy.tracer import NumpyTracer

#: NumPy takes microseconds to spell out the name of a dtype.
_name_of = functools.cache(operator.attrgetter("name"))


def _unwrapped(x: object) -> object:
    return real(x) if array_of(x) else x


class NumpyStage(GraphStage):
    """The stage for Python's own loops and branches. If the real call `is_long`, few may unroll."""

    def __init__(
        self,
        tracer: NumpyTracer,
        is_long: bool,
        engine: TracingEngine,
        symbolic: GraphSymbolicTracer,
        *,
        may_cut: bool,
    ) -> None:
        super().__init__(engine, symbolic, may_cut=may_cut)
        self._numpy, self._is_long = tracer, is_long
        tracer.truth, tracer.hazards = self.truth, self.hazards
        #: Whether a loop or branch has passed on an array that cannot be written to.
        self._has_read_only = False

    def finish(self) -> None:
        """A merged array is writeable and in C order, so no change may depend on that."""
        tracer = self._numpy
        if any(
            (x.is_merged and self._has_read_only)
            or (x.depends_on_layout and tracer.has_changed_layout)
            for x in tracer.written
        ):
            cause = "a change in place depends on the layout of an array from a loop or branch"
            raise Failure(cause, "Change a copy.")
        super().finish()

    @unwatched
    def type_of(self, value: object) -> ArrayType | None:
        """NumPy's scalars count as arrays. So do real arrays, which a plain run has for proxies."""
        is_real = isinstance(value, np.generic) or (
            type(value) is np.ndarray and not self.run.active
        )
        if not (is_real or array_of(value)):
            return None
        data = real(value)
        is_numeric = dtypes.is_numeric(data.dtype)
        return (
            ArrayType(_name_of(data.dtype), data.shape, type(data).__name__) if is_numeric else None
        )

    def is_mutable(self, value: object) -> bool:
        return array_of(value) is not None and isinstance(value, np.ndarray)

    def adapted(self, fn: Function, clone: Function) -> Function:
        """In a plain run, no function is given substitutes. So it gets real arrays."""
        if not self.is_plain:
            return clone

        def on_real(*args: object, **kwargs: object) -> object:
            return clone(
                *map(_unwrapped, args), **{name: _unwrapped(x) for name, x in kwargs.items()}
            )

        return on_real

    def truth(self, array: Any) -> Truth:
        is_number = is_traced(array) and array._xpc.labels is None
        return super().truth(array) if is_number else bool(array)

    def _zeros(self, like: Any) -> Value:
        return self._numpy.graph.constant(np.zeros(like.shape, like.dtype))

    def _number(self, number: bool | float) -> Value:
        return self._numpy.graph.constant(np.asarray(number))

    def _saved(self, array: Any) -> Callable[[], object]:
        return functools.partial(np.copyto, real(array), real(array).copy())

    def _is_operation(self, node: Node) -> bool:
        return isinstance(node.op, Operation)

    @unwatched
    def _value(self, leaf: Leaf) -> Any:
        if (array := array_of(leaf)) is not None:
            flags = array.value.flags
            self._numpy.has_changed_layout |= not flags.c_contiguous
            self._has_read_only |= type(array.value) is np.ndarray and not flags.writeable
        elif isinstance(leaf, np.generic):
            made = operand(normalised(leaf, DATA), DATA)
            return made if type(made) is Value else self._numpy.graph.constant(np.asarray(made))
        return super()._value(leaf)

    @unwatched
    def _leaf(self, sample: Leaf, value: Any) -> Leaf:
        if not isinstance(sample, (np.ndarray, np.generic)):
            return super()._leaf(sample, value)
        proxy = self._array(sample, value)
        proxy._xpc.memory.is_merged = True
        return proxy

    def repeat(
        self, step: Traced, go: Truth, carry: Sequence[Leaf], run_plain: RunPlain
    ) -> list[Leaf]:
        inner = (x.args[0] for x in step.block.all_nodes() if x.op is primitives.while_loop)
        if self._is_long and any(body not in self._numpy.vectorized for body in inner):
            cause = "it has nested loops over single elements, which a graph would not speed up"
            remedy = "Write the inner loop with whole arrays or slices."
            raise Refusal(Failure(cause, remedy, hint=Hint.FINAL))
        return super().repeat(step, go, carry, run_plain)
