"""Runs a call as a part of the user's own ``jit``, ``grad`` or ``vmap``."""

from typing import Any, NoReturn

from xpcompile._core.dispatch.config import Config, next_config
from xpcompile._core.function import context, reasons
from xpcompile._core.function.job import Job
from xpcompile._core.util import interrupts
from xpcompile._core.util.aliases import Args, Kwargs
from xpcompile._core.util.errors import Failure
from xpcompile._core.util.ownership import users_function
from xpcompile._ext.dynamic.proxies import is_data_dependent
from xpcompile._ext.jax.engine import InlineEngine, Staged, TraceEngine, is_staging
from xpcompile._ext.jax.numbers import JaxSymbolicTracer
from xpcompile._ext.jax.trace import NEEDS_DATA, WatchedCall, explained
from xpcompile._ext.loops.frames import Unrolling
from xpcompile._ext.loops.stage import Refusal
from xpcompile._ext.loops.values import replaced


class _InlinedEngine(TraceEngine):
    """Keeps a flag, but leaves checks and callbacks to JAX, since no executable runs the graph."""

    has_fallback = False
    check, callback = InlineEngine.check, InlineEngine.callback


def inline(job: Job, args: Args, kwargs: Kwargs) -> object:
    """Run the function as it is written, or else with its loops and branches rewritten."""
    staged = Staged()
    try:
        with context.changed(engine=InlineEngine(staged) if is_staging() else None):
            return job.plain_because(reasons.TRANSFORMED, args, kwargs)
    except NEEDS_DATA as error:
        if users_function(job.parameters.fn) is not None:
            try:
                return _rewritten(job, args, kwargs, staged, Config(loops=True, all_numbers=False))
            except Failure as failure:
                error.add_note(f"xpcompile cannot trace it either, because {failure.cause}.")
        raise


def _rewritten(job: Job, args: Args, kwargs: Kwargs, staged: Staged, config: Config) -> object:
    """Return the result, with arrays for the numbers that depend on the data."""
    symbolic, unrolling = JaxSymbolicTracer({}), Unrolling(config.unrolled)
    try:
        call = WatchedCall(job, args, kwargs, symbolic)
        engine = _InlinedEngine(None, call.emit)
        engine.staged, staged.reached = staged, 0
        result = call.run(engine, unrolling, _refuse_choice)
        result = replaced(result, is_data_dependent, lambda x: symbolic.array_for(x._xpc))
    except Exception as error:
        interrupts.reraise(error)
        failure = unrolling.diagnose(job.parameters.fn, explained(error))
        retry = next_config(config, failure)
        if retry is None or not (retry.is_at_once and retry.config.loops):
            raise failure from None
        return _rewritten(job, args, kwargs, staged, retry.config)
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
