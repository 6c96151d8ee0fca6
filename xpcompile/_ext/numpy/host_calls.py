"""Makes host calls of the functions that cannot be traced.

A library's function is traced until it meets something that proxies cannot do, such as a kernel in
C. An `Escape` then unwinds to the innermost call that can run on real arrays instead. What that
call has traced so far is dropped, and it becomes one node, which calls the function again.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from types import MethodType
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import numpy as np

from xpcompile._core.function.arguments import ATOMS
from xpcompile._core.function.numbers import is_number
from xpcompile._core.ir import expressions as ex
from xpcompile._core.ir.blocks import Value
from xpcompile._core.runtime.host import arrays_of
from xpcompile._core.util import containers, interrupts
from xpcompile._core.util.aliases import Args, Function, Kwargs
from xpcompile._core.util.arrays import has_type
from xpcompile._core.util.errors import Failure, summary
from xpcompile._core.util.hooks import call_watched, unwatched
from xpcompile._core.util.origin import stack_of
from xpcompile._ext.dynamic.integers import has_proxies
from xpcompile._ext.numpy import functions, on_host
from xpcompile._ext.numpy.nodes import Operation
from xpcompile._ext.numpy.specs import ArraySpec
from xpcompile._ext.numpy.symbolic import ALLOCATIONS, NumpyProxy, array_of, leaves, real

if TYPE_CHECKING:
    from xpcompile._ext.numpy.tracer import NumpyTracer


class Escape(BaseException):
    """Unwinds to a call that can become a host call. No ``except Exception`` may catch it."""


class _Mark(NamedTuple):
    """The state of the trace when a function started."""

    writes: int
    allocation: int
    float_read: Failure | None
    take_back: Callable[[], None]


class HostCalls:
    """Makes the host calls of one trace."""

    def __init__(self, tracer: NumpyTracer) -> None:
        self._tracer, self._errors = tracer, np.geterr()
        #: How many calls are running that could become host calls.
        self._depth = 0
        #: The reason for the `Escape` that is under way. Code in C may swallow the exception.
        self._failure: Failure | None = None
        #: The code that was last entered to be traced through.
        self.starting: object = None
        #: The functions that have become host calls.
        self._made: set[object] = set()

    def escape(self, failure: Failure) -> NoReturn:
        run = self._tracer.run
        failure = failure.copy(stack=failure.stack or stack_of(sys._getframe(), run.entry))
        if not self._depth or not run.active:
            run.stop(failure)
        self._failure = failure
        raise Escape

    def check(self) -> None:
        """Raise an `Escape` again that has been swallowed."""
        if self._failure is not None:
            raise Escape

    @unwatched
    def attempt(self, fn: Function, body: Function, args: Args, kwargs: Kwargs) -> object:
        """Trace through `body`, which does what `fn` does. If that fails, call `fn` on the host."""
        tracer = self._tracer
        if not tracer.is_active:
            if not tracer.has_ended and _identity(fn) in self._made:
                body, args, kwargs = containers.map_leaves(self._original, (fn, args, kwargs))
            return call_watched(body, args, kwargs)
        start, error = self._start(), None
        self._depth, self.starting = self._depth + 1, getattr(body, "__code__", None)
        try:
            result = call_watched(body, args, kwargs)
        except Escape:
            result = None
        except Exception as raised:  # A kernel in C may have refused a proxy for its type.
            interrupts.reraise(raised)
            if self._failure is None and not any(map(_is_proxy, leaves((args, kwargs)))):
                raise
            error = raised
        finally:
            self._depth, self.starting = self._depth - 1, None
        failure, self._failure = self._failure, None
        # Python has computed with a float from the data, which no later trace is going to follow.
        has_read = tracer.run.notes.float_read is not start.float_read
        has_read = has_read and (tracer.reads_stay or functions.is_pure(fn))
        if failure is None and error is None and not has_read:
            return result
        try:
            return self._call(fn, args, kwargs, start)
        except Exception as refusal:
            interrupts.reraise(refusal)
        if failure is None and error is None:
            return result
        if failure is None:
            raise error  # type: ignore[misc]
        if not self._depth:
            cause = f"it calls {functions.full_name(fn)}, and that {failure.cause[3:]}"
            failure = failure.copy(cause=cause) if failure.cause.startswith("it ") else failure
        self.escape(failure)

    def _start(self) -> _Mark:
        tracer = self._tracer
        counts = len(tracer.written), next(ALLOCATIONS)
        return _Mark(*counts, tracer.run.notes.float_read, tracer.graph.checkpoint())

    def of_numpy(self, fn: Function, args: Args, kwargs: Kwargs) -> object:
        """Make a host call of one of NumPy's functions."""
        try:
            return self._call(fn, args, kwargs)
        except TypeError:  # Only types decide that, so the function may catch it.
            raise
        except Exception as error:
            interrupts.reraise(error)
            reason = error.cause[3:] if isinstance(error, Failure) else f"raises {summary(error)}"
        self.escape(Failure(f"it calls {functions.full_name(fn)}, and that {reason}"))

    def _call(self, fn: Any, args: Args, kwargs: Kwargs, start: _Mark | None = None) -> object:
        """Call `fn` on real arrays, add that to the trace, and return its result with proxies."""
        tracer = self._tracer
        while type(fn) is functools.partial:
            fn, args, kwargs = fn.func, (*fn.args, *args), fn.keywords | kwargs
        if start and any(x.serial < start.allocation for x in tracer.written[start.writes :]):
            raise Failure("it has changed an array in place")
        given, structure = containers.flatten((fn, args, kwargs))
        tracer.require_true(given)
        tracer.require_time_of_call()
        with tracer.run.pause():
            self._require_repeatable(given)
        outputs = set(map(id, functions.outputs(fn, args, kwargs)))
        call = on_host.CallOnHost(
            structure,
            tuple(sorted(np.geterr().items() - self._errors.items())),
            tuple(i for i, x in enumerate(given) if id(x) in outputs),
        )
        with tracer.paused():
            outcome = call.run(list(map(self._original, given)))
        for i in outcome.changed:
            self._require_changeable(given[i], given)
        self._made.add(_identity(fn))
        if start:
            start.take_back()
        is_node = any(map(self._varies, given))
        results: Iterator[Any] = iter(self._node(fn, (*call, given), outcome) if is_node else ())

        def traced(y: Any) -> object:
            if id(y) in outcome.positions:
                return given[outcome.positions[id(y)]]
            if not is_node:
                return tracer.constants.adopt(y.copy("K")) if type(y) is np.ndarray else y
            return self._result(next(results), y)

        result = on_host.rebuilt(outcome.result, traced, [])
        for i, array in outcome.changed.items():
            tracer.call(np.copyto, given[i], traced(array.copy("K")))
        return result

    def _node(self, fn: Function, fields: Args, outcome: on_host.Outcome) -> list[Value]:
        """Add the node of a host call, and return its results."""
        graph, made = self._tracer.graph, (on_host.parts, fields, dict[str, object]())
        with graph.run.pause():
            node = graph.run.attempt(graph.host_call, functions.full_name(fn), made, outcome.parts)
        assert node is not None
        node.result = [graph.new_value(None) for _ in arrays_of(outcome.parts)]
        return list(node.result)

    def _result(self, value: Value, y: Any) -> object:
        """Return the proxy for what a host call has returned. The graph has that in C order."""
        tracer = self._tracer
        data = y.copy("K") if type(y) is np.ndarray else np.asarray(y)[()]
        value.spec = ArraySpec.of(np.array(data, order="C") if data.ndim else data)
        if value.spec != (spec := ArraySpec.of(data)):
            value = tracer.graph.operate(Operation("numpy.copy"), (value,), {}, spec)
        owns_data = getattr(y, "base", None) is None and not tracer.run.is_speculative
        proxy = tracer.new(data, node=value, owns_data=owns_data)
        return tracer.read_number(proxy) if type(y) is float else proxy

    def _require_changeable(self, target: object, given: list[object]) -> None:
        """Raise a `Failure` unless it is enough to assign the changed copy to `target`."""
        array, others = array_of(target), (array_of(x) for x in given if x is not target)
        is_writable = array and not array.memory.unwritable and array.value.flags.writeable
        if not array or not is_writable or any(x and x.memory is array.memory for x in others):
            raise Failure("it changes an array in place")

    def _varies(self, leaf: object) -> bool:
        """Return whether an argument may differ in another call, although the guards hold."""
        if (array := array_of(leaf)) is not None:
            return array.memory.is_traced
        return _is_proxy(leaf) or self._original(leaf) is not leaf

    def _original(self, leaf: Any) -> object:
        """Return the caller's own object for a retrace's copy or proxy, as a warm call has it."""
        if type(leaf) is MethodType:
            owner = self._original(leaf.__self__)
            return leaf if owner is leaf.__self__ else MethodType(leaf.__func__, owner)
        if type(leaf) is slice and not any(map(_is_proxy, leaves(leaf))):
            return leaf
        clones = self._tracer.graph.clones
        leaf = clones.original(leaf) if clones else leaf
        return self._tracer.inputs.originals.get(
            id(leaf), real(leaf) if _is_proxy(leaf) or type(leaf) is slice else leaf
        )

    def _require_repeatable(self, given: list[Any]) -> None:
        """Raise a `Failure` for an argument that a warm call cannot pass, or may not call."""
        run = self._tracer.run
        owner = given[0].__self__ if type(given[0]) is MethodType else None
        if run.is_speculative and id(owner) in run.state.protected:
            raise Failure("it may have a side effect")
        # The call gets copies of plain arrays only, and may take any argument for its ``out``.
        others = (x for x in given if type(x) is not np.ndarray)
        if run.may_be_untaken and any(has_type(x, np.ndarray) for x in others):
            raise Failure("it may write to a subclass of ndarray")
        for leaf in given:
            leaf = leaf.__self__ if type(leaf) is MethodType else leaf
            is_data = _is_proxy(leaf) or is_number(leaf) or type(leaf) in (np.ndarray, slice)
            is_data = is_data or (type(leaf) is set and ATOMS.issuperset(map(type, leaf)))
            # An object that the function has made may hide proxies.
            if not (
                is_data or isinstance(self._tracer.graph.emit(leaf, []), (ex.Constant, ex.Variable))
            ):
                raise Failure(f"it passes on a {type(leaf).__name__} that it has made")


def _is_proxy(leaf: object) -> bool:
    return has_type(leaf, NumpyProxy) or has_proxies(leaf)


def _identity(fn: Any) -> object:
    while type(fn) is functools.partial:
        fn = fn.func
    return id(getattr(fn, "__func__", fn))
