"""Traces one graph with ``jax.jit``."""

import functools
import itertools
import operator
from collections.abc import Iterable, Sequence, Set
from contextlib import nullcontext
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, Var

from xpcompile._core.control.engine import local_collector
from xpcompile._core.dispatch.variation import DYNAMIC_TYPES, SPECIALIZED, Position
from xpcompile._core.function import context
from xpcompile._core.function.budget import Meter
from xpcompile._core.function.job import Job
from xpcompile._core.ir.prologue import NumberPrologue
from xpcompile._core.state.paths import Path
from xpcompile._core.util import advice, interrupts
from xpcompile._core.util.aliases import Args, Kwargs
from xpcompile._core.util.errors import BranchMismatchError, Failure, NeedsRewriting, summary
from xpcompile._core.util.origin import Location, places_in
from xpcompile._ext.dynamic.substitution import Substitution
from xpcompile._ext.dynamic.vectors import is_vector, packed
from xpcompile._ext.jax import barriers, options
from xpcompile._ext.jax.dependencies import Dependencies
from xpcompile._ext.jax.engine import RUNS, TraceEngine
from xpcompile._ext.jax.monitor import JaxMonitor
from xpcompile._ext.jax.numbers import (
    JaxSymbolicTracer,
    arrays_at_the_border,
    float_dtypes,
    missed_refusals,
)
from xpcompile._ext.jax.parts import is_array
from xpcompile._ext.jax.stage import JaxStage
from xpcompile._ext.jax.values import Arguments, Builder, Outline, substitute
from xpcompile._ext.loops.frames import Unrolling
from xpcompile._ext.loops.rewriting import Rewriting
from xpcompile._ext.loops.signals import Bail, Refusal
from xpcompile._ext.loops.stage import Choice

_NO_RUN = np.int32(0)
_ARRAY = object()
_HARMLESS_EFFECTS = {"InternalMutableArrayEffect", "NamedAxisEffect", "ReadEffect"}
NEEDS_DATA = jax.errors.ConcretizationTypeError, jax.errors.TracerIntegerConversionError
_serials = itertools.count()


class NeedsValue(Failure):
    """Some numbers have to be constants: those at `positions`, if it is known which."""

    positions: Set[int] = frozenset()


