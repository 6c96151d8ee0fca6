"""The torch backend. ``docs/architecture.md`` follows a call through its modules."""

from ..base import Compiler, Job


def load(job: Job, *, for_numpy: bool) -> Compiler:
    from ._compiler import TorchCompiler
    from ._numpy import NumpyCompiler

    return NumpyCompiler(job) if for_numpy else TorchCompiler(job)
