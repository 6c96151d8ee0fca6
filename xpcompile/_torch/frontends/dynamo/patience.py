"""Stops a trace that takes too long. Dynamo unrolls a Python loop however long it is."""

import gc
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from xpcompile._torch import compat
from xpcompile._torch.ir.tracer import too_large

#: Of this thread's processor time. Dynamo reads the largest graph that is allowed in about half.
_SECONDS = 10.0


@contextmanager
def limited() -> Iterator[None]:
    """Raise an `Obstacle` inside Dynamo if it is still reading bytecode when the time is up.

    Dynamo has no hook for this, and a profiler would slow every trace. But it sets off the garbage
    collector all the time, whose callback installs one when it is needed.
    """
    thread, deadline = threading.get_ident(), time.thread_time() + _SECONDS

    def stop(frame: FrameType, event: str, arg: object) -> None:
        if event == "call" and compat.is_between_instructions(frame.f_code):
            raise too_large()

    def look_at_the_time(phase: str, info: object) -> None:
        is_ours = threading.get_ident() == thread and sys.getprofile() is None
        if is_ours and time.thread_time() > deadline:
            sys.setprofile(stop)

    gc.callbacks.append(look_at_the_time)
    try:
        yield
    finally:
        gc.callbacks.remove(look_at_the_time)
        if sys.getprofile() is stop:
            sys.setprofile(None)
