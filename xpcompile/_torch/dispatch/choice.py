"""Picks the dispatcher for a function's options."""

from xpcompile._core.job import Compiler, Job
from xpcompile._torch.dispatch.background import Background
from xpcompile._torch.dispatch.calls import Calls, RecordedCalls
from xpcompile._torch.executors.options import default_backend


def dispatcher_for(job: Job, calls: Calls | None = None, *, only_records: bool = False) -> Compiler:
    """`calls` is for other arrays than tensors."""

    def foreground() -> Compiler:
        from xpcompile._torch.dispatch.foreground import Foreground

        return Foreground(calls or (RecordedCalls if only_records else Calls)(job))

    is_implied = job.options.when is None
    if job.options.compiles_in_call or (is_implied and default_backend() != "inductor"):
        return foreground()
    return Background(calls or RecordedCalls(job), foreground if is_implied else None)
