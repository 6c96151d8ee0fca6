"""Compiles a JAX trace with ``jax.jit``, and links it with its prologue and epilogue."""

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np
from jax.extend.core import Jaxpr, Var, jaxpr_as_fun

from xpcompile._core.function import context
from xpcompile._core.function.job import Job
from xpcompile._core.ir import expressions as ex
from xpcompile._core.ir.guards import Guard, GuardFailure
from xpcompile._core.ir.prologue import Serve, link
from xpcompile._core.ir.template import variables_of
from xpcompile._core.util import interrupts
from xpcompile._core.util.aliases import Args, Array, Kwargs
from xpcompile._core.util.errors import Failure, Hint, summary
from xpcompile._ext.jax import options
from xpcompile._ext.jax.barriers import fenced
from xpcompile._ext.jax.callbacks import CallbackGuards
from xpcompile._ext.jax.engine import RUNS, is_staging
from xpcompile._ext.jax.trace import NO_RUN, JaxTrace

_HARMLESS_EFFECTS = {"InternalMutableArrayEffect", "NamedAxisEffect", "ReadEffect"}
_serials = itertools.count(1)

#: Gives the settings of JAX's that a jaxpr depends on.
SETTINGS = operator.attrgetter(
    "jax_enable_x64",
    "jax_default_matmul_precision",
    "jax_numpy_dtype_promotion",
    "jax_numpy_rank_promotion",
    "jax_default_prng_impl",
    "jax_random_seed_offset",
    "jax_threefry_partitionable",
)


class Jitted:
    """The compiled jaxpr of a trace. It takes only the inputs that it uses. Raises a `Failure`."""

    def __init__(
        self, job: Job, args: Args, kwargs: Kwargs, trace: JaxTrace, *, has_loop: bool
    ) -> None:
        jaxpr = trace.jaxpr.jaxpr
        self._is_flagged, self._has_callbacks = trace.is_flagged, bool(trace.callbacks)
        effects = {type(x).__name__ for x in jaxpr.effects} - _HARMLESS_EFFECTS
        # The plain call may have to take over after the graph has run, and would repeat those.
        if trace.is_flagged and effects - ({"OrderedIOEffect"} if trace.callbacks else set()):
            cause = "it has both an effect of JAX's and a check or a callback"
            raise Failure(cause, "Return the new value, or use xpcompile.callback for the effect.")
        needed = {id(x) for eqn in jaxpr.eqns for x in eqn.invars} | set(map(id, jaxpr.outvars))
        used = [i for i, x in enumerate(jaxpr.invars) if id(x) in needed]
        self.arrays = [i for i in used if i < len(trace.arrays)]
        names = dict(enumerate(trace.numbers, len(trace.arrays)))
        self.numbers = [names[i] for i in used if i in names]
        evaluate, count = jaxpr_as_fun(fenced(trace.jaxpr)), len(jaxpr.invars)

        def graph(*inputs: object) -> list[Array]:
            given = dict(zip(used, inputs, strict=True))
            return list(evaluate(*map(given.get, range(count))))

        arrays = [trace.arrays[i] for i in self.arrays]
        # After a failed check, the plain call needs the arrays that would be donated.
        keywords = options.for_jit(
            job, args, kwargs, arrays, len(used), may_donate=not trace.is_flagged
        )
        if "out_shardings" in job.options.jax:
            keywords["out_shardings"] = [*trace.out_shardings, *[None] * trace.is_flagged]
        self._call = jax.jit(graph, **keywords)
        self._keeps_numbers = has_loop
        self._last_numbers: tuple[Args, Args | None] = (object(),), None
        inputs = *trace.arrays, *trace.numbers.values(), NO_RUN
        try:
            self._call.lower(*(inputs[i] for i in used)).compile()
        except Exception as error:
            interrupts.reraise(error)
            raise Failure(f"XLA failed ({summary(error)})", hint=Hint.BACKEND) from None

    def run(self, arrays: Args, numbers: Args, variables: Kwargs) -> Sequence[Array]:
        """Return the results, or raise `GuardFailure`. `variables` are for the callbacks."""
        serial, replay = 0, None
        inputs = arrays + (self._on_device(numbers) if self._keeps_numbers else numbers)
        if self._has_callbacks:
            serial, replay = next(_serials) % 2**31, context.Replay(silent=context.is_silent())
            RUNS[serial] = variables, replay
            inputs += (np.int32(serial),)
        try:
            results: list[Array] = self._call(*inputs)
            # Under a trace of the user's, nobody can say whether the flag holds.
            is_traced = results and isinstance(results[-1], jax.core.Tracer)
            if not is_traced and (not self._is_flagged or results[-1]):
                return results
        except Exception as error:  # As for arrays on two devices.
            interrupts.reraise(error)
        finally:
            RUNS.pop(serial, None)
        raise GuardFailure(replay)

    def _on_device(self, numbers: Args) -> Args:
        """Return the numbers, kept on the device if they repeat, since moving them is slow."""
        last, moved = self._last_numbers
        if not all(map(operator.is_, numbers, last)):
            self._last_numbers = numbers, None
            return numbers
        if moved is None:
            with jax.ensure_compile_time_eval():
                self._last_numbers = numbers, (moved := tuple(map(jax.device_put, numbers)))
        return moved


