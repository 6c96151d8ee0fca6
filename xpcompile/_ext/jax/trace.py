"""Traces one call with ``jax.make_jaxpr``, and gives it a prologue and an epilogue.

No real call comes first, as it does on torch. So each trace is speculative: it is ended before any
effect, and before it changes an object.
"""

import sys
from collections.abc import Sequence
from contextlib import nullcontext
from numbers import Integral
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr

from xpcompile._core.dispatch.config import Config
from xpcompile._core.function import context
from xpcompile._core.function.budget import Meter
from xpcompile._core.function.job import Job
from xpcompile._core.ir import expressions as ex
from xpcompile._core.ir.expressions import Expression
from xpcompile._core.ir.numbers import SPECIALIZED, Position
from xpcompile._core.ir.prologue import Prologue
from xpcompile._core.ir.template import Template, hole
from xpcompile._core.state.objects import Tree
from xpcompile._core.state.paths import BranchLog
from xpcompile._core.state.templates import Emitter
from xpcompile._core.state.walk import PythonState
from xpcompile._core.trace.monitor import Monitor
from xpcompile._core.trace.run import Retrace, Run, side_effect
from xpcompile._core.util import advice, interrupts
from xpcompile._core.util.aliases import Args, Array, Function, Kwargs
from xpcompile._core.util.errors import BranchMismatchError, Failure, Hint, Suspects, summary
from xpcompile._core.util.origin import Location, places_in
from xpcompile._core.util.warning_filters import warning_filter
from xpcompile._ext.dynamic.substitution import Substitution
from xpcompile._ext.jax import options
from xpcompile._ext.jax.arguments import is_array, is_tracer, require_unchanged
from xpcompile._ext.jax.engine import TraceEngine
from xpcompile._ext.jax.numbers import (
    JaxSymbolicTracer,
    float_dtypes,
    missed_refusals,
    passing_arrays_to_jax,
)
from xpcompile._ext.jax.observer import JaxObserver
from xpcompile._ext.jax.stage import JaxStage
from xpcompile._ext.loops.frames import Unrolling
from xpcompile._ext.loops.rewriting import Rewriting
from xpcompile._ext.loops.stage import Bail, Choice, Refusal, emit_choice

#: What JAX raises where Python needs the value of a tracer.
NEEDS_DATA = jax.errors.ConcretizationTypeError, jax.errors.TracerIntegerConversionError
#: A sample for every jaxpr's last input: the serial number by which callbacks find their call.
NO_RUN = np.int32(0)


class WatchedCall:
    """One run of the function on tracers, with what its guards and templates are made of."""

    def __init__(self, job: Job, args: Args, kwargs: Kwargs, symbolic: JaxSymbolicTracer) -> None:
        self._job, self._args, self._kwargs, self.symbolic = job, args, kwargs, symbolic
        # An array that is no tracer is a constant of the jaxpr, and is guarded by its identity.
        self.state = PythonState(is_array=is_tracer, is_speculative=True)
        self.state.add_call(job, args, kwargs)
        symbolic.find_parameters(self.state)
        self._clones = Substitution(symbolic)

    def run(self, engine: TraceEngine, unrolling: Unrolling | None, finish: Function) -> object:
        """Return the function's result, or raise a `Failure`.

        With `unrolling` its control flow is rewritten, and `finish` is as for `Rewriting`.
        """
        symbolic, clones = self.symbolic, self._clones
        run = Run(self.state, sys._getframe(), Retrace(()), is_speculative=True)
        self.monitor = monitor = Monitor(run, JaxObserver(run))
        symbolic.entry, fn, result = run.entry, clones.around(self._job.fn), None
        if unrolling is not None:
            Rewriting(JaxStage(engine, symbolic, clones, monitor), unrolling, finish)
        if has_proxies := unrolling is not None or bool(symbolic.arguments):
            engine.clone = clones.clone
        try:
            with (
                context.changed(engine=engine, xp=self._job.xp),
                warning_filter(monitor.on_warning),
                run.running(),
                monitor.protecting(self.state),
                monitor.watching(),
                passing_arrays_to_jax() if has_proxies else nullcontext(),
            ):
                result = engine.inlined(fn)(*self._args, **self._kwargs)
        except Refusal as refusal:
            raise refusal.failure from None
        except Bail:
            raise Failure("it always raises or warns") from None
        monitor.require_unbroken()
        changes = self.state.changes()
        if (
            failure := run.failure
            or symbolic.failure
            or (side_effect(changes) if changes else None)
        ):
            # With no real call, there is no special data that another call might lack.
            raise failure.copy(hint=Hint.NONE if failure.hint is Hint.OTHER_CALL else failure.hint)
        return result

    def emit(self, value: object, arrays: list[Array], *, frozen: bool = False) -> Expression:
        """Return `value` as part of a template, and add the tracers in it to `arrays`."""

        def place(array: Array) -> int:
            arrays.append(array)
            return len(arrays) - 1

        def special(item: Any) -> Expression | None:
            if is_array(item):
                return None if self.state.fact_of(item) and frozen else hole(place(item))
            if isinstance(item, jax.tree_util.PyTreeDef):
                return ex.Constant(item)
            if type(item) is Choice:
                return emit_choice(item, emitter.emit)
            if (original := self._clones.original(item)) is not item:
                return emitter.emit(original)
            return None if self.state.fact_of(item) else self.symbolic.emit(item, place)

        emitter = Emitter(self.state, special, frozen)
        return emitter.emit(value)


