"""Loads the support for an array library, once that library has turned up in a call."""

import gc
import importlib
import sys

from xpcompile._core.control.eager import EAGER
from xpcompile._core.control.engine import Engine
from xpcompile._core.function.job import Compiler, Job, Unavailable
from xpcompile._core.function.resolver import library_of
from xpcompile._core.util import interrupts
from xpcompile._core.util.advice import ForCaller
from xpcompile._core.util.aliases import Namespace
from xpcompile._core.util.errors import Failure, summary
from xpcompile._core.util.ownership import find_helpers


def compiler_for(job: Job, *, only_records: bool = False) -> Compiler | None:
    """The compiler for the job's library, or ``None`` if that library just runs.

    `only_records` keeps the function from Dynamo, as ``when="auto"`` does.
    """
    find_helpers()
    library = library_of(job.xp)
    try:
        if library == "jax.numpy":
            from xpcompile._ext.jax.frontend import JaxCompiler

            return JaxCompiler(job)
        if library == "torch":
            from xpcompile._core.dispatch.choice import dispatcher_for

            return dispatcher_for(job, only_records=only_records)
        if library == "numpy" and job.options.numpy == "torch":
            _import_torch()
            from xpcompile._core.dispatch.choice import dispatcher_for
            from xpcompile._ext.numpy.frontend import NumpyCalls

            return dispatcher_for(job, NumpyCalls(job))
    except (ImportError, AttributeError, OSError) as error:
        interrupts.reraise(error)
        cause = f"the compiler of {library} cannot be loaded ({summary(error)})"
        advice = (
            "Upgrade xpcompile if this version of the library is newer than it, and check that "
            "the compile cache can be written."
        )
        return Unavailable(job, Failure(cause, ForCaller(advice)))
    return None


def _import_torch() -> None:
    """Without the garbage collections that Python would hold on the way."""
    if "torch" not in sys.modules and gc.isenabled():
        gc.disable()
        try:
            importlib.import_module("torch")
        finally:
            gc.enable()
        if gc.get_freeze_count():  # The program's own, which has to stay.
            gc.collect()
        else:  # This makes all the new objects old ones, or the first recording would pay for that.
            gc.freeze()
            gc.unfreeze()


def engine_for(xp: Namespace) -> Engine:
    """The engine for control flow outside xpcompile's own traces."""
    if xp.__name__ == "jax.numpy":
        from xpcompile._ext.jax.engine import INLINE

        return INLINE
    return EAGER
