"""The one setting that the kernels of a NumPy call depend on: their number of threads."""

import functools
import math
import os
import sys
from typing import NamedTuple

from xpcompile._core.backend import session
from xpcompile._core.ir import expressions as ex
from xpcompile._core.ir.guards import Guard


class Threads(NamedTuple):
    """The settings of a trace on NumPy's arrays."""

    number: int
    grad: bool = False
    inference: bool = False

    @classmethod
    def now(cls) -> "Threads":
        """Return torch's number of threads if that is imported, and else its default."""
        if session.is_forked():  # A kernel that waits for OpenMP's threads would hang.
            return cls(1)
        if getter := getattr(sys.modules.get("torch"), "get_num_threads", None):
            return cls(getter())
        chosen = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]
        return cls(int(chosen) if chosen.isdecimal() and int(chosen) else _cores())

    def guards(self) -> tuple[Guard, ...]:
        """Return the guard that this process can run such kernels."""
        is_forked = ex.equal(ex.call(session.is_forked), False)
        return (Guard("the number of threads", (is_forked,)),) if self.number > 1 else ()

    def apply(self) -> None:
        """Have torch compile for this many threads, and otherwise with its default settings."""
        import torch

        torch.set_default_dtype(torch.float32)
        torch.use_deterministic_algorithms(False)
        torch.set_num_threads(self.number)


@functools.cache
def _cores() -> int:
    import psutil

    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else math.inf
    return int(min(allowed, psutil.cpu_count(logical=False) or os.cpu_count() or 1))