def linked(trace: JaxTrace, jitted: Jitted, refuse: Callable[[Failure], None]) -> Serve:
    """Return the function that serves calls like the trace's."""
    run = ex.call(
        jitted.run,
        ex.display(tuple, (trace.variables[i] for i in jitted.arrays)),
        ex.display(tuple, map(ex.Variable, jitted.numbers)),
        variables_of(trace.callbacks),
    )
    if jax.device_count() > 1 and _has_free_results(trace.jaxpr.jaxpr):
        run = ex.operation("{} or {}", ex.call(_require_default_device, *trace.variables), run)
    numbers, needed = trace.number_prologue, {*run.variables(), *trace.epilogue.variables}
    wanted = {name: ex.Variable(name) for name in numbers.samples if name in needed}
    prologue = trace.prologue._replace(
        settings=(
            Guard(
                "a setting of JAX", (ex.equal(ex.call(SETTINGS, jax.config), SETTINGS(jax.config)),)
            ),
        ),
        arrays=tuple(_array_guards(trace)),
        numbers=tuple(numbers.link(wanted)[0]) if numbers.parameters else (),
    )
    if not trace.callbacks:
        return link(prologue, run, trace.epilogue)
    return CallbackGuards(trace, prologue, run, refuse).serve


def _array_guards(trace: JaxTrace) -> Iterator[Guard]:
    for variable, array in zip(trace.variables, trace.arrays, strict=True):
        is_concrete = ex.same(ex.call(type, variable), type(array))
        is_alike = ex.equal(ex.attribute(variable, "aval"), array.aval)
        yield Guard("the type of an array", (is_concrete, is_alike))
    if trace.jaxpr.effects:  # They would get into the user's trace before `Jitted.run` can tell.
        yield Guard("a trace of JAX's", (ex.operation("not {}", ex.call(is_staging)),))


def _has_free_results(jaxpr: Jaxpr) -> bool:
    """Return whether some result does not depend on any input."""
    fed: set[object] = set(jaxpr.invars)
    for equation in jaxpr.eqns:
        if any(isinstance(x, Var) and x in fed for x in equation.invars):
            fed.update(equation.outvars)
    return not all(isinstance(x, Var) and x in fed for x in jaxpr.outvars)


def _require_default_device(*arrays: jax.Array) -> None:
    """Raise unless all arrays are on the default device.

    Otherwise, only the plain call can tell where a result belongs that no input leads to.
    """
    if any(x.committed and x.devices() != {jax.devices()[0]} for x in arrays):
        raise GuardFailure
