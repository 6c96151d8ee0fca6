"""One backend per compiler. Each is imported only once its library has turned up in a call."""

from .._errors import Obstacle, summary
from .._namespace import library_of
from .._typing import Namespace
from .base import Compiler, Engine, Job
from .eager import EAGER


def compiler_for(job: Job) -> Compiler | None:
    """The compiler for the job's library, or ``None`` if that library just runs."""
    library = library_of(job.xp)
    through_torch = library == "numpy" and job.options.numpy == "torch"
    try:
        if library == "jax.numpy":
            from .jax import JaxCompiler

            return JaxCompiler(job)
        if library == "torch" or through_torch:
            from .torch import load

            return load(job, for_numpy=through_torch)
    except (ImportError, AttributeError, OSError) as error:
        return Compiler(
            job,
            Obstacle(
                f"the compiler of {library} cannot be loaded ({summary(error)})",
                "Upgrade xpcompile if this version of the library is newer than it, and check "
                "that the compile cache can be written.",
            ),
        )
    return None


def engine_for(xp: Namespace) -> Engine:
    """The engine for control flow outside xpcompile's own traces."""
    if xp.__name__ == "jax.numpy":
        from .jax import INLINE

        return INLINE
    return EAGER
