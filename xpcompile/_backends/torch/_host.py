"""Calls from a running graph back to Python: callbacks, and library code that needs NumPy."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch

from ..._context import Replay, rehearsing
from . import _private

Tensor = torch.Tensor
#: The shape, dtype and device of a contiguous tensor.
Like: TypeAlias = tuple[list[Any], torch.dtype, torch.device]


class Unmet(Exception):
    """This run of a graph does not count, and the plain function has to take over."""

    def __init__(self, replay: Replay | None = None) -> None:
        super().__init__("an index is out of bounds, or an integer is divided by zero")
        self.replay = replay


@dataclass
class HostCall:
    name: str
    #: Takes the tensors from the graph and the scope of the call. Returns new tensors, of the
    #: types that it had when it was recorded, or raises `Unmet`.
    perform: Callable[[Sequence[Tensor], Any], Sequence[Tensor]]
    is_callback: bool = False


@dataclass
class Run:
    """One call's link to Python. The graph names a host call by its index here."""

    calls: Sequence[HostCall]
    scope: Any
    replay: Replay = field(default_factory=Replay)


RUN: ContextVar[Run | None] = ContextVar("xpcompile_run", default=None)
_MUTED: ContextVar[bool] = ContextVar("xpcompile_muted", default=False)
#: Host calls in graphs of the user's own ``torch.compile``, whose runs xpcompile does not start.
#: Their indices are negative.
INLINED: list[HostCall] = []


def run_with(calls: Sequence[HostCall], scope: Any, fn: Callable[..., Any], *args: Any) -> Any:
    run = Run(calls, scope)
    token = RUN.set(run)
    try:
        return fn(*args)
    except Exception as error:
        if not run.replay.delivered:
            raise
        raise Unmet(run.replay) from error
    finally:
        RUN.reset(token)


@contextmanager
def recomputing(run: Run | None) -> Iterator[None]:
    """For running a graph a second time, in the backward pass: callbacks stay silent."""
    tokens = RUN.set(run), _MUTED.set(True)
    try:
        yield
    finally:
        RUN.reset(tokens[0])
        _MUTED.reset(tokens[1])


def host_call(index: int, ok: Tensor, inputs: Sequence[Tensor], *, like: Sequence[Like]) -> Any:
    """A node of a graph: ``(ok, *results)`` of a host call."""

    def perform(ok: Tensor, *inputs: Tensor) -> list[Tensor]:
        if not ok:
            raise Unmet
        return [ok.clone(), *(y.contiguous() for y in _perform(index, inputs))]

    if not _private.is_fake(ok):
        return perform(ok, *inputs)
    return opaque(perform, [ok, *inputs], [([], ok.dtype, ok.device), *like])


def _perform(index: int, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    run = RUN.get() if index >= 0 else Run(INLINED, None)
    assert run is not None
    call = run.calls[index if index >= 0 else ~index]
    if not call.is_callback:
        return call.perform([x.clone() for x in inputs], run.scope)
    if not _MUTED.get() and not rehearsing():
        run.replay.delivered += 1
        try:
            call.perform(inputs, run.scope)
        except Exception as error:
            run.replay.error = error
            raise
    return []


# A backend that traces its graph sees a Python function as one operator, `xpcompile::call`.

_FUNCTIONS: dict[int, Callable[..., Sequence[Tensor]]] = {}
_handles = itertools.count()


def handles_in_use() -> set[int]:
    return set(_FUNCTIONS)


def release(handles: set[int]) -> None:
    for handle in handles:
        _FUNCTIONS.pop(handle, None)


def _register(fn: Callable[..., Sequence[Tensor]]) -> int:
    handle = next(_handles)
    _FUNCTIONS[handle] = fn
    return handle


def opaque(fn: Callable[..., Sequence[Tensor]], args: Sequence[Any], like: Sequence[Like]) -> Any:
    """``fn(*args)`` as one operator. Its gradient is plain autograd's, from running it again."""
    is_tensor = [isinstance(arg, Tensor) for arg in args]

    def call(tensors: list[Tensor], sizes: list[int], empty: list[Tensor]) -> Sequence[Tensor]:
        sources = {True: iter(tensors), False: iter(sizes)}
        return fn(*(next(sources[kind]) for kind in is_tensor))

    return _call(
        _register(call),
        [arg for arg in args if isinstance(arg, Tensor)],
        [arg for arg in args if not isinstance(arg, Tensor)],
        [torch.empty(shape, dtype=dtype, device=device) for shape, dtype, device in like],
    )


@torch.library.custom_op("xpcompile::call", mutates_args=())
def _call(
    handle: int, tensors: list[Tensor], sizes: list[int], empty: list[Tensor]
) -> list[Tensor]:
    results = _FUNCTIONS[handle](tensors, sizes, empty)
    return [torch.empty_like(x).copy_(y) for x, y in zip(empty, results, strict=True)]


@_call.register_fake
def _(handle: int, tensors: list[Tensor], sizes: list[int], empty: list[Tensor]) -> list[Tensor]:
    return [torch.empty_like(x) for x in empty]


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.handle, tensors, ctx.sizes, empty = inputs
    ctx.outputs = len(empty)
    ctx.wanted = [i for i, x in enumerate(tensors) if x.requires_grad]
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, grads: list[Tensor | None]) -> Any:
    forward, saved, wanted = _FUNCTIONS[ctx.handle], ctx.saved_tensors, ctx.wanted
    count = len(saved)
    given = [i for i, grad in enumerate(grads) if grad is not None and grad.dtype != torch.bool]

    def pull_back(tensors: list[Tensor], sizes: list[int], empty: list[Tensor]) -> list[Tensor]:
        with _private.with_autograd(), recomputing(RUN.get()):
            inputs = [x.detach().requires_grad_(i in wanted) for i, x in enumerate(tensors[:count])]
            outputs = forward(inputs, sizes, [])
            # An unused result gets a gradient of zeros here, where plain autograd would skip it.
            pairs = [
                (outputs[i], grad)
                for i, grad in zip(given, tensors[count:], strict=True)
                if outputs[i].requires_grad and grad.any()
            ]
            return list(gradients(pairs, [inputs[i] for i in wanted], materialize_grads=True))

    results = _call(
        _register(pull_back),
        [*saved, *(grads[i] for i in given)],
        ctx.sizes,
        [saved[i].new_empty(saved[i].shape) for i in wanted],
    )
    by_input = dict(zip(wanted, results, strict=True))
    return (
        None,
        [by_input.get(i) for i in range(count)],
        None if ctx.sizes else [],
        [None] * ctx.outputs,
    )


def gradients(pairs: Sequence[tuple[Any, Tensor]], inputs: Sequence[Tensor], **options: Any) -> Any:
    """The gradients for `inputs`, from pairs of an output and its gradient."""
    if not pairs:
        return [torch.zeros_like(x) if options.get("materialize_grads") else None for x in inputs]
    outputs, grads = zip(*pairs, strict=True)
    return list(torch.autograd.grad(outputs, inputs, grads, allow_unused=True, **options))


_call.register_autograd(_backward, setup_context=_save)
