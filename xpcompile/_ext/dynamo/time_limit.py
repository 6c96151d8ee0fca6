"""Stops a trace that takes too long. Dynamo unrolls a Python loop however long it is."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from xpcompile._core.ir.builder import too_large
from xpcompile._core.util import compat

#: The limit on processor time. Dynamo reads the largest graph that is allowed in about half of it.
_SECONDS = 10.0


@contextmanager
def limited(frame: compat.DynamoFrame) -> Iterator[None]:
    """Have Dynamo raise a `Failure` if it is still reading bytecode when the time is up."""
    deadline, done = time.process_time() + _SECONDS, threading.Event()

    def watch() -> None:
        while not done.wait(0.2):
            if time.process_time() > deadline:
                frame.interrupt(too_large())

    watcher = threading.Thread(target=watch, name="xpcompile", daemon=True)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
