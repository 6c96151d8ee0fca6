"""The points at which an extension takes part in a trace. The core itself needs none of them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from types import FrameType
from typing import TYPE_CHECKING, Any, TypeAlias

from xpcompile._core.ir.blocks import Value
from xpcompile._core.ir.expressions import Expression
from xpcompile._core.runtime.host import SizeOf
from xpcompile._core.state.templates import Invocation
from xpcompile._core.trace.trace import Trace
from xpcompile._core.util.aliases import Args, Array, Function, Kwargs
from xpcompile._core.util.compat import Operator
from xpcompile._core.util.errors import Failure

if TYPE_CHECKING:
    from xpcompile._core.trace.engine import TracingEngine

#: A function that is called with the result of an operator that has just run.
Finish: TypeAlias = Callable[[Any], None]
#: Carries out a call of torch's Python API, given the function and its arguments.
Proceed: TypeAlias = Callable[[Function, Args, Kwargs], Any]


class Extension:
    """Adds a feature to one trace. Each method does nothing unless it is overridden.

    Extensions stack: of several, the last is the first to see a call.
    """

    #: Whether it runs code that the real call has not, such as both sides of a branch.
    is_speculative = False

    # Before the call

    def arguments(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        """Return the arguments that the function is to get."""
        return args, kwargs

    def attach(self, engine: TracingEngine) -> None:
        """Connect to the tracer, once the prologue has variables for the arguments."""

    def around(self, fn: Function) -> Function:
        """Return what to call in the place of the function."""
        return fn

    # During the call

    def intercept(self, proceed: Proceed, func: Function, args: Args, kwargs: Kwargs) -> object:
        """Carry out a call of torch's Python API."""
        return proceed(func, args, kwargs)

    def on_operator(self, op: Operator, args: Args, kwargs: Kwargs) -> Finish | None:
        """Inspect an ATen operator before it runs. Return a `Finish` to get its result."""

    def on_write(self, array: Array, value: Value) -> None:
        """Note that an array, which stands for `value`, is about to be changed in place."""

    def on_call(self, frame: FrameType) -> None:
        """Note that a Python function is starting, other than torch's or xpcompile's."""

    def on_return(self, frame: FrameType) -> None:
        """Note that such a function is returning, raising or yielding."""

    def concrete(self, operand: object) -> object:
        """Return what a proxy stands for as an operand of a node. Other operands are unchanged."""
        return operand

    def emit(self, item: object, place: Function, emit: Function) -> Expression | None:
        """Return the part of a template for one of the extension's own objects.

        `place` gives the position of a `Value` among the template's arrays.
        """

    def hoist(self, call: Invocation, samples: list[Array]) -> list[Value] | None:
        """Have the prologue make a call whose results have data-dependent sizes, if it can.

        Returns inputs for those results, which in this call are like the contiguous `samples`.
        """

    def result_sizes(self, inputs: list[Any]) -> Mapping[object, tuple[SizeOf, Callable[[], Any]]]:
        """Return the dynamic sizes that a host call's results may share with its inputs.

        They are keyed by their present values. Each comes with a function that emits it.
        """
        return {}

    def checkpoint(self) -> Callable[[], None]:
        """Return a function that forgets all that Python learns after this point."""
        return lambda: None

    # After the call

    def finish(self) -> dict[str, Array]:
        """Complete the graph, which has its results. Returns more inputs by their variables."""
        return {}

    def amend(self, trace: Trace, inputs: list[Array]) -> None:
        """Complete the trace."""

    def comparable(self, result: object) -> tuple[object] | None:
        """Return a 1-tuple of the result in the real call's form, or ``None`` if it is made up."""
        return (result,)

    def diagnose(self, failure: Failure) -> Failure:
        """Return a failure of the trace, with what the extension knows about its cause."""
        return failure

    def close(self) -> None:
        """Let go of the call's arrays, however the trace has ended."""
