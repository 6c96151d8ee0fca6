"""Traces a function in its rewritten form, as part of the user's own ``jit`` or ``vmap``."""

import functools
from types import FunctionType
from typing import Any, NoReturn

from xpcompile._control.rewriting.attempts import with_retries
from xpcompile._control.rewriting.frames import Unrolling
from xpcompile._control.rewriting.signals import Bail, Refusal
from xpcompile._control.rewriting.twins import Rewriting
from xpcompile._control.rewriting.values import replaced
from xpcompile._core import context, interrupts
from xpcompile._core.aliases import Args, Kwargs
from xpcompile._core.errors import Obstacle, summary
from xpcompile._core.job import Job
from xpcompile._jax.dependencies import Dependencies
from xpcompile._jax.engine import InlineEngine, TraceEngine
from xpcompile._jax.monitor import JaxMonitor
from xpcompile._jax.numbers import JaxFollower, arrays_at_the_border
from xpcompile._jax.stage import JaxStage
from xpcompile._numbers.stand_ins import is_held
from xpcompile._numbers.substitution import Substitution


class _Engine(TraceEngine):
    """It keeps a flag, but there is no call of xpcompile's for callbacks to find."""

    has_fallback = False
    check, callback = InlineEngine.check, InlineEngine.callback


def inline_rewritten(job: Job, fn: FunctionType, args: Args, kwargs: Kwargs) -> object:
    """Numbers that depend on the data come back as arrays. Raises an `Obstacle`."""
    return with_retries(fn, functools.partial(_attempt, job, args, kwargs))


def _attempt(job: Job, args: Args, kwargs: Kwargs, unrolling: Unrolling) -> object:
    follower = JaxFollower({})
    twins = Substitution(follower)
    engine = _Engine(None, (), twins.twin)
    Rewriting(JaxStage(engine, follower, twins, has_gradients=True), unrolling, _refuse_choice)
    monitor = JaxMonitor(Dependencies((job.parameters.fn, args, kwargs), None))
    try:
        with (
            context.changed(engine=engine, xp=job.xp),
            monitor.watching(),
            arrays_at_the_border(only_held=True),
        ):
            result = engine.inlined(job.fn)(*args, **kwargs)
        if follower.obstacle is not None:
            raise follower.obstacle
        result = replaced(result, is_held, lambda x: follower.array_for(x._xp))
    except Refusal as refusal:
        raise refusal.obstacle from None
    except (Bail, Exception) as error:
        interrupts.reraise(error)
        raise Obstacle(f"JAX cannot trace it ({summary(error)})") from None
    finally:
        follower.end()
    if engine.flagged:
        message = (
            f"{job.ledger.name} has to run as plain Python on this input, probably to raise or to "
            "warn. Call it outside your own JAX transform to see."
        )
        engine.check(engine.ok, message, RuntimeError)
    return result


def _refuse_choice(tag: object, options: Any) -> NoReturn:
    raise Refusal(Obstacle("the data decides the type of its result"))