def explained(error: Exception) -> Failure:
    """Return the failure for an error in a trace. A plain run will raise the function's own."""
    stack = places_in(error)
    if isinstance(error, Failure):
        return error.copy(stack=error.stack or stack)
    remedy = advice.for_control_flow(stack) or advice.KEEP_ARRAY
    hint = Hint.CONTROL_FLOW if isinstance(error, NEEDS_DATA) else Hint.NONE
    return Failure(f"JAX cannot trace it ({summary(error)})", remedy, stack, hint)


class JaxTrace:
    """A trace of one call, in which the numbers at `dynamic` are proxies. Raises a `Failure`.

    The inputs of `jaxpr` are `arrays`, `numbers` and the serial number. Its results are the arrays
    of `epilogue`, and last the flag if it `is_flagged`.
    """

    jaxpr: ClosedJaxpr
    prologue: Prologue
    epilogue: Template

    def __init__(
        self,
        job: Job,
        args: Args,
        kwargs: Kwargs,
        tree: Tree,
        config: Config,
        dynamic: frozenset[Position],
    ) -> None:
        self._job, self._call, self._tree, self._config = job, (args, kwargs), tree, config
        self._dynamic = dynamic
        self.arrays = list({id(x): x for x in tree.leaves if is_array(x)}.values())
        #: The numbers that meet an array, by their names in the prologue.
        self.numbers: dict[str, object] = {}
        self.path = BranchLog(Meter())
        unrolling = self._unrolling = Unrolling(config.unrolled) if config.loops else None
        #: The numbers that are to blame if the trace fails just now.
        self._suspects = frozenset[Position]()
        try:
            with self.path.logging() if config.dynamic and not config.loops else nullcontext():
                self._trace()
                if self.numbers:  # Only a first trace can tell which numbers have to be inputs.
                    self._trace()
        except BranchMismatchError:
            raise
        except Exception as error:
            interrupts.reraise(error)
            failure = explained(error)
            if dynamic:
                suspects = failure.suspects.positions or self._suspects
                raise self._specialized(failure.stack, suspects) from None
            raise unrolling.diagnose(job.parameters.fn, failure) if unrolling else failure from None

    def _trace(self) -> None:
        names, inputs = list(self.numbers), (*self.arrays, *self.numbers.values(), NO_RUN)
        # JAX caches by the function, so each trace has one of its own.
        self.jaxpr = jax.make_jaxpr(lambda *tracers: self._evaluate(tracers))(*inputs)
        if names and names != list(self.numbers):
            raise Failure("it does something else each time that it is traced")

    def _evaluate(self, tracers: Sequence[Array]) -> list[Array]:
        count, leaves = len(self.arrays), self._tree.leaves
        symbolic = JaxSymbolicTracer(dict(zip(self.numbers, tracers[count:-1], strict=True)))
        by_id = dict(zip(map(id, self.arrays), tracers, strict=False))
        arrays = {i: by_id[id(x)] for i, x in enumerate(leaves) if id(x) in by_id}
        try:
            args, kwargs = symbolic.with_proxies(self._tree, self._call, self._dynamic, arrays)
            call = WatchedCall(self._job, args, kwargs, symbolic)
            engine = TraceEngine(tracers[-1], call.emit)
            result = call.run(engine, self._unrolling, Choice)
            outputs: list[Array] = []
            self.epilogue = Template(call.emit(result, outputs))
            self.out_shardings = options.out_shardings(self._job, result, outputs)
            self.callbacks, self.is_flagged = engine.callbacks, engine.flagged
            self._note_guards(call, tracers[:count])
            self.numbers = {name: x.value for name, x in symbolic.wanted.items()}
            return [*outputs, engine.ok] if engine.flagged else outputs
        finally:
            self._suspects = symbolic.latest
            symbolic.end()

    def _note_guards(self, call: WatchedCall, tracers: Sequence[Array]) -> None:
        state = call.state
        require_unchanged(state.arrays())
        call.monitor.add_settings()
        libraries = tuple(state.library_guards())
        self.prologue = Prologue(state.guards(), libraries)
        self.number_prologue = call.symbolic.prologue
        self.labels, self.codes = state.labels(), call.monitor.codes
        #: The variables of the prologue for `arrays`, and for all that can change inside.
        self.variables = [state.variable_of(x) for x in tracers]
        self.containers = {x.name: type(x.value) for x in state.facts if x.contents is not None}

    def require_like(self, exact: "JaxTrace") -> None:
        """Raise unless it agrees with a trace on real numbers, which JAX may tell from proxies."""
        if (place := exact.path.first_divergence(self.path)) is not None:
            raise self._specialized([place])
        own, theirs, is_rewritten = self.jaxpr.jaxpr, exact.jaxpr.jaxpr, bool(self._config.loops)
        missed = [missed_refusals(x, is_rewritten=is_rewritten) for x in (own, theirs)]
        has_other_types = self.jaxpr.out_avals != exact.jaxpr.out_avals and not is_rewritten
        if (
            missed[0] > missed[1]
            or has_other_types
            or not float_dtypes(own) <= float_dtypes(theirs)
        ):
            raise self._specialized(())

    def _specialized(
        self, stack: Sequence[Location], suspects: frozenset[Position] = frozenset()
    ) -> Failure:
        """Return a failure that blames some numbers. Integers are likeliest, as axes or sizes."""
        leaves = enumerate(self._tree.leaves)
        integers = self._dynamic & {(i, None) for i, x in leaves if isinstance(x, Integral)}
        blamed = (suspects & self._dynamic) or integers or self._dynamic
        return Failure(SPECIALIZED, "", stack, suspects=Suspects(blamed))
