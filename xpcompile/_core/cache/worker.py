"""The worker process. It answers each request with a stored graph or a failure.

Its standard input is a socket to its parent. When that closes, the worker ends too, with any
compiler that it has started. But a parent that exits normally may first hand over a backlog, on the
socket that is the worker's standard output. Then the worker stays behind for that.
"""

import gc
import os
import pickle
import queue
import signal
import socket
import threading
from contextlib import suppress
from multiprocessing.connection import Connection

from xpcompile._core.cache import inductor_cache
from xpcompile._core.cache.lingering import Answer, Lingering
from xpcompile._core.util.advice import TRY_FIRST
from xpcompile._core.util.errors import Failure, summary

#: More bytes than the message that hands over a backlog can have.
_MAX_HANDOVER = 2**16
#: The requests that wait for the main thread, which alone compiles.
_jobs: "queue.SimpleQueue[tuple[bytes, Answer]]" = queue.SimpleQueue()


def main() -> None:
    """Compile one request at a time, until `_listen` ends the process."""
    # A process inherits the signals that its parent ignores or blocks, and so would the compiler.
    for number in (signal.SIGCHLD, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # It is for the parent to say what a hangup means.
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    gc.set_threshold(100_000)  # Collections would take a sixth of the time of the first compile.
    os.umask(0o077)  # What Inductor writes is private too.
    parent, handover = Connection(os.dup(0)), socket.socket(fileno=os.dup(1))
    for standard in (0, 1):
        os.dup2(os.open(os.devnull, os.O_RDWR), standard)
    threading.Thread(target=_listen, args=(parent, handover), daemon=True).start()
    request, answer = _jobs.get()
    with suppress(Failure):  # Each answer will report it.
        inductor_cache.trim(inductor_cache.create())
    while True:
        answer.set_result(_answer(request))
        request, answer = _jobs.get()


def _listen(parent: Connection, handover: socket.socket) -> None:
    """Find work in a thread, so that the time to end is noticed even during a compile."""
    try:
        begun = _serve(parent)
        handover.setblocking(False)
        message, slots, _, _ = socket.recv_fds(handover, _MAX_HANDOVER, 1)
        if slots:
            backlog, until = pickle.loads(message)
            Lingering(backlog, slots[0], until, _start).run(begun)
    finally:
        os.killpg(0, signal.SIGTERM)  # On this signal a compiler removes its unfinished files.


def _serve(parent: Connection) -> dict[bytes, Answer]:
    """Answer the parent for as long as it lives. Return its last request, with the answer."""

    def reply(answer: Answer) -> None:
        with suppress(OSError):
            parent.send(answer.result())

    begun: dict[bytes, Answer] = {}
    with suppress(EOFError, OSError):
        while True:
            request = parent.recv_bytes()
            if not parent.poll():  # All that can follow an unanswered request is the parent's end.
                begun = {request: _start(request)}
                begun[request].add_done_callback(reply)
    return begun


def _start(request: bytes) -> Answer:
    _jobs.put((request, answer := Answer()))
    return answer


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
