"""Traces a function in its rewritten form, as part of the user's own ``jit`` or ``vmap``."""

import functools
from types import FunctionType
from typing import Any, NoReturn

from xpcompile._core.function import context
from xpcompile._core.function.job import Job
from xpcompile._core.util import interrupts
from xpcompile._core.util.aliases import Args, Kwargs
from xpcompile._core.util.errors import Failure, summary
from xpcompile._ext.dynamic.proxies import is_data_dependent
from xpcompile._ext.dynamic.substitution import Substitution
from xpcompile._ext.jax.dependencies import Dependencies
from xpcompile._ext.jax.engine import InlineEngine, TraceEngine
from xpcompile._ext.jax.monitor import JaxMonitor
from xpcompile._ext.jax.numbers import JaxSymbolicTracer, arrays_at_the_border
from xpcompile._ext.jax.stage import JaxStage
from xpcompile._ext.loops.attempts import with_retries
from xpcompile._ext.loops.frames import Unrolling
from xpcompile._ext.loops.rewriting import Rewriting
from xpcompile._ext.loops.signals import Bail, Refusal
from xpcompile._ext.loops.values import replaced


class _Engine(TraceEngine):
    """It keeps a flag, but there is no call of xpcompile's for callbacks to find."""

    has_fallback = False
    check, callback = InlineEngine.check, InlineEngine.callback


def inline_rewritten(job: Job, fn: FunctionType, args: Args, kwargs: Kwargs) -> object:
    """Numbers that depend on the data come back as arrays. Raises an `Failure`."""
    return with_retries(fn, functools.partial(_attempt, job, args, kwargs))


def _attempt(job: Job, args: Args, kwargs: Kwargs, unrolling: Unrolling) -> object:
    symbolic = JaxSymbolicTracer({})
    clones = Substitution(symbolic)
    engine = _Engine(None, (), clones.clone)
    Rewriting(JaxStage(engine, symbolic, clones, has_gradients=True), unrolling, _refuse_choice)
    monitor = JaxMonitor(Dependencies((job.parameters.fn, args, kwargs), None))
    try:
        with (
            context.changed(engine=engine, xp=job.xp),
            monitor.watching(),
            arrays_at_the_border(only_held=True),
        ):
            result = engine.inlined(job.fn)(*args, **kwargs)
        if symbolic.failure is not None:
            raise symbolic.failure
        result = replaced(result, is_data_dependent, lambda x: symbolic.array_for(x._xp))
    except Refusal as refusal:
        raise refusal.failure from None
    except (Bail, Exception) as error:
        interrupts.reraise(error)
        raise Failure(f"JAX cannot trace it ({summary(error)})") from None
    finally:
        symbolic.end()
    if engine.flagged:
        message = (
            f"{job.stats.name} has to run as plain Python on this input, probably to raise or to "
            "warn. Call it outside your own JAX transform to see."
        )
        engine.check(engine.ok, message, RuntimeError)
    return result


def _refuse_choice(tag: object, options: Any) -> NoReturn:
    raise Refusal(Failure("the data decides the type of its result"))
