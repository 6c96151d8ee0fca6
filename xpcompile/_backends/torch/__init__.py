"""The torch backend. ``docs/architecture.md`` follows a call through its modules."""

from ..base import Compiler, Job


def load(job: Job, *, for_numpy: bool) -> Compiler:
    from . import _private, _program
    from ._compiler import TorchCompiler
    from ._numpy import NumpyCompiler
    from ._session import session

    with session():
        _private.require_essentials()
        _program.validate(job.options.torch)
    return NumpyCompiler(job) if for_numpy else TorchCompiler(job)
