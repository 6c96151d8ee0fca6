"""Loads the support for an array library, once that library has turned up in a call."""

from xpcompile._core.control.eager import EAGER
from xpcompile._core.control.engine import Engine
from xpcompile._core.dispatch.frontend import Frontend, Why
from xpcompile._core.function import reasons
from xpcompile._core.function.job import Job
from xpcompile._core.function.resolver import library_of
from xpcompile._core.util import interrupts
from xpcompile._core.util.aliases import Namespace
from xpcompile._core.util.errors import unloadable
from xpcompile._core.util.ownership import find_helpers


def frontend_for(job: Job) -> Frontend | Why:
    """Return the frontend for the job's array library, or why its calls have to run plain."""
    find_helpers()
    library = library_of(job.xp)
    try:
        if library == "jax.numpy":
            from xpcompile._ext.jax.frontend import JaxFrontend

            return JaxFrontend(job)
        if library == "torch":
            from xpcompile._core.dispatch.tensors import TensorFrontend
            from xpcompile._ext import loader

            return TensorFrontend(job, loader)
        if library == "numpy" and job.options.numpy != "plain":
            from xpcompile._ext.numpy.frontend import NumpyFrontend

            return NumpyFrontend(job)
    except (ImportError, AttributeError, OSError) as error:
        interrupts.reraise(error)
        return unloadable(library, error)
    return reasons.NO_COMPILER


def engine_for(xp: Namespace) -> Engine:
    """Return the engine for control flow outside xpcompile's own traces."""
    if xp.__name__ == "jax.numpy":
        from xpcompile._ext.jax.engine import INLINE

        return INLINE
    return EAGER