class JaxTrace:
    """A trace of one call, in which the numbers at the positions `dynamic` are followed."""

    build: Builder
    prologue: NumberPrologue
    #: Those of the followed numbers that this call needs as constants. See `JaxSymbolicTracer`.
    too_large: set[int]
    flagged = has_callbacks = False
    _last_inputs: tuple[Args, Args | None] = ((object(),), None)

    def __init__(
        self,
        job: Job,
        dynamic: tuple[int, ...],
        given: Arguments,
        *,
        watches_path: bool,
        converts_early: bool = False,
        unrolling: Unrolling | None = None,
    ) -> None:
        """Raises an `Failure`. `converts_early` is for `arrays_at_the_border`.

        With `unrolling`, the user's functions are rewritten.
        """
        self.job, self.dynamic, self.unrolling = job, dynamic, unrolling
        border = functools.partial(arrays_at_the_border, only_held=not converts_early)
        self._border = border if converts_early or unrolling else nullcontext
        # JAX may trace again, for another device or setting.
        self._captured, call = given.captured, (given.args, given.kwargs)
        self._blank = substitute(call, lambda x: _ARRAY if is_array(x) else x, given.captured)
        #: The script's numbers that are inputs, those that should be, and those that Python gets.
        self._inputs: list[str] = []
        self._wanted: dict[str, object] = {}
        self._returned: list[str] = []
        self._suspects: frozenset[Position] = frozenset()
        self._firsts = given.firsts
        self.dependencies = Dependencies(job.parameters.fn, given)
        self._monitor = JaxMonitor(self.dependencies)
        self._path, has_shardings = Path(Meter()), "in_shardings" in job.options.jax
        shardings = options.in_shardings(job, given) if has_shardings else None
        try:
            with self._path.following() if watches_path else nullcontext():
                if dynamic:  # Only a first trace can tell which numbers meet an array.
                    jax.eval_shape(lambda *xs: self._evaluate(*xs), *given.arrays, _NO_RUN)
                    self._inputs = list(self._wanted)
                self._stage(given, shardings)
        except BranchMismatchError:
            raise
        except Refusal as refusal:
            raise refusal.failure from None
        except Bail:
            raise Failure("it always raises or warns") from None
        except Exception as error:  # If it is the function's own, the plain call raises it again.
            interrupts.reraise(error)
            failure = _explain(error)
            if dynamic:
                failure = _needs_value(failure.stack, (i for i, _ in self._suspects))
            raise failure.as_final() if unrolling and not dynamic else failure from None
        self.dependencies.close()
        self._require_repeatable()
        self._has_free_results = jax.device_count() > 1 and _has_free_results(self.jaxpr)
        self._numbers = self.prologue.program().function([*self._inputs, *self._returned[::-1]])

    def _stage(self, given: Arguments, shardings: list[object] | None) -> None:
        job, wanted = self.job, self.job.options.jax
        keywords = {name: x for name, x in wanted.items() if name not in options.BY_PARAMETER}
        inputs = (*given.arrays, *self._wanted.values(), _NO_RUN)
        if shardings is not None:
            keywords["in_shardings"] = (*shardings, *[None] * (len(self._inputs) + 1))
        self._call = jax.jit(self._traced, **keywords)
        stage = self._call.trace(*inputs)
        more: dict[str, Any] = {}
        # After a failed check, the plain call needs the arrays that would be donated.
        if (donated := options.positions(job, given, "donate")) and not self.flagged:
            more["donate_argnums"] = donated
        if "out_shardings" in wanted:
            more["out_shardings"] = None, self._out_shardings
        if more:
            self._call = jax.jit(self._traced, **keywords, **more)
            stage = self._call.trace(*inputs)
        self.jaxpr = stage.jaxpr.jaxpr

    def _require_repeatable(self) -> None:
        """The plain call may have to take over after the graph has run."""
        names = {type(x).__name__ for x in self.jaxpr.effects} - _HARMLESS_EFFECTS
        if self.flagged and names - ({"OrderedIOEffect"} if self.has_callbacks else set()):
            cause = "it has both an effect of JAX's and a check or a callback"
            raise Failure(cause, "Return the new value, or use xpcompile.callback for the effect.")

    def require_like(self, exact: "JaxTrace") -> None:
        """`exact` is of the same call, with real numbers. JAX may tell those from stand-ins."""
        if (place := exact._path.parting_from(self._path)) is not None:
            raise _needs_value([place], ())
        missed = [missed_refusals(x.jaxpr, has_held=bool(self.unrolling)) for x in (self, exact)]
        if missed[0] > missed[1]:
            raise _needs_value((), ())
        own, theirs = ([x.aval for x in each.jaxpr.outvars] for each in (self, exact))
        has_other_types = own != theirs and not self.unrolling
        if has_other_types or not float_dtypes(self.jaxpr) <= float_dtypes(exact.jaxpr):
            raise _needs_value((), ())

    def numbers_for(self, given: Arguments) -> Args | None:
        """What the script computes for a call, or ``None`` if its guards fail."""
        try:
            numbers: Args | None = self._numbers(*(given.numbers[i] for i in self.dynamic))
        except Exception as error:  # The function itself gets to raise it.
            interrupts.reraise(error)
            return None
        return numbers

    def compile(self, given: Arguments, numbers: Args) -> None:
        try:
            self._call.lower(*given.arrays, *numbers[: len(self._inputs)], _NO_RUN).compile()
        except Exception as error:
            interrupts.reraise(error)
            raise Failure(f"XLA failed ({summary(error)})") from None

    def run(self, given: Arguments, numbers: Args) -> tuple[bool | None, Any]:
        """True and the result, or False and what the plain call that takes over must skip.

        Under a trace of the user's, which cannot say whether the graph holds, it is ``None``.
        """
        if self._has_free_results and any(map(_is_placed, given.arrays)):
            return False, None  # Only the plain call can tell where such a result has to lie.
        serial, replay, objects = _NO_RUN, None, [*given.objects, *numbers]
        if self.has_callbacks:
            serial = np.int32(next(_serials) % 2**31)
            replay = context.Replay(silent=context.is_silent())
            RUNS[int(serial)] = objects, replay
        try:
            ok, arrays = self._call(*given.arrays, *self._as_inputs(numbers), serial)
            if isinstance(ok, jax.core.Tracer):
                return None, None
            if not self.flagged or ok:
                return True, self.build(arrays, objects)
        except (Refusal, Exception) as error:  # As for arrays on two devices.
            interrupts.reraise(error)
        finally:
            if self.has_callbacks:
                del RUNS[int(serial)]
                self.dependencies.forget_changes(self._monitor.codes)
        return False, replay

    def _as_inputs(self, numbers: Args) -> Args:
        """Moving a number to the device is slow, so those that come again and again stay there."""
        inputs, (last, moved) = numbers[: len(self._inputs)], self._last_inputs
        if not self.unrolling:
            return inputs
        if not all(map(operator.is_, inputs, last)):
            self._last_inputs = inputs, None
            return inputs
        if moved is None:
            with jax.ensure_compile_time_eval():
                self._last_inputs = inputs, (moved := tuple(map(jax.device_put, inputs)))
        return moved

    def _traced(self, *inputs: jax.Array) -> object:
        outputs = barriers.as_written(self._evaluate, *inputs)
        if list(self._wanted) != self._inputs:
            raise Failure("it does something else each time that it is traced")
        return outputs

    def _evaluate(self, *inputs: jax.Array) -> tuple[jax.Array | None, list[jax.Array]]:
        *values, serial = inputs
        count = len(values) - len(self._inputs)
        symbolic = JaxSymbolicTracer(dict(zip(self._inputs, values[count:], strict=True)))
        arrays, position = (values[i] for i in self._firsts), itertools.count()

        def fill(x: object) -> object:
            if type(x) in DYNAMIC_TYPES:
                return (
                    symbolic.argument(x, (i, None)) if (i := next(position)) in self.dynamic else x
                )
            if is_vector(x):
                return packed(x, list(map(fill, x)))
            return next(arrays) if x is _ARRAY else x

        try:
            args, kwargs = substitute(self._blank, fill, self._captured)
            outputs = self._outputs(args, kwargs, serial, symbolic)
            if symbolic.failure is not None:
                raise symbolic.failure
            self.prologue, self.too_large = symbolic.prologue, {i for i, _ in symbolic.too_large}
            self._wanted = {name: number.value for name, number in symbolic.wanted.items()}
            return outputs
        finally:
            self._suspects = symbolic.latest
            symbolic.end()

    def _outputs(
        self, args: Args, kwargs: Kwargs, serial: jax.Array, symbolic: JaxSymbolicTracer
    ) -> tuple[jax.Array | None, list[jax.Array]]:
        before = Arguments(args, kwargs, self._captured)
        clones = Substitution(symbolic) if self.dynamic or self.unrolling else None
        engine = TraceEngine(serial, before.objects, clones.clone if clones else None)
        if clones and self.unrolling:
            Rewriting(JaxStage(engine, symbolic, clones), self.unrolling, Choice)
        with (
            context.changed(engine=engine, xp=self.job.xp),
            self._monitor.watching(),
            self._border(),
        ):
            result = engine.inlined(self.job.fn)(*args, **kwargs)
        if not before.is_same(Arguments(args, kwargs, self._captured)):
            raise Failure("it changes one of its arguments", "Return the new values instead.")
        outline = Outline(before.objects, engine.numbers)
        self.build, self._returned = outline.builder(result), engine.numbers
        self._out_shardings = options.spread(
            self.job.options.jax.get("out_shardings"), result, outline.arrays
        )
        for collector in engine.collectors.keys() & outline.containers.keys():
            raise local_collector(outline.containers[collector])
        self.flagged, self.has_callbacks = engine.flagged, engine.has_callbacks
        return engine.ok if engine.flagged else None, outline.arrays


def _has_free_results(jaxpr: Jaxpr) -> bool:
    """Whether some result does not depend on any input."""
    fed: set[object] = set(jaxpr.invars)
    for equation in jaxpr.eqns:
        if any(isinstance(x, Var) and x in fed for x in equation.invars):
            fed.update(equation.outvars)
    return not all(isinstance(x, Var) and x in fed for x in jaxpr.outvars)


def _is_placed(array: jax.Array) -> bool:
    return array.committed and array.devices() != {jax.devices()[0]}


def _needs_value(stack: Sequence[Location], positions: Iterable[int]) -> NeedsValue:
    failure = NeedsValue(SPECIALIZED, "", stack)
    failure.positions = set(positions)
    return failure


def _explain(error: Exception) -> Failure:
    stack = places_in(error)
    if isinstance(error, Failure):
        kind = NeedsRewriting if isinstance(error, NeedsRewriting) else Failure
        return kind(error.cause, error.advice, error.stack or stack)
    remedy = advice.for_control_flow(stack) or advice.KEEP_ARRAY
    kind = NeedsRewriting if isinstance(error, NEEDS_DATA) else Failure
    return kind(f"JAX cannot trace it ({summary(error)})", remedy, stack)
