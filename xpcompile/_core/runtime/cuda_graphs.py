"""Replays a small piece, or many steps of a loop, as one CUDA graph.

Python takes longer to launch a small kernel than the GPU takes to run it. A CUDA graph launches
many at once, but on fixed addresses. So inputs are copied in, and results are copied out.
"""

import ast
import functools
import gc
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor

from xpcompile._core.ir.prologue import Program
from xpcompile._core.runtime import shortcuts
from xpcompile._core.runtime.generators import others_may_draw
from xpcompile._core.runtime.wrapper import find_call
from xpcompile._core.util import compat
from xpcompile._core.util.hooks import profile_hook

#: A capture takes milliseconds. It follows so many calls in a row with the same sizes, and a piece
#: gets one for at most so many sizes.
_REPEATS, _MAX_SIZES = 3, 4
#: With more bytes of inputs, temporaries and results, launches take less time than the kernels do.
_MAX_BYTES = 2**24
#: A loop reads its condition once for so many steps.
_STEPS = 16
#: The graphs of a device share their temporaries. So one runs at a time, on the default stream.
_turn = threading.Lock()


def count_launches(find_source: Callable[[], str]) -> int:
    """Return how many Triton kernels a generated module launches, or 0 if it does anything else.

    ATen's kernels may wait for the device or draw random numbers, and cuBLAS has a workspace that
    torch may free under a graph.
    """
    if (wrapper := shortcuts.attempt("replay", lambda: find_call(find_source()))) is None:
        return 0
    calls = [ast.unparse(x.func) for x in ast.walk(wrapper) if isinstance(x, ast.Call)]
    others = [x for x in calls if not re.fullmatch(compat.TRITON_LAUNCH, x)]
    is_capturable = all(re.fullmatch(compat.AROUND_TRITON, x) for x in others)
    return len(calls) - len(others) if is_capturable else 0


class _Capture(NamedTuple):
    """A CUDA graph, with the tensors that it reads and those that it writes."""

    graph: torch.cuda.CUDAGraph
    inputs: Sequence[Any]
    results: Sequence[Tensor]


class Replayed:
    """Runs `program`, which makes so many `launches`, from a CUDA graph where that is quicker."""

    def __init__(self, program: Program, launches: int) -> None:
        self._program, self._launches = program, launches
        #: By the sizes of the inputs. ``None`` stands for those that no graph suits.
        self._captures: dict[object, _Capture | None] = {}
        self._last: object = None
        self._repeats = 0

    def __call__(self, *inputs: object) -> Sequence[Tensor]:
        sizes = tuple(x.shape if isinstance(x, Tensor) else x for x in inputs)
        if sizes not in self._captures:
            self._note(sizes, inputs)
        capture = self._captures.get(sizes)
        if capture is None or not _is_on_default_stream() or not _turn.acquire(blocking=False):
            return self._launch(inputs)
        try:
            for kept, x in zip(capture.inputs, inputs, strict=True):
                if isinstance(x, Tensor):
                    kept.copy_(x)
            return [x.clone() for x in self._replay(capture)]
        finally:
            _turn.release()

    def _launch(self, inputs: Sequence[Any]) -> Sequence[Tensor]:
        """Give the results without a CUDA graph."""
        return self._program(*inputs)

    def _record(self, inputs: Sequence[Any]) -> Sequence[Tensor]:
        """Launch what the CUDA graph is to hold."""
        return self._program(*inputs)

    def _replay(self, capture: _Capture) -> Sequence[Tensor]:
        capture.graph.replay()
        return capture.results

    def _pays(self, copies: int) -> bool:
        return self._launches > copies

    def _note(self, sizes: object, inputs: Sequence[Any]) -> None:
        """Count a call that has no capture, and make one if it is time."""
        self._last, self._repeats = sizes, self._repeats + 1 if sizes == self._last else 1
        if self._repeats < _REPEATS or len(self._captures) >= _MAX_SIZES:
            return
        self._repeats = 0
        # During a capture, another thread would fail to draw random numbers or wait for the device.
        if _is_on_default_stream() and not others_may_draw():
            with profile_hook(None):  # A validation's time limit must not end a capture midway.
                self._captures[sizes] = shortcuts.attempt("replay", lambda: self._capture(inputs))

    def _capture(self, inputs: Sequence[Any]) -> _Capture | None:
        given = [x for x in inputs if isinstance(x, Tensor)]
        if sum(x.nbytes for x in given) > _MAX_BYTES or not all(map(_can_be_copied, given)):
            return None
        with torch.inference_mode(False), torch.no_grad():
            before = _bytes_ever_allocated()
            kept = [x.clone() if isinstance(x, Tensor) else x for x in inputs]
            results = self._program(*kept)
            is_small = _bytes_ever_allocated() - before <= _MAX_BYTES
            if not is_small or not self._pays(len(given) + len(results)):
                return None
            if not all(map(_can_be_copied, results)) or _share_memory([*kept, *results]):
                return None
            graph = torch.cuda.CUDAGraph()
            with _capturing(graph):
                return _Capture(graph, kept, self._record(kept))


