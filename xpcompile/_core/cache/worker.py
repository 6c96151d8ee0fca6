"""The worker process. It answers each request with a stored graph or a failure.

Its standard input is a socket to its parent. When that closes, however the parent has ended, the
worker ends too, with any compiler that it has started.
"""

import os
import queue
import signal
import threading
from contextlib import suppress
from multiprocessing.connection import Connection

from xpcompile._core.cache import inductor_cache
from xpcompile._core.util.advice import TRY_FIRST
from xpcompile._core.util.errors import Failure, summary


def main() -> None:
    """Answer the parent's requests, one at a time, for as long as the parent lives."""
    # A process inherits the signals that its parent ignores or blocks, and so would the compiler.
    for number in (signal.SIGCHLD, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    os.umask(0o077)  # What Inductor writes is private too.
    parent = Connection(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(parent, requests), daemon=True).start()
    with suppress(Failure):  # Each answer will report it.
        inductor_cache.trim(inductor_cache.create())
    while True:
        parent.send(_answer(requests.get()))


def _listen(parent: Connection, requests: "queue.SimpleQueue[bytes]") -> None:
    """Receive requests in a thread, so that the parent's end is noticed even during a compile."""
    try:
        while True:
            requests.put(parent.recv_bytes())
    finally:
        os.killpg(0, signal.SIGTERM)  # On this signal a compiler removes its unfinished files.


def _answer(request: bytes) -> bytes | Failure:
    try:
        from xpcompile._core.cache.toolchain import cache_variables

        os.environ.update(cache_variables())  # Importing Dynamo already makes use of them.
        from xpcompile._core.cache.compiling import compile_request

        return compile_request(request)
    except Failure as failure:
        return failure.copy(stack=())
    except Exception as error:
        return Failure(f"the worker failed to compile it ({summary(error)})", TRY_FIRST)
