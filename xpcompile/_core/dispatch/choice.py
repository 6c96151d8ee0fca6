"""Picks the dispatcher for a function's options."""

from xpcompile._core.backend.options import default_backend
from xpcompile._core.dispatch.background import Background
from xpcompile._core.dispatch.calls import Calls, RecordedCalls
from xpcompile._core.function.job import Compiler, Job


def dispatcher_for(job: Job, calls: Calls | None = None, *, only_records: bool = False) -> Compiler:
    """`calls` is for other arrays than tensors."""

    def foreground() -> Compiler:
        from xpcompile._core.dispatch.foreground import Foreground

        return Foreground(calls or (RecordedCalls if only_records else Calls)(job))

    is_implied = job.options.when is None
    if job.options.compiles_in_call or (is_implied and default_backend() != "inductor"):
        return foreground()
    return Background(calls or RecordedCalls(job), foreground if is_implied else None)