class ReplayedLoop(Replayed):
    """Runs `loop`, whose predicated `step` takes the condition, `count` carries and the rest."""

    def __init__(self, loop: Program, step: Program, count: int, launches: int) -> None:
        super().__init__(step, launches)
        self._loop, self._changing = loop, 1 + count

    def _launch(self, inputs: Sequence[Any]) -> Sequence[Tensor]:
        return self._loop(*inputs)

    def _record(self, inputs: Sequence[Any]) -> Sequence[Tensor]:
        kept = state = inputs[: self._changing]
        for _ in range(_STEPS):
            state = self._program(*state, *inputs[self._changing :])
        return [x.copy_(new) for x, new in zip(kept, state, strict=True)]

    def _replay(self, capture: _Capture) -> Sequence[Tensor]:
        go, *carry = super()._replay(capture)
        while go:
            capture.graph.replay()
        return carry

    def _pays(self, copies: int) -> bool:
        return True


def _is_on_default_stream() -> bool:
    return not torch.accelerator.current_stream().stream_id


def _bytes_ever_allocated() -> int:
    return int(torch.cuda.memory_stats()["allocated_bytes.all.allocated"])


def _can_be_copied(x: object) -> bool:
    """Return whether `x` is a tensor on the current GPU, whose clone has the same strides."""
    if not isinstance(x, Tensor) or x.device != torch.device("cuda", torch.cuda.current_device()):
        return False
    return torch.empty_like(x, device="meta").stride() == x.stride()


def _share_memory(values: Sequence[object]) -> bool:
    addresses = [x.untyped_storage().data_ptr() for x in values if isinstance(x, Tensor)]
    return len(set(addresses)) < len(addresses)


@functools.cache
def _shared_by(device: int) -> tuple[torch.cuda.Stream, WeakSet[torch.cuda.CUDAGraph]]:
    """Return the stream for a device's captures, and the graphs that keep its memory pool alive."""
    return torch.cuda.Stream(device), WeakSet()


@contextmanager
def _capturing(graph: torch.cuda.CUDAGraph) -> Iterator[None]:
    """Capture the block's launches. ``torch.cuda.graph`` would first wait for every stream."""
    current = torch.cuda.current_stream()
    side, graphs = _shared_by(current.device_index)
    other = next(iter(graphs), None)
    with ExitStack() as stack:
        if gc.isenabled():  # A collection may free another CUDA graph, which a capture forbids.
            stack.callback(gc.enable)
            gc.disable()
        side.wait_stream(current)
        stack.callback(current.wait_stream, side)
        stack.enter_context(torch.cuda.stream(side))
        graph.capture_begin(other.pool() if other else None, capture_error_mode="thread_local")
        stack.callback(graph.capture_end)
        yield
    graphs.add(graph)
